"""The parts of one run, which the Trainer, its keeper and its reporter share."""

import collections
import contextlib
import os
from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from summaries import SummaryWriter
from trainers.console import Console
from trainers.feed import Feed
from trainers.folder import RunFolder
from trainers.interrupts import Interrupts
from trainers.ledger import Ledger
from trainers.placement import Placement
from trainers.report import Hook
from trainers.seeding import current_seed, derive_seed

OWN = "trainer"
"""The name under which the Trainer's own state is saved beside the user's."""


class Run:
    """Making one touches no file.

    Attributes:
        folder: Where the run is kept, if anywhere.
        own_folder: The same, but only for the process that writes there.
        state: All that a checkpoint holds.
    """

    def __init__(
        self,
        data: Any,
        state: Mapping[str, Any],
        hooks: Sequence[Hook],
        logdir: str | os.PathLike[str] | None,
        placement: Placement,
        quiet: bool,
    ) -> None:
        if not isinstance(state, Mapping):
            raise TypeError(f'state is a {type(state).__name__}; give a dict: {{"model": model}}.')
        if OWN in state:
            raise ValueError(f"The name {OWN!r} in state is the Trainer's own; choose another.")
        self.placement = placement
        self.seed = current_seed()
        self.feed = Feed(data, self.seed)
        self.ledger = Ledger()
        self.console = Console(quiet or not placement.is_chief)
        self.interrupts = Interrupts()
        self.folder = None if logdir is None else RunFolder(logdir)
        self.own_folder = self.folder if placement.is_chief else None
        self.writer = SummaryWriter(self.own_folder / "train" if self.own_folder else None)
        self.eval_writer = SummaryWriter(self.own_folder / "eval" if self.own_folder else None)
        with placement.scope():
            self.rng = tf.random.Generator.from_seed(derive_seed(self.seed, "rng"), alg="philox")
            self.step_tensor = tf.Variable(0, dtype=tf.int64, trainable=False, name="step")
        own = {
            "ledger": self.ledger,
            "rng": self.rng,
            "writer": self.writer,
            "eval_writer": self.eval_writer,
            "hooks": _with_state(hooks),
        }
        self.state = {**state, OWN: own}

    def abandoning(self) -> contextlib.AbstractContextManager:
        """Lets a signal cut short the code inside, unless peers would be left waiting."""
        alone = not self.placement.has_peers
        return self.interrupts.abandoning() if alone else contextlib.nullcontext()


def _with_state(hooks: Sequence[Hook]) -> dict[str, list[Hook]]:
    """By class, so that hooks without state can come and go between restarts."""
    found = collections.defaultdict(list)
    for hook in hooks:
        if hasattr(hook, "state_dict") or isinstance(hook, tf.Module):
            found[type(hook).__name__].append(hook)
    return dict(found)
