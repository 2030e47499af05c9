"""TensorFlow's part of a loop of the user's own."""

import contextlib
import functools
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing.internal import Inventory
from trainers import tf_internals
from trainers.changes import hyperparameters, identify
from trainers.checks import machine
from trainers.checks.audit import Audit
from trainers.engine import ordered_sums
from trainers.own.side import Side
from trainers.randomness import Randomness
from trainers.run.run import Run
from trainers.running_metrics import CompiledMetrics
from trainers.seeding import current_seed, is_seeded
from trainers.sources.tf_internals import ShuffleCounter, reshuffles
from trainers.watch.description import Parts
from trainers.watch.places import Place


class TensorFlowSide(Side):
    has_generators = logs = True

    def seed(self) -> int | None:
        return current_seed() if is_seeded() else None

    def environment(self) -> dict[str, Any]:
        return machine.environment(replicas=1)

    @contextlib.contextmanager
    def running(self, run: Run, seed: int) -> Iterator[None]:
        self._run, self._randomness = run, Randomness(seed, None)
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
        self._randomness.move_to(purpose, number)
        tf_internals.replace_seed(seed)
        in_use = {*map(id, self._run.source.in_use)} if self._shuffles else ()
        for key, counter in self._shuffles.items():
            if key not in in_use:
                counter.set(2 * (seed % 2**14))

    @contextlib.contextmanager
    def first_step(self, state: Mapping[str, Any]) -> Iterator[None]:
        run = self._run
        audit = Audit([self._randomness.variable], run.source, run.console.warn, bool(run.folder))
        with audit.eager_step(state):
            yield
            for model in _compiled(Inventory(state)).values():
                audit.own += [variable.value for variable in CompiledMetrics(model).values()]

    def describe(self, known: Collection[int], value: Any) -> str | Parts | None:
        return identify.describe_special(known, value)

    def is_described(self, key: str, inventory: Inventory) -> bool:
        return identify.is_described(key, inventory.parts[key], inventory)

    def start_seeds(self, inventory: Inventory) -> list[int]:
        layers = (part for part in inventory.parts.values() if isinstance(part, keras.Layer))
        return [seed for layer in layers for seed in tf_internals.drawn_seeds(layer)]

    def attributes(self, inventory: Inventory) -> Iterator[Place]:
        for key in hyperparameters.attributes(inventory):
            owner, _, name = key.rpartition("/")
            arguments = inventory.parts[owner], name
            get, put = (functools.partial(f, *arguments) for f in (getattr, setattr))
            yield Place(key, (), get, put)

    def settings(self, inventory: Inventory) -> dict[str, Any]:
        return hyperparameters.settings(inventory)

    def apply(self, inventory: Inventory, key: str, old: Any, new: Any) -> None:
        if key in inventory.variables:
            inventory.variables[key].assign(new)

    def shapes(self, inventory: Inventory) -> dict[str, Any]:
        """How layers were built, the variables in each `tf.Module`, and compiled metrics."""
        parts = inventory.parts
        layers = {k: x.get_build_config() for k, x in parts.items() if isinstance(x, keras.Layer)}
        modules = {
            key: {name: spec for name, value in vars(module).items() if (spec := _spec_of(value))}
            for key, module in parts.items()
            if isinstance(module, tf.Module)
        }
        metrics = {
            key: {name: variable.numpy() for name, variable in CompiledMetrics(model).items()}
            for key, model in _compiled(inventory).items()
        }
        layers = {key: config for key, config in layers.items() if config}
        return {"layers": layers, "modules": modules, "metrics": metrics}

    def build(self, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
        configs = dict(shapes.get("layers", {}))
        while True:  # A layer may make others as it is built.
            parts = Inventory(state).parts
            unbuilt = (k for k in parts if k in configs and not getattr(parts[k], "built", True))
            if (key := next(unbuilt, None)) is None:
                break
            with warnings.catch_warnings(action="ignore"):  # Else its own layers come next.
                parts[key].build_from_config(configs.pop(key))
        for key, model in _compiled(Inventory(state)).items():
            _set_metrics(model, shapes.get("metrics", {}).get(key, {}))
        for key, specs in shapes.get("modules", {}).items():
            module = parts.get(key)
            if module is not None and any(_lacks(module, k, spec) for k, spec in specs.items()):
                for name, spec in specs.items():  # Flags too, or it would make them again.
                    if _lacks(module, name, spec) or isinstance(spec, bool):
                        setattr(module, name, _made_from(spec))


def _compiled(inventory: Inventory) -> dict[str, keras.Model]:
    return {k: x for k, x in inventory.parts.items() if getattr(x, "compiled", None) is True}


def _set_metrics(model: keras.Model, values: Mapping[str, Any]) -> None:
    """For `train_on_batch`. Some of a compiled model's metrics are made only by its first step."""
    pending = dict(values)

    def assign() -> None:
        with tf.init_scope():
            for name, variable in CompiledMetrics(model).items():
                if name in pending:
                    variable.assign(pending.pop(name))

    assign()
    tf_internals.after_building_metrics(model, assign)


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
