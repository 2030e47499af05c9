"""Loads a part of a checkpoint on purpose."""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from checkpointing import catalog, saved, weights
from checkpointing.errors import CheckpointError, failing, mismatch
from checkpointing.format import dtypes, keys
from checkpointing.state import restore
from checkpointing.state.frameworks import adapter
from checkpointing.state.inventory import Inventory, State
from checkpointing.state.snapshot import capture
from checkpointing.stores import Location, Store

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5")
_REMEDY = "Correct `skip` and `rename`; `stepkeeper checkpoints show` lists the saved keys."


@dataclass(frozen=True)
class WarmStart:
    """What `warm_start` did.

    Attributes:
        loaded: For each key of the state that was set, the checkpoint's key that it came from.
        skipped: Keys of the state that were left alone because of `skip`.
        missing: Keys of the state that were left alone because the checkpoint lacks them.
        unused: Keys of the checkpoint that went nowhere.
    """

    loaded: dict[str, str]
    skipped: list[str]
    missing: list[str]
    unused: list[str]

    def __str__(self) -> str:
        counts = ", ".join(f"{len(found)} {name}" for name, found in vars(self).items())
        return "\n".join([counts, *(f"  missing: {key}" for key in self.missing)])


def warm_start(
    state: State,
    source: Location,
    step: catalog.Step = None,
    *,
    skip: str | Iterable[str] = (),
    rename: Mapping[str, str] | None = None,
    ema: bool = False,
) -> WarmStart:
    """Loads what `state` and a checkpoint have in common. Writers are left alone.

    It raises, and changes nothing, if a shape or dtype differs, a rule matches nothing, a part is
    not built yet, or nothing would be loaded.

    Args:
        state: A dict like that of a CheckpointManager.
        source: A folder of checkpoints, a run's folder, one checkpoint's folder, the folder or
            prefix of a stock TensorFlow checkpoint, or a `.keras`, `.weights.h5`, `.safetensors`
            or `.npz` file.
        step: A number or "best". By default the newest.
        skip: Key prefixes of `state` to leave alone.
        rename: From a key prefix in the checkpoint to that in `state`. The longest match counts.
        ema: Load the moving average that a Keras optimizer kept of each weight that has one.

    Example:
        >>> import numpy as np
        >>> np.savez("table.npz", vectors=np.ones(3))
        >>> print(warm_start({"words": np.zeros(3)}, "table.npz", rename={"vectors": "words"}))
        1 loaded, 0 skipped, 0 missing, 0 unused
    """
    live = Inventory(state)
    skip = [keys.resolve(prefix, live.aliases) for prefix in keys.prefixes(skip)]
    rules = {old.strip("/"): new.strip("/") for old, new in (rename or {}).items()}
    with failing(f"Cannot read {source}"):
        if file := saved.find_file(source, _KERAS_SUFFIXES, step):
            if ema or set(rules) - {""}:
                raise CheckpointError(
                    f"{source} is loaded by Keras, by the structure of the model, so it takes "
                    "neither ema=True nor other rules than rename={'': 'model'}."
                )
            return _from_keras_file(state, live, *file, skip, rules.get(""))
    return _Matching(state, live, saved.find(source, step), skip, rules).load(ema)


class _Matching:
    """Pairs the keys of a state with those of a checkpoint.

    The arrays of an object that holds weights, such as a PyTorch module, are paired one by one,
    under their flat names. So are those of any object if the checkpoint is only a list of tensors.
    Other objects get their whole saved state.
    """

    def __init__(
        self,
        state: State,
        live: Inventory,
        checkpoint: saved.Saved,
        skip: list[str],
        rules: dict[str, str],
    ) -> None:
        self._live, self._checkpoint, self._skip, self._rules = live, checkpoint, skip, rules
        objects = [key for key in live.objects if key not in live.writers]
        self._arrays: dict[str, np.ndarray] = {}
        self._piecewise = {
            key: capture(live, key, self._arrays)
            for key in objects
            if live.roles.get(key) == "weights" or not (checkpoint.is_ours or key in live.roles)
        }
        self._live_arrays = {keys.flat(key): key for key in self._arrays}
        self._whole = [key for key in objects if key not in self._piecewise]
        self._wanted = [*live.variables, *self._live_arrays, *self._whole]
        self._tensors = {keys.flat(k): k for k in checkpoint.specs if keys.REPLICA not in k}

        self._defaults: dict[str, str] = {}
        if not checkpoint.is_ours and len(state) == 1 and not self._tensors.keys() & self._wanted:
            # A file of one model's weights does not know the model's name in this state.
            self._defaults = {key: key.partition("/")[2] for key in self._wanted}
        if not checkpoint.is_ours and live.variables:
            # Stock keys follow TensorFlow's view of the objects, which differs from ours for Keras.
            graph = checkpoint.object_graph()
            self._defaults |= adapter("object_graph").match(state, live, graph)

    def load(self, ema: bool) -> WarmStart:
        checkpoint, live = self._checkpoint, self._live
        documents = checkpoint.manifest.objects
        skipped = [key for key in self._wanted if keys.under_name(key, self._skip)]
        sources = {
            k: self._source_of(k) for k in self._wanted if not keys.under_name(k, self._skip)
        }
        whole = {k: sources[k] for k in self._whole if sources.get(k) in documents}
        tensors = {
            key: self._tensors[old]
            for key, old in sources.items()
            if old in self._tensors and key not in self._whole
        }
        used = {*whole.values(), *map(keys.owner, tensors.values())}
        present = [*filter(keys.is_variable, checkpoint.specs), *documents]
        unused = sorted(set(present) - used)
        self._check(tensors, [*tensors, *whole], skipped, present, unused)
        if ema:
            averaged = weights.averages(checkpoint, tensors.values())
            tensors = {key: averaged.get(old, old) for key, old in tensors.items()}
            unused = sorted(set(unused) - set(averaged.values()) | set(averaged))

        needed = {*tensors.values(), *whole.values()}
        found = checkpoint.read(
            k for k in checkpoint.specs if k in needed or keys.owner(k) in needed
        )
        # An object's own copy of its arrays stands in for those that are not loaded.
        own = {f"/{key}": array for key, array in self._arrays.items()}
        pieces = {self._live_arrays[k]: old for k, old in tensors.items() if k in self._live_arrays}
        own |= {f"/{key}": found[old] for key, old in pieces.items()}
        states = {key: _moved(self._piecewise[key]) for key in map(keys.owner, pieces)}
        states |= {key: documents[old] for key, old in whole.items()}
        variables = {key: old for key, old in tensors.items() if key in live.variables}
        restore.put(live, variables, states, found | own)
        loaded = {key: keys.flat(old) for key, old in (tensors | whole).items()}
        return WarmStart(loaded, skipped, [key for key in sources if key not in loaded], unused)

    def _source_of(self, key: str) -> str:
        """The saved key that the rules send to `key`; empty if they send its namesake elsewhere."""
        default = self._defaults.get(key, key)
        source = _substitute(key, {new: old for old, new in self._rules.items()})
        source = source or ("" if _substitute(default, self._rules) else default)
        return keys.resolve(source, self._checkpoint.manifest.aliases)

    def _check(
        self,
        tensors: dict[str, str],
        loaded: list[str],
        skipped: list[str],
        present: list[str],
        unused: list[str],
    ) -> None:
        live, where = self._live, self._checkpoint.where
        renamed = [_substitute(key, self._rules) or key for key in unused]
        if not loaded and not self._checkpoint.is_ours:
            renamed += live.parts  # its keys need not say which part they are for
        homeless = [key for key in renamed if not keys.under_name(key, self._skip)]
        if remedy := restore.how_to_build(live, homeless):
            raise mismatch(where, [], remedy)
        problems = [(k, why) for k, old in tensors.items() if (why := self._misfit(k, old))]
        problems += _idle(self._skip, [*live.parts, *self._wanted, *present])
        problems += [
            (f"{old} -> {new}", "named in `rename`, but joins no saved key to one of this state")
            for old, new in self._rules.items()
            if not any(keys.under_name(key, [new]) for key in (*loaded, *skipped))
        ]
        if not loaded:
            sides = f"it has {_some(present)}; this state has {_some(self._wanted)}"
            problems.append(("no key in common", sides))
        if problems:
            raise mismatch(where, problems, _REMEDY)

    def _misfit(self, key: str, old: str) -> str | None:
        spec = self._checkpoint.specs[old]
        if key in self._live.variables:
            return adapter("tensorflow").misfit(spec, self._live.variables[key])
        now = dtypes.spec_of(self._arrays[self._live_arrays[key]])
        return None if spec == now else f"saved as {spec}, now {now}"


def _from_keras_file(
    state: State, live: Inventory, store: Store, name: str, skip: list[str], target: str | None
) -> WarmStart:
    files, where = adapter("keras_files"), str(store.below(name))
    model = files.choose_model(state, live, target, where)
    with tempfile.TemporaryDirectory(prefix="stepkeeper-") as local:
        store.fetch(name, Path(local, name))
        found = files.read(Path(local, name), live, model, bool(skip), where)
    skipped = [key for key in live.variables if keys.under(key, skip)]
    loaded = {key: key for key in found if not keys.under(key, skip)}
    problems = _idle(skip, list(live.parts)) + [
        (key, "missing from the file, or of another shape")
        for weight in live.parts[model].weights
        if (key := str(live.key_of(weight))) not in found and not keys.under(key, skip)
    ]
    if problems:
        raise mismatch(where, problems, "Name each layer that differs in `skip`.")
    restore.put(live, loaded, {}, {key: np.asarray(value) for key, value in found.items()})
    missing = [key for key in live.variables if key not in loaded and not keys.under(key, skip)]
    return WarmStart(loaded, skipped, missing, [])


def _idle(skip: list[str], found: list[str]) -> list[tuple[str, str]]:
    return [
        (prefix, "named in `skip`, but matches no key")
        for prefix in skip
        if not any(keys.under_name(key, [prefix]) for key in found)
    ]


def _moved(document: Any) -> Any:
    """The document with a slash before its arrays' keys, so that they meet no saved key."""
    if isinstance(document, dict):
        return {n: f"/{v}" if n == "$array" else _moved(v) for n, v in document.items()}
    return list(map(_moved, document)) if isinstance(document, list) else document


def _substitute(key: str, rules: Mapping[str, str]) -> str | None:
    """`key` with its longest prefix among `rules` replaced, or None if it has none."""
    for prefix in sorted(rules, key=len, reverse=True):
        if keys.under_name(key, [prefix]):
            rest = key.removeprefix(prefix)
            return (rules[prefix] + (rest if prefix else f"/{rest}")).lstrip("/.").rstrip("/")
    return None


def _some(found: list[str]) -> str:
    return ", ".join(found[:3]) + ", ..." * (len(found) > 3) or "none"
