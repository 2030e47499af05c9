"""Follows a saver from another process."""

import time
from collections.abc import Iterator

from checkpointing import catalog
from checkpointing.errors import failing
from checkpointing.stores import Location, open_store


def watch(
    directory: Location,
    *,
    after: int | None = None,
    timeout: float | None = None,
    poll_secs: float = 1.0,
) -> Iterator[int]:
    """Yields the step of each checkpoint in `directory`, and then of new ones as they appear.

    A step that is pruned before its turn is left out. The folder need not exist yet.

    Args:
        directory: A folder of checkpoints or a run's folder, as a path or URL.
        after: Leave out this step and those before it.
        timeout: Stop after waiting this many seconds for a new one. By default it never stops.
        poll_secs: The time between two looks.
    """
    store = open_store(directory)
    seen: set[int] = set()
    waiting_since = time.monotonic()
    while True:
        with failing(f"Cannot read {store}"):
            kept = catalog.find_checkpoints(store).steps()
        steps = {step for step in kept if after is None or step > after}
        seen &= steps  # a step that was rolled back is new when it is saved again
        if new := steps - seen:
            seen.add(min(new))
            yield min(new)
            waiting_since = time.monotonic()
        elif timeout is None:
            time.sleep(poll_secs)
        elif (left := waiting_since + timeout - time.monotonic()) > 0:
            time.sleep(min(poll_secs, left))
        else:
            return
