"""What the Trainer raises and warns of."""


class TrainingError(RuntimeError):
    """The run cannot start or go on as it is."""


class NonFiniteError(TrainingError):
    """The step returned NaN or infinity, or left it in a trainable variable.

    Attributes:
        step: The update that returned it, or after which the variable was checked.
        key: The name of the result, or the variable's key.
    """

    def __init__(self, message: str = "", step: int | None = None, key: str | None = None) -> None:
        super().__init__(message)
        self.step, self.key = step, key


class ResumeWarning(UserWarning):
    """Training goes on, but a restarted run may differ from one that was never stopped."""
