"""Tells whether a process is one rank of a job, and what the ranks must agree on at the start."""

import sys
from typing import Any

from trainers.own.ranks import Ranks
from trainers.run import naming
from trainers.run.run import Options
from trainers.seeding import global_generators
from trainers.sources.carried import get_states
from trainers.watch.values import fingerprint


def join(options: Options) -> Ranks:
    """Ranks that each have their own logdir, and nothing to train together with, stay apart."""
    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
        return Ranks()
    from trainers.own import ddp, torch_ranks

    ranks = torch_ranks.TorchRanks()
    name = options.family and repr(
        [options.family, naming.has_id(options.logdir) and options.config]
    )
    names = ranks.exchange(name)
    are_own = not any(names) or (all(names) and len(set(names)) == ranks.size)
    if are_own and not ranks.highest(ddp.is_in_use())[0]:
        ranks.leave()
        return Ranks()
    return ranks


def generators_apart(ranks: Ranks) -> list[bool]:
    """For each global generator, whether the script has the ranks draw different numbers."""
    if not ranks.has_peers:
        return []
    everyones = ranks.exchange([repr(fingerprint(x)) for x in get_states(global_generators())])
    return [len(set(states)) > 1 for states in zip(*everyones, strict=True)]


def environment_of_all(ranks: Ranks, own: dict[str, Any]) -> dict[str, Any]:
    """That of rank 0, and what another rank has otherwise."""
    first, *others = ranks.exchange(own)
    return first | {
        f"{name} of rank {rank}": value
        for rank, other in enumerate(others, 1)
        for name, value in other.items()
        if value != first.get(name)
    }
