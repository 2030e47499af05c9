"""The mapping between words and their ids."""

import collections
import sys
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from trainers.datasets.files import compose

UNKNOWN = "<unk>"


class Vocabulary:
    """Words in the order of their ids. Store `words` as JSON, and pass it back to restore it."""

    def __init__(self, words: Iterable[str]) -> None:
        self.words = tuple(words)
        self._ids = {word: index for index, word in enumerate(self.words)}
        if UNKNOWN not in self._ids or len(self._ids) != len(self.words):
            raise ValueError(f"A vocabulary needs {UNKNOWN} and no word twice; use `build`.")

    @classmethod
    def build(cls, tokens: Iterable[str], special: Sequence[str] = ()) -> Self:
        """Lists the `special` words, `<unk>`, then the tokens from the most frequent down."""
        counts = collections.Counter(tokens)
        ranked = sorted(counts, key=lambda word: (-counts[word], word))
        return cls(dict.fromkeys([*special, UNKNOWN, *ranked]))

    def __len__(self) -> int:
        return len(self.words)

    def __contains__(self, word: str) -> bool:
        return self._find(word) is not None

    def __getitem__(self, word: str) -> int:
        """Returns the id of the word, or else of its lower-case form, or else of `<unk>`."""
        return self._ids[self._find(word) or UNKNOWN]

    def _find(self, word: str) -> str | None:
        if word in self._ids:
            return word
        return next((w for w in (compose(word), compose(word.lower())) if w in self._ids), None)

    def encode(self, words: Iterable[str]) -> np.ndarray:
        """Returns the id of each word, as int32."""
        return np.fromiter((self[word] for word in words), np.int32)

    def announce_unseen(self, words: Iterable[str]) -> None:
        """Tells the user which of these words have no id of their own."""
        if unseen := [word for word in words if word not in self]:
            print(f"Never seen, so read as {UNKNOWN}: {' '.join(unseen)}", file=sys.stderr)
