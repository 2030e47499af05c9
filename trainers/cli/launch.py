"""The command's entry point, which first makes sure that the three packages are Stepkeeper's.

The wheel installs this file as `stepkeeper_launch.py`, where a user's own `trainers` cannot
hide it. So it imports nothing of the project until it has looked.
"""

import importlib.metadata
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

PACKAGES = ("trainers", "summaries", "checkpointing")


def main() -> int:
    for clash in clashes():
        print(f"stepkeeper: {clash}", file=sys.stderr)
        return 1
    from trainers import cli

    return cli.main()


def clashes() -> Iterator[str]:
    """A message for each package whose name something else has taken."""
    roots = [Path(entry).resolve() for entry in sys.path]
    home = next((root for root in roots if (root / "trainers/cli/terminal.py").is_file()), None)
    for name in PACKAGES if home else ():
        spec = importlib.util.find_spec(name)
        origin = Path(spec.origin).resolve() if spec and spec.origin else None
        other = next(iter(importlib.metadata.distributions(name=name)), None)
        if other and origin and origin.is_relative_to(Path(str(other.locate_file(""))).resolve()):
            yield (
                f"The installed project {name} {other.version} has taken the place of Stepkeeper's "
                f"package `{name}`. Run `pip uninstall {name}` and install Stepkeeper again, or "
                "give each its own environment."
            )
        elif origin and origin.parents[1] != home:
            yield (
                f"{origin.parent if origin.name == '__init__.py' else origin} hides Stepkeeper's "
                f"package `{name}`. Rename it, or take its folder off PYTHONPATH."
            )
