"""Loads a part of a checkpoint on purpose."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from checkpointing import catalog
from checkpointing.checkpoint import Checkpoint
from checkpointing.errors import failing
from checkpointing.format import keys
from checkpointing.state import object_graph, restore
from checkpointing.state.inventory import Inventory, State
from checkpointing.stores import Location


@dataclass(frozen=True)
class WarmStart:
    """What `warm_start` did.

    Attributes:
        loaded: for each key of the state that was set, the checkpoint's key that it came from.
        skipped: keys of the state that were left alone because of `skip`.
        missing: keys of the state that were left alone because the checkpoint lacks them.
        unused: keys of the checkpoint that went nowhere.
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
) -> WarmStart:
    """Loads what `state` and a checkpoint have in common. Writers are left alone.

    It raises, and changes nothing, if a shape or dtype differs, a rule matches nothing, a part is
    not built yet, or nothing would be loaded.

    Args:
        state: a dict like that of a CheckpointManager.
        source: a folder of checkpoints, a run's folder, one checkpoint's folder, or the folder or
            prefix of a stock TensorFlow checkpoint.
        step: a number or "best"; by default the latest.
        skip: key prefixes of `state` to leave alone.
        rename: from a key prefix in the checkpoint to that in `state`. The longest match counts.
    """
    live = Inventory(state)
    skip = [keys.resolve(prefix, live.aliases) for prefix in keys.prefixes(skip)]
    rules = {old.strip("/"): new.strip("/") for old, new in (rename or {}).items()}
    with failing(f"Cannot read {source}"):
        checkpoint = Checkpoint.open(source, step)
    manifest, specs = checkpoint.manifest, checkpoint.specs
    documents = manifest.objects if manifest else {}
    aliases = manifest.aliases if manifest else {}
    # Stock keys follow TensorFlow's view of the objects, which differs from ours for Keras.
    stock = {} if manifest else object_graph.match(state, live, checkpoint.object_graph())

    wanted = [*live.variables, *(key for key in live.objects if key not in live.writers)]
    skipped = [key for key in wanted if keys.under(key, skip)]
    sources = {
        key: keys.resolve(_source_of(key, stock.get(key, key), rules), aliases)
        for key in wanted
        if not keys.under(key, skip)
    }
    variables = {k: old for k, old in sources.items() if k in live.variables and old in specs}
    objects = {k: old for k, old in sources.items() if k in live.objects and old in documents}
    loaded = variables | objects
    saved = [*filter(restore.is_variable, specs), *documents]
    unused = sorted(set(saved) - set(loaded.values()))

    homeless = [key for key in _renamed(unused, rules) if not keys.under(key, skip)]
    if remedy := restore.how_to_build(live, homeless):
        raise restore.mismatch(checkpoint.where, [], remedy)
    problems = [
        (key, problem)
        for key, old in variables.items()
        if (problem := restore.misfit(specs[old], live.variables[key]))
    ]
    problems += [
        (prefix, "named in `skip`, but matches no key")
        for prefix in skip
        if not any(keys.under(key, [prefix]) for key in (*live.parts, *saved))
    ]
    problems += [
        (f"{old} -> {new}", "named in `rename`, but joins no saved key to one of this state")
        for old, new in rules.items()
        if not any(keys.under(key, [new]) for key in (*loaded, *skipped))
    ]
    if not loaded:
        problems.append(
            ("no key in common", f"it has {_some(saved)}; this state has {_some(wanted)}")
        )
    if problems:
        remedy = "Correct `skip` and `rename`; `stepkeeper checkpoints show` lists the saved keys."
        raise restore.mismatch(checkpoint.where, problems, remedy)

    used = set(loaded.values())
    tensors = checkpoint.reader.read(key for key in specs if key in used or keys.owner(key) in used)
    restore.put(live, variables, {k: documents[old] for k, old in objects.items()}, tensors)
    return WarmStart(loaded, skipped, [key for key in sources if key not in loaded], unused)


def _substitute(key: str, rules: Mapping[str, str]) -> str | None:
    """`key` with its longest prefix among `rules` replaced, or None if it has none."""
    for prefix in sorted(rules, key=len, reverse=True):
        if keys.under(key, [prefix]):
            return f"{rules[prefix]}/{key.removeprefix(prefix).lstrip('/')}".strip("/")
    return None


def _renamed(saved: Iterable[str], rules: Mapping[str, str]) -> list[str]:
    return [_substitute(key, rules) or key for key in saved]


def _source_of(key: str, default: str, rules: Mapping[str, str]) -> str:
    """The saved key that `rules` send to `key`; empty if they send its namesake elsewhere."""
    source = _substitute(key, {new: old for old, new in rules.items()})
    return source or ("" if _substitute(default, rules) else default)


def _some(found: list[str]) -> str:
    return ", ".join(found[:3]) + ", ..." * (len(found) > 3) or "none"
