import pytest


def in_all_modes(*names):
    """Parameters that end in a mode. The default tests take only those in graph mode."""
    return [pytest.param(x, marks=[pytest.mark.long] * (not x.endswith("graph"))) for x in names]
