"""Keras's part of a loop of the user's own, on any backend."""

import contextlib
import functools
import warnings
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import keras

from checkpointing.internal import Inventory
from trainers import keras_private
from trainers.changes import hyperparameters, identify
from trainers.keras_metrics import CompiledMetrics
from trainers.own.side import Side
from trainers.randomness import Randomness
from trainers.run.run import Run
from trainers.seeding import current_seed, is_seeded
from trainers.watch.description import Parts
from trainers.watch.places import Place


class KerasSide(Side):
    has_generators = True

    def environment(self) -> dict[str, Any]:
        return {"keras": keras.__version__, "backend": keras.backend.backend()}

    def running(self, run: Run, seed: int) -> contextlib.AbstractContextManager:
        self._randomness = Randomness(seed)
        return self._randomness.tracing()

    def reseed(self, purpose: str, number: int, seed: int) -> None:
        self._randomness.move_to(purpose, number)

    def seed(self) -> int | None:
        return current_seed() if is_seeded() else None

    def describe(self, known: Collection[int], value: Any) -> str | Parts | None:
        return identify.describe_special(known, value)

    def is_described(self, key: str, inventory: Inventory) -> bool:
        return identify.is_described(key, inventory.parts[key], inventory)

    def start_seeds(self, inventory: Inventory) -> list[int]:
        return identify.start_seeds(inventory)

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
        """How layers were built, and compiled metrics."""
        parts = inventory.parts
        layers = {k: x.get_build_config() for k, x in parts.items() if isinstance(x, keras.Layer)}
        metrics = {
            key: {name: variable.numpy() for name, variable in CompiledMetrics(model).items()}
            for key, model in compiled_models(inventory).items()
        }
        return {"layers": {k: config for k, config in layers.items() if config}, "metrics": metrics}

    def build(self, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
        configs = dict(shapes.get("layers", {}))
        while True:  # A layer may make others as it is built.
            parts = Inventory(state).parts
            unbuilt = (k for k in parts if k in configs and not getattr(parts[k], "built", True))
            if (key := next(unbuilt, None)) is None:
                break
            with warnings.catch_warnings(action="ignore"):  # Else its own layers come next.
                parts[key].build_from_config(configs.pop(key))
        for key, model in compiled_models(Inventory(state)).items():
            self._set_metrics(model, shapes.get("metrics", {}).get(key, {}))

    def _set_metrics(self, model: keras.Model, values: Mapping[str, Any]) -> None:
        """For `train_on_batch`. Some of a compiled model's metrics are made by its first step."""
        pending = dict(values)

        def assign() -> None:
            for name, variable in CompiledMetrics(model).items():
                if name in pending:
                    self._assign_now(variable, pending.pop(name))

        assign()
        keras_private.after_building_metrics(model, assign)

    def _assign_now(self, variable: keras.Variable, value: Any) -> None:
        """Keras may be building the model."""
        keras_private.assign_or_initialize(variable, value)


def compiled_models(inventory: Inventory) -> dict[str, keras.Model]:
    return {k: x for k, x in inventory.parts.items() if getattr(x, "compiled", None) is True}


SIDE = KerasSide
