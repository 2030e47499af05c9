"""Keys: the paths, such as `model/head/kernel`, under which state is stored.

A segment that starts with a dot is the format's own, so it cannot collide with a user's name.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

REPLICA = "/.replica/"  # KEY/.replica/1 is the second replica's copy of a variable
ARRAYS = "/.state"  # KEY/.state/... are the arrays in an object's state_dict()


def join(parent: str, name: object) -> str:
    """The key of `parent`'s part `name`, which becomes exactly one segment."""
    segment = str(name)
    if "%" in segment or "/" in segment or segment[:1] == ".":
        segment = segment.replace("%", "%25").replace("/", "%2F")
        segment = "%2E" + segment[1:] if segment[0] == "." else segment
    return f"{parent}/{segment or '%'}" if parent else segment or "%"


def under(key: str, prefixes: Iterable[str]) -> bool:
    """Whether `key` is one of `prefixes` or lies below one."""
    return any(prefix in (key, "") or key.startswith(prefix + "/") for prefix in prefixes)


def under_name(name: str, prefixes: Iterable[str]) -> bool:
    """Like `under`, but a dot separates too, as in PyTorch's `model/head.weight`."""
    return any(p in (name, "") or name.startswith((p + "/", p + ".")) for p in prefixes)


def owner(key: str) -> str:
    """The key of the variable or object that a stored tensor belongs to."""
    return key.partition(REPLICA)[0].partition(ARRAYS)[0]


def is_variable(key: str) -> bool:
    """False for further replicas' copies, and for the arrays of objects."""
    return owner(key) == key


def flat(key: str) -> str:
    """The name of a stored tensor in a file of weights: `model/.state/bias` is `model/bias`."""
    return key.replace(ARRAYS, "", 1)


def prefixes(given: str | Iterable[str]) -> list[str]:
    """One prefix or several, as users write them."""
    return [prefix.strip("/") for prefix in ([given] if isinstance(given, str) else given)]


def resolve(key: str, aliases: Mapping[str, str]) -> str:
    """The one key under which something that is reachable by several paths is stored."""
    if not aliases:
        return key
    path = ""
    for segment in key.split("/"):
        path = f"{path}/{segment}" if path else segment
        path = aliases.get(path, path)
    return path


def reachable(roots: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
    """Prefixes that cover `roots` and whatever they share with other parts of the state."""
    covered = [resolve(root, aliases) for root in roots]
    for root in covered:  # grows while it is read
        for alias, target in aliases.items():
            if under(alias, [root]) and not under(target, covered):
                covered.append(target)
    return covered


class Selection(NamedTuple):
    """The prefixes to restore, which are all if `only` is None, and those to leave out."""

    only: list[str] | None
    skip: list[str]

    @classmethod
    def of(cls, only: str | Iterable[str] | None, skip: str | Iterable[str]) -> "Selection":
        """From prefixes as users write them."""
        return cls(None if only is None else prefixes(only), prefixes(skip))

    def among(self, keys: Iterable[str], aliases: Mapping[str, str]) -> list[str]:
        if self.skip:
            keys = [key for key in keys if not under(key, self.skip)]
        if self.only is None:
            return list(keys)
        roots = reachable(self.only, aliases)
        return [key for key in keys if under(key, roots)]
