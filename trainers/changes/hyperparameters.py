"""The values that are both a setting and saved state, such as a rate or a layer's `trainable`.

The program gives each a value, and a hook may change it. On a resume the saved value wins, unless
the program now gives one that it never gave before.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import keras
import numpy as np

from checkpointing.internal import Inventory
from trainers.checks.finite import owner_of
from trainers.frameworks import is_a
from trainers.run.settings import is_rate
from trainers.run.stages import Change, History, Values
from trainers.variables import Variable, dtype_of, is_floating, shape_of, value_of
from trainers.watch.code import is_users, names_in
from trainers.watch.digests import as_numpy

PLAIN = (bool, int, float, str, type(None), np.number, np.bool_)
_HOLDERS = (keras.Layer, keras.Optimizer, keras.optimizers.schedules.LearningRateSchedule)
_BOOKKEEPING = {"built", "compiled", "name", "stop_evaluating", "stop_predicting", "stop_training"}


def attributes(inventory: Inventory, kinds: tuple = PLAIN) -> Values:
    """The plain attributes of a state's layers, modules and optimizers, by key. Parents first."""
    values: Values = {}
    for key, part in inventory.parts.items():
        if isinstance(part, keras.Layer | keras.Variable):
            values[f"{key}/trainable"] = part.trainable
        if isinstance(part, _HOLDERS) or is_a(part, "tensorflow.Module"):
            own = _named_by_user(part.__class__)
            others = _BOOKKEEPING | {"training"} if is_a(part, "torch.nn.Module") else _BOOKKEEPING
            for name, value in vars(part).items():
                is_setting = name in own if name[0] == "_" else name not in others
                if is_setting and isinstance(value, kinds):
                    values[f"{key}/{name}"] = value
    return values


def same(a: Any, b: Any) -> bool:
    """Equality, under which NaN is itself."""
    return bool(a == b or (a != a and b != b))


@functools.lru_cache(maxsize=1024)
def _named_by_user(cls: type) -> frozenset[str]:
    """The names in the methods that a class has beyond those of Keras and TensorFlow."""
    own = [base for base in cls.__mro__ if is_users(base.__module__)]
    methods = [m for base in own for m in vars(base).values() if inspect.isfunction(m)]
    return frozenset(name for m in methods for name in names_in(inspect.unwrap(m).__code__))


def knobs(inventory: Inventory) -> dict[str, Variable]:
    """Learning rates, and the scalar variables that belong to no layer, optimizer or metric."""
    found: dict[str, Variable] = {}
    for key, variable in inventory.variables.items():
        if getattr(variable.synchronization, "name", "") == "ON_READ":
            continue  # Each replica has a total of its own.
        if not shape_of(variable) and (is_floating(variable) or "int" in dtype_of(variable)):
            owner = owner_of(inventory, key)
            if isinstance(owner, keras.Optimizer):
                found |= {key: variable} if key.endswith("/learning_rate") else {}
            elif not isinstance(owner, keras.Layer | keras.Metric):
                found[key] = variable
    return found


def read(inventory: Inventory) -> Values:
    values = {key: as_numpy(value_of(variable)) for key, variable in knobs(inventory).items()}
    # A variable that a failed trace has made is empty.
    return attributes(inventory) | {key: x.item() for key, x in values.items() if x.size}


def assign(inventory: Inventory, values: Values) -> None:
    """Sets those of the values that the state has, and that differ."""
    for key in filter(values.__contains__, read(inventory)):
        owner, _, name = key.rpartition("/")
        if key in inventory.variables:
            inventory.variables[key].assign(values[key])
        elif not same(getattr(inventory.parts[owner], name), values[key]):
            setattr(inventory.parts[owner], name, values[key])  # This may set those below it.


def settings(inventory: Inventory) -> Values:
    """The variables that the step cannot be training: rates, and others that are not trainable."""
    keys = [key for key in knobs(inventory) if is_rate(key) or not inventory.parts[key].trainable]
    return {key: as_numpy(value_of(inventory.variables[key])).item() for key in keys}


class Hyperparameters:
    """Tells the program's changes to a state's values from those that training makes."""

    def __init__(self) -> None:
        self._given: dict[str, list] = {}  # All that the program has given each, oldest first.
        self._left: Values = {}  # As they were when the program last got control.
        self._edited: Values = {}  # By the program, since then.
        self._unsaved: Values = {}  # By the program, since the last save.

    def take_over(self, inventory: Inventory) -> None:
        """Notes what the program has set since `hand_back`. At first, that is everything."""
        now, left = self._read(inventory), self._left
        self._edited = {k: v for k, v in now.items() if k in left and not same(left[k], v)}
        self._unsaved |= {k: v for k, v in now.items() if k not in left} | self._edited

    def hand_back(self, inventory: Inventory) -> None:
        self._left = self._read(inventory)

    def keep(self, inventory: Inventory) -> Change:
        """Goes on with the values as they are."""
        before = self._history(inventory, self._left, also=self._edited)
        for key, value in self._edited.items():
            self._given[key].append(value)
        return Change(before, self._edited)

    def new_values(self, inventory: Inventory, history: History) -> Values:
        """The variables to which the program gives a value that a history does not know of."""
        return {
            key: value
            for key, value in self._unsaved.items()
            if key in inventory.variables and key in history["values"]
            if not any(same(value, x) for x in (history["values"][key], *history["given"][key]))
        }

    def resume(
        self, inventory: Inventory, history: History, first: Values, *, as_saved: bool
    ) -> Change:
        """Sets each value as a history has it, unless the program gives another.

        Args:
            first: The values that the history leaves out, where the program has changed them since.
            as_saved: Ignore what the program gives.
        """
        saved = {
            key: given[0] for key, given in self._given.items() if key not in inventory.variables
        }
        if history:  # It leaves out the layers that were always trainable.
            saved |= dict.fromkeys(_layer_flags(inventory), True)
        saved |= first | history.get("values", {})
        self._given |= {key: [value] for key, value in saved.items()}
        self._given |= {key: list(given) for key, given in history.get("given", {}).items()}
        new = {
            key: value
            for key, value in ({} if as_saved else self._unsaved).items()
            if key in saved and not any(same(value, v) for v in (saved[key], *self._given[key]))
        }
        before = self._history(inventory, saved, also=new)
        self._given |= {key: [value] for key, value in new.items()}
        assign(inventory, saved | new)
        return Change(before, new)

    def guess_history(self, inventory: Inventory, changed_to: Collection[float]) -> History:
        """For a checkpoint of format 1, which has none. It has been restored into `inventory`.

        The saved rates win, except one that the program now sets to a changed config's value.
        """
        values = {
            key: value for key, value in read(inventory).items() if key in inventory.variables
        }
        given = {key: [self._unsaved.get(key, value)] for key, value in values.items()}
        for key, (value,) in given.items():
            if key.endswith("/learning_rate") and np.isclose(value, [*changed_to], atol=0).any():
                given[key] = [values[key]]
        flags = {key: self._unsaved.get(key, True) for key in _layer_flags(inventory)}
        return {"values": values | flags, "given": given | {k: [v] for k, v in flags.items()}}

    def record(self, inventory: Inventory, written: Collection[str | None]) -> History:
        """What a checkpoint keeps. A variable that the step changes is no setting."""
        self._unsaved = {}
        now = self._read(inventory)
        return self._history(inventory, {key: now[key] for key in now if key not in written})

    def _read(self, inventory: Inventory) -> Values:
        now = read(inventory)
        for key, value in now.items():
            self._given.setdefault(key, [value])
        return now

    def _history(self, inventory: Inventory, values: Values, also: Collection[str] = ()) -> History:
        """Leaves out the many attributes that never change."""
        frozen = {key for key in _layer_flags(inventory) if values.get(key) is False}
        kept = [
            key
            for key, value in values.items()
            if key in inventory.variables
            or key in frozen
            or key in also
            or not all(same(value, given) for given in self._given[key])
        ]
        return {
            "values": {key: values[key] for key in kept},
            "given": {key: list(self._given[key]) for key in kept},
        }


def _layer_flags(inventory: Inventory) -> list[str]:
    return [f"{key}/trainable" for key, x in inventory.parts.items() if isinstance(x, keras.Layer)]
