"""Calls a run's evaluators and hooks, in such a way that they do not disturb its course."""

import collections
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import tensorflow as tf

from checkpointing.internal import Inventory
from trainers.checks.audit import is_advanced
from trainers.checks.op_audit import EVALUATION, HOOK
from trainers.engine import ordered_sums
from trainers.evaluator import EvaluationContext, Evaluator
from trainers.report import Hook, Report
from trainers.results import as_floats
from trainers.run.outside import has_index
from trainers.run.run import Run
from trainers.sources.observers import Bystanders
from trainers.tf_stepper import TensorFlowStepper
from trainers.watch.places import find
from trainers.watch.steering import by_name

Evaluate = Callable[[], Mapping[str, Any] | None]


class Observers:
    """They get seeds of their own and are audited. Only hooks may change the state.

    Attributes:
        evaluates: There is an evaluator.
        names: Those of the evaluators and the hooks.
    """

    def __init__(
        self,
        evaluators: Mapping[str, Evaluate],
        hooks: Iterable[Hook],
        run: Run,
        stepper: TensorFlowStepper,
    ) -> None:
        self._evaluators, self._hooks = evaluators, list(hooks)
        self._run, self._stepper = run, stepper
        self._named_hooks = by_name(self._hooks)
        stepper.audit.follow(EVALUATION, self._evaluators.values())
        stepper.audit.follow(HOOK, self._hooks)
        self._bystanders = {
            EVALUATION: Bystanders([*self._evaluators.values()], run.source, run),
            HOOK: Bystanders(self._hooks, run.source, run, keep_generators=True),
        }
        self.evaluates = bool(self._evaluators)
        self.names = [*self._evaluators, *map(_name, self._hooks)]

    def follow(self, steering: Iterable[Hook]) -> None:
        """Has the run save what they change outside the state. The `steering` hooks matter."""
        matter = {*map(id, steering), *map(id, self._evaluators.values())}
        evaluators = {
            f"{EVALUATION} {name}".rstrip(" /"): x for name, x in self._evaluators.items()
        }
        for name, observer in (evaluators | self._named_hooks).items():
            places, matters = find(observer), id(observer) in matter
            self._stepper.follow(name, places, matters=matters)
            for place in filter(is_advanced, places if matters else ()):
                if not has_index(place.get()):
                    self._stepper.audit.refuse_iterator(name, place.label)

    def hook_states(self) -> dict[str, list[Hook]]:
        """The hooks that have state. They go by class, so that others can come and go."""
        by_class = collections.defaultdict(list)
        for hook in self._hooks:
            if hasattr(hook, "state_dict") or isinstance(hook, tf.Module):
                by_class[type(hook).__name__].append(hook)
        return dict(by_class)

    def directions(self) -> dict[str, str]:
        """Whether the "min" or the "max" of each of the Evaluators' Keras metrics is best."""
        evaluators = [x for x in self._evaluators.values() if isinstance(x, Evaluator)]
        return {name: mode for x in evaluators for name, mode in x._directions().items()}

    def evaluate(self) -> dict[str, float]:
        """Calls each evaluator, and undoes what it has changed."""
        run, stepper = self._run, self._stepper
        results: dict[str, float] = {}
        number = run.progress.evaluations
        context = EvaluationContext(run.mode, stepper.placement, number, run.poll_signals)
        stepper.publish_step()
        for prefix, evaluate in self._evaluators.items():
            # Even with training=False, Keras's recurrent layers advance their dropout seeds.
            before = stepper.snapshot()
            try:
                with (
                    self._calling(EVALUATION, before.inventory, number),
                    context.entered(stepper.tracer.revision),
                    run.signals.abandoning(),
                ):
                    scores = as_floats(evaluate(), "evaluate")
            except BaseException:
                before.restore()
                raise
            before.restore(writers=False)
            results |= {prefix + key: value for key, value in scores.items()}
        return results

    def call_hooks(self, report: Report) -> str | None:
        """Returns the name of the hook that has stopped the run, if one has."""
        if not self._hooks:
            return None
        self._stepper.publish_step()
        before, stopped_by = self._stepper.snapshot(only_random=True), None
        with self._calling(HOOK, before.inventory, report.step):
            for name, hook in self._named_hooks.items():
                with self._run.outside.watching(name):
                    hook(report)
                stopped_by = stopped_by or (_name(hook) if report.stopped else None)
        before.restore()
        return stopped_by

    def close(self) -> None:
        for hook in self._hooks:
            getattr(hook, "close", lambda: None)()

    @contextlib.contextmanager
    def _calling(self, who: str, inventory: Inventory, number: int) -> Iterator[None]:
        stepper = self._stepper
        with (
            stepper.calling(who, who, self._run.progress.step, inventory),
            self._bystanders[who].called(number, inventory.variables.values()),
            ordered_sums.while_running(),
            stepper.audit.observer(who, inventory, self._run.source.runs_python),
        ):
            yield


def by_prefix(evaluate: Evaluate | Mapping[str, Evaluate] | None) -> dict[str, Any]:
    """The evaluators, each under what the names of its results start with."""
    if isinstance(evaluate, Mapping):
        return {f"{name}/": function for name, function in evaluate.items()}
    return {} if evaluate is None else {"": evaluate}


def require_callable(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} needs a callable, and got a {type(value).__name__}.")


def _name(hook: Hook) -> str:
    return getattr(hook, "__name__", type(hook).__name__)
