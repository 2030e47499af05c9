"""What a run logs without being asked, and the gradient norm."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

from summaries import read_run
from trainers import Arrays, Run, Trainer, fit, log_gradient_norm, set_seed
from trainers.run import gauges
from trainers.testing import assert_resumable, curve_differences

ROWS = np.arange(24, dtype="float32").reshape(12, 2) / 24


def values(logdir, tag):
    return read_run(logdir / "train").scalars(tag).values


def two_optimizers(logdir, follow=lambda optimizer: optimizer, data=None, **options):
    set_seed(0)
    a, b = keras.Variable([3.0, 4.0]), keras.Variable([1.0])
    first = follow(keras.optimizers.SGD(keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)))
    second = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.25, clipnorm=0.1))
    follow(second)

    def step(batch):
        first.apply([a * 1], [a])
        second.apply([second.scale_loss(b * 1)], [b])
        return {"loss": a[0] + b[0] + tf.reduce_sum(batch)}

    state = {"a": a, "b": b, "first": first, "second": second}
    data = Arrays(ROWS, 2) if data is None else data
    return Trainer(step, data, state, logdir=logdir, log_every=1, quiet=True, **options)


@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
def test_a_trainer_logs_each_rate_and_if_asked_each_norm_before_clipping(mode, tmp_path):
    two_optimizers(tmp_path / "plain", mode=mode).train(3)
    two_optimizers(tmp_path / "asked", log_gradient_norm, mode=mode).train(3)

    plain, asked = tmp_path / "plain", tmp_path / "asked"
    np.testing.assert_allclose(values(plain, "learning_rate/first"), [0.25, 0.125, 0.0625])
    assert values(plain, "learning_rate/second").tolist() == [0.25] * 3
    np.testing.assert_allclose(values(asked, "gradient_norm/first"), [5, 2.5, 1.875])
    np.testing.assert_allclose(values(asked, "gradient_norm/second"), [1, 0.975, 0.95], 1e-6)
    assert values(asked, "loss").tolist() == values(plain, "loss").tolist()


def test_rates_and_norms_resume_exactly():
    assert_resumable(lambda logdir: two_optimizers(logdir, log_gradient_norm), steps=6, stops=[3])


def test_fit_logs_the_norm_and_its_model_can_still_be_saved(tmp_path):
    def train(epochs):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "ones")])
        model.compile(log_gradient_norm(keras.optimizers.SGD(0.25)), "mse")
        options = {"verbose": 0, "log_every": 1, "logdir": tmp_path}
        fit(model, np.ones((1, 1)), np.zeros(1), epochs=epochs, **options)
        return model

    train(2)
    train(3).save(tmp_path / "model.keras")

    assert values(tmp_path, "gradient_norm/optimizer").tolist() == [2, 1, 0.5]
    assert keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations == 3
    tags = read_run(tmp_path / "train").tags
    assert [tag for tag in tags if tag.startswith("learning_rate")] == ["learning_rate"]
    assert values(tmp_path, "time/process_memory_mib")[0] > 100  # TensorFlow alone takes more.


def test_a_pytorch_loop_logs_each_groups_rate_and_the_norm_over_restarts(tmp_path):
    torch = pytest.importorskip("torch")

    def train(logdir, steps):
        a, b = torch.tensor([3.0], requires_grad=True), torch.tensor([4.0], requires_grad=True)
        optimizer = torch.optim.SGD([{"params": [a]}, {"params": [b], "lr": 0.0}], lr=0.5)
        schedule = torch.optim.lr_scheduler.StepLR(log_gradient_norm(optimizer), 2, 0.5)
        with Run(logdir, {"a": a, "b": b, "schedule": schedule}, log_every=2, quiet=True) as run:
            for _ in run.steps(steps):
                (loss := (3 * a + 4 * b).sum()).backward()
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
                run.log(loss=loss)

    train(tmp_path / "unbroken", 5)
    for steps in (3, 5, 5):
        train(tmp_path / "broken", steps)

    assert values(tmp_path / "broken", "learning_rate/optimizer/0").tolist() == [0.25, 0.125, 0.125]
    assert values(tmp_path / "broken", "gradient_norm/optimizer").tolist() == [5, 5, 5]
    assert not curve_differences(tmp_path / "unbroken", tmp_path / "broken")


def test_only_an_optimizer_has_a_gradient_norm():
    with pytest.raises(TypeError, match="is a dict; give one of Keras or PyTorch"):
        log_gradient_norm({})


def test_a_loops_wait_for_data_is_its_share_of_the_time(tmp_path, monkeypatch):
    class Clock:
        now = 0.0

    class Slow:
        def __iter__(self):
            for number in range(40):
                Clock.now += 3
                yield number

    monkeypatch.setattr(time, "perf_counter", lambda: Clock.now)
    with Run(tmp_path, {}, log_every=10, quiet=True) as run:
        for number in run.batches(Slow(), steps=30):
            Clock.now += 1
            run.log(number=number)

    assert values(tmp_path, "time/waiting_for_data")[1:].tolist() == [0.75, 0.75]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_the_wait_for_a_dataset_is_logged_unless_tensorflow_hides_it(mode, tmp_path, monkeypatch):
    monkeypatch.setattr(gauges, "MACHINE_SECONDS", 0)
    data = tf.data.Dataset.from_tensor_slices(ROWS).batch(2)
    trainer = two_optimizers(tmp_path, data=data, mode=mode)
    trainer.train(4)
    shares = values(tmp_path, "time/waiting_for_data")
    assert len(shares) == 4
    assert shares.min() >= 0 < shares.max() < 1

    tf.config.experimental.enable_op_determinism()
    trainer.train(5)
    assert len(values(tmp_path, "time/waiting_for_data")) == (5 if mode == "eager" else 4)


def test_quick_steps_read_the_machine_seldom(tmp_path, monkeypatch):
    monkeypatch.setattr(gauges, "MACHINE_SECONDS", 1e6)
    with Run(tmp_path, {}, log_every=1, quiet=True) as run:
        for step in run.steps(50):
            run.log(loss=step)
    assert len(values(tmp_path, "time/process_memory_mib")) == 1


@pytest.mark.parametrize(("size", "later"), [(2, [120]), (500_000, range(102, 123, 2))])
def test_a_small_state_has_its_later_rates_at_every_twentieth_summary(size, later, tmp_path):
    state = {"weights": keras.Variable(np.zeros(size)), "sgd": keras.optimizers.SGD()}
    Trainer(lambda: {"a": 1}, None, state, logdir=tmp_path, log_every=2, quiet=True).train(123)
    steps = read_run(tmp_path / "train").scalars("learning_rate/sgd").steps
    assert steps.tolist() == [*range(2, 101, 2), *later, 123]


def test_a_schedule_that_ends_with_the_run_does_no_harm(tmp_path):
    rates, weight = [0.5, 0.25], keras.Variable(1.0)
    sgd = keras.optimizers.SGD(lambda: rates[int(sgd.iterations)])
    with Run(tmp_path, {"weight": weight, "sgd": sgd}, log_every=1, quiet=True) as run:
        for _ in run.steps(2):
            sgd.apply([weight * 1], [weight])
            run.log(weight=weight * 1)
    assert values(tmp_path, "learning_rate/sgd").tolist() == [0.25]
