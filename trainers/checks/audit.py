"""Looks in a step and in hooks for what a restart would lose."""

import contextlib
import copy
import random
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing import Inventory
from trainers import tf_internals
from trainers.checks import draws
from trainers.closures import Reference
from trainers.errors import TrainingError
from trainers.graphs import Ops, components, is_write, written_variables
from trainers.results import as_array
from trainers.sources import Source

_STATEFUL_RANDOM = re.compile(
    r"Random(?!Dataset|IndexShuffle|GammaGrad)|Multinomial|(Parameterized)?TruncatedNormal"
    r"|SampleDistorted|.*CandidateSampler"
)
_TABLE_WRITE = re.compile(r"LookupTable(Insert|Remove)")
_NAMES_SHOWN = 8

EVALUATION, HOOK = "evaluate", "A hook"
"""Who is being called, as a warning names them."""


class Audit:
    """Checks a step against the state that is saved for it.

    Args:
        own: The variables that the Trainer sets by itself.

    Attributes:
        written: The variables that the step was seen to change.
        called: The names of the compiled functions that it, evaluations and hooks have called.
    """

    def __init__(self, own: list[tf.Variable], source: Source, warn: Callable[[str], None]) -> None:
        self._own, self._source = own, source
        self._warn = warn
        self._read: dict[int, tf.Tensor] = {}  # The handles of the step's variables, by id.
        self._checked: set[str] = set()  # Functions that evaluations and hooks have called.
        self.written: list[tf.Variable] = []
        self.called: set[str] = set()

    @contextlib.contextmanager
    def tracing(self, references: Sequence[Reference]) -> Iterator[None]:
        """Checks the Python that runs while a step is traced."""
        with draws.watching() as modules, _watching_generators(references) as generators:
            yield
        for name in sorted(modules) + [reference.label for reference in generators]:
            self._warn(
                f"train_step draws from {name} only while it is traced, so the number is fixed "
                "until a restart. Draw with tf.random or, in eager mode, from np.random or an "
                "np.random.default_rng(seed) that is in the state."
            )

    def read_graph(self, state: Mapping[str, Any], graph: tf.Graph, ops: Ops) -> None:
        """Checks a compiled step by its graph, which shows every branch."""
        self._read = {id(c.handle): c.handle for v in graph.variables for c in components(v)}
        self.called |= ops.called
        self._check_ops("train_step", ops.types, ops.used_types)
        self._check_variables(state, written_variables(graph))

    @contextlib.contextmanager
    def eager_step(self, state: Mapping[str, Any]) -> Iterator[None]:
        """Checks an eager step, which may not be traceable, by what one call inside does."""
        before = [(variable, variable.read_value()) for variable in tf_internals.live_variables()]
        with _recording() as seen:
            yield
        self._read = {id(handle): handle for handle in seen.handles}
        self.called |= self._check_eager_ops("train_step", seen.types)
        if seen.ignores_seed:
            self._warn(
                "train_step calls tf.image.sample_distorted_bounding_box, which in eager mode "
                "ignores the global seed. Give it any seed= but 0."
            )
        changed = [v for v, value in before if _bytes(value) != _bytes(v.read_value())]
        self._check_variables(state, changed)

    @contextlib.contextmanager
    def python_in_step(
        self,
        state: Mapping[str, Any],
        references: Sequence[Reference],
        callbacks: Collection[str],
        data_runs_python: bool,
    ) -> Iterator[None]:
        """Checks the Python that one call of a step runs, eagerly or as callbacks."""
        with draws.watching(callbacks) as modules, _watching_generators(references) as generators:
            yield
        self._check_shared_draws("train_step", modules if data_runs_python else ())
        iterators = [r for r in references if "next" in r.names and isinstance(r.get(), Iterator)]
        found = Inventory(state)
        for reference in generators + iterators:
            if not is_saved(reference, found):
                if reference in generators:
                    self._warn(
                        f"train_step draws from {reference.label}, which the state lacks, so its "
                        "sequence starts again after a restart. Add it to the state."
                    )
                else:
                    self._warn_of_iterator("train_step")

    @contextlib.contextmanager
    def observer(self, who: str, found: Inventory, data_runs_python: bool) -> Iterator[None]:
        """Checks a call of `evaluate` or of the hooks."""
        with contextlib.ExitStack() as stack, _recording() as seen:
            modules = stack.enter_context(draws.watching()) if data_runs_python else set()
            yield
        self._check_shared_draws(who, modules)
        if new := {name for name in seen.types if name.startswith("__")} - self._checked:
            self._checked |= new
            self.called |= self._check_eager_ops(who, new)
        # A variable that is first of all assigned is scratch space, unless the step reads it.
        lost = {key for key in seen.written if key in self._read or key not in seen.scratch}
        if who == HOOK and lost and (lost := lost - self._saved_handles(found)):
            variables = [v for v in tf_internals.live_variables() if id(v.handle) in lost]
            if names := _names([v for v in variables if not v.name.startswith("summary_step")]):
                self._warn(
                    f"A hook changes {names}, which the state lacks, so a restart loses that. "
                    "Add it to the state."
                )

    def _check_shared_draws(self, who: str, modules: Collection[str]) -> None:
        for name in sorted(modules):
            self._warn(
                f"{who} draws from {name}, which cannot be seeded for it while the data runs "
                "Python on other threads. Use an np.random.default_rng(seed) that is in the state."
            )

    def _check_eager_ops(self, who: str, types: Collection[str]) -> set[str]:
        """Eager random ops are seeded, but not those inside a function that was traced earlier."""
        called = [name for name in types if name.startswith("__")]
        ops = Ops(functions=[f for name in called for f in tf_internals.function_library(name)])
        self._check_ops(who, {*types, *ops.types} if who == "train_step" else (), ops.used_types)
        return ops.called

    def _check_ops(self, who: str, types: Collection[str], compiled: Collection[str]) -> None:
        for op_type in sorted(filter(_STATEFUL_RANDOM.match, compiled)):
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
            self._warn_of_iterator(who)
        if any(map(_TABLE_WRITE.match, types)):
            self._warn(
                f"{who} changes a mutable lookup table, which no checkpoint holds. Keep the values "
                "in a tf.Variable, or save the table's export() through an object with state_dict."
            )

    def _warn_of_iterator(self, who: str) -> None:
        self._warn(
            f"{who} reads an iterator of its own, which starts again after a restart. Join it to "
            "the Trainer's data, as tf.data.Dataset.zip does."
        )

    def _check_variables(self, state: Mapping[str, Any], written: list[tf.Variable]) -> None:
        self.written = written
        if both := [v for v in written if any(v is other for other in self._source.shared)]:
            self._warn(
                f"train_step and the data both draw from {_names(both)}. The data is read ahead "
                "of the step, so a resume cannot repeat their turns. Give the data a generator or "
                "a layer of its own."
            )
        saved = self._saved_handles(Inventory(state))
        if names := _names([v for v in written if id(components(v)[0].handle) not in saved]):
            raise TrainingError(
                f"train_step changes {names}, which the state lacks, so a restart would lose that. "
                "Add each variable, or the layer, optimizer, metric or seed generator that owns "
                "it, to the state."
            )

    def _saved_handles(self, found: Inventory) -> set[int]:
        # An object with a state_dict is trusted to save the variables that it holds.
        held = [v for owner in found.objects.values() for v in _variables_in(owner, depth=4)]
        saved = [*found.variables.values(), *self._own, *held]
        return {id(copy.handle) for variable in saved for copy in components(variable)}


def is_saved(reference: Reference, found: Inventory) -> bool:
    """Whether the state holds a value itself, or an object that is trusted to save it."""
    value, parts = reference.get(), found.parts
    savers = {id(parts.get(key)) for key in found.objects}
    is_part = any(value is part for part in parts.values())
    return is_part or any(id(owner) in savers for owner in reference.owners)


class _Seen:
    """What eager code has run. Variables are known by the ids of their handles."""

    def __init__(self) -> None:
        self.types: set[str] = set()
        self.ignores_seed = False
        self.written: set[int] = set()
        self.scratch: set[int] = set()
        self._handles: dict[int, tf.Tensor] = {}
        self.handles = self._handles.values()

    def add(self, op_type: str, inputs: Sequence, outputs: Sequence, attrs: Sequence) -> None:
        self.types.add(op_type)
        if op_type.startswith("SampleDistorted") and not attrs[attrs.index("seed") + 1]:
            self.ignores_seed = True
        if inputs and getattr(inputs[0], "dtype", None) is tf.resource:
            if (key := id(inputs[0])) not in self._handles and op_type == "AssignVariableOp":
                self.scratch.add(key)
            self._handles[key] = inputs[0]
            if is_write(op_type):
                self.written.add(key)


@contextlib.contextmanager
def _recording() -> Iterator[_Seen]:
    seen = _Seen()

    def see(*op: Any) -> None:
        if tf.executing_eagerly():
            seen.add(*op)

    with tf_internals.intercepting_ops(see):
        yield seen


@contextlib.contextmanager
def _watching_generators(references: Sequence[Reference]) -> Iterator[list[Reference]]:
    """Collects the generators of NumPy and Python, among the step's values, that move inside."""

    def position(generator: Any) -> Any:
        return copy.deepcopy(generator).random()

    kinds = np.random.Generator | np.random.RandomState | random.Random
    generators = {
        id(r.get()): (r, position(r.get()))
        for r in references
        if isinstance(r.get(), kinds) and not isinstance(r.get(), random.SystemRandom)
    }
    moved: list[Reference] = []
    yield moved
    moved += [r for r, before in generators.values() if position(r.get()) != before]


def _names(variables: list[tf.Variable]) -> str:
    names = [f"{v.name.removesuffix(':0')} {tuple(v.shape)}" for v in variables[:_NAMES_SHOWN]]
    more = f" and {len(variables) - len(names)} more" if len(variables) > len(names) else ""
    return ", ".join(names) + more


def _bytes(value: tf.Tensor) -> Any:
    array = as_array(value)
    return array.tolist() if array.dtype.hasobject else array.tobytes()


def _variables_in(value: Any, depth: int) -> Iterator[tf.Variable]:
    if isinstance(value, tf.Variable | keras.Variable):
        yield value.value if isinstance(value, keras.Variable) else value
    elif isinstance(value, tf.random.Generator):
        yield value.state
    elif isinstance(variables := getattr(value, "variables", None), list | tuple):
        yield from _variables_in(variables, depth=1)
    elif depth:
        contents = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for part in value if isinstance(value, list | tuple) else list(contents.values()):
            yield from _variables_in(part, depth - 1)
