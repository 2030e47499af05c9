"""Refuses state of which each rank has only a part, since a checkpoint cannot hold it yet."""

from collections.abc import Mapping
from typing import Any

from trainers.errors import TrainingError
from trainers.frameworks import is_a, leaves

_KINDS = {"DTensor", "ShardedTensor", "FullyShardedDataParallel", "ZeroRedundancyOptimizer"}


def refuse_sharded(values: Mapping[str, Any]) -> None:
    for name, value in values.items():
        for part in (x for _, leaf in leaves(value) for x in _parts(leaf)):
            if kind := _sharded_kind(part):
                raise TrainingError(
                    f"{name} is sharded over the ranks (it holds a {kind}), and Run cannot save "
                    "such state.",
                    "Keep the whole model and optimizer on each rank, as DistributedDataParallel "
                    "does, or save them with your framework's own distributed checkpoints.",
                )


def _parts(value: Any) -> list[Any]:
    if is_a(value, "torch.nn.Module"):
        return [*value.modules(), *value.parameters(), *value.buffers()]
    return [value]


def _sharded_kind(value: Any) -> str | None:
    if is_a(value, "jax.Array"):
        return None if value.is_fully_addressable else "JAX array that spans several hosts"
    # By name, since importing these classes takes a second.
    bases = (x for x in type(value).__mro__ if x.__module__.startswith("torch.distributed"))
    return next((base.__name__ for base in bases if base.__name__ in _KINDS), None)
