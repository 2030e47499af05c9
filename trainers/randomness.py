"""Makes the global sources of randomness a function of the run's seed and the step's number."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from trainers import keras_private
from trainers.seeding import borrowing, derive_seed, global_generators, seed_generators


class Randomness:
    """Seeds the updates, evaluations and hooks of one run. Nothing needs saving."""

    def __init__(self, seed: int, generator: keras.random.SeedGenerator | None = None) -> None:
        self._seed = seed
        self._generator = generator or keras.random.SeedGenerator(0, name="step_seed")
        self._is_borrowing = False

    def move_to(self, purpose: str, number: int) -> None:
        """Sets the generator of `keras.random` for a purpose, such as "update", at a step."""
        self._generator.state.assign(np.array(self._state_at(purpose, number), np.int32))

    def tracing(self) -> contextlib.AbstractContextManager:
        """Makes the code that runs or is traced inside draw from that generator."""
        return keras_private.keras_generator(self._generator)

    @contextlib.contextmanager
    def seeded(self, purpose: str, number: int, *, host: bool) -> Iterator[None]:
        """Seeds all that Python code inside can draw from, and puts it back afterwards.

        Args:
            host: Also the global generators of Python, NumPy and PyTorch. They must be left alone
                while the data's threads may be drawing from them.
        """
        self.move_to(purpose, number)
        seed = derive_seed(self._seed, "update" if purpose == "update" else "step", number)
        on_gpus = torch.cuda.default_generators if (torch := sys.modules.get("torch")) else ()
        generators = global_generators() * host
        if self._is_borrowing:
            seed_generators(seed, generators)
            generators = []
        with borrowing([*generators, *on_gpus], seed), self.tracing():
            yield

    @contextlib.contextmanager
    def in_a_row(self) -> Iterator[None]:
        """For steps between which nothing draws. The generators are put back only at the end."""
        with borrowing(global_generators()):
            self._is_borrowing = True
            try:
                yield
            finally:
                self._is_borrowing = False

    def _state_at(self, purpose: str, number: Any) -> list[Any]:
        return [number % 2**31, derive_seed(self._seed, purpose) >> 1]
