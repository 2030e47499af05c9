"""The user's loop as code: its statement, the variables that it carries, and what it can reach."""

import ast
import copy
import functools
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from trainers.errors import TrainingError
from trainers.frameworks import is_a
from trainers.run.outside import may_be_state
from trainers.watch import frames, liveness
from trainers.watch.description import is_authored
from trainers.watch.generators import global_generators
from trainers.watch.outline import outline_of
from trainers.watch.places import Place, find
from trainers.watch.values import ABSENT

_COUNTING = {"zip", "islice", "chain", "batched", "pairwise", "accumulate", "list", "tuple"}
_METHODS = ("epochs", "steps", "batches")


class Script:
    """The outer `for` of a run, or a whole `with` block.

    Attributes:
        scope: The variables of its frame.
        function: The statement as a function, without its target.
        assigned: The variables that it assigns.
        carried: Those that it may read before it has assigned them.
        read_later: Those that the code below it, or a function beside it, reads.
    """

    def __init__(self, frame: FrameType, path: list[ast.AST] | None = None) -> None:
        self.frame, self.scope = frame, frames.Scope(frame)
        self._path = path = frames.path_to(frame) if path is None else path
        self._node: Any = path[-1] if path and isinstance(path[-1], ast.For | ast.With) else None
        statements = _without_target(self._node) if self._node else None
        inner = (x for x in ast.walk(path[0]) if x is not path[0]) if path else ()
        functions = (x for x in inner if isinstance(x, ast.FunctionDef | ast.Lambda))
        shared = set().union(*map(liveness.loaded, functions))
        self.function = frames.as_function(statements, self.scope, shared)
        self.assigned: set[str] = {*self.scope.own, *frame.f_code.co_names}
        self.carried: set[str] = set()
        self.read_later = self.assigned
        if statements and self._node:
            self.assigned = liveness.assigned(self._node)
            self.carried = liveness.exposed(statements)
            nodes = (x for x in ast.walk(path[0]) if isinstance(x, ast.stmt) and x is not path[0])
            last = self._node.end_lineno or 0
            later = (x for x in nodes if x.lineno > last or isinstance(x, ast.FunctionDef))
            self.read_later = set().union(*map(liveness.loaded, later))
            for name in self.assigned - self.carried:  # What it holds now is left over.
                self.scope.pop(name, None)

    def as_it_is_now(self) -> "Script":
        return Script(self.frame, self._path)

    def needed_at(self, frame: FrameType) -> set[str]:
        """The variables that a frame inside the loop may yet read before it sets them."""
        path = frames.path_to(frame)
        if frame is self.frame and self._node in path:
            path = path[path.index(self._node) :]
        return liveness.exposed(liveness.rest(path), path[-1]) if path else set()

    @property
    def assigned_in_order(self) -> list[str]:
        names = [x for x in ast.walk(self._node or ast.Pass()) if isinstance(x, ast.Name)]
        names.sort(key=lambda name: (name.lineno, name.col_offset))
        return [*(x.id for x in names if isinstance(x.ctx, ast.Store)), *sorted(self.assigned)]

    @functools.cached_property
    def exits(self) -> list[int]:
        """The lines of the statements that leave the loop and skip code that its end leads to.

        Raises:
            TrainingError: One of them lies where a finished run cannot go straight to it.
        """
        node, lines = self._node, []
        if not isinstance(node, ast.For):
            return []
        skips = any(not isinstance(x, ast.expr) for x in liveness.rest(self._path)[1:])
        for exit, is_plain in _exits(node.body):
            if node.orelse or (isinstance(exit, ast.Return) and (exit.value or skips)):
                has_numbers = all(_method(call) != "batches" for call in _calls(node.iter))
                if not (is_plain and has_numbers):
                    raise TrainingError(
                        f"Line {exit.lineno} leaves the loop in a way that a rerun cannot repeat.",
                        "Use break, without an else on the loop, and return after the loop.",
                    )
                lines.append(exit.lineno)
        return lines

    @functools.cached_property
    def draws(self) -> bool:
        """Whether its code calls functions of `random` or `np.random`."""
        return bool(global_generators(used_in=find(self.function)))

    def mentions(self, name: str) -> bool:
        """Whether its code, or a function of the user's that it can reach, has that name in it."""
        return any(name in place.names for place in find(self.function))

    @property
    def has_branched(self) -> bool:
        """Whether the loop has passed an `if` in this round. That may act only in some epochs."""
        before = (x for x in getattr(self._node, "body", ()) if x.end_lineno < self.frame.f_lineno)
        return any(isinstance(x, ast.If) for node in before for x in ast.walk(node))

    @property
    def data_names(self) -> set[str]:
        """The variables that are given to `run.batches`."""
        calls = (call for call in _calls(self._node) if call.args and _method(call) == "batches")
        return {call.args[0].id for call in calls if isinstance(call.args[0], ast.Name)}

    def places(self, more: Iterable[Any]) -> list[Place]:
        """What the loop's code can reach, and the code of `more` objects."""
        places = find(self.function, *more)
        samplers = [
            sampler.__iter__
            for loader in (x.get() for x in places if is_a(x.get(), "torch.utils.data.DataLoader"))
            for sampler in (loader.sampler, loader.batch_sampler)
            if is_authored(type(sampler).__module__)
        ]
        places = find(self.function, *more, *samplers) if samplers else places
        own = {x.name: x for x in places if self.is_variable(x) and x.name not in self.scope.own}
        for place in places:  # A global that a function uses too has been found twice.
            twin = None if place.owners or not place.set else own.get(place.name)
            if twin and twin is not place and twin.get() is place.get():
                twin.code, place.code = twin.code | place.code, frozenset()
        return [x for x in places if may_be_state(x) and (x.code or not x.set)]

    def is_variable(self, place: Place) -> bool:
        """Whether it is a variable that the loop's statement names."""
        return bool(not place.owners and place.set and self.function.__code__ in place.code)


def keep_names(places: list[Place], earlier: Mapping[str, str]) -> dict[str, str]:
    """Gives renamed variables the labels that they had. Returns `earlier` for the next start."""
    names: dict[str, str] = {}
    renamed = {}
    for place in (x for x in places if not x.owners and x.set):
        outlines = (x for x in map(outline_of, place.code) if place.name in x.names)
        keys = sorted(f"{outline.digest}/{outline.names.index(place.name)}" for outline in outlines)
        label = next((earlier[key] for key in keys if key in earlier), place.label)
        renamed[place.label] = label
        names |= dict.fromkeys(keys, label)
    for place in places:
        root = place.label.partition(".")[0].partition("[")[0]
        place.label = renamed.get(root, root) + place.label.removeprefix(root)
    return names


def can_skip_rounds(frame: FrameType) -> bool:
    """Whether the `for` that a frame is in would be right if its first rounds were left out."""
    path = frames.path_to(frame)
    if not frames.is_in_for(frame):
        return False
    items = path[-1].iter if path and isinstance(path[-1], ast.For) else None
    around = (call for call in _calls(items) if any(map(_method, _calls(call)[1:])))
    return not any(
        ast.unparse(x.func).rpartition(".")[2] in _COUNTING for x in around if not _method(x)
    )


def refuse_unless_plain(frame: FrameType, call: str) -> None:
    if not can_skip_rounds(frame):
        raise TrainingError(
            f"{call} must be the subject of a for statement, alone or in enumerate or tqdm. A "
            "comprehension, a list or a zip keeps a position that a restart could not put back."
        )


def local_place(scope: frames.Scope, name: str) -> Place:
    """For a variable of a function that the loop calls."""
    get = functools.partial(scope.get, name, ABSENT)
    code = frozenset([scope.frame.f_code])
    return Place(name, (), get, functools.partial(scope.__setitem__, name), code)


def _exits(
    statements: Iterable[ast.AST], is_plain: bool = True, may_break: bool = True
) -> Iterator[tuple[ast.Break | ast.Return, bool]]:
    """Those that leave a loop with this body, and whether each is inside nothing but `if`s."""
    for node in statements:
        if isinstance(node, ast.Return) or (may_break and isinstance(node, ast.Break)):
            yield node, is_plain
        elif not isinstance(node, ast.FunctionDef | ast.expr):
            is_loop = isinstance(node, ast.For | ast.While)
            inner = ast.iter_child_nodes(node)
            yield from _exits(
                inner, is_plain and isinstance(node, ast.If), may_break and not is_loop
            )


def _without_target(node: ast.For | ast.With) -> list[ast.stmt]:
    """A copy in which the outer loops go over their data alone."""
    node = copy.deepcopy(node)
    for loop in (x for x in ast.walk(node) if isinstance(x, ast.For)):
        calls = list(filter(_method, _calls(loop.iter)))
        if loop is node or (
            isinstance(node, ast.With) and any(_method(x) != "batches" or x.keywords for x in calls)
        ):
            data = [call.args[0] for call in calls if call.args and _method(call) == "batches"]
            loop.iter, loop.orelse = ast.List(data, ast.Load()), []
    return node.body if isinstance(node, ast.With) else [node]


def _calls(node: ast.AST | None) -> list[ast.Call]:
    return [x for x in ast.walk(node) if isinstance(x, ast.Call)] if node else []


def _method(call: ast.Call) -> str | None:
    is_ours = isinstance(call.func, ast.Attribute) and call.func.attr in _METHODS
    return getattr(call.func, "attr", None) if is_ours else None
