"""Every row's agreement check can fail, in each type that it races in."""

from dataclasses import replace

import pytest
import torch

from benchmarks.speed.episodes import SCALING, Inference
from benchmarks.speed.nearest import NEAREST
from benchmarks.speed.ops import Op
from benchmarks.speed.rows import works
from benchmarks.speed.suite import Suite
from benchmarks.speed.timing import Setup, type_name

SETUP = Setup(tiny=True, compile=False, quick=True)
TYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=type_name)
# The sweep's other shapes, and the wider TOANs, are judged as these are.
WORKS = [
    work
    for work in works(SETUP)
    if work.dtype is None
    and not (isinstance(work, Op) and work.shape.side != 19)
    and not (isinstance(work, Inference) and work.bilinear_dim in (128, 256, 512))
]


def planted(results):
    """The results with one fault each, and the part that the judge should name."""
    out, *rest = results
    first_gradient = 1 if rest and not rest[0].is_floating_point() else 0
    yield "output", [torch.full_like(out, out.float().mean()), *rest]
    yield "output", [out.roll(1, 0), *rest]
    yield "output|mean", [out + out.float().square().mean().sqrt(), *rest]
    if first_gradient:
        yield "choice of keys|gradient", [out, rest[0].roll(1, 2), *rest[1:]]
    gradients = rest[first_gradient:]
    largest = max((float(gradient.float().norm()) for gradient in gradients), default=0)
    for index, gradient in enumerate(gradients):
        if gradient.float().norm() > 0.02 * largest:  # half types can't resolve smaller ones
            for factor in (0, 2):
                changed = list(rest)
                changed[first_gradient + index] = factor * gradient
                yield f"gradient {index + 1}", [out, *changed]


@TYPES
@pytest.mark.parametrize("work", WORKS, ids=str)
def test_planted_errors_are_caught(work, dtype):
    setup = replace(SETUP, dtype=dtype)
    judge, results = work.judge(setup), work.fused(setup)()
    judge.check("fused", results)
    for part, wrong in planted(results):
        with pytest.raises(AssertionError, match=f"its ({part})"):
            judge.check("planted", wrong)


def test_pabn_at_its_real_size_has_logits_that_bfloat16_tells_apart():
    judge = Inference("pabn", queries=5).judge(Setup(dtype=torch.bfloat16))
    noise = torch.randn(5, 5, generator=torch.Generator().manual_seed(0))
    with pytest.raises(AssertionError, match="its output"):
        judge.check("planted", [judge.truth[0] + 0.3 * judge.truth[0].std() * noise])


def test_a_key_that_is_named_three_times_is_caught():
    work = NEAREST[0]
    values, indices = work.fused(SETUP)()
    with pytest.raises(AssertionError, match="choice of keys"):
        work.judge(SETUP).check("planted", [values, indices[..., :1].expand_as(indices)])


@TYPES
def test_scaling_notices_logits_that_change_with_the_episode(monkeypatch, dtype):
    def fused(work, setup):
        logits = torch.arange(12.0).view(4, 3)
        return lambda: [logits if work == SCALING[0] else logits.flip(1)]

    monkeypatch.setattr(Inference, "fused", fused)
    with pytest.raises(AssertionError, match="shared logits differ"):
        Suite(replace(SETUP, dtype=dtype)).scaling()


def test_a_drop_in_example_must_agree():
    x = torch.arange(6.0)
    with pytest.raises(AssertionError, match="before and after differ"):
        Suite(SETUP).drop_in("planted", lambda: x, lambda: 1.01 * x)
