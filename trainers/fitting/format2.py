"""Reads a callback's state from a checkpoint of format 2, in which `fit` had its own encoding."""

import collections
import datetime
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import keras

from checkpointing.internal import pack

_FACTORIES = {cls.__name__: cls for cls in (list, set, dict, int, float)}
_MAKERS: dict[str, Callable] = {
    **{cls.__name__: cls for cls in (list, tuple, set, collections.deque)},
    **{cls.__name__: cls for cls in (collections.Counter, collections.OrderedDict)},
    "": dict,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "timedelta": lambda text: datetime.timedelta(microseconds=int(text)),
    "path": pathlib.Path,
    "tensor": keras.ops.convert_to_tensor,
}


def upgrade(state: Mapping[str, Any]) -> Mapping[str, Any]:
    """The state as a `Watch` saves it. Only format 2 has the field "plain"."""
    if "plain" not in state:
        return state
    values = {label: _decode(saved) for label, saved in state["plain"].items()}
    for label, saved in state["records"].items():
        values |= {f"{label}.{name}": value for name, value in _decode(saved).items()}
    replaced = state.get("replaced", [])
    return {
        "values": {k: {"plain": pack(x), "in_place": k not in replaced} for k, x in values.items()},
        "parts": state["parts"],
    }


def _decode(saved: Any) -> Any:
    match saved:
        case ("dict", pairs, *names):
            entries, kind = {_decode(k): _decode(v) for k, v in pairs}, "".join(names)
            if kind in _FACTORIES or kind == "<lambda>":
                return collections.defaultdict(_FACTORIES.get(kind), entries)
            return _MAKERS.get(kind, collections.UserDict)(
                entries
            )  # The live dict lends its class.
        case (kind, list(items), *limit):
            return _MAKERS[kind](map(_decode, items), *limit)
        case (kind, text_or_array):
            return _MAKERS[kind](text_or_array)
    return saved
