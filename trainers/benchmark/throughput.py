"""Times a model's forward pass and its training."""

import contextlib
import dataclasses
import itertools
import re
import time
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

import tensorflow as tf

from checkpointing import Keep
from trainers.engine import ordered_sums
from trainers.engine.replicas import batch_size
from trainers.engine.step import compile_step
from trainers.seeding import set_seed

_NEVER = 10**15


@dataclasses.dataclass
class Rates:
    """Examples a second, or None with the `error` that prevents it.

    An example is a row of the first batch. A step without data counts as one.
    """

    batch_size: int
    forward: float | None = None
    training: float | None = None
    error: str | None = None


def measure(model: ModuleType, config: Any, mode: str, seconds: float) -> Rates:
    """Times a model's module on its own data, without evaluation, hooks or files."""
    set_seed(0)
    silent = dict.fromkeys(["log_every", "evaluate_every", "save_every"], _NEVER)
    trainer = model.build(
        config, mode=mode, evaluate=None, hooks=(), keep=Keep(), quiet=True, **silent
    )
    batch = trainer._run.source.peek()
    rates = Rates(int(batch_size(batch)))
    forward = compile_step(lambda batch: forward_pass(model, trainer.state, batch), mode)
    done = 0

    def run_forward(count: int) -> None:
        for _ in range(count):
            forward(batch)

    def train(count: int) -> None:
        nonlocal done
        done = trainer.train(steps=done + count).step

    with _noting_failure(rates), ordered_sums.while_running():
        rates.forward = rates.batch_size * _per_second(run_forward, seconds)
    with _noting_failure(rates):
        rates.training = rates.batch_size * _per_second(train, seconds)
    return rates


def forward_pass(model: ModuleType, state: Mapping[str, Any], batch: Any) -> tf.Tensor:
    """Runs a model's own `forward`, or else its network on the batch without the labels."""
    return model.forward(state, batch) if hasattr(model, "forward") else state["model"](*batch[:-1])


def _per_second(run: Callable[[int], None], seconds: float) -> float:
    """Runs ever more calls, until one round is long enough. The rounds before are the warm-up."""
    run(1)  # Traces and compiles.
    count = 1
    for round_number in itertools.count():
        tf.test.experimental.sync_devices()
        started = time.perf_counter()
        run(count)
        tf.test.experimental.sync_devices()
        elapsed = time.perf_counter() - started
        if round_number and elapsed >= 0.7 * seconds:
            break
        count = max(1, min(20 * count, round(count * seconds / elapsed)))
    return count / elapsed


@contextlib.contextmanager
def _noting_failure(rates: Rates) -> Iterator[None]:
    try:
        yield
    except (
        tf.errors.InvalidArgumentError,
        tf.errors.UnimplementedError,
        tf.errors.ResourceExhaustedError,
    ) as error:
        # The cause lies among a Python stack and the name and attributes of a graph.
        lines = [line for line in error.message.splitlines() if line[:1].strip()]
        cause = next(
            (x for x in lines if not x.startswith(("Graph exec", "Detected at", "<stack"))), ""
        )
        rates.error = re.sub(r" graph \S+ on", " on", cause).partition(" (No registered")[0][:200]
