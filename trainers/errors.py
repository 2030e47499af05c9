"""What the Trainer raises and warns of."""


class TrainingError(RuntimeError):
    """The run cannot start or go on as it is."""


class NonFiniteError(TrainingError):
    """The step returned NaN or infinity, or left it in a trainable variable."""


class ResumeWarning(UserWarning):
    """Training goes on, but a restarted run may differ from one that was never stopped."""
