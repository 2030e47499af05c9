"""`SummaryWriter`: one method for each kind of thing that TensorBoard shows."""

import functools
import sys
import warnings
from collections.abc import Mapping
from typing import Any

from summaries import events, projector, tracing
from summaries.encoders import (
    audio,
    basic,
    embedding,
    histogram,
    hparams,
    image,
    layout,
    mesh,
    model,
    pr_curve,
)
from summaries.entries import checked_entry, family_and_step, naming, step_in_place_of, tag_of
from summaries.recorder import Encoder, Recorder


@tracing.unconverted
class SummaryWriter(Recorder):
    """Writes TensorBoard's event files, at a step of its own, and can be checkpointed.

    Values may come from Python, NumPy, TensorFlow, Keras, PyTorch or JAX, and are encoded during
    the call. `family` makes the tag `family/name`; `step` overrides `global_step`, and may
    follow the value without its name where it can mean nothing else.
    `walltime` dates a value, in seconds since 1970, and `description` is Markdown that TensorBoard
    shows beside its tag.

    Args:
        logdir: A folder or an fsspec URL. None makes a writer that writes nothing.
        max_queue: How many events are buffered, for about a second. 0 writes through.
        flush_secs: The time between forced commits to disk, or between uploads.
        filename_suffix: Ends the files' names, and tells writers on one folder apart.

    Example:
        >>> from summaries import read_run
        >>> with SummaryWriter("runs/a") as writer:
        ...     for loss in (0.5, 0.25):
        ...         writer.scalar("loss", loss)
        ...         writer.step()
        >>> read_run("runs/a").scalars("loss").values.tolist()
        [0.5, 0.25]
    """

    def scalar(
        self,
        name: str,
        tensor: Any,
        family_or_step: Any = None,
        *,
        family: str | None = None,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs one number, as float32."""
        # `step_in_place_of` would add a tenth to the time of this call.
        if family_or_step is not None:
            family, step = family_and_step(family_or_step, family, step)
        if self._log is None or walltime is not None or description or tracing.active():
            entry = checked_entry(name, family, step, walltime, description)
            self._record(basic.scalar, entry, tensor)
            return
        # The same as `_record` does, without its layers: this is the call that loops make most.
        tag = name if family is None and type(name) is str and name else tag_of(name, family)
        if step is None and self._step_tensor is None:
            step = self._step
        elif type(step) is not int or not -(2**63) <= step < 2**63:
            step = self._step_for(tag, step)
        if step % self._every == 0:
            if not isinstance(tensor, float):
                tensor = naming(tag, basic.number, tensor)
            self._log.append(events.scalar_record(tag, tensor, step))

    @step_in_place_of("family")
    def scalars(
        self,
        mapping: Mapping[str, Any],
        family: str | None = None,
        *,
        step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs each number of a dict under its key."""
        if not isinstance(mapping, Mapping):
            raise ValueError(f"scalars needs a dict from names to numbers, got {mapping!r:.60}.")
        if self._log and not tracing.active():
            if (step := self._due(family or "scalars", step)) is None:
                return
            # All are checked first, so that a bad entry logs none of them.
            mapping = {k: naming(tag_of(k, family), basic.number, v) for k, v in mapping.items()}
        for name, value in mapping.items():
            self.scalar(name, value, family=family, step=step, walltime=walltime)

    @step_in_place_of("family")
    def histogram(
        self,
        name: str,
        tensor: Any,
        family: str | None = None,
        *,
        buckets: int = 30,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs the distribution of a tensor's finite values."""
        entry = checked_entry(name, family, step, walltime, description)
        self._record(histogram.histogram, entry, tensor, buckets, self._warn_non_finite)

    @step_in_place_of("bad_color")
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
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs an image of shape HW or HWC, or the first `max_images` of NHWC.

        Values are clipped to `value_range`: by default 0..1 for floats and 0..255 for integers.
        Non-finite pixels get `bad_color`, in levels from 0 to 255: by default red.
        """
        options = bad_color, max_images, value_range, channels_first
        entry = checked_entry(name, family, step, walltime, description)
        self._record(image.image, entry, tensor, *options)

    @step_in_place_of("sample_rate")
    def audio(
        self,
        name: str,
        tensor: Any,
        sample_rate: Any,
        max_outputs: int = 3,
        family: str | None = None,
        *,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs sound of shape [frames], [batch, frames] or [batch, frames, channels].

        Floats are clipped to -1..1. Integers span the range of their type.
        """
        entry = checked_entry(name, family, step, walltime, description)
        self._record(audio.audio, entry, tensor, sample_rate, max_outputs)

    @step_in_place_of("metadata")
    def generic(
        self,
        name: str,
        tensor: Any,
        metadata: Any = None,
        family: str | None = None,
        *,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs any tensor, exactly. `metadata` is a `SummaryMetadata` or any string."""
        entry = checked_entry(name, family, step, walltime, description)
        self._record(basic.generic, entry, tensor, metadata)

    @step_in_place_of("family")
    def text(
        self,
        name: str,
        text: Any,
        family: str | None = None,
        *,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs Markdown: a string, or a list or table of strings."""
        entry = checked_entry(name, family, step, walltime, description)
        self._record(basic.text, entry, text)

    def hparams(self, config: Any, *, step: Any = None) -> None:
        """Logs this run's settings: a dict, dataclass or Namespace, which may be nested."""
        tracing.refuse("hparams()")
        self._record_always(hparams.hparams, hparams.TAG, step, config)

    def layout(self, categories: Mapping[str, Mapping[str, Any]]) -> None:
        """Arranges the Custom Scalars dashboard, as `{category: {title: chart}}`.

        A chart is a list of tags and compiled patterns, or a band: a dict with the tags of
        "value", "lower" and "upper".
        """
        tracing.refuse("layout()")
        self._record_always(layout.layout, layout.TAG, None, categories)

    @step_in_place_of("family")
    def pr_curve(
        self,
        name: str,
        labels: Any,
        predictions: Any,
        family: str | None = None,
        *,
        thresholds: int = 201,
        weights: Any = None,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs precision against recall, for labels of 0 or 1 and predictions between them."""
        inputs = labels, predictions, thresholds, weights
        entry = checked_entry(name, family, step, walltime, description)
        self._record(pr_curve.pr_curve, entry, *inputs)

    @step_in_place_of("family")
    def figure(
        self,
        name: str,
        figure: Any,
        family: str | None = None,
        *,
        close: bool = True,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs a matplotlib figure as an image, and closes it even if this step is skipped."""
        tracing.refuse("figure()")
        entry = checked_entry(name, family, step, walltime, description)
        self._record(image.figure, entry, figure)
        if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
            pyplot.close(figure)

    @step_in_place_of("family")
    def video(
        self,
        name: str,
        tensor: Any,
        family: str | None = None,
        *,
        fps: float = 10,
        max_outputs: int = 3,
        value_range: tuple[float, float] | None = None,
        channels_first: bool = False,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs frames of shape THW, THWC or NTHWC as a GIF. Values are taken as by `image`."""
        options = fps, max_outputs, value_range, channels_first
        entry = checked_entry(name, family, step, walltime, description)
        self._record(image.video, entry, tensor, *options)

    @step_in_place_of("faces")
    def mesh(
        self,
        name: str,
        vertices: Any,
        faces: Any = None,
        colors: Any = None,
        family: str | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        step: Any = None,
        walltime: float | None = None,
        description: str | None = None,
    ) -> None:
        """Logs points or triangles, each input [n, 3] or [batch, n, 3]. `config` is three.js's."""
        entry = checked_entry(name, family, step, walltime, description)
        self._record(mesh.mesh, entry, vertices, faces, colors, config)

    @step_in_place_of("family")
    def weights(
        self,
        module: Any,
        family: str | None = "weights",
        *,
        buckets: int = 30,
        step: Any = None,
        walltime: float | None = None,
    ) -> None:
        """Logs a histogram of each weight of a model, or of a list or dict of variables."""
        for name, weight in naming(family or "weights", model.named_weights, module).items():
            self.histogram(name, weight, family, buckets=buckets, step=step, walltime=walltime)

    def graph(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """Logs the graph of a `tf.function` or Keras model, traced on the other arguments.

        A model that knows its inputs needs none. Nothing is run.
        """
        tracing.refuse("graph()")
        if self._log:
            graph = naming("graph", model.graph_def, function, args, kwargs)
            self._log.append(events.record(self.global_step, graph_def=graph))

    @step_in_place_of("labels")
    def embedding(
        self,
        name: str,
        vectors: Any,
        labels: Any = None,
        images: Any = None,
        family: str | None = None,
        *,
        channels_first: bool = False,
        step: Any = None,
    ) -> None:
        """Logs [n, width] vectors for the projector, with n labels (or columns) and n images.

        Images are NHW, NHWC or NCHW. The last needs `channels_first` only if they are at most four
        pixels wide.
        """
        tracing.refuse("embedding()")
        tag = tag_of(name, family)
        if self._log and (step := self._due(tag, step)) is not None:
            inputs = tag, step, projector.ASSETS, vectors, labels, images, channels_first
            value, files = naming(tag, embedding.embedding, *inputs)
            job = functools.partial(projector.add, entry=value.tensor.string_val[0], files=files)
            self._log.append_with(events.summary_record([value], step), job)

    def _record_always(self, encode: Encoder, tag: str, step: Any, value: Any) -> None:
        """Logs what describes the whole run, which `record_every` must not skip."""
        if self._log:
            values = naming(tag, encode, tag, value)
            self._log.append(events.summary_record(values, self._step_for(tag, step)))

    @functools.cached_property
    def _warned(self) -> set[str]:
        return set()

    def _warn_non_finite(self, tag: str, count: int) -> None:
        if tag not in self._warned:
            self._warned.add(tag)
            message = f"The histogram {tag!r} leaves out {count} values that are NaN or infinite."
            warnings.warn(message, RuntimeWarning, stacklevel=8)
