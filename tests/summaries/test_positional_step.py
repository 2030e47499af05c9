"""A step that follows the value without its name, as tensorboardX takes it."""

import numpy as np
import pytest
import tensorflow as tf

from summaries import read_events, read_run
from tests.summaries.helpers import files

pytestmark = pytest.mark.filterwarnings("error")


def logged_steps(writer):
    writer.flush()
    return {e.step for path in files(writer.logdir) for e in read_events(path) if e.summary.value}


@pytest.mark.parametrize("step", [300, np.int32(300), tf.Variable(300)], ids=type)
@pytest.mark.parametrize(
    ("kind", "args", "options"),
    [
        ("scalar", ["t", 1], {}),
        ("scalar", ["t", 1], {"family": "f"}),
        ("scalars", [{"t": 1}], {}),
        ("histogram", ["t", [1]], {}),
        ("weights", [{"t": np.ones(2)}], {}),
        ("text", ["t", "words"], {}),
        ("generic", ["t", 1], {}),
        ("image", ["t", [[1]]], {}),
        ("video", ["t", [[[1]]]], {}),
        ("audio", ["t", [0]], {"sample_rate": 8000}),
        ("pr_curve", ["t", [1], [1]], {}),
        ("mesh", ["t", [[1, 2, 3]]], {}),
        ("embedding", ["t", np.eye(2)], {}),
    ],
)
def test_a_number_that_can_mean_nothing_else_is_the_step(writer, kind, args, options, step):
    getattr(writer, kind)(*args, step, **options)
    assert logged_steps(writer) == {300}


def test_it_is_read_each_time_that_compiled_code_runs(writer):
    log = tf.function(lambda step: writer.scalar("t", 1.0, step))
    for step in (0, 7):
        log(tf.constant(step))
    assert logged_steps(writer) == {0, 7}


@pytest.mark.parametrize(
    "log",
    [
        lambda writer: writer.image("t", [[1]], 5),
        lambda writer: writer.audio("t", [0], 5),
        lambda writer: writer.audio("t", [0], 2000),
        lambda writer: writer.audio("t", [0], 2000, 44100),
        lambda writer: writer.histogram("t", [1], 5, 1.8e9),
        lambda writer: writer.scalar("t", 1, 5, step=6),
        lambda writer: writer.scalar("t", 1, family=5),
    ],
)
def test_a_number_that_could_mean_something_else_is_refused(writer, log):
    with pytest.raises(ValueError, match="by name, as step="):
        log(writer)
    assert logged_steps(writer) == set()


def test_a_family_in_that_place_keeps_its_meaning(writer):
    writer.scalar("t", 1, "f", step=3)
    with pytest.raises(TypeError, match="'f' by position, as well as family='g'"):
        writer.scalar("t", 1, "f", family="g")
    assert logged_steps(writer) == {3}
    assert read_run(writer.logdir).tags == {"f/t": "scalar"}


def test_a_rate_or_a_colour_in_that_place_keeps_its_meaning(writer):
    writer.audio("usual", [0], 16000)
    writer.audio("unusual", [0], 4000, step=0)
    writer.image("grey", [[np.nan]], 5, step=0)
    assert logged_steps(writer) == {0}
    run = read_run(writer.logdir)
    assert [run.audio(tag).values[0].sample_rate for tag in ("usual", "unusual")] == [16000, 4000]
    assert run.images("grey").values[0].numpy().item() == 5
