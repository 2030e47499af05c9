"""Readers for the bundled models' data, one file format a module. None imports TensorFlow.

A reader returns everything that is in its file, or raises a `ValueError` or an `OSError` of one
line that gives the file, the line, the cause and the remedy.
"""
