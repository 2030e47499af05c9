"""An event file that holds only hparams, and can be replaced while a writer logs beside it."""

import hashlib
from typing import Any

from summaries import events
from summaries.encoders import hparams
from summaries.history import Header


def hparams_file(config: Any, suffix: str) -> tuple[str, bytes]:
    """Returns its name, which depends on `suffix` alone, and its content.

    The name sorts before every writer's files. TensorBoard shows the first hparams in a folder, and
    its Python loader stops following a file once there is a later one.
    """
    stream = hashlib.sha256(suffix.encode()).hexdigest()[:16]
    record = events.summary_record(hparams.hparams(hparams.TAG, config), step=0)
    name = f"events.out.tfevents.{0:010d}.{0:09d}.{stream}{suffix}"
    return name, Header(suffix, stream, 0).record() + record
