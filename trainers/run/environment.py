"""What outside any framework can change the last bits of a result."""

import functools
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

import numpy as np

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "TF_NUM_INTRAOP_THREADS", "TF_ENABLE_ONEDNN_OPTS")


def of_host() -> dict[str, Any]:
    return {
        "stepkeeper": _version(),
        "numpy": np.__version__,
        "processor": _processor(),
        "threads": len(os.sched_getaffinity(0))
        if hasattr(os, "sched_getaffinity")
        else os.cpu_count(),
        **{name: os.environ[name] for name in _THREAD_VARIABLES if name in os.environ},
    }


@functools.cache
def _version() -> str | None:
    installed = importlib.metadata.distributions(name="stepkeeper")  # Not in a bare checkout.
    return next((distribution.version for distribution in installed), None)


@functools.cache
def _processor() -> str:
    info = Path("/proc/cpuinfo")
    match = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return match[1] if match else platform.machine()
