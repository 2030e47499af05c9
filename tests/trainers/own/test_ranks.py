"""Loops under torch.distributed, with real processes and real kills."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

from checkpointing import Checkpoint
from summaries import read_run
from tests.support.jobs import PATIENCE_SECS, ROOT
from tests.trainers.own.cluster import isolated, launch
from trainers.folders.diff import diff
from trainers.run.record import Record

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

SETUP = """
import contextlib, json, random
import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from checkpointing import Keep
from trainers import Run

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(0)
X, Y = torch.randn(59, 4), torch.randint(3, (59,))
"""

# Three ranks have five steps in an epoch.
CLASSIFIER = f"""{SETUP}
class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return len(X)

    def __getitem__(self, i):
        return X[i] + 0.1 * torch.rand(4), Y[i]

net = nn.Sequential(
    nn.Linear(4, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Dropout(0.2), nn.Linear(32, 3)
)
model = DistributedDataParallel(net)
torch.manual_seed(1 + rank)
rng = np.random.default_rng(rank)
sampler = DistributedSampler(data := Noisy())
loader = DataLoader(data, 4, sampler=sampler)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
totals, best = [], float("inf")
state = {{"model": net, "optimizer": optimizer}}
options = {{"save_every": 1, "log_every": 2, "keep": Keep(last=5), **OPTIONS}}
with Run("run", state, **options) as run:
    for epoch in run.epochs(3):
        sampler.set_epoch(epoch)
        model.train()
        total = 0.0
        for i, (x, y) in enumerate(run.batches(loader)):
            loss = nn.functional.cross_entropy(model(x + 0.1 * rng.random()), y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
            run.log(loss=loss)
        scheduler.step()
        totals.append(total)
        if rank == 0:
            model.eval()
            with torch.no_grad():
                score = nn.functional.cross_entropy(net(X), Y).item()
            best = min(best, score)
            run.log_eval(loss=score)
        run.log(total=total)
        dist.barrier()
RESULT = run.finished and ([*net.state_dict().values()], totals, best, rng.random())
"""

STEP, UPDATE = "loss.backward()", "            optimizer.step()\n"
ACCUMULATING = (
    CLASSIFIER.replace("            optimizer.zero_grad()\n", "")
    .replace(
        "loss = nn.", "with contextlib.nullcontext() if i % 2 else model.no_sync(): loss = nn."
    )
    .replace(UPDATE, "            if i % 2: optimizer.step(); optimizer.zero_grad()\n")
    .replace('"model": net', '"model": model')
)
VIEWS = (
    CLASSIFIER.replace("Parallel(net", "Parallel(net, gradient_as_bucket_view=True")
    .replace("zero_grad()", "zero_grad(set_to_none=False)")
    .replace('"model": net', '"model": model')
)
SCRIPTS = {
    "classifier": CLASSIFIER,
    "accumulating": ACCUMULATING,
    "bucket views": VIEWS,
    "static graph": VIEWS.replace("(net,", "(net, static_graph=True,"),
    "unused parameters": VIEWS.replace("(net,", "(net, find_unused_parameters=True,"),
    "break, and own logdirs": CLASSIFIER.replace(
        "(loss=loss)\n", "(loss=loss)\n            if i == 3: break\n"
    ).replace('Run("run"', 'Run("run" + "-other" * rank'),
}
KILL = "os.kill(os.getpid(), signal.SIGKILL)"


def statuses(ranks):
    return [rank.status for rank in ranks]


def results(ranks):
    assert statuses(ranks) == [0] * len(ranks), "\n".join(rank.said for rank in ranks)
    return [rank.result for rank in ranks]


def newest(folder):
    return Checkpoint.open(folder / "run/checkpoints")


def assert_same(whole, broken, last):
    folder, ranks = whole
    assert results(last) == results(ranks)
    assert "ResumeWarning" not in "".join(rank.said for rank in last)
    difference = diff(folder / "run", broken / "run")
    assert (difference.variables, difference.curves, difference.unpaired) == ({}, {}, {})


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, launch(folder, CLASSIFIER, 3)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_job_ends_alike_whichever_rank_is_killed(name, tmp_path):
    script, broken = SCRIPTS[name], tmp_path / "broken"
    whole = tmp_path / "whole", launch(tmp_path / "whole", script, 3)

    for victim, line, count in [(1, STEP, 2), (2, STEP, 2), (0, "barrier", 1), (1, STEP, 4)]:
        ranks = launch(broken, script, 3, at=(victim, line, count, KILL))
        assert statuses(ranks)[victim] == -signal.SIGKILL
        assert {0, -signal.SIGALRM}.isdisjoint(statuses(ranks))  # The launcher's, for a hang.

    last = launch(broken, script, 3)
    assert "Resumed at step" in last[0].said
    assert_same(whole, broken, last)
    assert_same(whole, broken, launch(broken, script, 3))
    assert [path.name for path in broken.glob("run*")] == ["run"]


def test_an_evaluation_of_one_rank_within_an_epoch_is_saved_and_ranked(tmp_path):
    script = ROWS.replace("**OPTIONS", 'keep=Keep(last=1, best=1, metric="loss")').replace(
        "print(", "if rank == 1 and run.step % 3 == 0: run.log_eval(loss=abs(run.step - 6))  # "
    )

    results(launch(tmp_path, script, 2))

    assert Checkpoint.open(tmp_path / "run/checkpoints", "best").step == 6


def test_a_break_on_one_rank_ends_the_run_on_all(tmp_path):
    script = ROWS.replace("RESULT", "        if rank == 1: break\nRESULT")

    assert all(results(launch(tmp_path, script, 2)))
    assert newest(tmp_path).step == 8


def test_the_weights_are_those_of_the_loop_without_a_run(tmp_path):
    script = CLASSIFIER.replace("0.1 * torch.rand(4)", "0").replace("Dropout(0.2)", "Identity()")
    bare = "class Bare: epochs, batches, log, log_eval, finished = range, iter, dict, dict, True\n"
    bare += script.replace('Run("run", state, **options)', "contextlib.nullcontext(Bare)")
    launch(tmp_path / "run", script, 3, at=(1, STEP, 8, KILL))

    assert results(launch(tmp_path / "run", script, 3)) == results(launch(tmp_path, bare, 3))


def test_rank_0_writes_means_and_saves_shared_state_once(whole):
    folder, ranks = whole
    totals = np.mean([result[1] for result in results(ranks)], axis=0)
    train, evaluation = read_run(folder / "run/train"), read_run(folder / "run/eval")

    np.testing.assert_allclose(train.scalars("total").values, totals, rtol=1e-6)
    np.testing.assert_allclose(2 * sum(train.scalars("loss").values[:5]), sum(totals[:2]), 1e-6)
    assert min(evaluation.scalars("loss").values) == pytest.approx(ranks[0].result[2])
    assert len(list(folder.glob("run/train/events.*"))) == 1
    assert ["step 15" in rank.said for rank in ranks] == [True, False, False]
    assert not any("tensorflow" in rank.modules for rank in ranks)

    record = Record.read(newest(folder))
    assert [label for label in record.own["found"] if "model" in label] == []
    for rank in record.ranks:
        arrays = [name for copy in rank.objects.values() for name in copy["arrays"]]
        assert sorted(name.rpartition("_")[2] for name in arrays) == ["mean", "var"]
    assert len(record.ranks) == 2


def test_whatever_stops_one_rank_saves_all_at_the_same_step(whole, tmp_path):
    def stop(at, **options):
        ranks = launch(tmp_path, CLASSIFIER, 3, at=at, save_every=None, **options)
        return statuses(ranks), newest(tmp_path).step

    term = "os.kill(os.getpid(), signal.SIGTERM)"
    overdue = "import trainers.run.schedule as x; x.SAVE_SECONDS = 0"
    request = (
        "import time; from trainers import cli; from trainers.run import signals\n"
        "cli.main(['stop', 'run'])\n"
        "while not signals.current().received: time.sleep(0.01)"
    )
    assert stop((2, STEP, 2, term)) == ([-signal.SIGTERM] * 3, 2)
    assert stop((1, "barrier", 1, term)) == ([-signal.SIGTERM] * 3, 5)
    assert stop((0, STEP, 2, request)) == ([128 + signal.SIGTERM] * 3, 7)
    assert stop((1, "with Run", 1, "options['max_seconds'] = 0")) == ([0] * 3, 8)
    assert stop((1, STEP, 2, "os.kill(os.getpid(), signal.SIGINT)")) == ([1] * 3, 10)

    last = launch(tmp_path, CLASSIFIER, 3, at=(1, STEP, 1, overdue), save_every=None)
    assert "repeated exactly" in last[0].said
    assert Checkpoint.open(tmp_path / "run/checkpoints", 11).step == 11  # Rank 1's clock asked.
    assert_same(whole, tmp_path, last)


def test_a_signal_that_ends_the_workers_too_saves_all_ranks(whole, tmp_path):
    script = CLASSIFIER.replace("sampler=sampler", "sampler=sampler, num_workers=1")
    # From another process, as a worker takes its parent's signal for a request to end.
    term = "import subprocess; subprocess.run(['sh', '-c', f'kill -TERM -{os.getpid()}'])"

    ranks = launch(tmp_path, script, 3, at=(1, STEP, 1, term), save_every=None)

    assert (statuses(ranks), newest(tmp_path).step) == ([-signal.SIGTERM] * 3, 1)
    assert "Traceback" not in ranks[0].said
    assert_same(whole, tmp_path, launch(tmp_path, script, 3))


@pytest.mark.parametrize(
    ("line", "harm"),
    [
        ("run.log(loss", "loss.data.fill_(np.nan)"),
        (UPDATE.strip(), "net[1].running_var[0] = np.nan"),
    ],
)
def test_a_nan_on_one_rank_ends_all_and_is_not_saved(line, harm, tmp_path):
    ranks = launch(tmp_path, CLASSIFIER, 2, at=(1, line, 3, harm))

    assert all("NonFiniteError" in rank.said for rank in ranks)
    assert newest(tmp_path).step == 2


def test_an_edit_is_refused_on_all_ranks(tmp_path):
    launch(tmp_path, CLASSIFIER, 2, max_seconds=0)

    ranks = launch(tmp_path, CLASSIFIER.replace("0.1 * rng", "0.2 * rng"), 2)

    assert all("ChangedError" in rank.said for rank in ranks)


ROWS = f"""{SETUP}
model = DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
sampler = DistributedSampler(data := TensorDataset(X, torch.arange(59)))
loader, seen = DataLoader(data, 4, sampler=sampler), []
with Run("run", {{"model": model, "optimizer": optimizer}}, **OPTIONS) as run:
    for epoch in run.epochs(2):
        sampler.set_epoch(epoch)
        for x, rows in run.batches(loader):
            optimizer.zero_grad()
            model(x).square().mean().backward()
            optimizer.step()
            print(json.dumps([run.step, epoch, rows.tolist()]))
RESULT = run.finished and model.module.weight
"""


def test_another_number_of_ranks_is_a_change_after_which_each_row_comes_once(tmp_path):
    rows = [[], []]

    def train(size, **options):
        ranks = launch(tmp_path, ROWS, size, **options)
        lines = [x for rank in ranks for x in rank.said.splitlines() if x.endswith("]]")]
        for step, epoch, batch in map(json.loads, lines):
            rows[epoch] += batch * (step <= newest(tmp_path).step)
        return ranks

    train(2, max_seconds=0)
    refused = train(3)
    assert statuses(refused) == [1] * 3
    assert "the number of ranks was 2, and is now 3" in refused[0].said

    for size in (3, 3, 1, 4):
        results(train(size, max_seconds=0, allow_changes=True))
    first, *others = results(train(4))

    assert sorted(rows[0]) == list(range(59))
    assert (len(rows[1]), len(set(rows[1]))) == (60, 59)
    assert first
    assert others == [first] * 3


def test_data_that_cannot_be_dealt_out_goes_on_with_the_next_epoch(tmp_path):
    script = ROWS.replace("run.batches(loader)", "run.batches(list(loader))")
    launch(tmp_path, script, 2, max_seconds=0)

    ranks = launch(tmp_path, script, 3, allow_changes=True)

    assert all(results(ranks))
    assert "goes on with the next" in ranks[0].said
    assert newest(tmp_path).step == 1 + 5


def test_a_hook_whose_state_would_be_lost_is_refused(tmp_path):
    hook = """
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power
model.register_comm_hook(power.PowerSGDState(None), power.powerSGD_hook)
"""
    ranks = launch(tmp_path, ROWS.replace("\nwith Run", f"{hook}with Run"), 2)

    assert all("keeps a PowerSGDState, which a restart would lose" in x.said for x in ranks)


def test_ranks_with_unequal_epochs_are_refused(tmp_path):
    script = ROWS.replace("sampler=sampler", "sampler=range(8 + 4 * rank)")

    assert all("as many batches" in rank.said for rank in launch(tmp_path, script, 2))


DRAWS = f"""{SETUP}
random.seed(0)
np.random.seed(rank)
loader = DataLoader(range(8), 4, sampler=DistributedSampler(range(8)))
RESULT = {{"random": [], "numpy": [], "torch": [], "rows": []}}
with Run("run", {{}}, **OPTIONS) as run:
    for rows in run.batches(loader, steps=3):
        RESULT["random"].append(random.random())
        RESULT["numpy"].append(np.random.rand())
        RESULT["torch"].append(torch.rand(()).item())
        RESULT["rows"].append(rows.tolist())
    run.log_eval(rank=rank)
    dist.destroy_process_group()
"""


def test_ranks_draw_alike_only_from_generators_that_the_script_has_seeded_alike(tmp_path):
    launch(tmp_path / "broken", DRAWS, 2, max_seconds=0)
    first, second = results(launch(tmp_path / "broken", DRAWS, 2))

    assert [first, second] == results(launch(tmp_path / "whole", DRAWS, 2))
    assert [name for name in first if first[name] == second[name]] == ["random", "torch"]
    assert len(set(map(tuple, first["rows"]))) == 3


def test_ranks_that_train_apart_keep_their_own_runs(tmp_path):
    script = f"""{SETUP}
with Run(f"run{{rank}}", {{}}) as run:
    for step in run.steps(2 + rank):
        run.log(rank=rank)
"""
    results(launch(tmp_path, script, 2))

    assert [Checkpoint.open(tmp_path / f"run{x}/checkpoints").step for x in (0, 1)] == [2, 3]


@pytest.mark.parametrize("state", ['{"model": model}', "{}"])
def test_sharded_state_is_refused_before_the_first_step(state, tmp_path):
    script = f"""{SETUP}
from torch.distributed.fsdp import fully_shard
model = fully_shard(nn.Linear(4, 4))
with Run("run", {state}) as run:
    for step in run.steps(2):
        print("a step", model(X))
"""
    for rank in launch(tmp_path, script, 2):
        assert "is sharded over the ranks (it holds a DTensor)" in rank.said
        assert "a step" not in rank.said


def test_jax_arrays_over_several_hosts_are_refused(tmp_path):
    pytest.importorskip("jax")
    script = """
import os, jax, numpy as np
from trainers import Run
jax.distributed.initialize(f"127.0.0.1:{os.environ['MASTER_PORT']}", 2, int(os.environ["RANK"]))
rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), ["x"]), jax.P("x"))
params = {"w": jax.make_array_from_process_local_data(rows, np.ones(2))}
try:
    Run("run", {"params": params})
except Exception as error:
    RESULT = str(error)
jax.distributed.shutdown()
"""
    for error in results(launch(tmp_path, script, 2)):
        assert error.startswith("state['params'] is sharded over the ranks (it holds a JAX array")


def test_a_job_under_torchrun_resumes_after_a_rank_was_killed(tmp_path):
    killing = """
import os, pathlib, signal
def kill(frame, event, _):
    if frame.f_code.co_name == "backward" and run.step == 7 and not pathlib.Path("killed").exists():
        pathlib.Path("killed").touch()
        os.kill(os.getpid(), signal.SIGKILL)
OPTIONS = {}
if os.environ["RANK"] == "1":
    import sys; sys.settrace(kill)
"""
    results(launch(tmp_path / "whole", CLASSIFIER, 2))
    (tmp_path / "train.py").write_text(killing + CLASSIFIER)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "train.py"]
    command = isolated(f"PYTHONPATH={ROOT}", *torchrun)

    first, second = (
        subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=3 * PATIENCE_SECS)
        for _ in range(2)
    )

    assert (first.returncode, second.returncode) == (1, 0), second.stderr.decode()
    assert b"Resumed at step" in second.stderr
    difference = diff(tmp_path / "whole/run", tmp_path / "run")
    assert (difference.variables, difference.curves, difference.unpaired) == ({}, {}, {})
