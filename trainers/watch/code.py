"""Whose code a function or a class is, and what a function's source says.

No value can show these things, so this is the one place that reads the user's source.
"""

import ast
import collections
import functools
import linecache
import re
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any

STEPKEEPER = {"checkpointing", "summaries", "trainers"}
REPORTERS = {
    *("aim", "clearml", "comet_ml", "IPython", "logging", "loguru", "matplotlib", "mlflow"),
    *("neptune", "optuna", "rich", "tensorboard", "tensorboardX", "tqdm", "wandb"),
    *("_pytest", "pytest"),
}
"""Packages that show, record or test a run, and take no part in it."""

LIBRARIES = {
    *(STEPKEEPER | REPORTERS) - sys.stdlib_module_names,
    *("flax", "grain", "jax", "keras", "optax", "tensorflow", "torch", "torchdata"),
    *("h5py", "numpy", "pandas", "PIL", "scipy", "sklearn"),
}
"""Packages whose objects change inside without being the state of a run."""

PATH = re.compile(r"(~|\.{0,2})/.|\w+://")
"""How a text starts that is surely a path."""

_COLLECTING = ("add", "append", "extend")
_ENDING = re.compile(r"os\.(kill|killpg|_exit|abort)|(sys\.)?exit|signal\.raise_signal")

Function = ast.FunctionDef | ast.Lambda


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_users(module: str | None) -> bool:
    """Whether a module is the user's code: any but Python's own and those of the `LIBRARIES`.

    Where the module lies says nothing, since the user's project may be installed like a library.
    """
    package = package_of(module)
    return package not in LIBRARIES and package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def is_users_code(code: CodeType) -> bool:
    return is_users(_modules_by_file(len(sys.modules)).get(code.co_filename, "__main__"))


@functools.lru_cache(maxsize=1)
def _modules_by_file(count: int) -> dict[str | None, str]:
    return {getattr(x, "__dict__", {}).get("__file__"): name for name, x in [*sys.modules.items()]}


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and strings that a function, or one inside it, mentions."""
    strings = [text for text in code.co_consts if isinstance(text, str)]
    inner = [names_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return frozenset(code.co_names).union(strings, *inner)


def source_of(code: CodeType) -> Function | None:
    """A function's syntax tree, unless its source is gone, as under `python -c`."""
    functions = _functions("".join(linecache.getlines(code.co_filename)))[code.co_firstlineno]
    if len(functions) > 1:  # Lambdas on one line. The innermost that holds all its code is meant.
        spans = [(a, c) for a, _, c, end in code.co_positions() if a and c is not None and end]
        functions = [f for f in functions if all(_holds(f, *span) for span in spans)] or functions
    return functions[-1] if functions else None


@functools.lru_cache(maxsize=32)
def _functions(source: str) -> dict[int, list[Function]]:
    by_line = collections.defaultdict(list)
    try:
        nodes = list(ast.walk(ast.parse(source)))
    except SyntaxError:
        nodes = []
    for node in nodes:
        if isinstance(node, Function):
            by_line[[*getattr(node, "decorator_list", ()), node][0].lineno].append(node)
    return by_line


def _holds(function: Function, line: int, column: int) -> bool:
    first = function.body if isinstance(function, ast.Lambda) else function.body[0]
    end = function.end_lineno or 0, function.end_col_offset or 0
    return (first.lineno, first.col_offset) <= (line, column) <= end


# What a function reads and changes.


def reads(code: CodeType, path: str) -> bool:
    """Whether a function does more with a name, or a dotted path, than set it or append to it."""
    function = source_of(code)
    return not function or any(read.endswith(f".{path}") for read in _all_read(function))


@functools.lru_cache(maxsize=4096)
def _all_read(function: Function) -> set[str]:
    return {f".{read}" for read in _paths_read(function)}


def mentions(code: CodeType, name: str) -> bool:
    """Whether a function has a use for a variable, other than to decide when to fail."""
    function = source_of(code)
    return not function or name in _names_outside_interrupts(function)


@functools.lru_cache(maxsize=4096)
def _names_outside_interrupts(node: ast.AST) -> set[str]:
    inner = (child for child in ast.iter_child_nodes(node) if not interrupts(child))
    own = {node.id} if isinstance(node, ast.Name) else set()
    return own.union(*map(_names_outside_interrupts.__wrapped__, inner))


def interrupts(node: Any) -> bool:
    """Whether a statement raises or ends the process, or is an `if` that leads only to that."""
    match node:
        case ast.If(_, body, []):
            return any(not isinstance(x, ast.If) and interrupts(x) for x in body)
        case ast.Expr(ast.Call(function)):
            return bool(_ENDING.fullmatch(ast.unparse(function)))
    return isinstance(node, ast.Raise)


def _paths_read(node: ast.AST) -> Iterator[str]:
    inner = list(ast.iter_child_nodes(node))
    match node:
        case ast.Name() | ast.Attribute():
            yield ast.unparse(node)
        case ast.Constant(str(text)):
            yield text
        case ast.Assign(value=value):
            inner = [value]
        case ast.Call(ast.Attribute(attr=method), arguments) if method in _COLLECTING:
            inner = [*arguments]
    for child in inner:
        yield from _paths_read(child)


def effects(code: CodeType) -> set[str]:
    """What a function assigns outside itself, as `self.model.rate`, and calls, as `x.stop()`."""
    if (function := source_of(code)) is None:
        return {f".{name}{end}" for name in names_in(code) for end in ("", "()")}
    paths = set()
    for node in ast.walk(function):
        match node:
            case ast.Global(names) | ast.Nonlocal(names):
                paths.update(names)
            case ast.Attribute(ctx=ast.Store()):
                paths.add(ast.unparse(node))
            case ast.Subscript(container, key, ast.Store()):
                paths.add(ast.unparse(container))
                paths.update([f".{key.value!s}"] if isinstance(key, ast.Constant) else [])
            case ast.Call(ast.Name("setattr"), [_, ast.Constant(name), _]):
                paths.add(f".{name!s}")
            case ast.Call(ast.Attribute(owner, method)):
                paths.add(f"{ast.unparse(owner)}.{method}()")
                paths.update([ast.unparse(owner)] if method in _COLLECTING else [])
    return paths


def returns_value(code: CodeType) -> bool:
    function = source_of(code)
    if isinstance(function, ast.Lambda):
        return not re.match(r"print\(|[\w.]+\.(append|update)\(", ast.unparse(function.body))
    return not function or any(isinstance(x, ast.Return) and x.value for x in ast.walk(function))


def branches_on(code: CodeType, name: str) -> bool:
    """Whether a function has an `if` that depends on a variable."""
    function = source_of(code)
    nodes = ast.walk(function) if function else ()
    tests = (node.test for node in nodes if isinstance(node, ast.If | ast.IfExp))
    return any(name in _paths_read(test) for test in tests)
