"""The benchmarks race like with like: each baseline gives our results without our kernels."""

import itertools
from dataclasses import replace

import pytest
import torch

from benchmarks.speed.baselines.variant import TORCH_BACKEND, Variant
from benchmarks.speed.episodes import MIXED_STEP
from benchmarks.speed.ops import Op, sweep
from benchmarks.speed.search import Ladder, combined
from benchmarks.speed.suite import works
from benchmarks.speed.timing import Setup

from ..kernels.test_autograd import CustomCalls

SETUP = Setup(backend="cpu", tiny=True, compile=False)
# At tiny sizes the sweep's shapes differ only in their shots, their layout and their variants.
WORKS = [w for w in works(SETUP) if not (isinstance(w, Op) and w.shape.channels in (640, 384))]
WORKS += [w for w in sweep(SETUP) if w.shape.tokens and w.backward and not w.dtype]


def eager_variants(stages):
    """Every choice of every stage, once. A ladder only tries more sizes of chunk."""
    stages = [stage for stage in stages if not isinstance(stage, Ladder)]
    length = max(map(len, stages))
    for changes in zip(
        *(itertools.islice(itertools.cycle(s), length) for s in stages), strict=True
    ):
        yield replace(Variant(**combined(changes)), compiled=False, encoder_compiled=False)


@pytest.mark.parametrize("work", WORKS, ids=str)
def test_baselines_agree_with_the_cpu_kernels(work):
    setup = replace(SETUP, dtype=work.dtype or SETUP.dtype)
    variants = list(eager_variants(work.stages(setup)))
    variants += work.lean(variants)
    with CustomCalls() as mode:
        judge = work.judge(setup)
        for variant in variants:
            judge.check(str(variant), work.baseline(setup, variant)())
        assert mode.calls == []
        judge.check("fused", work.fused(setup)())
        assert mode.calls != []
    judge.check("the torch back end", work.baseline(setup, TORCH_BACKEND)())


@pytest.mark.parametrize("native", [False, True])
def test_bfloat16_races_only_where_it_is_native(monkeypatch, native):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    assert len(sweep(SETUP)) == 2 * 5 * 2 * (1 + native)
    assert (MIXED_STEP in works(SETUP)) == native
    assert len(set(map(str, works(SETUP)))) == len(works(SETUP)), "a name is a row's key"
