"""`fit` on JAX, where Keras's step takes the values of the variables and returns new ones."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from typing import Any

import jax
import keras

from checkpointing.internal import Inventory
from trainers import keras_private
from trainers.engine.engine import Engine
from trainers.engine.jax import JaxEngine
from trainers.fitting import keras_internals
from trainers.fitting.backends import Backend
from trainers.fitting.steps import Logs, Step
from trainers.randomness import Randomness


class JaxBackend(Backend):
    arrays = "jax"

    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        if jax.process_count() > 1:
            raise ValueError("On JAX, fit trains in one process, on any number of its devices.")
        self.mode = "xla" if model.jit_compile and not model.run_eagerly else "eager"

    def environment(self, replicas: int) -> dict[str, Any]:
        own = {"jax": jax.__version__, "devices": [x.device_kind for x in jax.local_devices()]}
        return super().environment(replicas) | own

    def step(self, *, trains: bool) -> Step:
        model = self._model
        method = model.train_step if trains else model.test_step

        def call(batch: Any) -> Logs:
            groups = self._groups(with_optimizer=trains)
            state = tuple([variable.value for variable in group] for group in groups)
            with _for_trainable(model) if trains else contextlib.nullcontext():
                logs, state = method(state, _placed(batch) if self.mode == "eager" else batch)
            for group, values in zip(groups, state, strict=True):
                for variable, value in zip(group, values, strict=False):
                    variable.assign(value)
            return logs

        return Step(model, method, call)

    def engine(self, step: Step, seed: int) -> Engine:
        if self.mode == "eager":
            return super().engine(step, seed)
        return JaxEngine(step.function, Randomness(seed), lambda: self._variables(step), _placed)

    def _groups(self, *, with_optimizer: bool) -> list[list[keras.Variable]]:
        model = self._model
        slots = [model.optimizer.variables] if with_optimizer else []
        weights = model.trainable_variables, model.non_trainable_variables
        return [*weights, *slots, model.metrics_variables]

    def _variables(self, step: Step) -> list[keras.Variable]:
        held = Inventory({"model": self._model, "optimizer": self._model.optimizer}).variables
        others = [x for x in held.values() if isinstance(x, keras.Variable)]
        groups = [*self._groups(with_optimizer=True), others, self._outside_variables(step)]
        return list({id(variable): variable for group in groups for variable in group}.values())


def _placed(batch: Any) -> Any:
    """The batch as JAX takes it, split over devices if Keras has a distribution."""
    batch = keras_internals.for_jax(batch)
    if (distribution := keras.distribution.distribution()) is None:
        return batch
    layout = distribution.get_data_layout
    return jax.tree.map(lambda x: jax.device_put(x, layout(x.shape).backend_layout), batch)


@contextlib.contextmanager
def _for_trainable(model: keras.Model) -> Iterator[None]:
    """Lets the optimizer take the variables that are trainable now, in the model's order.

    It goes by position in the list that it was built for, which is another once a callback has
    frozen or thawed a layer.
    """
    optimizer, trained = model.optimizer, [*map(id, model.trainable_variables)]
    known = keras_private.optimized_variables(optimizer)
    order = [*map(id, known)]

    def apply(apply_all: Any, slots: list, gradients: list, values: list) -> tuple[list, list]:
        given = dict(zip(trained, zip(gradients, values, strict=True), strict=True))
        pairs = [given.get(id(variable), (None, variable.value)) for variable in known]
        with warnings.catch_warnings(action="ignore"):  # Keras warns of each missing gradient.
            values, slots = apply_all(slots, *map(list, zip(*pairs, strict=True)))
        updated = dict(zip(order, values, strict=True))
        return [updated[key] for key in trained], slots

    with contextlib.ExitStack() as stack:
        if trained != order and {*trained} <= {*order}:
            vars(optimizer)["stateless_apply"] = functools.partial(apply, optimizer.stateless_apply)
            stack.callback(vars(optimizer).pop, "stateless_apply")
        yield


BACKEND = JaxBackend
