"""The jobs that the crash campaign kills. Each is a whole script, as a function of its logdir."""

import random
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import trainers
from trainers import Arrays, Evaluator, Trainer

STEPS = 200
CADENCES = {"log_every": 7, "save_every": 11, "quiet": True}


def _table() -> tuple[np.ndarray, np.ndarray]:
    trainers.set_seed(0)
    x = np.random.normal(size=(250, 8)).astype(np.float32)
    return x, np.sin(x.sum(axis=1, keepdims=True))


def _network() -> keras.Model:
    layers = keras.layers
    hidden = [layers.Dense(32, "relu"), layers.BatchNormalization(), layers.Dropout(0.2)]
    return keras.Sequential([keras.Input((8,)), *hidden, layers.Dense(1)])


def _descent(w: tf.Variable, x: tf.Tensor, y: tf.Tensor, rate: float = 0.05) -> dict:
    error = x @ w - y
    w.assign_sub(rate * tf.transpose(x) @ error / 16)
    return {"loss": tf.reduce_mean(error**2)}


def _keras_trainer(logdir: Path, model: keras.Model, optimizer, data, hooks) -> Trainer:
    def error(batch: tuple, training: bool = False) -> dict:
        return {"loss": tf.reduce_mean((model(batch[0], training=training) - batch[1]) ** 2)}

    def train_step(batch: tuple) -> dict:
        with tf.GradientTape() as tape:
            results = error(batch, training=True)
        optimizer.apply(tape.gradient(results, model.trainable_weights), model.trainable_weights)
        return results

    state, evaluate = {"model": model, "optimizer": optimizer}, Evaluator(error, data)
    return Trainer(
        train_step, data, state, logdir=logdir, evaluate=evaluate, hooks=hooks, **CADENCES
    )


def keras_layers(logdir: Path) -> None:
    """Dropout, batch statistics, a hook that acts, and evaluation on the shuffled training set."""
    data = tf.data.Dataset.from_tensor_slices(_table()).shuffle(250).batch(16)
    model, optimizer = _network(), keras.optimizers.Adam(0.03)
    plateau = trainers.ReduceLROnPlateau(optimizer, "loss", 0.5, patience=1, min_delta=0.01)
    hooks = [plateau, trainers.WeightHistograms(model)]
    _keras_trainer(logdir, model, optimizer, data, hooks).train(STEPS)


def stages(logdir: Path) -> None:
    """A layer thaws and the rate is cut between two calls of `train`."""
    data = Arrays(_table(), 16)
    body, optimizer = keras.layers.Dense(4, trainable=False), keras.optimizers.SGD(0.03, 0.5)
    model = keras.Sequential([keras.Input((8,)), body, keras.layers.Dense(1)])
    trainer = _keras_trainer(logdir, model, optimizer, data, [])
    trainer.train(STEPS // 3)
    body.trainable = True
    optimizer.learning_rate.assign(optimizer.learning_rate * 0.3)
    trainer.train(STEPS)


def global_noise(logdir: Path) -> None:
    """`tf.random` and unseeded `keras.random`, in the step and in the evaluation."""
    data, w = Arrays(_table(), 16), tf.Variable(tf.random.normal([8, 1]))

    def train_step(batch: tuple) -> dict:
        return _descent(w, tf.nn.dropout(batch[0], 0.2) + keras.random.normal([8]) / 9, batch[1])

    evaluate = Evaluator(lambda batch: {"x": tf.reduce_sum(w) + tf.random.normal([])}, data)
    Trainer(train_step, data, {"w": w}, logdir=logdir, evaluate=evaluate, **CADENCES).train(STEPS)


def eager_python(logdir: Path) -> None:
    """Python's generators in an eager step and in its data, and a number that a hook lowers."""
    x, y = _table()
    module = tf.Module()
    module.w, module.rate = tf.Variable(tf.zeros([8, 1])), 0.1

    def data(epoch: int):
        return ((x[rows], y[rows]) for rows in np.array_split(np.random.permutation(250), 16))

    def train_step(batch: tuple) -> dict:
        return _descent(
            module.w, batch[0] + np.random.rand() - random.random(), batch[1], module.rate
        )

    def lower(report: trainers.Report) -> None:
        module.rate *= 0.9

    options = {
        "evaluate": Evaluator(train_step, lambda: data(0)),
        "hooks": [lower],
        "mode": "eager",
    }
    Trainer(train_step, data, {"module": module}, logdir=logdir, **options, **CADENCES).train(STEPS)


def cached_pipeline(logdir: Path) -> None:
    """A cache after a shuffle, a random `map`, and an evaluation on one shuffled batch."""
    rows = tf.data.Dataset.from_tensor_slices(_table())
    w = tf.Variable(tf.zeros([8, 1]))
    data = rows.shuffle(250).batch(16).cache().shuffle(16)
    data = data.map(lambda x, y: (x + tf.random.normal([8]) / 9, y)).prefetch(2)

    def step(batch: tuple) -> dict:
        return _descent(w, *batch)

    evaluate = Evaluator(step, rows.shuffle(250).batch(16).take(1))
    Trainer(step, data, {"w": w}, logdir=logdir, evaluate=evaluate, **CADENCES).train(STEPS)


def endless_pipeline(logdir: Path) -> None:
    """A dataset that never ends, and a generator in the state."""
    rows = tf.data.Dataset.from_tensor_slices(_table())
    w = tf.Variable(tf.zeros([8, 1]))

    def step(batch: tuple) -> dict:
        return _descent(w, batch[0] + trainer.rng.normal([8]) / 9, batch[1])

    options = {"evaluate": Evaluator(step, rows.batch(64)), "evaluate_every": 16, **CADENCES}
    trainer = Trainer(step, rows.shuffle(99).repeat().batch(16), {"w": w}, logdir=logdir, **options)
    trainer.train(STEPS)


def keras_fit(logdir: Path) -> None:
    """`fit`, with callbacks that have state."""
    x, y = _table()
    model = _network()
    model.compile(keras.optimizers.SGD(0.05), "mse")
    callbacks = [
        keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=0.01),
        keras.callbacks.EarlyStopping(patience=99, restore_best_weights=True),
    ]
    options = {"validation_split": 0.2, "callbacks": callbacks, "log_every": 7, "save_every": 11}
    trainers.fit(model, x, y, 16, epochs=15, verbose=0, logdir=logdir, **options)


def own_loop(logdir: Path) -> None:
    """`Run` around a loop that carries a total, a list and a rate, and builds its model itself."""
    x, y = _table()
    data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(250).batch(16)
    model = keras.Sequential(
        [keras.layers.Dense(8), keras.layers.Dropout(0.2), keras.layers.Dense(1)]
    )
    optimizer, totals = keras.optimizers.Adam(0.03), []

    @tf.function
    def train_step(inputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            guess = model(inputs + tf.random.normal([8]) / 9, training=True)
            loss = tf.reduce_mean((guess - targets) ** 2)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return loss

    with trainers.Run(logdir, {"model": model, "optimizer": optimizer}, **CADENCES) as run:
        for _ in run.epochs(12):
            total = 0.0
            for index, batch in enumerate(run.batches(data)):
                total += index * float(loss := train_step(*batch)) * random.random()
                run.log(loss=loss)
            totals.append(total)
            optimizer.learning_rate.assign(optimizer.learning_rate * 0.9)
            run.log_eval(error=tf.reduce_mean((model(x) - y) ** 2), total=sum(totals))


JOBS = [
    keras_layers,
    global_noise,
    cached_pipeline,
    stages,
    eager_python,
    endless_pipeline,
    keras_fit,
    own_loop,
]
