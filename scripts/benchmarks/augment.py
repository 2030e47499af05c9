"""Times an epoch whose data is augmented in a parallel map, under `fit` and under Keras's.

    scripts/benchmark augment [--repeats 5]

The model is tiny, so that the data takes the time. The two take turns, and ratios are medians.
"""

import argparse
import functools
import statistics
import tempfile
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from scripts.benchmarks.fit import timed
from trainers import fit, set_seed


def with_layers() -> Callable:
    return keras.Sequential([keras.layers.RandomFlip(), keras.layers.RandomRotation(0.1)])


def with_ops() -> Callable:
    def augment(image: tf.Tensor) -> tf.Tensor:
        image = tf.image.random_crop(tf.image.resize(image, [72, 72]), [64, 64, 3])
        return tf.image.random_brightness(tf.image.random_flip_left_right(image), 0.2)

    return augment


def seconds(make_augment: Callable, logdir: str | None) -> float:
    set_seed(0)
    x = np.random.random((2048, 64, 64, 3)).astype("float32")
    augment, rows = make_augment(), tf.data.Dataset.from_tensor_slices((x, x[:, 0, 0, :1]))
    rows = rows.batch(32) if make_augment is with_layers else rows
    data = rows.map(lambda image, label: (augment(image), label), tf.data.AUTOTUNE)
    data = (data if make_augment is with_layers else data.batch(32)).prefetch(tf.data.AUTOTUNE)
    model = keras.Sequential([keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    train = functools.partial(fit, model, logdir=logdir) if logdir else model.fit
    return timed(functools.partial(train, data, shuffle=False), epochs=3)[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    repeats = parser.parse_args().repeats
    print("| Augmentation | `fit` against Keras |\n|---|--:|")
    for name, make in {
        "Keras's layers, by batch": with_layers,
        "`tf.image`, by row": with_ops,
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            ratios = [seconds(make, f"{folder}/{n}") / seconds(make, None) for n in range(repeats)]
        print(f"| {name} | {statistics.median(ratios):.2f}x |", flush=True)


if __name__ == "__main__":
    main()
