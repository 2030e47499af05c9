"""The values that are both a setting and saved state, such as a rate or a layer's `trainable`.

The program gives each a value, and a hook may change it. On a resume the saved value wins, unless
the program now gives one that it never gave before.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from checkpointing import Inventory
from trainers.results import as_array

Values = dict[str, Any]
Record = dict[str, Values]
"""Under "values", each one's value; under "given", a list of those that the program gave it."""

PLAIN = (bool, int, float, str, type(None), np.number, np.bool_)
_HOLDERS = (
    keras.Layer,
    keras.Optimizer,
    tf.Module,
    keras.optimizers.schedules.LearningRateSchedule,
)
_BOOKKEEPING = {"built", "compiled", "name", "stop_evaluating", "stop_predicting", "stop_training"}


def attributes(found: Inventory, kinds: tuple = PLAIN) -> Values:
    """The plain attributes of a state's layers, modules and optimizers, by key. Parents first."""
    values: Values = {}
    for key, part in found.parts.items():
        if isinstance(part, keras.Layer | keras.Variable):
            values[f"{key}/trainable"] = part.trainable
        if isinstance(part, _HOLDERS):
            own = _named_by_user(part.__class__)
            for name, value in vars(part).items():
                is_setting = name in own if name[0] == "_" else name not in _BOOKKEEPING
                if is_setting and isinstance(value, kinds):
                    values[f"{key}/{name}"] = value
    return values


def same(a: Any, b: Any) -> bool:
    """Equality, under which NaN is itself."""
    return bool(a == b or (a != a and b != b))


@functools.lru_cache(maxsize=1024)
def _named_by_user(cls: type) -> frozenset[str]:
    """The names in the methods that a class has beyond those of Keras and TensorFlow."""
    own = [base for base in cls.__mro__ if not base.__module__.startswith(("keras", "tensorflow"))]
    methods = [m for base in own for m in vars(base).values() if inspect.isfunction(m)]
    return frozenset(name for m in methods for name in inspect.unwrap(m).__code__.co_names)


def _knobs(found: Inventory) -> dict[str, tf.Variable]:
    """Learning rates, and the scalar variables that belong to no layer, optimizer or metric."""
    knobs: dict[str, tf.Variable] = {}
    for key, variable in found.variables.items():
        if variable.shape.rank == 0 and (variable.dtype.is_floating or variable.dtype.is_integer):
            parent, _, name = key.rpartition("/")
            while parent and not isinstance(found.parts.get(parent), (*_HOLDERS, keras.Metric)):
                parent = parent.rpartition("/")[0]
            owner = found.parts.get(parent)
            if isinstance(owner, keras.Optimizer):
                knobs |= {key: variable} if name == "learning_rate" else {}
            elif not isinstance(owner, keras.Layer | keras.Metric):
                knobs[key] = variable
    return knobs


def read(found: Inventory) -> Values:
    knobs = _knobs(found)
    return attributes(found) | {k: as_array(v.read_value()).item() for k, v in knobs.items()}


def assign(found: Inventory, values: Values) -> None:
    """Sets those of the values that the state has, and that differ."""
    for key in filter(values.__contains__, read(found)):
        owner, _, name = key.rpartition("/")
        if key in found.variables:
            found.variables[key].assign(values[key])
        elif not same(getattr(found.parts[owner], name), values[key]):  # A parent may have set it.
            setattr(found.parts[owner], name, values[key])


def describe(before: Values, new: Values) -> str:
    """The changes as a phrase. A `trainable` speaks for those below it."""

    def shown(value: Any) -> str:
        return f"{value:.6g}" if isinstance(value, float) else repr(value)

    phrases: list[str] = []
    covered: list[str] = []
    for key, value in new.items():
        if not (key.endswith("/trainable") and key.startswith(tuple(covered))):
            covered += [key.removesuffix("trainable")] if key.endswith("/trainable") else []
            phrases.append(f"{key} was {shown(before.get(key))} and is now {shown(value)}")
    return "; ".join(phrases[:8] + [f"and {len(phrases) - 8} more"] * (len(phrases) > 8))


class Change(NamedTuple):
    """The `new` values that the program has set, and the record of all values `before` that."""

    before: Record
    new: Values


class Hyperparameters:
    """Tells the program's changes to a state's values from those that training makes."""

    def __init__(self) -> None:
        self._given: dict[str, list] = {}  # All that the program has given each, oldest first.
        self._left: Values = {}  # As they were when the program last got control.
        self._edited: Values = {}  # By the program, since then.
        self._unsaved: Values = {}  # By the program, since the last save.

    def take_over(self, found: Inventory) -> None:
        """Notes what the program has set since `hand_back`. At first, that is everything."""
        now, left = self._read(found), self._left
        self._edited = {k: v for k, v in now.items() if k in left and not same(left[k], v)}
        self._unsaved |= {k: v for k, v in now.items() if k not in left} | self._edited

    def hand_back(self, found: Inventory) -> None:
        self._left = self._read(found)

    def keep(self, found: Inventory) -> Change:
        """Goes on with the values as they are."""
        before = self._record(found, self._left, also=self._edited)
        for key, value in self._edited.items():
            self._given[key].append(value)
        return Change(before, self._edited)

    def resume(self, found: Inventory, record: Record, first: Values, *, as_saved: bool) -> Change:
        """Sets each value as a record has it, unless the program gives another.

        Args:
            first: The values that the record leaves out, where the program has changed them since.
            as_saved: Ignore what the program gives.
        """
        saved = {key: given[0] for key, given in self._given.items() if key not in found.variables}
        if record:  # It leaves out the layers that were always trainable.
            saved |= dict.fromkeys(_layer_flags(found), True)
        saved |= first | record.get("values", {})
        self._given |= {key: [value] for key, value in saved.items()}
        self._given |= {key: list(given) for key, given in record.get("given", {}).items()}
        new = {
            key: value
            for key, value in ({} if as_saved else self._unsaved).items()
            if key in saved and not any(same(value, v) for v in (saved[key], *self._given[key]))
        }
        before = self._record(found, saved, also=new)
        self._given |= {key: [value] for key, value in new.items()}
        assign(found, saved | new)
        return Change(before, new)

    def guess_record(self, found: Inventory, changed_to: Collection[float]) -> Record:
        """For a checkpoint of format 1, which has none. It has been restored into `found`.

        The saved rates win, except one that the program now sets to a changed config's value.
        """
        values = {key: value for key, value in read(found).items() if key in found.variables}
        given = {key: [self._unsaved.get(key, value)] for key, value in values.items()}
        for key, (value,) in given.items():
            if key.endswith("/learning_rate") and np.isclose(value, [*changed_to], atol=0).any():
                given[key] = [values[key]]
        flags = {key: self._unsaved.get(key, True) for key in _layer_flags(found)}
        return {"values": values | flags, "given": given | {k: [v] for k, v in flags.items()}}

    def record(self, found: Inventory, written: Collection[str | None]) -> Record:
        """What a checkpoint keeps. A variable that the step changes is no setting."""
        self._unsaved = {}
        now = self._read(found)
        return self._record(found, {key: now[key] for key in now if key not in written})

    def _read(self, found: Inventory) -> Values:
        now = read(found)
        for key, value in now.items():
            self._given.setdefault(key, [value])
        return now

    def _record(self, found: Inventory, values: Values, also: Collection[str] = ()) -> Record:
        """Leaves out the many attributes that never change."""
        frozen = {key for key in _layer_flags(found) if values.get(key) is False}
        kept = [
            key
            for key, value in values.items()
            if key in found.variables
            or key in frozen
            or key in also
            or not all(same(value, given) for given in self._given[key])
        ]
        return {
            "values": {key: values[key] for key in kept},
            "given": {key: list(self._given[key]) for key in kept},
        }


def _layer_flags(found: Inventory) -> list[str]:
    return [f"{key}/trainable" for key, x in found.parts.items() if isinstance(x, keras.Layer)]
