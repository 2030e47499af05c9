"""Keras's `Model.fit`, on the loop that the Trainer runs on."""

from trainers.fitting.interface import fit

__all__ = ["fit"]
