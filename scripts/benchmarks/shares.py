"""Counts the rows that each of one, two and four workers reads in an epoch of `fit`.

    scripts/benchmark shares

A dataset prints a line to its worker's tally for each record that it parses, and arrays are counted
where their rows are copied. The figures are of the second epoch: before the first, each worker also
reads the start of a whole dataset, and hashes arrays. Steps are timed in a run without the tally.
TensorFlow's servers listen on every interface, so all of it runs in a network namespace that has
only loopback.
"""

import contextlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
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


def second_epoch(strategy: Any, data: dict[str, Any], meter: Callable[[], float]) -> float:
    """How far the meter moves in that epoch."""
    with strategy.scope():
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    readings = []
    note = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: readings.append(meter()))
    fit(model, **data, epochs=2, callbacks=[note], verbose=0, shuffle="y" in data)
    return readings[1] - readings[0]


def work(index: int, count: int, folder: str, counted: Sequence[str], timed: Sequence[str]) -> None:
    cluster = {"worker": [f"127.0.0.1:{2001 + i}" for i in range(count)]}
    task = {"type": "worker", "index": index}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
    strategy, gather = tf.distribute.MultiWorkerMirroredStrategy(), arrays._gather
    (tally := Path(f"{folder}/tally {index}")).write_text("")
    set_seed(0)

    def parse(record: tf.Tensor) -> Any:
        return tf.strings.to_number(record)[None], 0.0

    def parse_and_count(record: tf.Tensor) -> Any:
        tf.print("", output_stream=f"file://{tally}", end="\n")
        return parse(record)

    def gather_and_count(column: np.ndarray, rows: np.ndarray, wanted: np.ndarray | None) -> Any:
        with tally.open("a") as file:
            file.write("\n" * len(rows if wanted is None else rows[wanted]) * (column.ndim == 2))
        return gather(column, rows, wanted)

    seconds = {x: second_epoch(strategy, KINDS[x](folder, parse), time.perf_counter) for x in timed}
    arrays._gather = gather_and_count
    indexed.DEVICE_BYTES = 0  # Else a single worker would copy small arrays once for all epochs.
    rows = {
        x: second_epoch(strategy, KINDS[x](folder, parse_and_count), lambda: tally.stat().st_size)
        for x in counted
    }
    Path(f"{folder}/{index}.json").write_text(json.dumps({"rows": rows, "seconds": seconds}))


def measure(
    count: int, folder: str, counted: Sequence[str], timed: Sequence[str] = ()
) -> list[dict[str, Any]]:
    """Each worker's rows and seconds, by the kind of data, for the files in the folder."""
    with contextlib.ExitStack() as stack:
        arguments = count, folder, counted, timed
        jobs = [stack.enter_context(forked(work, index, *arguments)) for index in range(count)]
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
        jobs = [measure(count, folder, [*KINDS], [*KINDS] * (count == 2)) for count in (1, 2, 4)]
    print("| Rows that a worker reads | 1 worker | 2 workers | 4 workers | A step with 2 |")
    print("|---|--:|--:|--:|--:|")
    for name in KINDS:
        counts = [sorted({worker["rows"][name] for worker in job}) for job in jobs]
        cells = " | ".join(", ".join(map(str, rows)) for rows in counts)
        print(f"| {name} | {cells} | {1e3 * jobs[1][0]['seconds'][name] * BATCH / ROWS:.1f} ms |")


if __name__ == "__main__":
    main()
