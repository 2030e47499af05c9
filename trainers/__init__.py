"""A training loop that resumes exactly, built on `summaries` and `checkpointing`."""

import importlib
from typing import TYPE_CHECKING, Any

from trainers.draws import restore_draws

if TYPE_CHECKING:
    from trainers.devices import default_device, gpu_count, image_layout
    from trainers.engine.replicas import replica_loss
    from trainers.errors import ChangedError, NonFiniteError, ResumeWarning, TrainingError
    from trainers.evaluator import Evaluator
    from trainers.fitting import fit
    from trainers.folders.fork import fork
    from trainers.gradient_norm import log_gradient_norm
    from trainers.hooks import EarlyStopping, ProfilerWindow, ReduceLROnPlateau, WeightHistograms
    from trainers.own.run import Run
    from trainers.report import Report
    from trainers.seeding import set_seed
    from trainers.sources.arrays import Arrays
    from trainers.trainer import Trainer

__all__ = [
    "Arrays",
    "ChangedError",
    "EarlyStopping",
    "Evaluator",
    "NonFiniteError",
    "ProfilerWindow",
    "ReduceLROnPlateau",
    "Report",
    "ResumeWarning",
    "Run",
    "Trainer",
    "TrainingError",
    "WeightHistograms",
    "default_device",
    "fit",
    "fork",
    "gpu_count",
    "image_layout",
    "log_gradient_norm",
    "replica_loss",
    "restore_draws",
    "set_seed",
]

_MODULES = {
    "devices": ("default_device", "gpu_count", "image_layout"),
    "engine.replicas": ("replica_loss",),
    "errors": ("ChangedError", "NonFiniteError", "ResumeWarning", "TrainingError"),
    "fitting": ("fit",),
    "folders.fork": ("fork",),
    "sources.arrays": ("Arrays",),
    "evaluator": ("Evaluator",),
    "gradient_norm": ("log_gradient_norm",),
    "hooks": ("EarlyStopping", "ProfilerWindow", "ReduceLROnPlateau", "WeightHistograms"),
    "own.run": ("Run",),
    "report": ("Report",),
    "seeding": ("set_seed",),
    "trainer": ("Trainer",),
}


def __getattr__(name: str) -> Any:
    # The command lives in this package and must be able to start without TensorFlow.
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
