"""Keras's ResNet-50 with random weights, on one generated batch."""

import dataclasses
from typing import Any

import keras
import tensorflow as tf

from trainers import Trainer
from trainers.models.common import DataFormat, require_positive


@dataclasses.dataclass(frozen=True)
class Config:
    batch_size: int = 8
    image_size: int = 224
    data_format: DataFormat = "channels_last"

    def __post_init__(self) -> None:
        require_positive(self, "batch_size", "image_size")


def build(config: Config, /, **options: Any) -> Trainer:
    sides = config.image_size, config.image_size
    shape = (*sides, 3) if config.data_format == "channels_last" else (3, *sides)
    usual = keras.config.image_data_format()
    keras.config.set_image_data_format(config.data_format)  # The only way to tell this network.
    model = keras.applications.ResNet50(weights=None, input_shape=shape, classifier_activation=None)
    keras.config.set_image_data_format(usual)
    optimizer = keras.optimizers.SGD(0.001, momentum=0.9)

    def train_step(batch: tuple) -> dict[str, tf.Tensor]:
        images, labels = batch
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    batch = tf.random.uniform((config.batch_size, *shape)), tf.range(config.batch_size) % 1000
    data = tf.data.Dataset.from_tensors(batch).repeat()
    return Trainer(train_step, data, {"model": model, "optimizer": optimizer}, **options)
