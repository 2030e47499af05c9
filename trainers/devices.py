"""Which device to train on."""

import re

import tensorflow as tf


def gpu_count() -> int:
    """The number of GPUs that TensorFlow may use."""
    return len(tf.config.get_visible_devices("GPU"))


def default_device() -> str:
    """The first GPU if there is one, otherwise the CPU, as a name for `tf.device`."""
    return "/GPU:0" if gpu_count() else "/CPU:0"


def image_layout(device: str | None = None) -> str:
    """The Keras `data_format` that suits a device, or the default one.

    cuDNN's float32 convolutions prefer "channels_first"; several CPU kernels accept only
    "channels_last".
    """
    kind, _ = _parse(device or default_device())
    return "channels_first" if kind == "GPU" else "channels_last"


def choose_device(device: str) -> None:
    """Hides every GPU but the one named. It must run before TensorFlow's first operation.

    Args:
        device: "cpu", "gpu", "gpu:N", or "auto", which hides nothing.
    """
    if device == "auto":
        return
    kind, index = _parse(device)
    present = tf.config.list_physical_devices(kind)
    if index >= len(present):
        gpus = [f"gpu:{i}" for i, _ in enumerate(tf.config.list_physical_devices("GPU"))]
        choices = ", ".join(["auto", "cpu", *gpus])
        raise ValueError(f"This machine has no device {device!r}; use one of {choices}.")
    tf.config.set_visible_devices([present[index]] if kind == "GPU" else [], "GPU")


def _parse(device: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:.*/)?(?:DEVICE:)?(CPU|GPU)(?::(\d+))?", device.upper())
    if not match:
        raise ValueError(f"{device!r} is not a device; use cpu, gpu or gpu:N.")
    return match[1], int(match[2] or 0)
