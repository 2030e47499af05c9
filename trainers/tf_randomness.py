"""Makes TensorFlow's random ops a function of the run's seed and the step's number.

`tf.random.normal` and its kin count their own calls, in a kernel that starts at 0 in every process.
So while a step is traced, each is replaced by its stateless twin. The twins, and `keras.random`
with no seed, draw from one generator that is set anew before each step. Nothing needs saving.
Ops that have a `seed=` of their own share their seeds instead, as `op_seeds` explains.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from trainers import op_seeds, tf_internals
from trainers.randomness import Randomness

_DRAWS_BETWEEN_CLEARS = 20_000
_DRAWS_PER_REPLICA = 1 << 20


def _parameterized_truncated_normal(op: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    shape, *parameters = op.inputs  # Each has one value, or one for each row.
    as_column = tf.concat([[-1], tf.ones([tf.size(shape) - 1], tf.int32)], axis=0)
    columns = [tf.broadcast_to(tf.reshape(p, as_column), shape) for p in parameters]
    return tf.random.stateless_parameterized_truncated_normal(shape, seed, *columns)


def _bounding_box(op: tf.Operation, seed: tf.Tensor) -> Sequence[tf.Tensor]:
    names = ("aspect_ratio_range", "area_range", "max_attempts", "use_image_if_no_bounding_boxes")
    size, boxes, covered = op.inputs
    options = {name: op.get_attr(name) for name in names}
    return tf.image.stateless_sample_distorted_bounding_box(size, boxes, seed, covered, **options)


def _shuffle(op: tf.Operation, seed: tf.Tensor) -> tf.Tensor:
    rows = op.inputs[0]
    if not tf_internals.is_compiling_with_xla() or rows.shape.rank == 0:
        return tf.random.experimental.stateless_shuffle(rows, seed)
    keys = tf.random.stateless_uniform(tf.shape(rows)[:1], seed, None, None, tf.int32)
    return tf.gather(rows, tf.argsort(keys, stable=True))  # XLA has no stateless shuffle.


def _samples_shape(op: tf.Operation) -> tf.Tensor:
    shape, parameter = op.inputs
    return tf.concat([shape, tf.shape(parameter, shape.dtype)], axis=0)


def _plain(twin: Callable) -> Callable:
    return lambda op, seed: twin(shape=op.inputs[0], seed=seed, dtype=op.outputs[0].dtype)


_TWINS: dict[str, Callable[[tf.Operation, tf.Tensor], Any]] = {
    "RandomStandardNormal": _plain(tf.raw_ops.StatelessRandomNormal),
    "RandomUniform": _plain(tf.raw_ops.StatelessRandomUniform),
    "TruncatedNormal": _plain(tf.raw_ops.StatelessTruncatedNormal),
    "RandomUniformInt": lambda op, seed: tf.raw_ops.StatelessRandomUniformInt(
        shape=op.inputs[0], seed=seed, minval=op.inputs[1], maxval=op.inputs[2]
    ),
    "Multinomial": lambda op, seed: tf.random.stateless_categorical(
        *op.inputs, seed, op.outputs[0].dtype
    ),
    "RandomShuffle": _shuffle,
    "RandomGamma": lambda op, seed: tf.raw_ops.StatelessRandomGammaV2(
        shape=_samples_shape(op), seed=seed, alpha=op.inputs[1]
    ),
    "RandomPoissonV2": lambda op, seed: tf.raw_ops.StatelessRandomPoisson(
        shape=_samples_shape(op), seed=seed, lam=op.inputs[1], dtype=op.outputs[0].dtype
    ),
    "ParameterizedTruncatedNormal": _parameterized_truncated_normal,
    "SampleDistortedBoundingBoxV2": _bounding_box,
}


@functools.lru_cache(maxsize=8)
def _generator(thread: int, strategy: tf.distribute.Strategy | None) -> keras.random.SeedGenerator:
    """Trainers share it, since they may share a `tf.function` that has captured it."""
    with strategy.scope() if strategy else contextlib.nullcontext():
        return keras.random.SeedGenerator(0, name="step_seed")


class TensorFlowRandomness(Randomness):
    """Seeds those too.

    Attributes:
        variable: The generator's state. A compiled step that does not read it draws nothing.
    """

    def __init__(self, seed: int, strategy: tf.distribute.Strategy | None) -> None:
        # Parameter servers' workers would race for the variable, and are not exact anyway.
        self._replaces = not isinstance(strategy, tf.distribute.ParameterServerStrategy)
        super().__init__(
            seed, _generator(threading.get_ident(), strategy if self._replaces else None)
        )
        self.variable: tf.Variable = self._generator.state.value
        self._latest: dict[str, int] = {}
        self._eager_draws = 0
        self._originals: dict[Any, tf.Tensor] = {}  # By twin, during a trace.
        self._is_initializing = False

    def start(self, purpose: str, number: Any) -> None:
        """Sets the generator for a purpose, such as "update", at a step. It can be traced."""
        state = self._state_at(purpose, number)
        if tf.is_tensor(number):
            state = tf.cast(tf.stack(state), self.variable.dtype)
        self.variable.assign(state, read_value=False)

    @contextlib.contextmanager
    def tracing(self) -> Iterator[None]:
        """Makes the functions that are traced inside draw from the generator."""
        if not self._replaces:
            yield
            return
        with (
            tf_internals.intercepting_ops(self._replace),
            super().tracing(),
            tf.variable_creator_scope(self._create_variable),
        ):
            try:
                yield
            finally:
                self._originals.clear()

    def move_to(self, purpose: str, number: int) -> None:
        """Like `start`, for Python code that may also draw eagerly."""
        # Each eager draw leaves a kernel behind, which would go on if its step came again.
        again = number <= self._latest.get(purpose, -1)
        if self._eager_draws >= (1 if again else _DRAWS_BETWEEN_CLEARS):
            tf_internals.clear_kernel_cache()
            self._eager_draws = 0
        self._latest[purpose] = number
        self.start(purpose, number)

    def _replace(self, op_type: str, inputs: Any, outputs: Sequence, attrs: Any) -> Any:
        if op_type not in _TWINS or self._is_initializing:
            return None
        if tf.executing_eagerly():
            self._eager_draws += 1
            return None
        op = outputs[0].op
        if op.type != op_type or op_seeds.is_in_dataset(op.graph) or tf_internals.is_vectorizing():
            return None
        own_seed = op_seeds.given_seed(op)
        seed = None if own_seed is None else op_seeds.shared_seed(own_seed, self._generator)
        drawn = tf.cast(self._generator.next(), tf.int32)  # Every op moves the generator on.
        seed = drawn if seed is None else seed
        if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
            seed += tf.stack([0, replica.replica_id_in_sync_group * _DRAWS_PER_REPLICA])
        twins = tf.nest.flatten(_TWINS[op_type](op, seed))
        for twin, original in zip(twins, outputs, strict=True):
            twin.set_shape(original.shape)
            self._originals[twin.ref()] = original
        return twins

    def _create_variable(self, create: Callable, **arguments: Any) -> tf.Variable:
        """Gives an initial value its stateful ops back, as it is lifted out of the graph.

        TensorFlow never runs a trace that has made variables. It traces the function again.
        """
        value: Any = arguments.get("initial_value")
        if tf.is_symbolic_tensor(value):
            arguments["initial_value"] = self._originals.get(value.ref(), value)
            for twin, original in self._originals.items():
                if original.graph is value.graph:
                    tf_internals.reroute(twin.deref(), original)
        before, self._is_initializing = self._is_initializing, True
        try:
            return create(**arguments)
        finally:
            self._is_initializing = before
