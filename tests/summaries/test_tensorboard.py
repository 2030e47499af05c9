"""What the real server shows, with each loader, for runs that it follows and runs that it finds."""

import keras
import numpy as np
import pytest

from summaries import SummaryWriter
from tests.support.tensorboard import serve

KINDS = ("histograms", "images", "audio", "text")
# As raw floats, these start with a line of valid text.
TEXTLIKE = {"random": np.random.default_rng(199).normal(size=(100, 16)), "zeros": np.zeros((2, 3))}


@pytest.fixture(scope="module", params=[True, False], ids=["rust", "python"])
def server(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    for _ in restart_twice(root / "cold"):
        pass
    log_other_kinds(root / "kinds")
    log_described(root / "described")
    with serve(root, load_fast=request.param) as board:
        yield board, root


def log(writer, step, value):
    writer.global_step = step
    writer.scalar("x", value)
    writer.histogram("histograms", [value])
    writer.image("images", [[value]])
    writer.audio("audio", [value], 8000)
    writer.text("text", str(value))
    writer.pr_curve("pr", [0, 1], [0.2, 0.7])
    writer.mesh("mesh", np.eye(3))


def restart_twice(logdir):
    """Yields after each of three processes what it should leave to be seen."""
    with SummaryWriter(logdir) as writer:
        writer.load_state_dict({})
        log(writer, 1, 1)
        log(writer, 9, 1)
    yield {"x": [(1, 1), (9, 1)]}
    with SummaryWriter(logdir) as writer:
        writer.load_state_dict({})
        writer.hparams({"rate": 0.5})
        log(writer, 1, 2)
        log(writer, 2, 2)
        writer.scalar("ahead", 2, step=50)
        state = writer.state_dict()
        writer.scalar("late", 2, step=2)
        log(writer, 3, 2)
        log(writer, 4, 2)
    yield {"x": [(1, 2), (2, 2), (3, 2), (4, 2)], "ahead": [(50, 2)], "late": [(2, 2)]}
    with SummaryWriter(logdir) as writer:
        writer.load_state_dict(state)
        writer.scalar("new", 3, step=7)
    yield {"x": [(1, 2), (2, 2)], "ahead": [(50, 2)], "new": [(7, 3)]}


def log_other_kinds(logdir):
    with SummaryWriter(logdir) as writer:
        writer.graph(keras.Sequential([keras.Input([2]), keras.layers.Dense(1, name="head")]))
        writer.hparams({"optimizer": {"rate": np.float32(0.1)}, "sizes": [1, 2], "seed": None})
        writer.layout({"all": {"both": ["x", "y"]}})
        writer.embedding("words", np.eye(3), ["a\tb", " ", "c"], np.zeros((3, 2, 2)))
        for name, vectors in TEXTLIKE.items():
            writer.embedding(name, vectors)
        writer.mesh("shape", np.eye(3), [[0, 1, 2]], np.eye(3))
        writer.scalar("x", 1)


def log_described(logdir):
    with SummaryWriter(logdir) as writer:
        options = {"description": "*why*", "walltime": 1234.5}
        writer.scalar("scalars", 1, **options)
        writer.histogram("histograms", [1], **options)
        writer.image("images", [[1]], **options)
        writer.audio("audio", [1], 8000, **options)


def expect(board, run, curves):
    board.wait_for(lambda: board.curves(run), curves)
    steps = [step for step, _ in curves["x"]]
    for kind in KINDS:
        board.wait_for(lambda kind=kind: board.steps(run, kind, kind), steps)

    def others():
        pr = board.get("pr_curves", "pr_curves", run=run, tag="pr")[run]
        mesh = board.get("mesh", "meshes", run=run, tag="mesh", sample=0)
        return [[point["step"] for point in points] for points in (pr, mesh)]

    board.wait_for(others, [steps, steps])


def test_a_server_started_later_shows_each_step_once(server, tmp_path):
    *_, last = restart_twice(tmp_path)
    expect(server[0], "cold", last)


def test_a_running_server_forgets_what_each_restart_abandoned(server):
    board, root = server
    for curves in restart_twice(root / "live"):
        expect(board, "live", curves)


def test_the_other_dashboards_get_their_data(server):
    board, _ = server
    board.wait_for_scalars("kinds", "x", [(0, 1)])
    assert b"head" in board.fetch("data/plugin/graphs/graph", run="kinds")
    (category,) = board.get("custom_scalars", "layout")["category"]
    assert category["chart"][0]["multiline"]["tag"] == ["^x$", "^y$"]
    assert len(board.get("mesh", "meshes", run="kinds", tag="shape", sample=0)) == 3

    settings = {"optimizer.rate": 0.1, "sizes": "[1, 2]", "seed": "None"}
    assert board.hparams()["kinds"] == (settings, {"x": 1})

    board.wait_for(lambda: board.get("projector", "runs"), ["kinds"])
    which = {"run": "kinds", "name": "words:00000000"}
    assert board.fetch("data/plugin/projector/tensor", **which) == np.eye(3, dtype="f4").tobytes()
    assert board.fetch("data/plugin/projector/metadata", **which) == b"a b\n' '\nc\n"
    assert board.fetch("data/plugin/projector/sprite_image", **which).startswith(b"\x89PNG")
    for name, vectors in TEXTLIKE.items():
        served = board.fetch("data/plugin/projector/tensor", run="kinds", name=f"{name}:00000000")
        assert served == vectors.astype("f4").tobytes()


def test_descriptions_and_times_are_shown(server):
    board, _ = server
    for kind in ("scalars", "histograms", "images", "audio"):
        board.wait_for(lambda kind=kind: board.steps("described", kind, kind), [0])
        assert "<em>why</em>" in board.get(kind, "tags")["described"][kind]["description"]
    assert board.get("scalars", "scalars", run="described", tag="scalars") == [[1234.5, 0, 1]]
