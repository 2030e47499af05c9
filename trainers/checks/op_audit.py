"""Looks in the TensorFlow ops of a step and of hooks for what a restart would lose."""

import contextlib
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from checkpointing.internal import Inventory
from trainers import tf_internals
from trainers.checks.audit import Audit
from trainers.errors import TrainingError
from trainers.graphs import (
    Ops,
    components,
    is_write,
    stateful_draws,
    written_inputs,
    written_variables,
)
from trainers.sources import Source
from trainers.sources.reach import Reach
from trainers.watch.generators import drawing, global_generators
from trainers.watch.values import attributes, contents

_TABLE_WRITE = re.compile(r"LookupTable(Insert|Remove)")
_NAMES_SHOWN = 8

EVALUATION, HOOK = "evaluate", "A hook"
"""Who is being called, as a warning names them."""


class OpAudit(Audit):
    """Also checks which variables, tables, iterators and random ops the step uses.

    Args:
        own: The variables that the Trainer sets by itself.

    Attributes:
        written: The variables that the step was seen to change.
        called: The names of the compiled functions that it, evaluations and hooks have called.
    """

    def __init__(
        self, own: list[tf.Variable], source: Source, warn: Callable[[str], None], can_restart: bool
    ) -> None:
        super().__init__(source, warn, can_restart)
        self.own = own
        self._state: Mapping[str, Any] = {}
        self._read: dict[int, tf.Tensor] = {}  # The handles of the step's variables, by id.
        self._checked: set[str] = set()  # Functions that evaluations and hooks have called.
        self._global_generators: dict[str, dict[str, Any]] = {}  # By who names them.
        self._observers: dict[str, list[Callable]] = {}
        self.written: list[tf.Variable] = []
        self.called: set[str] = set()

    def follow(self, who: str, callables: Iterable[Callable]) -> None:
        """Tells the audit what `observer` is going to be entered for."""
        self._observers[who] = list(callables)

    @property
    def observers(self) -> list[Callable]:
        return [observer for group in self._observers.values() for observer in group]

    def has_old_draws(self, ops: Ops) -> bool:
        """Whether a function that was traced earlier has random ops, which could not be seeded."""
        return bool(ops.called) and bool(stateful_draws(ops.used_types))

    def read_graph(self, state: Mapping[str, Any], graph: tf.Graph, ops: Ops) -> None:
        """Checks a compiled step by its graph, which shows every branch."""
        self._state = state
        self._read = {id(c.handle): c.handle for v in graph.variables for c in components(v)}
        self.called |= ops.called
        self._check_ops("train_step", ops.types, ops.used_types)
        self._check_variables(state, written_variables(graph))

    @contextlib.contextmanager
    def eager_step(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Checks an eager step, which may not be traceable, by what one call inside does."""
        self._state = state
        with _recording() as seen:
            yield
        self._read = seen.handles
        self.called |= self._check_eager_ops("train_step", seen.types)
        if seen.ignores_seed:
            self._warn(
                "train_step calls tf.image.sample_distorted_bounding_box, which in eager mode "
                "ignores the global seed. Give it any seed= but 0."
            )
        self._check_variables(state, seen.variables(seen.written | seen.written_by_calls()))

    @contextlib.contextmanager
    def observer(self, who: str, inventory: Inventory, data_runs_python: bool) -> Iterator[None]:
        """Checks a call of `evaluate` or of the hooks."""
        if data_runs_python and who not in self._global_generators:
            places = Reach(*self._observers.get(who, ())).places
            self._global_generators[who] = global_generators(used_in=places)
        shared = self._global_generators[who] if data_runs_python else {}
        with _recording() as seen, drawing(shared) as modules:
            yield
        self._check_shared_draws(who, modules)
        if new := {name for name in seen.types if name.startswith("__")} - self._checked:
            self._checked |= new
            self.called |= self._check_eager_ops(who, new)
        # A variable that is first of all assigned is scratch space, unless the step reads it.
        kept = {key for key in seen.written if key in self._read or key not in seen.scratch}
        if who == HOOK and (lost := self._unsaved(seen.variables(kept), inventory)):
            self._refuse(f"A hook changes {_names(lost)}, which the state lacks", "Add it there.")

    def _check_eager_ops(self, who: str, types: Collection[str]) -> set[str]:
        """Eager random ops are seeded, but not those inside a function that was traced earlier."""
        called = [name for name in types if name.startswith("__")]
        ops = Ops(functions=[f for name in called for f in tf_internals.function_library(name)])
        self._check_ops(who, {*types, *ops.types} if who == "train_step" else (), ops.used_types)
        return ops.called

    def _check_ops(self, who: str, types: Collection[str], compiled: Collection[str]) -> None:
        for op_type in stateful_draws(compiled):
            if op_type.endswith("Sampler"):
                self._warn(
                    f"{who} uses {op_type}, which starts its sequence again after a restart. "
                    "Draw the candidates with tf.random.categorical, and pass sampled_values."
                )
            else:
                self._warn(
                    f"{who} uses the random op {op_type} in a function that was traced before "
                    "the Trainer called it, or in tf.vectorized_map, so its sequence starts again "
                    "after a restart. Let the Trainer call it first, or draw from trainer.rng."
                )
        if any(t.startswith("IteratorGetNext") for t in types) and "MakeIterator" not in types:
            self.refuse_iterator(who, "a dataset's")
        if any(map(_TABLE_WRITE.match, types)):
            self._check_tables(who)

    def _check_tables(self, who: str) -> None:
        """An object with a state_dict is trusted to save the tables that it holds."""
        inventory = Inventory(self._state)
        held = contents([attributes(inventory.parts.get(key)) for key in inventory.objects])
        if not any(hasattr(value, "export") and hasattr(value, "insert") for value in held):
            self._refuse(
                f"{who} changes a mutable lookup table, which no checkpoint holds",
                "Keep the values in a tf.Variable, or put an object into the state that has the "
                "table as an attribute, and whose state_dict returns its export().",
            )

    def _check_variables(self, state: Mapping[str, Any], written: list[tf.Variable]) -> None:
        self.written = written
        if both := [v for v in written if any(v is other for other in self._source.shared)]:
            self._source.disturb()
            self._warn(
                f"train_step and the data both draw from {_names(both)}. The data is read ahead "
                "of the step, so a resume cannot repeat their turns. Give the data a generator or "
                "a layer of its own."
            )
        if lost := self._unsaved(written, Inventory(state)):
            raise TrainingError(
                f"train_step changes {_names(lost)}, which the state lacks, so a restart would "
                "lose that. Add each variable, or the layer, optimizer, metric or seed generator "
                "that owns it, to the state."
            )

    def _unsaved(self, variables: list[tf.Variable], inventory: Inventory) -> list[tf.Variable]:
        if lost := _without(variables, [*inventory.variables.values(), *self.own]):
            # An object with a state_dict is trusted to save the variables that it holds.
            held = contents([attributes(inventory.parts.get(key)) for key in inventory.objects])
            lost = _without(lost, [variable for x in held for variable in _variables_of(x)])
        return [variable for variable in lost if not variable.name.startswith("summary_step")]


class _Seen:
    """What eager code has run. Variables are known by the ids of their handles."""

    def __init__(self) -> None:
        self.types: set[str] = set()
        self.ignores_seed = False
        self.handles: dict[int, tf.Tensor] = {}
        self.written: set[int] = set()
        self.scratch: set[int] = set()
        self._made: dict[int, tf.Tensor] = {}
        self._calls: set[tuple[str, tuple[int, ...]]] = set()  # Functions, with their inputs.

    def add(self, op_type: str, inputs: Sequence, outputs: Sequence, attrs: Sequence) -> None:
        self.types.add(op_type)
        if op_type.startswith("SampleDistorted") and not attrs[attrs.index("seed") + 1]:
            self.ignores_seed = True
        handles = {id(x): x for x in inputs if getattr(x, "dtype", None) is tf.resource}
        if op_type == "VarHandleOp":
            self._made[id(outputs[0])] = outputs[0]
        elif op_type == "AssignVariableOp":
            self.scratch |= handles.keys() - self.handles.keys()
        elif op_type.startswith("__"):
            self._calls.add((op_type, tuple(id(x) * (id(x) in handles) for x in inputs)))
        self.handles |= handles
        self.written |= handles.keys() if is_write(op_type) else set()

    def written_by_calls(self) -> set[int]:
        """The variables that the compiled functions which were called may have changed."""
        return {
            inputs[index]
            for name, inputs in self._calls
            for function in tf_internals.function_library(name)[:1]
            for index in written_inputs(function)
        }

    def variables(self, keys: Collection[int]) -> list[tf.Variable]:
        """The variables with these ids, but for those that the code has only just made."""
        handles = [x for key, x in self.handles.items() if key in keys and key not in self._made]
        return [v for v in map(tf_internals.variable_of, handles) if v is not None]


@contextlib.contextmanager
def _recording() -> Iterator[_Seen]:
    seen = _Seen()

    def see(*op: Any) -> None:
        if tf.executing_eagerly():
            seen.add(*op)

    with tf_internals.intercepting_ops(see):
        yield seen


def _names(variables: list[tf.Variable]) -> str:
    names = [f"{v.name.removesuffix(':0')} {tuple(v.shape)}" for v in variables[:_NAMES_SHOWN]]
    more = f" and {len(variables) - len(names)} more" if len(variables) > len(names) else ""
    return ", ".join(names) + more


def _without(variables: list[tf.Variable], others: list[tf.Variable]) -> list[tf.Variable]:
    handles = {id(copy.handle) for v in (others if variables else ()) for copy in components(v)}
    return [variable for variable in variables if id(components(variable)[0].handle) not in handles]


def _variables_of(value: Any) -> list[tf.Variable]:
    if isinstance(value, tf.random.Generator | keras.random.SeedGenerator):
        value = value.state
    has_some = isinstance(value, keras.Layer | keras.Optimizer | keras.Metric | tf.Module)
    parts = value.variables if has_some else [value]
    parts = [part.value if isinstance(part, keras.Variable) else part for part in parts]
    return [part for part in parts if isinstance(part, tf.Variable)]
