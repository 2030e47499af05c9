"""The writer inside `tf.function`, and `tf.summary` inside the writer."""

import numpy as np
import pytest
import tensorflow as tf

from summaries import SummaryWriter, read_events, read_run
from tests.summaries.helpers import curves, eventually, files, steps


def logged(writer):
    writer.flush()
    events = list(read_events(files(writer.logdir)[0]))[1:]
    return [(event.step, event.summary) for event in events]


def test_compiled_code_logs_what_eager_code_does_from_one_trace(tmp_path, caplog):
    def log(writer, x):
        writer.scalar("a b", tf.cast(x[0, 0], tf.bfloat16), "family")
        writer.scalars({"constant": 1.5, "sum": tf.reduce_sum(x)})
        writer.histogram("h", [x, x])
        writer.image("i", x[None, ..., None], value_range=(tf.reduce_min(x), 9))
        writer.audio("a", x, tf.constant(8000))
        writer.generic("g", tf.cast(x, tf.bfloat16), tf.constant("note"), step=tf.size(x))
        writer.text("t", tf.strings.as_string(x[0, 0]))
        writer.step()

    with SummaryWriter(tmp_path / "a") as eager, SummaryWriter(tmp_path / "b") as compiled:
        function = tf.function(lambda x: log(compiled, x))
        for value in (1.0, 2.0, 3.0):
            log(eager, tf.fill([2, 3], value))
            function(tf.fill([2, 3], value))
        assert logged(compiled) == logged(eager)
        assert (compiled.global_step, len(logged(compiled))) == (3, 24)
    assert function.experimental_get_tracing_count() == 1
    assert "AutoGraph" not in caplog.text


def test_autograph_leaves_the_writer_alone(writer):
    attributes = vars(tf.autograph.experimental.do_not_convert(lambda: None))
    assert attributes.keys() - {"__wrapped__"} == vars(writer.scalar).keys()
    assert attributes.keys() == vars(writer.histogram).keys()


def test_a_compiled_loop_logs_in_order_at_the_step_that_it_assigns(writer):
    @tf.function
    def loop(start):
        for step in tf.range(start, start + 100):
            writer.step_tensor.assign(step)
            writer.scalar("x", step)
            writer.scalar("x", -step)

    loop(tf.constant(5, tf.int64))
    writer.scalar("host", 0)
    writer.flush()
    expected = [(step, sign * step) for step in range(5, 105) for sign in (1, -1)]
    assert curves(writer.logdir) == {"x": expected, "host": [(104, 0)]}
    writer.global_step = 7
    assert writer.step_tensor.numpy() == writer.state_dict()["step"] == 7


def test_record_every_works_around_and_inside_a_function(writer):
    @tf.function
    def log():
        writer.scalar("around", 0)
        with writer.record_every(3):
            writer.scalar("inside", 0)
        writer.step()

    with writer.record_every(2):
        for _ in range(5):
            log()
    log()
    writer.flush()
    assert steps(writer.logdir, "around") == [0, 2, 4, 5]
    assert steps(writer.logdir, "inside") == [0, 3]


def test_under_xla_the_error_says_to_return_the_value(writer):
    with pytest.raises(RuntimeError, match=r"'loss'.*Return the value"):
        tf.function(lambda x: writer.scalar("loss", x), jit_compile=True)(tf.ones([]))


def test_mistakes_raise_while_tracing(writer):
    with pytest.raises(RuntimeError, match="step_tensor"):
        tf.function(lambda: writer.global_step)()
    with pytest.raises(ValueError, match=r"'loss'.*one number"):
        tf.function(lambda x: writer.scalar("loss", x)).get_concrete_function(tf.ones([2]))


def test_as_default_relays_tf_summary_at_the_writers_step(writer):
    compiled = tf.function(lambda: tf.summary.scalar("compiled", 2.0))
    with writer.as_default(), writer.record_every(2):
        for _ in range(3):
            tf.summary.scalar("eager", 1.0)
            compiled()
            writer.step()
        tf.summary.histogram("own step", np.arange(4), step=8)
    writer.flush()
    assert curves(writer.logdir) == {"eager": [(0, 1), (2, 1)], "compiled": [(0, 2), (2, 2)]}
    assert read_run(writer.logdir).histograms("own step").steps.tolist() == [8]
    assert len(files(writer.logdir)) == 1


def test_as_default_and_record_every_can_be_entered_while_tracing(writer):
    @tf.function
    def log():
        with writer.as_default(), writer.record_every(2):
            tf.summary.scalar("x", 0.0)
        writer.step()

    for _ in range(5):
        log()
    writer.flush()
    assert steps(writer.logdir) == [0, 2, 4]


@pytest.mark.usefixtures("quick_timer")
def test_relayed_events_fall_on_the_right_side_of_a_state_and_need_no_flush(writer):
    with writer.as_default():
        tf.summary.scalar("x", 0.0, step=1)
        state = writer.state_dict()
        tf.summary.scalar("x", 0.0, step=2)
        writer.load_state_dict(state)
        tf.summary.scalar("x", 0.0, step=3)
        eventually(lambda: steps(writer.logdir) == [1, 3])


def test_the_writer_stays_on_the_first_cpu_under_any_device_or_strategy(tmp_path, python):
    python("""
        import tensorflow as tf

        cpu = tf.config.list_physical_devices("CPU")[0]
        halves = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(cpu, halves)
        strategy = tf.distribute.MirroredStrategy(["CPU:1", "CPU:0"])
        writer = SummaryWriter(logdir)
        with strategy.scope():
            assert not isinstance(writer.step_tensor, tf.distribute.DistributedValues)

        def log():
            with tf.device("CPU:1"):
                writer.scalar("x", tf.sin(0.0))
                writer.step()

        graph = tf.function(log).get_concrete_function().graph
        devices = {op.type: op.device[-5:] for op in graph.get_operations()}
        assert (devices["Sin"], devices["PyFunc"]) == ("CPU:1", "CPU:0"), devices
        with tf.device("CPU:1"):
            assert SummaryWriter(None).step_tensor.device.endswith("CPU:0")
        log()
        tf.function(lambda: strategy.run(log))()
        scope = writer.as_default()
        scope.__enter__()
        tf.summary.scalar("x", 0.0)  # and exit with everything open
    """)
    assert steps(tmp_path) == [0, 1, 2]


def test_a_muted_writer_records_nothing_and_what_was_traced_meanwhile_logs_later(writer):
    @tf.function
    def log():
        writer.scalar("traced", 1.0)
        with writer.record_every(1):
            writer.scalar("thinned", 1.0)

    with writer.muted(), writer.as_default():
        log()
        writer.scalar("eager", 1.0)
        writer.hparams({"rate": 0.1})
        writer.embedding("points", np.eye(2))
        tf.summary.scalar("relayed", 1.0)
    writer.step()
    log()
    writer.flush()

    assert set(read_run(writer.logdir).tags) == {"traced", "thinned"}
    assert curves(writer.logdir) == {"traced": [(1, 1.0)], "thinned": [(1, 1.0)]}
