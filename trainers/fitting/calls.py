"""Tells the calls of `fit` on one folder apart.

Each call is a run of its own, so a restarted script finds the model after each call as it was.
"""

import dataclasses
import os
import posixpath
import random
import weakref
from typing import Any

import keras
import xxhash

from trainers.fitting.curves import numbers
from trainers.fitting.data import Data
from trainers.seeding import derive_seed, keeping_generators

_Calls = dict[str | None, "Call"]
_by_model: weakref.WeakKeyDictionary[keras.Model, _Calls] = weakref.WeakKeyDictionary()
_starts: dict[str, dict[str, Any]] = {}
"""By folder, how the latest model that this process has fitted there started."""


@dataclasses.dataclass
class Call:
    """The coming call of `fit` for one model and folder.

    Attributes:
        key: The same for every way to write `root`.
        number: From 1. A call that fails or runs out of time keeps its number.
        first_step: The steps of the calls before it.
        follows: A hash of how those ended.
    """

    root: str | None
    key: str | None
    number: int = 1
    first_step: int = 0
    follows: int = 0
    _start: dict[str, Any] = dataclasses.field(default_factory=dict)
    _paused: tuple | None = None
    _earlier_sources: list = dataclasses.field(default_factory=list)

    @property
    def logdir(self) -> str | None:
        if self.root is None or self.number == 1:
            return self.root
        return posixpath.join(self.root, f"fit-{self.number}")

    def is_next(self, model: keras.Model, initial_epoch: int) -> bool:
        """False if this one ran out of time, and the script has gone on to its next phase."""
        return self._paused in (None, (model.optimizer, initial_epoch))

    def begin(self) -> None:
        """Leaves the last call's data as its training did, since this call may read it too."""
        while self._earlier_sources:
            if not (source := self._earlier_sources.pop()).is_paused:
                with keeping_generators(source=source):
                    source.catch_up()

    def note_start(self, model: keras.Model, data: Data) -> None:
        """Notes what tells a fold or a trial of a loop from the same script run again."""
        if self.key is not None and not self._start:
            weights = xxhash.xxh3_64(b"" if model.built else repr(random.getstate()).encode())
            for weight in model.weights:
                weights.update(weight.numpy().tobytes() if weight.dtype != "string" else b"")
            optimizer = model.optimizer
            rate = optimizer and keras.ops.convert_to_numpy(optimizer.learning_rate).item()
            self._start = {
                "other weights": weights.digest(),
                "another optimizer": (type(optimizer).__name__, rate),
                "other data": data.identity(),
            }

    def unlike_other_model(self) -> list[str]:
        """How this model started, unlike another one that this process has fitted in the folder."""
        other = _starts.get(self.key or "", self._start)
        return [what for what, value in other.items() if value != self._start[what]]

    def forget_other_model(self) -> None:
        """For a folder that turns out to hold no run."""
        _starts.pop(self.key or "", None)

    def pause(self, model: keras.Model, initial_epoch: int) -> None:
        _starts[self.key or ""] = self._start
        self._paused = model.optimizer, initial_epoch

    def finish(self, step: int, logs: dict[str, Any] | None, sources: list) -> None:
        _starts[self.key or ""] = self._start
        self.follows = derive_seed(self.follows, step, repr(sorted(numbers(logs or {}).items())))
        self.number, self.first_step = self.number + 1, step
        self._paused, self._earlier_sources = None, [x for x in sources if x.is_behind]


def coming_call(model: keras.Model, logdir: str | os.PathLike[str] | None) -> Call:
    root = key = None if logdir is None else os.path.expanduser(logdir)
    if root is not None:
        key = root.rstrip("/") if "://" in root else os.path.realpath(root)
    call = _by_model.setdefault(model, {}).setdefault(key, Call(root, key))
    call.root = root
    return call
