"""`fit` on TensorFlow, with the Trainer's engine, audit and strategies."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from trainers.checks import machine
from trainers.engine.engine import Engine
from trainers.engine.replicas import batch_size, replica_loss
from trainers.engine.strategies import place
from trainers.engine.tensorflow import TensorFlowEngine
from trainers.errors import TrainingError
from trainers.fitting import keras_internals
from trainers.fitting.backends import Backend
from trainers.fitting.steps import Logs, Step
from trainers.graphs import components
from trainers.run.run import Run
from trainers.sources import Source
from trainers.stepper import Stepper
from trainers.tf_randomness import TensorFlowRandomness
from trainers.tf_stepper import TensorFlowStepper


class TensorFlowBackend(Backend):
    arrays = "tensorflow"

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        strategy = keras_internals.strategy_of(model)
        if isinstance(strategy, tf.distribute.ParameterServerStrategy):
            raise ValueError("Keras's own step cannot run under parameter servers; use a Trainer.")
        with_xla = model.jit_compile and not strategy  # It cannot compile a split by replica.
        self.mode = "eager" if model.run_eagerly else "xla" if with_xla else "graph"
        self.placement = place(strategy, self.mode, math.inf)
        self._graph: tf.Graph | None = None

    def environment(self, replicas: int) -> dict[str, Any]:
        return machine.environment(replicas)

    def problems(self) -> Iterator[str]:
        return machine.problems()

    def batch_spec(self, adapter: Any, x: Any) -> Any:
        """For data that Python reads, the specs that its batches have in common."""
        if isinstance(x, tf.data.Dataset) or keras_internals.is_of_arrays(adapter):
            return None
        specs = adapter.get_tf_dataset().element_spec
        return tf.nest.map_structure(lambda x: None if isinstance(x, tf.OptionalSpec) else x, specs)

    def step(self, *, trains: bool) -> Step:
        model = self._model
        method = model.train_step if trains else model.test_step
        first_rows = tf.Variable([0], trainable=False, dtype=tf.int64, name="first_rows")

        def call(batch: Any) -> Logs:
            batch = tf.nest.map_structure(_unless_optional, batch)
            share = replica_loss(tf.ones(()))  # Keras scales the loss itself.
            if not trains and tf.distribute.get_strategy().num_replicas_in_sync > 1:
                # A replica without rows has borrowed one, which must not be counted twice.
                rows = tf.where(share > 0, tf.int32.max, 0)
                batch = tf.nest.map_structure(lambda x: x[:rows], batch)
            with _weighing(model, batch, first_rows):
                return method(batch)

        step = Step(model, method, call)
        step.function = tf.autograph.experimental.do_not_convert(step.function)
        return step

    def engine(self, step: Step, seed: int) -> Engine:
        placement = self.placement
        randomness = TensorFlowRandomness(seed, placement.strategy)
        placed = placement.for_training(step.function)
        return TensorFlowEngine(placed, self.mode, placement, randomness)

    def stepper(self, step: Step, state: dict[str, Any], own_state: Callable, run: Run) -> Stepper:
        self._stepper = TensorFlowStepper(step.function, state, own_state, run, self.placement)
        self.step_tensor = self._stepper.step_tensor
        return self._stepper

    def build_early(self, spec: Any) -> None:
        """Keras leaves it to the first trace here."""

    def build(self, step: Step, source: Source, outside: list) -> None:
        model, stepper, spec = self._model, self._stepper, source.batch_spec()
        is_plain = type(model).train_step is keras.Model.train_step
        if self.placement.replicas > 1 or (model.run_eagerly and is_plain):
            with model.distribute_strategy.scope():
                keras_internals.build(model, spec)
        elif not self.placement.strategy:
            keras_internals.build_if_shapes_tell(model, spec)
        if stepper.engine.is_compiled:
            with contextlib.suppress(TrainingError):  # It may change variables outside.
                stepper.prepare()
            self._graph, _ = stepper.engine.trace(source)
            outside += self._used_outside(self._graph)

    def _used_outside(self, graph: tf.Graph) -> list[tf.Variable]:
        """What the step uses beside the model, such as a weight in a loss function."""
        saved = [*self._stepper.audit.own, *self._stepper.inventory().variables.values()]
        known = {id(copy.handle) for variable in saved for copy in components(variable)}
        owners = {id(copy.handle): copy for v in graph.variables for copy in components(v)}
        # In the order of their first use, since that of `graph.variables` is random.
        handles = [id(outer) for outer, _ in graph.captures if id(outer) not in known]
        return [owners[handle] for handle in handles if handle in owners]

    def write_graph(self, run: Run) -> None:
        """That of the model if it knows its inputs, else that of the whole compiled step."""
        model = self._model
        inputs = keras.tree.flatten(getattr(model, "inputs", None) or [])
        is_plain = inputs and not any(x.sparse or x.ragged for x in inputs)
        if is_plain and not model.run_eagerly:
            # A layer may not run on a batch of unknown size, or outside of training.
            with contextlib.suppress(TypeError, ValueError):
                return run.writer.graph(model)
        if self._graph is not None:
            run.writer.graph(self._graph)


def _weighing(
    model: keras.Model, batch: Any, first_rows: tf.Variable
) -> contextlib.AbstractContextManager:
    """Makes the loss of each of several outputs average as under Keras.

    Keras weighs a batch by its static size, else by 1, and has traced only the first size as
    static. Our one trace has none, and would let a last batch of one row count in full.
    """

    def weigh(mean: keras.metrics.Mean) -> tf.Tensor:
        rows = tf.cast(batch_size(batch), tf.int64)[None]
        first_rows.assign(tf.where(mean.count.value > 0, first_rows, rows))
        return tf.where(rows == first_rows, rows, 1)[0]

    if tf.distribute.has_strategy() or not keras_internals.traces_first_size(model):
        return contextlib.nullcontext()
    return keras_internals.weighing_output_losses(model, weigh)


def _unless_optional(part: Any) -> Any:
    """Keras takes an `Optional` in a dataset for an input that is left out."""
    return None if isinstance(part, tf.experimental.Optional) else part


BACKEND = TensorFlowBackend
