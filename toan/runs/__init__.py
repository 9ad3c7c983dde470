"""Stored models: the run folder, loading it, and the record that says what a model is."""

from toan.runs.folder import (
    CONFIG,
    METRICS,
    PACKAGED,
    SEEN_PARTS,
    WEIGHTS,
    locate,
    read_config,
    read_tensors,
    read_weights,
    recorded_split,
    restore,
    write_json,
    write_tensors,
    write_weights,
)
from toan.runs.formats import RUN_FORMAT as FORMAT
from toan.runs.loading import build, check_model, load, load_start, load_weights, unwrap
from toan.runs.origins import Origin, origin, remember

__all__ = [
    "CONFIG",
    "FORMAT",
    "METRICS",
    "PACKAGED",
    "SEEN_PARTS",
    "WEIGHTS",
    "Origin",
    "build",
    "check_model",
    "load",
    "load_start",
    "load_weights",
    "locate",
    "origin",
    "read_config",
    "read_tensors",
    "read_weights",
    "recorded_split",
    "remember",
    "restore",
    "unwrap",
    "write_json",
    "write_tensors",
    "write_weights",
]
