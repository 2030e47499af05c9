"""Calls a run's evaluators and hooks, in such a way that they do not disturb its course."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from checkpointing import Inventory, Snapshot
from trainers.changes.tracing import Tracer
from trainers.checks.audit import EVALUATION, HOOK, Audit
from trainers.checks.hook_state import HookState
from trainers.console import Console
from trainers.engine import ordered_sums
from trainers.engine.randomness import Randomness
from trainers.evaluator import EvaluationContext
from trainers.report import Hook, Report
from trainers.results import as_floats
from trainers.sources import Bystanders, Source

Evaluate = Callable[[], Mapping[str, Any] | None]
State = Mapping[str, Any]


class Observers:
    """They get seeds of their own and are audited. Only hooks may change the state.

    Attributes:
        evaluates: There is an evaluator.
        has_hooks: There is a hook.
        names: Those of the evaluators and the hooks.
    """

    def __init__(
        self,
        evaluate: Evaluate | Mapping[str, Evaluate] | None,
        hooks: Iterable[Hook],
        source: Source,
        randomness: Randomness,
        tracer: Tracer,
        audit: Audit,
        console: Console,
    ) -> None:
        self._evaluators: dict[str, Any] = {} if evaluate is None else {"": evaluate}
        if isinstance(evaluate, Mapping):
            self._evaluators = {f"{name}/": function for name, function in evaluate.items()}
        self._hooks = list(hooks)
        for name, values in {"evaluate": self._evaluators.values(), "hooks": self._hooks}.items():
            for value in values:
                require_callable(name, value)
        self._source, self._randomness = source, randomness
        self._tracer, self._audit = tracer, audit
        self._hook_state = HookState(self._hooks)
        audit.follow(EVALUATION, self._evaluators.values())
        audit.follow(HOOK, self._hooks)
        self._bystanders = {
            EVALUATION: Bystanders([*self._evaluators.values()], source, console),
            HOOK: Bystanders(self._hooks, source, console, keep_generators=True),
        }
        self.evaluates, self.has_hooks = bool(self._evaluators), bool(self._hooks)
        self.names = [*self._evaluators, *map(_name, self._hooks)]

    def hook_states(self) -> dict[str, list[Hook]]:
        """The hooks that have state. They go by class, so that others can come and go."""
        found = collections.defaultdict(list)
        for hook in self._hooks:
            if hasattr(hook, "state_dict") or isinstance(hook, tf.Module):
                found[type(hook).__name__].append(hook)
        return dict(found)

    def snapshot(self, state: State, *, only_random: bool = False) -> Snapshot:
        """Leaves out what the data's threads own, since they go on meanwhile."""
        return Snapshot(state, only_random, skip=self._source.shared)

    def evaluate(
        self,
        state: State,
        step: int,
        context: EvaluationContext,
        abandoning: Callable[[], contextlib.AbstractContextManager],
    ) -> dict[str, float]:
        """Calls each evaluator, and undoes what it has changed."""
        results: dict[str, float] = {}
        for prefix, evaluate in self._evaluators.items():
            # Even with training=False, Keras's recurrent layers advance their dropout seeds.
            before = self.snapshot(state)
            try:
                with (
                    self._calling(EVALUATION, state, before.inventory, step, context.number),
                    context.entered(self._tracer.revision),
                    abandoning(),
                ):
                    found = as_floats(evaluate(), "evaluate")
            except BaseException:
                before.restore()
                raise
            before.restore(writers=False)
            results |= {prefix + key: value for key, value in found.items()}
        return results

    def call_hooks(self, state: State, report: Report) -> str | None:
        """Returns the name of the hook that has stopped the run, if one has."""
        before, stopped_by = self.snapshot(state, only_random=True), None
        found = before.inventory
        with (
            self._calling(HOOK, state, found, report.step, report.step),
            self._hook_state.watching() as changed,
        ):
            for hook in self._hooks:
                hook(report)
                stopped_by = stopped_by or (_name(hook) if report.stopped else None)
        before.restore()
        if changed:
            self._tracer.warn_if_unsaved(HOOK, [part.label for part in changed], found, changed)
        return stopped_by

    def close(self) -> None:
        for hook in self._hooks:
            getattr(hook, "close", lambda: None)()

    @contextlib.contextmanager
    def _calling(
        self, who: str, state: State, found: Inventory, step: int, number: int
    ) -> Iterator[None]:
        threads_draw = self._source.runs_python
        self._tracer.notice_steps(found)
        self._tracer.notice(state, found)
        with (
            self._bystanders[who].called(number, found.variables.values()),
            ordered_sums.while_running(),
            self._randomness.seeded(who, step, host=not threads_draw),
            self._audit.observer(who, found, threads_draw),
        ):
            yield
        self._tracer.notice_observer(who, state, found)


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} needs a callable, and got a {type(value).__name__}.")


def _name(hook: Hook) -> str:
    return getattr(hook, "__name__", type(hook).__name__)
