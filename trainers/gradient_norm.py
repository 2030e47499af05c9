"""`log_gradient_norm`, which has an optimizer note the size of the gradients that it is given."""

from typing import Any, TypeVar

from trainers.frameworks import is_a
from trainers.run.gauges import GRADIENT_NORM

_Optimizer = TypeVar("_Optimizer")


def log_gradient_norm(optimizer: _Optimizer) -> _Optimizer:
    """Has `fit`, a `Run` or a Trainer log the norm of all the gradients that an optimizer applies.

    Each summary then has `gradient_norm/NAME`: the norm at that step, before any clipping by the
    optimizer itself. Call it before the run begins. It changes no weight, but it is part of the
    program, like a metric, and takes a pass over the gradients in each step.

    Args:
        optimizer: One of Keras or of PyTorch. It is returned.

    Example:
        >>> import keras
        >>> optimizer = log_gradient_norm(keras.optimizers.Adam(global_clipnorm=1.0))
    """
    if is_a(optimizer, "keras.Optimizer"):
        # A LossScaleOptimizer gives its inner one the gradients at their true size.
        _follow_keras(getattr(optimizer, "inner_optimizer", optimizer))
    elif is_a(optimizer, "torch.optim.Optimizer"):
        _follow_torch(optimizer)
    else:
        raise TypeError(
            f"optimizer is a {type(optimizer).__name__}; give one of Keras or PyTorch. With any "
            "other, compute the norm in your step, and log it like the loss."
        )
    return optimizer


def _follow_keras(optimizer: Any) -> None:
    import keras

    if not hasattr(optimizer, GRADIENT_NORM):
        is_tensorflow = keras.backend.backend() == "tensorflow"
        (_follow_on_tensorflow if is_tensorflow else _follow_on_others)(optimizer)


def _follow_on_others(optimizer: Any) -> None:
    """Only an optimizer's own variables come out of JAX's stateless update."""
    from keras import ops

    norm, apply = optimizer.add_variable((), name=GRADIENT_NORM), optimizer.apply

    def noting(grads: Any, trainable_variables: Any = None) -> Any:
        grads = list(grads)
        dense = [ops.convert_to_tensor(x, "float32", sparse=False) for x in grads if x is not None]
        norm.assign(ops.sqrt(sum(ops.sum(ops.square(x)) for x in dense)))
        return apply(grads, trainable_variables)

    vars(optimizer).update({GRADIENT_NORM: norm, "apply": noting})


def _follow_on_tensorflow(optimizer: Any) -> None:
    import tensorflow as tf

    norm, apply = tf.Variable(0.0, trainable=False), optimizer.apply

    def noting(grads: Any, trainable_variables: Any = None) -> Any:
        if tf.distribute.has_strategy():
            raise ValueError(
                "log_gradient_norm does not work under a strategy, where each replica sees only "
                "its share of the gradients. Leave it out."
            )
        grads = list(grads)
        # A sparse gradient may name a row twice, so it is summed up first.
        dense = [tf.cast(tf.convert_to_tensor(x), tf.float32) for x in grads if x is not None]
        norm.assign(tf.linalg.global_norm(dense), read_value=False)
        return apply(grads, trainable_variables)

    setattr(optimizer, GRADIENT_NORM, norm)
    optimizer.apply = noting


def _follow_torch(optimizer: Any) -> None:
    """The norm is kept in the first group, where checkpoints save it."""
    import torch

    def note(optimizer: Any, *_: Any) -> None:
        groups = optimizer.param_groups
        grads = [x.grad.detach() for each in groups for x in each["params"] if x.grad is not None]
        values = [x.coalesce().values() if x.is_sparse else x for x in grads]
        if norms := [x.abs().float().norm().to(values[0].device) for x in values]:
            scale = getattr(optimizer, "grad_scale", None)  # A fused step unscales by itself.
            groups[0][GRADIENT_NORM] = torch.stack(norms).norm() / (1 if scale is None else scale)

    optimizer.param_groups[0].setdefault(GRADIENT_NORM, torch.zeros(()))
    optimizer.register_step_pre_hook(note)
