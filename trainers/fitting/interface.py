"""`fit`: its arguments, and what happens before and after the training."""

import math
import os
import random
import sys
import warnings
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from checkpointing import Keep
from trainers.engine.strategies import place
from trainers.fitting import callbacks as callbacks_module
from trainers.fitting import keras_internals
from trainers.fitting.calls import coming_call
from trainers.fitting.data import adapt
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
        NonFiniteError: The loss is NaN or infinite, and no callback has stopped the training.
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
    _check_model(model)
    _check_counts(0, epochs=epochs, initial_epoch=initial_epoch)
    _check_counts(1, batch_size=batch_size, steps_per_epoch=steps_per_epoch)
    _check_counts(1, validation_steps=validation_steps, validation_batch_size=validation_batch_size)
    if not isinstance(validation_freq, Collection):
        _check_counts(1, validation_freq=validation_freq or 0)
    if max_seconds is not None and logdir is None:
        raise ValueError("max_seconds needs a logdir, from which the next call can go on.")
    if x is None:
        raise ValueError("x is None; give the training data.")

    call = coming_call(model, logdir)
    checked_callbacks = callbacks_module.checked(callbacks, call.logdir)
    if not call.is_next(model, initial_epoch):
        print("This call of fit waits for the one before it, whose time ran out.", file=sys.stderr)
        return _empty_history(model)
    call.begin()

    if validation_split and validation_data is None:
        (x, y, sample_weight), validation_data = _split((x, y, sample_weight), validation_split)
    elif validation_split:
        _warn_unused("validation_split", "there is validation_data")
    elif validation_data is None and (validation_steps or validation_batch_size):
        _warn_unused("validation_steps or validation_batch_size", "there is no validation data")
    # The first call's order is that which a Trainer gives the same data.
    seed = current_seed() if call.number == 1 else derive_seed(current_seed(), "fit", call.number)
    batching: dict[str, Any] = {
        "batch_size": batch_size,
        "shuffle": shuffle,
        "class_weight": class_weight,
    }
    data = adapt(x, y, sample_weight, seed=seed, steps=steps_per_epoch, **batching)
    validation = None
    if validation_data is not None:
        validation = adapt(
            *keras.utils.unpack_x_y_sample_weight(validation_data),
            seed=derive_seed(seed, "validation"),
            batch_size=validation_batch_size or batch_size,
            steps=validation_steps,
            validates=True,
        )
    settings = batching | {"steps_per_epoch": steps_per_epoch, "validation_split": validation_split}
    settings["class_weight"] = {str(k): float(v) for k, v in (class_weight or {}).items()}
    plan = Plan(
        model=model,
        call=call,
        data=data,
        validation=validation,
        validation_freq=validation_freq,
        initial_epoch=initial_epoch,
        epochs=epochs,
        callbacks=checked_callbacks,
        verbose=verbose,
        settings=as_json(settings),
    )
    cadence = Cadence(log_every, None, save_every)
    logdir = plan.folder([as_json(config), bool(model.run_eagerly), current_seed()])
    options = Options(logdir, cadence, keep, config, allow_changes, verbose == 0, call.key or "")
    history = _train(model, plan, options, max_seconds)
    history.logdir = logdir
    return history


def _train(
    model: keras.Model, plan: Plan, options: Options, max_seconds: float | None
) -> keras.callbacks.History:
    mode = "eager" if model.run_eagerly else "xla" if model.jit_compile else "graph"
    placement = place(keras_internals.strategy_of(model), mode, math.inf)

    def open_source(listener: Listener) -> KerasEpochs:
        return KerasEpochs(plan.data, listener, placement.own_rows, plan.initial_epoch)

    run = new_run(options, mode, placement, open_source)
    program = FitProgram(model, plan, run, placement)
    callbacks = program.callbacks
    try:
        Loop(run, program.stepper, program).train(Target(None, plan.epochs), max_seconds, False)
    except BaseException:
        callbacks.close_files()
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
        plan.call.finish(run.progress.step, program.logs, program.sources)
    else:
        callbacks.close_files()
        plan.call.pause(model, plan.initial_epoch)
    return callbacks.history


def _check_model(model: Any) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(f"Keras's backend is {backend!r}; fit needs KERAS_BACKEND=tensorflow.")
    if not isinstance(model, keras.Model):
        kind = f"{type(model).__module__}.{type(model).__name__}"
        raise TypeError(f"model is a {kind}; give a Keras 3 model first: fit(model, x, y, ...).")
    if not model.compiled:
        raise ValueError("The model is not compiled; call model.compile(...) before fit.")
    for name in ("fit", "evaluate", "make_train_function", "make_test_function"):
        if getattr(type(model), name) is not getattr(keras.Model, name):
            warnings.warn(
                f"{type(model).__name__} has its own {name}, which fit does not call. Whatever "
                "that adds, such as preprocessing, must be in the data or in the model's steps.",
                stacklevel=3,
            )
    strategy = keras_internals.strategy_of(model)
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        raise ValueError("Keras's own step cannot run under parameter servers; use a Trainer.")
    if strategy and model.jit_compile:
        raise ValueError("fit cannot use XLA under a strategy; compile with jit_compile=False.")


def _check_counts(lowest: int, **counts: Any) -> None:
    for name, value in counts.items():
        check_count(name, value, lowest)


def _split(arrays: tuple, fraction: float) -> tuple[Any, Any]:
    if not 0 < fraction < 1:
        raise ValueError(f"validation_split is {fraction!r}; give a fraction between 0 and 1.")
    return keras_internals.train_validation_split(arrays, fraction)


def _warn_unused(name: str, reason: str) -> None:
    warnings.warn(f"{name} has no effect: {reason}.", stacklevel=3)


def _empty_history(model: keras.Model) -> keras.callbacks.History:
    history = keras.callbacks.History()
    history.set_model(model)
    history.on_train_begin()
    history.finished, history.logdir = False, None
    return history
