"""What `stepkeeper benchmark` measures with, and the one network that only it has."""
