"""PyTorch's part of a loop of the user's own."""

import functools
from collections.abc import Collection, Iterator
from typing import Any

import torch

from checkpointing.internal import Inventory
from trainers.own.side import Side
from trainers.watch import digests
from trainers.watch.description import Parts, is_authored
from trainers.watch.places import Place

_Scheduler = torch.optim.lr_scheduler.LRScheduler


class TorchSide(Side):
    has_generators = torch.cuda.is_available()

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
        torch.cuda.manual_seed_all(seed)

    def describe(self, known: Collection[int], value: Any) -> str | Parts | None:
        if isinstance(value, torch.optim.Optimizer):  # Its `settings` are compared by themselves.
            sizes = [len(group["params"]) for group in value.param_groups]
            return Parts(type(value).__name__, {"parameters in each group": sizes})
        if isinstance(value, torch.nn.Module):
            parameters = dict(value.named_parameters(recurse=False))
            frozen = [name for name, each in parameters.items() if not each.requires_grad]
            return Parts(None, dict(value.named_children()) | {"frozen": digests.digest(frozen)})
        if isinstance(value, torch.utils.data.Dataset) and not is_authored(type(value).__module__):
            return Parts(None, {k: x for k, x in vars(value).items() if not k.startswith("_")})
        return str(value) if isinstance(value, torch.dtype) else None

    def is_described(self, key: str, inventory: Inventory) -> bool:
        return isinstance(inventory.parts[key], torch.nn.Module | torch.optim.Optimizer)

    def attributes(self, inventory: Inventory) -> Iterator[Place]:
        for key, part in inventory.parts.items():
            if isinstance(part, torch.nn.Module):
                for name, module in part.named_modules(prefix=key):
                    plain = (k for k, x in vars(module).items() if isinstance(x, int | float))
                    yield from (_attribute(name, module, each) for each in plain)
                for name, parameter in part.named_parameters(prefix=key):
                    yield _attribute(name, parameter, "requires_grad")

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


def _groups(inventory: Inventory) -> dict[str, dict[str, Any]]:
    optimizers = {k: x for k, x in inventory.parts.items() if isinstance(x, torch.optim.Optimizer)}
    return {
        f"{key}/{index}" if index else key: group
        for key, optimizer in optimizers.items()
        for index, group in enumerate(optimizer.param_groups)
    }


def _attribute(key: str, owner: Any, name: str) -> Place:
    get, put = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    return Place(f"{key}/{name}", (), get, put)


SIDE = TorchSide
