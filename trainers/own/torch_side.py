"""PyTorch's part of a loop of the user's own."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from checkpointing.internal import Inventory
from trainers.frameworks import is_a
from trainers.own import ddp
from trainers.own.side import Side, attribute
from trainers.seeding import seed_for
from trainers.watch import digests
from trainers.watch.code import returns_value
from trainers.watch.description import Parts, is_authored, is_authored_function
from trainers.watch.places import Place

_Scheduler = torch.optim.lr_scheduler.LRScheduler


class TorchSide(Side):
    has_generators = torch.cuda.is_available()

    def __init__(self) -> None:
        self._wrappers: dict[str, Any] = {}

    def seed(self) -> int | None:
        """Left to itself, PyTorch takes a far larger number."""
        return seed if (seed := torch.initial_seed()) < 2**32 else None

    def environment(self) -> dict[str, Any]:
        in_use = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        return {
            "torch": str(torch.__version__),
            "torch threads": torch.get_num_threads(),
            "torch gpus": [torch.cuda.get_device_name(index) for index in in_use],
        }

    def reseed(self, purpose: str, number: int, seed: int) -> None:
        torch.cuda.manual_seed_all(seed_for(torch.default_generator, seed))

    def prepare(self, inventory: Inventory) -> None:
        self._wrappers = ddp.wrappers(_tensors(inventory))
        for wrapper in self._wrappers.values():
            ddp.refuse_hook_state(wrapper)
            ddp.fix_layout(wrapper)

    def describe(self, known: Collection[int], value: Any) -> str | Parts | None:
        if isinstance(value, torch.optim.Optimizer):  # Its `settings` are compared by themselves.
            sizes = [len(group["params"]) for group in value.param_groups]
            return Parts(type(value).__name__, {"parameters in each group": sizes})
        if _is_module(value):
            parameters = dict(value.named_parameters(recurse=False))
            frozen = [name for name, each in parameters.items() if not each.requires_grad]
            hooks = [hook for owner in (value, *parameters.values()) for hook in _hooks(owner)]
            more = {"frozen": digests.digest(frozen)} | ({"hooks": hooks} if hooks else {})
            return Parts(None, dict(value.named_children()) | more)
        if isinstance(value, torch.utils.data.Dataset) and not is_authored(type(value).__module__):
            return Parts(None, {k: x for k, x in vars(value).items() if not k.startswith("_")})
        return str(value) if isinstance(value, torch.dtype) else None

    def is_described(self, key: str, inventory: Inventory) -> bool:
        return isinstance(inventory.parts[key], torch.nn.Module | torch.optim.Optimizer)

    def attributes(self, inventory: Inventory) -> Iterator[Place]:
        for key, part in inventory.parts.items():
            if _is_module(part):
                for name, module in part.named_modules(prefix=key):
                    plain = (k for k, x in vars(module).items() if isinstance(x, int | float))
                    if not isinstance(module, DistributedDataParallel):
                        yield from (attribute(name, module, each) for each in plain)
                for name, parameter in part.named_parameters(prefix=key):
                    yield attribute(name, parameter, "requires_grad")
        for key, wrapper in self._wrappers.items():
            yield from (attribute(f"{key}/.wrapper", wrapper, name) for name in ddp.SWITCHES)

    def settings(self, inventory: Inventory) -> dict[str, Any]:
        return {
            f"{key}/{name}": value
            for key, group in _groups(inventory).items()
            for name, value in (
                group | {"lr": float(group.get("initial_lr", group.get("lr", 0)))}
            ).items()
            if isinstance(value, int | float | tuple) and name != "initial_lr"
        }

    def apply(self, inventory: Inventory, key: str, old: Any, new: Any) -> None:
        owner, _, name = key.rpartition("/")
        if (group := _groups(inventory).get(owner)) is None:
            return
        is_scheduled = name == "lr" and "initial_lr" in group and old
        group[name] = group[name] * new / old if is_scheduled else new
        if is_scheduled:  # The schedule goes on from where it is, at the new scale.
            group["initial_lr"] = new
            for part in inventory.parts.values():
                if isinstance(part, _Scheduler) and hasattr(part, "base_lrs"):
                    part.base_lrs = [each["initial_lr"] for each in part.optimizer.param_groups]

    def shapes(self, inventory: Inventory) -> dict[str, Any]:
        """Those that lazy modules have taken, and the parameters in each group and bucket."""
        tensors = _tensors(inventory)
        keys = {id(tensor): key for key, tensor in tensors.items()}
        groups = {
            k: [keys.get(id(x)) for x in group["params"]] for k, group in _groups(inventory).items()
        }
        return {
            "tensors": {k: [*x.shape] for k, x in tensors.items() if not is_lazy(x)},
            "groups": groups,
            "buckets": {key: ddp.describe_buckets(x) for key, x in self._wrappers.items()},
        }

    def build(self, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
        inventory = Inventory(state)
        tensors, groups = _tensors(inventory), _groups(inventory)
        for key in tensors.keys() & shapes.get("tensors", {}):
            if is_lazy(tensors[key]):
                tensors[key].materialize(shapes["tensors"][key])
        for key, names in shapes.get("groups", {}).items():
            optimizer = inventory.parts.get(key.rpartition("/")[0])
            is_added = key not in groups and isinstance(optimizer, torch.optim.Optimizer)
            if is_added and optimizer and tensors.keys() >= set(names):
                optimizer.add_param_group({"params": [tensors[name] for name in names]})
        for key, wrapper in self._wrappers.items():
            ddp.set_layout(wrapper, shapes.get("buckets", {}).get(key, {}).get("order", []))

    def finish_restore(self, shapes: Mapping[str, Any]) -> None:
        for key, wrapper in self._wrappers.items():
            ddp.put_in_buckets(wrapper, shapes.get("buckets", {}).get(key, {}).get("views", []))


def _is_module(value: Any) -> bool:
    """A Keras layer is one too, but Keras's side looks after it."""
    return isinstance(value, torch.nn.Module) and not is_a(value, "keras.Layer")


def _tensors(inventory: Inventory) -> dict[str, Any]:
    modules = {k: x for k, x in inventory.parts.items() if _is_module(x)}
    named = (
        x for key, m in modules.items() for x in (*m.named_parameters(key), *m.named_buffers(key))
    )
    return dict(named) | {k: x for k, x in inventory.parts.items() if isinstance(x, torch.Tensor)}


def _groups(inventory: Inventory) -> dict[str, dict[str, Any]]:
    optimizers = {k: x for k, x in inventory.parts.items() if isinstance(x, torch.optim.Optimizer)}
    return {
        f"{key}/{index}" if index else key: group
        for key, optimizer in optimizers.items()
        for index, group in enumerate(optimizer.param_groups)
    }


def _hooks(owner: Any) -> list[Any]:
    """Those that may replace an input, an output or a gradient. The others only look."""
    tables = (getattr(owner, f"_{x}_hooks", None) for x in ("forward_pre", "forward", "backward"))
    hooks = [hook for table in tables for hook in (table or {}).values()]
    return [hook for hook in hooks if is_authored_function(hook) and returns_value(hook.__code__)]


SIDE = TorchSide
