"""The leaves of a registered pytree go back by their paths, and mutable objects are filled."""

import dataclasses
from types import SimpleNamespace

import pytest

from checkpointing import CheckpointManager, MismatchError, export
from tests.checkpointing.helpers import load, save

jax = pytest.importorskip("jax")
nnx = pytest.importorskip("flax.nnx")
optax = pytest.importorskip("optax")
train_state = pytest.importorskip("flax.training.train_state")
jnp = jax.numpy


def functional(**params):
    tx = optax.adam(0.1)
    return {"train": train_state.TrainState.create(apply_fn=None, params=params, tx=tx)}


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"trunk": 2, "head": 2}, "params/trunk is missing from the checkpoint"),
        ({"encoder": 2, "head": 7}, r"params/head was saved as \(2,\), and is now \(7,\)"),
    ],
)
def test_a_train_state_with_other_paths_or_shapes_is_refused(tmp_path, params, words):
    save(tmp_path, functional(encoder=jnp.ones(2), head=jnp.ones(2)))
    assert "train/params/head" in export(tmp_path, tmp_path / "weights.npz")
    other = functional(**{name: jnp.zeros(size) for name, size in params.items()})
    with pytest.raises(MismatchError, match=words):
        load(tmp_path, other)
    assert not other["train"].params["head"].any()


def test_a_train_state_comes_back_whole(tmp_path):
    first, second = functional(w=jnp.ones(2)), functional(w=jnp.zeros(2))
    first["train"] = first["train"].apply_gradients(grads={"w": jnp.ones(2)})
    save(tmp_path, first)
    load(tmp_path, second)
    assert repr(jax.tree.leaves(second)) == repr(jax.tree.leaves(first))


@jax.tree_util.register_pytree_node_class
class Table:
    def __init__(self, **rows):
        self.rows = rows

    def tree_flatten(self):
        return list(self.rows.values()), tuple(self.rows)

    @classmethod
    def tree_unflatten(cls, names, rows):
        return cls(**dict(zip(names, rows, strict=True)))


def test_a_class_without_keys_goes_by_the_names_in_its_static_data(tmp_path):
    save(tmp_path, {"table": Table(a=jnp.ones(1), b=jnp.zeros(1))})
    load(tmp_path, {"table": (table := Table(b=jnp.full(1, 5.0), a=jnp.full(1, 5.0)))})
    assert (table.rows["a"], table.rows["b"]) == (1, 0)


class Tied(nnx.Module):
    def __init__(self, rngs):
        self.first, self.second = nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs)
        self.second.kernel = self.first.kernel
        self.dropout = nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(self.first(x)))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda model, optimizer: {"model": model, "optimizer": optimizer, "part": model.first},
        lambda model, optimizer: {"both": [model, optimizer]},
        lambda model, optimizer: {"run": SimpleNamespace(model=model, optimizer=optimizer)},
    ],
    ids=["entries", "list", "record"],
)
def test_nnx_modules_are_filled_and_keep_what_they_share(tmp_path, arrange):
    def make(seed):
        model = Tied(nnx.Rngs(seed))
        return model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    def train(model, optimizer):
        optimizer.update(model, nnx.grad(lambda m: m(jnp.ones((8, 2))).var())(model))
        return model(jnp.ones((8, 2))).tolist()

    first, second = make(1), make(2)
    with CheckpointManager(tmp_path, arrange(*first)) as manager:
        train(*first)
        manager.save(1)
    kernel = second[0].first.kernel
    load(tmp_path, arrange(*second))
    assert second[0].first.kernel is second[0].second.kernel is kernel
    assert train(*second) == train(*first)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Weights:
    w: object


def test_a_mutable_pytree_that_the_loop_replaces_is_not_overwritten(tmp_path):
    start = Weights(jnp.zeros(1))
    for step in (1, 2):
        with CheckpointManager(tmp_path, state := {"now": start, "slow": start}) as manager:
            manager.restore()
            state["now"], state["slow"] = Weights(state["now"].w + 2), Weights(state["slow"].w + 1)
            manager.save(step)
    load(tmp_path, state := {"now": start, "slow": start})
    assert (start.w, state["now"].w, state["slow"].w) == (0, 4, 2)
