"""Tells the calls of `fit` on one folder apart.

Each call is a run of its own, so a restarted script finds the model after each call as it was.
"""

import contextlib
import dataclasses
import os
import posixpath
import weakref
from collections.abc import Callable
from typing import Any

import keras

from trainers.fitting.curves import numbers
from trainers.seeding import derive_seed, keeping_generators

_Calls = dict[str | None, "Call"]
_by_model: weakref.WeakKeyDictionary[keras.Model, _Calls] = weakref.WeakKeyDictionary()


@dataclasses.dataclass
class Call:
    """The coming call of `fit` for one model and folder.

    Attributes:
        key: The same for every way to write `root`.
        number: From 1. A call that fails or runs out of time keeps its number.
        first_step: The steps of the calls before it.
        follows: A hash of how those ended.
        chosen: Its folder, once an `{id}` in `root` has been filled in.
    """

    root: str | None
    key: str | None
    number: int = 1
    first_step: int = 0
    follows: int = 0
    chosen: str | None = None
    _paused: tuple | None = None
    _earlier_sources: list = dataclasses.field(default_factory=list)
    _as_earlier_call: Callable = contextlib.nullcontext

    @property
    def logdir(self) -> str | None:
        if self.root is None or self.number == 1:
            return self.chosen or self.root
        return self.chosen or posixpath.join(self.root, f"fit-{self.number}")

    def is_next(self, model: keras.Model, initial_epoch: int) -> bool:
        """False if this one ran out of time, and the script has gone on to its next phase."""
        return self._paused in (None, (model.optimizer, initial_epoch))

    def begin(self) -> None:
        """Leaves the last call's data as its training did, since this call may read it too."""
        sources, self._earlier_sources = self._earlier_sources, []
        with self._as_earlier_call() if sources else contextlib.nullcontext():
            for source in (source for source in sources[::-1] if not source.is_paused):
                with keeping_generators(source=source):
                    source.catch_up()
        self._as_earlier_call = contextlib.nullcontext

    def pause(self, model: keras.Model, initial_epoch: int) -> None:
        self._paused = model.optimizer, initial_epoch

    def finish(
        self, step: int, logs: dict[str, Any] | None, sources: list, as_this_call: Callable
    ) -> None:
        """Inside `as_this_call()`, what changes counts as this call's doing."""
        self.chosen = None
        self.follows = derive_seed(self.follows, step, repr(sorted(numbers(logs or {}).items())))
        self.number, self.first_step = self.number + 1, step
        self._paused, self._earlier_sources = None, [x for x in sources if x.is_behind]
        if self._earlier_sources:
            self._as_earlier_call = as_this_call


def coming_call(model: keras.Model, logdir: str | os.PathLike[str] | None) -> Call:
    root = key = None if logdir is None else os.path.expanduser(logdir)
    if root is not None:
        key = root.rstrip("/") if "://" in root else os.path.realpath(root)
    call = _by_model.setdefault(model, {}).setdefault(key, Call(root, key))
    call.root = root
    return call
