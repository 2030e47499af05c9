"""Calls Keras callbacks as `Model.fit` does, and keeps their state over a restart."""

import contextlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
from keras.callbacks import (
    BackupAndRestore,
    Callback,
    CallbackList,
    CSVLogger,
    ModelCheckpoint,
    ProgbarLogger,
    SwapEMAWeights,
    TensorBoard,
)

from summaries import mask_urls
from trainers.fitting import files, keras_internals
from trainers.fitting.callback_state import CallbackState, hooks_of
from trainers.fitting.steps import Logs
from trainers.run.folder import RunFolder
from trainers.watch.code import names_in
from trainers.watch.digests import digest
from trainers.watch.steering import by_name

if TYPE_CHECKING:
    from trainers.fitting.boards import Board

_BATCH_BEGIN = ("on_batch_begin", "on_train_batch_begin")
_TRAIN_BATCH = (*_BATCH_BEGIN, "on_batch_end", "on_train_batch_end")
_FILES = "model files"
_TEST_BATCH = ("on_test_batch_begin", "on_test_batch_end")
_TEST = ("on_test_begin", "on_test_end", *_TEST_BATCH)


def checked(callbacks: Any, logdir: str | None) -> list[Callback]:
    """The user's `callbacks` argument as a list, without those that `fit` stands in for."""
    if isinstance(callbacks, CallbackList):
        callbacks = callbacks.callbacks
    kept, shown = [], logdir and mask_urls(logdir)
    for callback in keras.tree.flatten(callbacks or []):
        if not isinstance(callback, Callback):
            raise TypeError(f"callbacks holds {callback!r}; give keras.callbacks.Callback objects.")
        if isinstance(callback, TensorBoard) and logdir and _is_same(callback.log_dir, logdir):
            raise ValueError(
                f"The TensorBoard callback writes to {shown}, where fit keeps its own curves. "
                "Remove the callback, or give it another log_dir."
            )
        if not isinstance(callback, BackupAndRestore):
            kept.append(callback)
        elif logdir:
            warnings.warn(f"BackupAndRestore is not used: fit saves in {shown}.", stacklevel=5)
        else:
            raise ValueError(
                "fit saves and resumes by itself; replace BackupAndRestore by logdir=."
            )
    return kept


def _is_same(folder: str, other: str) -> bool:
    return os.path.realpath(os.path.expanduser(folder)) == os.path.realpath(other)


class Callbacks:
    """The callbacks of one `fit`, with its History and its progress bar.

    Args:
        folder: The run's folder, if this process writes it.
        steering: Those that can change the training.
        step: The backend's `step_number`.

    Attributes:
        want_train_batches: Some callback must be called around each training batch.
        want_batch_begins: Some must be called before it, too.
        save_by_batch: Some may save the weights there.
        want_test_batches: Some must be called around each batch of a validation.
    """

    def __init__(
        self,
        callbacks: list[Callback],
        model: keras.Model,
        params: dict[str, Any],
        folder: RunFolder | None,
        steering: Iterable[Callback],
        step: Any,
    ) -> None:
        self._model = model
        bar = params["verbose"] != 0
        self._all = CallbackList(callbacks, True, bar, model, **params).callbacks
        self.history = model.history
        self._bars = [x for x in self._all if type(x) is ProgbarLogger]
        others = [x for x in self._all if x not in self._bars]
        self.want_train_batches = any(_listens(x, _TRAIN_BATCH) for x in others)
        self.want_batch_begins = any(_listens(x, _BATCH_BEGIN) for x in others)
        self.want_test_batches = any(_listens(x, _TEST_BATCH) for x in others)
        self.model_files = files.ModelFiles(others, folder)
        self._named = by_name(self._all)
        self._boards = {
            name: _board(x, step, digest(folder.absolute, name)[1:9])
            for name, x in self._named.items()
            if folder and isinstance(x, TensorBoard)
        }
        self._states = {
            name: CallbackState(x, name, matters=bool(folder) and x in steering)
            for name, x in self._named.items()
            if x in others
        }
        self.save_by_batch = any(_listens(x, _TRAIN_BATCH) and _saves(x) for x in others)
        for swap in self._of(SwapEMAWeights):
            # In what it takes for the last epoch, it drops weights that a longer run would need.
            swap.set_params(params | {"epochs": 0})

    @property
    def name_variables(self) -> bool:
        return any(state.names_variables for state in self._states.values())

    @property
    def have_set_values(self) -> bool:
        """Whether one has changed a value outside itself, which the data may read."""
        return any(state.has_set_values for state in self._states.values())

    def need_first_save(self, *, follows: bool) -> bool:
        """Whether a restart could not start afresh once they have written.

        It must know where this run's rows begin. And a call that `follows` another may start from
        the file that its own ModelCheckpoint overwrites.
        """
        appends = any(logger.append for logger in self._of(CSVLogger))
        return appends or (follows and bool(self._of(ModelCheckpoint)))

    def call(self, hook: str, *args: Any) -> None:
        """Calls a method of each callback. They share the logs, and may add to them."""
        for name, callback in self._named.items():
            state = self._states.get(name)
            with state.calling() if state else contextlib.nullcontext():
                getattr(callback, hook)(*args)

    def show(self, hook: str, *args: Any) -> None:
        """Calls a method of the progress bar alone."""
        for bar in self._bars:
            getattr(bar, hook)(*args)

    def begin(self, saved: Mapping[str, Any]) -> None:
        """Calls `on_train_begin`. It wipes state, so `load_state_dict` must come after it."""
        logs: Logs = {}
        if _FILES in saved or not saved:  # Format 2 has none.
            self.model_files.load_state_dict(saved.get(_FILES, {}))
        for name, callback in self._named.items():
            if not (isinstance(callback, CSVLogger) and name in saved):
                callback.on_train_begin(logs)
        for name, state in self._states.items():
            state.begin(saved.get(name, {}))

    def end(self, logs: Logs | None, *, in_last_epoch: bool) -> None:
        """Leaves the model as `Model.fit` would. None of this is saved."""
        for swap in self._of(SwapEMAWeights) if in_last_epoch else ():
            keras_internals.keep_average(swap)
        optimizer = self._model.optimizer
        if isinstance(optimizer, keras.Optimizer) and optimizer.built:
            optimizer.finalize_variable_values(self._model.trainable_weights)
        self.call("on_train_end", dict(logs or {}))

    def close_files(self) -> None:
        """For a `fit` that is left before the end of training."""
        for callback in self._of(CSVLogger | TensorBoard):
            with contextlib.suppress(Exception):  # It may not have begun.
                callback.on_train_end({})

    def release(self) -> None:
        """Leaves the callbacks fit for use with Keras."""
        for name in self._boards:
            keras_internals.give_writers_back(self._named[name])

    @contextlib.contextmanager
    def undone_on(self, error: type[BaseException], known: set[int]) -> Iterator[None]:
        """Puts back what a validation has changed, if that is cut short."""
        states = [x for name, x in self._states.items() if _listens(self._named[name], _TEST)]
        before = [(state, state.state_dict(known)) for state in states]
        try:
            yield
        except error:
            for state, saved in before:
                state.load_state_dict(saved)
            raise

    @contextlib.contextmanager
    def keeping_surroundings(self, known: set[int]) -> Iterator[None]:
        """For data that repeats its own changes to something that a callback changes too."""
        watches = [state.outside for state in self._states.values() if state.has_set_values]
        before = [(watch, watch.state_dict(known, variables=True)) for watch in watches]
        yield
        for watch, saved in before:
            watch.load_state_dict(saved)

    def state_dict(self, known: set[int]) -> dict[str, Any]:
        """Leaves out the variables and generators whose ids are `known`."""
        saved = {name: state.state_dict(known) for name, state in self._states.items()}
        for name, state in saved.items():
            if isinstance(callback := self._named[name], CSVLogger):
                state["file"] = np.frombuffer(files.read(callback.filename), np.uint8)
            if name in self._boards:
                state["board"] = self._boards[name].state_dict()
        return saved | {_FILES: self.model_files.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any], next_epoch: int) -> None:
        for name in filter(saved.__contains__, self._states):
            if isinstance(callback := self._named[name], CSVLogger):
                files.resume_csv(callback, saved[name]["file"].tobytes(), next_epoch)
            self._states[name].load_state_dict(saved[name])
        for name in self._boards.keys() & saved.keys():
            self._boards[name].load_state_dict(saved[name].get("board", {}))

    def _of(self, kind: Any) -> list[Any]:
        return [callback for callback in self._all if isinstance(callback, kind)]


def _board(callback: TensorBoard, step: Any, name: str) -> "Board":
    from trainers.fitting.boards import Board  # This callback needs TensorFlow on any backend.

    return Board(callback, step, name)


def _saves(callback: Callback) -> bool:
    code = [hook.__code__ for hook in hooks_of(callback) if hasattr(hook, "__code__")]
    return any("save" in name for each in code for name in names_in(each))


def _listens(callback: Callback, hooks: tuple[str, ...]) -> bool:
    """Whether one of these methods does anything. Some of Keras's own depend on a setting."""
    idle: type = Callback
    if isinstance(callback, ModelCheckpoint) and callback.save_freq == "epoch":
        idle = ModelCheckpoint
    elif isinstance(callback, TensorBoard) and callback.update_freq == "epoch":
        idle = Callback if keras_internals.is_profiling(callback) else TensorBoard
    methods = ((getattr(callback, hook), getattr(idle, hook)) for hook in hooks)
    return any(getattr(method, "__func__", None) is not unused for method, unused in methods)
