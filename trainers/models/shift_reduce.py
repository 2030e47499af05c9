"""SPINN's sentence encoder (Bowman et al., 2016): a TreeLSTM that runs on a stack.

A tree is a row of transitions. Every row takes its next one at the same time, so sentences with
different trees share one batch and one loop.
"""

import keras
import tensorflow as tf

from trainers.datasets.trees import REDUCE, SHIFT


class ShiftReduce(keras.Layer):
    """Encodes sentences along their binary trees. Each node is an LSTM's h and c, side by side.

    Args:
        width: That of the word vectors.
        units: That of a node's h.
        tracker_units: That of the tracker, an LSTM that watches the stack and the next word, and
            so tells each reduction what surrounds it.
    """

    def __init__(self, width: int, units: int, tracker_units: int) -> None:
        super().__init__()
        self.units = units
        self.leaf = keras.layers.Dense(2 * units)
        self.leaf.build((None, width))
        self.tracker = keras.layers.LSTMCell(tracker_units)
        self.tracker.build((None, 3 * units))
        self.gates = keras.layers.Dense(5 * units)
        self.gates.build((None, 2 * units + tracker_units))
        self.built = True

    def join(self, left: tf.Tensor, right: tf.Tensor, context: tf.Tensor) -> tf.Tensor:
        """The TreeLSTM cell: a parent from two children, each with a forget gate of its own."""
        (left_h, left_c), (right_h, right_c) = tf.split(left, 2, 1), tf.split(right, 2, 1)
        gates = self.gates(tf.concat([left_h, right_h, context], 1))
        new, gates = tf.split(gates, [self.units, 4 * self.units], 1)
        admit, keep_left, keep_right, show = tf.split(tf.sigmoid(gates), 4, 1)
        c = admit * tf.tanh(new) + keep_left * left_c + keep_right * right_c
        return tf.concat([show * tf.tanh(c), c], 1)

    def call(self, words: tf.Tensor, transitions: tf.Tensor) -> tf.Tensor:
        """From words [batch, length, width] and transitions [batch, time] to [batch, units].

        Both are padded at the end, the transitions with 0.
        """
        batch, length = tf.shape(words)[0], tf.shape(words)[1]
        shifts = tf.cast(transitions == SHIFT, tf.int32)
        reduces = tf.cast(transitions == REDUCE, tf.int32)

        # What each step reads follows from the transitions alone, so it is worked out beforehand.
        # The stack rests on two entries of zeros, and zeros follow a sentence's last word.
        tops = 1 + tf.cumsum(shifts - reduces, axis=1, exclusive=True)
        shifted = tf.cumsum(shifts, axis=1, exclusive=True)
        remain = shifted < tf.reduce_sum(shifts, axis=1, keepdims=True)
        leaves = tf.gather(self.leaf(words), tf.minimum(shifted, length - 1), batch_dims=1)
        leaves = tf.where(remain[:, :, None], leaves, 0.0)
        rows = tf.range(batch)

        def step(state: tuple, now: tuple) -> tuple:
            (stack, *memory), (leaf, top, reduce) = state, now
            left, right = (tf.gather_nd(stack, tf.stack([rows, i], 1)) for i in (top - 1, top))
            seen = [node[:, : self.units] for node in (leaf, left, right)]
            context, memory = self.tracker(tf.concat(seen, 1), memory)
            node = tf.where(reduce[:, None] == 1, self.join(left, right, context), leaf)
            # A parent replaces its left child. Padding writes above the root, where nothing reads.
            slots = tf.stack([rows, top + 1 - 2 * reduce], 1)
            return tf.tensor_scatter_nd_update(stack, slots, node), *memory

        empty, blank = (
            tf.zeros((batch, length + 3, 2 * self.units)),
            tf.zeros((batch, self.tracker.units)),
        )
        steps = tf.transpose(leaves, (1, 0, 2)), tf.transpose(tops), tf.transpose(reduces)
        stack, *_ = tf.foldl(step, steps, (empty, blank, blank))
        return stack[:, 2, : self.units]
