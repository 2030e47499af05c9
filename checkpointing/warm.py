"""Loads a part of a checkpoint on purpose."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from checkpointing import catalog, saved, weights
from checkpointing.errors import CheckpointError, MismatchError, failing, mismatch
from checkpointing.format import dtypes, keys
from checkpointing.state import restore
from checkpointing.state.frameworks import adapter
from checkpointing.state.inventory import Inventory, State
from checkpointing.state.kinds import is_array
from checkpointing.state.snapshot import capture
from checkpointing.stores import Location, Store, open_store

_KERAS_SUFFIXES = (".keras", ".h5", ".hdf5", ".weights.json")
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
        counts = ", ".join(f"{len(group)} {name}" for name, group in vars(self).items())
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
            prefix of a stock TensorFlow checkpoint, a `.safetensors` or `.npz` file, or what
            Keras's `save` or `save_weights` wrote.
        step: A number or "best". By default the newest.
        skip: Key prefixes of `state` to leave alone.
        rename: From a key prefix in the checkpoint to that in `state`. The longest match counts.
            `{"module.": ""}` strips a prefix.
        ema: Load the moving average that a Keras optimizer kept of each weight that has one.

    Example:
        >>> import numpy as np
        >>> np.savez("table.npz", vectors=np.ones(3))
        >>> print(warm_start({"words": np.zeros(3)}, "table.npz", rename={"vectors": "words"}))
        1 loaded, 0 skipped, 0 missing, 0 unused
    """
    live = Inventory(state)
    skip = [keys.resolve(prefix, live.aliases) for prefix in keys.prefixes(skip)]
    rules = {old.strip("/."): new.strip("/.") for old, new in (rename or {}).items()}
    with failing(f"Cannot read {source}"):
        if file := _find_keras_file(source, step):
            if ema or set(rules) - {""}:
                raise CheckpointError(
                    f"{source} is loaded by Keras, by the structure of the model, so it takes "
                    "neither ema=True nor other rules than rename={'': 'model'}."
                )
            return _from_keras_file(state, live, *file, skip, rules.get(""))

    @catalog.despite_pruning
    def load() -> WarmStart:
        return _Matching(state, live, saved.find(source, step), skip, rules).load(ema)

    return load()


class _Parameter(NamedTuple):
    """An entry of the `state_dict` of the PyTorch module at the key `module`."""

    module: str
    name: str
    value: Any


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
        self._modules = [key for key in objects if hasattr(live.parts[key], "named_buffers")]
        self._parameters = {
            keys.join(key, name): _Parameter(key, name, value)
            for key in self._modules
            for name, value in live.parts[key].state_dict().items()
        }
        objects = [key for key in objects if key not in self._modules]
        self._arrays: dict[str, np.ndarray] = {}
        self._piecewise = {
            key: capture(live, key, self._arrays, taking="views")
            for key in objects
            if live.roles.get(key) == "weights" or not (checkpoint.is_ours or key in live.roles)
        }
        self._live_arrays = {keys.flat(key): key for key in self._arrays}
        self._whole = [key for key in objects if key not in self._piecewise]
        self._wanted = [*live.variables, *self._parameters, *self._live_arrays, *self._whole]
        self._tensors = {keys.flat(k): k for k in checkpoint.specs if keys.REPLICA not in k}

        # A file of one model's weights does not know the model's name in this state.
        self._is_nameless = not checkpoint.is_ours and len(state) == 1
        self._used_rules: set[str] = set()
        self._defaults: dict[str, str] = {}
        if self._is_nameless and not self._tensors.keys() & self._wanted:
            self._defaults = {key: key.partition("/")[2] for key in self._wanted}
        if not checkpoint.is_ours and live.variables and (graph := checkpoint.object_graph()):
            # Stock keys follow TensorFlow's view of the objects, which differs from ours for Keras.
            self._defaults |= adapter("object_graph").match(state, live, graph)

        # A named layer in a list is looked for at the position that its namesake was saved at.
        reordered = Inventory(state, self._saved_labels)
        by_id = {id(part): key for key, part in reordered.parts.items()}
        self._moves = {key: by_id.get(id(part)) for key, part in live.parts.items()}
        self._doubts = reordered.doubts

    def load(self, ema: bool) -> WarmStart:
        checkpoint, live = self._checkpoint, self._live
        documents = checkpoint.manifest.objects
        sources = {key: self._source_of(self._in_saved_order(key)) for key in self._wanted}
        skipped = [key for key in self._wanted if keys.under_name(key, self._skip)]
        for key in skipped:
            del sources[key]
        whole = {k: sources[k] for k in self._whole if sources.get(k) in documents}
        tensors = {
            key: self._tensors[old]
            for key, old in sources.items()
            if old in self._tensors and key not in self._whole
        }
        used = {*whole.values(), *map(keys.owner, tensors.values())}
        present = [*filter(keys.is_variable, checkpoint.specs), *documents]
        unused = sorted(set(present) - used)
        self._check(tensors, [*tensors, *whole], present, unused)
        if ema:
            averaged = weights.averages(checkpoint, tensors.values())
            tensors = {key: averaged.get(old, old) for key, old in tensors.items()}
            unused = sorted(set(unused) - set(averaged.values()) | set(averaged))

        needed = {*tensors.values(), *whole.values()}
        arrays = checkpoint.read(
            k for k in checkpoint.specs if k in needed or keys.owner(k) in needed
        )
        ties = self._ties(tensors, arrays)
        # An object's own copy of its arrays stands in for those that are not loaded.
        own = {f"/{key}": array for key, array in self._arrays.items()}
        pieces = {self._live_arrays[k]: old for k, old in tensors.items() if k in self._live_arrays}
        own |= {f"/{key}": arrays[old] for key, old in pieces.items()}
        states = {key: _moved(self._piecewise[key]) for key in map(keys.owner, pieces)}
        states |= {key: documents[old] for key, old in whole.items()}
        variables = {key: old for key, old in tensors.items() if key in live.variables}
        with contextlib.ExitStack() as undo:
            for module in self._modules:
                self._load_module(module, tensors, arrays, undo)
            restore.put(live, variables, states, arrays | own)
            undo.pop_all()
        loaded = {key: keys.flat(old) for key, old in (tensors | ties | whole).items()}
        return WarmStart(
            loaded,
            [key for key in skipped if key not in loaded],
            [key for key in sources if key not in loaded],
            unused,
        )

    def _load_module(
        self,
        module: str,
        tensors: dict[str, str],
        arrays: dict[str, np.ndarray],
        undo: contextlib.ExitStack,
    ) -> None:
        """Sets only the saved entries, since any other might be tied to one and overwrite it."""
        before, after = {}, {}
        for key, (owner, name, value) in self._parameters.items():
            if owner == module and key in tensors:
                before[name] = value.to("cpu", copy=True)
                after[name] = adapter("torch").make(arrays[tensors[key]], {}, before[name], False)
        undo.callback(self._live.parts[module].load_state_dict, before, strict=False)
        self._live.parts[module].load_state_dict(after, strict=False)

    def _ties(self, tensors: dict[str, str], arrays: dict[str, np.ndarray]) -> dict[str, str]:
        """The saved key of each PyTorch weight that is set through another name for its memory."""
        by_memory: dict[tuple[int, int], dict[str, Any]] = {}
        for key, (_, _, value) in self._parameters.items():
            if is_array(value) and value.data_ptr():
                by_memory.setdefault((value.data_ptr(), value.nbytes), {})[key] = value.stride()
        ties: dict[str, str] = {}
        for strides in by_memory.values():
            given = [key for key in strides if key in tensors]
            ties |= {key: tensors[given[0]] for key in strides if given and key not in given}
            for first, key in itertools.pairwise(given):
                is_same = arrays[tensors[first]].tobytes() == arrays[tensors[key]].tobytes()
                if not is_same and strides[first] == strides[key]:  # else one is transposed
                    problem = f"is tied to {first}, but was saved with other values"
                    remedy = "Untie the two, or name the one to do without in `skip`."
                    raise mismatch(self._checkpoint.where, [(key, problem)], remedy)
        return ties

    def _saved_labels(self, key: str) -> dict[str, list[str]]:
        """The saved labels of the list at `key`; none if a rule pairs its items by position."""
        if any(new.startswith(f"{key}/") for new in self._rules.values()):
            return {}
        return self._checkpoint.manifest.labels.get(self._source_of(key), {})

    def _in_saved_order(self, key: str) -> str:
        """The key that a part would have if the lists around it were in their saved order."""
        parent, _, name = key.rpartition("/")
        return self._moves.get(key) or (f"{self._in_saved_order(parent)}/{name}" if parent else key)

    def _source_of(self, key: str) -> str:
        """The saved key that the rules send to `key`; empty if there is none for it to take."""
        manifest, rules = self._checkpoint.manifest, self._rules
        saved_keys = (self._tensors, manifest.objects, manifest.labels)
        part, _, inner = key.partition("/")
        for old, new in sorted(rules.items(), key=lambda rule: len(rule[1]), reverse=True):
            # What may precede `old` in the saved key, and the name that `new` may then start.
            readings = [("", key)]
            if self._is_nameless:
                readings.append(("", inner))
            if not new:
                readings.append((f"{part}/", inner))
            for before, name in readings:
                if not keys.under_name(name, [new]):
                    continue
                rest = name.removeprefix(new).lstrip("/.")
                for candidate in (separator.join(filter(None, (old, rest))) for separator in "/."):
                    source = keys.resolve(before + candidate, manifest.aliases)
                    is_saved = any(source in each for each in saved_keys)
                    if is_saved and _rule_for(candidate, rules) == old:
                        self._used_rules.add(old)
                        return source
        default = self._defaults.get(key, key)
        is_taken = keys.under_name(key, filter(None, rules.values()))
        if is_taken or _rule_for(default, rules) is not None:
            return ""
        return keys.resolve(default, manifest.aliases)

    def _check(
        self,
        tensors: dict[str, str],
        loaded: list[str],
        present: list[str],
        unused: list[str],
    ) -> None:
        live, where = self._live, self._checkpoint.where
        renamed = [_renamed(key, self._rules) for key in unused]
        if not loaded and not self._checkpoint.is_ours:
            renamed += live.parts  # its keys need not say which part they are for
        homeless = [key for key in renamed if not keys.under_name(key, self._skip)]
        if remedy := restore.how_to_build(live, homeless):
            raise mismatch(where, [], remedy)
        problems = [(k, why) for k, old in tensors.items() if (why := self._misfit(k, old))]
        problems += [
            (key, reason)
            for doubted, reason in self._doubts.items()
            for key in loaded
            if key not in live.random and keys.under(self._in_saved_order(key), [doubted])
        ]
        problems += _idle(self._skip, [*live.parts, *self._wanted, *present])
        problems += [
            (f"{old} -> {new}", "named in `rename`, but joins no saved key to one of this state")
            for old, new in self._rules.items()
            if old not in self._used_rules
        ]
        if not loaded:
            sides = f"it has {_some(present)}; this state has {_some(self._wanted)}"
            problems.append(("no key in common", sides))
        if problems:
            raise mismatch(where, problems, _REMEDY)

    def _misfit(self, key: str, old: str) -> str | None:
        spec = self._checkpoint.specs[old]
        if key in self._live.variables:
            return self._live.misfit(key, spec)
        if key in self._live_arrays:
            now = dtypes.spec_of(self._arrays[self._live_arrays[key]])
        elif is_array(value := self._parameters[key].value):
            now = dtypes.Spec(tuple(value.shape), str(value.dtype).removeprefix("torch."))
        else:
            return f"saved as {spec}, now a {type(value).__name__}"
        return None if spec == now else f"saved as {spec}, now {now}"


def _find_keras_file(source: Location, step: catalog.Step) -> tuple[Store, str | None] | None:
    """The folder and the name of a Keras file, or a model that Keras has saved unzipped."""
    store = open_store(source)
    with contextlib.suppress(NotADirectoryError):
        names = set(store.names())
        if "metadata.json" in names and names & {"model.weights.h5", "model.weights.json"}:
            return store, None
    return saved.find_file(source, _KERAS_SUFFIXES, step)


def _from_keras_file(
    state: State, live: Inventory, store: Store, name: str | None, skip: list[str], part: str | None
) -> WarmStart:
    files, where = adapter("keras_files"), str(store.below(name) if name else store)
    models = [key for key in ([part] if part else state) if files.is_model(live.parts.get(key))]
    if len(models) != 1:
        raise MismatchError(
            f"{where} holds one Keras model, and it is not clear which part of this state that is.",
            remedy="Name it with rename={'': 'model'}.",
        )
    if problems := _idle(skip, [*live.parts]):
        raise mismatch(where, problems, "Name each layer that differs in `skip`.")
    loaded = {key: key for key in files.load(store, name, live, models[0], skip, where)}
    rest = [
        k for k in (*live.variables, *live.objects) if k not in loaded and k not in live.writers
    ]
    skipped = [key for key in rest if keys.under(key, skip)]
    return WarmStart(loaded, skipped, [key for key in rest if not keys.under(key, skip)], [])


def _idle(skip: list[str], names: list[str]) -> list[tuple[str, str]]:
    return [
        (prefix, "named in `skip`, but matches no key")
        for prefix in skip
        if not any(keys.under_name(key, [prefix]) for key in names)
    ]


def _moved(document: Any) -> Any:
    """The document with a slash before its arrays' keys, so that they meet no saved key."""
    if isinstance(document, dict):
        return {n: f"/{v}" if n == "$array" else _moved(v) for n, v in document.items()}
    return list(map(_moved, document)) if isinstance(document, list) else document


def _rule_for(key: str, rules: Mapping[str, str]) -> str | None:
    """The longest prefix of a saved key that a rule renames."""
    return max((old for old in rules if keys.under_name(key, [old])), key=len, default=None)


def _renamed(key: str, rules: Mapping[str, str]) -> str:
    if (old := _rule_for(key, rules)) is None:
        return key
    return f"{rules[old]}/{key.removeprefix(old).lstrip('/.')}".strip("/")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + ", ..." * (len(names) > 3) or "none"
