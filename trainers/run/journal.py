"""Proves a resume: the steps that a killed run had done past its checkpoint must come out the same.

Their results are in a journal, one JSON list a line. Values are float64, as base64.

    ["start", step, conditions]     a call of `train` goes on from here
    ["save", step, conditions]      a checkpoint was made here
    ["train", first step, {key: values}]
    ["eval", step, {key: value}]
    ["parted", step, null]          from here on, an attempt has taken another course
    ["trial", step, {conditions: {key: value}}]

A run that saves as it stops has done no such steps. It leaves the results of a trial step instead.
`conditions` is a hash of all that was chosen deliberately. Under others, results may well differ.
"""

import array
import base64
import collections
import contextlib
import hashlib
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import BinaryIO

from trainers.errors import TrainingError
from trainers.run.console import Console
from trainers.run.folder import RunFolder

NAME = "train/results.journal"
_STEPS_KEPT = 50_000
"""After each checkpoint. A cause that has not shown by then is unlikely to."""
_COMPACT_BYTES = 1 << 20
_UPLOAD_SECONDS = 60.0

Rows = dict[tuple[int, str], dict[str, bytes]]
"""By step and side, each key's value."""


class Journal:
    """Keeps each step's and evaluation's results, and compares them with an earlier attempt's.

    Args:
        may_differ: Tells whether there is a known reason for a difference.
    """

    def __init__(self, console: Console, may_differ: Callable[[], bool]) -> None:
        self._console = console
        self._may_differ = may_differ
        self._file: _File | None = None
        self._expected: Rows = {}
        self._choices: object = None
        self._changed = False
        self._trials: dict[str, Mapping[str, str]] = {}
        self._start = self._confirmed = self._saved = 0

    @contextlib.contextmanager
    def watching(
        self, folder: RunFolder | None, step: int, choices: object, values: Mapping[str, object]
    ) -> Iterator[None]:
        """Checks and keeps the results from `step` on. Without a folder it does nothing.

        Args:
            choices: The settings and the program, as something with a stable `repr`.
            values: The hyperparameters at `step`.
        """
        if folder is None:
            yield
            return
        self._choices = choices
        content, conditions = folder.read(NAME) or b"", self._conditions(values)
        self._expected, before, self._trials = _after(content, step)
        # Before the first checkpoint, a script without a seed starts from other weights.
        self._changed = before != conditions or not step
        self._start = self._confirmed = self._saved = step
        self._file = _File(folder, content, _line("start", step, conditions))
        try:
            yield
            self._conclude()
        finally:
            self._file.close()
            self._file = None

    def add(self, side: str, first: int, results: Mapping[str, Sequence[float]]) -> None:
        """Takes the results of the steps from `first` on, or of the evaluation there."""
        if self._file is None or first > self._saved + _STEPS_KEPT:
            return
        packed = _pack(results)
        if self._expected:
            self._compare(_rows(side, first, packed))
        self._file.append(_line(side, first, _encode(packed)))

    @property
    def has_trial(self) -> bool:
        """Whether an earlier attempt has left the results of a trial step at this checkpoint."""
        return bool(self._trials)

    def add_trial(
        self, step: int, values: Mapping[str, object], results: Mapping[str, float]
    ) -> None:
        """Keeps the results of a trial step. `values` are the hyperparameters and the batch."""
        if self._file:
            encoded = _encode(_pack({key: [value] for key, value in results.items()}))
            self._file.append(_line("trial", step, {self._conditions(values): encoded}))

    def compare_trial(self, values: Mapping[str, object], results: Mapping[str, float]) -> None:
        if before := self._trials.get(self._conditions(values)):
            packed = _pack({key: [value] for key, value in results.items()})
            if difference := _difference(_decode(before), packed):
                self._report(f"in a trial step, {difference}", is_expected=False)
            else:
                self._say_checked(f"a trial step after step {self._start}")

    def note_save(self, step: int, values: Mapping[str, object]) -> None:
        if self._file:
            self._saved = step
            self._file.start_section(_line("save", step, self._conditions(values)))

    def _conditions(self, values: Mapping[str, object]) -> str:
        # A text may be a name that Keras has generated.
        numbers = [item for item in values.items() if not isinstance(item[1], str)]
        return hashlib.blake2b(repr([self._choices, numbers]).encode(), digest_size=8).hexdigest()

    def _compare(self, rows: Rows) -> None:
        for (step, side), row in rows.items():
            before = self._expected.pop((step, side), {})
            if difference := _difference(before, row):
                self._expected, self._confirmed = {}, self._start
                self._report(f"at step {step}, {side}/{difference}", is_expected=self._changed)
                assert self._file
                self._file.append(_line("parted", step, None))
                return
            self._confirmed = step if before.keys() & row.keys() else self._confirmed
            if not self._expected or step > next(reversed(self._expected))[0]:
                self._conclude()
                return

    def _report(self, difference: str, *, is_expected: bool) -> None:
        if not (is_expected or self._may_differ()):
            raise TrainingError(
                f"The steps after {self._start} did not repeat as they ran before the restart: "
                f"{difference}. They depend on something that is neither seeded nor saved, such "
                "as the clock, a file, or a simulator that is not written in Python.",
                "Put that into the state, as an object with state_dict and load_state_dict, and "
                "start again in another logdir. To go on all the same, use allow_changes=True "
                "(--allow-changes). A result that is meant to differ can be named time/NAME.",
            )
        self._console.say(f"The run takes another course than its last attempt: {difference}.")
        if not is_expected:
            self._console.doubt = self._console.doubt or f"Steps did not repeat: {difference}."

    def _conclude(self) -> None:
        if self._confirmed > self._start:
            steps = f"steps {self._start + 1} to {self._confirmed}"
            if self._confirmed == self._start + 1:
                steps = f"step {self._confirmed}"
            self._say_checked(steps)
        self._expected, self._confirmed = {}, self._start

    def _say_checked(self, steps: str) -> None:
        self._console.say(f"Checked against the earlier attempt: {steps} repeated exactly.")


class _File:
    """The journal's file. It keeps the last two sections, as the newest save may still be lost.

    Nothing is written before the first results, and no failure to write may end a run.
    """

    def __init__(self, folder: RunFolder, content: bytes, header: bytes) -> None:
        self._folder, self._size = folder, len(content)
        self._sections = collections.deque([[content, b"\n", header]], maxlen=2)
        self._unwritten = b"\n" + header  # A killed run may have left half a line.
        self._handle: BinaryIO | None = None
        self._uploaded_at = time.monotonic()
        self._upload: threading.Thread | None = None
        self._is_used = False

    def append(self, line: bytes) -> None:
        self._sections[-1].append(line)
        self._is_used = True
        if not self._folder.is_remote:
            with contextlib.suppress(OSError):
                self._handle = self._handle or self._folder.open_for_append(NAME)
                self._size += self._handle.write(self._unwritten + line)
            self._unwritten = b""
        elif time.monotonic() - self._uploaded_at > _UPLOAD_SECONDS:
            self._uploaded_at = time.monotonic()
            self._upload = threading.Thread(target=self._rewrite, args=[self._whole()], daemon=True)
            self._upload.start()

    def start_section(self, line: bytes) -> None:
        self._sections.append([])
        self.append(line)
        if self._handle and self._size > 2 * len(whole := self._whole()) + _COMPACT_BYTES:
            self._handle.close()
            self._handle, self._size = None, len(whole)
            self._rewrite(whole)

    def close(self) -> None:
        if self._handle:
            self._handle.close()
        if self._upload:
            self._upload.join()
        if self._folder.is_remote and self._is_used:
            self._rewrite(self._whole())

    def _whole(self) -> bytes:
        return b"".join(line for section in self._sections for line in section)

    def _rewrite(self, content: bytes) -> None:
        with contextlib.suppress(OSError):
            self._folder.write(NAME, content)


def _line(*entry: object) -> bytes:
    return json.dumps(entry).encode() + b"\n"


def _rows(side: str, first: int, packed: Mapping[str, bytes]) -> Rows:
    count = max(map(len, packed.values()), default=0) // 8
    return {
        (first + i, side): {key: values[8 * i : 8 * i + 8] for key, values in packed.items()}
        for i in range(count)
    }


def _pack(results: Mapping[str, Sequence[float]]) -> dict[str, bytes]:
    compared = (key for key in results if not key.startswith("time/"))
    return {key: array.array("d", results[key]).tobytes() for key in compared}


def _encode(packed: Mapping[str, bytes]) -> dict[str, str]:
    return {key: base64.b64encode(values).decode() for key, values in packed.items()}


def _decode(encoded: Mapping[str, str]) -> dict[str, bytes]:
    return {key: base64.b64decode(values) for key, values in encoded.items()}


def _difference(before: Mapping[str, bytes], now: Mapping[str, bytes]) -> str | None:
    for key in sorted(before.keys() & now.keys()):
        if before[key] != now[key]:
            old, new = (array.array("d", side[key])[0] for side in (before, now))
            return f"{key} was {old!r} and is now {new!r}"
    return None


def _after(content: bytes, step: int) -> tuple[Rows, str | None, dict[str, Mapping[str, str]]]:
    """What the attempts that went on from `step` have recorded, their conditions, and trials."""
    rows: Rows = {}
    trials: dict[str, Mapping[str, str]] = {}
    conditions, follows = None, False
    for line in content.splitlines():
        if not follows and line.startswith(b'["train"'):
            continue  # Most lines are from before the checkpoint, and not worth parsing.
        try:
            kind, at, value = json.loads(line)
            if kind in ("start", "save") and at == step:
                # An attempt that was refused must leave the rows for the next one to differ from.
                is_same = kind == "start" and value == conditions
                rows, trials = (rows, trials) if is_same else ({}, {})
                conditions, follows = value, True
            elif kind == "start":
                follows = False
            elif follows and kind == "parted":
                rows = {key: row for key, row in rows.items() if key[0] < at}
            elif kind == "trial":
                trials |= value if at == step else {}
            elif follows and kind != "save" and at <= step + _STEPS_KEPT:
                rows |= _rows(kind, at, _decode(value))
        except (AttributeError, TypeError, ValueError):  # Cut by a kill.
            continue
    return rows, conditions, trials
