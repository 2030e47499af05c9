"""Tells the points that count from those that a restart abandoned.

Our own files say so exactly, in their `limits`. For other libraries it is inferred: a file that was
written after another, and has a START or begins a tag at an earlier step, is taken for a restart.
"""

import warnings
from collections.abc import Mapping

import numpy as np

from summaries.index import File, Index

NO_END = np.iinfo(np.int64).max


class Visibility:
    """Needs the header of each of our files, and the other files scanned to their ends."""

    def __init__(self, index: Index, limits: Mapping[str, int]) -> None:
        self._index, self._limits = index, limits
        foreign = self._foreign = [file for file in index.files if not file.header]
        self._numbers = np.array([file.number for file in foreign], int)
        self._times = np.array([file.times for file in foreign]).reshape(-1, 2)
        starts = [min(file.restarts.values(), default=NO_END) for file in foreign]
        self._starts = np.array(starts, np.int64)
        self._begins = np.full((len(foreign), len(index.tags)), NO_END)
        for row, file in zip(self._begins, foreign, strict=True):
            row[list(file.begins)] = list(file.begins.values())
        self._first_start = next((file for file in foreign if file.restarts), None)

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
        if later.any():
            ends = self._begins[later].min(axis=0)[points["tag"]]
            mask &= (steps < ends) | (ends == NO_END)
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


def warn_of_hidden(index: Index, count: int) -> None:
    warnings.warn(
        f"{count} points of another library in {index.folder} are left out, because a later "
        "run or restart there went back to their steps. To keep them, use raw=True (--raw).",
        stacklevel=3,
    )
