"""Keras's `Model.fit`, on top of the Trainer."""

from trainers.fitting.interface import fit

__all__ = ["fit"]
