"""A run's folder, count and record, whatever trains in it. Nothing here imports a framework."""
