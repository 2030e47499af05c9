"""The private Keras names that `fit` needs. The comparisons with Keras's own `fit` hold them."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras.src.saving import saving_api
from keras.src.trainers.data_adapters import (
    array_data_adapter,
    array_slicing,
    data_adapter_utils,
    get_data_adapter,
)
from keras.src.trainers.epoch_iterator import EpochIterator
from keras.src.utils.python_utils import pythonify_logs

__all__ = ["get_data_adapter", "pythonify_logs"]

train_validation_split = array_slicing.train_validation_split
class_weight_to_sample_weights = data_adapter_utils.class_weight_to_sample_weights

_callbacks = keras.callbacks
NOT_STATE: dict[Any, set[str]] = {
    _callbacks.Callback: {"params", "_model"},
    # These two are set together at the first epoch's end, which may flip the sign of `min_delta`.
    (_callbacks.EarlyStopping, _callbacks.ReduceLROnPlateau, _callbacks.ModelCheckpoint): {
        "monitor_op",
        "min_delta",
    },
    _callbacks.CSVLogger: {"csv_file", "writer", "append_header"},
    _callbacks.TensorBoard: {
        "_batch_trace_context",
        "_is_tracing",
        "_prev_summary_state",
        "_profiler_started",
        "_push_writer",
        "_summary_module",
        "_writers",
    },
}
"""By class, the attributes that a callback makes anew in each process."""


def is_of_arrays(adapter: Any) -> bool:
    return isinstance(adapter, array_data_adapter.ArrayDataAdapter)


def first_batch(adapter: Any, x: Any) -> Any:
    """That of an adapter of `x`. No thread is left reading."""
    if isinstance(x, keras.utils.PyDataset):
        return adapter._standardize_batch(x[0])
    return next(iter(adapter.get_numpy_iterator()))


def for_jax(batch: Any) -> Any:
    """A batch of any library's tensors as arrays that JAX takes."""
    return next(data_adapter_utils.get_jax_iterator([batch]))


def arrays_of(adapter: Any) -> tuple[Any, int]:
    """The arrays behind a data adapter, cast as Keras does, and its batch size."""
    return array_slicing.convert_to_sliceable(adapter._inputs, "tensorflow"), adapter.batch_size


def shuffled_dataset(adapter: Any, seed: int) -> Any:
    """An array adapter's batches. Some versions shuffle by `seed`, others by the global seed."""
    adapter._epoch = seed
    return adapter.get_tf_dataset()


def generated_batches(adapter: Any) -> Iterator:
    """All batches of a generator, those that its adapter has looked at included."""
    return adapter.generator()


def as_sparse_tensor(value: Any) -> Any:
    """A sparse matrix of SciPy or JAX as TensorFlow's, and anything else as it is."""
    if data_adapter_utils.is_jax_sparse(value):
        return data_adapter_utils.jax_sparse_to_tf_sparse(value)
    is_sparse = data_adapter_utils.is_scipy_sparse(value)
    return data_adapter_utils.scipy_sparse_to_tf_sparse(value) if is_sparse else value


def strategy_of(model: keras.Model) -> Any:
    """The TensorFlow strategy in whose scope the model was made."""
    return model._distribute_strategy


def build(model: keras.Model, batch: Any) -> None:
    """Makes the variables of a model, its metrics and its optimizer, without running it."""
    model._symbolic_build(data_batch=batch)


def build_if_shapes_tell(model: keras.Model, batch: Any) -> None:
    """Makes the variables of the metrics and the optimizer, if no code need run to know them.

    TensorFlow traces a step twice if it makes variables.
    """
    outputs, y = (
        getattr(model, "outputs", None) or [],
        keras.utils.unpack_x_y_sample_weight(batch)[1],
    )
    if len(outputs) != 1 or getattr(getattr(y, "shape", None), "rank", None) is None:
        return
    layers = model._flatten_layers()
    is_stock = all(
        x.built and type(x).__module__.startswith("keras.") and type(x) is not keras.layers.Lambda
        for x in layers
    )
    if not is_stock or outputs[0].shape[-1:] == (None,):
        return
    if keras.tree.is_nested(getattr(model, "_functional", model)._outputs_struct):
        return
    if (metrics := model._compile_metrics) is not None and not metrics.built:
        metrics.build(keras.KerasTensor(tuple(y.shape)), outputs[0])
    if model.trainable_weights and not model.optimizer.built:
        model.optimizer.build(model.trainable_weights)


def traces_first_size(model: keras.Model) -> bool:
    """Whether Keras would take each batch out in Python, and so see the first one's size."""
    inner = [code for code in model._make_function.__code__.co_consts if inspect.iscode(code)]
    in_python = any(x.co_name == "function" and "get_next_as_optional" in x.co_names for x in inner)
    return in_python and model.steps_per_execution == 1


@contextlib.contextmanager
def weighing_output_losses(model: keras.Model, weigh: Callable) -> Iterator[None]:
    """Where Keras gives the mean of one output's loss a weight of None, uses `weigh(mean)`."""
    loss = model._compile_loss

    def update(mean: keras.metrics.Mean, value: Any, **given: Any) -> None:
        if given.get("sample_weight", 1) is None:
            given["sample_weight"] = weigh(mean)
        type(mean).update_state(mean, value, **given)

    def shadow(owner: Any, name: str, method: Callable) -> None:
        vars(owner)[name] = method
        stack.callback(vars(owner).pop, name, None)

    def shadow_means() -> None:
        for mean in loss.metrics:
            shadow(mean, "update_state", functools.partial(update, mean))

    def build(*args: Any) -> None:
        type(loss).build(loss, *args)
        shadow_means()

    with contextlib.ExitStack() as stack:
        if loss is not None:
            shadow(loss, "build", build)
            shadow_means()
        yield


def is_profiling(callback: keras.callbacks.TensorBoard) -> bool:
    return callback._should_trace


def replace_writers(callback: keras.callbacks.TensorBoard, writers: dict, scopes: Callable) -> None:
    """Gives the callback other writers, and `scopes(writer, batch)` to put around the steps."""

    def push(writer: Any, batch: int) -> None:
        if callback.update_freq != "epoch":
            callback._prev_summary_state.append(both := scopes(writer, batch))
            for scope in both:
                scope.__enter__()

    callback._close_writers()
    callback._writers, callback._push_writer = writers, push


def give_writers_back(callback: keras.callbacks.TensorBoard) -> None:
    if vars(callback).pop("_push_writer", None):
        callback._writers = {}


@contextlib.contextmanager
def around_saves(saving: Callable[[str], contextlib.AbstractContextManager]) -> Iterator[None]:
    """Has `model.save` and `model.save_weights` write their file inside `saving(path)`."""

    def wrapped(save: Callable, model: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(filepath, str | os.PathLike)
        with saving(os.fspath(filepath)) if is_path else contextlib.nullcontext():
            return save(model, filepath, *args, **kwargs)

    with contextlib.ExitStack() as stack:
        for name in ("save_model", "save_weights"):
            stack.callback(setattr, saving_api, name, save := getattr(saving_api, name))
            setattr(saving_api, name, functools.partial(wrapped, save))
        yield


def batch_number(taken: int, group: int) -> int:
    """What Keras tells callbacks after a group of batches, the last of which was number `taken`."""
    return (taken - 1) // group * group + (group - 1) * _tells_last_of_group()


@functools.cache
def _tells_last_of_group() -> bool:
    return len(next(iter(EpochIterator(np.zeros(1))))) == 3


def keep_average(callback: keras.callbacks.SwapEMAWeights) -> None:
    """What this callback does after the last epoch: it drops the weights that are not averaged."""
    if callback.swap_on_epoch and callback._ema_weights_in_model:
        callback._finalize_ema_values()
