"""The private names of Keras that all three ways in need, on any backend. Each is under a test."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras.src.backend.common import global_state

from trainers.watch.code import names_in

_KERAS_GENERATOR = "global_seed_generator"


def set_own_seed(seed: int) -> None:
    """The part of `set_random_seed` that is Keras's own. The whole would import TensorFlow."""
    global_state.set_global_attribute("global_random_seed", seed)
    global_state.set_global_attribute(_KERAS_GENERATOR, None)


@contextlib.contextmanager
def holding(variables: Sequence[keras.Variable], values: Sequence[Any]) -> Iterator[None]:
    """Inside, JAX's variables have these values, which may be tracers."""
    before = [variable._value for variable in variables]
    set_values(variables, values)
    try:
        yield
    finally:
        set_values(variables, before)


def set_values(variables: Sequence[keras.Variable], values: Sequence[Any]) -> None:
    """Gives JAX's variables arrays that fit them. Checking that can outlast a small step."""
    for variable, value in zip(variables, values, strict=True):
        variable._value = value


@contextlib.contextmanager
def keras_generator(generator: keras.random.SeedGenerator) -> Iterator[None]:
    """Has this thread's unseeded calls of `keras.random` draw from `generator`."""
    before = global_state.get_global_attribute(_KERAS_GENERATOR)
    global_state.set_global_attribute(_KERAS_GENERATOR, generator)
    try:
        yield
    finally:
        global_state.set_global_attribute(_KERAS_GENERATOR, before)


def given_metrics(model: keras.Model) -> list[Any]:
    """The metrics that `compile` was given. The model lists them only once it has seen a batch."""
    compiled = getattr(model, "_compile_metrics", None)
    return keras.tree.flatten(
        compiled and [compiled._user_metrics, compiled._user_weighted_metrics]
    )


def compiled_with(model: keras.Model) -> dict[str, Any]:
    """The losses and metrics that `compile` was given, if it was called."""
    weights = getattr(getattr(model, "_compile_loss", None), "_user_loss_weights", None)
    given = {"loss": getattr(model, "loss", None), "loss_weights": weights}
    return given | {"metrics": given_metrics(model)} if getattr(model, "compiled", False) else {}


def after_building_metrics(model: keras.Model, then: Callable[[], None]) -> None:
    """Calls `then` whenever a compiled model has made those of its metrics that it still lacks."""

    def build(part: Any, *args: Any, **kwargs: Any) -> None:
        del vars(part)["build"]
        part.build(*args, **kwargs)
        then()

    for part in (model._compile_loss, model._compile_metrics):
        if part is not None and not part.built:
            vars(part)["build"] = functools.partial(build, part)


def wrapped_arguments(loss: keras.Loss | keras.Metric) -> dict[str, Any]:
    """What a loss or a metric passes to the function that it wraps."""
    return getattr(loss, "_fn_kwargs", {})


def insides_of(layer: keras.Layer) -> dict[str, Any]:
    """A layer's own weights, and the layers right below it."""
    weights = [*layer._trainable_variables, *layer._non_trainable_variables]
    return {"weights": weights, "layers": list(layer._layers)}


def wiring(model: keras.Model) -> list[Any]:
    """For each node of a functional model: its class, the nodes that feed it, and its constants."""
    by_depth = sorted(getattr(model, "_nodes_by_depth", {}).items(), reverse=True)
    nodes = [node for _, level in by_depth for node in level]
    numbers = {id(node): number for number, node in enumerate(nodes)}
    return [
        (
            type(node.operation).__name__,
            [numbers.get(id(parent)) for parent in node.parent_nodes],
            [x for x in node.arguments._flat_arguments if isinstance(x, int | float)],
        )
        for node in nodes
    ]


def drawn_seeds(layer: keras.Layer) -> list[int]:
    """The seeds that a layer's initializers have drawn for themselves, as they were given none."""
    initializers = (x for x in vars(layer).values() if isinstance(x, keras.Initializer))
    return [x.seed for x in initializers if getattr(x, "_init_seed", 0) is None]


def direction_of(metric: keras.Metric) -> str | None:
    return {"down": "min", "up": "max"}.get(getattr(metric, "_direction", ""))


def optimized_variables(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """The variables that an optimizer was built for. In Keras 3.10, a wrapper does not know."""
    return list(getattr(optimizer, "inner_optimizer", optimizer)._trainable_variables)


def moving_averages(optimizer: keras.Optimizer) -> list[keras.Variable | None]:
    """Their exponential moving averages, if the optimizer keeps any."""
    return getattr(optimizer, "_model_variables_moving_average", [])


def optimizer_scope(optimizer: keras.Optimizer) -> contextlib.AbstractContextManager:
    strategy = getattr(optimizer, "_distribution_strategy", None)
    return strategy.scope() if strategy else contextlib.nullcontext()


def unbuild(optimizer: keras.Optimizer) -> None:
    """Drops the variables that an optimizer's `build` has made, so that it can be built again."""
    builds = [vars(cls)["build"] for cls in type(optimizer).__mro__ if "build" in vars(cls)]
    rebuilt = {name for build in builds for name in names_in(inspect.unwrap(build).__code__)}
    rebuilt -= {"_iterations", "_learning_rate"}
    kept = {id(value) for name, value in vars(optimizer).items() if name not in rebuilt}
    dropped = {id(v): v for v in optimizer._variables if id(v) not in kept}
    for variable in dropped.values():
        optimizer._tracker.untrack(variable)
    for name, value in list(vars(optimizer).items()):
        if id(value) in dropped:
            delattr(optimizer, name)
        elif isinstance(value, list) and any(id(item) in dropped for item in value):
            setattr(optimizer, name, [])
    optimizer._trainable_variables, optimizer._trainable_variables_indices = [], {}
    optimizer.built = False


def given_rate(optimizer: keras.Optimizer) -> Any:
    """The variable, the schedule or the function from which an optimizer takes its rate."""
    return optimizer._learning_rate


def assign_or_initialize(variable: keras.Variable, value: Any) -> None:
    """A variable that is made while Keras builds a model gets its value only afterwards."""
    if variable._value is None:
        variable._initializer = lambda shape, dtype: keras.ops.convert_to_tensor(value, dtype)
    else:
        variable.assign(value)
