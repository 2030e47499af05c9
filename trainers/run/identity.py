"""What a run computes, and how two starts of a script differ in that."""

import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from trainers.watch.description import ALWAYS, Description, Entry
from trainers.watch.digests import as_numpy, digest

STEP = "step/"
"""How the keys of the entries start that describe the step and the state."""

GRAPH = "graph"
"""The last part of the key of a graph's digest. That decides for all entries beside and below it.

Its text is two digests: of the conditions under which the graph was traced, and of the graph.
"""

_MOST_BYTES = 1 << 26
_WEIGHTS_READ = 4096


def measure(weight: Any) -> float:
    """One number for an array. Unlike a digest, it survives another processor's rounding."""
    flat = as_numpy(weight).reshape(-1)
    sample = flat[:: flat.size // _WEIGHTS_READ + 1].astype(np.float64)
    sample = sample[np.isfinite(sample)]
    return float(8 * np.linalg.norm(sample) + sample @ np.sin(np.arange(1, sample.size + 1) ** 2))


@dataclasses.dataclass(frozen=True)
class Start:
    """The weights that a run started from.

    Attributes:
        measures: The `measure` of each, by key.
        seeds: Those that the weights were drawn with. If two starts share none, chance chose them.
    """

    measures: dict[str, float] = dataclasses.field(default_factory=dict)
    seeds: list[int] = dataclasses.field(default_factory=list)

    def changed_keys(self, now: "Start", *, even_by_chance: bool) -> list[str]:
        if not even_by_chance and set(self.seeds).isdisjoint(now.seeds):
            return []
        pairs = ((key, old, now.measures.get(key, old)) for key, old in self.measures.items())
        return [key for key, old, new in pairs if abs(old - new) > 1e-5 * abs(old)]


@dataclasses.dataclass(frozen=True)
class Identity:
    """The program, the data and the starting weights of a run."""

    entries: Description = dataclasses.field(default_factory=dict)
    start: Start = dataclasses.field(default_factory=Start)

    @functools.cached_property
    def packed(self) -> np.ndarray:
        """As a record holds it. The description of a large model is long, and mostly repeats."""
        entries = dict(sorted(self.entries.items(), key=lambda item: item[0].split("/")))
        text = json.dumps([entries, self.start.measures, self.start.seeds])
        return np.frombuffer(zlib.compress(text.encode()), np.uint8)

    @classmethod
    def unpack(cls, packed: np.ndarray) -> Self:
        text = zlib.decompressobj().decompress(packed.tobytes(), _MOST_BYTES)
        entries, measures, seeds = json.loads(text)
        return cls({key: Entry(*entry) for key, entry in entries.items()}, Start(measures, seeds))

    @functools.cached_property
    def digest(self) -> str:
        """Leaves out what another version of a library may give otherwise."""
        entries = ((k, x) for k, x in self.entries.items() if not _is_graph(k))
        return digest(sorted((key, entry.text) for key, entry in entries if not entry.is_default))

    def differences(self, now: "Identity", *, same_libraries: bool = True) -> dict[str, str]:
        """By key, a phrase for each change from this identity to another, but for the weights.

        Args:
            same_libraries: If not, a library's classes may have gained or lost arguments.
        """
        old, new = self.entries, now.entries
        graphs = {
            key.removesuffix(GRAPH): old[key].text == new[key].text
            for key in filter(_is_graph, old.keys() & new.keys())
            if old[key].text.split()[0] == new[key].text.split()[0]
        }
        settled = tuple(scope for scope, is_same in graphs.items() if is_same)
        phrases = dict(_differences(old, new, settled, same_libraries))
        for scope in sorted(graphs.keys() - settled):
            if not any(f"{key}/".startswith(scope) for key in phrases):
                whole = new[scope + GRAPH].label.removesuffix(f": {GRAPH}")
                phrases[scope] = f"{whole} computes something else"
        return phrases


def _is_graph(key: str) -> bool:
    return key.endswith(f"/{GRAPH}")


def _differences(
    old: Description, new: Description, settled: tuple[str, ...], same_libraries: bool
) -> Iterator[tuple[str, str]]:
    """Yields the keys that differ, each with a phrase. A whole speaks for its parts."""
    told: tuple[str, ...] = ()
    for key, entry in (old | new).items():
        before, after = old.get(key), new.get(key)
        if (before and after and before.text == after.text) or _is_graph(key):
            continue
        is_always = before and after and entry.text.startswith(ALWAYS)
        if f"{key}/".startswith(told if is_always else told + settled):
            continue
        if all(side.is_default for side in (before, after) if side):
            continue
        told += (f"{key}/",)
        if before and after:
            is_shown = "#" not in (before.text[0], after.text[0])
            how = f"was {before.text}, and is now {after.text}" if is_shown else "has changed"
            yield key, f"{entry.label} {how}".replace("'", "")
        elif same_libraries or not key.rpartition("/")[2].startswith("."):
            yield key, f"{entry.label} is {'new' if after else 'gone'}"


def as_given(now: Description, left: Description, given: Description) -> Description:
    """A description without the changes that an earlier call has made by training.

    Args:
        left: The description at the end of that call.
        given: The same at its start.
    """
    edited = {key for key in now.keys() | left.keys() if now.get(key) != left.get(key)}
    stale = {key for key in given if _is_graph(key) and key not in left}
    stale = {key for key in stale if any(x.startswith(key.removesuffix(GRAPH)) for x in edited)}
    kept = {key: entry for key, entry in given.items() if key not in edited and key not in stale}
    return kept | {key: entry for key, entry in now.items() if key in edited}
