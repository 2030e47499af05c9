"""Sentence pairs of the Stanford Natural Language Inference corpus, as `.jsonl` or `.txt`."""

import dataclasses
import functools
import json
import random
import re
from collections.abc import Iterator
from pathlib import Path

from trainers.datasets import delimited, files, trees
from trainers.datasets.trees import Sentence

LABELS = ("entailment", "neutral", "contradiction")
_FIELDS = ("gold_label", "sentence1_binary_parse", "sentence2_binary_parse")
_SPLITS = {"train": "train", "dev": "(dev|val|valid|validation)", "test": "test"}


@dataclasses.dataclass(frozen=True, slots=True)
class Pair:
    """Two sentences, and what the first says of the second, as an index into `LABELS`."""

    premise: Sentence
    hypothesis: Sentence
    label: int


@dataclasses.dataclass(frozen=True)
class Pairs:
    """The three splits of a corpus."""

    train: list[Pair]
    dev: list[Pair]
    test: list[Pair]
    source: str


def load(folder: Path | None = None) -> Pairs:
    """Reads the three splits in `folder`, or generates pairs from a small grammar.

    Pairs on which the annotators did not agree are left out, and counted in `source`.
    """
    if folder is None:
        rng = random.Random(0)
        train, dev, test = ([_generate(rng) for _ in range(count)] for count in (3000, 300, 300))
        skipped: tuple[int, ...] = ()
    else:
        paths = [_find(Path(folder), split) for split in _SPLITS]
        (train, dev, test), skipped = zip(*map(_read, paths), strict=True)
    details = f"{len(train):,} + {len(dev):,} + {len(test):,} pairs"
    if sum(skipped):
        details += f"; {sum(skipped):,} with no agreed label left out"
    origin = "pairs generated from a small grammar" if folder is None else folder
    return Pairs(train, dev, test, f"{origin} ({details})")


def parse(sentence: str) -> Sentence:
    """Reads a binary parse, `( ( A dog ) runs )`, or plain text as `trees.from_text` does."""
    bracketed = re.fullmatch(r"\([\s(].*|\(.*\)", sentence.strip(), re.DOTALL)
    try:
        return trees.from_brackets(sentence) if bracketed else trees.from_text(sentence)
    except ValueError as error:
        raise ValueError(f"Cannot read {files.quote(sentence)}: {error}") from None


def _find(folder: Path, split: str) -> Path:
    name = rf"(?<![a-z]){_SPLITS[split]}([-_]\w+)?\.(jsonl|txt|tsv|csv)"
    formats = [".txt", ".jsonl", ".tsv", ".csv"]
    return files.find(folder, name, f"snli_1.0_{split}.jsonl", prefer=formats)


def _read(path: Path) -> tuple[list[Pair], int]:
    tree = functools.lru_cache(maxsize=16)(trees.from_brackets)  # Neighbours share a premise.
    pairs, skipped = [], 0
    for number, record in _records(path):
        try:
            for field in _FIELDS:
                if not isinstance(record.get(field), str):
                    raise ValueError(f"this pair has no {field}; add it, or remove the line.")
            label, premise, hypothesis = (record[field].strip().lower() for field in _FIELDS)
            if label == "-":
                skipped += 1
            elif label in LABELS:
                pairs.append(Pair(tree(premise), tree(hypothesis), LABELS.index(label)))
            else:
                raise ValueError(f"{files.quote(label)} is no label; use {', '.join(LABELS)} or -.")
        except ValueError as error:
            raise files.fault(path, str(error), number) from None
    if not pairs:
        cause = f"there are no labelled pairs in it; use a file with {', '.join(_FIELDS)}."
        raise files.fault(path, cause)
    return pairs, skipped


def _records(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Yields each pair's fields by their lower-case names, from either format."""
    header: list[str] = []
    delimiter, started = "\t", False
    for number, text in files.lines(path):
        if text.lstrip().startswith(("#", "//", "```")):
            continue
        if text.lstrip().startswith("{"):
            try:
                record = {name.lower(): value for name, value in json.loads(text).items()}
            except json.JSONDecodeError as error:
                cause = f"this is not whole JSON ({error.msg}); mend it, or fetch the file again."
                raise files.fault(path, cause, number) from None
        elif re.search("gold.?label", text, re.IGNORECASE):
            delimiter, started = max("\t,;|", key=text.count), True
            header = [name.lower().replace(" ", "_") for name in _cells(text, delimiter)]
            continue
        else:
            cells = _cells(text, delimiter)
            if not any(cells) or (not started and "( " not in text and len(cells) < len(_FIELDS)):
                continue  # An empty row, or a title.
            if header and len(cells) > len(header):
                cause = f"found {len(cells)} fields under a header of {len(header)}; mend the line."
                raise files.fault(path, cause, number)
            record = dict(zip(header or _FIELDS, cells, strict=False))
        started = True
        yield number, record


def _cells(text: str, delimiter: str) -> list[str]:
    if delimiter == "\t":  # Not by CSV's rules: the publisher's sentences leave quotes open.
        return [cell.strip().strip('"') for cell in text.rstrip().split("\t")]
    return delimited.split(text, delimiter)


_KINDS = {"person": ("woman", "man", "child", "cook"), "animal": ("dog", "cat", "horse", "goat")}
_ACTIONS = ("running", "sleeping", "swimming", "eating")
_PLACES = ("park", "street", "field", "garden")


def _generate(rng: random.Random) -> Pair:
    """A hypothesis says less (entailment), adds a mood (neutral) or changes the action."""
    kind = rng.choice(list(_KINDS))
    noun, (action, other) = rng.choice(_KINDS[kind]), rng.sample(_ACTIONS, 2)
    label = rng.randrange(len(LABELS))

    subject = rng.choice((noun, kind))
    if LABELS[label] == "neutral":
        subject = f"( {rng.choice(('happy', 'hungry', 'tired'))} {subject} )"
    claim = other if LABELS[label] == "contradiction" else action
    if rng.random() < 0.5:
        noun = f"( {rng.choice(('small', 'tall', 'young'))} {noun} )"
    if rng.random() < 0.7:
        action = f"( {action} ( in ( the {rng.choice(_PLACES)} ) ) )"
    premise = trees.from_brackets(f"( ( a {noun} ) ( ( is {action} ) . ) )")
    hypothesis = trees.from_brackets(f"( ( the {subject} ) ( ( is {claim} ) . ) )")
    return Pair(premise, hypothesis, label)
