"""A shift-reduce TreeLSTM that judges whether one sentence follows from another, as in SNLI."""

import dataclasses
import math
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from checkpointing import Keep
from trainers import Evaluator, Trainer
from trainers.datasets import glove, snli
from trainers.datasets.vocabulary import UNKNOWN, Vocabulary
from trainers.models.common import Metadata, announce, require_fraction, require_positive, score
from trainers.models.shift_reduce import ShiftReduce
from trainers.models.trained import Trained

TARGET = {"epochs": 6}
DOWNLOADS = {"data": "snli", "glove": "glove"}

EXAMPLE = ("A young woman is running in the park.", "The person is sleeping.")


@dataclasses.dataclass(frozen=True)
class Config:
    data: Path | None = None
    """A folder of SNLI's train, dev and test files. Without it, pairs are generated."""
    glove: Path | None = None
    """Word vectors of any width, which stay fixed. Without them, vectors 50 wide are learned."""
    pool_dev: bool = False
    """For a small training file: add the dev pairs to it, and validate on a tenth of both."""
    batch_size: int = 64
    learning_rate: float = 0.002
    decay: float = 0.75
    """What the learning rate is multiplied by after each epoch."""
    units: int = 64
    """The width of a node of the tree."""
    tracker_units: int = 32
    hidden: int = 256
    """The width of the classifier."""
    dropout: float = 0.1

    def __post_init__(self) -> None:
        require_positive(
            self, "batch_size", "learning_rate", "decay", "units", "tracker_units", "hidden"
        )
        require_fraction(self, "dropout")


class Network(keras.Layer):
    """Encodes both sentences with the same weights, and classifies how they compare."""

    def __init__(self, config: Config, words: int, width: int) -> None:
        super().__init__()
        self.embedding = self.add_weight(
            (words, width),
            keras.initializers.RandomNormal(stddev=0.5),  # GloVe's scale.
            trainable=config.glove is None,
            name="embedding",
        )
        self.dropout = keras.layers.Dropout(config.dropout)
        self.encoder = ShiftReduce(width, config.units, config.tracker_units)
        self.classifier = keras.Sequential(
            [
                keras.Input((4 * config.units,)),
                keras.layers.LayerNormalization(),
                keras.layers.Dropout(config.dropout),
                keras.layers.Dense(config.hidden, activation="relu"),
                keras.layers.Dropout(config.dropout),
                keras.layers.Dense(len(snli.LABELS)),
            ]
        )
        self.built = True

    def call(self, ids: tf.Tensor, transitions: tf.Tensor, training: bool = False) -> tf.Tensor:
        """From the premises and then the hypotheses, [2 * batch, ...], to logits [batch, 3]."""
        words = self.dropout(tf.gather(self.embedding, ids), training=training)
        p, h = tf.split(self.encoder(words, transitions), 2)
        return self.classifier(tf.concat([p, h, p - h, p * h], 1), training=training)


def encode(sentences: Sequence[snli.Sentence], vocabulary: Vocabulary) -> list[tf.RaggedTensor]:
    """The ids and the transitions, a row for each sentence."""
    ids = vocabulary.encode(token for sentence in sentences for token in sentence.tokens)
    moves = np.fromiter((move for sentence in sentences for move in sentence.transitions), np.int32)
    lengths = np.array([len(sentence.tokens) for sentence in sentences])
    rows = tf.RaggedTensor.from_row_lengths
    return [rows(ids, lengths), rows(moves, 2 * lengths - 1)]


def batches(
    pairs: Sequence[snli.Pair], vocabulary: Vocabulary, size: int
) -> Callable[..., tf.data.Dataset]:
    """A function that deals an epoch's batches of ids, transitions and labels, in a new order.

    A batch takes as long as its longest sentence, so pairs of like length go together.
    """
    parts = encode([p.premise for p in pairs] + [p.hypothesis for p in pairs], vocabulary)
    lengths = np.array([max(len(p.premise.tokens), len(p.hypothesis.tokens)) for p in pairs])
    labels = tf.constant([pair.label for pair in pairs], tf.int64)

    def fetch(chosen: tf.Tensor) -> tuple:
        rows = tf.concat([chosen, chosen + len(pairs)], 0)
        return *(tf.gather(part, rows).to_tensor() for part in parts), tf.gather(labels, chosen)

    def epoch(_: int = 0) -> tf.data.Dataset:
        # The Trainer seeds NumPy anew for each epoch.
        order = np.lexsort((np.random.random(len(pairs)), lengths))
        groups = np.array_split(order, math.ceil(len(pairs) / size))
        np.random.shuffle(groups)
        ragged = tf.RaggedTensor.from_row_lengths(np.concatenate(groups), list(map(len, groups)))
        return tf.data.Dataset.range(len(groups)).map(lambda index: fetch(ragged[index]))

    return epoch


def pool_dev(data: snli.Pairs) -> snli.Pairs:
    """Splits the training and dev pairs anew, by premise, since several pairs share each one."""
    train: list[snli.Pair] = []
    dev: list[snli.Pair] = []
    for pair in data.train + data.dev:
        held_out = zlib.crc32(" ".join(pair.premise.tokens).encode()) % 10 == 0
        (dev if held_out else train).append(pair)
    if not (train and dev):
        raise ValueError(f"{data.source} has too few premises to split; leave --pool-dev out.")
    source = f"{data.source}, pooled into {len(train):,} to train on and {len(dev):,} to validate"
    return snli.Pairs(train, dev, data.test, source)


def read_words(data: snli.Pairs, path: Path | None) -> tuple[Vocabulary, np.ndarray | None]:
    """The vocabulary, and its vectors if there is a file of them."""

    def tokens(pairs: list[snli.Pair]) -> set[str]:
        return {token for p in pairs for token in p.premise.tokens + p.hypothesis.tokens}

    if path is None:
        return Vocabulary.build(tokens(data.train)), None
    # A fixed vector needs no training, so a word that only the other splits have keeps its own.
    vectors = glove.read(path, tokens(data.train + data.dev + data.test) - {UNKNOWN})
    if not vectors.words:
        raise ValueError(f"{path} has no word of these sentences; name other vectors.")
    announce(vectors.source)
    return Vocabulary([UNKNOWN, *vectors.words]), np.pad(vectors.values, [(1, 0), (0, 0)])


def build(config: Config, /, *, test: bool = False, **options: Any) -> Trainer:
    data = snli.load(config.data)
    data = pool_dev(data) if config.pool_dev else data
    announce(data.source)
    vocabulary, vectors = read_words(data, config.glove)
    metadata = Metadata(
        words=list(vocabulary.words), width=50 if vectors is None else vectors.shape[1]
    )
    model = Network(config, len(vocabulary), metadata["width"])
    if vectors is not None:
        model.embedding.assign(vectors)
        metadata["vectors"] = zlib.crc32(vectors.tobytes())  # A resume would put the old ones back.
    train = batches(data.train, vocabulary, config.batch_size)
    rate = keras.optimizers.schedules.ExponentialDecay(
        config.learning_rate, len(train()), config.decay, staircase=True
    )
    optimizer = keras.optimizers.RMSprop(rate)

    def judge(batch: tuple, training: bool = False) -> dict[str, tf.Tensor]:
        ids, transitions, labels = batch
        return score(labels, model(ids, transitions, training=training))

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        with tf.GradientTape() as tape:
            results = judge(batch, training=True)
        weights = model.trainable_weights
        optimizer.apply(tape.gradient(results["loss"], weights), weights)
        return results

    held_out = batches(data.test if test else data.dev, vocabulary, 128)()
    defaults: dict[str, Any] = {
        "evaluate": Evaluator(judge, held_out, weight=lambda batch: tf.size(batch[2])),
        "keep": Keep(best=1, metric="accuracy"),
    }
    state = {"model": model, "optimizer": optimizer, "facts": metadata}
    return Trainer(train_step, train, state, **defaults | options)


def predict(run: Trained, sentences: tuple[str, ...] = (), /) -> None:
    """Prints how likely it is that a premise entails a hypothesis, contradicts it, or neither.

    Args:
        sentences: The premise and the hypothesis, each in quotes, or neither for an example. A
            binary parse such as "( ( A dog ) runs )" is followed; plain text branches rightwards.
    """
    if len(sentences) not in (0, 2):
        raise ValueError(
            f"Give a premise and a hypothesis, each in quotes, or neither; got {len(sentences)}."
        )
    if not sentences:
        print("Premise: {}\nHypothesis: {}".format(*EXAMPLE), file=sys.stderr)
    pair = [snli.parse(sentence) for sentence in sentences or EXAMPLE]
    vocabulary = Vocabulary(run.metadata["words"])
    vocabulary.announce_unseen(token for sentence in pair for token in sentence.tokens)
    model = run.restore("model", Network(run.config, len(vocabulary), run.metadata["width"]))
    logits = model(*(part.to_tensor() for part in encode(pair, vocabulary)))
    probabilities = tf.nn.softmax(logits)[0].numpy()
    for label in np.argsort(-probabilities):
        print(f"{snli.LABELS[label]}\t{probabilities[label]:.3f}")
