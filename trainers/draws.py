"""Brings back what a script without a seed drew at random, such as its split of the data.

Importing `trainers` notes the state of Python's and NumPy's global generators, and changes neither.
"""

import contextlib
import copy
import importlib
import json
import os
import random
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

NAME = "draws.json"


def _states() -> bytes:
    states = random.getstate(), np.random.get_state(legacy=False)
    return json.dumps(states, default=np.ndarray.tolist).encode()


_at_import = _states()


def _note_fork() -> None:
    """Python seeds `random` anew in a child process."""
    global _at_import
    _at_import = json.dumps([random.getstate(), json.loads(_at_import)[1]]).encode()


os.register_at_fork(after_in_child=_note_fork)


def restore_draws(logdir: str | os.PathLike[str]) -> None:
    """Puts `random`, `np.random` and PyTorch where they were at the first start of a run.

    Call it right after importing `trainers`. A script that has no seed then draws the same split,
    data and constants again. It does nothing if that run has not started yet.
    """
    from trainers.run.folder import RunFolder  # Importing `trainers` must stay quick.

    global _at_import
    folder = RunFolder(logdir)
    if (content := folder.read(NAME)) is None:
        return
    content, _, seed = content.partition(b"\n")
    try:
        (version, words, gaussian), numpy = json.loads(content)
        np.random.set_state(numpy)
        random.setstate((version, tuple(words), gaussian))
        if seed:
            importlib.import_module("torch").manual_seed(int(seed))
    except (LookupError, OverflowError, TypeError, ValueError):
        raise ValueError(f"{folder}/{NAME} is damaged, so the run's draws are lost.") from None
    _at_import = content


def moved_since_import() -> list[str]:
    """The states of those generators that were seeded or drawn from since, NumPy's first."""
    pairs = zip(json.loads(_at_import), json.loads(_states()), strict=True)
    return [repr(now) for before, now in pairs if now != before][::-1]


def numpy_is_seeded() -> bool:
    """`np.random.seed` drops the entropy that the generator has started from."""
    return np.random.get_bit_generator().seed_seq is None  # type: ignore[attr-defined]


@contextlib.contextmanager
def on_a_copy_of_numpy() -> Iterator[None]:
    """Seeding `np.random` inside leaves `numpy_is_seeded` as it was."""
    module: Any = np.random
    module.set_bit_generator(copy.deepcopy(original := module.get_bit_generator()))
    try:
        yield
    finally:
        module.set_bit_generator(original)


def keep(folder: Any) -> None:
    """Writes the noted states into the `RunFolder` of a run that starts, and PyTorch's seed."""
    torch = sys.modules.get("torch")
    seeds = [torch.initial_seed()] if torch else []
    folder.write(NAME, _at_import + "".join(f"\n{seed}" for seed in seeds).encode())


def differ_from(folder: Any) -> bool:
    """Whether the run in a `RunFolder` has kept other states than this process has noted."""
    return (folder.read(NAME) or _at_import).partition(b"\n")[0] != _at_import
