"""Says what a folder of checkpoints holds."""

import contextlib
from dataclasses import dataclass, field
from typing import Literal

from checkpointing import catalog
from checkpointing.errors import CheckpointError, failing
from checkpointing.format.manifest import Manifest
from checkpointing.stores import Location, open_store
from checkpointing.stores.base import folder_name


@dataclass(frozen=True)
class Listed:
    """One checkpoint in a folder, as its manifest describes it.

    Attributes:
        location: Its own path or URL.
        status: "damaged" means that its manifest is; `Checkpoint.verify` checks the rest.
        step: None for one that was set aside, or that stock TensorFlow wrote.
        time: When it was saved, as Unix time.
        size: The bytes in its files, including those that it shares with other checkpoints.
        metrics: The metrics that were saved with it.
        best: Whether it ranks first.
    """

    location: str
    status: Literal["saved", "damaged", "set aside", "stock"]
    step: int | None = None
    time: float = 0.0
    size: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    best: bool = False


def list_checkpoints(directory: Location) -> list[Listed]:
    """The checkpoints in a folder, oldest first, followed by those set aside and stock ones.

    Args:
        directory: A run's folder or a folder of checkpoints, as a path or URL.

    Raises:
        CheckpointError: If there are none, with the reason.
    """
    with failing(f"Cannot read {directory}"):
        store = catalog.find_checkpoints(open_store(directory))
        if catalog.is_single(store):
            return [_listed(str(store), store.read_manifest("", str(store)), None)]
        manifests = catalog.survey(store)
        best, rows = catalog.best_step(manifests), []
        for step, manifest in manifests.items():
            location = f"{store}/{folder_name(step)}"
            rows.append(
                _listed(location, manifest, best) if manifest else Listed(location, "damaged", step)
            )
        rows += [Listed(f"{store}/{name}", "set aside") for name in catalog.set_aside(store)]
        rows += [Listed(f"{store}/{name}", "stock") for name in catalog.stock_prefixes(store)]
        if not rows:
            catalog.choose(store, None)  # raises, with the reason
        return rows


def recorded_ranking(directory: Location) -> catalog.Ranking | None:
    """The ranking that the newest checkpoint records, if there is a readable one."""
    with contextlib.suppress(CheckpointError, OSError):
        if steps := (store := open_store(directory)).steps():
            return catalog.read_manifest(store, steps[-1]).meant_ranking
    return None


def _listed(location: str, manifest: Manifest, best: int | None) -> Listed:
    step, size = manifest.step, sum(manifest.files.values())
    return Listed(location, "saved", step, manifest.time, size, manifest.metrics, step == best)
