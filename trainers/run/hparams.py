"""Keeps a run's config where TensorBoard's HParams tab finds it.

TensorBoard lists each folder that has events, and pairs hparams only with the metrics in their own
folder or below. So they go beside the curves by which the run is judged.
"""

import hashlib
import itertools
import json
import posixpath
import re
from typing import Any

from summaries import Folder, open_folder, read_events
from summaries.internal import hparams_file

_NAME = re.compile(r"\.[0-9a-f]{16}\.config-[0-9a-f]{8}$")


def show(run: Folder, config: dict[str, Any], *, evaluates: bool) -> None:
    """Leaves one copy: in `eval/` if the run `evaluates` or has done so, or else in `train/`."""
    folders = {part: open_folder(run.address_to_write(part)) for part in ("train", "eval")}
    folders["."] = run  # Older runs have them there.
    files = {part: folder.event_files() for part, folder in folders.items()}
    stale = {(part, name) for part in files for name in files[part] if _NAME.search(name)}
    stale |= {(".", name) for name in files["."] if _is_of_format_1(run, name)}
    if config:
        digest = hashlib.sha256(json.dumps(config).encode()).hexdigest()
        name, content = hparams_file(config, f".config-{digest[:8]}")
        home = "eval" if evaluates or files["eval"] else "train"
        if name not in files[home]:
            folders[home].publish(name, [content])
        stale.discard((home, name))
    for part, name in sorted(stale):
        folders[part].remove(name)
        folders[part].sync("")


def _is_of_format_1(run: Folder, name: str) -> bool:
    """Such a file has no suffix to tell it by. It has our header, the hparams and nothing else."""
    events = list(itertools.islice(read_events(posixpath.join(run.address, name)), 3))
    tags = [[value.tag for value in event.summary.value] for event in events]
    is_old = events and events[0].source_metadata.writer.startswith('stepkeeper {"format": 1,')
    is_alone = tags == [[], ["_hparams_/session_start_info"]]
    return bool(is_old) and is_alone and run.exists("config.json")
