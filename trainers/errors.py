"""What the Trainer raises and warns of."""

from collections.abc import Iterable

from summaries import mask_urls


class TrainingError(RuntimeError):
    """The run cannot start or go on as it is. Its `str` is the problem, then the remedy.

    Attributes:
        problem: What went wrong.
        remedy: What to do about it; empty if the problem says all. A caller may replace it.
    """

    ag_pass_through = True  # Else AutoGraph would replace it with an error of its own.

    def __init__(self, problem: str = "", remedy: str = "") -> None:
        self.problem, self.remedy = mask_urls(problem), remedy
        super().__init__(self.problem)

    def __str__(self) -> str:
        space = "" if self.problem.endswith("\n") else " "
        return f"{self.problem}{space}{self.remedy}".rstrip()


class ChangedError(TrainingError):
    """The program, the data or a setting is not that of the run in `logdir`. Nothing was touched.

    Attributes:
        changes: A phrase for each difference.
    """

    def __init__(self, problem: str = "", remedy: str = "", changes: Iterable[str] = ()) -> None:
        super().__init__(problem, remedy)
        self.changes = list(map(mask_urls, changes))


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
    """Training goes on, but by chance or rounding a resumed run may differ from an unbroken one."""
