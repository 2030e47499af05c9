"""Brings a loop of the user's own to where it goes on from, and saves it."""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from checkpointing import Checkpoint
from checkpointing.internal import (
    NEEDS_STEP,
    Inventory,
    differing_objects,
    digest_objects,
    join_key,
    load_objects,
)
from trainers.errors import TrainingError
from trainers.own import identify
from trainers.own.carried import Carried
from trainers.own.passes import Passes
from trainers.own.ranks import Ranks
from trainers.own.script import Script
from trainers.own.side import Side
from trainers.own.state import FOUND, State, non_finite, weights
from trainers.run import lineage, naming
from trainers.run.identity import Identity, as_given, measure
from trainers.run.record import OWN, WRITERS, Rank, Record
from trainers.run.run import Run
from trainers.run.settings import describe_values, is_rate
from trainers.run.stages import Change
from trainers.seeding import global_generators
from trainers.sources.carried import get_states, set_states

_NO_CHANGE = Change({"values": {}, "given": {}}, {})


class _Left(NamedTuple):
    """A loop's part of a `Leftover`: its settings before and after, and a failed one's weights."""

    given: dict[str, Any]
    settings: dict[str, Any]
    half_trained: dict[str, float] | None


class Keeper:
    """Starts one outer loop, and saves and restores all that it carries.

    Attributes:
        carried: The loop's values outside the state.
        pending: A checkpoint from the middle of an epoch. It is restored once the loop has come to
            its batches again, so that the code before those cannot spoil it.
        opening: The step of the checkpoint from the start of this epoch, if there is one.
        is_first_epoch: This epoch began with the state as the script had made it.
    """

    def __init__(
        self,
        run: Run,
        passes: Passes,
        state: State,
        sides: Sequence[Side],
        script: Script,
        ranks: Ranks,
    ) -> None:
        self._passes, self._ranks = passes, ranks
        self._run, self._state, self._sides, self._script = run, state, sides, script
        self.pending: Checkpoint | None = None
        self.opening: int | None = None
        self.is_first_epoch = True
        self._accepted: set[str] = set()
        self._new_settings: dict[str, tuple[Any, Any]] = {}

    def start(self, *, follows: bool) -> None:
        """Checks the loop against the run, and restores it.

        Args:
            follows: An earlier loop of this block has brought the state to the newest checkpoint.
        """
        run = self._run
        newest = run.checkpoints.open_newest()
        record = self._read(newest) if newest else None
        earlier = self._earlier_call()
        if record and newest:
            run.stages.edits, run.stages.previous = record.edits, record.target
            is_next = bool(earlier and earlier.finished and earlier.step == newest.step)
            if follows or (is_next and record.target != str(run.stages.target)):
                return self._begin_stage(None if follows else newest)
            run.is_past = run.has_passed_target(record.progress.step, record.position)
            if run.is_past and not (newest := run.end_of_stage()):
                raise run.beyond_target(record.progress.step)
            return self._resume(newest, self._read(newest) if run.is_past else record, earlier)
        if follows:  # The run has no folder.
            return self._begin_stage()
        self._describe({}, None)
        if earlier and earlier.more.half_trained and earlier.more.half_trained == self.telltale():
            raise TrainingError(
                "An earlier loop has left this model half trained, and there is no checkpoint to "
                "go back to. Make the model and its optimizer anew, as your script does."
            )
        return None

    def leave(self, *, finished: bool) -> None:
        """Notes how the loop leaves its objects, for a later one in this process."""
        run, state = self._run, self._state
        if (folder := run.checkpoints.folder) and not run.is_past:
            half_trained = self.telltale() if run.progress.step and not finished else None
            leftover = lineage.Leftover(
                objects=list(map(weakref.ref, state.holders())),
                folder=folder,
                identity=run.identity,
                left=identify.describe_loop(self._script.as_it_is_now(), state, self._sides),
                step=run.checkpoints.saved_step,
                finished=finished,
                more=_Left(self._given, self._settings(), half_trained),
            )
            lineage.leave(run.options.family, leftover)

    # Starting.

    def _read(self, checkpoint: Checkpoint) -> Record:
        if (record := Record.read(checkpoint)).own is None:
            raise TrainingError(
                f"{self._run.checkpoints.folder} holds a run of the Trainer or of fit.",
                "Use another logdir. warm_start loads its weights.",
            )
        return record

    def _earlier_call(self) -> lineage.Leftover | None:
        run = self._run
        earlier = lineage.earlier_call(run.options.family, self._state.holders(), every=True)
        if not (earlier and isinstance(earlier.more, _Left) and (folder := run.checkpoints.folder)):
            return None
        return earlier if earlier.folder.absolute == folder.absolute else None

    def _describe(self, names: Mapping[str, str], earlier: lineage.Leftover | None) -> None:
        run, state, sides = self._run, self._state, self._sides
        self.carried = Carried(self._script, state, sides, names)
        inventory = Inventory(state)
        self._given, self._was_non_finite = self._settings(), non_finite(inventory)
        if not run.checkpoints.folder:
            return
        entries = identify.describe_loop(self._script, state, sides)
        run.identity = Identity(
            entries, identify.start_of(inventory, sides, self._script.scope.values())
        )
        if earlier:  # What its training has changed is not the script's doing.
            entries = as_given(entries, earlier.left, earlier.identity.entries)
            run.identity, (given, left, _) = Identity(entries, earlier.identity.start), earlier.more
            self._given = {
                k: given.get(k, x) if x == left.get(k) else x for k, x in self._given.items()
            }

    def _begin_stage(self, of_other_block: Checkpoint | None = None) -> None:
        """The script goes on from its own last loop, and so means what it has changed."""
        run, earlier = self._run, self._run.identity
        if of_other_block:  # Only the position and the writers are restored.
            record = Record.read(of_other_block)
            earlier = record.identity or earlier
            self._go_to(record)
            self._state.found.clear()
            found = [join_key(OWN, name) for name in (record.own or {})["found"]]
            parts = {*self._state.given, *(record.own or {})["parts"]} - {OWN}
            run.checkpoints.restore(of_other_block, [*parts, *found])
        if run.stages.target.is_reached(run.progress.step, run.source):
            raise ValueError(
                f"This loop is for {run.stages.target}, and the loop before it has got that far. "
                "A target is a total for the whole run. Put run.batches inside run.epochs, or give "
                "a second loop the sum of both."
            )
        self._passes.forget_pass()
        run.stages.log(run.progress, _NO_CHANGE, "", follows=True)
        run.checkpoints.keep_as_end_of_stage()
        run.progress.stopped_by = None
        for key, value in earlier.start.measures.items():  # By these, `{id}` finds the run again.
            run.waypoints.add(key, value)
        self._describe({}, None)

    def _resume(
        self, checkpoint: Checkpoint, record: Record, earlier: lineage.Leftover | None
    ) -> None:
        run, ranks, old = self._run, self._ranks, record.identity or Identity()
        own = record.of_rank(ranks.rank).own
        self._describe(own["names"], earlier)
        has_steps = not (record.progress.stopped_by or run.is_past)
        has_steps &= not run.stages.target.is_reached(record.progress.step, record.position)
        same_libraries = run.has_libraries_of(record)
        changes = list(old.differences(run.identity, same_libraries=same_libraries).values())
        if (size := len(record.ranks) + 1) != ranks.size:
            changes.insert(0, f"the number of ranks was {size}, and is now {ranks.size}")
        folder = run.checkpoints.folder
        assert folder
        if keys := naming.other_weights(folder, old.start, run.identity.start, False):
            changes.append(
                f"the starting weights differ, in {keys[0]}"
                + f" and {len(keys) - 1} more" * (len(keys) > 1)
            )
        else:
            run.identity = dataclasses.replace(run.identity, start=old.start)
        seeds = own["scripts_seed"], self._passes.scripts_seed
        if seeds[0] != seeds[1] and not earlier and self._script.draws:
            changes.append(
                "the seed of NumPy, or what the script draws before its loop, has changed"
            )
        given = own["settings"]
        self._new_settings = {
            k: (given[k], x) for k, x in self._given.items() if given.get(k, x) != x
        }
        changes += [
            describe_values(given, {key: new}) + ", and no step remains" * is_rate(key)
            for key, (_, new) in self._new_settings.items()
            if not (has_steps and is_rate(key))
        ]
        run.admit(record, changes)

        self._go_to(record)
        self.opening, self.is_first_epoch = own["opening"], own["is_first_epoch"]
        if record.position.between_epochs:
            self.opening, self.is_first_epoch = checkpoint.step, False
        if record.position.between_epochs or not has_steps:
            self._load(checkpoint)
        else:
            self.pending = checkpoint
            if not self.is_first_epoch:
                opening = None if self.opening is None else run.checkpoints.open_at(self.opening)
                self._load(opening or checkpoint, writers=False)
        run.admission.keep()
        run.console.say_resumed(run.progress.step, run.source)
        new = {key: pair[1] for key, pair in self._new_settings.items()}
        if new:
            run.console.say(
                f"The program gives new values, which are used: {describe_values(given, new)}."
            )
        if not run.is_past:
            before = {"given": {key: [given[key]] for key in new}}
            run.stages.log(
                run.progress, Change(before, new), "; ".join(run.admission.allowed), follows=False
            )

    def _go_to(self, record: Record) -> None:
        self._run.go_to(record.progress, record.of_rank(self._ranks.rank).data)
        if len(record.ranks) + 1 != self._ranks.size:
            self._passes.inherit([record.data, *(x.data for x in record.ranks)], self._ranks)

    def finish_resume(self) -> None:
        """Restores the `pending` checkpoint."""
        assert self.pending
        self._load(self.pending)
        self.pending = None

    def go_back(self) -> None:
        """Undoes what the loop has done since the newest checkpoint."""
        self._new_settings = {}
        if checkpoint := self._run.checkpoints.open_newest():
            self._load(checkpoint)

    def _load(self, checkpoint: Checkpoint, *, writers: bool = True) -> None:
        run, state, record = self._run, self._state, Record.read(checkpoint)
        chiefs, rank = record.own or {}, record.of_rank(self._ranks.rank)
        own, is_new_rank = rank.own, self._ranks.rank > len(record.ranks)
        for side in self._sides:
            side.build(state, own["shapes"])
        inventory, busy = Inventory(state), {*map(id, run.source.shared)}
        held = [*inventory.parts.items(), *inventory.variables.items()]
        skip = [key for key, part in held if id(part) in busy] + [*WRITERS.values()] * (not writers)
        skip += [join_key(OWN, label) for label in state.found.keys() ^ own["found"]]
        if run.admission.permits:
            misfits = run.checkpoints.mismatches(checkpoint, skip)
            optimizers = [key for key, role in inventory.roles.items() if role == "optimizer"]
            skip += [x for x in optimizers if any(f"{key}/".startswith(f"{x}/") for key in misfits)]
            skip += [
                key
                for key in optimizers
                if own["optimizers"].get(key) != type(inventory.parts[key]).__name__
            ]
            skip += {*state} - {*own["parts"]} | {*own["parts"]} - {*state}
        if is_new_rank:  # It must not draw what another rank draws.
            skip += [key for key in inventory.random if key in rank.objects or not record.ranks]
        unshared = [join_key(OWN, label) for label in {*own["found"]} ^ {*chiefs["found"]}]
        unshared += {*own["parts"]} ^ {*chiefs["parts"]}
        self.carried.make_room(own["carried"])
        run.checkpoints.restore(checkpoint, skip + unshared)
        if rank.objects:
            load_objects(state, rank.objects, skip)
        self.carried.load_state_dict(own["carried"])
        set_states(global_generators(), [] if is_new_rank else own["generators"])
        for side in self._sides:
            side.finish_restore(own["shapes"])
            for key, (old, new) in self._new_settings.items():
                side.apply(Inventory(state), key, old, new)

    # Saving.

    def check(self) -> None:
        """Refuses a state that has gone bad."""
        self.carried.publish()
        if keys := [k for k in non_finite(Inventory(self._state)) if k not in self._was_non_finite]:
            step, key = self._run.progress.step, keys[0].removeprefix(f"{OWN}/{FOUND}")
            problem = f"{key} is not finite after step {step}, which was therefore not saved."
            raise self._run.non_finite(problem, step, key)

    def save(self, metrics: dict[str, float]) -> None:
        run, state = self._run, self._state
        carried = self.carried.state_dict()
        self.check()
        inventory = Inventory(state)
        if state.found.keys() - self._accepted:
            self._accepted |= state.found.keys()
            run.checkpoints.accept_new_parts()
        is_opened = not run.source.between_epochs and self._passes.needs_opening
        opening = self.opening if is_opened and not self.is_first_epoch else None
        common = {
            "seed": self._passes.seed,
            "apart": self._passes.apart,
            "shapes": {k: x for side in self._sides for k, x in side.shapes(inventory).items()},
            "opening": opening,
            "is_first_epoch": self.is_first_epoch,
        }
        own = {
            "scripts_seed": self._passes.scripts_seed,
            "carried": carried,
            "generators": [] if self._passes.draws else get_states(global_generators()),
            "names": self.carried.names,
            "parts": list(state),
            "found": list(state.found),
            "optimizers": {
                k: type(inventory.parts[k]).__name__
                for k, x in inventory.roles.items()
                if x == "optimizer"
            },
            "settings": self._given,
        }
        ranks = self._other_ranks(own) if self._ranks.has_peers else []
        self.note_weights()
        run.journal.note_save(run.progress.step, {})
        needs = {} if opening is None else {NEEDS_STEP: opening}
        run.save(metrics | needs, again=True, own=common | own, ranks=ranks)

    def _other_ranks(self, own: dict[str, Any]) -> list[Rank]:
        """Brings to the chief whatever the others do not have in common with it."""
        ranks, state = self._ranks, self._state
        digests = ranks.from_chief(digest_objects(state) if ranks.is_chief else {})
        objects = {} if ranks.is_chief else differing_objects(state, digests)
        rank = None if ranks.is_chief else Rank(self._passes.state_dict(), own, objects)
        return list(filter(None, ranks.to_chief(rank)))

    def note_weights(self) -> None:
        """For each moment at which the loop may have saved the weights, to load them later."""
        for key, value in self.telltale().items():
            self._run.waypoints.add(key, value)

    def telltale(self) -> dict[str, float]:
        """The `measure` of a small weight that training changes, by its key."""
        self.carried.publish()
        arrays = weights(Inventory(self._state), with_slots=False)
        key = min(
            arrays, key=lambda k: (len(arrays[k].shape) < 2, tuple(arrays[k].shape)), default=None
        )
        return {} if key is None else {key: measure(arrays[key])}

    @property
    def program(self) -> Any:
        """What the journal's results depend on, beside the run's identity."""
        return sorted(self._given.items())

    def _settings(self) -> dict[str, Any]:
        inventory = Inventory(self._state)
        return {key: x for side in self._sides for key, x in side.settings(inventory).items()}
