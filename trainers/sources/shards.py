"""Lets each worker of a job have rows of its own.

Workers whose first batches are the same have the same data, and divide its files if they can.
Otherwise each step's global batch is made of one batch from each worker that still has one. Either
way, the engine sees no difference.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from trainers.seeding import remember
from trainers.sources.base import Cursor, Listener, OwnRows, Position, Source
from trainers.sources.peers import Workers, differ, joined
from trainers.sources.shares import Shares
from trainers.sources.splitting import FileSplit
from trainers.sources.stream import StreamSource
from trainers.sources.wrapper import Wrapper

_OWN = "each worker's own"


def any_size(spec: Any) -> Any:
    """The specs of batches like one, with any number of rows."""

    def relax(part: Any) -> Any:
        part = tf.type_spec_from_value(part) if tf.is_tensor(part) else part
        is_dense = isinstance(part, tf.TensorSpec) and part.shape.rank
        return tf.TensorSpec([None, *part.shape[1:]], part.dtype) if is_dense else part

    return tf.nest.map_structure(relax, spec)


class Shards(Wrapper):
    """Surrounds the source of one worker.

    Args:
        open_local: Makes that source, given which rows of a batch it has to read.
        split: For a dataset that reads files.
    """

    def __init__(
        self,
        open_local: Callable[[OwnRows], Source],
        workers: Workers,
        listener: Listener,
        split: FileSplit | None,
    ) -> None:
        super().__init__(open_local(self._rows), listener)
        self._workers, self._whole = workers, self._inner
        self._split = split if split and split.is_wanted else None
        self._is_new = True  # No epoch has begun.
        self.kind, self.length = self._inner.kind, self._inner.length
        # It is None until the first batches have been compared.
        self._is_own: bool | None = None if workers.has_peers else False
        self._batch: Any = None

    epochs = property(lambda self: self._whole.epochs)

    def batch_spec(self) -> Any:
        spec = self._inner.batch_spec()
        return any_size(spec) if self._has_own_rows() else spec

    def prepare(self) -> None:
        if self._is_new and self._split and self._workers.has_peers:
            self._try_to_split(self._split)
        self._is_new = False
        if not self._is_own or self.between_epochs:
            self._inner.prepare()
            self._follow()
        self._inner.catch_up()
        self._has_own_rows()

    def peek(self) -> Any:
        self.prepare()
        local = self._inner
        if self._is_own and self._batch is None:
            own = None if local.between_epochs else local.peek()
            self._batch = joined(self._workers, own, local.example())
        return self._batch if self._is_own else local.peek()

    def take(self, count: int) -> Iterator:
        if not self._is_own:
            yield from self._inner.take(count)
            self._follow()
        while self._is_own and count and not self.between_epochs:
            yield self.peek()
            list(self._inner.take(1))
            self._batch, self.taken, count = None, self.taken + 1, count - 1
            self.between_epochs = not self._workers.highest(not self._inner.between_epochs)[0]
            self.length = self.taken if self.between_epochs else self.length

    def cursor(self, count: int) -> Cursor | None:
        return None if self._is_own else self._inner.cursor(count)

    def advance(self, count: int, value: Any, more: bool) -> None:
        self._inner.advance(count, value, more)
        self._follow()

    def catch_up(self) -> None:
        self._inner.catch_up()
        if not self._is_own:
            self._follow()

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() if self._is_own else self._inner.state_dict()

    def seek(self, record: dict[str, Any]) -> None:
        self._batch, self._step = None, record.get("step", 0)
        position, notes = Position(**record["position"]), record["source"]
        self._is_new = position.epoch < 0
        if isinstance(self._inner, Shares):
            self._inner.close()
        self._inner = self._whole
        if notes["kind"] == _OWN:
            self._go_to(position, notes)
            return
        if notes["kind"] == Shares.kind:  # Any other run goes on as it began, with all the files.
            with contextlib.suppress(LookupError):  # The whole source then reports the change.
                self._inner, self._is_own = self._shares(len(notes["shares"])), False
        self._inner.seek(record)
        self._follow()

    def _notes(self) -> dict[str, Any]:
        return {"kind": _OWN, "workers": self._workers.exchange(self._inner.state_dict())}

    def _go_to(self, position: Position, notes: dict[str, Any]) -> None:
        was, now = len(notes["workers"]), len(self._workers.exchange(None))
        if was == now:
            self._inner.seek(notes["workers"][self._workers.rank] | {"step": self._step})
        else:  # The shards are others, so the rest of the epoch cannot be found.
            self._listener.data_has_changed(f"the data had {was} shards, and now has {now}")
            position = position._replace(ended=True)
            self._inner.seek({"position": position._asdict(), "source": {"kind": self.kind}})
        self.epoch, self.taken, self.between_epochs = position
        self._is_own = True

    def _try_to_split(self, split: FileSplit) -> None:
        whole = self._whole
        start, put_back = whole.state_dict(), remember(whole.generators)
        # The same paths may hold other rows on each host, so the first batches are compared too.
        if self._has_own_rows() or differ(self._workers, split.files):
            return
        try:
            shares = self._shares(len(self._workers.exchange(None)))
            whole.seek(start)  # It stops reading.
            put_back()
            if not shares.start():
                shares.close()
                raise LookupError("one worker's files have no rows")
        except LookupError as obstacle:
            if split.is_demanded:
                self._listener.warn(
                    f"The data has auto_shard_policy FILE, but {obstacle}, so every worker reads "
                    "all the files. Change that, or give each worker its own with shard()."
                )
        else:
            self._inner = shares

    def _shares(self, count: int) -> Shares:
        """Raises `LookupError` with the reason if the data cannot be split so."""
        if not (self._split and isinstance(self._whole, StreamSource)):
            raise LookupError("it is no dataset of files")
        if obstacle := next(self._split.obstacles(count), None):
            raise LookupError(obstacle)
        return Shares(self._split, self._whole, count, self._workers, self._listener)

    def _has_own_rows(self) -> bool:
        if self._is_own is None:
            self._is_own = differ(self._workers, self._inner.example())
        return self._is_own

    def _rows(self, size: int) -> slice:
        own_rows = self._workers.own_rows
        return slice(size) if self._is_own or not own_rows else own_rows(size)

    def _follow(self) -> None:
        local = self._inner
        self.epoch, self.taken, self.between_epochs = local.epoch, local.taken, local.between_epochs
        self.length = self.length if self._is_own else local.length


class JoinedPass:
    """One pass of an Evaluator over data of which each worker has its own."""

    room, runs_python = 2**62, False

    def __init__(self, local: Any, workers: Workers) -> None:
        self._local, self._workers, self._like = local, workers, local.peek()
        self.taken, self.between_epochs = 0, False

    def batch_spec(self) -> Any:
        return any_size(self._local.batch_spec())

    def take(self, count: int) -> Iterator:
        while count and not self.between_epochs:
            own = next(iter(list(self._local.take(1))), None)
            yield joined(self._workers, own, self._like)
            self.taken, count = self.taken + 1, count - 1
            self.between_epochs = not self._workers.highest(not self._local.between_epochs)[0]

    def cursor(self, count: int) -> None:
        """A pass is read in Python."""
