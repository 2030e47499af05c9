"""Pairs the items of a list with those that were saved, by the names that the user gave them.

A key holds an item's position. If the program has made its layers in another order, as it does when
it goes through a set, each takes the position that its namesake has in the checkpoint.
"""

import itertools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

_COUNTER = re.compile(r"_([0-9]+)")


class Label(NamedTuple):
    """What tells an item from the others in its list. Any field may be empty.

    Attributes:
        name: The name that the user gave it.
        context: A digest of the names inside it, and of those before it in a functional model.
        wiring: Like `context`, but it also depends on the order in which branches are joined.
    """

    name: str = ""
    context: str = ""
    wiring: str = ""


def positions(live: Sequence[Label], saved: Mapping[int, Label]) -> list[int]:
    """The saved position of each live item. Items that nothing identifies keep their order."""
    if _is_renumbered(live, saved):
        return list(range(len(live)))
    # A context may hold generated names, so contexts count only if all of them are still there.
    by_context = _contexts(live) == _contexts(list(saved.values()))

    def identity(label: Label) -> str:
        return label.name or (label.context if by_context else "")

    vacant: dict[str, deque[int]] = defaultdict(deque)
    for position, label in sorted(saved.items()):
        vacant[identity(label)].append(position)
    vacant.pop("", None)
    queues = (vacant[identity(label)] for label in live)
    paired = [queue.popleft() if queue else None for queue in queues]
    taken = set(paired)
    free = (position for position in itertools.count() if position not in taken)
    return [next(free) if position is None else position for position in paired]


def doubts(
    live: Sequence[Label], saved: Mapping[int, Label], order: list[int], shapes: Sequence[Hashable]
) -> dict[int, str]:
    """For each position in `order` whose saved state may not be its item's own, the reason.

    Args:
        live: The labels of the live items.
        saved: Those in the checkpoint, by position.
        order: What `positions` returned.
        shapes: For each live item, a value that is equal for items that could swap their state.
    """
    if _is_renumbered(live, saved):
        return {}
    pairs = [(label, saved.get(at, Label())) for label, at in zip(live, order, strict=True)]
    identities = [
        (now.name if now.name == then.name else "", now.context == then.context and now.context)
        for now, then in pairs
    ]
    twins = Counter(zip(identities, shapes, strict=True))
    has_moved = order != sorted(order)
    names = [label.name for _, label in sorted(saved.items()) if label.name]
    advice = f"make them in the saved order ({', '.join(names[:10])}{', ...' * (len(names) > 10)})"
    reasons = {}
    for at, (now, then), identity, shape in zip(order, pairs, identities, shapes, strict=True):
        if now.name and then.name and now.name != then.name:
            reasons[at] = f"saved from {then.name!r}, now {now.name!r}"
        elif now.context == then.context and now.wiring != then.wiring:
            reasons[at] = f"the layers that feed it are joined in another order; {advice}"
        elif has_moved and twins[identity, shape] > 1:
            reasons[at] = f"has no name of its own, and the layers around it have moved; {advice}"
    return reasons


def _contexts(labels: Sequence[Label]) -> Counter[str]:
    return Counter(label.context for label in labels if label.context and not label.name)


def _is_renumbered(live: Sequence[Label], saved: Mapping[int, Label]) -> bool:
    """Whether only counters have moved on, as in names made of a generated one: `block_7_dense`."""
    now = {position: label.name for position, label in enumerate(live) if label.name}
    then = {position: label.name for position, label in saved.items() if label.name}

    def ranked(names: dict[int, str]) -> list[tuple[str, int]]:
        counters = {at: list(map(int, _COUNTER.findall(name))) for at, name in names.items()}
        order = sorted((_COUNTER.sub("", names[at]), len(c), c, at) for at, c in counters.items())
        return [(stem, at) for stem, _, _, at in order]

    return set(now.values()) != set(then.values()) and ranked(now) == ranked(then)
