import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from checkpointing import Keep
from tests.trainers.models.cases import Case
from trainers import cli, models
from trainers.datasets import snli, trees
from trainers.models import spinn
from trainers.models.shift_reduce import ShiftReduce

CASE = Case(
    config={"units": 16, "tracker_units": 4, "hidden": 32, "learning_rate": 0.01},
    steps=60,
    learned=lambda runs: runs["eval"].scalars("accuracy").values[-1] > 0.55,
    tags={f"{side}/{tag}": "scalar" for side in ("train", "eval") for tag in ("loss", "accuracy")},
    predict=lambda folder: ["A zorblax is eating.", "( ( The goat ) eats )"],
    prints=r"^((entailment|neutral|contradiction)\t[01]\.\d{3}\n){3}$",
)

parses = st.recursive(
    st.just("word"), lambda part: st.builds("( {} {} )".format, part, part), max_leaves=7
)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def encode_in_numpy(encoder, words, transitions):
    """One sentence, with Python lists for the buffer and the stack."""
    kernel, bias = encoder.leaf.get_weights()
    nothing = np.zeros((2, encoder.units))
    buffer = [np.split(word @ kernel + bias, 2) for word in words] + [nothing]
    stack, h, c = [nothing, nothing], *np.zeros((2, encoder.tracker.units))
    for transition in transitions:
        kernel, recurrent, bias = encoder.tracker.get_weights()
        seen = np.concatenate([buffer[0][0], stack[-2][0], stack[-1][0]])
        i, f, g, o = np.split(seen @ kernel + h @ recurrent + bias, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        h = sigmoid(o) * np.tanh(c)
        if transition == trees.SHIFT:
            stack.append(buffer.pop(0))
            continue
        right, left = stack.pop(), stack.pop()
        kernel, bias = encoder.gates.get_weights()
        g, i, f_left, f_right, o = np.split(np.r_[left[0], right[0], h] @ kernel + bias, 5)
        cell = sigmoid(i) * np.tanh(g) + sigmoid(f_left) * left[1] + sigmoid(f_right) * right[1]
        stack.append((sigmoid(o) * np.tanh(cell), cell))
    return stack[-1][0]


@pytest.fixture(scope="module")
def encoder():
    encoder, rng = ShiftReduce(width=3, units=4, tracker_units=2), np.random.default_rng(0)
    encoder.set_weights([rng.normal(scale=0.7, size=weight.shape) for weight in encoder.weights])
    return encoder


@settings(max_examples=20, derandomize=True, deadline=None)
@given(texts=st.lists(parses, min_size=1, max_size=5))
def test_a_batch_of_different_trees_is_encoded_as_each_is_alone_in_numpy(encoder, texts):
    sentences = [trees.from_brackets(text) for text in texts]
    length = max(len(sentence.tokens) for sentence in sentences)
    words = np.random.default_rng(0).normal(size=(len(texts), length, 3)).astype(np.float32)
    transitions = tf.ragged.constant([sentence.transitions for sentence in sentences]).to_tensor()

    encoded = encoder(tf.constant(words), transitions)

    for row, vectors, sentence in zip(encoded, words, sentences, strict=True):
        expected = encode_in_numpy(encoder, vectors[: len(sentence.tokens)], sentence.transitions)
        np.testing.assert_allclose(row, expected, atol=1e-5)


def test_an_epoch_has_each_pair_once_with_its_own_label_in_a_new_order():
    data = snli.load()
    pairs, (vocabulary, _) = data.dev[:50], spinn.read_words(data, None)
    epoch = spinn.batches(pairs, vocabulary, 8)

    def read(dataset):
        for ids, transitions, labels in dataset.as_numpy_iterator():
            moves = [tuple(row[row > 0].tolist()) for row in transitions]
            sentences = [
                snli.Sentence(
                    tuple(vocabulary.words[i] for i in row[: move.count(trees.SHIFT)]), move
                )
                for row, move in zip(ids, moves, strict=True)
            ]
            yield from map(snli.Pair, sentences, sentences[len(labels) :], labels.tolist())

    first, second = list(read(epoch(0))), list(read(epoch(1)))
    assert sorted(first, key=repr) == sorted(pairs, key=repr)
    assert first != second


def test_pooling_shares_no_premise_between_its_parts_and_leaves_the_test_pairs_out():
    data = snli.load()

    pooled = spinn.pool_dev(data)

    assert sorted(map(id, pooled.train + pooled.dev)) == sorted(map(id, data.train + data.dev))
    assert not {pair.premise for pair in pooled.train} & {pair.premise for pair in pooled.dev}
    assert len(pooled.dev) == pytest.approx(330, rel=0.3)
    assert pooled.test == data.test
    with pytest.raises(ValueError, match="too few premises"):
        spinn.pool_dev(dataclasses.replace(data, train=data.train[:1], dev=data.train[:1]))


def test_glove_of_any_width_stays_fixed_and_predict_does_not_need_its_file(tmp_path, capsys):
    (glove := tmp_path / "glove.txt").write_text("zebra 9 9 9\nwoman 1 2 3\npark 4 5 6\n")
    config, run = spinn.Config(**CASE.config, glove=glove), str(tmp_path / "run")
    trainer = models.make_trainer(
        "spinn", config, logdir=run, mode="eager", evaluate=None, keep=Keep()
    )
    trainer.train(steps=1)
    glove.unlink()

    assert trainer.state["model"].embedding.numpy().tolist() == [[0, 0, 0], [1, 2, 3], [4, 5, 6]]
    assert cli.main(["predict", run]) == 0
    assert "Premise: A young woman" in capsys.readouterr().err
    assert cli.main(["predict", run, "A premise alone."]) != 0
    assert "a premise and a hypothesis" in capsys.readouterr().err
