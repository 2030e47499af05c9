"""What a run logs without being asked: its optimizers' figures, its wait for data, its memory.

An optimizer's figures are the same in each repeat of a run. The others are not, so their tags
start with `time/`, which comparisons leave out.
"""

import contextlib
import math
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from checkpointing.internal import Inventory
from trainers import frameworks
from trainers.frameworks import is_a
from trainers.run.record import OWN
from trainers.sources.base import Source
from trainers.variables import count_of

GRADIENT_NORM = "gradient_norm"
"""Where `log_gradient_norm` leaves the norm: a Keras optimizer's attribute, or a group's key."""

MACHINE_SECONDS = 1.0
"""The least time between two readings of the machine, so that a quick step pays little for them."""

# Reading a rate from TensorFlow takes as long as some twenty steps of a very small model. So in a
# state with few numbers, only the first summaries have the rates, and then every twentieth. The
# clock must not decide this, or two repeats of a run would have different curves.
_SMALL_STATE, _FIRST_SUMMARIES, _THEN_EVERY = 500_000, 50, 20

_OPTIMIZERS = ("keras.Optimizer", "torch.optim.Optimizer")


class Gauges:
    """Takes the readings that go with a summary.

    Attributes:
        reads_rates: False where the program logs the learning rates under names of its own.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self.reads_rates, self._is_small = True, False
        self._keras_rates: dict[str, tuple[Any, Callable[[], float | None]]] = {}
        self.follow({OWN: {}})

    def follow(self, state: Mapping[str, Any]) -> None:
        self._state = state
        self.restart()

    def restart(self) -> None:
        """To be called before a loop's first step."""
        self._optimizers: dict[str, Any] | None = None
        self._read_at, self._due_at, self._source.waited = time.perf_counter(), 0.0, 0.0

    def read(self, step: int, log_every: int | None) -> dict[str, float]:
        number, rest = divmod(step, log_every) if log_every else (0, 0)
        may_skip = not rest and number > _FIRST_SUMMARIES and number % _THEN_EVERY
        readings: dict[str, float] = {}
        for key, optimizer in self._current_optimizers():
            name = key.removeprefix(f"{OWN}/found ")
            if self.reads_rates and not (may_skip and self._is_small):
                readings |= self._rates(f"learning_rate/{name}", optimizer)
            if (norm := _gradient_norm(optimizer)) is not None:
                readings[f"{GRADIENT_NORM}/{name}"] = norm
        if (now := time.perf_counter()) >= self._due_at:
            share, self._source.waited = self._source.waited / (now - self._read_at), 0.0
            self._read_at, self._due_at = now, now + MACHINE_SECONDS
            if not math.isnan(share):
                readings["time/waiting_for_data"] = min(share, 1.0)
            readings.update(_memory())
        return readings

    def _rates(self, tag: str, optimizer: Any) -> dict[str, float]:
        """The rates of the coming step. A PyTorch optimizer has one for each group."""
        if groups := getattr(optimizer, "param_groups", None):
            return {
                f"{tag}/{index}" if len(groups) > 1 else tag: float(group["lr"])
                for index, group in enumerate(groups)
                if group.get("lr") is not None
            }
        if self._keras_rates.get(tag, [None])[0] is not optimizer:
            from trainers.keras_rates import KerasRate

            self._keras_rates[tag] = optimizer, KerasRate(optimizer)
        return {} if (rate := self._keras_rates[tag][1]()) is None else {tag: rate}

    def _current_optimizers(self) -> Iterator[tuple[str, Any]]:
        """A walk of the state would outlast many small steps, so only its top is read anew."""
        state = self._state
        if self._optimizers is None:
            inventory = Inventory(state)
            size = sum(map(count_of, inventory.variables.values()))
            self._is_small = 0 < size < _SMALL_STATE
            every = {k: x for k, x in inventory.parts.items() if is_a(x, *_OPTIMIZERS)}
            self._optimizers = {k: x for k, x in every.items() if k.rpartition("/")[0] not in every}
        for key, optimizer in self._optimizers.items():
            top = state[OWN] if key.startswith(f"{OWN}/") else state
            current = top.get(key.removeprefix(f"{OWN}/"), optimizer)
            if current is optimizer or is_a(current, *_OPTIMIZERS):
                yield key, current


def _gradient_norm(optimizer: Any) -> float | None:
    groups = getattr(optimizer, "param_groups", None)
    holder = groups[0] if groups else vars(getattr(optimizer, "inner_optimizer", optimizer))
    return None if (norm := holder.get(GRADIENT_NORM)) is None else float(norm)


def _memory() -> Iterator[tuple[str, float]]:
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        pages = int(file.read(256).split()[1])
        yield "time/process_memory_mib", pages * os.sysconf("SC_PAGE_SIZE") / 2**20
    with contextlib.suppress(RuntimeError, ValueError):  # Not every device keeps count.
        if peaks := list(_device_peaks()):
            yield "time/device_memory_mib", max(peaks) / 2**20


def _device_peaks() -> Iterator[int]:
    """The most bytes that each accelerator has held. It starts no other framework."""
    framework = frameworks.current()
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield from map(torch.cuda.max_memory_allocated, range(torch.cuda.device_count()))
    elif framework == "jax" and (jax := sys.modules.get("jax")):
        stats = (device.memory_stats() or {} for device in jax.local_devices())
        yield from (each["peak_bytes_in_use"] for each in stats if "peak_bytes_in_use" in each)
    elif framework == "tensorflow" and (tf := sys.modules.get("tensorflow")):
        for device in tf.config.list_logical_devices("GPU"):
            yield tf.config.experimental.get_memory_info(device.name)["peak"]
