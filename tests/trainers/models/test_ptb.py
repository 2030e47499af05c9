import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.trainers.models.cases import Case
from trainers import cli, models
from trainers.datasets import corpus
from trainers.datasets.vocabulary import Vocabulary
from trainers.models import ptb

CASE = Case(
    config={"size": "test", "window": 8, "optimizer": "adam", "learning_rate": 0.03},
    steps=120,
    # Word frequencies alone give about 30.
    learned=lambda runs: runs["eval"].scalars("perplexity").values[-1] < 9,
    tags={
        "train/perplexity": "scalar",
        "eval/perplexity": "scalar",
        "eval/learning_rate": "scalar",
        "eval/samples": "text",
    },
    predict=lambda folder: ["The zorblax", "near"],
    prints=r"^The zorblax near( \w+)+\n$",
)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def losses_in_numpy(model, inputs, targets):
    """One stream, a word at a time, with no windows and no padding."""
    embedding, states = model.embedding.numpy(), np.zeros((2, 2, model.width))
    for word, target in zip(inputs, targets, strict=True):
        x = embedding[word]
        for lstm, (h, c) in zip(model.lstms, states, strict=True):
            kernel, recurrent, bias = lstm.get_weights()
            i, f, g, o = np.split(x @ kernel + h @ recurrent + bias, 4)
            c[:] = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
            h[:] = x = sigmoid(o) * np.tanh(c)
        logits = embedding @ x + model.bias.numpy()
        yield np.log(np.exp(logits).sum()) - logits[target]


def test_test_perplexity_is_numpys_over_every_word_of_the_test_text():
    config = ptb.Config(size="test", batch_size=3, window=17)
    trainer = models.make_trainer("ptb", config, test=True)
    model, rng = trainer.state["model"], np.random.default_rng(0)
    model.set_weights([rng.normal(scale=0.4, size=w.shape) for w in model.weights])
    trainer.state["carry"].assign(np.ones(trainer.state["carry"].shape))
    data = corpus.load()
    inputs = [data.vocabulary[corpus.END], *data.test[:-1]]
    rows = zip(np.array_split(inputs, 3), np.array_split(data.test, 3), strict=True)
    losses = [loss for row in rows for loss in losses_in_numpy(model, *row)]

    assert trainer.evaluate()["perplexity"] == pytest.approx(np.exp(np.mean(losses)), rel=1e-5)


def test_widths_layers_and_dropout_override_the_size():
    model = ptb.Network(ptb.Config(size="large", hidden=5, embedding=3, layers=3, dropout=0.1), 7)

    logits, carry = model(np.zeros((2, 4), np.int32), model.blank(2))

    assert (logits.shape, carry.shape) == ((8, 7), (3, 2, 2, 5))
    assert (model.embedding.shape, model.dropout.rate) == ((7, 3), 0.1)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(words=st.integers(1, 60), rows=st.integers(1, 7), window=st.integers(1, 7))
def test_windows_hold_each_word_once_after_the_word_before_it(words, rows, window):
    ids = np.arange(1, words + 1)
    batches = ptb.windows(ids, 0, ptb.Config(batch_size=rows, window=window))

    inputs, targets = np.concatenate(list(batches.as_numpy_iterator()), axis=2)

    assert targets[targets != ptb.PADDING].tolist() == ids.tolist()
    assert inputs[targets != ptb.PADDING].tolist() == (ids - 1).tolist()


def test_sampling_follows_the_softmax_and_stops_at_the_end_token_or_the_length():
    model = ptb.Network(ptb.Config(size="test"), 4)
    model.embedding.assign(keras.ops.zeros_like(model.embedding))
    sample = ptb.sampler(model, Vocabulary([corpus.END, "<unk>", "often", "seldom"]))
    rng = np.random.default_rng(0)

    model.bias.assign([-99, -99, np.log(0.8), np.log(0.2)])
    words = sample([], 300, 1.0, rng)
    assert len(words) == 300
    assert words.count("often") / 300 == pytest.approx(0.8, abs=0.06)
    assert sample(["new"], 20, 0.0, rng) == ["new", *["often"] * 20]
    model.bias.assign([99, 0, 0, 0])
    assert sample(["seldom", "often"], 20, 1.0, rng) == ["seldom", "often"]


@pytest.mark.parametrize("flag", ["--window", "--clip", "--learning-rate", "--hidden", "--layers"])
def test_a_setting_of_zero_is_refused_by_name(flag, capsys):
    assert cli.main(["train", "ptb", flag, "0"]) != 0
    assert f"{flag} is 0" in capsys.readouterr().err
