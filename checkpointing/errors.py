"""The errors of this package."""


class CheckpointError(RuntimeError):
    """A checkpoint could not be saved or restored."""


class MismatchError(CheckpointError):
    """A checkpoint does not fit the state that it was to be restored into."""


class DamagedError(CheckpointError):
    """A checkpoint is cut, altered or partly missing."""


class LockedError(CheckpointError):
    """Another manager saves into this folder."""
