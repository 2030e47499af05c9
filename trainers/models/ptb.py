"""A word-level LSTM language model for the Penn Treebank, or any text with a sentence a line."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import keras
import numpy as np
import tensorflow as tf

from checkpointing import Keep
from trainers import Evaluator, ReduceLROnPlateau, Report, Trainer
from trainers.datasets import corpus
from trainers.datasets.vocabulary import Vocabulary
from trainers.models.common import Metadata, announce, require_fraction, require_positive, use_cudnn
from trainers.models.trained import Trained

TARGET = {"epochs": 8}
DOWNLOADS = {"data": "ptb"}

SIZES = {"test": (20, 0.0), "small": (200, 0.2), "large": (650, 0.5)}  # Width and dropout.
OPTIMIZERS = {"sgd": (keras.optimizers.SGD, 20.0), "adam": (keras.optimizers.Adam, 0.002)}
PADDING = -1
WARM_UP_WORDS = 50


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of train, valid and test text. Without it, sentences are generated."""
    size: Literal["test", "small", "large"] = "small"
    """20 units, 200 with dropout 0.2, or 650 with dropout 0.5."""
    batch_size: int = 20
    window: int = 35
    """The words in a step. Gradients stop at its edge, and the LSTM's state goes on."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    learning_rate: float | None = None
    """By default 20 for SGD and 0.002 for Adam. It is divided by 4 when validation stalls."""
    clip: float = 0.25
    """The limit on the gradients' global norm."""
    hidden: int | None = None
    """The width of each LSTM, in place of the one that --size gives."""
    embedding: int | None = None
    """The width of a word's vector. By default it is that of the LSTMs."""
    layers: int = 2
    """How many LSTMs."""
    dropout: float | None = None
    """In place of the one that --size gives."""

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "window", "learning_rate", "clip")
        require_positive(self, "hidden", "embedding", "layers")
        require_fraction(self, "dropout")


class Network(keras.Layer):
    """LSTMs between an embedding and its transpose: input and output share their weights."""

    def __init__(self, config: Config, words: int, cudnn: bool | str = "auto") -> None:
        super().__init__()
        width, dropout = SIZES[config.size]
        self.width = config.hidden or width
        dropout = dropout if config.dropout is None else config.dropout
        embedding = config.embedding or self.width
        self.embedding = self.add_weight((words, embedding), uniform(0.1), name="embedding")
        self.bias = self.add_weight((words,), "zeros", name="bias")
        # Dropout stays outside the LSTMs, and their activations are the defaults, as cuDNN needs.
        self.dropout = keras.layers.Dropout(dropout)
        self.lstms = [
            keras.layers.LSTM(
                self.width,
                kernel_initializer=uniform(self.width**-0.5),
                recurrent_initializer=uniform(self.width**-0.5),
                unit_forget_bias=False,
                return_sequences=True,
                return_state=True,
                use_cudnn=cudnn,
            )
            for _ in range(config.layers)
        ]
        for layer, lstm in enumerate(self.lstms):
            lstm.build((None, None, self.width if layer else embedding))
        self.projection = None
        if embedding != self.width:
            self.projection = self.add_weight((self.width, embedding), name="projection")
        self.built = True

    def blank(self, batch_size: int) -> tf.Tensor:
        """The carry before any word: [layer, h or c, batch, width]."""
        return tf.zeros((len(self.lstms), 2, batch_size, self.width))

    def call(self, ids: tf.Tensor, carry: tf.Tensor, training: bool = False) -> tuple:
        """From ids [batch, time] to the next words' logits [batch * time, words], and the carry."""
        x, carries = self.dropout(tf.gather(self.embedding, ids), training=training), []
        for layer, lstm in enumerate(self.lstms):
            x, h, c = lstm(x, initial_state=[carry[layer, 0], carry[layer, 1]])
            x = self.dropout(x, training=training)
            carries.append([h, c])
        x = tf.reshape(x, (-1, self.width))
        x = x if self.projection is None else tf.matmul(x, self.projection)
        logits = tf.matmul(x, self.embedding, transpose_b=True)
        return tf.nn.bias_add(logits, self.bias), tf.convert_to_tensor(carries)


def uniform(limit: float) -> keras.Initializer:
    return keras.initializers.RandomUniform(-limit, limit)


def windows(ids: np.ndarray, end: int, config: Config) -> tf.data.Dataset:
    """Inputs and targets [batch, window]. Each row goes on where it left off in the last batch.

    Every word is a target once. The rest of the last window is padding.
    """
    rows, window = config.batch_size, config.window

    def fold(stream: np.ndarray, fill: int) -> np.ndarray:
        folded = np.full((rows, math.ceil(len(ids) / rows / window) * window), fill, np.int32)
        for row, part in zip(folded, np.array_split(stream, rows), strict=True):
            row[: len(part)] = part
        return folded.reshape(rows, -1, window).swapaxes(0, 1)

    inputs = np.concatenate([[end], ids[:-1]])
    return tf.data.Dataset.from_tensor_slices((fold(inputs, end), fold(ids, PADDING)))


def build(config: Config, /, *, test: bool = False, **options: Any) -> Trainer:
    data = corpus.load(config.data)
    announce(data.source)
    model = Network(config, len(data.vocabulary), use_cudnn(options))
    # The LSTMs' state goes on from batch to batch, so it is saved like any other variable.
    carry = tf.Variable(model.blank(config.batch_size), trainable=False)
    kind, rate = OPTIMIZERS[config.optimizer]
    optimizer = kind(config.learning_rate or rate, global_clipnorm=config.clip)

    def read(batch: tuple, training: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """Moves the carry on by a window. Returns the summed loss, and the number of words."""
        inputs, targets = batch[0], tf.reshape(batch[1], [-1])
        logits, after = model(inputs, carry.read_value(), training=training)
        carry.assign(after)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(targets, 0), logits)
        is_word = tf.cast(targets != PADDING, tf.float32)
        return tf.reduce_sum(losses * is_word), tf.reduce_sum(is_word)

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            total, words = read(batch, training=True)
            loss = total / words
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    def eval_step(batch: tuple) -> dict[str, tf.Tensor]:
        total, words = read(batch, training=False)
        return {"loss": total / words, "words": words}

    end = data.vocabulary[corpus.END]
    # The Trainer undoes what an evaluation changes, so it can borrow the carry.
    evaluator = Evaluator(
        eval_step,
        windows(data.test if test else data.valid, end, config),
        weight="words",
        before=lambda: carry.assign(tf.zeros_like(carry)),
    )

    def evaluate() -> dict[str, float]:
        loss = evaluator()["loss"]
        return {"loss": loss, "perplexity": np.exp(loss)}

    sample = sampler(model, data.vocabulary)

    def show(report: Report) -> None:
        report.writer.scalar("perplexity", np.exp(report.train["loss"]))
        if report.eval is not None:
            rng = np.random.default_rng(0)
            lines = [f"    {' '.join(sample([], 30, 1.0, rng))}" for _ in range(5)]
            report.eval_writer.text("samples", "\n".join(lines))  # As code, or <unk> is HTML.

    defaults: dict[str, Any] = {
        "evaluate": evaluate,
        "hooks": [ReduceLROnPlateau(optimizer, "perplexity", factor=0.25, patience=1), show],
        "keep": Keep(best=1, metric="perplexity"),
    }
    metadata = Metadata(words=list(data.vocabulary.words))
    state = {"model": model, "optimizer": optimizer, "carry": carry, "facts": metadata}
    return Trainer(train_step, windows(data.train, end, config), state, **defaults | options)


def forward(state: Mapping[str, Any], batch: tuple) -> tf.Tensor:
    return state["model"](batch[0], state["carry"].read_value())[0]


def sampler(model: Network, vocabulary: Vocabulary) -> Callable[..., list[str]]:
    """A function that continues a sentence until it ends, or has `length` more words."""
    step = tf.function(lambda word, carry: model(word, carry))

    def sample(
        start: Sequence[str], length: int, temperature: float, rng: np.random.Generator
    ) -> list[str]:
        carry = model.blank(1)
        # In training a sentence always follows another, so one is made up first and dropped.
        for given, limit in (([], WARM_UP_WORDS), (start, length)):
            words = [corpus.END, *given]
            for position in range(len(given) + limit):
                logits, carry = step(tf.constant([[vocabulary[words[position]]]]), carry)
                if position >= len(given):
                    # The largest logit after Gumbel noise is a draw from the softmax.
                    noisy = logits.numpy()[0] + temperature * rng.gumbel(size=len(vocabulary))
                    if (word := vocabulary.words[noisy.argmax()]) == corpus.END:
                        break
                    words.append(word)
        return words[1:]

    return sample


def predict(
    run: Trained,
    text: tuple[str, ...] = (),
    /,
    *,
    count: int = 1,
    length: int = 50,
    temperature: float = 1.0,
    seed: int = 0,
) -> None:
    """Continues a sentence, or makes one up.

    Args:
        text: How it starts.
        count: How many to print.
        length: The most words to add, if the sentence does not end first.
        temperature: Lower is more cautious, and 0 always takes the likeliest word.
        seed: Another gives other sentences.
    """
    if min(count, length) < 1:
        raise ValueError(f"--count is {count} and --length is {length}; give 1 or more of each.")
    if not (0 <= temperature < math.inf and seed >= 0):
        raise ValueError(f"--temperature is {temperature} and --seed is {seed}; give 0 or more.")
    vocabulary = Vocabulary(run.metadata["words"])
    model = run.restore("model", Network(run.config, len(vocabulary)))
    start = " ".join(text).split()
    vocabulary.announce_unseen(start)
    sample, rng = sampler(model, vocabulary), np.random.default_rng(seed)
    for _ in range(count):
        print(*sample(start, length, temperature, rng))
