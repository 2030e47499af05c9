"""Reads and sets the variables of running code, and finds the statement that it is at."""

import ast
import copy
import ctypes
import dis
import functools
import gc
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType, GeneratorType
from typing import Any

from trainers.watch.code import is_users, names_in
from trainers.watch.outline import outline_of


class Scope(dict):
    """The variables that a frame can see. `get` and assignment are live, the rest a copy."""

    def __init__(self, frame: FrameType) -> None:
        super().__init__({**frame.f_globals, **frame.f_locals})
        code, self.frame = frame.f_code, frame
        self.own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}

    def get(self, name: str, default: Any = None) -> Any:
        return self._home(name).get(name, default)

    def __setitem__(self, name: str, value: Any) -> None:
        self._home(name)[name] = value
        if name in self.own and sys.version_info < (3, 13):  # From then on, it writes through.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))

    def _home(self, name: str) -> Any:
        variables = self.frame.f_locals
        is_module = not self.frame.f_code.co_flags & 1 and name not in self.frame.f_globals
        return (
            variables
            if name in self.own or name in variables or is_module
            else self.frame.f_globals
        )


def callers(frame: FrameType | None) -> Iterator[FrameType]:
    """The frames of the user's own code, from this one outwards."""
    while frame:
        if is_users(frame.f_globals.get("__name__")):
            yield frame
        frame = frame.f_back


def path_to(frame: FrameType) -> list[ast.AST]:
    """The nodes from a frame's function or module down to its statement. Empty without source."""
    code, line = frame.f_code, frame.f_lineno
    linecache.lazycache(code.co_filename, frame.f_globals)
    node = _parsed("".join(linecache.getlines(code.co_filename)))
    path: list[ast.AST] = []
    while node:
        is_entered = isinstance(node, ast.FunctionDef) and line >= node.body[0].lineno
        path = [node] if is_entered else [*path, node]
        inner = (
            x for x in ast.iter_child_nodes(node) if isinstance(x, ast.stmt | ast.ExceptHandler)
        )
        node = next((x for x in inner if x.lineno <= line <= (x.end_lineno or 0)), None)
        if isinstance(path[-1], ast.For | ast.With) and line == path[-1].lineno:
            break
    return path if len(path) > 1 else []


@functools.lru_cache(maxsize=32)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source)
    except SyntaxError:
        return None


def is_in_for(frame: FrameType) -> bool:
    """Whether a frame is taking the next item for a `for` statement, not a comprehension."""
    path, name = path_to(frame), frame.f_code.co_name
    is_statement = name == "<module>" or not name.startswith("<")
    return (
        is_statement
        and _operation(frame) == "FOR_ITER"
        and (not path or isinstance(path[-1], ast.For))
    )


def is_breaking(frame: FrameType) -> bool:
    """Whether a frame is dropping an iterator by `break` or `return`, and not for an error."""
    return _operation(frame).startswith("POP_")


def _operation(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    return dis.opname[code[at + 2 if dis.opname[code[at]] == "EXTENDED_ARG" else at]]


def jump(frame: FrameType, line: int) -> None:
    """Has a frame go to a line in place of its next one. Only a trace function may do that."""
    before = sys.gettrace(), frame.f_trace

    def trace(at: FrameType, event: str, _: Any) -> Any:
        if event != "line":
            return trace
        at.f_lineno, at.f_trace = line, before[1]  # type: ignore[misc]
        sys.settrace(before[0])
        return before[1]

    frame.f_trace = trace
    sys.settrace(lambda *_: None)


def advance_enumerates(count: int, driver: FrameType) -> None:
    """Adds to the count of each `enumerate` between the calling generator and a frame above it."""
    between, frame = set(), sys._getframe(1)
    while frame.f_back and frame is not driver:
        between.add(id(frame))  # A cycle through this frame would keep the `enumerate` alive.
        frame = frame.f_back
    for counter in (x for x in gc.get_objects() if type(x) is enumerate):
        items = counter.__reduce__()[1][0]
        if isinstance(items, GeneratorType) and id(items.gi_frame) in between:
            # Python has no way to set it. It is the first field of the object.
            ctypes.c_ssize_t.from_address(id(counter) + object.__basicsize__).value += count


def as_function(statements: list[ast.stmt] | None, scope: Scope, shared: set[str]) -> FunctionType:
    """Some statements of a frame as a function, which the Watch can look into. It is never called.

    Without their source, a function that names all that the frame does stands in for them.

    Args:
        shared: The variables that other functions may read.
    """
    code = scope.frame.f_code
    names = sorted(filter(str.isidentifier, scope.own | (names_in(code) & scope.keys())))
    stand_in = f"_ = {outline_of(code).digest!r}, [{', '.join(names)}]"
    tree = ast.Module(statements, []) if statements else ast.parse(stand_in)
    source = ast.unparse(ast.fix_missing_locations(_AtModuleLevel().visit(copy.deepcopy(tree))))
    return FunctionType(_compiled(source, tuple(sorted(shared))), scope, "loop")


@functools.lru_cache(maxsize=256)
def _compiled(source: str, shared: tuple[str, ...]) -> CodeType:
    """As a module's code, all its variables are looked up by name."""
    file = f"<loop {hash((source, shared))}>"
    function = ast.parse("def loop(): pass")
    function.body[0].body = [ast.Global([*shared])] * bool(shared) + ast.parse(source).body  # type: ignore[attr-defined]
    text = ast.unparse(function) + "\n"
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    return compile("\n" + source, file, "exec", dont_inherit=True)


class _AtModuleLevel(ast.NodeTransformer):
    """Replaces what may stand only in a function."""

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.FunctionDef() | ast.Lambda():
                return ast.Pass() if "nonlocal " in ast.unparse(node) else node
            case ast.Return(value):
                return ast.Expr(ast.List([value] if value else [], ast.Load()))
            case ast.Yield(value) | ast.YieldFrom(value):
                return value or ast.Constant(None)
            case ast.Global() | ast.Nonlocal():
                return ast.Pass()
        return self.generic_visit(node)
