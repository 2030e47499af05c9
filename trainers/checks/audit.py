"""Looks in a step for what a restart would lose: unsaved variables and unsaved randomness."""

import contextlib
import gc
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing import Inventory
from trainers.errors import TrainingError
from trainers.graphs import components, op_types, written_variables
from trainers.tf_internals import recorded_op_types

# Ops that count their own calls, in a kernel that starts at 0 in every process.
_REPLACEMENTS = {
    "RandomStandardNormal": ("tf.random.normal", "trainer.rng.normal"),
    "RandomUniform": ("tf.random.uniform or tf.nn.dropout", "trainer.rng.uniform or a Keras layer"),
    "RandomUniformInt": ("tf.random.uniform", "trainer.rng.uniform"),
    "TruncatedNormal": ("tf.random.truncated_normal", "trainer.rng.truncated_normal"),
    "Multinomial": ("tf.random.categorical", "tf.random.stateless_categorical"),
    "RandomShuffle": ("tf.random.shuffle", "tf.random.experimental.stateless_shuffle"),
    "RandomGamma": ("tf.random.gamma", "tf.random.stateless_gamma"),
    "RandomPoissonV2": ("tf.random.poisson", "tf.random.stateless_poisson"),
}
_OTHER_RANDOM = re.compile(r"ParameterizedTruncated|SampleDistorted|.*CandidateSampler|RandomCrop")
_NAMES_SHOWN = 8


class Audit:
    """Checks a step against the state that is saved for it.

    Attributes:
        written: The variables that the step was seen to change.
    """

    def __init__(
        self, state: Mapping[str, Any], counters: list, warn: Callable[[str], None]
    ) -> None:
        self._state = state
        self._counters = counters
        self._warn = warn
        self.written: list[tf.Variable] = []

    def read_graph(self, trace: Callable[[], tf.Graph]) -> None:
        """Checks a compiled step by its graph, which shows every branch."""
        with self._watching_numpy():
            graph = trace()
        self._check_ops(op_types(graph))
        self._check_variables(written_variables(graph))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Checks an eager step, which may not be traceable, by what one call inside does."""
        before = [(variable, variable.read_value()) for variable in _live_variables()]
        with self._watching_numpy(), recorded_op_types() as types:
            yield
        self._check_ops(types)
        self._check_variables([v for v, value in before if _bytes(value) != _bytes(v.read_value())])

    @contextlib.contextmanager
    def _watching_numpy(self) -> Iterator[None]:
        # Python's own generator tells nothing, as Keras draws from it while it builds layers.
        before = _numpy_state()
        yield
        if _numpy_state() != before:
            self._warn(
                "train_step draws from np.random, which cannot resume. "
                "Use an np.random.default_rng(seed) that is in the state."
            )

    def _check_ops(self, types: Iterable[str]) -> None:
        for op_type in sorted(types):
            if op_type in _REPLACEMENTS or _OTHER_RANDOM.match(op_type):
                used, better = _REPLACEMENTS.get(op_type, (op_type, "a stateless op"))
                if "stateless" in better:
                    better += " with seed=trainer.rng.make_seeds(1)[:, 0]"
                self._warn(
                    f"train_step uses {used}, which starts its sequence again after a restart. "
                    f"Use {better}."
                )

    def _check_variables(self, written: list[tf.Variable]) -> None:
        self.written = written
        found = Inventory(self._state)
        # An object with a state_dict is trusted to save the variables that it holds.
        held = [v for owner in found.objects.values() for v in _variables_in(owner, depth=4)]
        saved = [*found.variables.values(), *self._counters, *held]
        known = {id(copy.handle) for variable in saved for copy in components(variable)}
        unsaved = [v for v in written if id(components(v)[0].handle) not in known]
        if unsaved:
            names = [
                f"{v.name.removesuffix(':0')} {tuple(v.shape)}" for v in unsaved[:_NAMES_SHOWN]
            ]
            more = f" and {len(unsaved) - len(names)} more" if len(unsaved) > len(names) else ""
            raise TrainingError(
                f"train_step changes {', '.join(names)}{more}, which the state lacks, so a restart "
                "would lose that. Add each variable, or the layer, optimizer, metric or seed "
                "generator that owns it, to the state."
            )


def _numpy_state() -> list[bytes]:
    return [np.asarray(part).tobytes() for part in np.random.get_state()]


def _live_variables() -> list[tf.Variable]:
    # By exact class, as `assign` returns aliases and distributed variables have components.
    kinds = ("ResourceVariable", "UninitializedVariable")
    return [
        candidate
        for candidate in gc.get_objects()
        if type(candidate).__name__ in kinds
        and hasattr(getattr(candidate, "handle", None), "numpy")  # It is of no graph.
        and tf.raw_ops.VarIsInitializedOp(resource=candidate.handle)
    ]


def _bytes(value: tf.Tensor) -> Any:
    array = np.asarray(value)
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
