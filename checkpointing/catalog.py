"""Reads a store's checkpoints. Needs no lock and no write access.

A run may therefore prune a checkpoint under its reader. `reading` tells that from damage, and
`despite_pruning` lets the reader choose again.
"""

import contextlib
import functools
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, ParamSpec, TypeVar

from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import manifest
from checkpointing.format.manifest import Manifest
from checkpointing.keep import rank
from checkpointing.stores.base import POINTER, Store, folder_name

Step = int | Literal["best"] | None
Ranking = dict[str, str]  # a "metric" and its "mode"
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_ATTEMPTS = 50


class PrunedError(CheckpointError):
    """The checkpoint of `step` is not there, which is most often because a run has pruned it."""

    def __init__(self, problem: str = "", step: int | None = None) -> None:
        super().__init__(problem)
        self.step = step


@contextlib.contextmanager
def reading(where: str, step: int, is_kept: Callable[[], bool]) -> Iterator[None]:
    """Reports a checkpoint's missing file as damage, unless the checkpoint was pruned meanwhile."""
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, DamagedError) as error:
        if not is_kept():
            raise PrunedError(f"{where} was pruned while it was being read.", step) from None
        if isinstance(error, DamagedError):
            raise
        name = str(error.filename or error).rpartition("/")[2]
        raise DamagedError(f"{where} is damaged: a file is missing ({name}).") from error


def despite_pruning(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a function that chooses checkpoints and reads them start again if one is pruned."""

    @functools.wraps(read)
    def attempts(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        errors: dict[int | None, PrunedError] = {}
        while True:
            try:
                return read(*args, **kwargs)
            except PrunedError as error:
                # A step that is missed twice was asked for by its number.
                first = errors.setdefault(error.step, error)
                if first is not error or len(errors) == _MOST_ATTEMPTS:
                    raise first from None

    return attempts


def read_manifest(store: Store, step: int) -> Manifest:
    where = f"Checkpoint {step} in {store}"
    with reading(where, step, lambda: step in store.steps()):
        parsed = store.read_manifest(folder_name(step), where)
    if parsed.step != step:
        raise DamagedError(f"{where} is damaged: its manifest is that of step {parsed.step}.")
    return parsed


def find_checkpoints(store: Store) -> Store:
    """`store`, or the one inside it if it is a run's folder."""
    if "checkpoints" in store.names() and not store.steps():
        return store.below("checkpoints")
    return store


def manifests(store: Store, steps: Iterable[int]) -> dict[int, Manifest]:
    """The manifest of each of `steps`, but for those that are damaged or were just pruned."""

    def read(step: int) -> Manifest | None:
        with contextlib.suppress(DamagedError, PrunedError):
            return read_manifest(store, step)
        return None

    return {each.step: each for each in store.each(read, steps) if each}


def survey(store: Store) -> dict[int, Manifest | None]:
    """The steps that `store` held at one moment, each with its manifest unless that is damaged."""
    steps, readable = store.steps(), dict[int, Manifest]()
    while True:
        readable |= manifests(store, set(steps) - readable.keys())
        # An unreadable step may have been pruned, and then a newer one has taken its place.
        if readable.keys() >= set(steps) or (steps_now := store.steps()) == steps:
            return {step: readable.get(step) for step in steps}
        steps = steps_now


def best_step(surveyed: dict[int, Manifest | None], ranking: Ranking | None = None) -> int | None:
    """The best step of a `survey` by `ranking`, or else by the rule that was last recorded."""
    readable = [each for each in surveyed.values() if each]
    if not ranking and (ranked := [each for each in readable if each.ranking]):
        ranking = ranked[-1].meant_ranking
        if ranking and ranking != ranked[-1].ranking:
            warnings.warn(
                f"These checkpoints were ranked by the lowest {ranking['metric']!r}, which was "
                "once the default. By that name, the highest is taken as the best. If you meant "
                "the lowest, name the step, or give the manager Keep(metric=..., mode='min').",
                stacklevel=2,
            )
    if not ranking:
        return None
    metrics = {each.step: each.metrics for each in readable}
    return next(iter(rank(metrics, ranking["metric"], ranking["mode"])), None)


def choose(store: Store, step: Step, ranking: Ranking | None = None) -> int:
    """The existing step that a number, "best" or None (the latest) stands for."""
    steps = store.steps()
    if not steps:
        require_unused(store)
        raise CheckpointError(f"There is no checkpoint in {store}.")
    if step is None:
        return steps[-1]
    if step == "best":
        if (best := best_step(survey(store), ranking)) is None:
            raise CheckpointError(
                f"No checkpoint in {store} is ranked, so none is the best. Name a step. In "
                "Python, save with metrics and Keep(best=1, metric=...)."
            )
        return best
    if step not in steps:
        listed = ", ".join(map(str, steps[-20:]))
        raise PrunedError(
            f"There is no checkpoint {step!r} in {store}. Use one of its steps: "
            f"{'..., ' * (len(steps) > 20)}{listed}.",
            step,
        )
    return int(step)


def stock_prefixes(store: Store) -> list[str]:
    """The checkpoints that TensorFlow itself has written at the top of `store`."""
    names = store.names()
    data = {name.rpartition(".data-")[0] for name in names}
    prefixes = [name.removesuffix(".index") for name in names if name.endswith(".index")]
    return sorted(
        (prefix for prefix in prefixes if prefix in data),
        key=lambda prefix: ([int(number) for number in re.findall(r"[0-9]+", prefix)], prefix),
    )


def set_aside(store: Store) -> list[str]:
    """The folders of checkpoints that were damaged or rolled back."""
    return sorted(n for n in store.names() if re.match(r"step-[0-9]+\.(damaged|abandoned)", n))


def is_single(store: Store) -> bool:
    """Whether `store` is the folder of one checkpoint."""
    return manifest.NAME in store.names() and manifest.INDEX in store.names()


def refuse_foreign(store: Store) -> None:
    """Raises if `store` holds checkpoints that a manager cannot continue."""
    if is_single(store):
        raise CheckpointError(f"{store} is a single checkpoint. Give the folder around it.")
    if stock := stock_prefixes(store):
        raise CheckpointError(
            f"{store} holds TensorFlow's own checkpoints, such as {stock[-1]}. Save into "
            f"another folder. In Python, load one with warm_start(state, {str(store)!r})."
        )


def require_unused(store: Store) -> None:
    """Raises if a store without checkpoints shows that something was saved there."""
    refuse_foreign(store)
    if (inner := find_checkpoints(store)) is not store and inner.steps():
        raise CheckpointError(f"{store} is a run's folder. Its checkpoints are in {inner}.")
    traces = set_aside(store)
    if POINTER in store.names() and store.read(POINTER).startswith(b"model_checkpoint_path"):
        traces.append(POINTER)
    if traces and not store.steps():  # a saver may have made its first commit just now
        raise CheckpointError(
            f"{store} has no checkpoint, but {traces[0]!r} shows that it once had. Bring the "
            "checkpoints back, or remove that to start afresh."
        )
