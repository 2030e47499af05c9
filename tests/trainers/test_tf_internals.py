"""Fails when a release of TensorFlow changes a private name that the Trainer uses."""

import tensorflow as tf

from trainers import set_seed, tf_internals


def order():
    return [int(x) for x in tf.data.Dataset.range(20).shuffle(20)]


def test_a_temporary_seed_decides_shuffles_and_is_then_gone():
    set_seed(0)
    expected = order()
    set_seed(0)
    orders = []
    for seed in (1, 1, 2):
        with tf_internals.temporary_seed(seed):
            orders.append(order())

    assert orders[0] == orders[1] != orders[2]
    assert order() == expected


def test_op_types_are_recorded_only_inside():
    types = set()
    with tf_internals.intercepting_ops(lambda op_type, *_: types.add(op_type)):
        tf.math.cos(1.0)
    tf.math.sin(1.0)

    assert types == {"Cos"}


def test_a_call_says_which_variables_it_only_reads():
    read, written = tf.Variable(1.0), tf.Variable(1.0)
    inner = tf.function(lambda: written.assign(read + 1))
    graph = tf.function(lambda: inner()).get_concrete_function().graph

    (call,) = (op for op in graph.get_operations() if op.type.endswith("Call"))
    assert len(call.inputs) == 2
    assert len(tf_internals.read_only_inputs(call.node_def)) == 1
