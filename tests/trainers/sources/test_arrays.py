"""`Arrays` as a Trainer's data, and by itself."""

import collections

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import kernels

from tests.support.toy import ROWS, shuffled, toy, weights
from tests.trainers.sources.reading import Heard
from trainers import ChangedError, Evaluator, Trainer, set_seed
from trainers.run import schedule
from trainers.sources import indexed, open_source, tensors
from trainers.sources.arrays import Arrays
from trainers.testing import assert_resumable

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def seen_by_a_step(data, epochs=1, mode="graph", seed=0, pick=lambda batch: batch):
    set_seed(seed)
    seen = []

    def step(batch):
        tf.numpy_function(lambda rows: seen.append(rows.tolist()), [pick(batch)], [])

    Trainer(step, data, {}, mode=mode, quiet=True).train(epochs=epochs)
    return seen


def mapped(array, path):
    np.save(path / "rows.npy", array)
    return np.load(path / "rows.npy", mmap_mode="r")


def test_each_epoch_has_every_row_once_in_an_order_of_its_own_and_of_the_seed():
    data = Arrays(np.arange(22), 5)
    batches = seen_by_a_step(data, epochs=2)

    assert [len(batch) for batch in batches] == [5, 5, 5, 5, 2] * 2
    first, second = np.concatenate(batches[:5]).tolist(), np.concatenate(batches[5:]).tolist()
    assert sorted(first) == sorted(second) == list(range(22))
    assert list(range(22)) != first != second
    assert [batch.numpy().tolist() for batch in data] == batches[:5]
    assert seen_by_a_step(data, epochs=2, mode="eager") == batches
    assert seen_by_a_step(data, seed=1, mode="eager") != batches[:5]


def test_drop_remainder_leaves_out_other_rows_in_each_epoch():
    batches = seen_by_a_step(Arrays(np.arange(22), 5, drop_remainder=True), 3, "eager")

    assert [len(batch) for batch in batches] == [5] * 12
    assert len(set(np.concatenate(batches))) > 20


def test_rows_stay_together_in_any_structure():
    pair = collections.namedtuple("Pair", "x y")
    ids = np.arange(7)
    inputs = {"z": tf.constant(ids * 2), "a": (ids * 3).astype(">i4"), "none": None}
    for batch in Arrays(pair(inputs, ids.tolist()), 3):
        assert batch.x["none"] is None
        assert (batch.x["z"].numpy() == batch.y.numpy() * 2).all()
        assert (batch.x["a"].numpy() == batch.y.numpy() * 3).all()


@pytest.mark.parametrize("dtype", [str, object, np.dtypes.StringDType()])
@pytest.mark.parametrize("device_bytes", [0, 2**20])
def test_strings(dtype, device_bytes, monkeypatch):
    monkeypatch.setattr(indexed, "DEVICE_BYTES", device_bytes)
    data = Arrays(np.array(["é", "", "b c", "d", "e"], dtype), 2, shuffle=False)

    assert seen_by_a_step(data) == [["é".encode(), b""], [b"b c", b"d"], [b"e"]]


@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_neither_cuts_nor_where_the_rows_lie_change_a_bit(mode, tmp_path, monkeypatch):
    def train(rows):
        set_seed(0)
        layers = keras.layers
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.5)]
        model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1)])
        optimizer = keras.optimizers.SGD(0.1, 0.5)

        def step(batch):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(model(batch, training=True) ** 2)
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return {"loss": loss, "step": trainer.step_tensor}

        state = {"model": model, "optimizer": optimizer}
        trainer = Trainer(step, Arrays(rows, 2), state, mode=mode, quiet=True)
        report = trainer.train(steps=30)
        assert report.train["step"] == 15.5
        return [weight.tobytes() for weight in model.get_weights()], report.train

    long = train(ROWS)
    monkeypatch.setattr(schedule, "LOOP_SECONDS", 0)

    assert train(mapped(ROWS, tmp_path)) == long


INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64")


def integer_columns():
    """Random bits, in rows that fill whole words and rows that do not."""
    noise = np.random.default_rng(0).integers(256, size=(6, 3, 8), dtype=np.uint8)
    columns = {name: noise.view(name) for name in INTEGERS}
    columns |= {f"one {name}": column[:, 0, 0] for name, column in columns.items()}
    return columns | {"pixels": noise[:, :, :3], "real": noise.astype("float32")}


@pytest.mark.parametrize("device_bytes", [0, 2**30], ids=["windows", "whole"])
def test_a_gpu_has_a_kernel_for_each_table_that_it_gathers_from(device_bytes, monkeypatch):
    def types_on_a_gpu(op_type):
        return {
            tf.as_dtype(dtype)
            for kernel in kernels.get_registered_kernels_for_op(op_type).kernel
            for constraint in kernel.constraint
            for dtype in constraint.allowed_values.list.type
            if kernel.device_type == "GPU" and constraint.name == "Tparams"
        }

    if not (possible := types_on_a_gpu("GatherV2") - {tf.int32}):  # int32 lies on the host.
        pytest.skip("this build of TensorFlow has no kernels for GPUs")
    monkeypatch.setattr(tensors, "_has_gpu", lambda: True)
    monkeypatch.setattr(indexed, "DEVICE_BYTES", device_bytes)
    source = open_source(Arrays(integer_columns(), 2), 0, Heard())
    source.prepare()
    cursor = source.cursor(2)
    apply = tf.function(lambda tables: cursor.apply(lambda batch: batch, cursor.value, tables))

    graph = apply.get_concrete_function(cursor.tables).graph

    for table in graph.inputs[: len(cursor.tables)]:
        assert [op.type for op in table.consumers()] == ["GatherV2"]
        assert table.dtype in possible


@pytest.mark.parametrize("xla", [False, True], ids=["graph", "xla"])
def test_integers_that_are_packed_for_a_gpu_come_back_bit_for_bit(xla, monkeypatch):
    monkeypatch.setattr(tensors, "_has_gpu", lambda: True)
    source = open_source(Arrays(integer_columns(), 2), 0, Heard())
    expected, cursor = source.peek(), source.cursor(2)
    apply = tf.function(
        lambda tables: cursor.apply(lambda batch: batch, cursor.value, tables)[0], jit_compile=xla
    )

    for name, column in apply(cursor.tables).items():
        np.testing.assert_array_equal(column.numpy(), expected[name].numpy(), strict=True)


def test_xla_compiles_one_program_for_blocks_of_any_length():
    trainer = toy(None, lambda: Arrays(ROWS, 2), mode="xla", log_every=7, evaluate=None)
    trainer.train(steps=40)

    ((_, loop, _),) = trainer._stepper.engine._loop._traced
    assert loop.function_def.attr["_XlaMustCompile"].b


def test_xla_takes_a_step_whose_shapes_come_from_the_batch():
    def step(batch):
        return {"sum": tf.reduce_sum(tf.random.stateless_uniform([batch[0]], [1, 2], 1, 1))}

    data = Arrays(np.int32([1, 2, 3]), 1)

    assert Trainer(step, data, {}, mode="xla", quiet=True).train(epochs=1).train == {"sum": 2}


@pytest.mark.parametrize("mode", ["eager", "xla"])
def test_it_resumes(mode):
    def make(logdir):
        return toy(logdir, lambda: Arrays(ROWS, 5), mode=mode, evaluate=None)

    assert_resumable(make, steps=12, stops=[4, 10])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (lambda: Arrays(np.where(ROWS[13, 1] == ROWS, 0, ROWS), 5), "data: arrays has changed"),
        (lambda: Arrays(ROWS[:21], 5), "rows was 22, and is now 21"),
        (lambda: Arrays(ROWS, 11), "batch_size was 5, and is now 11"),
    ],
)
def test_a_change_is_noticed_and_named(data, cause, tmp_path):
    toy(tmp_path, lambda: Arrays(ROWS, 5), mode="eager").train(steps=4)

    with pytest.raises(ChangedError, match=cause):
        toy(tmp_path, data, mode="eager").train(steps=9)
    assert toy(tmp_path, data, mode="eager", allow_changes=True).train(steps=9).step == 9


def test_a_run_may_change_between_tf_data_and_arrays(tmp_path):
    toy(tmp_path, shuffled, mode="eager").train(steps=7)
    options = {"mode": "eager", "allow_changes": True}
    assert toy(tmp_path, lambda: Arrays(ROWS, 5), **options).train(epochs=3).step == 15
    assert toy(tmp_path, shuffled, **options).train(epochs=4).step == 20

    log = (tmp_path / "train.log").read_text()
    assert "is now Arrays" in log
    assert "Resumed at step 7, in epoch 2, after batch 2" in log


def test_evaluating_on_the_training_arrays_changes_nothing():
    data, results = Arrays(ROWS, 5), []
    for evaluate in (None, Evaluator(lambda batch: {"mean": tf.reduce_mean(batch)}, data)):
        trainer = toy(None, lambda: data, evaluate=evaluate, evaluate_every=2, mode="eager")
        report = trainer.train(steps=8)
        results.append(weights(trainer))

    assert results[0] == results[1]
    assert report.eval["mean"] == pytest.approx(ROWS.mean())


def test_a_memory_map_of_a_terabyte_is_read_by_the_batch(tmp_path):
    rows = np.memmap(tmp_path / "sparse", np.uint8, "w+", shape=(2**22, 2**18))
    data = Arrays(rows, 2)
    trainer = Trainer(lambda x: {"max": tf.reduce_max(x)}, data, {}, logdir=tmp_path, quiet=True)

    assert trainer.train(steps=3).train == {"max": 0}
    (tmp_path / "sparse").unlink()


def test_a_worker_reads_only_its_own_rows():
    ids = np.arange(1, 11)
    source = tensors.TensorSource(
        Arrays(ids, 4, shuffle=False), 0, None, lambda size: slice(size // 2, size)
    )
    source.prepare()

    assert source.cursor(9).tables[1].numpy().tolist() == [0, 0, 3, 4, 0, 0, 7, 8]
    assert [x.numpy().tolist() for x in source.take(9)] == [[0, 0, 3, 4], [0, 0, 7, 8], [0, 10]]


@pytest.mark.parametrize(
    ("arrays", "size", "message"),
    [
        ((ROWS, {"y": ROWS[1:]}), 5, r"arrays\[0\] has 22, arrays\[1\]\['y'\] has 21"),
        ([ROWS, ROWS], 5, "could be rows or columns"),
        ((ROWS, 3), 5, r"arrays\[1\] is a int without rows"),
        ({"name": np.array(["a", None])}, 5, r"arrays\['name'\] cannot become a tensor"),
        (np.zeros(3, "datetime64[s]"), 5, "cannot become a tensor"),
        ([[1], [2, 3]], 5, "rows of one shape"),
        (tf.ragged.constant([[1], []]), 5, "batch it with tf.data"),
        (ROWS[:0], 5, "no rows"),
        ({}, 5, "no rows"),
        (ROWS, 0, "batch_size is 0"),
        (ROWS, 2.5, "batch_size is 2.5"),
        (ROWS, 23, "leaves no batch"),
    ],
)
def test_bad_arguments_are_refused_by_name(arrays, size, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Arrays(arrays, size, drop_remainder=True)
