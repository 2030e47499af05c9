"""Small runs for the commands that read event files."""

from summaries import SummaryWriter


def write_run(folder, hparams, **parts):
    """Writes `part={tag: values}` at the steps 10, 20 and so on. The part `own` is the folder."""
    for part, curves in parts.items():
        with SummaryWriter(folder if part == "own" else folder / part) as writer:
            if hparams and part != "eval":
                writer.hparams(hparams)
            for tag, values in curves.items():
                for i, value in enumerate(values, 1):
                    writer.scalar(tag, value, step=10 * i)
