"""Carries a plain value through a `state_dict`, which alone would lose the program's classes."""

import copy
import json
from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from checkpointing.format import containers
from checkpointing.format.decoding import Decoder
from checkpointing.format.encoding import Encoder
from checkpointing.state import frameworks
from checkpointing.state.kinds import is_array


def pack(value: Any) -> dict[str, Any]:
    """A copy of a value that `is_plain`, as text and arrays."""
    arrays: dict[str, Any] = {}
    document = Encoder(arrays, frameworks.in_use(), in_place=True).encode(value, "value")
    return {"json": json.dumps(document), "arrays": arrays}


def unpack(packed: dict[str, Any], like: Any, *, fill: bool) -> Any:
    """The value again. `like` lends its types. If `fill`, it is filled where it fits."""
    document = json.loads(packed["json"])
    value = Decoder(packed["arrays"], frameworks.in_use()).decode(document, like)
    if fill and isinstance(like, np.ndarray) and isinstance(value, np.ndarray):
        if (like.shape, like.dtype, like.flags.writeable) == (value.shape, value.dtype, True):
            np.copyto(like, value)
            return like
    elif fill and is_array(like) and is_array(value) and not isinstance(value, np.ndarray):
        if (like.shape, like.dtype) == (value.shape, value.dtype):
            like.detach().copy_(value.detach())
            return like
    elif fill:
        return _fill(like, value, set())
    elif isinstance(like, dict) and isinstance(document, dict) and "$typed" in document:
        return _fill(copy.copy(like), value, set(map(id, like.values())))  # For its class.
    return value


def _fill(like: Any, value: Any, taken: set[int]) -> Any:
    """Fills containers that have a name. Arrays and a list's items may be views of other data."""
    saved, live = containers.split(value), containers.split(like)
    if not (saved and live) or id(like) in taken:
        return value
    taken.add(id(like))
    form, contents = saved
    if isinstance(contents, Mapping) and isinstance(live[1], Mapping):
        contents = {key: _fill(live[1].get(key), item, taken) for key, item in contents.items()}
        form = live[0] if isinstance(like, MutableMapping) and type(value) is dict else form
    return like if containers.Joiner(plain=False).refill(form, contents, like) else value
