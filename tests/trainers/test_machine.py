"""Devices and library versions on which a resume is not exact."""

import contextlib

import pytest
import tensorflow as tf

from trainers import ResumeWarning, Trainer, devices, tf_internals
from trainers.checks import machine

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def train():
    Trainer(lambda: {}, None, {}).train(1)


def test_a_gpu_needs_op_determinism(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    monkeypatch.setattr(tf_internals, "ops_are_deterministic", lambda: False)
    with pytest.warns(ResumeWarning, match="enable_op_determinism"):
        train()

    monkeypatch.setattr(tf_internals, "ops_are_deterministic", lambda: True)
    train()


def test_on_a_newer_version_a_private_name_that_no_longer_works_is_reported(monkeypatch):
    monkeypatch.setattr(tf, "__version__", "2.99.0-rc1")
    monkeypatch.setattr(machine, "broken_internals", machine.broken_internals.__wrapped__)
    train()

    monkeypatch.setattr(tf_internals, "intercepting_ops", lambda see: contextlib.nullcontext())
    with pytest.warns(ResumeWarning, match="2.99.0-rc1, Stepkeeper can no longer replace ops in"):
        train()
