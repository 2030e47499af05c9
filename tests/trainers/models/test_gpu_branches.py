"""What the models do on a GPU, as far as a CPU can be made to show it."""

import numpy as np
import pytest
import tensorflow as tf

from tests.trainers.models import cases
from trainers import devices, models
from trainers.benchmark.throughput import forward_pass
from trainers.models import denoiser, gan


@pytest.mark.parametrize("name", ["ptb", "birnn", "colorbot"])
def test_recurrent_models_take_cudnn_except_under_xla(name, monkeypatch):
    def has_cudnn(mode):
        trainer = cases.make(name, None, mode=mode)
        batch = trainer._run.source.peek()
        with monkeypatch.context() as patch:
            patch.setattr(tf.config, "list_logical_devices", lambda kind=None: ["a GPU"])
            forward = tf.function(lambda: forward_pass(models.load(name), trainer.state, batch))
            return "CudnnRNN" in str(forward.get_concrete_function().graph.as_graph_def())

    assert (has_cudnn("graph"), has_cudnn("xla")) == (True, False)


def test_mandelbrot_refuses_xla_on_a_gpu(monkeypatch):
    monkeypatch.setattr(devices, "gpu_count", lambda: 1)
    with pytest.raises(ValueError, match="use --mode graph or --device cpu"):
        cases.make("mandelbrot", None, mode="xla")


@pytest.mark.parametrize(
    ("name", "make", "apply", "shape"),
    [
        ("gan", lambda c: gan.make_generator(c, (9, 14)), lambda m, x: m(x), (2, 4)),
        ("gan", lambda c: gan.make_discriminator(c, (9, 14)), lambda m, x: m(x), (2, 9, 14)),
        ("denoiser", denoiser.network, denoiser.denoise, (2, 9, 14)),
    ],
)
def test_channels_first_has_the_same_weights_and_results(name, make, apply, shape):
    config, inputs = cases.case_of(name).config, tf.random.stateless_normal(shape, [0, 0])
    layouts = "channels_last", "channels_first"
    usual, other = (make(models.load(name).Config(**config, data_format=x)) for x in layouts)
    other.set_weights(usual.get_weights())

    actual = tf.function(apply, jit_compile=True)(other, inputs)  # XLA has the kernels for a CPU.

    np.testing.assert_allclose(actual, apply(usual, inputs), atol=1e-5)
    assert cases.layout_of(other) == cases.layout_of(usual)
    if not devices.gpu_count():
        with pytest.raises(ValueError, match="leave --data-format out"):
            cases.make(name, None, {"data_format": "channels_first"})
