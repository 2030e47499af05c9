"""A base for sources that keep a position of their own around another source's."""

from typing import Any

from trainers.sources.base import Listener, Source


class Wrapper(Source):
    """Passes on to an inner source all that does not concern the position."""

    def __init__(self, inner: Source, listener: Listener) -> None:
        super().__init__(listener)
        self._inner = inner

    runs_python = property(lambda self: self._inner.runs_python)
    may_draw = property(lambda self: self._inner.may_draw)
    shared = property(lambda self: self._inner.shared)
    generators = property(lambda self: self._inner.generators)
    in_use = property(lambda self: self._inner.in_use)
    places = property(lambda self: self._inner.places)
    is_behind = property(lambda self: self._inner.is_behind)
    is_paused = property(lambda self: self._inner.is_paused)

    def take_turns(self) -> None:
        self._inner.take_turns()

    def skip_orders(self, count: int) -> None:
        self._inner.skip_orders(count)

    def disturb(self) -> None:
        self._inner.disturb()

    def verify(self) -> None:
        self._inner.verify()

    def pause(self) -> None:
        self._inner.pause()

    def example(self) -> Any:
        return self._inner.example()
