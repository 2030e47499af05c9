"""Gives a PyTorch optimizer its slots by the names of its parameters; PyTorch goes by position."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from checkpointing.format import keys
from checkpointing.state.torch import parameters

_NAMES = "parameters"  # the entry that is added to an optimizer's state_dict
_UNNAMED = "#"

Names = list[list[str]]  # those of the parameters in each group


def state_dict(optimizer: torch.optim.Optimizer, parts: Mapping[str, Any]) -> dict[str, Any]:
    """The optimizer's state, with the name that each parameter has among the state's `parts`."""
    return {**optimizer.state_dict(), _NAMES: _names(optimizer, parts)}


def load(optimizer: torch.optim.Optimizer, state: dict[str, Any], parts: Mapping[str, Any]) -> None:
    """The inverse of `state_dict`. Raises ValueError if the slots are those of other parameters."""
    saved, live = state.pop(_NAMES, []), _names(optimizer, parts)
    if saved != live and _are_comparable(saved, live, parts):
        state["param_groups"] = _rearranged(state["param_groups"], saved, live)
        has_moved = list(map(set, saved)) != list(map(set, live))
        is_scheduled = any(getattr(part, "optimizer", None) is optimizer for part in parts.values())
        if isinstance(optimizer, torch.optim.LBFGS) or (has_moved and is_scheduled):
            raise ValueError(
                "its parameters are in another order, and its history or its scheduler goes by "
                f"position. Give them in the saved order: {str(saved)[:300]}."
            )
    optimizer.load_state_dict(state)
    # A fused kernel takes it for granted that a slot lies in memory as its parameter does.
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            slots = optimizer.state.get(parameter, {})
            for name, slot in slots.items():
                is_alike = torch.is_tensor(slot) and slot.shape == parameter.shape
                if is_alike and slot.stride() != parameter.stride():
                    slots[name] = torch.empty_like(parameter, dtype=slot.dtype).copy_(slot)


def _names(optimizer: torch.optim.Optimizer, parts: Mapping[str, Any]) -> Names:
    """For each group, its parameters' keys, or else the names that the optimizer was given.

    Parameters that have neither are numbered.
    """
    named = {keys.join(key, n): p for key in parts for n, p in parameters(parts[key]).items()}
    names = {id(named[name]): name for name in sorted(named, reverse=True)}
    numbers = (f"{_UNNAMED}{number}" for number in itertools.count())
    return [
        [
            names.get(id(parameter)) or keys.join("", given or next(numbers))
            for parameter, given in itertools.zip_longest(g["params"], g.get("param_names", ()))
        ]
        for g in optimizer.param_groups
    ]


def _are_comparable(saved: Names, live: Names, parts: Mapping[str, Any]) -> bool:
    """False if the state lacks a module that lent its names, or names what had no name before."""
    then, now = (list(itertools.chain(*names)) for names in (saved, live))
    owners = {name.rpartition("/")[0] for name in then} - {""}
    numbered = [{name for name in names if name.startswith(_UNNAMED)} for names in (then, now)]
    return len(saved) == len(live) and owners <= parts.keys() and numbered[0] == numbered[1]


def _rearranged(groups: list[Any], saved: Names, live: Names) -> list[Any]:
    """The saved groups, and the parameters in each, in the order of the live ones."""
    by_members = {frozenset(names): (names, g) for names, g in zip(saved, groups, strict=True)}
    rearranged = []
    for number, names in enumerate(live):
        if frozenset(names) not in by_members:
            odd = sorted(set(names).symmetric_difference(saved[number]))
            raise ValueError(f"group {number} differs in the parameters {', '.join(odd[:5])}.")
        before, group = by_members[frozenset(names)]
        position = {name: index for index, name in enumerate(before)}
        lists = group.keys() & {"params", "param_names"}
        rearranged.append(group | {k: [group[k][position[n]] for n in names] for k in lists})
    return rearranged
