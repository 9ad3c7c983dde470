"""Episodic training. `loop.train` is the place to start reading."""
