"""Whole run folders: forking, rewinding and comparing them, without TensorFlow."""
