"""PyTorch and JAX get back what they gave."""

import dataclasses
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from checkpointing import CheckpointError, CheckpointManager, MismatchError, export, warm_start
from tests.checkpointing.helpers import Box, load, save


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def jax():
    return pytest.importorskip("jax")


def network(torch, classes=1):
    nn = torch.nn
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.3), nn.Linear(4, classes))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_pytorch_loop_continues_bit_for_bit(tmp_path, torch, dtype):
    def make(seed):
        torch.manual_seed(seed)
        model = network(torch).to(getattr(torch, dtype))
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        return {
            "model": model,
            "optimizer": optimizer,
            "schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4]),
            "data": torch.Generator().manual_seed(seed),
            "dropout": torch.random,
            "total": torch.zeros(()),
        }

    def train(state):
        for _ in range(3):
            x = torch.randn(8, 3, generator=state["data"]).to(getattr(torch, dtype))
            state["optimizer"].zero_grad()
            (loss := state["model"](x).square().mean()).backward()
            state["optimizer"].step()
            state["schedule"].step()
            state["total"] += loss.detach()
        return [x.tolist() for x in (*state["model"].state_dict().values(), state["total"])]

    train(first := make(1))
    save(tmp_path, first)
    expected = train(first)
    load(tmp_path, second := make(2))
    assert train(second) == expected


def test_pytorch_tensors_keep_their_types_wherever_they_lie(tmp_path, torch):
    names = ["bool", "int64", "float16", "bfloat16", "complex64", "float8_e4m3fn"]
    tensors = [torch.arange(6).reshape(2, 3).T.to(getattr(torch, name)) for name in names]
    tensors += [torch.tensor(1.5, dtype=torch.bfloat16), torch.ones(0, requires_grad=True)]
    replay = deque((tensors[3], n) for n in range(1100))
    save(tmp_path, {"box": Box(all=tensors), "replay": replay})
    state = {"box": Box(), "replay": deque()}
    load(tmp_path, state)
    assert repr(state["box"].contents["all"]) == repr(tensors)
    assert repr(state["replay"][1099]) == repr(replay[1099])
    with pytest.raises(CheckpointError, match="only dense tensors"):
        save(tmp_path, {"box": Box(a=torch.eye(2).to_sparse())}, step=1)


def test_a_pytorch_module_that_does_not_fit_stays_as_it_was(tmp_path, torch):
    save(tmp_path, {"model": network(torch)})
    other = network(torch, classes=2)
    before = other[0].weight.tolist()
    with pytest.raises(MismatchError, match=r"size mismatch for 3\.weight"):
        load(tmp_path, {"model": other})
    assert other[0].weight.tolist() == before


def test_pytorch_weights_go_out_and_come_in_by_their_names(tmp_path, torch):
    from safetensors.torch import load_file, save_file

    model = network(torch).bfloat16()
    save(tmp_path, {"model": model, "data": torch.Generator(), "box": Box(a=np.ones(1))})
    export(tmp_path, tmp_path / "ours.safetensors")
    assert set(load_file(tmp_path / "ours.safetensors")) == {
        f"model/{k}" for k in model.state_dict()
    }
    save_file(model.state_dict(), tmp_path / "theirs.safetensors")
    for source in ("", "ours.safetensors", "theirs.safetensors"):
        other = network(torch, classes=2).bfloat16()
        with pytest.raises(MismatchError, match=r"model/3\.weight: saved as bfloat16 \(1, 4\)"):
            warm_start({"model": other}, tmp_path / source)
        result = warm_start({"model": other}, tmp_path / source, skip="model/3")
        assert result.skipped == ["model/3.weight", "model/3.bias"]
        assert torch.equal(other[0].weight, model[0].weight)


def test_jax_arrays_keys_and_pytrees_come_back(tmp_path, jax):
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class TrainState:
        weights: dict
        apply: object = dataclasses.field(metadata={"static": True})

    def make(seed):
        full = jax.numpy.full
        return {
            "params": {"dense": [full(2, seed, "bfloat16"), full((), seed, "int32")]},
            "moments": (full(2, seed / 2), ()),
            "key": jax.random.key(seed),
            "train": TrainState({"w": full(1, seed, "float32")}, len),
            "loop": SimpleNamespace(last=full(2, seed, "float16"), step=seed),
            "box": Box(a=full(1, seed, "int8")),
        }

    save(tmp_path, first := make(1))
    params = (second := make(2))["params"]
    load(tmp_path, second)
    first["box"], second["box"] = first["box"].contents, second["box"].contents
    assert repr(second) == repr(first)
    assert second["params"] is params


def test_a_loop_that_leaves_its_first_pytree_in_the_state_is_told(tmp_path, jax):
    state = {"params": {"w": jax.numpy.ones(2)}}
    with CheckpointManager(tmp_path, state) as manager:
        manager.save(1)
        state["params"] = {"w": state["params"]["w"] + 1}
        manager.save(2)
        with pytest.warns(UserWarning, match=r"No JAX array.*state\['params'\] = params") as seen:
            manager.save(3)
    assert len(seen) == 1
