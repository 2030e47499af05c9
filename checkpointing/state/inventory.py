"""Finds everything in a state that must be saved, and gives it a stable key.

The walk is breadth first and alphabetical, so a shared part gets its shortest path as its key,
whatever the order in which the program made it. Its other paths are recorded as aliases.
"""

import enum
import sys
from collections import deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from checkpointing.errors import CheckpointError
from checkpointing.format import keys
from checkpointing.format.dtypes import Spec
from checkpointing.state import kinds, names, python
from checkpointing.state.frameworks import Kind, adapter, adapter_of, variables

State = Mapping[str, Any]
Parts = Iterable[tuple[str, Any]]
LabelsAt = Callable[[str], Mapping[str, Sequence[str]]]

GRADIENTS = "gradients"  # the role of the objects that hold PyTorch's gradients

_COUNTS = {"int32", "uint32", "int64"}  # each Keras backend has its own for seeds and iterations
_HOW_TO_SAVE = (
    "It could not be put back. Make it a field of a dataclass or SimpleNamespace and list that, "
    "or use a tf.Variable, or an object with state_dict and load_state_dict."
)


class Inventory:
    """What a state holds at this moment, under the keys that a checkpoint would give it.

    Args:
        state: A dict like that of a `CheckpointManager`.
        labels_at: A checkpoint's `Manifest.labels_at`. With it, a named layer in a list gets the
            key that it has in that checkpoint, even if it has another position now.

    Attributes:
        variables: Every tf.Variable, and on other backends every keras.Variable.
        objects: Everything else that is saved, each with `state_dict` and `load_state_dict`.
        writers: The keys of those objects that also have `sync`.
        random: The keys of those variables and objects that are random state.
        parts: Every object met on the way, as the state holds it.
        doubts: With `labels_at`, why what was saved under a key may belong to another part.

    Example:
        >>> import random
        >>> Inventory({"noise": [random.Random(0)]}).random
        {'noise/0'}
    """

    def __init__(self, state: State, labels_at: LabelsAt | None = None) -> None:
        if not isinstance(state, Mapping):
            raise CheckpointError(
                f"The state must be a dict such as {{'model': model}}, not {type(state).__name__}."
            )
        self.variables: dict[str, Any] = {}
        self.objects: dict[str, Any] = {}
        self.writers: set[str] = set()
        self.random: set[str] = set()
        self.parts: dict[str, Any] = {}
        self.doubts: dict[str, str] = {}
        # For the manifest, where docs/checkpoint-format.md describes them.
        self.aliases: dict[str, str] = {}
        self.classes: dict[str, str] = {}
        self.roles: dict[str, str] = {}
        self.labels: dict[str, dict[str, list[str]]] = {}
        self.nested: set[int] = set()  # the ids of the parts that lie inside held data
        has_labels = sys.modules.get("keras") or sys.modules.get("tensorflow")
        self._labels_at = labels_at if has_labels else None
        self._keys: dict[int, str] = {}
        self._keras_objects: list[str] = []
        self._optimizers: list[str] = []

        self._walk(self._items("", state, listed=True), listed=True)
        # Slots are named after their variables, so these must have their keys first.
        self._add_unnamed_variables()
        self._labels_at = None  # Keras generates the names of all that is in an optimizer
        for key in self._optimizers:  # grows where one optimizer wraps another
            optimizer = self.parts[key]
            parts = adapter("keras").optimizer_parts(
                optimizer, _attributes(key, optimizer), self.key_of
            )
            self._walk(parts, listed=False)
            self._keras_objects.append(key)
        self._add_unnamed_variables()

    def key_of(self, variable: Any) -> str | None:
        """The key of a Keras or TensorFlow variable, if the state holds it."""
        return self._keys.get(id(variables(variable).unwrap(variable)))

    def misfit(self, key: str, spec: Spec) -> str | None:
        """Why a stored tensor cannot be the value of the variable at `key`, if it cannot."""
        variable = self.variables[key]
        dtype, owner = variables(variable).dtype_of(variable), key.rpartition("/")[0]
        if self.roles.get(owner) in ("random", "optimizer") and {dtype, spec.dtype} <= _COUNTS:
            spec = spec._replace(dtype=dtype)
        return variables(variable).misfit(spec, variable)

    def add_gradients(self, usage: Any) -> None:
        """Adds the gradients of PyTorch's modules and tensors, which a `gradients.Usage` sifts."""
        seen: set[int] = set()
        models = [key for key, role in self.roles.items() if role == "weights"]
        for key in [*models, *self.variables]:
            every = adapter("torch").parameters(self.parts[key])
            if own := {name: each for name, each in every.items() if id(each) not in seen}:
                seen.update(map(id, own.values()))
                key, item = f"{key}/.gradients", adapter("gradients").Gradients(own, usage)
                self.parts[key], self.objects[key], self.roles[key] = item, item, GRADIENTS

    def _walk(self, parts: Parts, listed: bool) -> None:
        """Visits `parts` and all below them.

        What the user `listed` in the state must be savable. An object's attributes may be anything.
        """
        queue = deque([(parts, listed)])
        while queue:
            parts, listed = queue.popleft()
            for key, value in parts:
                # Not type(value): tf.Module puts proxies around dicts and tuples.
                kind = kinds.kind_of(value.__class__)
                if kind is Kind.VARIABLE:
                    self._add_variable(key, value)
                elif listed and (held := kinds.as_held(key, value)):
                    if self._is_new(key, value, id(value)):
                        queue.append((self._hold(key, held), False))
                elif listed and (module := kinds.adapter_of_global_generator(value)):
                    if self._is_new(key, value, id(value)):
                        self._add_generator(key, module.GeneratorState(value))
                elif not (listed and kind in kinds.CONTAINERS) and not kinds.may_hold_state(value):
                    if listed and value is not None:
                        kinds.refuse(key, value, _HOW_TO_SAVE)
                elif self._is_new(key, value, id(value)):
                    below = self._visit(key, value, kind, listed)
                    queue.append((below, listed and kind in kinds.CONTAINERS))

    def _is_new(self, key: str, value: Any, identity: int) -> bool:
        first = self._keys.setdefault(identity, key)
        if first is not key:
            self.aliases[key] = first
            return False
        if key in self.parts:
            kinds.refuse(key, value, "Another part has the same key; rename one of them.")
        self.parts[key] = value  # also keeps it alive, so that its id stays its own
        return True

    def _add_variable(self, key: str, variable: Any) -> None:
        inner = variables(variable).unwrap(variable)
        if self._is_new(key, variable, id(inner)):
            self.variables[key] = inner

    def _add_generator(self, key: str, generator: Any) -> None:
        self.random.add(key)
        self.objects[key], self.roles[key] = generator, "random"

    def _hold(self, key: str, held: python.Held) -> Parts:
        """Records data that is put back in place, and returns the parts that lie inside it."""
        self.objects[key], value = held, held.state_dict()
        if isinstance(held, python.Entry) or kinds.is_array(value):
            is_key = isinstance(held, python.Entry) and adapter("jax").is_key(value)
            self.roles[key] = "random" if is_key else "weights"
        leaves = kinds.leaves(key, value, self._numbered)
        parts = [(path, leaf) for path, leaf in leaves if kinds.is_state(leaf)]
        self.nested.update(id(part) for _, part in parts)
        return parts

    def _visit(self, key: str, value: Any, kind: Kind, listed: bool) -> Parts:
        """Records what `value` itself holds, and returns its parts."""
        framework = adapter_of(value.__class__)
        if kinds.has_state_dict(value):
            self.objects[key] = value
            if framework is not None and framework.NAME == "torch":
                if role := framework.role_of(value):
                    self.roles[key] = role
            elif hasattr(value, "sync"):
                self.writers.add(key)
            if kind in kinds.CONTAINERS:
                return ()
        match kind:
            case Kind.SEED:
                self.random.add(f"{key}/state")
                self.roles[key] = "random"
                return [(f"{key}/state", value.state)]
            case Kind.GENERATOR:
                self._add_generator(key, (framework or python).GeneratorState(value))
            case Kind.UNSAVABLE:
                kinds.refuse(key, value, "Keep it outside the state, and save what rebuilds it.")
            case Kind.OPTIMIZER:
                self._optimizers.append(key)
                self.roles[key] = "optimizer"
            case Kind.LAYER | Kind.METRIC:
                self._keras_objects.append(key)
                if kind is Kind.METRIC:
                    self.roles[key] = "metric"
                if key.rpartition("/")[2].isdecimal():
                    self.classes[key] = type(value).__name__
                further = adapter("keras").further_parts(value).items()
                return _attributes(key, value) + [(f"{key}/{n}", part) for n, part in further]
            case Kind.MODULE:
                return _attributes(key, value)
            case Kind.MAPPING:
                return self._items(key, value, listed)
            case Kind.SEQUENCE:
                return [(f"{key}/{index}", item) for index, item in self._numbered(key, value)]
            case Kind.SET if listed or any(map(kinds.is_state, value)):
                kinds.refuse(key, value, "A set has no stable order; use a list or a dict.")
        return ()

    def _numbered(self, key: str, items: Sequence[Any]) -> Iterable[tuple[int, Any]]:
        """The items of the list at `key`, each with the position that its key is to have."""
        if self._labels_at is None or not any(map(kinds.may_hold_state, items)):
            return enumerate(items)
        parent, _, name = key.rpartition("/")
        reader = adapter("labels")
        live = reader.of_items(items, self.parts.get(parent) if name == "layers" else None)
        saved = {int(at): names.Label(*label) for at, label in self._labels_at(key).items()}
        labels = {at: label for at, label in enumerate(live) if any(label)}
        order = list(range(len(live)))
        if saved and saved != labels:
            order = names.positions(live, saved)
            doubts = names.doubts(live, saved, order, list(map(reader.shape_of, items)))
            self.doubts |= {f"{key}/{at}": reason for at, reason in doubts.items()}
        if labels:
            self.labels[key] = {str(order[at]): list(label) for at, label in labels.items()}
        return sorted(zip(order, items, strict=True), key=lambda pair: pair[0])

    def _items(self, key: str, mapping: Mapping[Any, Any], listed: bool) -> Parts:
        items = []
        for name, value in mapping.items():
            if listed and isinstance(mapping, MutableMapping) and kinds.is_pytree(value):
                value = python.Entry(mapping, name)
            if isinstance(name, str | int | float | tuple | enum.Enum):
                items.append((keys.join(key, name), value))
            elif listed or kinds.is_state(value):
                kinds.refuse(
                    key or "the state", mapping, f"Its key {name!r} is no string or number."
                )
        return sorted(items, key=lambda item: item[0])

    def _add_unnamed_variables(self) -> None:
        """Adds variables that Keras tracks but no attribute names, to their innermost owner."""
        while self._keras_objects:
            key = self._keras_objects.pop()
            unnamed = [v for v in self.parts[key].variables if self.key_of(v) is None]
            for index, variable in self._numbered(f"{key}/.variables", unnamed):
                self._add_variable(f"{key}/.variables/{index}", variable)


def _attributes(key: str, owner: Any) -> list[tuple[str, Any]]:
    """The attributes that may hold state. `_kernel` is called `kernel` unless that is taken."""
    attributes = adapter("keras").attributes(owner)
    names = [
        n for n, v in attributes.items() if type(v) not in kinds.PLAIN and kinds.may_hold_state(v)
    ]
    return [
        (keys.join(key, name if name[1:] in names else name.removeprefix("_")), attributes[name])
        for name in sorted(names)
    ]
