"""Makes docs/api.md from the docstrings of the public names.

python -m scripts.api_reference
"""

import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
MODULES = ("trainers", "trainers.testing", "checkpointing", "summaries")
_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):\n", re.MULTILINE)
_INTRODUCTION = """# API reference

Every public name, with its docstring. The examples run as tests. To change this page, edit the
docstring and run `python -m scripts.api_reference`.
"""


def public_objects() -> Iterator[tuple[str, str, Any]]:
    """The module, the name and the value of each function, class and method."""
    for module in MODULES:
        package = importlib.import_module(module)
        for name in sorted(package.__all__, key=str.lower):
            yield module, name, (value := getattr(package, name))
            own = [c for c in getattr(value, "__mro__", ()) if c.__module__.startswith(MODULES)]
            members = {key: member for cls in own[::-1] for key, member in vars(cls).items()}
            for key, member in members.items():
                is_routine = inspect.isroutine(member)
                if key[0] != "_" and (is_routine or isinstance(member, property)):
                    yield module, f"{name}.{key}", getattr(value, key)


def render() -> str:
    parts, current = [_INTRODUCTION], None
    for module, name, value in public_objects():
        if module != current:
            parts.append(f"## `{(current := module)}`\n")
        if "." in name and not value.__doc__:
            continue
        parts.append(f"{'####' if '.' in name else '###'} {name}\n")
        if call := _call(name, value):
            parts.append(f"```py\n{call}\n```\n")
        parts.append(_markdown(inspect.getdoc(value) or ""))
    return "\n".join(parts)


def _call(name: str, value: Any) -> str | None:
    if isinstance(value, property):
        return None
    if inspect.isclass(value) and issubclass(value, BaseException):
        return f"class {name}({value.__base__.__name__})"
    signature = inspect.signature(value)
    shown = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self" and parameter.name[0] != "_"
    ]
    text = f"{name}{inspect.Signature(shown)}"
    return textwrap.fill(text, 96, subsequent_indent="    ", break_on_hyphens=False)


def _markdown(docstring: str) -> str:
    introduction, *rest = _SECTION.split(docstring)
    parts = [_prose(introduction)]
    for title, body in zip(rest[::2], map(textwrap.dedent, rest[1::2]), strict=True):
        if title in ("Args", "Attributes", "Raises"):
            items = re.sub(r"\n +", " ", body.strip())
            items = re.sub(r"^([\w*, ]+):", r"- `\1`:", items, flags=re.MULTILINE)
            parts.append(f"{title.replace('Args', 'Arguments')}:\n\n{items}")
        elif title.startswith("Example"):
            parts.append(_prose(body))
        else:
            parts.append(f"{title}: {body.strip()}")
    return "\n\n".join(filter(None, parts)) + "\n"


def _prose(text: str) -> str:
    """Fences each run of doctest lines."""
    return re.sub(
        r"^ *>>> .*(\n.+)*",
        lambda m: f"```pycon\n{textwrap.dedent(m[0])}\n```",
        text.strip("\n"),
        flags=re.MULTILINE,
    ).strip()


if __name__ == "__main__":
    PAGE.write_text(render())
