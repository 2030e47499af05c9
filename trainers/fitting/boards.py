"""Has Keras's `TensorBoard` callback write through writers that go back with the run."""

import contextlib
import posixpath
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from summaries import SummaryWriter
from trainers.fitting import keras_internals


class Board:
    """Takes over the writers of one callback.

    Args:
        step: The backend's `step_number`.
        name: Tells this run's files from those of others in the callback's folder.
    """

    def __init__(self, callback: keras.callbacks.TensorBoard, step: Any, name: str) -> None:
        self._callback, self._step = callback, step
        folder, suffix = str(callback.log_dir), f".run-{name}"
        self._writers = {
            key: SummaryWriter(posixpath.join(folder, part), filename_suffix=suffix)
            for key, part in {"train": "train", "val": "validation"}.items()
        }
        self.load_state_dict({})
        writers = {key: _AsTensorFlows(writer) for key, writer in self._writers.items()}
        keras_internals.replace_writers(callback, writers, self._scopes)

    def _scopes(self, writer: "_AsTensorFlows", batch: int) -> tuple[Any, Any]:
        """Keras would build the number of the batch into the trace."""
        every = self._callback.update_freq

        def is_due() -> Any:
            return (self._step if tf.inside_function() else batch) % every == 0

        return writer.as_default(self._step), tf.summary.record_if(is_due)

    def state_dict(self) -> dict[str, Any]:
        for writer in self._writers.values():
            writer.sync()
        return {key: writer.state_dict() for key, writer in self._writers.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for key, writer in self._writers.items():
            writer.load_state_dict(state.get(key, {}))


class _AsTensorFlows:
    """What the callback asks of a writer of `tf.summary`."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._writer, self.flush, self.close = writer, writer.flush, writer.close

    @contextlib.contextmanager
    def as_default(self, step: Any = None) -> Iterator[None]:
        with self._writer.as_default():
            if step is not None:
                tf.summary.experimental.set_step(step)
            yield
