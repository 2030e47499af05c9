"""Tells the points that count from those that a restart abandoned.

Our own files say so exactly, in their `limits`. A point of another library is abandoned if a file
that was written after its own has the same tag at the same step, or a START at or below that step.
"""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from summaries.index import File, Index, join

NO_END = np.iinfo(np.int64).max
_TAG_SPACING = 0x1E3779B97F4A7C15  # puts the keys of two tags further apart than any two steps


class Visibility:
    """The rules for one folder.

    Args:
        limits: Sizes of streams, which override those in the headers.
        scan: Yields a file's points, if the index does not hold them. Of ours, the header will do.
    """

    def __init__(
        self,
        index: Index,
        limits: Mapping[str, int] | None = None,
        scan: Callable[[File], Iterable[np.ndarray]] = lambda file: [file.points],
    ) -> None:
        repeats = _possible_repeats(index, scan)[::-1]  # a scan also fills in headers and times
        self._index, self._limits = index, {**index.limits(), **(limits or {})}
        # The rest is about the files of other libraries. These arrays have a row for each.
        foreign = self._foreign = [file for file in index.files if not file.header]
        self._numbers = np.array([file.number for file in foreign], int)
        self._times = np.array([file.times for file in foreign]).reshape(-1, 2)
        self._starts = np.array([min(f.restarts.values(), default=NO_END) for f in foreign], int)
        self._first_start = next((file for file in foreign if file.restarts), None)
        # The keys that may have been repeated, and the row of the last file that has each.
        self._repeated, places = np.unique(_keys(repeats), return_index=True)
        self._repeaters = np.searchsorted(self._numbers, repeats["file"][places])

    def under(self, limits: Mapping[str, int]) -> "Visibility":
        """Returns the rules as they would be with other sizes for some streams."""
        other = copy.copy(self)
        other._limits = {**self._limits, **limits}
        return other

    def masks(self) -> list[np.ndarray]:
        """Returns the `mask` of all the points of each file."""
        return [self.mask(file, file.points) for file in self._index.files]

    def mask(self, file: File, points: np.ndarray) -> np.ndarray:
        """Returns which of these points of `file` count."""
        later = (self._numbers > file.number) & ~self._beside(file)
        steps, mask = points["step"], np.ones(len(points), bool)
        if (restart := self._starts[later].min(initial=NO_END)) < NO_END:
            mask &= steps < restart
        if file.header:
            inside = points["offset"] - file.body
            size = self._limits.get(file.header.stream, NO_END) - file.header.offset
            return mask & (inside >= 0) & (inside < size)
        if later.any() and len(self._repeated):
            keys = _keys(points)
            nearest = np.searchsorted(self._repeated, keys).clip(max=len(self._repeated) - 1)
            mask &= (self._repeated[nearest] != keys) | ~later[self._repeaters[nearest]]
        # A run's first START may follow points of the very session that it announces.
        for offset, step in list(file.restarts.items())[file is self._first_start :]:
            mask &= (points["offset"] > offset) | (steps < step)
        return mask

    def in_order(self, points: np.ndarray) -> np.ndarray:
        """Interleaves points by time, if other libraries wrote some files side by side."""
        if any((self._beside(f) & (self._numbers != f.number)).any() for f in self._foreign):
            return points.take(np.argsort(points["wall_time"], kind="stable"))
        return points

    def _beside(self, file: File) -> np.ndarray:
        """Returns which files of other libraries overlap `file` in time."""
        return (self._times[:, 0] < file.times[1]) & (self._times[:, 1] > file.times[0])


def _possible_repeats(index: Index, scan: Callable[[File], Iterable[np.ndarray]]) -> np.ndarray:
    """Returns the points of other libraries whose steps are no higher than an earlier file's."""
    repeats, highest = [], -NO_END
    for file in index.files:
        before = highest
        for points in scan(file):
            if file.header:
                break
            repeats.append(points[points["step"] <= before])
            highest = points["step"].max(initial=highest)
    return join(repeats)


def _keys(points: np.ndarray) -> np.ndarray:
    """Returns one number for each point's tag and step."""
    return points["tag"].astype(np.int64) * _TAG_SPACING + points["step"]


def warn_of_hidden(index: Index, count: int) -> None:
    warnings.warn(
        f"{count} points of another library in {index.folder} are left out, because a later "
        "file there has replaced them. To keep them, use raw=True (--raw).",
        stacklevel=3,
    )
