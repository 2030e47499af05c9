"""Which variables a loop carries: those that it may read before it assigns them."""

import ast
from collections.abc import Sequence

_INNER_SCOPES = (
    ast.Lambda,
    ast.FunctionDef,
    ast.ListComp,
    ast.SetComp,
    ast.DictComp,
    ast.GeneratorExp,
)


def exposed(statements: Sequence[ast.AST], certain: ast.AST | None = None) -> set[str]:
    """The names that some statements may read before they assign them.

    Args:
        certain: A `for` among them that is under way, and has at least one more round to go.
    """
    names: set[str] = set()

    def flow(block: Sequence[ast.AST], sure: set[str]) -> set[str]:
        for node in block:
            match node:
                case ast.If(test, body, orelse):
                    sure = flow([test], sure)
                    sure = flow(body, sure) & flow(orelse, sure)
                case ast.For(target, items, body, orelse):
                    after = flow([target, *body], sure if node is certain else flow([items], sure))
                    sure = after if node is certain or ".batches(" in ast.unparse(items) else sure
                    flow(orelse, sure)
                case ast.While(test, body, orelse):
                    flow([test, *body, *orelse], sure)
                case ast.With(items, body):
                    sure = flow([*items, *body], sure)
                case ast.Try(body, handlers, orelse, final):
                    ends = [flow(x.body, sure | {x.name or ""}) for x in handlers]
                    sure = flow(final, flow([*body, *orelse], sure).intersection(*ends))
                case _:
                    names.update(loaded(node) - sure)
                    sure = sure if isinstance(node, ast.Match) else sure | assigned(node)
        return sure

    flow(statements, set())
    return names


def loaded(node: ast.AST) -> set[str]:
    """The variables that a piece of code reads."""
    names = set().union(*map(loaded, ast.iter_child_nodes(node)))
    match node:
        case ast.Name(name, ast.Load()) | ast.AugAssign(ast.Name(name)):
            return names | {name}
        case _ if isinstance(node, _INNER_SCOPES):
            parameters = {x.arg for x in ast.walk(node) if isinstance(x, ast.arg)}
            return names - parameters.union(*map(assigned, ast.iter_child_nodes(node)))
    return names


def assigned(node: ast.AST) -> set[str]:
    """The variables that a piece of code may assign."""
    match node:
        case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
            return {name}
        case _ if isinstance(node, _INNER_SCOPES):
            return set()
    return set().union(*map(assigned, ast.iter_child_nodes(node)))


def rest(path: Sequence[ast.AST]) -> list[ast.AST]:
    """The statements that may run from the last node of a path on, within its first node."""
    statements = [path[-1]]
    for child, parent in zip(path[::-1], path[-2::-1], strict=False):
        for _, block in ast.iter_fields(parent):
            if isinstance(block, list) and child in block:
                statements += block[block.index(child) + 1 :]
        if isinstance(parent, ast.For):
            statements += [parent.target, *parent.body]
        elif isinstance(parent, ast.While):
            statements.append(parent)
    return statements
