"""Loops of less usual shapes, each stopped at several lines."""

import signal
import textwrap

import pytest

from tests.trainers.own.launcher import launch

NUMPY = """
import itertools, random
import numpy as np
from trainers import Run

np.random.seed(0)
X, w, rng = np.random.randn(5, 3), np.zeros(3), np.random.default_rng(0)
opened = lambda **state: Run("run", state, save_every=1)
"""
TORCH = f"""{NUMPY}
import torch
torch.manual_seed(0)
X = torch.randn(5, 3)
net = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Linear(2, 2))
sgd = torch.optim.SGD(net[1].parameters(), 0.1, 0.5)
def descend(loss):
    sgd.zero_grad()
    loss.backward()
    sgd.step()
"""
JAX = f"{NUMPY}\nimport jax, jax.numpy as jnp\nfrom flax import nnx\n"
KERAS = f"{NUMPY}\nimport keras\nimport tensorflow\nkeras.utils.set_random_seed(0)\n"

EXACT = {
    "else": (NUMPY, """
        with opened(w=w) as run:  # with Run
            for count, epoch in enumerate(run.epochs(9)):
                for x in run.batches(X):
                    w += x
                if epoch == 3: break
            else:
                w *= 0
        RESULT = w, count, epoch
    """),
    "a list of the state, and a later name for it": (NUMPY, """
        layers, best = [w, np.zeros(3)], None
        with opened(layers=layers) as run:  # with Run
            for epoch in run.epochs(4):
                for x in run.batches(X):
                    layers[run.step % 2] += x
                if epoch == 2:
                    best = layers
        RESULT = layers, best, best is layers
    """),
    "return": (NUMPY, """
        def main(bad=0):
            with opened(w=w) as run:  # with Run
                for step in run.steps(50):
                    bad += step % 3 == 0
                    if bad == 5:
                        return step, bad
        RESULT = main()
    """),
    "a row in a history": (NUMPY, """
        history = {"rows": []}
        with opened() as run:  # with Run
            for epoch in run.epochs(3):
                history["rows"].append(row := [])
                for x in run.batches(X):
                    row.append(run.step)
        RESULT = history
    """),
    "a shuffled list": (NUMPY, """
        data = list(X)
        with opened(w=w) as run:  # with Run
            for epoch in run.epochs(3):
                random.shuffle(data)
                for x in run.batches(data):
                    w += 0.1 * (x - w)
        RESULT = w
    """),
    "data that shares a generator": (NUMPY, """
        def batches():
            for i in range(5):
                yield X[i] + rng.normal()
        with opened(w=w) as run:  # with Run
            for epoch in run.epochs(4):
                for x in run.batches(batches()):
                    w += 0.1 * (x - w) + rng.normal()
        RESULT = w
    """),
    "data that reads the weights": (NUMPY, """
        with opened(w=w) as run:  # with Run
            for epoch in run.epochs(4):
                for x in run.batches(row + np.sin(w) for row in X):
                    w += 0.1 * (x - w)
        RESULT = w
    """),
    "a graph over an epoch": (TORCH, """
        with opened(net=net, sgd=sgd) as run:  # with Run
            for epoch in run.epochs(3):
                chances = []
                for x in run.batches(range(5)):
                    chances.append(net(X[x]).log_softmax(0)[0])
                descend(-sum(chances))
        RESULT = net(X)
    """),
    "a total with a graph, and a new group": (TORCH, """
        with opened(net=net, sgd=sgd) as run:  # with Run
            for epoch in run.epochs(3):
                total = 0
                if epoch == 1:
                    sgd.add_param_group({"params": net[0].parameters(), "lr": 0.01})
                for x in run.batches(range(5)):
                    descend(loss := net(X[x]).square().sum())
                    total += loss
        RESULT = net(X), total
    """),
    "lazy modules and a zip": (TORCH, """
        net = torch.nn.Sequential(torch.nn.LazyLinear(2), torch.nn.LazyBatchNorm1d())
        sgd = torch.optim.SGD(net.parameters(), 0.1, 0.5)
        a, b = (torch.utils.data.DataLoader(torch.randn(12, 3), 3, True) for _ in "ab")
        with opened(net=net, sgd=sgd) as run:  # with Run
            for epoch in run.epochs(3):
                for x, y in run.batches(zip(a, b)):
                    descend((net(x) - y[:, :2]).square().mean())
        RESULT = net(X)
    """),
    "two names for a pytree": (JAX, """
        def main(params):
            mean = first = params
            with opened(weights=params) as run:  # with Run
                for epoch in run.epochs(3):
                    for x in run.batches(X):
                        params = [(0.9 * params[0][0] + x,)]
                        mean = jax.tree.map(lambda a, b: (a + b) / 2, mean, params)
            return params, mean, first
        RESULT = main([(jnp.ones(3),)])
    """),
    "a switch of a Flax model": (JAX, """
        model = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
        with opened(model=model, w=w) as run:  # with Run
            for step in run.steps(12):
                w += model(jnp.ones(3))
                if step == 3:
                    model.eval()
        RESULT = w, model.deterministic
    """),
    "train_on_batch": (KERAS, """
        class Rows(keras.utils.PyDataset):
            order = np.arange(5)
            __len__ = lambda self: 5
            __getitem__ = lambda self, i: (X[None, self.order[i]], X[i, :1])
            def on_epoch_end(self):
                self.order = np.random.permutation(5)
        model, rows = keras.Sequential([keras.layers.Dense(1)]), Rows()
        model.compile("adam", "mse", metrics=["mae"])
        with opened(model=model) as run:  # with Run
            for epoch in run.epochs(3):
                for x, y in run.batches(rows):
                    run.log(logs := model.train_on_batch(x, y, return_dict=True))
        RESULT = model.get_weights(), logs
    """),
}  # fmt: skip


def script(head, body):
    return head + textwrap.dedent(body)


def cases(table):
    return [
        pytest.param(*x, id=k, marks=[pytest.mark.slow] * (x[0] != NUMPY)) for k, x in table.items()
    ]


@pytest.mark.parametrize(("head", "body"), cases(EXACT))
def test_a_loop_ends_alike(head, body, tmp_path):
    whole = launch(tmp_path / "whole", text := script(head, body))
    assert whole.status == 0, whole.said

    for number, share in ((signal.SIGKILL, 0.5), (signal.SIGTERM, 0.2), (signal.SIGKILL, 0.3)):
        launch(tmp_path / "broken", text, stop=(number, int(share * whole.lines)))
    for last in (launch(tmp_path / "broken", text) for _ in range(2)):
        assert getattr(last, "result", last.said) == whole.result
        assert "Resumed" in last.said


REFUSED = {
    "an endless generator that shares": (NUMPY, """
        for x in run.batches((X[rng.integers(5)] for _ in itertools.count()), steps=9):
            w += x + rng.normal()
    """, "a generator that the loop uses too"),
    "slices of one iterator": (NUMPY + "numbers = itertools.count()\n", """
        for epoch in run.epochs(2):
            for x in run.batches(itertools.islice(numbers, 5)):
                w += x
    """, "iterator of its own (numbers)"),
    "another optimizer": (TORCH, """
        for step in run.steps(4):
            sgd.step()
            sgd = torch.optim.Adam(net.parameters())
    """, "puts a new Adam into sgd"),
}  # fmt: skip


@pytest.mark.parametrize(("head", "body", "message"), cases(REFUSED))
def test_what_a_restart_would_lose_is_refused_at_once(head, body, message, tmp_path):
    text = head + "with opened(w=w) as run:" + textwrap.indent(textwrap.dedent(body), "    ")

    assert message in launch(tmp_path, text).said
    assert not [*tmp_path.glob("run/checkpoints/step-*")]


LOOP = """
rate = 1
def noise():
    return rate * np.random.rand()
best = w.copy()
with opened(w=w) as run:
    for step in run.steps(4):
        rate = 1 / step
        print(rate)
        w += noise() + best
        if step % 100 == 0:
            size, seen = float(w.sum()), 8 * step
            print(size, seen)
"""
NETWORK = (
    "with opened(net=net) as run:\n    for _ in run.steps(2):\n        descend(net(X).sum())\n"
)
RANDOM = NUMPY + "w = np.random.randn(3)\n"
HOOK = "net.register_forward_hook(lambda *x: %s)\ndef "
EDITS = {
    "starting weights": (NUMPY, LOOP, "np.zeros(3)", "np.ones(3)", True),
    "NumPy's seed": (NUMPY, LOOP, "seed(0)", "seed(1)", True),
    "a global that is printed too": (NUMPY, LOOP, "1 / step", "2 / step", True),
    "how often it prints": (NUMPY, LOOP, "% 100", "% 50", False),
    "what it prints": (NUMPY, LOOP, "8 * step", "9 * step", False),
    "a copy of random weights": (RANDOM, LOOP, "np.random.seed(0)", "", None),
    "a hook that acts": (TORCH, NETWORK, "def ", HOOK % "2 * x[2]", True),
    "a hook that looks": (TORCH, NETWORK, "def ", HOOK % "print(x)", False),
}  # fmt: skip


@pytest.mark.parametrize(("head", "body", "old", "new", "is_change"), cases(EDITS))
def test_an_edit(head, body, old, new, is_change, tmp_path):
    """Where `is_change` is None, both starts have the edit."""
    edited = (head + body).replace(old, new)
    assert launch(tmp_path, edited if is_change is None else head + body).status == 0
    if is_change is None:  # A forked process has the generator of its parent.
        edited = edited.replace("w = np.random.randn(3)", "w = np.random.randn(9)[6:]")

    said = launch(tmp_path, edited).said

    assert ("ChangedError" if is_change else "nothing to do") in said, said
