"""Writes and reads TensorBoard's event files, without importing TensorFlow."""

from summaries.copying import copy_run
from summaries.folders import Folder, open_folder
from summaries.index import DamageWarning
from summaries.masking import mask_urls
from summaries.reader import Run, Series, read_events, read_run, read_runs, to_frame
from summaries.thinning import thin_runs
from summaries.writer import SummaryWriter

__all__ = [
    "DamageWarning",
    "Folder",
    "Run",
    "Series",
    "SummaryWriter",
    "copy_run",
    "mask_urls",
    "open_folder",
    "read_events",
    "read_run",
    "read_runs",
    "thin_runs",
    "to_frame",
]
