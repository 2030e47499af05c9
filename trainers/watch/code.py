"""Whose code a function or a class is, and which names a function uses."""

import ast
import functools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType

STEPKEEPER = {"checkpointing", "summaries", "trainers"}
LIBRARIES = STEPKEEPER | {
    *("flax", "grain", "jax", "keras", "optax", "tensorflow", "torch", "torchdata"),
    *("h5py", "numpy", "pandas", "PIL", "scipy", "sklearn"),
    *("IPython", "matplotlib", "mlflow", "optuna", "rich", "tensorboard", "tqdm", "wandb"),
}
"""Packages whose objects change inside without being the state of a run."""

_COLLECTING = ("add", "append", "extend")
_parse = functools.lru_cache(maxsize=4)(ast.parse)


def package_of(module: str | None) -> str:
    return (module or "").partition(".")[0]


def is_users(module: str | None) -> bool:
    """Whether a module is the user's code: any but Python's own and those of the `LIBRARIES`.

    Where the module lies says nothing, since the user's project may be installed like a library.
    """
    package = package_of(module)
    return package not in LIBRARIES and package not in sys.stdlib_module_names


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> frozenset[str]:
    """The globals, attributes and strings that a function, or one inside it, mentions."""
    strings = [text for text in code.co_consts if isinstance(text, str)]
    inner = [names_in(part) for part in code.co_consts if isinstance(part, CodeType)]
    return frozenset(code.co_names).union(strings, *inner)


@functools.lru_cache(maxsize=4096)
def reads(code: CodeType, path: str) -> bool:
    """Whether a function does more with a name, or a dotted path, than set it or append to it.

    No value can show this, so it goes by the function's source. Without that, it says yes.
    """
    try:
        nodes = ast.walk(_parse("".join(linecache.getlines(code.co_filename))))
    except SyntaxError:
        return True
    functions = [
        node
        for node in nodes
        if isinstance(node, ast.FunctionDef | ast.Lambda)
        and [*getattr(node, "decorator_list", ()), node][0].lineno == code.co_firstlineno
    ]
    paths = (f".{read}" for function in functions for read in _paths_read(function))
    return not functions or any(read.endswith(f".{path}") for read in paths)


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
