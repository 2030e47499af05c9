"""How the conformance suite runs a model. Each model's test module has one, named CASE."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any


@dataclasses.dataclass(frozen=True)
class Case:
    config: dict[str, Any]
    """Settings that make the model tiny."""
    steps: int
    """How long it trains to show that it learns."""
    learned: Callable[[dict], bool]
    """Given `read_runs` of that run, whether it has learned."""
    tags: dict[str, str]
    """The promised tags, as "train/loss", and the kind of each."""
    predict: Callable[[Path], list[str]]
    """Given a scratch folder, the arguments for `stepkeeper predict RUN`."""
    prints: str
    """A pattern that its output must contain."""
