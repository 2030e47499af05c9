"""Times saving and restoring beside tf.train.CheckpointManager, Orbax and a plain write.

    scripts/benchmark checkpoints [--repeats 5] [--folder DIR] [--s3 | --no-peers]

The contenders take turns within each repeat, after one round of warm-up; times are medians.
Memory is the rise in resident size during the first save and the update that follows it.
Files are read back from the page cache. The plain write puts each variable's bytes into one file
and syncs it. Stock TensorFlow never syncs, so its time until durable includes an fsync of ours.
"""

import argparse
import collections
import ctypes
import os
import statistics
import tempfile
import threading
import time
import types
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil
import tensorflow as tf

from checkpointing import CheckpointManager, Keep

WORKLOADS = {"5,000 tensors of 1 KiB": (5000, 256), "512 MiB in 64 tensors": (64, 2 << 20)}


class Ours:
    name = "ours"

    def __init__(self, folder, variables):
        # Nobody prunes, so that nobody's figure includes deleting.
        self.manager = CheckpointManager(folder, {"variables": variables}, Keep(last=None))
        self.save, self.wait = self.manager.save, self.manager.wait
        self.restore, self.close = self.manager.restore, self.manager.close


class Stock:
    name = "stock"

    def __init__(self, folder, variables):
        self.checkpoint = tf.train.Checkpoint(variables=variables)
        self.manager = tf.train.CheckpointManager(self.checkpoint, folder, max_to_keep=None)
        self.folder = Path(folder)

    def save(self, step):
        self.manager.save(step)

    def wait(self):
        for path in (*self.folder.iterdir(), self.folder):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def restore(self):
        self.checkpoint.restore(self.manager.latest_checkpoint).assert_consumed()

    def close(self):
        pass


class Orbax:
    name = "Orbax"

    def __init__(self, folder, variables):
        import orbax.checkpoint as ocp

        self.variables, self.args = variables, ocp.args
        self.manager = ocp.CheckpointManager(folder)
        self.wait, self.close = self.manager.wait_until_finished, self.manager.close

    def save(self, step):
        arrays = [variable.numpy() for variable in self.variables]
        self.manager.save(step, args=self.args.StandardSave(arrays))

    def restore(self):
        target = [np.empty(variable.shape, np.float32) for variable in self.variables]
        arrays = self.manager.restore(
            self.manager.latest_step(), args=self.args.StandardRestore(target)
        )
        for variable, array in zip(self.variables, arrays, strict=True):
            variable.assign(array)


class Plain:
    name = "plain write"

    def __init__(self, folder, variables):
        self.folder, self.variables = Path(folder), variables
        self.folder.mkdir()

    def save(self, step):
        with open(self.folder / str(step), "wb") as file:
            for variable in self.variables:
                file.write(memoryview(variable.read_value()))  # no copy
            file.flush()
            os.fsync(file.fileno())

    def wait(self):
        pass

    restore = close = wait


def seconds(work, *args):
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def settle(folder, nbytes):
    """Levels the field: nothing is left to write back, and free memory has been touched.

    A virtual machine pays several times more for a page of its file cache when it first uses it.
    """
    with tempfile.TemporaryFile(dir=folder) as scratch:
        block = bytes(1 << 20)
        for _ in range(2 * nbytes >> 20):
            scratch.write(block)
    os.sync()


def peak_extra_bytes(work):
    """How far the resident memory rises while `work` runs."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)  # or freed memory would be used again unseen
    process, done = psutil.Process(), threading.Event()
    before = peak = process.memory_info().rss

    def sample():
        nonlocal peak
        while not done.wait(0.002):
            peak = max(peak, process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(peak, process.memory_info().rss) - before


def measure(folder, count, size, makers, repeats):
    """Returns {measure: {contender: median}}."""
    generator = np.random.default_rng(0)
    variables = [tf.Variable(generator.random(size, np.float32)) for _ in range(count)]
    ones = tf.ones(size)

    @tf.function
    def update():
        for variable in variables:
            variable.assign_add(ones, read_value=False)

    def save_and_train(contender, step):
        contender.save(step)
        update()
        contender.wait()

    contenders = [make(variables) for make in makers]
    samples = defaultdict(lambda: defaultdict(list))
    update()
    # Memory comes first: TensorFlow keeps what it has once used, and would use it again unseen.
    for contender in contenders:
        extra = peak_extra_bytes(lambda c=contender: save_and_train(c, 0))
        samples["memory"][contender.name].append(extra)
        contender.restore()  # the warm-up
    for repeat in range(1, repeats + 1):
        for contender in contenders:
            if contender.name == "Orbax" and count > 1000 and repeat > 1:
                continue  # it takes seconds each time
            settle(folder, count * size * 4)
            usual = min(seconds(update) for _ in range(3))
            returns = seconds(contender.save, 2 * repeat)
            durable = returns + seconds(contender.wait)
            settle(folder, count * size * 4)
            stall = seconds(contender.save, 2 * repeat + 1) + seconds(update) - usual
            contender.wait()
            os.sync()
            restore = seconds(contender.restore)
            found = {"returns": returns, "stall": stall, "durable": durable, "restore": restore}
            for name, value in found.items():
                samples[name][contender.name].append(value)
    for contender in contenders:
        contender.close()
    return {
        name: {who: statistics.median(values) for who, values in found.items()}
        for name, found in samples.items()
    }


def rows(workload, figures, state_bytes):
    """The table's lines for one workload."""
    large = state_bytes > 1 << 28

    def row(label, name, ratio, target, met, show=lambda x: f"{x * 1000:,.1f} ms"):
        found = figures[name]
        left_out = ("ours",) if name in ("durable", "memory") else ("ours", "plain write")
        peers = ", ".join(f"{who} {show(x)}" for who, x in found.items() if who not in left_out)
        return line(f"{label}, {workload}", show(found["ours"]), peers, ratio, target, met)

    def against(name, peer):
        return figures[name]["ours"] / figures[name][peer]

    ratio, goal = 1 / against("returns", "stock"), 50 if large else 5
    yield row("`save()` returns", "returns", f"{ratio:.1f}x sooner", f"{goal}x", ratio >= goal)
    ratio = 1 / against("stall", "stock")
    yield row("`save()` and slower update", "stall", f"{ratio:.1f}x less", "3x", ratio >= 3)
    ratio = against("durable", "plain write")
    yield row("until durable", "durable", f"{ratio:.2f}x plain", "1.25x", ratio <= 1.25)
    ratio = against("restore", "stock")
    yield row("verified restore", "restore", f"{ratio:.2f}x stock", "1.25x", ratio <= 1.25)
    ratio = figures["memory"]["ours"] / state_bytes
    yield row(
        "peak extra memory",
        "memory",
        f"{ratio:.2f}x the state",
        "1.1x",
        ratio <= 1.1,
        show=lambda x: f"{x / 2**20:,.0f} MiB",
    )


def measure_frozen(folder):
    """Rows for 256 MiB that stay as they are and 4 MiB that change, with ten checkpoints kept."""
    generator, nbytes, times = np.random.default_rng(0), 260 << 20, defaultdict(list)

    def layers():
        sizes = [1 << 20, 1 << 14] * 64
        return [tf.Variable(generator.random(size, np.float32)) for size in sizes]

    tuned, whole = layers(), layers()
    with (
        CheckpointManager(f"{folder}/shared", {"layers": tuned}, Keep(last=None)) as manager,
        CheckpointManager(f"{folder}/full", {"layers": whole}, Keep(last=None)) as other,
    ):
        for step in range(10):
            for name, saver, changing in (("shared", manager, tuned[1::2]), ("full", other, whole)):
                for variable in changing:
                    variable.assign_add(tf.ones_like(variable))
                settle(folder, nbytes)
                times[name].append(seconds(saver.save, step) + seconds(saver.wait))
    files = {path.stat().st_ino: path.stat().st_size for path in Path(folder).glob("shared/*/*")}
    # The first two saves write the two copies that the later ones share.
    shared, full = (statistics.median(times[name][2:]) for name in ("shared", "full"))
    workload, disk = "256 MiB frozen and 4 MiB changing", sum(files.values())
    yield line(
        f"until durable, {workload}",
        f"{shared * 1000:,.1f} ms",
        f"a full save {full * 1000:,.1f} ms",
        f"{full / shared:.1f}x sooner",
        "4x",
        full / shared >= 4,
    )
    ratio = disk / nbytes
    label = f"ten checkpoints on disk, {workload}"
    yield line(label, f"{disk >> 20} MiB", "", f"{ratio:.2f}x the state", "3x", ratio <= 3)


Transition = collections.namedtuple("Transition", "observation action reward following done")


def measure_replay(folder):
    """Rows for the two usual forms of a replay buffer."""
    generator = np.random.default_rng(0)
    replay = collections.deque(maxlen=100_000)
    for n, (first, second) in enumerate(generator.random((replay.maxlen, 2, 8), np.float32)):
        replay.append(Transition(first.copy(), n % 4, n / 7, second.copy(), n % 200 == 0))
    with CheckpointManager(f"{folder}/deque", {"replay": replay}) as manager:
        times = [seconds(manager.save, step) + seconds(manager.wait) for step in range(5)]
    took, label = statistics.median(times), "until durable, a deque of 100,000 transitions"
    yield line(label, f"{took * 1000:,.1f} ms", "", "", "1 s", took < 1)

    buffer = types.SimpleNamespace(rows=np.ones(1 << 28, np.float32), filled=0)
    with CheckpointManager(f"{folder}/buffer", {"buffer": buffer}) as manager:
        extra = peak_extra_bytes(lambda: (manager.save(0), manager.wait()))
    ratio, label = extra / buffer.rows.nbytes, "peak extra memory, a NumPy buffer of 1 GiB"
    yield line(label, f"{extra >> 20:,} MiB", "", f"{ratio:.2f}x the state", "1.1x", ratio <= 1.1)


def line(label, ours, peers, ratio, target, met):
    return f"| {' | '.join([label, ours, peers, ratio, target, 'yes' if met else 'no'])} |"


def compare_stores(folder, repeats):
    """Prints what a loopback S3 server costs against a local folder."""
    from tests.support.s3 import S3Server

    class OnS3(Ours):
        name = "S3"

    print("\n| Measure | Local | S3 on loopback | Ratio |\n|---|---|---|---|")
    labels = {"returns": "`save()` returns", "durable": "until durable", "restore": "restore"}
    for workload, (count, size) in WORKLOADS.items():
        with S3Server() as s3, tempfile.TemporaryDirectory(dir=folder) as local:
            makers = [lambda v, at=local: Ours(at, v), lambda v, at=s3: OnS3(at.url(), v)]
            figures = measure(local, count, size, makers, repeats)
        for name, label in labels.items():
            near, far = figures[name]["ours"] * 1000, figures[name]["S3"] * 1000
            print(f"| {label}, {workload} | {near:,.1f} ms | {far:,.1f} ms | {far / near:.1f}x |")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--folder", help="where to write; by default the temporary folder")
    parser.add_argument("--s3", action="store_true", help="compare S3 with a local folder instead")
    parser.add_argument(
        "--no-peers", action="store_true", help="only frozen weights and replay buffers"
    )
    options = parser.parse_args()
    if options.s3:
        return compare_stores(options.folder, options.repeats)

    print("| Measure | Ours | Peers | Ratio | Target | Met |\n|---|---|---|---|---|---|")
    for workload, (count, size) in () if options.no_peers else WORKLOADS.items():
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            makers = [
                lambda variables, kind=kind, root=root: kind(f"{root}/{kind.__name__}", variables)
                for kind in (Ours, Stock, Orbax, Plain)
            ]
            figures = measure(root, count, size, makers, options.repeats)
        print(*rows(workload, figures, count * size * 4), sep="\n", flush=True)
    for measure_one in (measure_frozen, measure_replay):
        with tempfile.TemporaryDirectory(dir=options.folder) as root:
            print(*measure_one(root), sep="\n", flush=True)


if __name__ == "__main__":
    main()
