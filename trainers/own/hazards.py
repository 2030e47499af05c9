"""What keeps a loop from being saved in the middle of a pass."""

import gc
from collections.abc import Iterable, Iterator
from types import CellType, FunctionType, GeneratorType
from typing import Any

from trainers.frameworks import is_a
from trainers.sources import carried
from trainers.sources.reach import Reach
from trainers.watch.values import contents


class Entanglement:
    """Tells whether Python data depends on the steps, so that it cannot be read again without them.

    Args:
        holders: The objects that hold the state's weights.
    """

    def __init__(self, data: Any, holders: Iterable[Any]) -> None:
        reach, held = Reach(*_roots(data)), set(map(id, holders))
        self._reads_weights = any(id(place.get()) in held for place in reach.places)
        self._generators = reach.generators
        self._states = carried.get_states(self._generators)

    def reason(self) -> str | None:
        """To be asked after one step."""
        if self._reads_weights:
            return "reads the weights"
        has_drawn = carried.changed(self._generators, self._states)
        return "draws from a generator that the loop uses too" if has_drawn else None


def _roots(data: Any) -> Iterator[Any]:
    """The data itself, and what the generators in it have at hand, which the Watch cannot see."""
    yield data
    if isinstance(data, GeneratorType) and (frame := data.gi_frame):
        cells = tuple(CellType() for _ in frame.f_code.co_freevars)
        yield FunctionType(frame.f_code, frame.f_globals, closure=cells)
        inner = list(frame.f_locals.values())
    else:
        inner = gc.get_referents(data) if isinstance(data, Iterator) else []
        inner = [x for part in inner for x in (part if type(part) is tuple else [part])]
    for part in inner:
        yield from _roots(part) if isinstance(part, Iterator) else [part]


def live_graphs(values: Iterable[Any]) -> set[int]:
    """The ids of PyTorch's tensors in some values that a backward pass may yet go through."""
    tensors = (
        x for value in values for x in contents(value, quick=True) if is_a(x, "torch.Tensor")
    )
    return {id(tensor) for tensor in tensors if tensor.grad_fn and _is_live(tensor.grad_fn)}


def _is_live(root: Any) -> bool:
    """A backward pass frees what each node has saved. The nearest nodes tell."""
    nodes, has_saved = [root], False
    for node in nodes:  # It grows while it is read.
        nodes += [x for x, _ in node.next_functions if x is not None and len(nodes) < 64]
        for name in (name for name in dir(node) if name.startswith("_saved_")):
            try:
                has_saved |= is_a(getattr(node, name), "torch.Tensor")
            except RuntimeError:
                return False
    return has_saved
