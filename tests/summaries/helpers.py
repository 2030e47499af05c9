import tempfile
import time
from pathlib import Path

from hypothesis import settings
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util import tensor_util

from summaries import open_folder, read_run


def examples(count):
    return settings(max_examples=count, derandomize=True, database=None, deadline=None)


def accumulated(logdir):
    """TensorBoard's reader of the old encodings, without sampling."""
    everything = event_accumulator.STORE_EVERYTHING_SIZE_GUIDANCE
    return event_accumulator.EventAccumulator(str(logdir), everything).Reload()


def migrated(logdir):
    """The reader of TensorBoard's Python server, which makes a tensor of every value."""
    return plugin_event_accumulator.EventAccumulator(str(logdir), {"tensors": 0}).Reload()


def shown(reader, tag):
    return [(e.step, tensor_util.make_ndarray(e.tensor_proto)) for e in reader.Tensors(tag)]


def curves(logdir, **options):
    """What our reader makes of a folder's scalars."""
    run = read_run(logdir, **options)
    series = {tag: run.scalars(tag) for tag, kind in run.tags.items() if kind == "scalar"}
    return {
        tag: list(zip(points.steps.tolist(), points.values.tolist(), strict=True))
        for tag, points in series.items()
    }


def steps(logdir, tag="x", **options):
    return [step for step, _ in curves(logdir, **options).get(tag, [])]


def files(logdir):
    return sorted(Path(logdir).glob("*tfevents*"))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


def download(url, folder):
    """Copies event files, as for the readers of TensorBoard, which take only paths."""
    source = open_folder(url)
    for name in source.event_files():
        open_folder(folder).publish(name, [source.read(name)])
    return folder


def both_readers(logdir):
    """A folder's scalars, on which TensorBoard's Python loader and our reader must agree."""
    with tempfile.TemporaryDirectory() as copy:
        reader = migrated(download(logdir, copy))
    theirs = {tag: shown(reader, tag) for tag in reader.PluginTagToContent("scalars")}
    assert {tag: points for tag, points in theirs.items() if points} == curves(logdir)
    return curves(logdir)
