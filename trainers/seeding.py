"""The run's seed, the seeds that are made from it, and the one way to borrow a generator.

Importing this module imports no framework. TensorFlow's and PyTorch's generators count only once
the program has imported those.
"""

import contextlib
import contextvars
import functools
import hashlib
import operator
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from checkpointing.internal import Inventory
from trainers import frameworks
from trainers.sources.base import Source

PYTHON_AND_NUMPY = (random, np.random)

_TENSORFLOWS_DEFAULT_SEED = 87654321
_without_tensorflow: list[int] = []  # The seed, if it was set on another backend of Keras.
_sources = contextvars.ContextVar[tuple[Source, ...]]("sources being read", default=())
_ranks: dict[int, int] = {}  # What `set_apart` was given, by the id of the generator.


def set_seed(seed: int) -> None:
    """Seeds Python, NumPy, TensorFlow, Keras and, if it is imported, PyTorch for its loaders.

    Call it before making models and datasets. A program that has imported only PyTorch or JAX, or
    has Keras run on those, does not get TensorFlow by this.
    """
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**32:
        raise ValueError(f"The seed is {seed!r}; give a whole number from 0 to {2**32 - 1}.")
    random.seed(seed := operator.index(seed))
    np.random.seed(seed)
    if frameworks.current() == "tensorflow" or "keras" in sys.modules:
        import keras  # The program may import it only after this call, and it must be seeded then.

        from trainers import keras_private

        has_tensorflow = "tensorflow" in sys.modules
        (keras.utils.set_random_seed if has_tensorflow else keras_private.set_own_seed)(seed)
        _without_tensorflow[:] = [] if has_tensorflow else [seed]
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def current_seed() -> int:
    """TensorFlow's global seed, however it was set, else that of `set_seed`, or a fixed default."""
    tf = sys.modules.get("tensorflow")
    seeds = [int(tf.compat.v1.random.get_seed(1)[0])] if tf else []
    given = (seed for seed in seeds + _without_tensorflow if seed != _TENSORFLOWS_DEFAULT_SEED)
    return next(given, _TENSORFLOWS_DEFAULT_SEED)


def is_seeded() -> bool:
    return current_seed() != _TENSORFLOWS_DEFAULT_SEED


def derive_seed(*parts: int | str) -> int:
    """A 31-bit seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=4).digest()) >> 1


def global_generators() -> list[Any]:
    """The modules `random` and `np.random`, and PyTorch's generator for the CPU."""
    torch = sys.modules.get("torch")
    return [*PYTHON_AND_NUMPY, *([torch.default_generator] if torch else [])]


def seed_generators(seed: int, generators: Iterable) -> None:
    for generator in generators:
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        else:
            own = seed_for(generator, seed) if _ranks else seed
            (getattr(generator, "manual_seed", None) or generator.seed)(own)


def seed_for(generator: Any, seed: int) -> int:
    rank = _ranks.get(id(generator))
    return derive_seed(seed, "rank", rank) if rank else seed


def get_apart() -> list[int]:
    return [_ranks.get(id(generator), 0) for generator in global_generators()]


def set_apart(ranks: Iterable[int]) -> None:
    """Gives each global generator a rank. From one seed, each rank gets other numbers."""
    _ranks.clear()
    _ranks.update(
        {id(x): rank for x, rank in zip(global_generators(), ranks, strict=False) if rank}
    )


def remember(generators: Iterable) -> Callable[[], None]:
    """Returns a function that gives the generators the states that they have now."""
    saved = [(set_state, get_state()) for get_state, set_state in map(accessors, generators)]

    def put_back() -> None:
        for set_state, state in saved:
            set_state(state)

    return put_back


@contextlib.contextmanager
def borrowing(generators: Iterable, seed: int | None = None) -> Iterator[None]:
    """Whatever is drawn from the generators inside, they are as before afterwards.

    With a seed, they and TensorFlow's global seed start from that inside.
    """
    with contextlib.ExitStack() as stack:
        stack.callback(remember(generators := list(generators)))
        if seed is not None:
            seed_generators(seed, generators)
            if "tensorflow" in sys.modules:
                from trainers.tf_internals import temporary_seed

                stack.enter_context(temporary_seed(seed))
        yield


@contextlib.contextmanager
def keeping_generators(
    state: Mapping[str, Any] | None = None, source: Source | None = None
) -> Iterator[None]:
    """Leaves the global generators as the program had them. Every entry point runs inside this.

    Args:
        state: The user's state. A global generator in it is the run's, and stays where it gets to.
        source: The training data, if that is read inside. It is paused at the end, so that it
            draws nothing from the program's generators, and the next call goes on exactly.
    """
    outer = _sources.get()
    source = None if source in outer else source
    saved = {*map(id, Inventory(state).parts.values())} if state else set()
    if (torch := sys.modules.get("torch")) and id(torch.random) in saved:
        saved.add(id(torch.default_generator))
    # Inside another call, putting the generators back would undo what its data draws meanwhile.
    kept = [] if data_threads_draw() else [x for x in global_generators() if id(x) not in saved]
    with borrowing(kept), contextlib.ExitStack() as stack:
        if source:
            stack.callback(_sources.reset, _sources.set((*outer, source)))
            stack.callback(source.pause)
        yield


def data_threads_draw() -> bool:
    """Whether threads of the training data may be drawing from the global generators just now."""
    return any(source.runs_python for source in _sources.get())


def accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The getter and the setter of the state of a generator, or of a TensorFlow variable."""
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return functools.partial(generator.get_state, legacy=False), generator.set_state
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    if hasattr(generator, "assign"):
        return generator.numpy, generator.assign
    torch = sys.modules["torch"]
    return lambda: generator.get_state().numpy(), lambda x: generator.set_state(torch.tensor(x))
