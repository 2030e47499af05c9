"""Tells whether a dataset can be split by file and keep its rows, and makes each share's dataset.

That is so if each stage before `batch` treats an element by itself, whatever its place.
"""

import re
from collections.abc import Iterator

import tensorflow as tf

from trainers.seeding import borrowing, derive_seed
from trainers.sources import tf_internals
from trainers.sources.noise import seeded_map
from trainers.sources.pipeline import Stage, walk
from trainers.sources.tf_internals import argument

_Policy = tf.data.experimental.AutoShardPolicy
_READERS = {"TFRecord", "TextLine", "FixedLengthRecord"}
_MAPS = {"Map", "ParallelMap"}
_BATCHES = {"Batch", "ParallelBatch", "PaddedBatch"}
_LEFT_OUT = {"Repeat", "AssertCardinality"}
_ANYWHERE = {*_MAPS, "Repeat", "Shuffle", "Cache", "Prefetch", "Options", "Restructured"}
_BEFORE_BATCH = {*_ANYWHERE, *_READERS, *_LEFT_OUT, "Filter", "Unbatch"}
_BEFORE_BATCH |= {"FlatMap", "Interleave", "ParallelInterleave"}

_READS_A_FILE = re.compile("ReadFile|(TFRecord|TextLine|FixedLengthRecord|CSV)Dataset")
_OUTLASTS_AN_ELEMENT = re.compile("Iterator|Queue|LookupTable(Insert|Remove)|RepeatDataset")
_ROW_BY_ROW = {
    *("Placeholder", "Const", "Identity", "NoOp", "Cast", "AddV2", "Sub", "Mul", "RealDiv"),
    *("ParseExampleV2", "DecodeCSV", "DecodeRaw", "StringToNumber", "OneHot"),
}


def reads_files(data: object) -> bool:
    stages = _stages_of(data) if isinstance(data, tf.data.Dataset) else ()
    return any(stage.name in _READERS or _has_op(stage, _READS_A_FILE) for stage in stages)


class FileSplit:
    """A dataset that reads files. All but `obstacles` may be used only if there are none.

    Attributes:
        is_wanted: Its `auto_shard_policy` allows a split by file.
        is_demanded: That policy is `FILE`, by which the user vouches for the dataset's functions.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self.dataset = dataset
        self._source, *self._stages = reversed([*_stages_of(dataset)])
        policy = dataset.options().experimental_distribute.auto_shard_policy
        self.is_wanted = policy in (_Policy.AUTO, _Policy.FILE)
        self.is_demanded = policy == _Policy.FILE
        self._batch = next((x for x in reversed(self._stages) if x.name in _BATCHES), self._source)
        self._repeats = [stage for stage in self._stages if stage.name == "Repeat"]

    @property
    def files(self) -> list[tf.Tensor]:
        """The strings that the dataset starts from."""
        tensors = argument(self._source.dataset, "tensors") or ()
        return [x for x in tensors if x.dtype == tf.string and self._source.name == "TensorSlice"]

    @property
    def batch_size(self) -> int:
        return int(argument(self._batch.dataset, "batch_size"))

    @property
    def drops_remainder(self) -> bool:
        return bool(argument(self._batch.dataset, "drop_remainder"))

    @property
    def passes(self) -> int:
        """How often an epoch reads the files. Negative if it never ends."""
        return int(argument(self._repeats[0].dataset, "count")) if self._repeats else 1

    @property
    def joins_passes(self) -> bool:
        """Whether a batch may hold the end of one pass and the start of the next."""
        return bool(self._repeats) and self._is_before_batch(self._repeats[0])

    def obstacles(self, count: int) -> Iterator[str]:
        """Why it cannot be split into `count` shares."""
        if not self.files or self._batch is self._source:
            yield "it does not make batches from a list of files"
            return
        for stage in self._stages:
            if stage is not self._batch:
                yield from self._obstacles_in(stage)
        if min(len(self.files[0]), self.batch_size) < count:
            yield f"it has fewer than {count} files, or rows in a batch"
        if not all(map(_has_rows_of_one_shape, tf.nest.flatten(self.dataset.element_spec))):
            yield "its rows are not dense tensors of a known shape"

    def share(self, index: int, count: int, seed: int) -> tf.data.Dataset:
        """One pass over some of the files, to the last row, with shuffles and draws of its own.

        Raises `LookupError` if a stage cannot be made again.
        """
        dataset = self._source.dataset.shard(count, index)
        with borrowing((), seed):  # A stage takes in TensorFlow's global seed, which varies.
            for number, stage in enumerate(self._stages):
                # A share that repeated by itself would give its rows more often than a longer one.
                if stage.name not in _LEFT_OUT:
                    dataset = self._applied(stage, dataset, derive_seed(seed, number))
        return dataset

    def _applied(self, stage: Stage, source: tf.data.Dataset, seed: int) -> tf.data.Dataset:
        if stage.random_ops or stage.variables:
            if stage.name not in _MAPS or (seeded := seeded_map(stage, source, seed)) is None:
                raise LookupError(f"its {stage.name} stage keeps a state between elements")
            return seeded
        if stage.name in _READERS:  # Made anew, it would forget how many files it reads at once.
            reading = tf_internals.reading_of(stage.dataset)
            cycle = argument(reading, "cycle_length")
            return source.interleave(tf_internals.stage_callable(reading), cycle or 1, 1, cycle)
        changes: dict[str, int] = {"drop_remainder": False} if stage is self._batch else {}
        if stage.name == "Shuffle":
            changes["seed"] = derive_seed(seed, int(argument(stage.dataset, "seed2")))
        return tf_internals.with_arguments(stage.dataset, lambda _: source, **changes)

    def _obstacles_in(self, stage: Stage) -> Iterator[str]:
        is_before, its = self._is_before_batch(stage), f"its {stage.name} stage"
        if stage.name not in (_BEFORE_BATCH if is_before else _ANYWHERE):
            yield f"{its} would give other rows"
        if stage.name == "Repeat" and {"Repeat", "Cache"} & {*stage.later}:
            yield "it is repeated or cached after a repeat"
        if argument(stage.dataset, "filename"):
            yield "the workers would write to one cache file"
        read = {id(variable) for graph in stage.graphs for variable in graph.variables}
        if read - {*map(id, stage.variables)} or _has_op(stage, _OUTLASTS_AN_ELEMENT):
            yield f"{its} depends on more than its element"
        if stage.nodes and not is_before and self.drops_remainder:
            yield "a map after its batch() takes only full batches"
        mixes_rows = not is_before and {node.op for node in stage.nodes} - _ROW_BY_ROW
        if (stage.runs_python or mixes_rows) and not self.is_demanded:
            yield f"{its} may depend on other rows"

    def _is_before_batch(self, stage: Stage) -> bool:
        return len(stage.later) > len(self._batch.later)


def _stages_of(dataset: tf.data.Dataset, later: tuple[str, ...] = ()) -> Iterator[Stage]:
    """From the last to the first, with those that list a reader's files."""
    for part, after in walk(dataset, later):
        yield (stage := Stage(part, after))
        if stage.name in _READERS and not tf_internals.inputs(part):
            (paths,) = tf_internals.inputs(tf_internals.reading_of(part))
            yield from _stages_of(paths, (stage.name, *after))


def _has_op(stage: Stage, pattern: re.Pattern) -> bool:
    return any(pattern.search(node.op) for node in stage.nodes)


def _has_rows_of_one_shape(spec: tf.TypeSpec) -> bool:
    is_dense = isinstance(spec, tf.TensorSpec) and bool(spec.shape.rank)
    return is_dense and spec.shape[1:].is_fully_defined()
