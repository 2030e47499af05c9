"""Sentences as binary trees, written as words and the shift-reduce transitions that join them."""

import dataclasses
import re
import sys

SHIFT, REDUCE = 1, 2  # 0 is free for padding.

_WORD = re.compile(
    r"\w+?(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|can(?=not\b)"
    r"|(?:[a-z]\.){2,}|\d+(?:[.,:]\d+)+|\w+(?:[-/&]\w+)*|\.\.\.|--|\S"
)
_ESCAPES = {"(": "-lrb-", ")": "-rrb-"}


@dataclasses.dataclass(frozen=True, slots=True)
class Sentence:
    """N lower-case tokens and 2N - 1 transitions.

    `SHIFT` pushes the next token on a stack, and `REDUCE` joins the top two entries.
    """

    tokens: tuple[str, ...]
    transitions: tuple[int, ...]


def from_brackets(text: str) -> Sentence:
    """Reads a binary parse such as `( ( A dog ) runs )`."""
    tokens, transitions = [], []
    children = [0]  # How many each open bracket has so far, below them the top level.
    for token in re.findall(r"[()]|[^() \t\n]+", text.lower()):
        if token == "(":
            children.append(0)
            continue
        if token != ")":
            tokens.append(sys.intern(token))  # A corpus repeats its words millions of times.
            transitions.append(SHIFT)
        elif len(children) == 1:
            raise ValueError("the parse closes a bracket that is not open; balance them.")
        elif (count := children.pop()) == 2:
            transitions.append(REDUCE)
        elif count != 1:
            raise ValueError(f"a bracket of the parse holds {count} parts; give each one two.")
        children[-1] += 1
    if len(children) > 1:
        raise ValueError("the parse leaves a bracket open; balance them.")
    if children != [1]:
        raise ValueError(f"the parse is {children[0]} trees; write one, as in ( ( a dog ) runs ).")
    return Sentence(tuple(tokens), tuple(transitions))


def from_text(text: str) -> Sentence:
    """Cuts plain text into Treebank tokens, under a tree that needs no parser.

    The tree branches to the right, as English mostly does, and takes a final stop last:
    `( ( a ( dog runs ) ) . )`.
    """
    text = text.lower().translate(str.maketrans("\u2018\u2019\u201c\u201d", "''\"\""))
    tokens, quoted = [], False
    for token in _WORD.findall(text):
        if token == '"':
            token, quoted = "''" if quoted else "``", not quoted
        tokens.append(_ESCAPES.get(token, token))
    if not tokens:
        raise ValueError("the sentence is empty; give at least one word.")
    stop = len(tokens) > 1 and tokens[-1] in (".", "!", "?")
    body = len(tokens) - stop
    transitions = [SHIFT] * body + [REDUCE] * (body - 1) + [SHIFT, REDUCE] * stop
    return Sentence(tuple(tokens), tuple(transitions))
