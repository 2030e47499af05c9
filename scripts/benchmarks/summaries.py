"""Times the writer and the reader beside their peers, and prints a Markdown table.

All run with default settings in one process, from opening to closing, and take turns so that a
busy moment hits each alike. A figure is the best of `--repeats`. Each library's file is read
back, so that none wins by writing less.
"""

import argparse
import functools
import math
import os
import subprocess
import sys
import tempfile
import time
import tracemalloc

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tbparse
import tensorboardX
import tensorflow as tf
import torch.utils.tensorboard
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import summaries

HISTOGRAMS = 20


def write_ours(kind, values, folder):
    with summaries.SummaryWriter(folder) as writer:
        log = getattr(writer, kind)
        for step, value in enumerate(values):
            log("tag", value, step=step)


def write_tensorflow(kind, values, folder):
    writer, log = tf.summary.create_file_writer(folder), getattr(tf.summary, kind)
    with writer.as_default():
        for step, value in enumerate(values):
            log("tag", value, step=step)
    writer.close()


def write_torch_style(library, kind, values, folder):
    with library.SummaryWriter(folder) as writer:
        log = getattr(writer, f"add_{kind}")
        for step, value in enumerate(values):
            log("tag", value, step)


WRITERS = {
    "ours": write_ours,
    "tensorboardX": functools.partial(write_torch_style, tensorboardX),
    "PyTorch": functools.partial(write_torch_style, torch.utils.tensorboard),
    "tf.summary": write_tensorflow,
}


def read_ours(folder):
    return len(summaries.read_run(folder).scalars("tag"))


def read_accumulator(folder):
    return len(EventAccumulator(folder, size_guidance={"scalars": 0}).Reload().Scalars("tag"))


def read_tbparse(folder):
    return len(tbparse.SummaryReader(folder).scalars)


READERS = {"ours": read_ours, "EventAccumulator": read_accumulator, "tbparse": read_tbparse}


def time_write(write, kind, values):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        write(kind, values, folder)
        seconds = time.perf_counter() - start
        check(len(getattr(summaries.read_run(folder), f"{kind}s")("tag")), len(values))
    return seconds


def time_read(read, folder, count):
    start = time.perf_counter()
    check(read(folder), count)
    return time.perf_counter() - start


def time_import(module):
    code = (
        f"import sys, time; start = time.perf_counter(); import {module}; "
        "print(time.perf_counter() - start, 'tensorflow' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True)
    seconds, has_tensorflow = result.stdout.split()
    check(has_tensorflow == b"True", module == "tensorflow")
    return float(seconds)


def peak_memory(count):
    with tempfile.TemporaryDirectory() as folder:
        tracemalloc.start()
        write_ours("scalar", map(float, range(count)), folder)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return peak


def check(found, expected):
    if found != expected:
        raise SystemExit(f"The benchmark is void: expected {expected}, found {found}.")


def best(repeats, timers):
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in timers}


def row(*cells):
    print("| " + " | ".join(cells) + " |", flush=True)


def speedup(measure, times, peers, scale, unit):
    ratio = min(times[peer] for peer in peers) / times["ours"]
    theirs = ", ".join(f"{peer} {times[peer] * scale:.4g} {unit}" for peer in peers)
    row(measure, f"{times['ours'] * scale:.3g} {unit}", theirs, f"{ratio:.1f}x faster")


def growth(measure, large, small, unit):
    tenth = f"ours at a tenth of the size: {small:.3g} {unit}"
    row(measure, f"{large:.3g} {unit}", tenth, f"{large / small:.1f}x as much")


def thin(scalars):
    """Thins a log in a process of its own, whose peak memory only Linux reports."""
    code = (
        "import sys, time; from trainers.cli import main; start = time.perf_counter(); "
        "assert not main(sys.argv[1:]); status = open('/proc/self/status').read(); "
        "print(time.perf_counter() - start, status.split('VmHWM:')[1].split()[0])"
    )
    with tempfile.TemporaryDirectory() as root:
        write_ours("scalar", map(math.sin, range(scalars)), f"{root}/large")
        size = sum(entry.stat().st_size for entry in os.scandir(f"{root}/large"))
        command = [sys.executable, "-c", code, "thin", f"{root}/large", "--output", f"{root}/small"]
        *_, seconds, kib = subprocess.run(command, capture_output=True, check=True).stdout.split()
        check(read_ours(f"{root}/small"), 1000)
    ours = f"{float(seconds):.3g} s, {int(kib) * 1024 / 1e6:.0f} MB of memory"
    row(f"`stepkeeper thin` on {scalars:,} scalars ({size / 1e6:,.0f} MB)", ours, "", "")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--scalars", type=int, default=100_000, help="ten times as many are read")
    parser.add_argument("--thin", type=int, default=2_000_000, help="46,000,000 make 2 GB")
    flags = parser.parse_args()
    few, many = flags.scalars, 10 * flags.scalars
    rng, bind = np.random.default_rng(0), functools.partial
    numbers = rng.normal(size=many).tolist()

    def writers(kind, values):
        timers = {name: bind(time_write, write, kind, values) for name, write in WRITERS.items()}
        return best(flags.repeats, timers)

    row("Measure", "Ours", "Peers", "Ratio")
    row(*["---"] * 4)
    times, measure = writers("scalar", numbers[:few]), f"writing {few:,} scalars, each"
    speedup(measure, times, ["tensorboardX", "PyTorch"], 1e6 / few, "µs")
    speedup(measure, times, ["tf.summary"], 1e6 / few, "µs")
    times = writers("histogram", [rng.normal(size=1_000_000).astype(np.float32)] * HISTOGRAMS)
    speedup("histogram of 1M float32", times, list(WRITERS)[1:], 1e3 / HISTOGRAMS, "ms")

    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        write_ours("scalar", numbers[:few], small)
        write_ours("scalar", numbers, large)
        timers = {name: bind(time_read, read, large, many) for name, read in READERS.items()}
        reads = best(flags.repeats, timers | {"few": bind(time_read, read_ours, small, few)})
    speedup(f"reading {many:,} scalars, each", reads, list(READERS)[1:], 1e6 / many, "µs")

    timers = {"ours": bind(time_import, "summaries"), "TensorFlow": bind(time_import, "tensorflow")}
    times = best(flags.repeats, timers)
    speedup("`import summaries`, without TensorFlow", times, ["TensorFlow"], 1e3, "ms")

    timers = {n: bind(time_write, write_ours, "scalar", numbers[:n]) for n in (few, many)}
    writes = best(flags.repeats, timers)
    growth(f"time to write {many:,} scalars", writes[many], writes[few], "s")
    growth(f"time to read {many:,} scalars", reads["ours"], reads["few"], "s")
    peaks = peak_memory(many) / 1024, peak_memory(few) / 1024
    growth(f"peak memory in writing {many:,} scalars", *peaks, "KiB")
    if sys.platform == "linux":
        thin(flags.thin)


if __name__ == "__main__":
    main()
