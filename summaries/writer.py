"""`SummaryWriter`: one method for each kind of thing that TensorBoard shows."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

from summaries import events, tracing
from summaries.encoders import audio, basic, histogram, hparams, image
from summaries.recorder import Recorder, naming


class SummaryWriter(Recorder):
    """Writes TensorBoard's event files, at a step of its own, and can be checkpointed.

    Values may come from Python, NumPy, TensorFlow, Keras, PyTorch or JAX, and are encoded during
    the call. `family` makes the tag `family/name`; `step` overrides `global_step`.

    Args:
        logdir: A folder or an fsspec URL. None makes a writer that writes nothing.
        max_queue: How many events are buffered, for two seconds at most. 0 writes through.
        flush_secs: The time between forced commits to disk, or between uploads.
        filename_suffix: Ends the files' names, and tells writers on one folder apart.
    """

    def scalar(
        self, name: str, tensor: Any, family: str | None = None, *, step: Any = None
    ) -> None:
        """Logs one number, as float32."""
        tag = name if family is None and type(name) is str and name else _tag(name, family)
        if self._log is None or tracing.active():
            self._record(basic.scalar, tag, step, tensor)
            return
        # The same as `_record` does, without its layers: this is the call that loops make most.
        if step is None and self._step_tensor is None:
            step = self._step
        elif type(step) is not int or not -(2**63) <= step < 2**63:
            step = self._step_for(tag, step)
        if step % self._every == 0:
            if not isinstance(tensor, float):
                with naming(tag):
                    tensor = basic.number(tensor)
            self._log.append(events.scalar_record(tag, tensor, step))

    def scalars(
        self, mapping: Mapping[str, Any], family: str | None = None, *, step: Any = None
    ) -> None:
        """Logs each number of a dict under its key."""
        if not isinstance(mapping, Mapping):
            raise ValueError(f"scalars needs a dict from names to numbers, got {mapping!r:.60}.")
        if self._log and not tracing.active():
            step, numbers = self._step_for(family or "scalars", step), {}
            if step % self._every:
                return
            for name, value in mapping.items():  # so that a bad entry logs none of them
                with naming(_tag(name, family)):
                    numbers[name] = basic.number(value)
            mapping = numbers
        for name, value in mapping.items():
            self.scalar(name, value, family, step=step)

    def histogram(
        self,
        name: str,
        tensor: Any,
        family: str | None = None,
        *,
        buckets: int = 30,
        step: Any = None,
    ) -> None:
        """Logs the distribution of a tensor's finite values."""
        tag = _tag(name, family)
        self._record(histogram.histogram, tag, step, tensor, buckets, self._warn_non_finite)

    def image(
        self,
        name: str,
        tensor: Any,
        bad_color: Any = None,
        max_images: int = 3,
        family: str | None = None,
        *,
        value_range: tuple[float, float] | None = None,
        channels_first: bool = False,
        step: Any = None,
    ) -> None:
        """Logs an image of shape HW or HWC, or the first `max_images` of NHWC.

        Values are clipped to `value_range`: by default 0..1 for floats and 0..255 for integers.
        Non-finite pixels get `bad_color`, in levels from 0 to 255: by default red.
        """
        options = bad_color, max_images, value_range, channels_first
        self._record(image.image, _tag(name, family), step, tensor, *options)

    def audio(
        self,
        name: str,
        tensor: Any,
        sample_rate: Any,
        max_outputs: int = 3,
        family: str | None = None,
        *,
        step: Any = None,
    ) -> None:
        """Logs sound of shape [frames], [batch, frames] or [batch, frames, channels].

        Floats are clipped to -1..1. Integers span the range of their type.
        """
        self._record(audio.audio, _tag(name, family), step, tensor, sample_rate, max_outputs)

    def generic(
        self,
        name: str,
        tensor: Any,
        metadata: Any = None,
        family: str | None = None,
        *,
        step: Any = None,
    ) -> None:
        """Logs any tensor, exactly. `metadata` is a `SummaryMetadata` or any string."""
        self._record(basic.generic, _tag(name, family), step, tensor, metadata)

    def text(self, name: str, text: Any, family: str | None = None, *, step: Any = None) -> None:
        """Logs Markdown: a string, or a list or table of strings."""
        self._record(basic.text, _tag(name, family), step, text)

    def hparams(self, config: Any, *, step: Any = None) -> None:
        """Logs this run's settings: a dict, dataclass or Namespace, which may be nested."""
        self._record(hparams.hparams, hparams.TAG, step, config)

    @functools.cached_property
    def _warned(self) -> set[str]:
        return set()

    def _warn_non_finite(self, tag: str, count: int) -> None:
        if tag not in self._warned:
            self._warned.add(tag)
            message = f"The histogram {tag!r} leaves out {count} values that are NaN or infinite."
            warnings.warn(message, RuntimeWarning, stacklevel=7)


def _tag(name: str, family: str | None) -> str:
    if not isinstance(name, str) or not name or not isinstance(family, str | None):
        raise ValueError(f"A tag is text that is not empty; got {name=!r:.60}, {family=!r:.60}.")
    return f"{family}/{name}" if family else str(name)
