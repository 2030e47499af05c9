"""Writes a small copy of a large log. Memory goes with the points kept, not with those read."""

import itertools
import time
from collections.abc import Iterator

import numpy as np

from summaries import events, projector
from summaries.folders import Folder, Location, existing_folder, open_folder
from summaries.history import VERSION
from summaries.index import POINT, File, Index
from summaries.visibility import Visibility, warn_of_hidden

_PLACE = ["file", "offset", "item"]


def thin_runs(
    root: Location, output: Location, points: int = 1000, *, raw: bool = False
) -> dict[str, tuple[int, int]]:
    """Copies the runs under `root` to a new folder, with at most `points` points for each tag.

    A tag keeps its first and its last point, and the others are cut into equal stretches. Of each
    stretch, scalars keep the lowest and the highest value, so that spikes and NaNs stay. Other
    kinds keep one point. `root` is only read.

    Args:
        root: A folder or URL with event files at any depth.
        output: A folder or URL that has no event files, outside `root`.
        points: At least 2.
        raw: Whether to keep the points of other libraries that a restart seems to have abandoned.

    Returns:
        For each run, how many points it has and how many were kept.
    """
    if points < 2:
        raise ValueError(
            f"A tag keeps its first and last point, so {points} is too few; give 2 or more."
        )
    source, target = existing_folder(root), open_folder(output)
    if f"{target.real_name}/".startswith(source.real_name.rstrip("/") + "/"):
        raise ValueError(
            f"{target} is inside {source}, which is to stay as it is; choose another output."
        )
    if target.runs():
        raise FileExistsError(f"{target} has event files already; choose a new output.")
    return {run: _thin(source.below(run), target.below(run), points, raw) for run in source.runs()}


def _thin(source: Folder, target: Folder, most: int, raw: bool) -> tuple[int, int]:
    """Reads the folder three times: to learn what is abandoned, to count, and to choose."""
    index = Index(source)
    sizes = source.event_files()
    index.files = [File(name, i, size) for i, (name, size) in enumerate(sizes.items())]
    visibility = Visibility(index, scan=lambda file: index.scan(file, 0, file.size))

    def visible() -> Iterator[tuple[np.ndarray, int]]:
        """Yields points, and how many of another library's were left out of them."""
        for file in index.files:
            for points in index.scan(file, 0, file.size):
                shown = points if raw and not file.header else points[visibility.mask(file, points)]
                yield shown, 0 if file.header else len(points) - len(shown)

    counts, hidden = np.zeros(0, np.int64), 0
    for points, left_out in visible():
        more = np.bincount(points["tag"], minlength=len(index.tags))
        counts, hidden = more + np.pad(counts, (0, len(more) - len(counts))), hidden + left_out
    if hidden:
        warn_of_hidden(index, hidden)

    is_scalar = np.array([tag.kind == "scalar" for tag in index.tags[: len(counts)]], bool)
    sample = _Sample(counts, is_scalar, most)
    for points, _ in visible():
        sample.add(points)
    kept = visibility.in_order(sample.points())
    records = itertools.chain([events.record(file_version=VERSION)], index.copies(kept))
    target.publish(f"events.out.tfevents.{int(time.time())}.thin", records)
    projector.copy(index, kept, target)
    return int(counts.sum()), len(kept)


class _Sample:
    """Keeps the lowest and the highest point of each stretch, given how many points will come."""

    def __init__(self, counts: np.ndarray, is_scalar: np.ndarray, most: int) -> None:
        self._counts, self._seen = counts, np.zeros_like(counts)
        most = min(most, int(counts.max(initial=2)))
        # The stretches between a tag's first point and its last, each of which has its own.
        inner = np.where(is_scalar, (most - 2) // 2, most - 2)
        self._inner = np.where(counts <= most, (counts - 2).clip(0), inner)
        ends = np.cumsum(self._inner + 2)
        self._starts, slots = ends - self._inner - 2, int(ends.max(initial=0))
        self._extremes = np.full((2, slots), -np.inf)
        self._points = np.zeros((2, slots), POINT)

    def add(self, points: np.ndarray) -> None:
        tags = points["tag"]
        per_tag = np.bincount(tags, minlength=len(self._counts))
        places = np.empty(len(points), np.int64)  # of each point within its tag
        places[np.argsort(tags, kind="stable")] = np.arange(len(points))
        places += (self._seen - np.cumsum(per_tag) + per_tag)[tags]
        self._seen += per_tag

        last, inner = self._counts[tags] - 1, self._inner[tags]
        stretches = 1 + (places - 1) * inner // (last - 1).clip(1)
        stretches[places == 0] = 0
        stretches[places == last] = inner[places == last] + 1
        has_room = np.flatnonzero((inner > 0) | (places == 0) | (places == last))
        slots, values = (self._starts[tags] + stretches)[has_room], points["value"][has_room]
        # A NaN is the highest of all values, and never the lowest.
        ranks = np.where(np.isnan(values), [[-np.inf], [np.inf]], [-values, values])
        for extremes, chosen, rank in zip(self._extremes, self._points, ranks, strict=True):
            np.maximum.at(extremes, slots, rank)
            best = np.flatnonzero(rank == extremes[slots])
            filled, firsts = np.unique(slots[best], return_index=True)
            chosen[filled] = points[has_room[best[firsts]]]

    def points(self) -> np.ndarray:
        """Returns the chosen points, in the order of the files."""
        points = self._points.ravel()
        order = np.lexsort((points["item"], points["offset"], points["file"]))
        points = points[order[points["size"][order] > 0]]
        is_new = np.ones(len(points), bool)
        is_new[1:] = points[1:][_PLACE] != points[:-1][_PLACE]
        return points[is_new]
