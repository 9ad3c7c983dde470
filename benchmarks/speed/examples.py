"""The code on docs/drop-in.md, which the tests check and the benchmarks time."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import pytest
import torch

import toan_kernels

OPS = ("tomm", "tomm_distance", "nearest")
PAGE = Path(__file__).resolve().parents[2] / "docs" / "drop-in.md"
# Each section's heading, and its first block of Python.
EXAMPLES = {
    section.partition("\n")[0]: code[1]
    for section in PAGE.read_text(encoding="utf-8").split("\n## ")[1:]
    if (code := re.search(r"```python\n(.*?)```", section, re.DOTALL))
}


def execute(title: str, device: str, backend: str) -> dict[str, Any]:
    """Run an example and return its names. From then on its `after` uses `backend`."""
    if "easyfsl" in EXAMPLES[title]:
        pytest.importorskip("easyfsl.methods")
    names: dict[str, Any] = {}
    torch.manual_seed(0)
    with torch.device(device):
        exec(compile(EXAMPLES[title], f"{PAGE.name}: {title}", "exec"), names)
    ops = {op: partial(getattr(toan_kernels, op), backend=backend) for op in OPS}
    names["tk"] = SimpleNamespace(**ops)
    return names
