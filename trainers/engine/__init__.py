"""Runs steps: compiled or not, on one device or under a strategy. It knows no files."""
