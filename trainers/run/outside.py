"""What the user's code changes outside the state: a counter, a buffer, an environment."""

import contextlib
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

from trainers.errors import TrainingError
from trainers.watch.code import mentions, reads
from trainers.watch.places import Place
from trainers.watch.values import ATOMS, CONTAINERS, contents, has_index, index_of
from trainers.watch.watch import Watch


class Outside:
    """Has a `Watch` for each piece of code, by name, so that one can come and go between restarts.

    Attributes:
        is_scratch: Tells the objects that need not be saved, such as the tensors of a trace.
    """

    def __init__(self) -> None:
        self._watches: dict[str, Watch] = {}
        self._code: dict[str, set[types.CodeType]] = {}
        self._iterators: dict[str, dict[str, Any]] = {}
        self.is_scratch: Callable[[Any], bool] = callable

    def follow(
        self,
        name: str,
        places: Iterable[Place],
        known: Collection[int],
        data: Iterable[Place] = (),
        *,
        matters: bool = True,
    ) -> None:
        """Watches the values in some places, from what they are now.

        Args:
            known: The ids of the objects that are saved elsewhere.
            data: The places that the data's own Python can reach.
            matters: The code does more than report, so what it loses would change the run.
        """
        places = list(filter(may_be_state, places))
        theirs = set(map(_handle, data))
        shared = {place.label for place in places if _handle(place) in theirs}
        self._code[name] = {code for place in places for code in place.code if matters}
        places = [place for place in places if place.label in shared or not is_log(place)]
        self._watches[name] = Watch(places, known=known, shared=shared)
        self._iterators[name] = {x.label: x.get() for x in places if matters and has_index(x.get())}

    def rebase(self) -> None:
        """Takes what has changed since the last look for the script's own doing, and no state."""
        for watch in self._watches.values():
            watch.rebase()

    def __contains__(self, name: str) -> bool:
        return name in self._watches

    def has_changed(self, name: str) -> bool:
        return name in self._watches and bool(self._watches[name].changed)

    @property
    def steers_data(self) -> bool:
        """Whether the code has changed a value that the data reads, as a curriculum does."""
        return any(watch.has_changed_shared for watch in self._watches.values())

    @property
    def can_go_back(self) -> bool:
        return all(watch.can_go_back for watch in self._watches.values())

    def watching(self, name: str) -> contextlib.AbstractContextManager:
        watch = self._watches.get(name)
        return watch.watching() if watch else contextlib.nullcontext()

    @contextlib.contextmanager
    def ignoring(self) -> Iterator[None]:
        """For code that each attempt runs for itself, such as a trace."""
        self.notice()
        yield
        self.rebase()

    def notice(self) -> None:
        for watch in self._watches.values():
            watch.notice()

    def state_dict(self, known: Collection[int]) -> dict[str, Any]:
        """Copies what has changed, but for the objects that are `known`.

        Raises:
            TrainingError: A value has changed, and cannot be saved.
        """
        saved: dict[str, Any] = {}
        for name, watch in self._watches.items():
            watch.notice()
            state = watch.state_dict(known)
            if lost := state.pop("lost"):
                values = watch.values()
                lost = [x for x in lost if not self._is_harmless(values[x], known)]
                refuse_lost(name, lost, self._code[name])
            state["indices"] = {k: index_of(x) for k, x in self._iterators[name].items()}
            saved |= {name: state} if any(state.values()) else {}
        return saved

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """A value that `saved` lacks goes back to what the program had made, if it is small."""
        for name, watch in self._watches.items():
            watch.notice()
            watch.load_state_dict(state := saved.get(name, {}))
            for label, iterator in self._iterators[name].items():
                iterator.__setstate__(state.get("indices", {}).get(label, index_of(iterator)))

    def _is_harmless(self, value: Any, known: Collection[int]) -> bool:
        return any(id(x) in known or self.is_scratch(x) for x in contents(value, quick=True))


def may_be_state(place: Place) -> bool:
    """A flag with which code fails only once must not be put back for the retry."""
    is_variable = not place.owners and place.set and place.code
    is_used = not is_variable or any(mentions(code, place.name) for code in place.code)
    return is_used and not isinstance(place.get(), types.ModuleType | type)


def is_log(place: Place) -> bool:
    """Whether it is a container that the code only adds to."""
    return isinstance(place.get(), CONTAINERS) and bool(place.code) and not place.is_read()


def refuse_lost(who: str, labels: list[str], code: Collection[types.CodeType]) -> None:
    """Raises if some of the `code` reads one of these values, which cannot be saved."""
    names = {label: label.rpartition(".")[2].rstrip("'") for label in labels}
    if labels := [label for label in labels if any(reads(x, names[label]) for x in code)]:
        raise TrainingError(
            f"{who} changes {', '.join(labels)}, which no checkpoint can hold.",
            "Keep numbers, arrays, containers and objects of your own there, or give the object "
            "state_dict and load_state_dict.",
        )


def _handle(place: Place) -> object:
    """What tells a place in two walks. Equal numbers may be one object, so those go by name."""
    return place.name if isinstance(value := place.get(), ATOMS) else id(value)
