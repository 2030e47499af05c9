"""Data as people write it. Each job is a function that makes some, and what is expected of it.

An epoch has five batches wherever that can be arranged.
"""

import functools
import itertools
import random
import tempfile
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.support.toy import ROWS, rows, shuffled
from trainers import Arrays, set_seed

EXACT = "exact"
Dataset = tf.data.Dataset
SPEC = tf.TensorSpec([None, 3])


def noisy_batches(epoch=None):
    for batch in np.array_split(np.random.permutation(ROWS), 5):
        yield batch + np.float32(random.random())


def endless():
    rng = np.random.default_rng(1)
    while True:
        yield ROWS[rng.integers(len(ROWS), size=4)]


def noise(x):
    return x + tf.random.normal([3])


def numpy_noise(x):
    noisy = tf.numpy_function(lambda x: x + np.float32(np.random.rand()), [x], tf.float32)
    return tf.ensure_shape(noisy, x.shape)


def generator_noise():
    rng = tf.random.Generator.from_seed(1)
    return lambda x: x + rng.normal([3])


def augmentation():
    layers = [keras.layers.GaussianNoise(stddev) for stddev in (0.1, 0.5, 1)]
    return lambda batch: functools.reduce(lambda x, layer: layer(x, training=True), layers, batch)


def augmented(augment, epoch):
    return shuffled().map(augment)


def with_options(dataset, **values):
    options = tf.data.Options()
    for name, value in values.items():
        setattr(options.threading if "thread" in name else options, name, value)
    return dataset.with_options(options)


class Loader:
    """Shuffles with a generator of its own, and may draw from it for each batch too."""

    def __init__(self, noisy=False):
        self.rng, self.noisy = np.random.default_rng(2), noisy

    def __iter__(self):
        for batch in np.array_split(self.rng.permutation(ROWS), 5):
            yield batch + np.float32(self.rng.random() if self.noisy else 0)


class InPlace:
    def __init__(self):
        self.order = list(range(len(ROWS)))

    def __iter__(self):
        random.shuffle(self.order)
        yield from np.array_split(ROWS[self.order], 5)


class CountsAfterwards:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from np.array_split(np.roll(ROWS, self.epoch, axis=0), 5)
        self.epoch += 1


class Unseeded:
    def __iter__(self):
        yield from np.array_split(np.random.default_rng().permutation(ROWS), 5)


class Positioned:
    """Has the two methods of a loader with a position, and notes what is read."""

    def __init__(self):
        self.epoch, self.index, self.read = 0, 0, []

    def __iter__(self):
        order = np.random.default_rng(self.epoch).permutation(len(ROWS))
        for batch in np.array_split(order, 5)[self.index :]:
            self.read.append((self.epoch, self.index))
            self.index += 1
            yield ROWS[batch] + np.float32(np.random.rand())
        self.epoch, self.index = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "index": self.index}

    def load_state_dict(self, state):
        self.epoch, self.index = state["epoch"], state["index"]


class SavesOnlyItsEpoch(CountsAfterwards):
    def state_dict(self):
        return {"epoch": self.epoch}

    def load_state_dict(self, state):
        self.epoch = state["epoch"]


class Sequence(keras.utils.PyDataset):
    def __init__(self, rng=np.random, noisy=False, **options):
        super().__init__(**options)
        self.order, self.rng, self.noisy = np.arange(len(ROWS)), rng, noisy

    def __len__(self):
        return 5

    def __getitem__(self, index):
        batch = ROWS[self.order[5 * index : 5 * index + 5]]
        return batch + np.float32(self.rng.random() if self.noisy else 0)

    def on_epoch_end(self):
        self.rng.shuffle(self.order)


def function_with_a_generator():
    rng = np.random.default_rng(3)
    return lambda epoch: np.array_split(rng.permutation(ROWS), 5)


def function_of_one_dataset():
    data = shuffled()
    return lambda epoch: data


def function_of_one_stream():
    stream = endless()
    return lambda epoch: itertools.islice(stream, 5)


def generator_with_a_layer():
    layer = keras.layers.GaussianNoise(1)
    return lambda epoch: (layer(batch, training=True) for batch in np.array_split(ROWS, 5))


def peeked():
    data = shuffled()
    for _ in range(time.monotonic_ns() // 1000 % 3):
        next(iter(data))
    return data


def captured():
    inner = rows().shuffle(22).batch(11)
    return Dataset.range(3).flat_map(lambda _: inner).take(5)


def unseeded():
    tf.random.set_seed(None)
    return shuffled()


def in_a_file():
    folder = tempfile.TemporaryDirectory()
    data = shuffled().cache(f"{folder.name}/cache")
    data.folder = folder
    return data


def torch_loader(generator=False, stateful=False, iterable=False, **options):
    torch = pytest.importorskip("torch")
    kind = torch.utils.data.DataLoader
    if stateful:
        kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
        set_seed(0)  # Only now is PyTorch surely imported. The sampler draws a seed as it is made.

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(torch.tensor(ROWS)[torch.randperm(len(ROWS))])

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return torch.tensor(ROWS[index]) + torch.rand(3)

    if generator:
        options["generator"] = torch.Generator().manual_seed(1)
    if iterable:
        return kind(Stream(), 5, **options)
    return kind(Noisy(), 5, shuffle=True, **options)


def grain_rows():
    grain = pytest.importorskip("grain")
    noisy = grain.MapDataset.source(list(ROWS)).seed(1).shuffle()
    return noisy.random_map(lambda x, rng: x + np.float32(rng.random()))


def grain_loader(named=True):
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(len(ROWS), grain.sharding.NoSharding(), True, None, 1)
    source = grain.sources.RangeDataSource(0, len(ROWS), 1)

    class Numbers:  # Its repr is its address.
        def __len__(self):
            return len(ROWS)

        def __getitem__(self, index):
            return index

    if not named:
        source = Numbers()

    class Row(grain.transforms.Map):
        def map(self, index):
            return ROWS[index]

    steps = [Row(), grain.transforms.Batch(5)]
    return grain.DataLoader(data_source=source, sampler=sampler, operations=steps)


PARALLEL = "draws random numbers in a parallel map"
UNSAVED = "depends on something that is not saved"

JOBS = {
    "arrays": (lambda: Arrays(ROWS, 5), EXACT),
    "shuffled": (shuffled, EXACT),
    "shuffled twice": (lambda: shuffled().shuffle(3), EXACT),
    "shuffled once": (lambda: rows().shuffle(22, reshuffle_each_iteration=False).batch(5), EXACT),
    "peeked at": (peeked, EXACT),
    "shuffled, then cached": (lambda: shuffled().cache(), EXACT),
    "cached, then shuffled": (lambda: rows().cache().shuffle(22).batch(5), EXACT),
    "cached between shuffles": (lambda: shuffled().cache().shuffle(5), EXACT),
    "cached in a file": (in_a_file, EXACT),
    "cached noise": (lambda: rows().map(generator_noise()).cache().shuffle(9).batch(5), EXACT),
    "cached and fresh noise": (lambda: shuffled().map(noise).cache().map(noise), EXACT),
    "repeated for ever": (lambda: shuffled().repeat(), EXACT),
    "repeated before batching": (lambda: rows().shuffle(22).repeat().batch(5), EXACT),
    "repeated twice": (lambda: rows().shuffle(22).repeat(2).batch(9), EXACT),
    "repeated and cut": (lambda: rows().shuffle(22).repeat().batch(9).prefetch(9).take(5), EXACT),
    "repeated noise": (lambda: shuffled().map(noise).repeat(), EXACT),
    "concatenated": (lambda: shuffled().take(2).concatenate(shuffled().take(3)), EXACT),
    "captured": (captured, EXACT),
    "interleaved": (lambda: Dataset.range(2).interleave(lambda _: shuffled().take(2)), EXACT),
    "sampled": (
        lambda: Dataset.sample_from_datasets(
            [rows().take(11), rows().skip(11)], rerandomize_each_iteration=True
        ).batch(5),
        EXACT,
    ),
    "unknown length": (lambda: shuffled().filter(lambda x: x[0, 0] < 1).prefetch(2), EXACT),
    "own threads": (lambda: with_options(shuffled(), private_threadpool_size=2).cache(), EXACT),
    "random map": (lambda: shuffled().map(noise), EXACT),
    "numpy map": (lambda: shuffled().map(numpy_noise), EXACT),
    "generator map": (lambda: shuffled().map(generator_noise()).prefetch(2), EXACT),
    "keras augmentation": (lambda: shuffled().map(augmentation()).prefetch(2), EXACT),
    "plain parallel map": (lambda: shuffled().map(tf.abs, tf.data.AUTOTUNE), EXACT),
    "from_generator": (lambda: Dataset.from_generator(noisy_batches, output_signature=SPEC), EXACT),
    "from a loader": (
        lambda: Dataset.from_generator(Loader(True).__iter__, output_signature=SPEC).prefetch(2),
        EXACT,
    ),
    "function to dataset": (lambda: lambda epoch: shuffled().map(noise), EXACT),
    "function to augmentation": (lambda: functools.partial(augmented, augmentation()), EXACT),
    "function to arrays": (lambda: lambda epoch: Arrays(ROWS + epoch, 5), EXACT),
    "function to generator": (lambda: noisy_batches, EXACT),
    "function to one dataset": (function_of_one_dataset, EXACT),
    "function with a generator": (function_with_a_generator, EXACT),
    "function with a layer": (generator_with_a_layer, EXACT),
    "generator": (endless, EXACT),
    "list": (lambda: np.array_split(ROWS, 5), EXACT),
    "array": (lambda: ROWS[:20].reshape(5, 4, 3), EXACT),
    "none": (lambda: None, EXACT),
    "loader": (Loader, EXACT),
    "noisy loader": (lambda: Loader(noisy=True), EXACT),
    "loader that shuffles in place": (InPlace, EXACT),
    "loader with a position": (Positioned, EXACT),
    "loader that saves only its epoch": (SavesOnlyItsEpoch, EXACT),
    "PyDataset": (Sequence, EXACT),
    "noisy PyDataset": (lambda: Sequence(noisy=True), EXACT),
    "PyDataset with a generator": (lambda: Sequence(np.random.default_rng(1), True), EXACT),
    "PyDataset with threads": (lambda: Sequence(workers=2), EXACT),
    "PyDataset with processes": (
        lambda: Sequence(noisy=True, workers=2, use_multiprocessing=True),
        EXACT,
    ),
    "torch": (torch_loader, EXACT),
    "torch with a generator": (lambda: torch_loader(generator=True), EXACT),
    "torch with workers": (lambda: torch_loader(num_workers=1), EXACT),
    "torch iterable": (lambda: torch_loader(iterable=True), EXACT),
    "torchdata": (lambda: torch_loader(stateful=True), EXACT),
    "torchdata with a generator": (lambda: torch_loader(stateful=True, generator=True), EXACT),
    "torchdata with workers": (lambda: torch_loader(stateful=True, num_workers=1), EXACT),
    "torchdata iterable": (lambda: torch_loader(stateful=True, iterable=True), EXACT),
    "grain": (lambda: grain_rows().batch(5), EXACT),
    "grain for ever": (lambda: grain_rows().repeat().to_iter_dataset().batch(5), EXACT),
    "grain iterator": (lambda: iter(grain_rows().repeat().batch(5)), EXACT),
    "grain loader": (grain_loader, EXACT),
    "grain source without a repr": (lambda: grain_loader(named=False), EXACT),
    "numpy maps around a batch": (lambda: rows().map(numpy_noise).batch(5).map(numpy_noise), EXACT),
    "numpy maps around a prefetch": (
        lambda: shuffled().map(numpy_noise).prefetch(2).map(numpy_noise),
        "both before and after a prefetch",
    ),
    "no seed": (unseeded, EXACT),
    "parallel random map": (lambda: rows().map(noise, 4).batch(5), EXACT),
    "parallel augmentation": (lambda: shuffled().map(augmentation(), tf.data.AUTOTUNE), EXACT),
    "parallel numpy map": (lambda: shuffled().map(numpy_noise, 2), PARALLEL),
    "unordered map": (lambda: shuffled().map(tf.abs, 2, False), "deterministic=False"),
    "unordered interleave": (
        lambda: shuffled().interleave(Dataset.from_tensors, 2, 1, 2, deterministic=False),
        "deterministic=False",
    ),
    "unordered by option": (
        lambda: with_options(shuffled().map(tf.abs, 2), deterministic=False),
        "deterministic=False",
    ),
    "drawn ahead of take": (
        lambda: shuffled().repeat().map(generator_noise()).prefetch(3).take(5),
        EXACT,
    ),
    "PyDataset that draws in threads": (lambda: Sequence(noisy=True, workers=2), EXACT),
    "loader without a seed": (Unseeded, UNSAVED),
    "loader that counts afterwards": (CountsAfterwards, UNSAVED),
    "function of one stream": (function_of_one_stream, UNSAVED),
}


def cases(names):
    """The names as parameters. Those that import a large library or start processes are slow."""
    heavy = ("torch", "grain", "processes")
    return [
        pytest.param(name, marks=[pytest.mark.slow] * any(word in name for word in heavy))
        for name in names
    ]
