"""Scripts as people write them, and a way to start one again after an edit."""

import itertools
import runpy
import textwrap

from trainers.run import lineage

HEAD = """
import keras, numpy as np, tensorflow as tf
from trainers import *

set_seed(0)
x = np.random.normal(size=(24, 4)).astype("float32")
y = x[:, :1] * 2
"""

FIT = f"""{HEAD}
PENALTY = 0.01

class Scale(keras.Layer):
    def call(self, inputs, training=False):
        if training:
            return inputs * 1.5
        return inputs * 1.25

def loss(target, guess):
    error = keras.ops.square(target - guess)
    return error + PENALTY * guess

def rate(epoch):
    return 0.1 / (1 + epoch)

inputs = keras.Input([4])
hidden = keras.layers.Dense(4, "relu")(inputs)
model = keras.Model(inputs, keras.layers.Dense(1)(Scale()(hidden + inputs)))
model.compile(keras.optimizers.Adam(0.01, beta_1=0.9), loss, metrics=["mae"], **COMPILE)
# Ready.
callbacks = [keras.callbacks.LearningRateScheduler(rate)]
held = x[16:], y[16:]
result = fit(model, x[:16], y[:16], 8, TARGET, 0, callbacks, validation_data=held, **RUN)
"""

TRAINER = f"""{HEAD}
PENALTY = 0.01
model = keras.Sequential([keras.Input([4]), keras.layers.Dense(4, "relu"), keras.layers.Dense(1)])
schedule = keras.optimizers.schedules.CosineDecay(0.1, 100)
optimizer = keras.optimizers.SGD(schedule, momentum=0.9)

def train_step(batch):
    with tf.GradientTape() as tape:
        error = tf.square(model(batch[0]) - batch[1])
        loss = tf.reduce_mean(error) + PENALTY * tf.reduce_sum(model.weights[0])
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return {{"loss": loss}}

def score(batch):
    return {{"error": tf.reduce_max(tf.abs(model(batch[0]) - batch[1]))}}

data = Arrays((x[:16], y[:16]), 8)
evaluate = Evaluator(score, Arrays((x[16:], y[16:]), 8))
# Ready.
hooks = [EarlyStopping("error", 50)]
state = {{"model": model, "optimizer": optimizer}}
trainer = Trainer(train_step, data, state, evaluate=evaluate, hooks=hooks, mode=MODE, **RUN)
result = trainer.train(epochs=TARGET)
"""

_numbers = itertools.count()


def edited(script, *pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in script, old
        script = script.replace(old, new)
    return script


def start(folder, script, target=1, mode="graph", logdir="run", **options):
    """Runs a script as a new process would, and returns its globals."""
    lineage._by_logdir.clear()
    lineage._finished.clear()
    path = folder / f"script_{next(_numbers)}.py"
    path.write_text(textwrap.dedent(script))
    compiling = {"run_eagerly": mode == "eager", "jit_compile": mode == "xla"}
    run = {"logdir": folder / logdir, **options}
    names = {"TARGET": target, "MODE": mode, "COMPILE": compiling, "RUN": run, "FOLDER": folder}
    return runpy.run_path(str(path), names, "__main__")


def bits(names):
    return [weight.tobytes() for weight in names["model"].get_weights()]
