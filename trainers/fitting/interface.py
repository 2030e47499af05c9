"""`fit`: its arguments, and what happens before and after the training."""

import dataclasses
import functools
import inspect
import os
import random
import sys
import types
import warnings
from collections.abc import Collection
from typing import Any

import keras

from checkpointing import Keep
from trainers import frameworks
from trainers.fitting import callbacks as callbacks_module
from trainers.fitting import keras_internals, overrides
from trainers.fitting.backends import Backend, backend_of
from trainers.fitting.calls import coming_call
from trainers.fitting.data import Data, adapt
from trainers.fitting.epochs import KerasEpochs
from trainers.fitting.plan import Plan
from trainers.fitting.program import FitProgram
from trainers.loop import Loop
from trainers.run.run import Options
from trainers.run.schedule import Cadence, Target, check_count, finished_epochs
from trainers.run.settings import as_json
from trainers.seeding import current_seed, derive_seed, keeping_generators
from trainers.sources import Listener
from trainers.stepper import new_run


def fit(
    model: keras.Model,
    x: Any = None,
    y: Any = None,
    batch_size: int | None = None,
    epochs: int = 1,
    verbose: int | str = "auto",
    callbacks: Any = None,
    validation_split: float = 0.0,
    validation_data: Any = None,
    shuffle: bool | str = True,
    class_weight: dict | None = None,
    sample_weight: Any = None,
    initial_epoch: int = 0,
    steps_per_epoch: int | None = None,
    validation_steps: int | None = None,
    validation_batch_size: int | None = None,
    validation_freq: int | Collection[int] = 1,
    *,
    logdir: str | os.PathLike[str] | None = None,
    log_every: int | None = 100,
    save_every: int | None = None,
    keep: Keep = Keep(),  # noqa: B008 (it is immutable)
    config: Any = None,
    allow_changes: bool = False,
    max_seconds: float | None = None,
) -> keras.callbacks.History:
    """Trains like `model.fit`, so that a killed run resumes to the same weights and History.

    The arguments from `x` to `validation_freq` are those of `keras.Model.fit`. A later call with
    the same model and `logdir` trains further, as in Keras, and is kept in `fit-2/` and so on.

    Args:
        model: A compiled Keras model.
        logdir: The run's folder or URL. None trains without writing. `{id}` in it becomes a
            digest of what the call computes.
        log_every: Steps between the points of the step curves. None is each epoch's end.
        save_every: Steps between saves. None is each epoch's end, and every ten minutes.
        keep: Which checkpoints stay. Its metric is a key of the History, such as "val_loss".
        config: A dict or dataclass of the settings that define the run.
        allow_changes: Resume although the model, the data, a callback or a setting has changed.
        max_seconds: Save and return after about this long. The next call goes on from there.

    Returns:
        The History of all epochs, those before a restart included. Its `finished` is False if
        `max_seconds` ran out, and its `logdir` is the call's folder.

    Raises:
        NonFiniteError: A weight is NaN or infinite, and no callback has stopped the training.
        ChangedError: The run in `logdir` has another model, other data or other settings.
        TrainingError: That run has had more epochs, or this one could not be resumed.

    Example:
        >>> import keras, numpy as np
        >>> model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        >>> model.compile("sgd", "mse")
        >>> x, y = np.ones((64, 2)), np.zeros(64)
        >>> fit(model, x, y, epochs=3, verbose=0, logdir="runs/line").epoch
        [0, 1, 2]
    """
    arguments = {name: value for name, value in locals().items() if name != "model"}
    _check_model(model)
    if not overrides.has_own(model, "fit"):
        return _fit(model, None, **arguments)
    defaults = {name: x.default for name, x in inspect.signature(fit).parameters.items()}
    of_keras = inspect.signature(keras.Model.fit).parameters.keys()
    given = {k: x for k, x in arguments.items() if k in of_keras and x is not defaults[k]}
    rest = {k: defaults[k] if k in of_keras else x for k, x in arguments.items()}
    with overrides.standing_in(model, "fit", lambda **made: _fit(model, given, **rest | made)):
        return model.fit(**given)


def _fit(
    model: keras.Model, original: dict[str, Any] | None, **arguments: Any
) -> keras.callbacks.History:
    """`original` are the arguments from which a model's own `fit` has made these."""
    backend = backend_of(model)
    with frameworks.using(backend.arrays):
        return _fit_on(backend, model, original, arguments)


def _fit_on(
    backend: Backend, model: keras.Model, original: dict[str, Any] | None, arguments: dict[str, Any]
) -> keras.callbacks.History:
    given = types.SimpleNamespace(**arguments)
    _check_arguments(given)
    if (most := getattr(keras.config, "max_epochs", int)()) and most < given.epochs:
        warnings.warn(f"Limiting epochs to {most}, as keras.config says.", stacklevel=4)
        given.epochs = most
    call = coming_call(model, given.logdir)
    callbacks = callbacks_module.checked(given.callbacks, call.logdir)
    if not call.is_next(model, given.initial_epoch):
        print("This call of fit waits for the one before it, whose time ran out.", file=sys.stderr)
        return _empty_history(model)
    call.begin()

    names = "batch_size", "shuffle", "steps_per_epoch", "validation_split"
    settings = {name: arguments[name] for name in names}
    settings["class_weight"] = {str(k): float(v) for k, v in (given.class_weight or {}).items()}
    data, validation, evaluation = _data(given, call.number, model.steps_per_execution, backend)
    if original is not None:  # A library's pipeline may hide the data that it was made from.
        rows = [original.get(name) for name in ("x", "y", "sample_weight", "batch_size")]
        data = dataclasses.replace(data, given=rows, is_derived=True)
        held = [original.get(name) for name in ("validation_data", "validation_split")]
        validation = validation and dataclasses.replace(validation, given=held, is_derived=True)
    plan = Plan(
        model=model,
        call=call,
        data=data,
        validation=validation,
        validation_freq=given.validation_freq,
        initial_epoch=given.initial_epoch,
        epochs=given.epochs,
        callbacks=callbacks,
        verbose=given.verbose,
        settings=as_json(settings),
        evaluation=evaluation,
    )
    cadence, config = Cadence(given.log_every, None, given.save_every), given.config
    logdir = plan.folder([as_json(config), bool(model.run_eagerly), current_seed()])
    is_quiet, family = given.verbose == 0, call.key or ""
    options = Options(logdir, cadence, given.keep, config, given.allow_changes, is_quiet, family)
    history = _train(backend, plan, options, given.max_seconds)
    history.logdir = logdir
    return history


def _check_arguments(given: types.SimpleNamespace) -> None:
    counts = "batch_size", "steps_per_epoch", "validation_steps", "validation_batch_size"
    for name in ("epochs", "initial_epoch", *counts):
        check_count(name, getattr(given, name), lowest=int(name in counts))
    if not isinstance(given.validation_freq, Collection):
        check_count("validation_freq", given.validation_freq or 0, lowest=1)
    if given.max_seconds is not None and given.logdir is None:
        raise ValueError("max_seconds needs a logdir, from which the next call can go on.")
    if given.x is None:
        raise ValueError("x is None; give the training data.")


def _data(
    given: types.SimpleNamespace, number: int, group: int, backend: Backend
) -> tuple[Data, Data | None, dict[str, Any]]:
    """The training and validation data of call `number`, and the arguments for `evaluate`."""
    rows, held = (given.x, given.y, given.sample_weight), given.validation_data
    if given.validation_split and held is None:
        rows, held = _split(rows, given.validation_split)
    elif given.validation_split:
        _warn_unused("validation_split", "there is validation_data")
    elif held is None and (given.validation_steps or given.validation_batch_size):
        _warn_unused("validation_steps or validation_batch_size", "there is no validation data")
    # The first call's order is that which a Trainer gives the same data.
    seed = current_seed() if number == 1 else derive_seed(current_seed(), "fit", number)
    batching = {name: getattr(given, name) for name in ("batch_size", "shuffle", "class_weight")}
    adapted = functools.partial(adapt, find_spec=backend.batch_spec, group=group)
    data = adapted(*rows, seed=seed, steps=given.steps_per_epoch, **batching)
    if held is None:
        return data, None, {}
    parts = keras.utils.unpack_x_y_sample_weight(held)
    evaluation = dict(zip(("x", "y", "sample_weight"), parts, strict=True))
    evaluation["batch_size"] = given.validation_batch_size or given.batch_size
    evaluation["steps"] = given.validation_steps
    seed = derive_seed(seed, "validation")
    return data, adapted(**evaluation, seed=seed, validates=True), evaluation


def _train(
    backend: Backend, plan: Plan, options: Options, max_seconds: float | None
) -> keras.callbacks.History:
    model, placement = plan.model, backend.placement

    def open_source(listener: Listener) -> KerasEpochs:
        return KerasEpochs(plan.data, listener, placement, plan.initial_epoch)

    run = new_run(options, backend.mode, placement, open_source, backend.environment)
    program = FitProgram(model, plan, run, backend)
    callbacks, loop = program.callbacks, Loop(run, program.stepper, program)
    try:
        with callbacks.model_files.watching():
            loop.train(Target(None, plan.epochs), max_seconds, False)
    except BaseException:
        callbacks.close_files()
        callbacks.release()
        raise
    finally:
        # The script's later draws, such as a new layer's, must not depend on a restart.
        random.setstate(program.script_random)
    callbacks.history.finished = run.is_over
    if run.is_over:
        with keeping_generators():
            callbacks.end(program.logs, in_last_epoch=finished_epochs(run.source) == plan.epochs)
        program.stepper.note_weights()
        run.waypoints.flush()
        plan.call.finish(
            run.progress.step, program.logs, program.sources, loop.starter.as_last_call
        )
    else:
        callbacks.close_files()
        plan.call.pause(model, plan.initial_epoch)
    callbacks.release()
    return callbacks.history


def _check_model(model: Any) -> None:
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"model is a {kind}; give a Keras 3 model first: fit(model, x, y, ...).")
    if not model.compiled:
        raise ValueError("The model is not compiled; call model.compile(...) before fit.")
    overrides.refuse_unless_honoured(model)


def _split(arrays: tuple, fraction: float) -> tuple[Any, Any]:
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split is {fraction!r}; give a fraction between 0 and 1.")
    return keras_internals.train_validation_split(arrays, fraction)


def _warn_unused(name: str, reason: str) -> None:
    warnings.warn(f"{name} has no effect: {reason}.", stacklevel=6)


def _empty_history(model: keras.Model) -> keras.callbacks.History:
    history = keras.callbacks.History()
    history.set_model(model)
    history.on_train_begin()
    history.finished, history.logdir = False, None
    return history
