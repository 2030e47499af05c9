"""A Trainer that calls Keras's callbacks at the places where `Model.fit` does."""

import contextlib
import math
import operator
import random
from collections.abc import Collection, Iterator
from typing import Any

import keras
import tensorflow as tf

from checkpointing import Checkpoint, Inventory
from trainers.errors import NonFiniteError, TrainingError
from trainers.fitting import curves, keras_internals
from trainers.fitting.callbacks import Callbacks
from trainers.fitting.constants import Constants
from trainers.fitting.epochs import KerasEpochs
from trainers.fitting.plan import Plan
from trainers.fitting.steps import Logs, Step
from trainers.fitting.validation import Validation
from trainers.graphs import components
from trainers.progress import Progress
from trainers.report import Report
from trainers.resume.checkpointer import RECORD
from trainers.schedule import Target, finished_epochs
from trainers.signals import Abandoned
from trainers.trainer import Trainer

_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")
_HOOKS = ("on_train_begin", "on_epoch_begin", *_BATCH_HOOKS, "on_test_begin", "on_epoch_end")
_MANY_TRACES = 10


class _Latest(Progress):
    """Keras's logs are running means already, so only the latest count.

    Attributes:
        diverged_at: The first step whose loss was not finite. A callback may deal with that.
    """

    def __init__(self, first_step: int) -> None:
        super().__init__()
        self.step = first_step
        self.diverged_at: int | None = None
        self._latest: dict[str, float] = {}

    def add(self, count: int, results: dict[str, list[float]], exempt: Collection[str]) -> None:
        finite = list(map(math.isfinite, results.get("loss", ())))
        if self.diverged_at is None and not all(finite):
            self.diverged_at = self.step + 1 + finite.index(False)
        super().add(count, {}, exempt)
        self._latest = {key: values[-1] for key, values in results.items()}

    def means(self) -> dict[str, float]:
        return dict(self._latest)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"train": self._latest}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._latest = state["train"]


class Fitter(Trainer):
    """Serves one call of `fit`. The end of an epoch is its evaluation.

    Attributes:
        logs: Those of the latest finished epoch.
        script_random: The state of Python's generator, as the script would have it under Keras.
    """

    _progress: _Latest
    _source: Any

    def __init__(self, model: keras.Model, plan: Plan, **options: Any) -> None:
        self._model, self._plan = model, plan
        self._step = Step(model, trains=True)
        self.script_random = random.getstate()
        self.logs: Logs | None = None
        strategy = keras_internals.strategy_of(model)
        mode = "eager" if model.run_eagerly else "xla" if model.jit_compile else "graph"
        super().__init__(
            self._step.function,
            plan.data,
            {"model": model, "optimizer": model.optimizer, "outside": []},
            logdir=plan.call.logdir,
            evaluate=self.evaluate,
            mode=mode,
            strategy=strategy,
            allow_changes=plan.allow_changes,
            quiet=plan.verbose == 0,
            **options,
        )
        self._metric = self._ranked_by
        self._validation = plan.validation and Validation(
            model, plan.validation, mode, strategy, self._placement, self._console, self._source
        )
        self.sources = [self._source, *([self._validation.source] if self._validation else [])]
        params = {"verbose": plan.verbose, "epochs": plan.epochs, "steps": plan.data.length}
        self.callbacks = Callbacks(plan.callbacks, model, params, self._folder, self._console.warn)
        self._curves = curves.Curves(self.state, self.writer, self.eval_writer)
        self._constants, self._retraces = Constants(model), 0
        self._graph: tf.Graph | None = None
        self._shared_logs: Logs = {}
        self._holders: list[dict[str, Any]] = []

    # Starting and saving.

    def _open_source(self, data: Any) -> Any:
        source = KerasEpochs(
            data, self._console, self._placement.own_rows, self._plan.initial_epoch
        )
        source.skip_orders(self._plan.call.first_step)
        return source

    def _new_progress(self) -> Progress:
        return _Latest(self._plan.call.first_step)

    def _record(self, found: Inventory) -> dict[str, Any]:
        known = self._saved_elsewhere(found)
        own = self._plan.state_dict() | {
            "epochs": finished_epochs(self._source),
            "callbacks": self.callbacks.state_dict(known) if self._plan.call.logdir else {},
            "constants": self._constants.state_dict(),
            "validation": self._validation and self._validation.position,
            "stop_training": bool(self._model.stop_training),
            "logs": self.logs,
        }
        return super()._record(found) | {"fit": own}

    def _saved_elsewhere(self, found: Inventory) -> set[int]:
        of_data = [x for source in self.sources for x in (*source.generators, *source.shared)]
        return set(map(id, [*(found.variables | found.objects).values(), *of_data]))

    def _start_from(self, checkpoint: Checkpoint | None) -> None:
        saved = checkpoint.state_dict(RECORD).get("fit") if checkpoint else None
        if not checkpoint:
            self._plan.call.forget_other_model()
        elif changes := self._plan.compare(saved):
            self._console.say(f"Continuing with changed settings: {changes}.")
        self._model.stop_training = False
        # First, so that what it does to the model is not done again to the restored one.
        with self._calling("on_train_begin"):
            self.callbacks.begin(saved["callbacks"] if saved else {})
        self._constants.load_state_dict(saved.get("constants", {}) if saved else {})
        super()._start_from(checkpoint)
        if saved is None:
            self._curves.write_graph(self._graph)
            return
        source = self._source
        in_epoch = source.taken and self._progress.eval is None
        self.callbacks.load_state_dict(
            saved["callbacks"], source.epoch if in_epoch else saved["epochs"]
        )
        self._model.stop_training, self.logs = saved["stop_training"], saved["logs"]
        if self._validation:
            self._validation.seek(saved["validation"], self._progress.step)
        if in_epoch:
            self.callbacks.show("on_epoch_begin", source.epoch, {})

    def _prepare_step(self) -> None:
        model, spec = self._model, self._source.batch_spec()
        is_plain = type(model).train_step is keras.Model.train_step
        with self._as_the_script():
            if self._placement.replicas > 1 or (model.run_eagerly and is_plain):
                keras_internals.build(model, spec)
            if self._engine.is_compiled:
                with contextlib.suppress(TrainingError):  # It may change variables outside.
                    super()._prepare_step()
                self._graph, _ = self._engine.trace(spec)
                self._add_outside_variables(self._graph)
        if not self._tracer.is_ready:
            super()._prepare_step()

    @contextlib.contextmanager
    def _as_the_script(self) -> Iterator[None]:
        """Layers that are made only now take their seeds from where they would under Keras."""
        ours, is_first = random.getstate(), self._graph is None
        random.setstate(self.script_random)
        yield
        if is_first:
            self.script_random = random.getstate()
        random.setstate(ours)

    def _add_outside_variables(self, graph: tf.Graph) -> None:
        """Saves what the step uses beside the model, such as a weight in a loss function."""
        own = [self.step_tensor, self.writer.step_tensor, self._randomness.variable]
        saved = [*own, *Inventory(self._state).variables.values()]
        known = {id(copy.handle) for variable in saved for copy in components(variable)}
        owners = {id(copy.handle): copy for v in graph.variables for copy in components(v)}
        # In the order of their first use, since that of `graph.variables` is random.
        handles = [id(outer) for outer, _ in graph.captures if id(outer) not in known]
        self.state["outside"].extend(owners[handle] for handle in handles if handle in owners)

    def _save_if_due(self, *, forced: bool) -> None:
        try:
            if self._progress.diverged_at is None:  # Else the last good checkpoint stays.
                super()._save_if_due(forced=forced)
        except NonFiniteError as error:  # With a key, it would get advice that needs a Trainer.
            raise NonFiniteError(str(error), error.step) from None

    # An epoch.

    def _run_steps(self, target: Target) -> None:
        model, source, callbacks = self._model, self._source, self.callbacks
        if source.is_behind:
            known = self._saved_elsewhere(Inventory(self._state))
            with callbacks.keeping_surroundings(known), self._signals.abandoning():
                source.catch_up()
        if source.between_epochs or not source.taken:
            needs_save = callbacks.need_first_save(follows=self._plan.call.number > 1)
            if needs_save and self._checkpointer.saved_step is None:
                self._save_if_due(forced=True)
                self._checkpointer.wait()
            self._call("on_epoch_begin", finished_epochs(source), {})
            if source.is_steered and not source.between_epochs:
                source.start_again()  # Its first batch was read before that call.
        source.prepare()
        # Like Keras, it looks at `stop_training` after each group of batches.
        by_group = callbacks.want_train_batches or model.stop_training
        group = model.steps_per_execution if by_group else source.room + source.taken
        if callbacks.want_batch_begins and source.taken % group == 0:
            self._call("on_train_batch_begin", source.taken, {})

        before = self._progress.step
        super()._run_steps(Target(before + min(source.room, group - source.taken % group), None))
        source.count(self._progress.step - before)

        logs = self._step.batch_logs(self._progress.means())
        if by_group and (source.taken % group == 0 or source.between_epochs):
            self._call("on_train_batch_end", source.taken - 1, logs)
            if model.stop_training:
                source.end_epoch()
        else:
            callbacks.show("on_train_batch_end", source.taken - 1, logs)
        if (step := self._progress.diverged_at) and not model.stop_training:
            raise NonFiniteError(
                f"The loss is not finite at step {step}, in epoch {source.epoch + 1}.", step
            )

    def evaluate(self) -> dict[str, float]:
        """Ends the epoch. Returns the numbers in its logs, which a restart must repeat."""
        epoch, metric = self._source.epoch, self._metric or ""
        logs = self._step.final_logs(self._progress.means())
        if validates := self._plan.validates_after(epoch):
            logs |= {f"val_{key}": value for key, value in self._validate().items()}
        self.logs, self._shared_logs = logs, dict(sorted(logs.items()))
        self._call("on_epoch_end", epoch, self._shared_logs)
        is_skipped = self._validation and not validates and metric.startswith("val_")
        self._ranked_by = None if is_skipped else metric
        found = curves.numbers(self._shared_logs)
        return {key: value for key, value in found.items() if key in logs or key == metric}

    def _validate(self) -> Logs:
        """Unlike a Trainer's evaluation it may change the state, as an RNN's does under Keras."""
        assert self._validation
        before = self._snapshot()
        try:
            with (
                self.callbacks.undone_on(Abandoned, self._saved_elsewhere(before.inventory)),
                self._calling("on_test_begin"),
                self._validation.source.undone_on(Abandoned),
            ):
                return self._validation.run(
                    self.callbacks, self._poll_signals, self._tracer.revision
                )
        except Abandoned:
            before.restore()
            raise

    def _call(self, hook: str, *args: Any) -> None:
        with self._calling(hook):
            self.callbacks.call(hook, *args)

    @contextlib.contextmanager
    def _calling(self, hook: str) -> Iterator[None]:
        """Callbacks draw the same numbers after a restart, and their changes take effect."""
        moment = self._progress.step * len(_HOOKS) + _HOOKS.index(hook)
        if self._engine.calls_python and hook not in _BATCH_HOOKS:
            self._tracer.notice_steps(Inventory(self._state))
        before, constants = self._attributes(), self._constants.read()
        with self._randomness.seeded("callbacks", moment, host=not self._source.runs_python):
            yield
        if self._model.optimizer is not self.state["optimizer"]:
            raise TrainingError(
                f"A callback has compiled the model in {hook}. Do that between two calls of fit."
            )
        for source in self.sources:
            source.notice(self.callbacks.name_variables, self.callbacks.have_set_values)
        if (changed := self._constants.notice(constants)) and self._graph is not None:
            self._trace_again(changed[0])
        # A walk of the state would take longer than a small step.
        looks = changed or hook not in _BATCH_HOOKS
        if looks or any(map(operator.is_not, before, self._attributes())):
            found = Inventory(self._state)
            if changed:  # Those are saved, which the tracer does not know.
                self._tracer.notice(self._state, found)
            self._tracer.notice_observer("A callback", self._state, found)
            kinds = keras.Layer | keras.Optimizer | tf.Module
            self._holders = [vars(x) for x in found.parts.values() if isinstance(x, kinds)]

    def _trace_again(self, name: str) -> None:
        self._tracer.invalidate()
        self._retraces += 1
        if self._retraces == _MANY_TRACES:
            self._console.warn(
                f"A callback keeps changing {name}, and each time the step is traced again, "
                "which is slow. Keep that value in a keras.Variable.",
                UserWarning,
            )

    def _attributes(self) -> list[Any]:
        return [value for holder in self._holders for value in holder.values()]

    # What is reported.

    def _train_results(self) -> dict[str, float]:
        return self._progress.means()

    def _show_steps(self, last: float | None) -> None:
        """Keras's progress bar does that."""

    def _call_hooks(self, report: Report) -> str | None:
        return "A callback" if self._model.stop_training and self._source.between_epochs else None

    def _write(self, report: Report, *, logs: bool, evaluated: bool) -> None:
        super()._write(report, logs=logs, evaluated=False)
        if logs:
            self._curves.write_rates(report.step)
        if evaluated:
            self._curves.write_epoch(report.step, report.epoch, self._shared_logs)

    def _say_why_it_ends(self, target: Target, received: int, is_new: bool, reopen: bool) -> None:
        if self._progress.stopped_by and not is_new:
            self._console.say(f"A callback stopped this run in epoch {self._source.epoch + 1}.")
        else:
            super()._say_why_it_ends(target, received, is_new, reopen)
