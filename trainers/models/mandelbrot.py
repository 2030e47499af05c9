"""The Mandelbrot set: each step is z = z * z + c at every pixel, with no optimizer and no data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from PIL import Image

from trainers import Report, Trainer, devices
from trainers.models.common import announce, require_positive
from trainers.models.trained import Trained

TARGET = {"steps": 200}
FIXED = ("center", "span")


@dataclasses.dataclass(frozen=True)
class Config:
    center: tuple[float, float] = (-0.7, 0.0)
    """The real and the imaginary part of the picture's middle."""
    span: float = 2.8
    """The picture's side in the complex plane."""
    size: int = 512
    """Its side in pixels."""

    def __post_init__(self) -> None:
        require_positive(self, "span", "size")
        finest = self.size * np.spacing(np.float32(np.abs(self.center).max() + self.span / 2))
        if not self.span >= finest:
            raise ValueError(
                f"--span is {self.span}, at which complex64 cannot tell the pixels apart; "
                f"give more than {finest:.2g}, or a smaller --size."
            )


def plane(config: Config) -> np.ndarray:
    """The c in the middle of each pixel, with the imaginary axis pointing up."""
    offsets = config.span * ((np.arange(config.size) + 0.5) / config.size - 0.5)
    return (complex(*config.center) + offsets - 1j * offsets[:, None]).astype(np.complex64)


class Orbits(tf.Module):
    """Each pixel's z, and its count of iterations. Both stand still once |z| has passed 2."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.c = tf.constant(plane(config))
        self.z = tf.Variable(tf.zeros_like(self.c))
        self.counts = tf.Variable(tf.zeros(self.c.shape, tf.int32))

    def inside(self) -> tf.Tensor:
        return tf.square(tf.math.real(self.z)) + tf.square(tf.math.imag(self.z)) <= 4

    def following(self) -> tf.Tensor:
        return tf.where(self.inside(), self.z * self.z + self.c, self.z)

    def picture(self) -> np.ndarray:
        """RGB as uint8: black inside, and elsewhere a hue that turns with the count."""
        turns = np.sqrt(self.counts.numpy())[..., None]
        colors = 127.5 * (1 + np.cos(0.8 * turns + [2.4, 3.0, 3.7]))
        return np.where(self.inside()[..., None], 0, colors).astype(np.uint8)


def build(config: Config, /, **options: Any) -> Trainer:
    if options.get("mode") == "xla" and devices.gpu_count():
        raise ValueError(
            "TensorFlow keeps the int32 counts on the host, where XLA on a GPU cannot reach them; "
            "use --mode graph or --device cpu."
        )
    announce(f"none; {config.size} x {config.size} points around {complex(*config.center)}")
    orbits = Orbits(config)

    def area() -> dict[str, tf.Tensor]:
        """Of what has not escaped yet. For the whole set it falls towards 1.5066."""
        return {"area": config.span**2 * tf.reduce_mean(tf.cast(orbits.inside(), tf.float32))}

    def train_step() -> dict[str, tf.Tensor]:
        orbits.counts.assign_add(tf.cast(orbits.inside(), tf.int32))
        orbits.z.assign(orbits.following())
        return area()

    def show(report: Report) -> None:
        report.writer.image("set", orbits.picture())
        report.writer.histogram("counts", orbits.counts)

    defaults: dict[str, Any] = {"evaluate": area, "hooks": [show], "log_every": 10}
    return Trainer(train_step, None, {"orbits": orbits}, **defaults | options)


def forward(state: Mapping[str, Any], batch: None) -> tf.Tensor:
    return state["orbits"].following()


def predict(run: Trained, /, *, out: Path = Path("mandelbrot.png")) -> None:
    """Draws the set as far as it has been iterated.

    Args:
        out: The picture file to write.
    """
    orbits = run.restore("orbits", Orbits(run.config))
    Image.fromarray(orbits.picture()).save(out)
    print(f"Wrote {out}: {np.mean(orbits.inside()):.2%} is inside after {run.step} iterations.")
