"""What a loop of the user's own needs of each framework that the program has imported."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from checkpointing.internal import Entry, Inventory
from trainers import frameworks
from trainers.errors import TrainingError
from trainers.run.run import Run
from trainers.watch.description import Parts
from trainers.watch.places import Place


class Side:
    """A framework's part. As it is, it suits one that needs nothing done.

    Attributes:
        has_generators: It has some to `reseed`.
        logs: The framework's own functions log to the run's writer.
    """

    has_generators = logs = False

    def seed(self) -> int | None:
        """The one that the program has given the framework."""
        return None

    def environment(self) -> dict[str, Any]:
        return {}

    def running(self, run: Run, seed: int) -> contextlib.AbstractContextManager:
        """Surrounds the `with` block."""
        return contextlib.nullcontext()

    def prepare(self, inventory: Inventory) -> None:
        """Takes all the parts that an outer loop uses, before any of them is restored."""

    def follow(self, datasets: list[Any]) -> None:
        """Takes the `tf.data` stages that a loop can reach."""

    def reseed(self, purpose: str, number: int, seed: int) -> None:
        """Seeds the framework's generators, other than PyTorch's for the CPU."""

    def first_step(self, state: Mapping[str, Any]) -> contextlib.AbstractContextManager:
        """Surrounds a loop's first step, and refuses what a restart would lose."""
        return contextlib.nullcontext()

    def describe(self, known: Collection[int], value: Any) -> str | Parts | None:
        """As a `Special` does."""
        return None

    def is_described(self, key: str, inventory: Inventory) -> bool:
        """Whether a part of the state has settings, as a model or an optimizer has."""
        return False

    def start_seeds(self, inventory: Inventory) -> list[int]:
        """As `Start.seeds`."""
        return []

    def attributes(self, inventory: Inventory) -> Iterator[Place]:
        """The switches of the state's parts, which their own checkpoints leave out."""
        return iter(())

    def settings(self, inventory: Inventory) -> dict[str, Any]:
        """The values that the script gives and a restore would overwrite, such as rates."""
        return {}

    def apply(self, inventory: Inventory, key: str, old: Any, new: Any) -> None:
        """After a restore, has one of the `settings` take its new value, if it is this side's."""

    def shapes(self, inventory: Inventory) -> dict[str, Any]:
        """What `build` needs."""
        return {}

    def build(self, state: Mapping[str, Any], shapes: Mapping[str, Any]) -> None:
        """Makes the variables that the first step has made in an earlier attempt."""

    def finish_restore(self, shapes: Mapping[str, Any]) -> None:
        """Does the part of `build` that needs the restored values."""


def attribute(key: str, owner: Any, name: str) -> Place:
    get, put = functools.partial(getattr, owner, name), functools.partial(setattr, owner, name)
    return Place(f"{key}/{name}", (), get, put)


def framework_of(inventory: Inventory) -> str:
    """The framework that holds a state's weights."""
    if any(frameworks.is_a(x, "tensorflow.Variable") for x in inventory.variables.values()):
        return "tensorflow"
    if inventory.variables or any(
        frameworks.is_a(x, "keras.Layer") for x in inventory.parts.values()
    ):
        return _keras_backend()
    for name, kinds in {
        "torch": ["torch.nn.Module", "torch.Tensor"],
        "tensorflow": ["tensorflow.Module"],
    }.items():
        if any(frameworks.is_a(part, *kinds) for part in inventory.parts.values()):
            return name
    if any(isinstance(item, Entry) for item in inventory.objects.values()):
        return "jax"
    imported = (name for name in (_keras_backend(), "torch", "jax") if sys.modules.get(name))
    return "numpy" if inventory.objects else next(imported, "numpy")


def sides_for(framework: str) -> list[Side]:
    """TensorFlow's side costs time at each step, so a loop in another framework does without."""
    on_other = _keras_backend() != "tensorflow"
    if on_other and framework == "tensorflow" and sys.modules.get("tensorflow"):
        raise TrainingError(
            f"This loop trains with TensorFlow, but Keras's backend is {_keras_backend()!r}.",
            "Set KERAS_BACKEND=tensorflow.",
        )
    is_tensorflow = framework not in ("torch", "jax") and not on_other
    names = {"tensorflow": is_tensorflow, "keras": on_other, "torch": True, "jax": True}
    wanted = (name for name, is_wanted in names.items() if is_wanted and sys.modules.get(name))
    return [importlib.import_module(f"trainers.own.{name}_side").SIDE() for name in wanted]


def _keras_backend() -> str:
    return keras.backend.backend() if (keras := sys.modules.get("keras")) else "tensorflow"
