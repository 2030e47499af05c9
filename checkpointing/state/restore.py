"""Puts one checkpoint into a live state: all of it, or nothing."""

import contextlib
import copy
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import tensorflow as tf

from checkpointing import private
from checkpointing.checkpoint import Checkpoint
from checkpointing.errors import MismatchError, describe
from checkpointing.format import bundle, keys, values
from checkpointing.state.inventory import Inventory, State
from checkpointing.state.snapshot import assign

_LINES_SHOWN = 30


class Restoration:
    """A checkpoint that has been read and verified, and found to fit `state`.

    Making one raises DamagedError or MismatchError, and changes no value. `apply` does that.
    """

    def __init__(
        self,
        state: State,
        checkpoint: Checkpoint,
        *,
        only: list[str] | None,
        skip: list[str],
        with_writers: bool,
    ) -> None:
        assert checkpoint.manifest
        self._manifest, self._specs = checkpoint.manifest, checkpoint.specs
        self._only, self._skip, self._with_logs = only, skip, with_writers
        self._where, self._tensors = str(checkpoint), checkpoint.load()
        self._live = Inventory(state)
        if unbuilt := self._buildable_optimizers():
            self._check(ignore=list(unbuilt))
            for key, variables in unbuilt.items():
                private.build_optimizer(self._live.parts[key], variables)
            self._live = Inventory(state)
        self._check(ignore=[])

    def apply(self) -> None:
        documents = {key: self._manifest.objects[saved] for key, saved in self._objects().items()}
        put(self._live, self._variables(), documents, self._tensors)

    def _select(self, found: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
        if self._skip:
            found = [key for key in found if not keys.under(key, self._skip)]
        if self._only is None:
            return list(found)
        roots = keys.reachable(self._only, aliases)
        return [key for key in found if keys.under(key, roots)]

    def _pair(self, live: Iterable[str]) -> dict[str, str]:
        """For each selected live key, the key under which the checkpoint would have it."""
        chosen = self._select(live, self._live.aliases)
        return {key: keys.resolve(key, self._manifest.aliases) for key in chosen}

    def _variables(self) -> dict[str, str]:
        return self._pair(self._live.variables)

    def _objects(self) -> dict[str, str]:
        logs = self._live.writers
        others = [key for key in self._live.objects if key not in logs]
        return self._pair(others + sorted(logs) * self._with_logs)

    def _buildable_optimizers(self) -> dict[str, list[Any]]:
        """Optimizers that were built when saved and are not now, with the variables they had."""
        found = {}
        for key, saved in self._pair(self._live.unbuilt()).items():
            if isinstance(self._live.parts[key], keras.Optimizer):
                owners = self._manifest.optimizers.get(saved, [])
                live = [keys.resolve(owner or "", self._live.aliases) for owner in owners]
                if live and all(owner in self._live.variables for owner in live):
                    found[key] = [self._live.parts[owner] for owner in live]
        return found

    def _check(self, ignore: list[str]) -> None:
        manifest, live = self._manifest, self._live
        variables, objects = self._variables(), self._objects()
        saved_objects = [k for k in manifest.objects if self._with_logs or k not in manifest.logs]
        unexpected = {
            *self._select(filter(is_variable, self._specs), manifest.aliases),
        }.difference(variables.values())
        unexpected |= set(self._select(saved_objects, manifest.aliases)) - set(objects.values())

        problems = [
            (key, f"saved from a {manifest.classes[key]}, now a {name}")
            for key in self._select(live.classes, live.aliases)
            if manifest.classes.get(key, name := live.classes[key]) != name
        ]
        takers: dict[str, str] = {}
        for key, saved in variables.items():
            if saved not in self._specs:
                problems.append((key, "missing from the checkpoint"))
            elif takers.setdefault(saved, key) != key:
                problems.append((key, f"was shared with {takers[saved]}, and no longer is"))
            elif problem := misfit(self._specs[saved], live.variables[key]):
                problems.append((key, problem))
        problems += [
            (key, "missing from the checkpoint")
            for key, saved in objects.items()
            if saved not in manifest.objects
        ]
        extra = sorted(key for key in unexpected if not keys.under(key, ignore))
        problems += [(key, "unexpected, saved but not in this state") for key in extra]
        problems += [
            (prefix, "named in `only`, but no part of this state")
            for prefix in self._only or ()
            if keys.resolve(prefix, live.aliases) not in live.parts
            and not any(keys.under(key, [prefix]) for key in live.parts)
        ]
        if problems:
            remedy = "Use another folder, or warm_start(..., skip=[...]) to load the rest."
            raise mismatch(self._where, problems, how_to_build(live, extra) or remedy)


def put(
    live: Inventory,
    variables: Mapping[str, str],
    documents: Mapping[str, Any],
    tensors: Mapping[str, tf.Tensor],
) -> None:
    """Gives objects their `documents`, and `variables` the tensors that they map to."""
    # Objects go first, since only they can still refuse.
    with contextlib.ExitStack() as undo:
        for key, document in documents.items():
            item = live.objects[key]
            undo.callback(item.load_state_dict, copy.deepcopy(item.state_dict()))
            try:
                item.load_state_dict(values.decode(document, tensors))
            except Exception as error:
                raise MismatchError(
                    f"{key!r} refused its saved state, so nothing was restored: {describe(error)}",
                    [key],
                ) from error
        undo.pop_all()
    for key, saved in variables.items():
        copies = [tensors[saved]]
        while (name := f"{saved}{keys.REPLICA}{len(copies)}") in tensors:
            copies.append(tensors[name])
        assign(live.variables[key], copies)
    for key, part in live.parts.items():
        # This layer computes with copies of its variables.
        if isinstance(part, keras.layers.Normalization) and f"{key}/adapt_mean" in variables:
            part.finalize_state()


def mismatch(where: str, problems: list[tuple[str, str]], remedy: str) -> MismatchError:
    lines = [f"{key}: {problem}" for key, problem in problems[:_LINES_SHOWN]]
    if len(problems) > _LINES_SHOWN:
        lines.append(f"and {len(problems) - _LINES_SHOWN} more")
    listing = "".join(f"  {line}\n" for line in lines)
    return MismatchError(
        f"{where} does not fit this state; nothing was restored.\n{listing}{remedy}",
        dict(problems),
    )


def misfit(spec: bundle.Spec, variable: tf.Variable) -> str | None:
    """Why a stored tensor cannot be the value of `variable`, if it cannot."""
    if variable.shape != spec.shape and not variable.shape.is_compatible_with(spec.shape):
        return f"saved {spec.shape}, now {variable.shape}"
    if spec.dtype != variable.dtype:
        return f"saved as {spec.dtype.name}, now {variable.dtype.name}"
    return None


def how_to_build(live: Inventory, homeless: Iterable[str]) -> str | None:
    """The remedy, if some of these saved keys belong to a part that is not built yet."""
    homeless = list(homeless)
    for key in live.unbuilt():
        if any(keys.under(saved, [key]) for saved in homeless):
            is_optimizer = isinstance(live.parts[key], keras.Optimizer)
            how = "build(model.trainable_variables)" if is_optimizer else "build(input_shape)"
            if not is_optimizer:
                how += ", or call it on one batch,"
            return f"{key!r} is not built yet. Call its {how} before restoring."
    return None


def is_variable(key: str) -> bool:
    """False for further replicas' copies, and for the arrays of objects."""
    return keys.owner(key) == key
