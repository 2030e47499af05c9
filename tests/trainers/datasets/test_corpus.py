import json

import numpy as np

from trainers.datasets import corpus
from trainers.datasets.vocabulary import Vocabulary


def test_the_penn_treebank_has_its_published_counts(real_data):
    data = corpus.load(real_data / "ptb")
    assert [len(data.train), len(data.valid), len(data.test)] == [929_589, 73_760, 82_430]
    assert len(data.vocabulary) == 10_000


def test_words_unseen_in_training_become_unknown_and_are_counted(tmp_path, write):
    write(" a # b \r\n\r\nb\r\n", "data/ptb.train.txt")
    write("a _ b", "data/ptb.char.train.txt")
    write("print()", "data/train.py")
    write("B zebra", "data/wiki.valid.tokens")
    write("a", "data/TEST.TXT")
    data = corpus.load(tmp_path)
    assert data.train.dtype == np.int32
    assert [data.vocabulary.words[i] for i in data.train] == ["a", "#", "b", "<eos>", "b", "<eos>"]
    assert [data.vocabulary.words[i] for i in data.valid] == ["b", "<unk>", "<eos>"]
    assert "1 tokens that the training text lacks" in data.source


def test_an_empty_or_missing_split_is_named(tmp_path, write, refusal):
    write("a", "train.txt")
    assert "valid.txt is missing" in refusal(corpus.load, tmp_path)
    write("\n", "valid.txt")
    assert "valid.txt: there is no text" in refusal(corpus.load, tmp_path)


def test_generated_text_repeats_and_has_no_unknown_words():
    first, second = corpus.load(None), corpus.load(None)
    np.testing.assert_array_equal(first.train, second.train)
    assert first.vocabulary["<unk>"] not in np.concatenate([first.valid, first.test])


def test_a_vocabulary_survives_json():
    built = Vocabulary.build(["c", "b", "é", "b", "<unk>"], special=["<pad>"])
    restored = Vocabulary(json.loads(json.dumps(built.words)))
    assert restored.words == ("<pad>", "<unk>", "b", "c", "é")
    assert restored.encode(["é", "C", "never", "E\u0301"]).tolist() == [4, 3, 1, 4]


def test_a_vocabulary_refuses_repeats_and_needs_an_unknown_word(refusal):
    assert "no word twice" in refusal(Vocabulary, ["<unk>", "a", "a"])
    assert "<unk>" in refusal(Vocabulary, ["a"])
