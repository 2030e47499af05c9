"""The program that `fit` gives the loop: it calls Keras's callbacks where `Model.fit` does."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import keras

from checkpointing.internal import Inventory
from trainers.checks.finite import first_bad_result
from trainers.errors import TrainingError
from trainers.fitting import curves, keras_internals
from trainers.fitting.backends import Backend
from trainers.fitting.callbacks import Callbacks
from trainers.fitting.epochs import KerasEpochs
from trainers.fitting.plan import FitRecord, Plan
from trainers.fitting.steps import Logs
from trainers.fitting.validation import Validation
from trainers.keras_metrics import CompiledMetrics, directions
from trainers.run.record import Record
from trainers.run.run import Run
from trainers.run.schedule import Due, Target, finished_epochs
from trainers.run.signals import Abandoned
from trainers.sources.reach import Reach
from trainers.watch.description import Description

_BATCH_HOOKS = ("on_train_batch_begin", "on_train_batch_end")
_HOOKS = ("on_train_begin", "on_epoch_begin", *_BATCH_HOOKS, "on_test_begin", "on_epoch_end")
_WHO = "A callback"


class FitProgram:
    """The `Program` of one call of `fit`. The end of an epoch is its evaluation.

    Attributes:
        sources: The training data, and the validation data if there is any.
        logs: Those of the latest finished epoch.
        script_random: The state of Python's generator, as the script would have it under Keras.
    """

    has_stages = False

    def __init__(self, model: keras.Model, plan: Plan, run: Run, backend: Backend) -> None:
        assert isinstance(run.source, KerasEpochs)
        self._model, self._plan, self._run, self._source = model, plan, run, run.source
        backend.build_early(plan.data.spec)
        self._backend, self._step = backend, backend.step(trains=True)
        others = [
            model.train_step,
            *plan.callback_methods,
            plan.validation and plan.validation.given,
        ]
        if run.source.places and (backend.draws_globally or Reach(*others).uses_global_generators):
            run.source.take_turns()
        run.source.skip_orders(plan.call.first_step)
        self._state: dict[str, Any] = {"model": model, "optimizer": model.optimizer, "outside": []}
        own_state = {"metrics": CompiledMetrics(model)}
        self.stepper = backend.stepper(self._step, self._state, own_state.copy, run)
        self._validation = plan.validation and Validation(model, plan.validation, run, backend)
        self.sources = [self._source, *([self._validation.source] if self._validation else [])]
        params = {"verbose": plan.verbose, "epochs": plan.epochs, "steps": plan.data.length}
        self.callbacks = Callbacks(
            plan.callbacks,
            model,
            params,
            run.folder,
            plan.steering.values(),
            backend.step_tensor,
        )
        self._curves = curves.Curves(self._state, run.writer, run.eval_writer)
        self.script_random = random.getstate()
        self.names: list[str] = []
        self.logs: Logs | None = None
        self._is_traced = False
        self._diverged_at: int | None = None
        run.evaluates, run.directions = True, lambda: directions([model])
        run.logs_evaluations = bool(plan.validation)
        run.gauges.reads_rates = False  # `Curves` logs them under Keras's names.
        run.progress.step = plan.call.first_step

    # Starting and saving.

    def problems(self) -> Iterator[str]:
        return self._backend.problems()

    def describe(self) -> Description:
        return self._plan.describe()

    def follow(self) -> None:
        """Each callback has a watch of its own."""

    def changes(self, record: Record) -> list[str]:
        return self._plan.changes(record)

    @property
    def has_restored_values(self) -> bool:
        return self.callbacks.have_set_values and bool(self._run.progress.step)

    @contextlib.contextmanager
    def starting(self, record: Record | None) -> Iterator[None]:
        model, source, callbacks = self._model, self._source, self.callbacks
        saved = FitRecord(**record.fit) if record and record.fit else None
        model.stop_training = False
        # First, so that what it does to the model is not done again to the restored one.
        with self._calling("on_train_begin"):
            callbacks.begin(saved.callbacks if saved else {})
        yield
        if saved is None:
            self._backend.write_graph(self._run)
            return
        in_epoch = source.taken and self._run.progress.eval is None
        callbacks.load_state_dict(saved.callbacks, source.epoch if in_epoch else saved.epochs)
        model.stop_training, self.logs = saved.stop_training, saved.logs
        if self._validation:
            self._validation.seek(saved.validation, self._run.progress.step)
            self._validation.source.verify()
        if in_epoch:
            callbacks.show("on_epoch_begin", source.epoch, {})

    def prepare(self) -> None:
        """Layers that are made only now take their seeds from where they would under Keras."""
        ours = random.getstate()
        random.setstate(self.script_random)
        self._backend.build(self._step, self._source, self._state["outside"])
        if not self._is_traced:
            self.script_random = random.getstate()
        self._is_traced = self.stepper.engine.is_compiled
        random.setstate(ours)
        if not self.stepper.tracer.is_ready:
            self.stepper.prepare()

    def needs_first_save(self) -> bool:
        return self.callbacks.need_first_save(follows=self._plan.call.number > 1)

    @property
    def has_diverged(self) -> bool:
        return self._diverged_at is not None

    def score(self, metric: str, *, logged: bool) -> float | None:
        is_skipped = self._validation and not self._plan.validates_after(self._source.epoch)
        if is_skipped and metric.startswith("val_"):
            return None
        return self._run.report(logs=logged).metric(metric)

    def record(self, inventory: Inventory) -> dict[str, Any]:
        self._backend.drop_scratch()
        record = FitRecord(
            settings=self._plan.settings,
            follows=self._plan.call.follows,
            epochs=finished_epochs(self._source),
            callbacks=self.callbacks.state_dict(self._saved_elsewhere(inventory)),
            validation=self._validation.position if self._validation else None,
            stop_training=bool(self._model.stop_training),
            logs=self.logs,
        )
        return {"fit": vars(record)}

    def _saved_elsewhere(self, inventory: Inventory) -> set[int]:
        of_data = [x for source in self.sources for x in (*source.generators, *source.shared)]
        return set(map(id, [*(inventory.variables | inventory.objects).values(), *of_data]))

    def explain_stop(self) -> str:
        return f"A callback stopped this run in epoch {self._source.epoch + 1}."

    def close(self) -> None:
        """Callbacks are ended by `fit`, once the run is saved."""
        self._backend.rest()

    # An epoch.

    def run_steps(self, target: Target) -> None:
        model, source, callbacks, run = self._model, self._source, self.callbacks, self._run
        if source.is_behind:
            with callbacks.keeping_surroundings(self._saved_elsewhere(self.stepper.inventory())):
                self.stepper.catch_up()
        if source.between_epochs or not source.taken:
            self._call("on_epoch_begin", finished_epochs(source), {})
            if source.is_steered and not source.between_epochs:
                source.start_again()  # Its first batch was read before that call.
        with source.waiting():
            source.prepare()
        # Like Keras, it looks at `stop_training` after each group of batches.
        by_group = callbacks.want_train_batches or model.stop_training
        group = model.steps_per_execution if by_group else source.room + source.taken
        if callbacks.want_batch_begins and source.taken % group == 0:
            self._call("on_train_batch_begin", source.taken, {})

        self._run_batches(min(run.steps_to_run(target), group - source.taken % group))

        logs = self._step.batch_logs(run.progress.latest)
        if by_group and (source.taken % group == 0 or source.between_epochs):
            if callbacks.save_by_batch:
                self.stepper.note_weights()
            self._call(
                "on_train_batch_end", keras_internals.batch_number(source.taken, group), logs
            )
            if model.stop_training:
                source.end_epoch()
        else:
            callbacks.show("on_train_batch_end", source.taken - 1, logs)
        if (step := self._diverged_at) and not model.stop_training:
            problem = f"The loss is not finite at step {step}, in epoch {source.epoch + 1}."
            raise run.non_finite(problem, step)

    def _run_batches(self, count: int) -> None:
        run = self._run
        if not self.stepper.tracer.is_ready:
            self.prepare()
        if not self._source.taken:
            self._model.reset_metrics()
        with self.stepper.blocks(count) as blocks:
            for done, results in blocks:
                # A loss may be infinite and do no harm, as when loss scaling skips the update.
                bad = first_bad_result(results, ["loss"])
                if bad and not self._diverged_at and self.stepper.first_non_finite():
                    self._diverged_at = run.progress.step + 1 + bad[0]  # A callback may stop it.
                run.add_steps(done, results, running=results)

    def finish_step(self, due: Due) -> str | None:
        if due.evaluate:
            self._run.add_evaluation(self._end_epoch())
        if due.log:
            self._write_summary()
        return _WHO if due.evaluate and self._model.stop_training else None

    def conclude(self, *, logged: bool) -> None:
        if not logged:
            with self.stepper.undoing():
                self._write_summary()

    def _write_summary(self) -> None:
        self._run.write_summary(self._run.progress.latest)
        self._curves.write_rates(self._run.progress.step)

    def _end_epoch(self) -> dict[str, float]:
        """Validates and tells the callbacks. Returns the numbers that a restart must repeat."""
        run, epoch = self._run, self._source.epoch
        self._backend.rest()
        logs = self._step.final_logs(run.progress.latest)
        if self._plan.validates_after(epoch):
            logs |= {f"val_{key}": value for key, value in self._validate().items()}
        self.logs, shared = logs, dict(sorted(logs.items()))  # Callbacks may add to the second.
        self._call("on_epoch_end", epoch, shared)
        self._curves.write_epoch(run.progress.step, epoch + 1, shared)
        kept = {*logs, run.options.keep.metric}
        return {key: value for key, value in curves.numbers(shared).items() if key in kept}

    def _validate(self) -> Logs:
        """Unlike a Trainer's evaluation it may change the state, as an RNN's does under Keras."""
        assert self._validation
        before = self.stepper.snapshot()
        try:
            with (
                self.callbacks.undone_on(Abandoned, self._saved_elsewhere(before.inventory)),
                self._calling("on_test_begin"),
                self._validation.source.undone_on(Abandoned),
            ):
                revision = self.stepper.tracer.revision
                return self._validation.run(self.callbacks, revision, self._plan.evaluation)
        except Abandoned:
            before.restore()
            raise

    def _call(self, hook: str, *args: Any) -> None:
        with self._calling(hook):
            self.callbacks.call(hook, *args)

    @contextlib.contextmanager
    def _calling(self, hook: str) -> Iterator[None]:
        """Surrounds callbacks, which may also steer the data or change what a loss reads."""
        moment = self._run.progress.step * len(_HOOKS) + _HOOKS.index(hook)
        with self.stepper.calling(_WHO, "callbacks", moment, quick=hook in _BATCH_HOOKS):
            yield
            if self._model.optimizer is not self._state["optimizer"]:
                raise TrainingError(
                    f"A callback has compiled the model in {hook}. Do that between calls of fit."
                )
            for source in self.sources:
                source.notice(self.callbacks.name_variables, self.callbacks.have_set_values)
