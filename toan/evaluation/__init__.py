"""Accuracy on seeded episodes. `api.evaluate` is the place to start reading."""
