"""The examples of docs/drop-in.md, as they stand on the page."""

import importlib

import pytest
import torch

import toan_kernels
from benchmarks.speed.examples import EXAMPLES, execute


def test_the_page_has_seven_examples():
    assert len(EXAMPLES) == 7


def test_easyfsl_is_installed():
    """The benchmarks skip its example without it, so the tests below would. It is in `.[dev]`."""
    assert importlib.import_module("easyfsl.methods").FewShotClassifier


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_example_agrees_with_the_code_that_it_replaces(title):
    names = execute(title, "cpu", "cpu")
    torch.testing.assert_close(names["after"](), names["before"](), rtol=1e-4, atol=1e-4)


def two_percent_off(op):
    def wrong(*args, **kwargs):
        out = op(*args, **kwargs)
        return 1.02 * out if torch.is_tensor(out) else out._replace(values=1.02 * out.values)

    return wrong


@pytest.mark.parametrize("title", EXAMPLES)
def test_an_examples_own_check_notices_a_wrong_op(title, monkeypatch):
    for name in ("tomm", "tomm_distance", "nearest"):
        monkeypatch.setattr(toan_kernels, name, two_percent_off(getattr(toan_kernels, name)))
    with pytest.raises(AssertionError, match="not close"):
        execute(title, "cpu", "cpu")
