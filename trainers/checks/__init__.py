"""Whether the promise holds: what a restart would lose, and what must not be saved."""
