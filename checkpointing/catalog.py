"""Reads a store's checkpoints. Needs no lock and no write access."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from typing import Literal

from checkpointing.errors import CheckpointError, DamagedError
from checkpointing.format import manifest
from checkpointing.format.manifest import Manifest
from checkpointing.keep import rank
from checkpointing.stores.base import POINTER, Store, folder_name

Step = int | Literal["best"] | None


def read_manifest(store: Store, step: int) -> Manifest:
    where = f"Checkpoint {step} in {store}"
    with missing_is_damage(where):
        found = Manifest.parse(store.read(f"{folder_name(step)}/{manifest.NAME}"), where)
    if found.step != step:
        raise DamagedError(f"{where} is damaged: its manifest is that of step {found.step}.")
    return found


def find_checkpoints(store: Store) -> Store:
    """`store`, or the one inside it if it is a run's folder."""
    if "checkpoints" in store.names() and not store.steps():
        return store.below("checkpoints")
    return store


def manifests(store: Store, steps: Iterable[int] | None = None) -> dict[int, Manifest]:
    """The manifest of each checkpoint, by step, but for those that are damaged or just pruned."""

    def read(step: int) -> Manifest | None:
        with contextlib.suppress(DamagedError):
            return read_manifest(store, step)
        return None

    found = store.each(read, store.steps() if steps is None else steps)
    return {each.step: each for each in found if each}


def best_step(store: Store, ranking: dict[str, str] | None = None) -> int | None:
    """The best step by `ranking`, or else by the rule that the saver last recorded."""
    return best_among(manifests(store), ranking)


def best_among(saved: dict[int, Manifest], ranking: dict[str, str] | None = None) -> int | None:
    recorded = (found.ranking for found in reversed(saved.values()) if found.ranking)
    ranking = ranking or next(recorded, None)
    if not ranking:
        return None
    metrics = {step: found.metrics for step, found in saved.items()}
    return next(iter(rank(metrics, ranking["metric"], ranking["mode"])), None)


def choose(store: Store, step: Step, ranking: dict[str, str] | None = None) -> int:
    """The existing step that a number, "best" or None (the latest) stands for."""
    steps = store.steps()
    if not steps:
        require_unused(store)
        raise CheckpointError(f"There is no checkpoint in {store}.")
    if step is None:
        return steps[-1]
    if step == "best":
        if (best := best_step(store, ranking)) is None:
            raise CheckpointError(
                f"No checkpoint in {store} is ranked, so none is the best. Name a step. In "
                "Python, save with metrics and Keep(best=1, metric=...)."
            )
        return best
    if step not in steps:
        listed = ", ".join(map(str, steps[-20:]))
        raise CheckpointError(
            f"There is no checkpoint {step!r} in {store}. Use one of its steps: "
            f"{'..., ' * (len(steps) > 20)}{listed}."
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
    """The folders of checkpoints that were found damaged or were rolled back."""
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


@contextlib.contextmanager
def missing_is_damage(where: str) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError) as error:
        name = str(error.filename or error).rpartition("/")[2]
        raise DamagedError(f"{where} is damaged: a file is missing ({name}).") from error
