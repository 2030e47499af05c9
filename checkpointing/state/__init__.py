"""Walks live objects, takes snapshots of them, and puts saved values back."""

from checkpointing.state.snapshot import Snapshot, components, find_variables, read  # noqa: F401
