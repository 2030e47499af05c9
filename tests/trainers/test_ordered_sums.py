import numpy as np
import tensorflow as tf

from trainers import Trainer


def test_sums_and_summed_gradients_go_from_left_to_right():
    # Only the last term's buffer can be reused, so a plain AddN would start with that.
    a, b, c = (tf.Variable(np.full(64, value, np.float32)) for value in (1e8, -1e8, 1))

    def train_step():
        with tf.GradientTape() as tape:
            total = tf.add_n([a, b, c + 0.5 * c])
        gradient = tape.gradient(total, c)
        return {"add_n": total[0], "plus": (a + b + tf.abs(c))[0], "gradient": gradient[0]}

    trainer = Trainer(train_step, None, {})
    before = tf.config.optimizer.get_experimental_options()

    assert trainer.train(steps=1).train == {"add_n": 1.5, "plus": 1, "gradient": 1.5}
    assert tf.config.optimizer.get_experimental_options() == before
    assert tf.function(train_step)()["add_n"] != 1.5, "TensorFlow no longer reorders sums."
