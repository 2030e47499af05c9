"""What the Trainer raises and warns of."""

from summaries import mask_urls


class TrainingError(RuntimeError):
    """The run cannot start or go on as it is. Its `str` is the problem, then the remedy.

    Attributes:
        problem: What went wrong.
        remedy: What to do about it; empty if the problem says all. A caller may replace it.
    """

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        self.problem, self.remedy = mask_urls(problem), remedy
        super().__init__(self.problem)

    def __str__(self) -> str:
        return f"{self.problem} {self.remedy}".rstrip()


class NonFiniteError(TrainingError):
    """The step returned NaN or infinity, or left it in the state.

    Attributes:
        step: The update that returned it, or after which the variable was checked.
        key: The name of the result, or the variable's key.
    """

    def __init__(self, message: str = "", step: int | None = None, key: str | None = None) -> None:
        super().__init__(message)
        self.step, self.key = step, key


class ResumeWarning(UserWarning):
    """Training goes on, but a restarted run may differ from one that was never stopped."""
