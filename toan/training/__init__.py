"""Episodic training. `session.train_run` is the place to start reading."""
