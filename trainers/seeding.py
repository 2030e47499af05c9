"""The run's seed, and the seeds that are made from it."""

import contextlib
import hashlib
import operator
import random
import sys
from collections.abc import Iterator

import keras
import numpy as np
import tensorflow as tf

from trainers.tf_internals import temporary_seed


def set_seed(seed: int) -> None:
    """Seeds Python, NumPy, TensorFlow, Keras and, if it is imported, PyTorch for its loaders.

    Call it before making models and datasets.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"The seed is {seed!r}; give a whole number from 0 to {2**32 - 1}.")
    keras.utils.set_random_seed(operator.index(seed))
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def current_seed() -> int:
    """TensorFlow's global seed, however it was set, or its fixed default."""
    return int(tf.compat.v1.random.get_seed(1)[0])


def derive_seed(*parts: int | str) -> int:
    """A 31-bit seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def seed_host(seed: int) -> None:
    """Seeds the global generators of Python and NumPy."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def temporary_seeds(seed: int, host: bool) -> Iterator[None]:
    """Seeds TensorFlow inside and, if `host`, those two generators. Then it puts all back."""
    with temporary_seed(seed), contextlib.ExitStack() as stack:
        if host:
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            seed_host(seed)
        yield
