"""Text for language models, in the manner of the Penn Treebank: a sentence a line, in words."""

import dataclasses
import random
from pathlib import Path

import numpy as np

from trainers.datasets import files
from trainers.datasets.vocabulary import Vocabulary

END = "<eos>"
_SPLITS = {"train": "train(ing)?", "valid": "(val|valid|validation|dev)", "test": "test"}


@dataclasses.dataclass(frozen=True)
class Corpus:
    """Three streams of int32 ids, with `<eos>` after each sentence."""

    train: np.ndarray
    valid: np.ndarray
    test: np.ndarray
    vocabulary: Vocabulary
    source: str


def load(folder: Path | None = None) -> Corpus:
    """Reads the three text files of `folder`, or generates sentences from a small grammar.

    The vocabulary is that of the training text. Other words become `<unk>`.
    """
    if folder is None:
        rng = random.Random(0)
        train, valid, test = (
            [word for _ in range(count) for word in [*_sentence(rng), END]]
            for count in (4000, 400, 400)
        )
    else:
        train, valid, test = (_read(Path(folder), split) for split in _SPLITS)
    vocabulary = Vocabulary.build(train, special=[END])
    details = f"{len(train):,} + {len(valid):,} + {len(test):,} tokens, {len(vocabulary):,} words"
    if unseen := sum(word not in vocabulary for word in valid + test):
        details += f"; {unseen:,} tokens that the training text lacks became <unk>"
    source = f"{'text generated from a small grammar' if folder is None else folder} ({details})"
    encode = vocabulary.encode
    return Corpus(encode(train), encode(valid), encode(test), vocabulary, source)


def _read(folder: Path, split: str) -> list[str]:
    # Mikolov's archive has ptb.char.train.txt beside ptb.train.txt.
    name = rf"(?<![a-z])(?<!ptb\.char\.){_SPLITS[split]}([-_]\w+)?(\.(txt|text|tokens|raw))?"
    path = files.find(folder, name, f"{split}.txt")
    words = [word for _, line in files.lines(path) for word in [*line.split(), END]]
    if not words:
        raise files.fault(path, "there is no text in it; give it one sentence a line.")
    return words


_NOUNS = ("baker", "pilot", "sailor", "farmer", "painter", "doctor", "robot", "neighbour")
_ADJECTIVES = ("old", "young", "tired", "clever", "quiet", "hungry")
_PLACES = ("harbour", "market", "bridge", "station", "garden")
_OBJECTS = {
    "eat": ("bread", "soup", "apples"),
    "read": ("letters", "maps", "poems"),
    "repair": ("boats", "clocks", "engines"),
    "sing": ("songs", "hymns"),
}


def _sentence(rng: random.Random) -> list[str]:
    """The verb agrees with a noun several words back, so a model has to remember."""
    plural = rng.random() < 0.5
    words = [rng.choice(("the", "some", "two") if plural else ("the", "one", "every"))]
    if rng.random() < 0.5:
        words.append(rng.choice(_ADJECTIVES))
    words.append(rng.choice(_NOUNS) + ("s" if plural else ""))
    if rng.random() < 0.5:
        words += [rng.choice(("near", "behind", "from")), "the", rng.choice(_PLACES)]
    verb = rng.choice(list(_OBJECTS))
    return [*words, verb + ("" if plural else "s"), rng.choice(_OBJECTS[verb])]
