"""The reader of one epoch of a `tf.data.Dataset`."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from trainers.sources import tf_internals
from trainers.sources.base import Cursor
from trainers.sources.batches import END, fingerprint
from trainers.sources.pipeline import Pipeline, size_in_bytes
from trainers.sources.readers import Mark, Reader
from trainers.sources.tf_internals import argument

MARK_BYTES = 2**24
"""The largest saved iterator that goes into a checkpoint."""


class DatasetReader(Reader):
    """Reads a `tf.data.Dataset`. It marks its place in an endless one by saving the iterator."""

    def __init__(self, dataset: tf.data.Dataset, pipeline: Pipeline) -> None:
        super().__init__(dataset)
        self._dataset, self._pipeline = dataset, pipeline
        self.has_threads = pipeline.runs_ahead or not pipeline.in_turn
        self.why_no_marks = pipeline.why_not_saved() if pipeline.is_endless else ""
        self._specs = tf.nest.flatten(dataset.element_spec, expand_composites=True)

    def step(self, may_mark: bool = False) -> None:
        self.batch, self.index = next(self.iterator, END), self.index + 1

    def marks(self) -> list[Mark]:
        possible = self._pipeline.is_endless and not self.why_no_marks and self.batch is not END
        if possible and self.index and self._budget.allows:
            started = time.monotonic()
            self._mark()
            self._budget.spend(started)
        return self._marks

    def jump(self, mark: Mark) -> bool:
        if any(mark.get(name, value) != value for name, value in self._layout.items()):
            return False
        self.close()
        self.iterator = iter(self._dataset)
        try:
            parts = [
                tf.io.parse_tensor(part.tobytes(), spec.dtype)
                for part, spec in zip(mark["batch"], self._specs, strict=True)
            ]
            tf_internals.restore_iterator(self.iterator, mark["state"].tobytes())
        except (tf.errors.OpError, ValueError):
            return False
        self.batch = _pack(self.iterator, parts)
        self.index, self._marks = mark["index"], [mark]
        return True

    def close(self) -> None:
        if self.batch is not END and isinstance(self.iterator, tf.data.Iterator):
            tf_internals.stop_iterator(self.iterator, self._dataset)
        super().close()

    def cursor(self) -> Cursor:
        # The batch goes by its parts, as loops fail on None and on some sparse tensors.
        spec = tf.data.IteratorSpec(self.iterator.element_spec), self._specs
        return Cursor((self.iterator, parts_of(self.batch)), spec, _read_ahead, may_wait=True)

    def advance(self, count: int, value: Any, more: bool) -> None:
        self.batch = _pack(self.iterator, value[1]) if more else END
        self.index += count

    def _mark(self) -> None:
        parts = parts_of(self.batch)
        stages = self._pipeline.stages
        # A guess comes first, since saving a large buffer would take as much memory again.
        row = sum(size_in_bytes(x) / max(1, x.shape[0] if x.shape.rank else 1) for x in parts)
        places = sum(argument(s.dataset, "buffer_size") for s in stages if s.name == "Shuffle")
        try:
            fits = 0 <= places * (row / 16 + 150) <= MARK_BYTES
            state = tf_internals.save_iterator(self.iterator) if fits else b""
        except tf.errors.OpError as error:
            self.why_no_marks = f"TensorFlow cannot save it ({error.message.splitlines()[0]})"
            return
        if not 0 < len(state) <= MARK_BYTES:
            self.why_no_marks = f"its buffers hold more than {MARK_BYTES // 2**20} MiB"
        # A shuffle that has just run out is left out of the state, and would start again.
        elif state.count(tf_internals.DRAWS) == sum(
            s.name in ("Shuffle", "Random") for s in stages
        ):
            batch = [np.frombuffer(tf.io.serialize_tensor(x).numpy(), np.uint8) for x in parts]
            mark = {"index": self.index, "state": np.frombuffer(state, np.uint8), "batch": batch}
            self._marks = [mark | self._layout]

    @functools.cached_property
    def _layout(self) -> dict[str, Any]:
        """What a saved iterator depends on. It holds the paths of files, and those may move."""
        stages = self._pipeline.stages
        slices = (argument(x.dataset, "tensors") for x in stages if x.name == "TensorSlice")
        texts = [x[:1] for tensors in slices for x in tensors if x.dtype == tf.string]
        return {"stages": [stage.name for stage in stages], "texts": fingerprint(texts)}

    @functools.cached_property
    def _skipper(self) -> Callable:
        specs = tf.data.IteratorSpec(self.iterator.element_spec), tf.TensorSpec([], tf.int64)
        return tf.function(_skip_in_graph, autograph=False).get_concrete_function(*specs)

    def _skip(self, count: int) -> int:
        # `Dataset.skip` would not do: it need not run the stages before it, whose draws count.
        if count < 16:
            return super()._skip(count)
        return int(self._skipper(self.iterator, tf.constant(count, tf.int64)))


def parts_of(batch: Any) -> list[tf.Tensor]:
    """The dense tensors that a dataset's element consists of."""
    return [part for part in tf.nest.flatten(batch, expand_composites=True) if part is not None]


def _pack(iterator: tf.data.Iterator, parts: Sequence) -> Any:
    return tf.nest.pack_sequence_as(iterator.element_spec, parts, expand_composites=True)


def _read_ahead(step: Callable, value: tuple, tables: Sequence) -> tuple[Any, tuple, tf.Tensor]:
    iterator, parts = value
    results = step(_pack(iterator, parts))
    coming = iterator.get_next_as_optional()
    more = coming.has_value()
    chosen = tf.cond(more, lambda: parts_of(coming.get_value()), lambda: parts)
    return results, (iterator, tf.nest.flatten(chosen)), more


def _skip_in_graph(iterator: tf.data.Iterator, count: tf.Tensor) -> tf.Tensor:
    def draw(done: tf.Tensor, more: tf.Tensor) -> Sequence[tf.Tensor]:
        more = iterator.get_next_as_optional().has_value()
        return done + tf.cast(more, tf.int64), more

    start = tf.constant(0, tf.int64), True
    return tf.while_loop(lambda done, more: more & (done < count), draw, start)[0]
