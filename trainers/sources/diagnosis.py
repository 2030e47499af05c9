"""Says why some data will not resume exactly, or has not, and what to do about it."""

import collections
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from trainers.sources.epochs import Epochs
from trainers.sources.reach import Reach

if TYPE_CHECKING:
    from trainers.sources.pipeline import Pipeline

CANNOT_GO_BACK = (
    "The run must go back to an earlier batch, but data is an iterator, which can be read only "
    "once. Start the program again. In Python, pass a function that makes a new iterator: "
    "data=lambda epoch: batches()."
)
IN_TURN = (
    "The PyDataset draws random numbers, so it is read in one thread, which keeps the run exact. "
    "With use_multiprocessing=True it is parallel and exact."
)
DISTURBED = "An evaluation or a hook has used part of it in the middle of an epoch."


def hazards(epochs: Epochs) -> Iterator[str]:
    """What can be told as soon as an epoch's first batch has been read."""
    yield from _races(epochs)
    if epochs.repeats_noise and not epochs.can_renew_noise:
        yield (
            "The data draws from tf.random in a map, and gets the same numbers in every epoch. "
            "Draw from a tf.random.Generator or a Keras layer there, or augment in the step."
        )


def _races(epochs: Epochs) -> Iterator[str]:
    """The reasons why even two unbroken runs differ."""
    if pipeline := epochs.pipeline:
        has_chance = pipeline.has_unseeded_noise and not epochs.can_renew_noise
        if has_chance or not all(stage.is_seeded for stage in pipeline.stages):
            yield (
                "The data shuffles or draws without a seed, in a pipeline that cannot be given "
                "one, so no two runs see the same batches. Call set_seed before making the data."
            )
        yield from _races_in(pipeline, python_draws=len(epochs.drawing) > len(pipeline.variables))


def _races_in(pipeline: "Pipeline", *, python_draws: bool) -> Iterator[str]:
    if _draws_in_two_threads(pipeline, python_draws):
        yield (
            "The data draws from one generator both before and after a prefetch or a parallel "
            "stage, so thread timing decides which map gets which numbers, and no two runs are "
            "the same. Give each map a generator of its own."
        )
    for stage in pipeline.stages:
        draws = stage.random_ops or stage.variables or (stage.runs_python and python_draws)
        if stage.is_parallel and draws:
            yield (
                "The data draws random numbers in a parallel map or interleave, so thread timing "
                "decides which example gets which, and no two runs are the same. Drop its "
                "num_parallel_calls, or augment in the step, which is parallel and exact."
            )
        elif stage.variables and stage.is_cut_off:
            yield (
                "The data draws from a generator ahead of a take() or zip(), so thread timing "
                "decides how far that gets in an epoch, and no two runs are the same. Make "
                "prefetch() the last stage."
            )
        if pipeline.gives_up_order(stage):
            yield (
                "The data has deterministic=False, so thread timing decides its order, and no two "
                "runs are the same. Remove that option."
            )


def _draws_in_two_threads(pipeline: "Pipeline", python_draws: bool) -> bool:
    from trainers.sources import tf_internals

    threads_of: dict[int | str, set[int]] = collections.defaultdict(set)
    for stage in pipeline.stages:
        for variable in stage.variables:
            threads_of[id(variable)].add(stage.thread)
        functions = tf_internals.stage_functions(stage.dataset)
        if python_draws and stage.runs_python and Reach(*functions).uses_global_generators:
            threads_of["global generators"].add(stage.thread)
    return any(len(threads) > 1 for threads in threads_of.values())


def reason_for_chance(epochs: Epochs) -> str | None:
    """Why the same data may well give other batches than before, if a reason is known."""
    if epochs.pipeline and epochs.pipeline.reads_variables and not epochs.pipeline.variables:
        return "It reads a variable, which may have changed since the epoch began."
    return next(_races(epochs), None)


def explain_difference(epochs: Epochs) -> str:
    """For batches whose fingerprints are not the saved ones."""
    if epochs.is_function or epochs.is_opaque or epochs.runs_python:
        return (
            "the data gives other batches than before. Its contents have changed, or its code "
            "depends on something that is not saved, such as a generator without a seed or a "
            "count that it keeps between epochs. Let each epoch depend only on its number, or "
            "give the loader state_dict and load_state_dict"
        )
    return "the data gives other batches than before"


def explain_length(was: float | None, now: float) -> str:
    return f"the data had {was:.0f} batches in an epoch, and now has {now:.0f}"


def explain_sizes(was: list[int], now: list[int]) -> str:
    before, after = (
        " and ".join(str(size) if size >= 0 else "uncounted" for size in sizes)
        for sizes in (was, now)
    )
    return f"the data was made from {before} elements, and is now made from {after}"


def explain_empty(data: Any, epoch: int) -> str:
    if epoch and isinstance(data, Iterator):
        return (
            f"data has no batches for epoch {epoch}, as an iterator can be read only once. "
            "In Python, pass a function that makes a new one: data=lambda epoch: batches()."
        )
    return f"data has no batches for epoch {epoch}. Is the batch larger than the data?"
