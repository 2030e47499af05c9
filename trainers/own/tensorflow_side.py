"""TensorFlow's part of a loop of the user's own."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing.internal import Inventory
from trainers import tf_internals
from trainers.checks import machine
from trainers.checks.op_audit import OpAudit
from trainers.engine import ordered_sums
from trainers.keras_metrics import CompiledMetrics
from trainers.own.keras_side import KerasSide, compiled_models
from trainers.run.run import Run
from trainers.sources.tf_internals import ShuffleCounter, reshuffles
from trainers.tf_randomness import TensorFlowRandomness


class TensorFlowSide(KerasSide):
    logs = True
    _randomness: TensorFlowRandomness

    def environment(self) -> dict[str, Any]:
        return machine.environment(replicas=1)

    @contextlib.contextmanager
    def running(self, run: Run, seed: int) -> Iterator[None]:
        self._run, self._randomness = run, TensorFlowRandomness(seed, None)
        for problem in machine.problems():
            self._run.console.warn(problem)
        tf_internals.clear_kernel_cache()  # An earlier run's kernels may have this one's seeds.
        with (
            tf_internals.temporary_seed(self.seed()),
            self._randomness.tracing(),
            ordered_sums.while_tracing(),
            ordered_sums.while_running(),
            self._run.writer.as_default(),
        ):
            yield

    def follow(self, datasets: list[Any]) -> None:
        self._shuffles = {id(x): ShuffleCounter(x) for x in datasets if reshuffles(x)}

    def reseed(self, purpose: str, number: int, seed: int) -> None:
        """A dataset that the loop iterates by itself, as to validate, gets its order here too."""
        super().reseed(purpose, number, seed)
        tf_internals.replace_seed(seed)
        in_use = {*map(id, self._run.source.in_use)} if self._shuffles else ()
        for key, counter in self._shuffles.items():
            if key not in in_use:
                counter.set(2 * (seed % 2**14))

    @contextlib.contextmanager
    def first_step(self, state: Mapping[str, Any]) -> Iterator[None]:
        run = self._run
        audit = OpAudit([self._randomness.variable], run.source, run.console.warn, bool(run.folder))
        with audit.eager_step(state):
            yield
            for model in compiled_models(Inventory(state)).values():
                audit.own += [variable.value for variable in CompiledMetrics(model).values()]

    def shapes(self, inventory: Inventory) -> dict[str, Any]:
        """Also the variables in each `tf.Module`."""
        modules = {
            key: {name: spec for name, value in vars(module).items() if (spec := _spec_of(value))}
            for key, module in inventory.parts.items()
            if isinstance(module, tf.Module)
        }
        return super().shapes(inventory) | {"modules": modules}

    def build(self, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
        super().build(state, shapes)
        parts = Inventory(state).parts
        for key, specs in shapes.get("modules", {}).items():
            module = parts.get(key)
            if module is not None and any(_lacks(module, k, spec) for k, spec in specs.items()):
                for name, spec in specs.items():  # Flags too, or it would make them again.
                    if _lacks(module, name, spec) or isinstance(spec, bool):
                        setattr(module, name, _made_from(spec))

    def _assign_now(self, variable: keras.Variable, value: Any) -> None:
        with tf.init_scope():
            variable.assign(value)


def _lacks(module: tf.Module, name: str, spec: Any) -> bool:
    return not isinstance(spec, bool) and not _spec_of(getattr(module, name, None))


def _spec_of(value: Any) -> Any:
    """For a variable, a list of them, or a flag that is set."""
    if value is True:
        return value
    if isinstance(value, list) and value and all(isinstance(x, tf.Variable) for x in value):
        return [_spec_of(variable) for variable in value]
    if isinstance(value, tf.Variable):
        return {"shape": [*value.shape], "dtype": value.dtype.name, "trainable": value.trainable}
    return None


def _made_from(spec: Any) -> Any:
    if spec is True:
        return spec
    if isinstance(spec, list):
        return list(map(_made_from, spec))
    return tf.Variable(tf.zeros(spec["shape"], spec["dtype"]), trainable=spec["trainable"])


SIDE = TensorFlowSide
