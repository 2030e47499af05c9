"""Walks live objects, takes snapshots of them, and puts saved values back."""
