"""Whether a function is still the same code, whatever its comments, names and reports."""

import ast
import copy
import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

from trainers.watch import liveness
from trainers.watch.code import PATH, interrupts, names_in, source_of

_REPORTING = re.compile(
    r"(tf\.|jax\.debug\.)?p?print|(.*\.)?(logg(ing|er)|warnings|summary|(eval_)?writer|wandb)\.\w+"
    r"|.*\.set_(postfix|description)\w*"
    r"|(time\.)?sleep"
)
_PURE = {"float", "int", "item", "len", "mean", "numpy", "perf_counter", "round", "sum", "time"}
_UNUSED_FIELDS = ("annotation", "ctx", "kind", "returns", "type_comment", "type_params")


class Outline(NamedTuple):
    """Code without its comments, layout, names of variables, and statements that only report.

    Attributes:
        names: Those of its variables, in the order in which it first uses them.
    """

    digest: str
    names: list[str]


def outline(nodes: Iterable[ast.AST]) -> Outline:
    numbers: dict[str, int] = {}
    text = repr(_plain(list(nodes), numbers))
    return Outline(hashlib.blake2b(text.encode(), digest_size=8).hexdigest(), list(numbers))


@functools.lru_cache(maxsize=1024)
def outline_of(code: CodeType) -> Outline:
    if function := source_of(code):
        body = [ast.Return(function.body)] if isinstance(function, ast.Lambda) else function.body
        return outline([function.args, *_without_report_values(body, code.co_cellvars)])
    inner = [outline_of(x).digest if isinstance(x, CodeType) else x for x in code.co_consts]
    constants = [ast.Constant(x) for x in [code.co_code, *inner] if not isinstance(x, frozenset)]
    return Outline(outline(constants).digest, [*code.co_freevars, *sorted(names_in(code))])


def _without_report_values(body: Sequence[ast.stmt], shared: Iterable[str]) -> list[ast.stmt]:
    """A copy without the assignments that only prepare a report, as `mean = total / count` may."""
    root = ast.Module(copy.deepcopy(list(body)), [])
    reports = set(filter(_only_reports, ast.walk(root)))
    shown: dict[ast.AST, set[str]] = {}
    for _, block in _blocks([root]):  # Takes the reports out, and notes what those after each show.
        names: set[str] = set()
        for node in block[::-1]:
            shown[node] = names
            if node in reports:
                names = names | liveness.loaded(node)
                block.remove(node)
    outer = {
        name for x in ast.walk(root) if isinstance(x, ast.Global | ast.Nonlocal) for name in x.names
    }
    outer |= {*shared}
    root.body = [node for node in root.body if not isinstance(node, ast.Global)]
    for path, block in _blocks([root]):
        for node in [x for x in block if isinstance(x, ast.Assign) and shown[x]][::-1]:
            names = liveness.assigned(node)
            is_plain = (
                not any(_has_effect(x) for x in ast.walk(node)) and names <= shown[node] - outer
            )
            if is_plain and names.isdisjoint(liveness.exposed(liveness.rest([*path, node])[1:])):
                block.remove(node)
    return root.body


def _blocks(path: list[ast.AST]) -> Iterator[tuple[list[ast.AST], list[Any]]]:
    """Each list of statements below a node, innermost first, with the path to its parent."""
    for name in ("body", "orelse"):
        if isinstance(block := getattr(path[-1], name, None), list):
            for node in list(block):
                yield from _blocks([*path, node])
            yield path, block


def _has_effect(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return ast.unparse(node.func).rpartition(".")[2] not in _PURE
    return isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.ctx, ast.Store)


def _plain(node: Any, numbers: dict[str, int]) -> Any:
    """A syntax tree as lists. Empty fields are left out, as new versions of Python add some."""
    match node:
        case list():
            return [_plain(item, numbers) for item in node if not _only_reports(item)]
        case ast.Call(ast.Name("tqdm") | ast.Attribute(attr="tqdm"), [items]):
            return _plain(items, numbers)
        case ast.Name(name) | ast.arg(name):
            return numbers.setdefault(name, len(numbers))
        case ast.Constant(value):
            return "a path" if isinstance(value, str) and PATH.match(value) else repr(value)
        case ast.AnnAssign(target, _, value) if value:
            return _plain(ast.Assign([target], value), numbers)
        case ast.FunctionDef(name, arguments, body, decorators):
            return [
                numbers.setdefault(name, len(numbers)),
                _plain([*decorators, arguments, *body], numbers),
            ]
        case ast.Global(names) | ast.Nonlocal(names):
            return [numbers.setdefault(name, len(numbers)) for name in names]
        case ast.AST():
            fields = [(k, v) for k, v in ast.iter_fields(node) if k not in _UNUSED_FIELDS]
            parts = [(name, _plain(value, numbers)) for name, value in fields]
            return [type(node).__name__, *(part for part in parts if part[1] not in (None, []))]
    return node


def _only_reports(node: Any) -> bool:
    match node:
        case _ if interrupts(node):
            return True
        case ast.Pass() | ast.Assert() | ast.Expr(ast.Constant()):
            return True
        case ast.Expr(ast.Call(function)):
            return bool(_REPORTING.fullmatch(ast.unparse(function)))
        case ast.If(_, body, orelse):
            return all(map(_only_reports, body + orelse))
    return False
