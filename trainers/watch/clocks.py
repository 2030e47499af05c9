"""Tells the readings of a clock from other numbers, so that downtime does not count as time."""

import contextlib
import datetime
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

_STARTED = time.time() - 60
_AHEAD = 30 * 86400


class Clocks:
    """Saves a reading as its age. After a restart, it is as old as it was at the save."""

    def __init__(self) -> None:
        self._monotonic: dict[str, float] = {}
        self._shifted: dict[str, Any] = {}  # These may be older than this process.

    @contextlib.contextmanager
    def watching(self, values: Mapping[str, Any]) -> Iterator[None]:
        """A monotonic clock's readings are small, so only those taken inside count."""
        started = time.monotonic()
        yield
        now = time.monotonic()
        self._monotonic |= {
            k: x for k, x in values.items() if type(x) is float and started <= x <= now
        }

    def save(self, label: str, value: Any) -> dict[str, Any] | None:
        """None for a value that no clock has shown in this process."""
        if type(value) is float and self._monotonic.get(label) == value:
            return {"clock": "monotonic", "age": time.monotonic() - value}
        seconds = _as_seconds(value)
        is_recent = seconds and type(value) is not int and _STARTED <= seconds <= time.time()
        if seconds and (is_recent or self._shifted.get(label) is value):
            zone = value.utcoffset() is not None if isinstance(value, datetime.datetime) else None
            return {"clock": "wall", "age": time.time() - seconds, "zone": zone}
        return None

    def load(self, label: str, saved: Mapping[str, Any]) -> Any:
        seconds = (time.time() if saved["clock"] == "wall" else time.monotonic()) - saved["age"]
        self._monotonic |= {label: seconds} if saved["clock"] == "monotonic" else {}
        if saved.get("zone") is None:
            self._shifted[label] = seconds
            return seconds
        self._shifted[label] = moment = datetime.datetime.fromtimestamp(
            seconds, datetime.UTC if saved["zone"] else None
        )
        return moment


def may_be_of_process(value: Any) -> bool:
    """Whether it may be a start time, a deadline or the id of this process."""
    if not (seconds := _as_seconds(value)):
        return False
    age = time.time() - _STARTED
    is_time = any(-age <= seconds - now <= _AHEAD for now in (time.time(), time.monotonic()))
    return is_time or value == os.getpid()


def _as_seconds(value: Any) -> float | None:
    if isinstance(value, datetime.datetime):
        return value.timestamp() if value.year > 1970 else None
    return value if type(value) in (int, float) else None
