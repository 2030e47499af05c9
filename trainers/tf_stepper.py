"""The Stepper under TensorFlow, whose graphs show what a step reads and changes."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import tensorflow as tf

from trainers.changes.tf_tracing import TensorFlowTracer
from trainers.checks.op_audit import OpAudit
from trainers.engine import ordered_sums
from trainers.engine.placement import Placement
from trainers.engine.step import as_unary
from trainers.engine.tensorflow import TensorFlowEngine
from trainers.run.run import Run
from trainers.seeding import derive_seed
from trainers.stepper import Stepper
from trainers.tf_randomness import TensorFlowRandomness


class TensorFlowStepper(Stepper):
    """Makes its own engine.

    Attributes:
        rng: A generator for the step, which is saved with the run.
        step_tensor: Holds N during update N.
    """

    engine: TensorFlowEngine
    tracer: TensorFlowTracer

    def __init__(
        self,
        step: Callable,
        state: Mapping[str, Any],
        own_state: Callable[[], dict[str, Any]],
        run: Run,
        placement: Placement,
        exempt: Collection[str] = (),
    ) -> None:
        seed, console = run.settings["seed"], run.console
        with placement.scope():
            self.rng = tf.random.Generator.from_seed(derive_seed(seed, "rng"), alg="philox")
            self.step_tensor = tf.Variable(0, dtype=tf.int64, trainable=False, name="step")
        counters = [self.step_tensor, run.writer.step_tensor]
        randomness = TensorFlowRandomness(seed, placement.strategy)
        placed = placement.for_training(as_unary(step))
        engine = TensorFlowEngine(placed, run.mode, placement, randomness, counters)
        own = [*counters, randomness.variable]
        self.audit = OpAudit(own, run.source, console.warn, bool(run.checkpoints.folder))
        tracer = TensorFlowTracer(step, engine, run.source, self.audit, run.writer, console)

        def with_rng() -> dict[str, Any]:
            return {"rng": self.rng} | own_state()

        super().__init__(step, state, with_rng, run, placement, engine, tracer, exempt)

    @property
    def written(self) -> list[tf.Variable]:
        return self.audit.written

    def _guess_written(self) -> list[tf.Variable]:
        return []  # The audit sees them.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with super().running(), ordered_sums.while_running():
            yield

    def publish_step(self) -> None:
        super().publish_step()
        self.step_tensor.assign(self._run.progress.step, read_value=False)
