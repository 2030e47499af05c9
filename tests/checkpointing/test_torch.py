"""A PyTorch optimizer goes on with its own slots, and with the gradients on their way to it."""

import pytest

from checkpointing import Checkpoint, CheckpointManager, MismatchError, export
from tests.checkpointing.helpers import Box, load, save

torch = pytest.importorskip("torch")


def towers(order, groups=False, optimizer=torch.optim.Adam):
    torch.manual_seed(0)
    made = {name: torch.nn.Linear(2, 2) for name in "ab"}
    model = torch.nn.ModuleDict({name: made[name] for name in order})
    each = [{"params": model[n].parameters(), "lr": 0.1 + (n == "b")} for n in order]
    return {"model": model, "optimizer": optimizer(each if groups else model.parameters())}


def backward(state, step):
    x = torch.full((2,), step + 1.0)
    (state["model"]["a"](x).square().sum() + state["model"]["b"](-x).sin().sum()).backward()


def train(state, steps, every=1, before=None, after=None):
    for step in steps:
        if before and step % every == 0:
            before(state["optimizer"])
        backward(state, step)
        if (step + 1) % every == 0:
            state["optimizer"].step()
            if after:
                after(state["optimizer"])
    return {name: value.tolist() for name, value in state["model"].state_dict().items()}


def drop(optimizer):
    optimizer.zero_grad()


def zero(optimizer):
    optimizer.zero_grad(set_to_none=False)


@pytest.mark.parametrize("groups", [False, True])
def test_slots_follow_the_names_of_their_parameters(tmp_path, groups):
    train(first := towers("ab", groups), range(3), after=drop)
    save(tmp_path, first)
    load(tmp_path, second := towers("ba", groups))
    assert train(second, range(3), after=drop) == train(first, range(3), after=drop)


def test_slots_that_cannot_follow_their_names_are_refused(tmp_path):
    def scheduled(order):
        state = towers(order, groups=True)
        return state | {"schedule": torch.optim.lr_scheduler.StepLR(state["optimizer"], 1)}

    def partial(name):
        model = towers("ab")["model"]
        return {"model": model, "optimizer": torch.optim.Adam(model[name].parameters())}

    save(tmp_path / "1", scheduled("ab"))
    with pytest.raises(MismatchError, match="scheduler goes by position"):
        load(tmp_path / "1", scheduled("ba"))
    save(tmp_path / "2", partial("a"))
    with pytest.raises(MismatchError, match=r"differs in the parameters model/a\.bias"):
        load(tmp_path / "2", partial("b"))


@pytest.mark.parametrize("saved_as", [torch.channels_last, torch.contiguous_format])
def test_a_fused_optimizer_resumes_a_channels_last_model(tmp_path, saved_as):
    def make(layout):
        torch.manual_seed(0)
        model = torch.nn.Conv2d(3, 2, 2).to(memory_format=layout)
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), fused=True)}

    def step(state):
        state["model"](torch.arange(12.0).reshape(1, 3, 2, 2)).square().sum().backward()
        state["optimizer"].step()
        state["optimizer"].zero_grad()
        return state["model"].weight

    step(first := make(saved_as))
    save(tmp_path, first)
    load(tmp_path, second := make(torch.channels_last))
    torch.testing.assert_close(step(second), step(first), atol=1e-7, rtol=0)


def test_a_tensor_comes_back_as_it_lay_in_memory(tmp_path):
    tensor = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)
    save(tmp_path, {"box": Box(x=tensor)})
    load(tmp_path, {"box": (box := Box())})
    assert box.contents["x"].stride() == tensor.stride()
    assert torch.equal(box.contents["x"], tensor)


@pytest.mark.parametrize("stop", [2, 3, 7, 9])
@pytest.mark.parametrize("loop", [{"before": drop}, {"after": drop}, {"after": zero}, {}])
def test_an_accumulation_goes_on_wherever_it_was_saved(tmp_path, loop, stop):
    with CheckpointManager(tmp_path, first := towers("ab")) as manager:
        train(first, range(stop), every=3, **loop)
        manager.save(stop)
    backward(second := towers("ab"), 99)
    load(tmp_path, second)
    assert train(second, range(stop, 12), 3, **loop) == train(first, range(stop, 12), 3, **loop)


@pytest.mark.parametrize("loop", [{"before": drop}, {"after": drop}, {"after": zero}])
def test_gradients_that_have_served_take_no_room(tmp_path, loop):
    for steps in (range(2), range(2, 3)):  # The resumed loop is not watched anew.
        with CheckpointManager(tmp_path, state := towers("ab")) as manager:
            manager.restore()
            train(state, steps, **loop)
            manager.save(steps.stop)
        assert not [key for key in Checkpoint.open(tmp_path).specs if "gradients" in key]


def test_gradients_are_no_weights_and_do_not_reach_a_fresh_optimizer(tmp_path):
    backward(first := towers("ab"), 0)
    save(tmp_path, first)
    load(tmp_path, second := towers("ab"), only="model")
    assert [parameter.grad for parameter in second["model"].parameters()] == [None] * 4
    assert len(export(tmp_path, tmp_path / "weights.npz")) == 4


def test_sparse_gradients_and_those_of_bare_tensors_come_back(tmp_path):
    def make():
        return {"table": torch.nn.Embedding(3, 1, sparse=True), "w": torch.ones(1).requires_grad_()}

    first, second = make(), make()
    (first["table"](torch.tensor([2, 2])).sum() + 3 * first["w"].sum()).backward()
    save(tmp_path, first)
    load(tmp_path, second)
    assert second["table"].weight.grad.is_sparse
    assert second["table"].weight.grad.to_dense().tolist() == [[0], [0], [2]]
    assert second["w"].grad.tolist() == [3]


class Derives(torch.nn.Linear):
    """It saves twice its weight, and keeps the weight's sum as it loads."""

    def __init__(self, value):
        super().__init__(100, 100)
        torch.nn.init.constant_(self.weight, value)
        torch.nn.init.constant_(self.bias, value)
        self.total = None

    def state_dict(self, **options):
        return {name: 2 * x for name, x in super().state_dict(**options).items()}

    def load_state_dict(self, state):
        super().load_state_dict({name: x.div_(2) for name, x in state.items()})
        self.total = self.weight.sum().item()


def test_a_module_loads_its_large_tensors_in_its_own_way(tmp_path):
    with CheckpointManager(tmp_path, {"model": Derives(3.0)}) as manager:
        manager.save(1)
    manager = CheckpointManager(tmp_path, {"model": (model := Derives(1.0))}, read_only=True)
    checkpoint = manager.open()

    for _ in range(2):
        manager.restore(checkpoint)
        assert (model.total, model.bias.mean().item()) == (30_000, 3)


def test_a_module_keeps_all_its_weights_if_a_later_one_refuses(tmp_path):
    with CheckpointManager(tmp_path, {"a": Derives(3.0), "b": torch.nn.Linear(99, 99)}) as manager:
        manager.save(1)
    state = {"a": (model := Derives(1.0)), "b": torch.nn.Linear(99, 98)}

    with pytest.raises(MismatchError, match="'b' refused"):
        CheckpointManager(tmp_path, state, read_only=True).restore()

    assert (model.weight.mean().item(), model.bias.mean().item()) == (1, 1)


def test_an_object_of_the_users_finds_the_modules_before_it_loaded(tmp_path):
    class Follower:
        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            self.seen = model.weight.mean().item()

    with CheckpointManager(tmp_path, {"model": Derives(3.0), "next": Follower()}) as manager:
        manager.save(1)
    state = {"model": (model := Derives(1.0)), "next": Follower()}

    CheckpointManager(tmp_path, state, read_only=True).restore()

    assert state["next"].seen == 3
