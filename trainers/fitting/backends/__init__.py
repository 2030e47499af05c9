"""What `fit` does differently on each of Keras's backends. Each has a module of its name."""

import abc
import importlib
from collections.abc import Callable, Iterator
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
from trainers.frameworks import is_a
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
        draws_globally: Keras's own layers may draw from a global generator of the host.
        step_tensor: Holds the run's step for `tf.summary` in a layer, where that can work.
    """

    mode, arrays, draws_globally = "eager", "numpy", False
    step_tensor: Any = None

    def __init__(self, model: keras.Model) -> None:
        """Refuses a model that `fit` cannot train here."""
        self._model, self.placement = model, Placement()

    @abc.abstractmethod
    def step(self, *, trains: bool) -> Step:
        """The model's `train_step` or its `test_step`."""

    def environment(self, replicas: int) -> dict[str, Any]:
        """Whatever outside the program can change the last bits of a result."""
        return of_host() | {"keras": keras.__version__, "backend": keras.backend.backend()}

    @abc.abstractmethod
    def problems(self) -> Iterator[str]:
        """A warning for whatever on this machine keeps a resume from being exact."""

    def batch_spec(self, adapter: Any, x: Any) -> Any:
        """What to build the model with, given Keras's adapter of the data `x`.

        A `tf.data.Dataset` is not read for this, since its threads would draw ahead.
        """
        is_dataset = is_a(x, "tensorflow.data.Dataset")
        return None if is_dataset else keras_internals.first_batch(adapter, x)

    def engine(self, step: Step, seed: int) -> Engine:
        return Engine(step.function, Randomness(seed))

    def stepper(self, step: Step, state: dict[str, Any], own_state: Callable, run: Run) -> Stepper:
        engine, console = self.engine(step, run.settings["seed"]), run.console
        audit = Audit(run.source, console.warn, bool(run.checkpoints.folder))
        tracer = Tracer(step.function, engine, run.source, audit, run.writer, console)
        return Stepper(step.function, state, own_state, run, self.placement, engine, tracer)

    def build_early(self, spec: Any) -> None:
        """Makes the variables before any callback is called, if Keras does."""
        if spec is not None:
            keras_internals.build(self._model, spec)

    def build(self, step: Step, source: Source, outside: list) -> None:
        """Makes the other variables. Adds those that the step uses beside the model to a list."""
        keras_internals.build(self._model, source.example())
        known = {*map(id, outside)}
        outside += [x for x in self._outside_variables(step) if id(x) not in known]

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
