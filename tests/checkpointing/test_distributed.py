"""Variables of tf.distribute strategies. Each test has a process of its own, for its devices."""

import os
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from checkpointing import CheckpointManager
from checkpointing.internal import Snapshot
from checkpointing.state import tensorflow
from checkpointing.state.tensorflow import components
from tests.checkpointing.helpers import find_variables, in_child, load, save
from tests.support.jobs import run_isolated


def split_cpu(count):
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )


def mirrored(count):
    return tf.distribute.MirroredStrategy([f"CPU:{index}" for index in range(count)])


def make(strategy):
    with strategy.scope():
        parts = [layers.Dense(3), layers.BatchNormalization(), layers.Dropout(0.2)]
        return {
            "model": keras.Sequential([keras.Input((2,)), *parts]),
            "optimizer": keras.optimizers.Adam(),
            "mean": keras.metrics.Mean(),
            "rng": tf.random.Generator.from_seed(1),
        }


def step_function(strategy, state):
    model = state["model"]
    if not state["optimizer"].built:  # Keras 3.10 cannot build it while a replica is traced
        with strategy.scope():
            state["optimizer"].build(model.trainable_weights)

    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(state["rng"].normal((4, 2)), training=True) ** 2)
        gradients = tape.gradient(loss, model.trainable_weights)
        state["optimizer"].apply(gradients, model.trainable_weights)
        state["mean"].update_state(loss)

    return tf.function(lambda: strategy.run(step), autograph=False)


def copies(state):
    return {
        key: [copy.numpy().tolist() for copy in components(variable)]
        for key, variable in find_variables(state).items()
    }


def check_mirrored(folder):
    split_cpu(3)
    two = mirrored(2)
    state = make(two)
    step_function(two, state)()
    saved, snapshot = copies(state), Snapshot(state)
    save(folder / "two", state)
    first, second = saved["model/layers/1/moving_mean"]
    assert first != second
    stored = [name for name, _ in tf.train.list_variables(folder / "two") if "/.replica/" in name]
    assert {name.partition("/.replica/")[0] for name in stored} == {
        "mean/count",
        "mean/total",
        "model/layers/1/moving_mean",
        "model/layers/1/moving_variance",
    }

    resumed = make(two)
    load(folder / "two", resumed)
    assert copies(resumed) == saved
    step_function(two, state)()
    step_function(two, resumed)()
    assert copies(resumed) == copies(state) != saved
    snapshot.restore()
    assert copies(state) == saved

    for strategy in (mirrored(3), tf.distribute.get_strategy()):
        other, count = make(strategy), strategy.num_replicas_in_sync
        load(folder / "two", other)
        loaded = copies(other)
        assert loaded.keys() == saved.keys()
        assert loaded["mean/count"] == [2] + [0] * (count - 1)
        assert np.isclose(other["mean"].result(), state["mean"].result())
        assert all(loaded[key] == saved[key][:1] * count for key in saved if "mean/" not in key)

    save(folder / "one", other)
    load(folder / "one", resumed)
    assert copies(resumed)["mean/count"] == [2, 0]
    assert copies(resumed)["model/layers/1/moving_mean"] == [first, first]


@pytest.mark.long
def test_mirrored_state_resumes_exactly_and_moves_to_other_replica_counts(tmp_path):
    in_child(check_mirrored, tmp_path)


def check_other_device(folder):
    split_cpu(2)
    with tf.device("CPU:1"):
        weights = [tf.Variable([1.0, 2.0]) for _ in range(3)]
    weights[0].sparse_read([0])  # from now on, each read of it is a copy on its device
    read, tensors, most = tensorflow.read, [], []

    def watched(variable):
        most.append(sum(tensor() is not None for tensor in tensors))
        tensors.extend(map(weakref.ref, values := read(variable)))
        return values

    tensorflow.read = watched
    with CheckpointManager(folder, {"w": weights}) as manager:
        manager.save(1)
        assert (most, [tensor() for tensor in tensors]) == ([0] * 3, [None] * 3)
        weights[0].assign([0, 0])
        manager.restore()
    assert (weights[0].numpy().tolist(), weights[0].value().device[-5:]) == ([1, 2], "CPU:1")


def test_a_save_holds_one_tensor_of_another_device_at_a_time_and_none_afterwards(tmp_path):
    in_child(check_other_device, tmp_path)


def check_parameter_server(folder):
    cluster = tf.train.ClusterSpec({"worker": ["127.0.0.1:2001"], "ps": ["127.0.0.1:2002"]})
    servers = [tf.distribute.Server(cluster, job, protocol="grpc") for job in cluster.jobs]
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    state = make(strategy)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    coordinator.schedule(step_function(strategy, state))
    coordinator.join()
    saved = copies(state)
    save(folder, state)

    resumed = make(strategy)
    load(folder, resumed)
    assert saved["optimizer/iterations"] == [1]
    assert copies(resumed) == saved
    assert all("/job:ps" in variable.device for variable in find_variables(resumed).values())
    assert len(servers) == 2
    os._exit(0)  # the servers cannot be stopped


@pytest.mark.slow
def test_variables_on_a_parameter_server_round_trip(tmp_path):
    run_isolated(check_parameter_server, tmp_path)
    assert load(tmp_path, make(tf.distribute.get_strategy())) == 0
