import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from trainers.datasets import snli, trees

FIELDS = ["gold_label", "sentence1_binary_parse", "sentence2_binary_parse", "sentence1"]
ROWS = [["neutral", "( ( A dog ) runs )", "Go", '"A dog'], ["-", "( a b )", "( c d )", "a b"]]
JSONL = "".join(json.dumps(dict(zip(FIELDS, row, strict=True))) + "\n" for row in ROWS)
TXT = "".join("\t".join(row) + "\n" for row in [FIELDS, *ROWS])


def tree(sentence):
    """Runs the transitions, and returns the one tree that they must leave."""
    stack, tokens = [], list(sentence.tokens)
    for transition in sentence.transitions:
        if transition == trees.SHIFT:
            stack.append(tokens.pop(0))
        else:
            stack[-2:] = [(stack[-2], stack[-1])]
    assert (len(stack), tokens) == (1, [])
    return stack[0]


@pytest.fixture
def folder(tmp_path, write):
    write(JSONL, "snli_1.0_dev.jsonl")
    write(TXT, "snli_1.0_dev.txt")
    write(gzip.compress(JSONL.encode()), "snli_1.0_test.jsonl.gz")
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        TXT,
        "SNLI 1.0\n# A comment\n" + TXT.upper(),
        TXT.partition("\n")[2],
        TXT.replace('"', "").replace("\t", ";"),
    ],
)
def test_formats_agree_and_unlabelled_pairs_are_counted(folder, write, text):
    write(text, "snli_1.0_train.txt")
    data = snli.load(folder)
    assert data.train == data.dev == data.test
    (pair,) = data.train
    assert (tree(pair.premise), tree(pair.hypothesis)) == ((("a", "dog"), "runs"), "go")
    assert snli.LABELS[pair.label] == "neutral"
    assert "3 with no agreed label left out" in data.source


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (JSONL[:-9], ":2: this is not whole JSON"),
        ('{"gold_label": "neutral"}', ":1: this pair has no sentence1_binary_parse"),
        (TXT + "neutral\t( a b )", ":4: this pair has no sentence2_binary_parse"),
        (TXT + "neutral\ta\tb\tc\td", ":4: found 5 fields"),
        (TXT + "maybe\ta\tb", ":4: 'maybe' is no label"),
        (TXT + "neutral\ta\t( b c", ":4: the parse leaves a bracket open"),
        (TXT + "neutral\ta\tb )", ":4: the parse closes a bracket"),
        (TXT + "neutral\ta\t( b c d )", ":4: a bracket of the parse holds 3"),
        (TXT + "neutral\ta\tb c", ":4: the parse is 2 trees"),
        ("", "no labelled pairs"),
    ],
)
def test_a_wrong_pair_is_refused_with_its_line(folder, write, refusal, text, cause):
    path = write(text, "snli_1.0_train.txt")
    message = refusal(snli.load, folder)
    assert message.startswith(str(path))
    assert cause in message


def brackets(node):
    return node if isinstance(node, str) else f"( {brackets(node[0])} {brackets(node[1])} )"


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.recursive(st.text("abé", min_size=1), lambda node: st.tuples(node, node), max_leaves=9))
def test_transitions_rebuild_the_tree(node):
    assert tree(snli.parse(brackets(node))) == node


def test_plain_text_branches_right_and_takes_its_stop_last():
    assert tree(snli.parse("A dog isn't here.")) == (("a", ("dog", ("is", ("n't", "here")))), ".")
    tokens = snli.parse('(Two) of Al\u2019s "well-fed" cats').tokens
    assert " ".join(tokens) == "-lrb- two -rrb- of al 's `` well-fed '' cats"


def test_an_empty_or_unbalanced_sentence_is_refused(refusal):
    assert "empty" in refusal(snli.parse, " ")
    assert "bracket open" in refusal(snli.parse, "( ( a dog ) runs")


def test_generated_pairs_repeat_and_follow_their_rule():
    data = snli.load(None)
    assert data == snli.load(None)
    for pair in data.test:
        added = set(pair.hypothesis.tokens) - set(pair.premise.tokens) - {"the", "person", "animal"}
        changed = any(word.endswith("ing") for word in added)
        expected = "contradiction" if changed else "neutral" if added else "entailment"
        assert snli.LABELS[pair.label] == expected


def test_both_real_formats_give_the_published_counts(real_data):
    jsonl, txt = snli.load(real_data / "snli"), snli.load(real_data / "snli" / "derived_txt")
    assert (len(jsonl.dev), len(jsonl.test)) == (9842, 9824)
    assert (jsonl.train, jsonl.dev, jsonl.test) == (txt.train, txt.dev, txt.test)


def test_plain_text_gets_the_corpus_own_tokens(real_data):
    with gzip.open(real_data / "snli" / "snli_1.0_train_1024.jsonl.gz") as file:
        same = [
            snli.parse(row["sentence2"]).tokens == snli.parse(row["sentence2_binary_parse"]).tokens
            for row in map(json.loads, file)
        ]
    assert sum(same) / len(same) > 0.99
