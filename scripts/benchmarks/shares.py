"""Counts the rows that each of one, two and four workers reads in an epoch of `fit`.

    scripts/benchmark shares

A dataset prints a line to its worker's tally for each record that it parses, and arrays are counted
where their rows are copied. The figures are of the second epoch: before the first, each worker also
reads the start of a whole dataset, and hashes arrays.
TensorFlow's servers listen on every interface, so all of it runs in a network namespace that has
only loopback.
"""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tests.support.jobs import ISOLATED, exit_code, forked
from trainers import fit, set_seed
from trainers.sources import arrays, indexed

FILES, ROWS, BATCH = 8, 2048, 32
Parse = Callable[[tf.Tensor], Any]


def write_files(folder: str, size: int) -> None:
    values = np.linspace(0, 1, size, dtype="float32")
    np.save(f"{folder}/all.npy", values)
    for number, rows in enumerate(np.array_split(values, FILES)):
        Path(f"{folder}/{number}.txt").write_text("".join(f"{row}\n" for row in rows))
        with tf.io.TFRecordWriter(f"{folder}/{number}.tfrecord") as writer:
            for row in rows:
                writer.write(str(row))


def records(folder: str, parse: Parse) -> dict[str, Any]:
    paths = [f"{folder}/{number}.tfrecord" for number in range(FILES)]
    return {"x": tf.data.TFRecordDataset(paths).map(parse).shuffle(256).batch(BATCH)}


def lines(folder: str, parse: Parse) -> dict[str, Any]:
    paths = [f"{folder}/{number}.txt" for number in range(FILES)]
    return {"x": tf.data.TextLineDataset(paths).map(parse).batch(BATCH)}


def interleaved(folder: str, parse: Parse) -> dict[str, Any]:
    paths = tf.data.Dataset.list_files(f"{folder}/*.tfrecord")
    rows = paths.interleave(tf.data.TFRecordDataset, 4).map(parse).shuffle(256)
    return {"x": rows.batch(BATCH).prefetch(2)}


def in_memory(folder: str, parse: Parse) -> dict[str, Any]:
    rows = np.load(f"{folder}/all.npy")[:, None]
    return {"x": rows, "y": rows[:, 0], "batch_size": BATCH}


def unsplit(folder: str, parse: Parse) -> dict[str, Any]:
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return {"x": records(folder, parse)["x"].with_options(options)}


KINDS = {
    "`TFRecordDataset`": records,
    "`TextLineDataset`": lines,
    "`list_files`, `interleave`": interleaved,
    "NumPy arrays": in_memory,
    "`TFRecordDataset`, policy `OFF`": unsplit,
}


def second_epoch(strategy: Any, data: dict[str, Any], tally: Path) -> int:
    """How many rows the tally gains in that epoch."""
    with strategy.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    sizes = []
    note = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: sizes.append(tally.stat().st_size)
    )
    fit(model, **data, epochs=2, callbacks=[note], verbose=0, shuffle="y" in data)
    return sizes[1] - sizes[0]


def work(index: int, count: int, folder: str, kinds: Iterable[str]) -> None:
    cluster = {"worker": [f"127.0.0.1:{2001 + i}" for i in range(count)]}
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy, gather = tf.distribute.MultiWorkerMirroredStrategy(), arrays._gather
    (tally := Path(f"{folder}/tally {index}")).write_text("")
    set_seed(0)

    def parse_and_count(record: tf.Tensor) -> Any:
        tf.print("", output_stream=f"file://{tally}", end="\n")
        return tf.strings.to_number(record)[None], 0.0

    def gather_and_count(column: np.ndarray, rows: np.ndarray, wanted: np.ndarray | None) -> Any:
        with tally.open("a") as file:
            file.write("\n" * len(rows if wanted is None else rows[wanted]) * (column.ndim == 2))
        return gather(column, rows, wanted)

    arrays._gather = gather_and_count
    indexed.DEVICE_BYTES = 0  # Else a single worker would copy small arrays once for all epochs.
    rows = {x: second_epoch(strategy, KINDS[x](folder, parse_and_count), tally) for x in kinds}
    Path(f"{folder}/{index}.json").write_text(json.dumps(rows))


def measure(count: int, folder: str, kinds: Iterable[str]) -> list[dict[str, int]]:
    """Each worker's rows, by the kind of data, for the files in the folder."""
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(forked(work, i, count, folder, kinds)) for i in range(count)]
        if any(exit_code(job) != 0 for job in jobs):
            raise RuntimeError(f"One of {count} workers has failed.")
    return [json.loads(Path(f"{folder}/{index}.json").read_text()) for index in range(count)]


def main() -> None:
    if sys.argv[1:] != ["isolated"]:
        if sys.argv[1:]:
            sys.exit(__doc__)
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, "-m", __spec__.name, "isolated"])

    with tempfile.TemporaryDirectory() as folder:
        write_files(folder, ROWS)
        jobs = [measure(count, folder, list(KINDS)) for count in (1, 2, 4)]
    print("| Data | 1 worker | 2 workers | 4 workers |\n|---|--:|--:|--:|")
    for name in KINDS:
        counts = [sorted({worker[name] for worker in job}) for job in jobs]
        print(f"| {name} | {' | '.join(', '.join(map(str, rows)) for rows in counts)} |")


if __name__ == "__main__":
    main()
