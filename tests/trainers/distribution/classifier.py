"""One classifier and one step function, for one device or many."""

import keras
import numpy as np
import tensorflow as tf

from trainers import Arrays, Evaluator, Trainer, replica_loss, set_seed

X = np.random.default_rng(0).normal(size=(36, 3)).astype(np.float32)
Y = (X.sum(axis=1, keepdims=True) > 0).astype(np.float32)


def classifier(
    logdir, strategy=None, *, normalize=False, logs_inside=False, arrays=False, **options
):
    """Batches of 7 split unevenly, and the last, of 1, leaves a replica with nothing."""
    set_seed(0)
    with (strategy or tf.distribute.get_strategy()).scope():
        layers = keras.layers
        hidden = [layers.Dense(4), layers.BatchNormalization(), layers.Dropout(0.2)]
        model = keras.Sequential([keras.Input((3,)), *hidden * normalize, layers.Dense(1)])
        optimizer = keras.optimizers.SGD(0.2, momentum=0.5)
        seen = keras.metrics.Sum(name="examples")

    def error(batch, training):
        logits = model(batch[0], training=training)
        return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(batch[1], logits))

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = error(batch, training=True)
            scaled = replica_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        if logs_inside:
            trainer.writer.scalar("inside", trainer.step_tensor)
        return {"loss": loss}

    def eval_step(batch):
        seen.update_state(tf.ones_like(batch[1]))
        return {"loss": error(batch, training=False)}

    data = tf.data.Dataset.from_tensor_slices((X, Y))
    trainer = Trainer(
        train_step,
        Arrays((X, Y), 7) if arrays else data.shuffle(len(X)).batch(7),
        {"model": model, "optimizer": optimizer},
        logdir=logdir,
        evaluate=Evaluator(eval_step, data.batch(7), metrics=[seen]),
        strategy=strategy,
        **{"log_every": 2, "quiet": True} | options,
    )
    return trainer
