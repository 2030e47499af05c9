"""A call never returns the model of a longer run."""

import pytest

from checkpointing import CheckpointManager, Keep
from tests.support.toy import files, steps_of, toy, weights
from tests.trainers.identity.scripts import FIT, edited, start
from trainers import NonFiniteError, TrainingError


def staged(logdir, targets, **options):
    trainer, measured = toy(logdir, **options), []
    for target in targets:
        report = trainer.train(**target)
        trainer.writer.scalar("between", report.step)
        measured.append((report.step, report.eval, weights(trainer)))
    trainer.writer.close()
    return measured


@pytest.mark.parametrize("unit", ["steps", "epochs"])
def test_a_restarted_script_finds_each_stage_as_it_was(unit, tmp_path):
    targets = [{unit: count} for count in (2, 4, 7)]
    expected = staged(tmp_path, targets, keep=Keep(last=1))

    assert staged(tmp_path, targets, keep=Keep(last=1)) == expected
    assert CheckpointManager(tmp_path, {}, read_only=True).steps == [x[0] for x in expected]
    assert steps_of(tmp_path / "train", "between") == [x[0] for x in expected]


def test_a_stage_that_keep_has_dropped_is_refused(tmp_path):
    targets = [{"steps": count} for count in (2, 4, 7)]
    expected = staged(tmp_path, targets, keep=Keep(last=1, stages=1))

    with pytest.raises(TrainingError, match=r"beyond steps=2.*fork.*rewind"):
        staged(tmp_path, targets)
    assert staged(tmp_path, targets[1:]) == expected[1:]


def test_a_lowered_target_gets_its_own_weights_if_they_are_kept(tmp_path):
    toy(tmp_path).train(epochs=3)
    before, lowered, shorter = files(tmp_path), toy(tmp_path), toy()

    assert lowered.train(epochs=2).step == shorter.train(epochs=2).step
    assert weights(lowered) == weights(shorter)
    assert files(tmp_path) == before


def test_fit_refuses_fewer_epochs(tmp_path):
    start(tmp_path, FIT, 3)

    with pytest.raises(TrainingError, match=r"beyond epochs=2.*fork.*rewind"):
        start(tmp_path, FIT, 2)


def test_the_advice_after_a_nan_works(tmp_path):
    script = edited(FIT, "0, callbacks,", "0, [],", "Adam(0.01, beta_1=0.9)", "SGD(3.0)")
    with pytest.raises(NonFiniteError, match="another logdir, with a lower learning rate"):
        start(tmp_path, script, 9)

    assert start(tmp_path, edited(script, "3.0", "0.01"), 9, logdir="other")["result"].finished
