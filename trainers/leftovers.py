"""What a failed call leaves in the user's objects, for a later call on the same objects to know.

`fit` makes its loop anew for each call, and a script that retries may make a new Trainer too.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import NamedTuple

import tensorflow as tf
import xxhash

from trainers.changes.hyperparameters import Hyperparameters
from trainers.graphs import components
from trainers.results import as_array
from trainers.run.run import Run
from trainers.stepper import Stepper


class _Leftover(NamedTuple):
    """The variables that the failed call has trained, each with the digest of its value."""

    variables: list[tuple[weakref.ref[tf.Variable], int]]
    hyperparameters: Hyperparameters


_by_folder: dict[str, _Leftover] = {}


@contextlib.contextmanager
def passed_on(run: Run, stepper: Stepper) -> Iterator[bool]:
    """Surrounds a call. Yields whether the state is as a failed call on this folder has left it.

    The rates that such a call's hooks have lowered are then not taken for the script's own.
    """
    if run.checkpoints.folder is None:
        yield False
        return
    folder, is_half_trained = run.checkpoints.folder.absolute, False
    if leftover := _by_folder.get(folder):
        live = set(map(id, stepper.inventory().variables.values()))
        if same := [(ref(), digest) for ref, digest in leftover.variables if id(ref()) in live]:
            stepper.hyperparameters = leftover.hyperparameters
            is_half_trained = all(_digest(variable) == digest for variable, digest in same)
    steps_begun = stepper.steps_begun
    try:
        yield is_half_trained
    except BaseException:
        if stepper.steps_begun > steps_begun and not stepper.placement.is_remote:
            trained = [(weakref.ref(v), _digest(v)) for v in stepper.audit.written]
            _by_folder[folder] = _Leftover(trained, stepper.hyperparameters)
        raise
    _by_folder.pop(folder, None)


def _digest(variable: tf.Variable) -> int:
    copy = components(variable)[0]
    value = as_array(tf.raw_ops.ReadVariableOp(resource=copy.handle, dtype=copy.dtype))
    data = repr(value).encode() if value.dtype.hasobject else value.tobytes()
    return xxhash.xxh3_64_intdigest(data)
