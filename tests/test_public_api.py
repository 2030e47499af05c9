"""Released names, signatures and flags stay. `public_api.txt` may only gain lines.

`python -m tests.test_public_api` prints today's.
"""

import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

from trainers import cli, models

PINNED = Path(__file__).with_name("public_api.txt")


def parameters(name, function):
    """One line a parameter, so that adding one changes no other line."""
    yield name
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for position, p in enumerate(listed):
        if not p.name.startswith("_"):
            place = "keyword" if p.kind in (p.KEYWORD_ONLY, p.VAR_KEYWORD) else position
            yield f"{name}({place}: {p.replace(annotation=p.empty)})"


def python_api():
    for module in ("summaries", "checkpointing", "trainers", "trainers.testing"):
        package = importlib.import_module(module)
        for name in package.__all__:
            value, name = getattr(package, name), f"{module}.{name}"
            if not inspect.isclass(value):
                yield from parameters(name, value)
            elif issubclass(value, BaseException):
                yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
            else:
                yield from parameters(name, value)
                for attribute, member in inspect.getmembers(value):
                    if attribute.startswith("_") or attribute in dir(tuple):
                        continue
                    if inspect.isfunction(member):
                        yield from parameters(f"{name}.{attribute}", member)
                    else:
                        yield f"{name}.{attribute}"


def flags():
    commands = ["evaluate", "runs", "export", "plot", "benchmark resnet50"]
    commands += ["fork", "rewind", "diff", "thin", "status", "stop", "checkpoints export"]
    commands += [
        f"checkpoints {action}" for action in ("list", "show", "verify", "diff", "average")
    ]
    for command in [*commands, *(f"train {name}" for name in models.MODELS)]:
        with contextlib.redirect_stdout(shown := io.StringIO()), contextlib.suppress(SystemExit):
            cli.main([*command.split(), "--help"])
        found = re.findall(r"^. (--[\w-]+)", shown.getvalue(), re.MULTILINE)
        yield " ".join(["stepkeeper", command])
        yield from (f"stepkeeper {command} {flag}" for flag in found)


def test_nothing_released_has_changed_and_all_that_is_new_is_pinned():
    pinned, now = set(PINNED.read_text().splitlines()), {*python_api(), *flags()}

    assert sorted(pinned - now) == [], "These are released, and must keep working."
    assert sorted(now - pinned) == [], "Add these to public_api.txt, if users need them."


if __name__ == "__main__":
    print(*python_api(), *flags(), sep="\n")
