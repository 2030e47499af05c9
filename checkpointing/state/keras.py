"""What is particular to Keras: where its objects keep their parts, and what must be built."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras

from checkpointing import private
from checkpointing.format import keys
from checkpointing.state import lookups
from checkpointing.state.frameworks import Kind

NAME = "keras"

KeyOf = Callable[[Any], str | None]

_KINDS = {
    Kind.VARIABLE: private.Variable,
    Kind.SEED: keras.random.SeedGenerator,
    Kind.OPTIMIZER: keras.Optimizer,
    Kind.LAYER: keras.Layer,
    Kind.METRIC: keras.Metric,
    Kind.MODULE: keras.optimizers.schedules.LearningRateSchedule,
}


def kind_of(cls: type) -> Kind | None:
    return next((kind for kind, base in _KINDS.items() if issubclass(cls, base)), None)


def attributes(owner: Any) -> dict[str, Any]:
    """An object's attributes, without those in which its library lists them a second time."""
    is_keras = isinstance(owner, keras.Layer | keras.Metric | keras.Optimizer)
    skipped = private.BOOKKEEPING if is_keras else ()
    return {
        name: value
        for name, value in private.own_attributes(owner).items()
        if name not in skipped and not name.startswith(private.TRACKING_PREFIX)
    }


def further_parts(layer: Any) -> dict[str, Any]:
    """The parts of a layer that none of its attributes holds."""
    is_graph = isinstance(layer, keras.Sequential | keras.Function)
    parts = ({"layers": layer.layers} if is_graph else {}) | lookups.tables(layer)
    return parts | ({".tensors": TorchTensors(layer)} if private.torch_tensors(layer) else {})


class TorchTensors:
    """The buffers and parameters that a layer has registered with PyTorch, and not with Keras."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def state_dict(self) -> dict[str, Any]:
        return {name: x.detach() for name, x in private.torch_tensors(self._layer).items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, tensor in self.state_dict().items():
            tensor.copy_(state[name])


def optimizer_parts(
    optimizer: keras.Optimizer, parts: Iterable[tuple[str, Any]], key_of: KeyOf
) -> Iterator[tuple[str, Any]]:
    """Names each slot among an optimizer's `parts` after the variable that it belongs to."""
    variables = private.optimized_variables(optimizer)
    owners = [key_of(variable) or str(index) for index, variable in enumerate(variables)]
    by_path = {getattr(v, "path", None): owner for v, owner in zip(variables, owners, strict=True)}
    for path, value in parts:
        if isinstance(value, list) and len(value) == len(owners) and _are_slots(value):
            for owner, slot in zip(owners, value, strict=True):
                yield f"{path}/{owner}", slot
        elif not isinstance(value, Mapping):  # its keys would be ids or generated names
            yield path, value
        elif value.keys() <= by_path.keys() and _are_slots(value.values()):  # Keras 3.10's Muon
            for name, slot in value.items():
                yield f"{path}/{by_path[name]}", slot


def optimized(parts: Mapping[str, Any], key_of: KeyOf) -> dict[str, list[str | None]]:
    """For each built optimizer, the keys of the variables that it updates."""
    return {
        key: [key_of(variable) for variable in private.optimized_variables(part)]
        for key, part in parts.items()
        if isinstance(part, keras.Optimizer) and part.built
    }


def metric_direction(parts: Mapping[str, Any], name: str) -> str | None:
    """The direction of the Keras metric whose results are called `name`, if `parts` have one."""
    metrics = [part for part in parts.values() if isinstance(part, keras.Metric)]
    for model in parts.values():
        if isinstance(model, keras.Model):  # its compiled metrics lie one level down
            metrics += [m for outer in model.metrics for m in getattr(outer, "metrics", [outer])]
    names = (name, name.rpartition("/")[2].removeprefix("val_"))
    directions = {private.direction_of(metric) for metric in metrics if metric.name in names}
    return directions.pop() if len(directions) == 1 else None


def how_to_build(parts: Mapping[str, Any], homeless: Iterable[str]) -> str | None:
    """The remedy, if some of these saved keys belong to a part that is not built yet."""
    homeless = list(homeless)
    for key, part in parts.items():
        is_unbuilt = isinstance(part, keras.Layer | keras.Optimizer) and not part.built
        if is_unbuilt and any(keys.under(saved, [key]) for saved in homeless):
            how = "build(input_shape), or call it on one batch,"
            if isinstance(part, keras.Optimizer):
                how = "build(model.trainable_variables)"
            return f"{key!r} is not built yet. Call its {how} before restoring."
    return None


def build_optimizer(optimizer: keras.Optimizer, variables: list[Any]) -> None:
    """Builds an optimizer under the strategy that it was made under."""
    if not optimizer.built:  # a wrapper builds the optimizer inside it
        with private.scope_of(optimizer):
            optimizer.build(variables)


def refresh(parts: Mapping[str, Any], assigned: Iterable[str]) -> None:
    """Updates the layers that compute with copies of the variables that were just `assigned`."""
    for key in assigned:
        owner, _, name = key.rpartition("/")
        if name == "adapt_mean" and isinstance(parts.get(owner), keras.layers.Normalization):
            parts[owner].finalize_state()


def _are_slots(values: Iterable[Any]) -> bool:
    return all(value is None or isinstance(value, keras.Variable) for value in values)
