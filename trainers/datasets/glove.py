"""Word vectors as text, a word and its numbers a line: GloVe, word2vec and fastText."""

import dataclasses
import itertools
import re
import statistics
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from trainers.datasets import files, table


@dataclasses.dataclass(frozen=True)
class Vectors:
    """Words in the order of the file, and their vectors as float32 [words, width]."""

    words: tuple[str, ...]
    values: np.ndarray
    source: str


def read(path: Path, words: Iterable[str] | None = None) -> Vectors:
    """Reads the vectors of those `words` that the file has, or all of them."""
    path = Path(path)
    wanted = None if words is None else set(words)
    lines = ((number, _single_spaced(text)) for number, text in files.lines(path))
    width, claim, rows = _preamble(path, lines)

    vectors: dict[str, np.ndarray] = {}
    count = repeats = 0
    for number, text in rows:
        count += 1
        word, numbers = _split(path, number, text, width)
        if word in vectors:
            repeats += 1
        elif wanted is None or word in wanted:
            vectors[word] = _vector(path, number, numbers)
    if claim not in (None, (count, width)):
        cause = f"the header claims (words, width) = {claim} and the file has {(count, width)}"
        raise files.fault(path, f"{cause}; fetch it again, or remove the header.")

    share = "" if wanted is None else f" of {len(wanted):,}"
    details = f"{len(vectors):,}{share} words, {width} wide"
    if repeats:
        details += f"; {repeats:,} repeated words left out"
    values = np.array(list(vectors.values()), np.float32).reshape(-1, width)
    return Vectors(tuple(vectors), values, f"{path} ({details})")


def _single_spaced(text: str) -> str:
    # Not `str.split`: some words contain a no-break space, or are one.
    return (re.sub("[ \t]+", " ", text) if "\t" in text or "  " in text else text).strip(" ")


def _preamble(
    path: Path, lines: Iterator[tuple[int, str]]
) -> tuple[int, tuple[int, int] | None, Iterable[tuple[int, str]]]:
    """Returns the width, the counts of a word2vec header, and the lines after any titles."""
    start = list(itertools.islice(lines, 50))
    widths = [count for _, text in start if (count := _count_numbers(text))]
    if not widths:
        raise files.fault(path, "no line is a word and its numbers; name a file of word vectors.")
    width, claim = max(statistics.multimode(widths)), None
    while True:
        text = start[0][1]
        count = _count_numbers(text)
        if count != width and (header := re.fullmatch(r"(\d+) (\d+)", text)):
            claim = int(header[1]), int(header[2])
        elif count == text.count(" ") > 0 or 2 * sum(map(table.is_number, text.split())) > width:
            return width, claim, itertools.chain(start, lines)
        del start[0]


def _count_numbers(text: str) -> int:
    """Counts the numbers that end a line. Its first field is a word, even if it is "1999"."""
    return len(list(itertools.takewhile(table.is_number, text.split(" ")[:0:-1])))


def _split(path: Path, number: int, text: str, width: int) -> tuple[str, str]:
    # Some words, such as ". . .", contain spaces.
    if text.count(" ") != width and (count := _count_numbers(text)) != width:
        cause = f"expected a word and {width} numbers, and found {count} in {files.quote(text)}"
        raise files.fault(path, f"{cause}; mend the line, or fetch the file again.", number)
    *word, numbers = text.split(" ", text.count(" ") - width + 1)
    return " ".join(word), numbers


def _vector(path: Path, number: int, numbers: str) -> np.ndarray:
    try:
        vector = np.array(numbers.replace(",", ".").split(" "), np.float64)
    except ValueError as error:
        raise files.fault(path, f"{error}; mend or remove the line.", number) from None
    if not np.abs(vector).max() <= np.finfo(np.float32).max:
        raise files.fault(path, "this vector is not finite; mend or remove the line.", number)
    return vector.astype(np.float32)
