"""Reads runs: ours, and those of TensorFlow, Keras, PyTorch and tensorboardX."""

import os
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto.event_pb2 import Event

from summaries import decoders
from summaries.folders import Folder, Location, existing_folder, open_folder
from summaries.index import Index, Tag, join, parse_events
from summaries.masking import mask_secrets
from summaries.visibility import Visibility, warn_of_hidden

if TYPE_CHECKING:
    import pandas

_V = TypeVar("_V", np.ndarray, list)


@dataclass(frozen=True, eq=False)
class Series(Generic[_V]):
    """The points of one tag, in the order in which they were logged.

    Attributes:
        steps: An array of int64.
        values: An array of float64 for scalars, and a list for all other kinds.
        wall_times: An array of seconds since 1970.
    """

    steps: np.ndarray
    values: _V
    wall_times: np.ndarray

    def __len__(self) -> int:
        return len(self.steps)


class Run:
    """The events of one folder, as `read_run` returns them.

    Scalars are in memory. All other values are read when they are asked for.
    """

    def __init__(self, folder: Folder, raw: bool) -> None:
        self._index = Index(folder)
        self._raw = raw
        self._points = join([])
        self._hidden = 0  # how many points of other libraries were said to be left out
        self._rows: dict[Tag, np.ndarray] = {}  # where each tag's points are
        self.reload()

    def __repr__(self) -> str:
        return f"<Run {self._index.folder} with {len(self.tags)} tags>"

    @property
    def tags(self) -> dict[str, str]:
        """Each tag's kind, such as "scalar", "histogram", "image", "audio", "text" or "tensor"."""
        return {tag.name: tag.kind for tag in self._rows if tag.kind != "hparams"}

    @property
    def hparams(self) -> dict[str, Any]:
        """The latest value of each hyperparameter. Dots join nested names; secrets are masked."""
        self._refuse_a_parent_of_runs()
        names = [name for name, kind in self._rows if kind == "hparams"]
        series = [self._load(name, "hparams", decoders.hparams, skip_bad=True) for name in names]
        dicts = [hparams for each in series for hparams in each.values]
        return mask_secrets({name: value for hparams in dicts for name, value in hparams.items()})

    def scalars(self, tag: str) -> Series[np.ndarray]:
        """Each value is a number. A tag that the run lacks raises `KeyError`, as for all kinds."""
        rows, points = self._find(tag, "scalar"), self._points
        return Series(points["step"][rows], points["value"][rows], points["wall_time"][rows])

    def histograms(self, tag: str) -> Series[list]:
        """Each value has `edges` and `counts`."""
        return self._load(tag, "histogram", decoders.histogram)

    def images(self, tag: str) -> Series[list]:
        """Each value has `data` and `numpy()`. Several images of one event repeat its step."""
        return _flatten(self._load(tag, "image", decoders.images))

    def audio(self, tag: str) -> Series[list]:
        """Each value has `data`, `sample_rate` and `numpy()`."""
        return _flatten(self._load(tag, "audio", decoders.audio))

    def text(self, tag: str) -> Series[list]:
        """Each value is a string, or nested lists of strings."""
        return self._load(tag, "text", decoders.text)

    def tensors(self, tag: str) -> Series[list]:
        """Each value is an array. Serves `generic`, PR curves and all else that is a tensor."""

        def decode(value: Any) -> np.ndarray:
            if not value.HasField("tensor"):
                raise KeyError(f"{tag!r} holds no tensors: its kind is {self.tags[tag]}.")
            return decoders.tensor(value)

        return self._load(tag, self.tags.get(tag, "tensor"), decode)

    def reload(self) -> bool:
        """Reads only what was written since, and returns whether there was anything."""
        index = self._index
        if not index.update():
            return False
        visibility = Visibility(index)
        if self._raw:
            points = join([file.points for file in index.files])
        else:
            masks = visibility.masks()
            points = index.select(masks)
            hidden = sum(int((~masks[f.number]).sum()) for f in index.files if not f.header)
            if hidden > self._hidden:
                warn_of_hidden(index, hidden)
            self._hidden = hidden
        points = visibility.in_order(points)
        # A stable sort of 16-bit keys is a radix sort, which takes linear time.
        keys = points["tag"].astype(np.min_scalar_type(len(index.tags)))
        ends = np.cumsum(np.bincount(keys, minlength=len(index.tags)))
        groups = zip(index.tags, np.split(np.argsort(keys, kind="stable"), ends), strict=False)
        self._points = points
        self._rows = dict(sorted((tag, group) for tag, group in groups if len(group)))
        return True

    def follow(self, interval: float = 1.0, timeout: float | None = None) -> Iterator[Self]:
        """Yields this run now and whenever it has changed, until `timeout` quiet seconds pass."""
        self.reload()
        while True:
            yield self
            since = time.monotonic()
            while not self.reload():
                if timeout is not None and time.monotonic() - since >= timeout:
                    return
                time.sleep(interval)

    def _find(self, tag: str, kind: str) -> np.ndarray:
        if (rows := self._rows.get(Tag(tag, kind))) is not None:
            return rows
        self._refuse_a_parent_of_runs()
        others = [name for name, its in self._rows if its == kind]
        hint = f"its kind is {self.tags[tag]}" if tag in self.tags else f"it has {others!s:.300}"
        raise KeyError(f"{self._index.folder} has no {kind} {tag!r}; {hint}.")

    def _refuse_a_parent_of_runs(self) -> None:
        folder = self._index.folder
        if not self._index.files and (below := folder.runs()):
            raise KeyError(f"{folder} has no events of its own; read one of {below!s:.300} in it.")

    def _load(
        self, tag: str, kind: str, decode: Callable[[Any], Any], skip_bad: bool = False
    ) -> Series[list]:
        index, points = self._index, self._points[self._find(tag, kind)]
        places = points[["file", "offset", "item"]].tolist()
        values = {}
        for row, event in enumerate(index.events(points)):
            number, offset, item = places[row]
            try:
                values[row] = decode(decoders.values_of(event)[item])
            except (DecodeError, RecursionError, ValueError) as error:
                file, cause = index.files[number], f"the value of {tag!r} cannot be read: {error}"
                if not skip_bad:
                    raise ValueError(
                        f"{index.folder}/{file.name}, byte {offset}: {cause}"
                    ) from None
                index.report(file, offset, cause)
        points = points[list(values)]
        return Series(points["step"].copy(), list(values.values()), points["wall_time"].copy())


def read_run(directory: Location, *, raw: bool = False) -> Run:
    """Reads the event files in one folder, ours or another library's.

    Args:
        directory: A folder or an fsspec URL.
        raw: Whether to keep the points that a restart abandoned.

    Example:
        >>> from summaries import SummaryWriter
        >>> with SummaryWriter("runs/b") as writer:
        ...     writer.scalar("loss", 0.5, step=10)
        >>> run = read_run("runs/b")
        >>> run.tags, run.scalars("loss").steps.tolist()
        ({'loss': 'scalar'}, [10])
    """
    return Run(existing_folder(directory), raw)


def read_runs(root: Location, *, raw: bool = False) -> dict[str, Run]:
    """Reads every folder with event files under `root`, which is itself named "."."""
    folder = existing_folder(root)
    return {name: Run(folder.below(name), raw) for name in folder.runs()}


def read_events(path: Location) -> Iterator[Event]:
    """Yields the `Event` protos of one file, restart markers included."""
    parent, name = os.path.split(path)
    folder = open_folder(parent)
    yield from (event for event, _ in parse_events(folder, name, 0, folder.size(name)))


def to_frame(runs: Run | Mapping[str, Run]) -> "pandas.DataFrame":
    """Returns every scalar point, in the columns run, tag, step, wall_time and value."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("A frame needs pandas: install Stepkeeper's `tables` extra.") from error

    named = {".": runs} if isinstance(runs, Run) else runs
    keys = [(name, tag) for name in named for tag in named[name]._rows if tag.kind == "scalar"]
    groups = [named[name]._points.take(named[name]._rows[tag]) for name, tag in keys]
    labels = pandas.DataFrame([(n, tag.name) for n, tag in keys], columns=["run", "tag"], dtype=str)
    frame = labels.take(np.repeat(np.arange(len(keys)), [len(group) for group in groups]))
    points = join(groups)
    columns = {column: points[column] for column in ("step", "wall_time", "value")}
    return frame.reset_index(drop=True).assign(**columns)


def _flatten(series: Series[list]) -> Series[list]:
    counts = [len(items) for items in series.values]
    values = [item for items in series.values for item in items]
    return Series(series.steps.repeat(counts), values, series.wall_times.repeat(counts))
