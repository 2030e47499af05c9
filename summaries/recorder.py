"""The part of the writer that is the same for every kind: step, cadence, state and lifetime."""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary

from summaries import records, tensors, tracing
from summaries.entries import Entry, naming
from summaries.folders import Location, open_folder
from summaries.history import Position
from summaries.log import EventLog
from summaries.relay import Relay

Encoder = Callable[..., Sequence[Summary.Value]]

# One for all writers, and taken around a fork, so that no child inherits it locked.
_step_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    _release = _step_lock.release
    os.register_at_fork(
        before=_step_lock.acquire, after_in_parent=_release, after_in_child=_release
    )


@tracing.unconverted
class Recorder:
    def __init__(
        self,
        logdir: Location | None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
    ) -> None:
        if not (max_queue >= 0 and flush_secs >= 0):
            raise ValueError(f"{max_queue=} and {flush_secs=} must both be 0 or more.")
        if not isinstance(filename_suffix, str) or set(filename_suffix) & set("/\\\0"):
            raise ValueError(f"{filename_suffix=} must be text that can end a file's name.")
        self.logdir = None if logdir is None else os.fspath(logdir)
        self._step = 0
        self._step_tensor: Any = None
        self._every = 1
        self._traced_every: int | None = None  # from a `record_every` inside a traced function
        self._relay: Relay | None = None
        self._log: EventLog | None = None
        if logdir is not None:
            folder = open_folder(logdir)
            folder.make()
            self._log = EventLog(folder, filename_suffix, max_queue, flush_secs)
            weakref.finalize(self, setattr, self._log.standing, "abandoned", True).atexit = False

    @property
    def global_step(self) -> int:
        """The step at which values are logged unless they bring their own."""
        tracing.refuse("global_step", "Use writer.step_tensor there.")
        return self._step if self._step_tensor is None else int(self._step_tensor)

    @global_step.setter
    def global_step(self, step: int) -> None:
        tracing.refuse("global_step", "Assign to writer.step_tensor there.")
        with _step_lock:
            self._step = _checked_step(step)
            if self._step_tensor is not None:
                self._step_tensor.assign(self._step, read_value=False)

    @property
    def step_tensor(self) -> Any:
        """`global_step` as an int64 variable on the CPU, for compiled code to read or assign."""
        with _step_lock:
            if self._step_tensor is None:
                self._step_tensor = tracing.new_counter(self._step)
            return self._step_tensor

    def step(self) -> None:
        """Advances this writer's step by one."""
        if tracing.active():
            tracing.advance(self.step_tensor)
            return
        with _step_lock:
            if self._step_tensor is None:
                self._step += 1
            else:
                self._step_tensor.assign_add(1, read_value=False)

    @contextlib.contextmanager
    def record_every(self, n: int) -> Iterator[Self]:
        """Within this scope, records only at steps that are multiples of `n`."""
        if not isinstance(n, int) or n < 1:
            raise ValueError(f"record_every needs a whole number from 1 up, got {n!r}.")
        with contextlib.ExitStack() as stack:
            if tracing.active():
                stack.callback(setattr, self, "_traced_every", self._traced_every)
                stack.enter_context(tracing.record_tf_summaries_every(self.step_tensor, n))
                self._traced_every = n
            else:
                self._drain()
                stack.callback(setattr, self, "_every", self._every)
                stack.callback(self._drain)
                self._every = n
            yield self

    @contextlib.contextmanager
    def muted(self) -> Iterator[Self]:
        """Within this scope, records nothing. A function that is traced here logs again later."""
        tracing.refuse("muted()", "Put it around the call of the compiled function.")
        with contextlib.ExitStack() as stack:
            if self._log:
                self._drain()
                stack.callback(setattr, self._log, "muted", self._log.muted)
                stack.callback(self._drain)
                self._log.muted = True
            yield self

    @contextlib.contextmanager
    def as_default(self) -> Iterator[Self]:
        """Within this scope, `tf.summary` calls go to this writer, by default at its step."""
        if self._log is None:
            with tracing.discard_tf_summaries():
                yield self
            return
        if self._relay is None:
            self._relay = Relay(self._relayed)
            self._log.poll(self._relay.drain)
        try:
            with self._relay.writer.as_default(step=self.step_tensor):
                yield self
        finally:
            if not tracing.active():
                self._drain()

    def state_dict(self) -> dict[str, Any]:
        """Returns the step and the position in the log, as JSON values. Waits for no write."""
        self._drain()
        position = Position()
        if self._log:
            position, self._log.standing.has_state = self._log.position(), True
        streams, inherited = dict(position.streams), position.inherited
        return {"step": self.global_step, "streams": streams, "inherited": inherited}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Goes back to a state. The next write hides all that was logged since it was taken.

        `{}` stands for a run without a checkpoint: the step becomes 0, and the next write hides
        what earlier writers with this `filename_suffix` left in the folder.
        """
        step: Any = 0
        position = None
        if state:
            position, step = Position.of(state), state.get("step")
        self._drain()
        self.global_step = step
        if self._log:
            self._log.arm(position)

    def upload_while(self, condition: Callable[[], bool]) -> None:
        """Gives the writer a function that tells whether its job still owns the run.

        A `CheckpointManager` calls this. Once the function returns false and another writer has
        restarted the run, this one drops its events with a warning, on a disk as at a URL.
        """
        if self._log:
            self._log.bind(condition)

    def flush(self) -> None:
        """Writes or uploads what is queued, after which killing the process loses nothing."""
        tracing.refuse("flush()")
        self._drain()
        if self._log:
            self._log.flush()

    def sync(self) -> None:
        """Like `flush`, and waits until the disk has it. Safe on any thread, and after `close`."""
        self._drain()
        if self._log:
            self._log.sync()

    def close(self) -> None:
        """Stores everything durably, and refuses further logging. A `with` block ends in this."""
        if self._relay:
            self._relay.close()
        if self._log:
            self._log.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _record(self, encode: Encoder, entry: Entry, *inputs: Any) -> None:
        """Logs `encode(tag, *inputs)`: now, or each time that the graph being traced runs."""
        if self._log is None:
            return
        log, every, tag, step = self._log, self._traced_every, entry.tag, entry.step
        check = functools.partial(naming, tag, encode, tag)

        def write(step: int, *inputs: Any) -> None:
            is_due = step % (every or self._every) == 0 and not log.muted
            if is_due and (values := check(*inputs)):
                log.append(entry.record(values, step))

        if tracing.active():
            step = self.step_tensor if step is None else step
            tracing.call_later(write, check, tag, step, inputs, every)
        else:
            write(self._step_for(tag, step), *inputs)

    def _due(self, tag: str, step: Any) -> int | None:
        """Returns the step at which to log `tag` from the host, or None if it is skipped."""
        number = self._step_for(tag, step)
        return None if number % self._every else number

    def _step_for(self, tag: str, step: Any) -> int:
        return self.global_step if step is None else naming(tag, _checked_step, step)

    def _relayed(self, event: Event) -> None:
        if self._log and event.step % self._every == 0:
            self._log.append(records.frame(event.SerializeToString()))

    def _drain(self) -> None:
        if self._relay:
            self._relay.drain()


def _checked_step(step: Any) -> int:
    number = step
    if not isinstance(step, int):
        array = tensors.to_array(step)
        number = array.item() if array.size == 1 else None
        if isinstance(number, float) and number.is_integer():
            number = int(number)
    if not isinstance(number, int) or not -(2**63) <= number < 2**63:
        raise ValueError(f"expected a step that fits int64, got {tensors.describe(step)}")
    return int(number)
