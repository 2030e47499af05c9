"""Runs steps under `jax.jit`: in one compiled loop on arrays, else without waiting for each."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import keras
import numpy as np

from checkpointing.internal import Inventory
from trainers import keras_private
from trainers.engine.engine import Block, Engine, Scope
from trainers.randomness import Randomness
from trainers.results import as_floats
from trainers.sources.base import Batches, Source, Window
from trainers.watch.digests import digest


class JaxEngine(Engine):
    """Compiles a step that reads and assigns Keras's variables, as a function of their values.

    Args:
        variables: Gives those variables. Any other would be a constant of the trace.
        place: Makes a batch fit for the step, and puts it on the devices.
    """

    is_compiled, calls_python = True, False

    def __init__(
        self,
        step: Callable,
        randomness: Randomness,
        variables: Callable[[], Sequence[keras.Variable]],
        place: Callable,
    ) -> None:
        super().__init__(step, randomness)
        self._find_variables, self._place = variables, place
        self._step = self._apply_once
        self._on_device: dict[int, tuple[np.ndarray, jax.Array]] = {}
        self._digest: str | None = None
        self.reset()

    def reset(self, tracing: Scope = contextlib.nullcontext) -> None:
        self._tracing = tracing

    def trace(self, source: Batches) -> None:
        assert isinstance(source, Source)
        self._variables = variables = self._find_variables()

        def update(values: list[jax.Array], batch: Any) -> tuple[list[jax.Array], Any]:
            with keras_private.holding(variables, values), self._tracing():
                results = self._function(batch)
                return [variable.value for variable in variables], results

        # Left to choose, the compiler would lay the state out otherwise than a restore does.
        self._is_spread = any(len(x.value.devices()) > 1 for x in variables)
        layouts = ([x.value.sharding for x in variables], None) if self._is_spread else None
        self._update = jax.jit(update, donate_argnums=0, out_shardings=layouts)
        loop = functools.partial(_loop, self._update)
        self._loop = jax.jit(loop, donate_argnums=0, static_argnums=1)
        batch = self._place(source.example())
        code = self._update.lower(self._values(), batch).as_text()
        self.calls_python = "python_cpu_callback" in code or "python_gpu_callback" in code
        shapes = [(x.shape, str(x.dtype)) for x in jax.tree.leaves(batch)]
        conditions = jax.__version__, keras.__version__, jax.default_backend(), shapes
        is_plain = not (self.calls_python or self._is_spread)
        self._digest = f"{digest(conditions)} {digest(code)}" if is_plain else None

    def digest(self, inventory: Inventory) -> str | None:
        return self._digest

    def problems(self) -> Iterator[str]:
        flags = os.environ.get("XLA_FLAGS", "")
        if jax.default_backend() == "gpu" and "xla_gpu_deterministic_ops=true" not in flags:
            yield (
                "A GPU's kernels round differently from run to run, so no resume is exact. Set "
                "XLA_FLAGS=--xla_gpu_deterministic_ops=true."
            )

    def run(self, source: Batches, first: int, count: int) -> Iterator[Block]:
        assert isinstance(source, Source)
        count = int(min(count, source.room))
        if self._goes_alone(source):
            yield from super().run(source, first, count)
        elif not self._is_spread and (window := source.window(count)):
            yield self._run_window(source, window)
        elif rows := self._apply(map(self._place, self._take(source, count))):
            results = [as_floats(row, "train_step") for row in rows]
            yield len(rows), {key: [row[key] for row in results] for key in results[0]}

    def _apply_once(self, batch: Any) -> Any:
        return jax.block_until_ready(self._apply([self._place(batch)]))[0]

    def _apply(self, batches: Iterable) -> list[Any]:
        values, rows = self._values(), []
        for batch in batches:
            values, results = self._update(values, batch)
            keras_private.set_values(self._variables, values)
            rows.append(results)
        return rows

    def _run_window(self, source: Source, window: Window) -> Block:
        """A single step goes through the loop too, since the two programs may round apart."""
        kept = self._on_device
        self._on_device = {id(x): kept.get(id(x)) or (x, jax.device_put(x)) for x in window.columns}
        table, shape = jax.tree.flatten(
            window.pack([self._on_device[id(x)][1] for x in window.columns])
        )
        values, results = self._loop(self._values(), shape, table, window.rows, window.length)
        keras_private.set_values(self._variables, values)
        source.advance(window.length, None, True)
        columns = {key: np.asarray(x, np.float64)[: window.length] for key, x in results.items()}
        return window.length, {key: column.tolist() for key, column in columns.items()}

    def _values(self) -> list[jax.Array]:
        """A step takes their memory over, so no two variables may share an array."""
        values, seen = [variable.value for variable in self._variables], set()
        for index, value in enumerate(values):
            values[index] = value.copy() if id(value) in seen else value
            seen.add(id(value))
        return values


def _loop(
    update: Callable, values: list, shape: Any, table: list, rows: jax.Array, count: jax.Array
) -> tuple[list, dict[str, jax.Array]]:
    """Updates `count` times. Line N of `rows` says which rows of the table make batch N."""

    def batch(index: Any) -> Any:
        return jax.tree.unflatten(shape, [column[rows[index]] for column in table])

    def body(index: jax.Array, carried: tuple) -> tuple:
        values, results = update(carried[0], batch(index))
        return values, {k: x.at[index].set(results[k].reshape(())) for k, x in carried[1].items()}

    specs = jax.eval_shape(update, values, batch(0))[1]
    empty = {key: jax.numpy.zeros(len(rows), spec.dtype) for key, spec in specs.items()}
    return jax.lax.fori_loop(0, count, body, (values, empty))
