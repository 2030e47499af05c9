"""Locks a run, saves it, and brings it back."""
