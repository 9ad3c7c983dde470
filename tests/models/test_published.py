"""A baseline is its authors' model."""

import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import toan

from .episodes import error, small, uneven

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared" / "published"


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="needs Bi-FRN's published weights in ../shared")
@pytest.mark.parametrize("shots", [1, 3])
@torch.no_grad()
def test_bifrn_imported_as_the_docs_show_gives_its_authors_logits(shots):
    section = (ROOT / "docs" / "models.md").read_text().partition("## Importing a checkpoint")[2]
    example = re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]
    names = {"toan": toan, "torch": torch}
    names["theirs"] = load_file(PUBLISHED / "bifrn_conv4.safetensors")
    exec(example.replace("theirs = ", "# "), names)

    episode = load_file(PUBLISHED / "bifrn_episode.safetensors")
    logits = names["model"](episode["support"][:, :shots] / 255, None, episode["query"] / 255)
    torch.testing.assert_close(logits, episode[f"logits_{shots}_shot"], rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_bifrn_neither_favours_nor_penalises_a_class_for_its_shots():
    model = small("bifrn", image_size=26).eval()
    support, _, query, _ = uneven(model)
    logits = model(support[[0, 0, 0, 0]], torch.tensor([0, 1, 1, 1]), query)
    assert error(logits[:, 0], logits[:, 1]) < 1e-5


@pytest.mark.parametrize(("name", "expected"), [("sosn", 227_665), ("bifrn", 150_531)])
def test_parameter_counts(name, expected):
    assert sum(p.numel() for p in toan.create_model(name).parameters()) == expected
