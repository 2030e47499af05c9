"""Sees who draws from the global generators of Python and NumPy."""

import contextlib
import inspect
import random
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np

from trainers.tf_internals import running_callback

_GENERATORS = {"random": (random, random.Random), "np.random": (np.random, np.random.RandomState)}


@contextlib.contextmanager
def watching(callbacks: Collection[str] = ()) -> Iterator[set[str]]:
    """Collects "random" and "np.random", if this thread or one of a graph's callbacks draws.

    The generators' states would not tell, since a dataset's threads may be drawing meanwhile.
    """
    found: set[str] = set()
    thread = threading.get_ident()

    def spy(label: str, draw: Callable) -> Callable:
        def drawing(*args: Any, **kwargs: Any) -> Any:
            is_watched = threading.get_ident() == thread or running_callback() in callbacks
            if is_watched and not _makes_a_layer():
                found.add(label)
            return draw(*args, **kwargs)

        vars(drawing)["autograph_info__"] = None  # So that AutoGraph leaves it as it is.
        return drawing

    with contextlib.ExitStack() as stack:
        for label, (module, kind) in _GENERATORS.items():
            for name, draw in list(vars(module).items()):
                is_draw = "state" not in name and name != "seed"
                if is_draw and isinstance(getattr(draw, "__self__", None), kind):
                    stack.callback(setattr, module, name, draw)
                    setattr(module, name, spy(label, draw))
        yield found


def _makes_a_layer() -> bool:
    """Such draws give seeds and initial weights, which a checkpoint holds."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name not in ("build", "tf__build", "make_default_seed"):
        frame = frame.f_back
    return frame is not None
