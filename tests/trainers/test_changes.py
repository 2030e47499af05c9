"""Changes to a run take effect, once."""

import shutil
import types

import keras
import numpy as np
import pytest
import tensorflow as tf

from checkpointing import Keep, MismatchError
from summaries import read_run
from tests.support.toy import ROWS, steps_of, toy, weights
from trainers import Arrays, ChangedError, EarlyStopping, Evaluator, Trainer, set_seed
from trainers.run import schedule
from trainers.testing import curve_differences

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
SGD, Adam = keras.optimizers.SGD, keras.optimizers.Adam


def job(logdir, optimizer=lambda: SGD(0.1), *, hook=None, wrap=lambda step: step, **options):
    """A frozen body and a head. `hook` takes the job and the report. An epoch has 5 steps."""
    set_seed(0)
    body, head = keras.layers.Dense(2, trainable=False), keras.layers.Dense(options.pop("width", 1))
    model = keras.Sequential([keras.Input((2,)), body, head])
    job = types.SimpleNamespace(body=body, model=model, optimizer=optimizer())

    def train_step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(batch[:, :2]) - batch[:, 2:]) ** 2)
        job.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss, "rate": job.optimizer.learning_rate}

    def new_trainer(**more):
        hooks = [lambda report: hook(job, report)] if hook else []
        defaults = {"log_every": 2, "save_every": 4, "hooks": hooks, "keep": Keep(last=None)}
        state = {"model": model, "optimizer": job.optimizer}
        given = defaults | options | more
        return Trainer(job.step, Arrays(ROWS[:20], 4), state, logdir=logdir, **given)

    job.step, job.new_trainer = wrap(train_step), new_trainer
    job.trainer = new_trainer()
    job.train = job.trainer.train
    return job


def bits(job):
    return [weight.tobytes() for weight in job.model.get_weights()]


def rates(logdir):
    return pytest.approx(read_run(logdir / "train").scalars("rate").values.tolist())


def cut_back(logdir, step):
    """Leaves the run as a kill soon after that checkpoint would have."""
    for folder in (logdir / "checkpoints").glob("step-*"):
        if int(folder.name.removeprefix("step-")) > step:
            shutil.rmtree(folder)


def halve_at_2(job, report):
    if report.step == 2:
        job.optimizer.learning_rate.assign(job.optimizer.learning_rate * 0.5)


def test_a_new_rate_is_used_and_a_lowered_one_is_kept(tmp_path, capsys):
    for steps, rate in [(4, 0.1), (6, 0.1), (8, 0.001), (10, 0.001), (12, 0.1)]:
        options = {"config": {"rate": rate}, "allow_changes": True, "hook": halve_at_2}
        job(tmp_path, lambda: SGD(rate), **options).train(steps)  # noqa: B023

    assert rates(tmp_path) == [0.1, 0.05, 0.05, 0.001, 0.001, 0.1]
    said = capsys.readouterr().err
    assert "optimizer/learning_rate was 0.05 and is now 0.001" in said
    assert said.count("The program gives new values") == 2


def test_a_rate_in_a_variable_of_ones_own_follows_the_same_rule(tmp_path):
    def train(steps, given):
        rate, w = tf.Variable(given), tf.Variable(1.0)
        Trainer(
            lambda: {"w": w.assign_add(rate)}, None, {"rate": rate, "w": w}, logdir=tmp_path
        ).train(steps)
        return float(w)

    assert (train(2, 1.0), train(4, 10.0)) == (3, 23)


def test_a_rate_that_is_lowered_after_an_error_is_used_by_the_same_trainer(tmp_path):
    failing = job(
        tmp_path, hook=lambda job, report: 1 / (report.step != 6 or report.train["rate"] < 0.09)
    )
    with pytest.raises(ZeroDivisionError):
        failing.train(8)
    failing.optimizer.learning_rate.assign(0.01)
    failing.train(8)

    assert rates(tmp_path) == [0.1, 0.1, 0.01, 0.01]


def thaw_at_4(job, report):
    job.body.trainable = report.step >= 4


def staged_thaw(job):
    job.train(4)
    job.body.trainable = True
    job.train(12)


def ema():
    return keras.optimizers.LossScaleOptimizer(Adam(0.1, use_ema=True, ema_momentum=0.5))


@pytest.mark.parametrize(
    ("script", "options"),
    [
        (staged_thaw, {"optimizer": lambda: Adam(0.1)}),
        (staged_thaw, {"optimizer": ema, "wrap": tf.function}),
        (lambda job: job.train(12), {"optimizer": lambda: Adam(0.1), "hook": thaw_at_4}),
        (lambda job: job.train(12), {"hook": thaw_at_4, "mode": "eager"}),
    ],
    ids=["script", "compiled step", "hook", "eager"],
)
@pytest.mark.long
def test_a_thawed_layer_trains_and_does_so_after_a_restart(script, options, tmp_path):
    unbroken = job(tmp_path / "unbroken", **options)
    frozen = unbroken.body.kernel.numpy()
    script(unbroken)
    assert (unbroken.body.kernel.numpy() != frozen).all()

    for step in (4, 8):
        logdir = shutil.copytree(tmp_path / "unbroken", tmp_path / str(step))
        cut_back(logdir, step)
        script(restarted := job(logdir, **options))
        assert bits(restarted) == bits(unbroken)
        assert not list(curve_differences(tmp_path / "unbroken", logdir))


def test_thawing_equals_an_optimizer_that_was_built_for_every_layer():
    late, prepared = (job(None, lambda: Adam(0.1)) for _ in range(2))
    prepared.optimizer.build(prepared.model.weights)
    staged_thaw(late)
    staged_thaw(prepared)

    assert bits(late) == bits(prepared)


def test_a_layer_that_the_restarted_program_thaws_trains(tmp_path, capsys):
    job(tmp_path, lambda: Adam(0.1)).train(4)
    thawed, unbroken = (
        job(tmp_path, lambda: Adam(0.1), allow_changes=True),
        job(None, lambda: Adam(0.1)),
    )
    thawed.body.trainable = True
    thawed.train(12)
    staged_thaw(unbroken)

    assert bits(thawed) == bits(unbroken)
    assert "model/layers/0/trainable was False and is now True." in capsys.readouterr().err


def test_python_values_that_a_trace_has_fixed_take_effect():
    layer, settings, shift = keras.layers.Rescaling(1.0), {"power": 1}, 0.0

    def step(batch=None):
        return {"value": layer(tf.constant([2.0]))[0] ** settings["power"] + shift}

    evaluate = {"a": Evaluator(tf.function(step), [np.zeros(1)]), "b": tf.function(lambda: step())}
    trainer = Trainer(step, None, {"layer": layer}, evaluate=evaluate, log_every=1)
    assert [*trainer.train(1).train.values(), *trainer.evaluate().values()] == [2, 2, 2]
    layer.scale = 2.0
    assert [*trainer.evaluate().values(), *trainer.train(2).train.values()] == [4, 4, 4]
    settings["power"], shift = 2, 1.0
    assert [*trainer.train(3).train.values(), *trainer.evaluate().values()] == [17, 17, 17]


def cuts(job, new_trainers):
    for target in (6, 12, 16):
        (job.new_trainer() if new_trainers else job.trainer).train(target)
        job.optimizer.learning_rate.assign(job.optimizer.learning_rate * 0.1)
        job.model.layers[1].bias.assign_add([1.0])


@pytest.mark.parametrize("new_trainers", [False, True], ids=["one Trainer", "one for each stage"])
def test_a_script_with_stages_equals_the_unbroken_one_wherever_it_restarts(new_trainers, tmp_path):
    cuts(unbroken := job(tmp_path / "unbroken", hook=halve_at_2), new_trainers)
    assert rates(tmp_path / "unbroken") == [0.1, 0.05, 0.05, *[0.005] * 3, *[0.0005] * 2]

    for step in (4, 6, 8, 12, 16):
        logdir = shutil.copytree(tmp_path / "unbroken", tmp_path / str(step))
        cut_back(logdir, step)
        cuts(restarted := job(logdir, hook=halve_at_2), new_trainers)
        assert bits(restarted) == bits(unbroken)
        assert not list(curve_differences(tmp_path / "unbroken", logdir))


def test_a_stage_with_another_optimizer_survives_a_restart(tmp_path):
    def script(logdir):
        stages = job(logdir, config={"phase": 1})
        stages.train(4)
        stages.body.trainable, stages.optimizer = True, Adam(0.01)
        stages.new_trainer(config={"phase": 2}, allow_changes=True).train(12)
        return bits(stages)

    expected = script(tmp_path)
    cut_back(tmp_path, 8)

    assert script(tmp_path) == expected


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_another_optimizer_starts_afresh_if_that_is_allowed(mode, tmp_path, capsys):
    job(tmp_path, lambda: SGD(0.1, 0.9), mode=mode).train(6)
    with pytest.raises(ChangedError, match="optimizer was SGD, and is now Adam"):
        job(tmp_path, lambda: Adam(0.01), mode=mode).train(12)

    changed = job(tmp_path, lambda: Adam(0.01), allow_changes=True, mode=mode)
    changed.train(12)

    assert "Not restored, as the program has changed it: optimizer." in capsys.readouterr().err
    expected = job(None, lambda: SGD(0.1, 0.9), mode=mode)
    expected.train(6)
    expected.optimizer = expected.trainer.state["optimizer"] = Adam(0.01)
    expected.train(12)
    assert bits(changed) == bits(expected)
    assert rates(tmp_path) == [0.1] * 3 + [0.01] * 3


def test_hooks_may_come_and_go_but_a_model_must_fit(tmp_path, capsys):
    stopping = {"hooks": [EarlyStopping("loss", 99)]}
    job(tmp_path).train(2)
    with pytest.raises(ChangedError, match="EarlyStopping is new"):
        job(tmp_path, **stopping).train(4)
    job(tmp_path, allow_changes=True, **stopping).train(4)
    job(tmp_path, allow_changes=True).train(6)

    assert capsys.readouterr().err.count("changed it: hooks/EarlyStopping/0.") == 2
    assert steps_of(tmp_path / "train") == [2, 4, 6]
    with pytest.raises(MismatchError, match="model/layers/1/kernel"):
        job(tmp_path, lambda: Adam(), width=2, allow_changes=True).train(8)


def every_sixth(report):
    if report.step % 6 == 0:
        report.stop()


def test_a_stopped_run_says_who_stopped_it_and_can_be_reopened(tmp_path, capsys):
    def train(steps, **arguments):
        return toy(tmp_path, hooks=[every_sixth], quiet=False).train(steps, **arguments)

    assert (train(100).step, train(100).finished) == (6, True)
    assert (
        "every_sixth stopped this run at step 6. To go on, use reopen=True"
        in capsys.readouterr().err
    )
    assert train(100, reopen=True).step == 12
    assert train(100, reopen=True).step == 12, "The same command again must change nothing."
    assert train(200, reopen=True).step == 18


def test_a_stage_that_a_hook_has_ended_stays_ended_after_a_restart(tmp_path):
    def script():
        trainer = toy(tmp_path, hooks=[lambda report: report.step == 3 and report.stop()])
        trainer.train(12)
        trainer.state["w"].assign_add([1.0, 1.0])
        trainer.train(14, reopen=True)
        return weights(trainer)

    expected = script()
    cut_back(tmp_path, 5 + 5)

    assert script() == expected


def test_max_seconds_saves_and_the_next_call_goes_on_as_if_unbroken(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(schedule, "LOOP_SECONDS", 0)
    unbroken, reports = toy(tmp_path / "unbroken"), []
    unbroken.train(4)
    while not (reports and reports[-1].finished):
        trainer = toy(tmp_path / "cut", quiet=False)
        reports.append(trainer.train(4, max_seconds=0))

    assert [(report.step, report.stopped) for report in reports] == [
        (n, False) for n in (1, 2, 3, 4)
    ]
    assert "Stopping at step 1 as the time is up. The run is saved" in capsys.readouterr().err
    assert weights(trainer) == weights(unbroken)
    assert not list(curve_differences(tmp_path / "unbroken", tmp_path / "cut"))
    with pytest.raises(ValueError, match="max_seconds is -1"):
        trainer.train(5, max_seconds=-1)
