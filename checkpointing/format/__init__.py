"""What a checkpoint is made of: its manifest, keys, values and tensor bundle."""
