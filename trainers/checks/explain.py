"""Finds where an update first becomes NaN or infinite."""

import bisect
import dataclasses
import os
import sysconfig
import tempfile
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from checkpointing.internal import Snapshot
from trainers import tf_internals
from trainers.watch.digests import as_numpy

_LEVELS = ("finite", "an infinity", "NaN")
_ROWS_SHOWN = 10
_OURS = Path(__file__).parents[1]
_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("purelib", "platlib", "stdlib")),
    *(str(path) for path in _OURS.iterdir() if path.name != "models"),
    os.path.join(tempfile.gettempdir(), "__autograph"),
    "<frozen",
)


def explain(
    steps: range,
    batch: Any,
    state: Mapping[str, Any],
    replay: Callable[[int], Any],
    update: Callable[[Any, int, "_OpWatcher"], dict[str, float]],
    first_non_finite: Callable[[], str | None],
    exempt: Collection[str],
) -> str:
    """Looks at the batch of the last of `steps`, and then runs that update and undoes it.

    Args:
        steps: Those since the last checkpoint. The state has been replayed up to the last.
    """

    def is_spoiled_before(step: int) -> bool:
        replay(step)
        return first_non_finite() is not None

    step = steps[-1]
    if first_non_finite():  # Weights are checked only at saves.
        step = steps[max(0, bisect.bisect_left(steps, True, key=is_spoiled_before) - 1)]
        batch = replay(step)
    if where := _describe_batch(batch):
        return f"The data of step {step} is not finite: {where}."
    before, watcher = Snapshot(state), _OpWatcher()
    if key := first_non_finite():
        return f"{key} was not finite even before step {step}."
    try:
        results = update(batch, step, watcher)
        bad = [k for k, value in results.items() if k not in exempt and not np.isfinite(value)]
        bad += filter(None, [first_non_finite()])
    finally:
        before.restore(writers=False)
    if not bad:
        return f"At step {step}, the batch, the results and the weights are all finite."
    cause = watcher.first() or "no op made that value, so a constant or a variable held it."
    names = " and ".join(bad)
    return f"At step {step}, {names} stopped being finite. The batch is finite, but {cause}"


def _describe_batch(batch: Any) -> str | None:
    """Which parts and rows of a batch are not finite, if any are."""
    lines = []
    for path, leaf in _leaves(batch, "batch"):
        if level := _level(values := tf.nest.flatten(leaf, expand_composites=True)):
            line = f"{path} holds {_LEVELS[level]}"
            if len(values) > 1 or np.ndim(values[0]):
                dense = tf.sparse.to_dense(leaf) if isinstance(leaf, tf.SparseTensor) else leaf
                rows = [str(i) for i, row in enumerate(dense) if _level(_flat(row))]
                more = f" and {len(rows) - _ROWS_SHOWN} more" * (len(rows) > _ROWS_SHOWN)
                line += f" in row{'s' * (len(rows) > 1)} {', '.join(rows[:_ROWS_SHOWN])}{more}"
            lines.append(line)
    return "; ".join(lines) or None


@dataclasses.dataclass
class _Finding:
    level_in: int
    level_out: int
    text: str


class _OpWatcher:
    """Sees the values of each op that is run or traced inside `tf_internals.intercepting_ops`."""

    def __init__(self) -> None:
        self._findings: list[_Finding] = []

    def __call__(self, op_type: str, inputs: Sequence, outputs: Sequence, attrs: Any) -> None:
        inputs, outputs = _floats(inputs), _floats(outputs)
        if not (inputs and outputs) or op_type.startswith("__") or tf_internals.is_vectorizing():
            return  # An infinite constant or variable is meant, as in a mask.
        scope = tf.get_current_name_scope() if tf.executing_eagerly() else outputs[0].op.name
        stack = traceback.extract_stack() if tf.executing_eagerly() else outputs[0].op.traceback
        if op_type == "Identity":
            return  # It makes no value, and looking at one that ends a branch would make a cycle.
        place, count = _place(op_type, scope, stack), len(inputs)

        def look(*values: Any) -> None:
            level_in, level_out = _level(values[:count]), _level(values[count:])
            if level_out > level_in:
                given = "; ".join(map(_describe, values[:count]))
                text = f"{place} made {_LEVELS[level_out]}. Its inputs were: {given}."
                self._findings.append(_Finding(level_in, level_out, text))

        if tf.executing_eagerly():
            look(*inputs, *outputs)
        elif not tf_internals.is_compiling_with_xla():
            tf.numpy_function(look, [*inputs, *outputs], [])

    def first(self) -> str | None:
        """The first op that made one and, if that was an infinity, the first that made NaN."""
        if not self._findings:
            return None
        first = self._findings[0]
        nan = next((finding for finding in self._findings if finding.level_out == 2), first)
        return first.text if nan is first else f"{first.text}\nLater, {nan.text}"


def _place(op_type: str, scope: str, stack: Sequence) -> str:
    parts = [part for part in scope.split("/") if part]
    backward = bool(parts) and parts[0].startswith("gradient")
    layer = "/".join(parts[backward : None if tf.executing_eagerly() else -1])
    text = f"the op {op_type}{' in the gradient' * backward}"
    if layer:
        text += f" {'of' if backward else 'in'} {layer}"
    lines = [frame for frame in stack if not frame.filename.startswith(_LIBRARIES)]
    return f"{text} ({lines[-1].filename}:{lines[-1].lineno})" if lines else text


def _floats(values: Sequence) -> list[tf.Tensor]:
    tensors = [value for value in values if isinstance(value, tf.Tensor)]
    return [t for t in tensors if t.dtype.is_floating or t.dtype.is_complex]


def _flat(value: Any) -> list:
    return tf.nest.flatten(value, expand_composites=True)


def _level(values: Sequence) -> int:
    """The index in `_LEVELS` of the worst that these hold."""
    arrays = [array for array in map(as_numpy, values) if array.dtype.kind in "fcV"]
    if any(np.isnan(array).any() for array in arrays):
        return 2
    return int(any(np.isinf(array).any() for array in arrays))


def _describe(value: Any) -> str:
    array = as_numpy(value)
    array = np.abs(array) if array.dtype.kind == "c" else array.astype(np.float64)
    if array.size <= 1:
        return f"{array.sum():.4g}"
    return f"shape {array.shape} from {array.min():.4g} to {array.max():.4g}"


def _leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping | list | tuple):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(part, f"{path}[{key!r}]")
    elif value is not None:
        yield path, value
