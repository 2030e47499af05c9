"""Brings back what a script without a seed drew at random, such as its split of the data.

Importing `trainers` notes the state of Python's and NumPy's global generators, and changes neither.
"""

import json
import os
import random
from typing import Any

import numpy as np

NAME = "draws.json"


def _states() -> bytes:
    states = random.getstate(), np.random.get_state(legacy=False)
    return json.dumps(states, default=np.ndarray.tolist).encode()


_at_import = _states()


def restore_draws(logdir: str | os.PathLike[str]) -> None:
    """Puts `random` and `np.random` where they were when the run in `logdir` first started.

    Call it right after importing `trainers`. A script that has no seed then draws the same split,
    data and constants again. It does nothing if that run has not started yet.
    """
    from trainers.run.folder import RunFolder  # Importing `trainers` must stay quick.

    global _at_import
    folder = RunFolder(logdir)
    if (content := folder.read(NAME)) is None:
        return
    try:
        (version, words, gaussian), numpy = json.loads(content)
        np.random.set_state(numpy)
        random.setstate((version, tuple(words), gaussian))
    except (LookupError, OverflowError, TypeError, ValueError):
        raise ValueError(f"{folder}/{NAME} is damaged, so the run's draws are lost.") from None
    _at_import = content


def keep(folder: Any) -> None:
    """Writes the noted states into the `RunFolder` of a run that starts."""
    folder.write(NAME, _at_import)


def differ_from(folder: Any) -> bool:
    """Whether the run in a `RunFolder` has kept other states than this process has noted."""
    return folder.read(NAME) not in (None, _at_import)
