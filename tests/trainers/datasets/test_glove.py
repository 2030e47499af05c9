import numpy as np
import pytest

from trainers.datasets import glove

TEXT = "# 1 2 3\n1999 0.5 -1 2e-1\n. . . 4 5 6\n\u00a0 7 8 9\n"


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "4 3\n" + TEXT.replace("\n", " \n"),
        "Vectors trained in 2014\n" + TEXT,
        TEXT.replace(" ", "\t"),
        TEXT.replace("0.5", "0,5"),
    ],
)
def test_odd_words_and_headers_give_the_same_vectors(write, text):
    vectors = glove.read(write(text))
    assert vectors.words == ("#", "1999", ". . .", "\u00a0")
    expected = np.array([[1, 2, 3], [0.5, -1, 0.2], [4, 5, 6], [7, 8, 9]], np.float32)
    np.testing.assert_array_equal(vectors.values, expected, strict=True)


def test_only_wanted_words_are_kept_and_the_first_of_two_wins(write):
    path = write(TEXT + "# 0 0 0\n")
    vectors = glove.read(path, ["#", "absent"])
    assert (vectors.words, vectors.values.tolist()) == (("#",), [[1, 2, 3]])
    assert "1 of 2 words, 3 wide; 1 repeated" in vectors.source
    assert glove.read(path, []).values.shape == (0, 3)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (TEXT + "cut 1 2", ":5: expected a word and 3 numbers, and found 2"),
        (TEXT + "long 1 2 3 4", ":5: expected a word and 3 numbers, and found 4"),
        ("short 1\n" + TEXT, ":1: expected a word and 3 numbers"),
        ("typo 1 2 x\n" + TEXT, ":1: could not convert"),
        (TEXT + "bad 1 nan 3", ":5: this vector is not finite"),
        ("999999999999 3\n" + TEXT, "the header claims"),
        ("just words\n", "no line is a word and its numbers"),
    ],
)
def test_a_wrong_line_is_refused(write, refusal, text, cause):
    assert cause in refusal(glove.read, write(text))


def test_real_vectors_agree_with_numpy(real_data):
    path = real_data / "glove" / "test_glove.txt"
    expected = np.loadtxt(path, np.float32, usecols=range(1, 51), comments=None, encoding="utf-8")
    np.testing.assert_array_equal(glove.read(path).values, expected, strict=True)
