"""What `fit` does differently on each of Keras's backends. Each has a module of its name."""

import abc
import importlib
from collections.abc import Callable
from typing import Any

import keras

from checkpointing.internal import Inventory
from trainers.changes.identify import step_places
from trainers.changes.tracing import Tracer
from trainers.checks.audit import Audit
from trainers.engine.engine import Engine
from trainers.engine.placement import Placement
from trainers.fitting import keras_internals
from trainers.fitting.steps import Step
from trainers.randomness import Randomness
from trainers.run.environment import of_host
from trainers.run.run import Run
from trainers.sources import Source
from trainers.stepper import Stepper

_NAMES = ("tensorflow", "jax", "torch")
_HOLDS_VARIABLES = (keras.Variable, keras.Layer, keras.Metric, keras.random.SeedGenerator)


class Backend(abc.ABC):
    """Runs one model's steps. As it is, it suits a backend that runs them eagerly.

    Attributes:
        mode: How the steps run, as the run records it.
        arrays: The framework in whose tensors the data is read.
    """

    mode, arrays = "eager", "numpy"

    def __init__(self, model: keras.Model) -> None:
        """Refuses a model that `fit` cannot train here."""
        self._model, self.placement = model, Placement()

    @abc.abstractmethod
    def step(self, *, trains: bool) -> Step:
        """The model's `train_step` or its `test_step`."""

    def environment(self, replicas: int) -> dict[str, Any]:
        """Whatever outside the program can change the last bits of a result."""
        return of_host() | {"keras": keras.__version__, "backend": keras.backend.backend()}

    def batch_spec(self, adapter: Any, x: Any) -> Any:
        """What to build the model with, given Keras's adapter of the data `x`."""
        return keras_internals.first_batch(adapter, x)

    def engine(self, step: Step, seed: int) -> Engine:
        return Engine(step.function, Randomness(seed))

    def stepper(self, step: Step, state: dict[str, Any], own_state: Callable, run: Run) -> Stepper:
        """Builds the model first, as Keras does, and adds to the state what the step uses."""
        keras_internals.build(self._model, run.source.batch_spec())
        state["outside"] += self._outside_variables(step)
        engine, console = self.engine(step, run.settings["seed"]), run.console
        audit = Audit(run.source, console.warn, bool(run.checkpoints.folder))
        tracer = Tracer(step.function, engine, run.source, audit, run.writer, console)
        return Stepper(step.function, state, own_state, run, self.placement, engine, tracer)

    def build(self, source: Source) -> None:  # noqa: B027
        """Makes the variables that only a trace of the step makes."""

    def step_number(self, run: Run) -> Any:
        """The run's step, as `tf.summary` takes it."""
        return lambda: run.progress.step

    def write_graph(self, run: Run) -> None:  # noqa: B027
        """TensorBoard can draw only TensorFlow's."""

    def rest(self) -> None:  # noqa: B027
        """Leaves the model as Keras does after an epoch's steps."""

    def drop_scratch(self) -> None:  # noqa: B027
        """Comes before a save."""

    def _outside_variables(self, step: Step) -> list[keras.Variable]:
        """Those that the step's code names beside the model, such as a weight in a loss."""
        inventory = Inventory({"model": self._model, "optimizer": self._model.optimizer})
        known = {*map(id, [*inventory.parts.values(), *self._model.metrics_variables])}
        values = (place.get() for place in step_places(step.function, inventory))
        holders = [x for x in values if isinstance(x, _HOLDS_VARIABLES) and id(x) not in known]
        variables = Inventory({"outside": holders}).variables.values()
        return [x for x in variables if isinstance(x, keras.Variable) and id(x) not in known]


def backend_of(model: keras.Model) -> Backend:
    if (name := keras.backend.backend()) not in _NAMES:
        raise ValueError(f"Keras cannot train on {name!r}; set KERAS_BACKEND to one of {_NAMES}.")
    return importlib.import_module(f"{__name__}.{name}").BACKEND(model)
