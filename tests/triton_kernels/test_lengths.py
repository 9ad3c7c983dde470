"""Batches of tokens, each padded to its own longest, share their binaries and their first check."""

import itertools
from unittest.mock import patch

import pytest
import torch
import triton
from triton._C.libtriton import native_specialize_impl
from triton.backends.nvidia.compiler import CUDABackend

from benchmarks.gpu.compiler import stand_in
from toan_kernels.backends.first_use.key import key_of
from toan_kernels.backends.triton import launch
from toan_kernels.backends.triton.samples import on_triton
from toan_kernels.inputs import Attention, Distance

LENGTHS = list(itertools.product((1, 16, 20, 23, 31, 48), (65, 101, 117, 128, 130, 171, 256)))


def batch(op, n, m, channels, dtype):
    query = torch.empty(1, 8, n, channels, dtype=dtype, device="meta")
    key = query.new_empty(1, 16, m, channels)
    mask = query.new_empty(1, 16, m, dtype=torch.bool)
    x = Attention(query, key, key, None, mask, None, 1, False, 0.1, 0.0)
    return x if op == "tomm" else Distance(x, query, None)


def binary_of(self, *arguments):
    """What Triton's cache tells a launch's binary by, from Triton's own rules."""
    kernel = self.kernel
    if not isinstance(kernel, triton.JITFunction):  # the interpreter's
        kernel = triton.JITFunction(kernel.fn, **kernel.kwargs)
    forms = [
        argument
        if parameter.is_constexpr
        else native_specialize_impl(
            CUDABackend, argument, False, not parameter.do_not_specialize, True
        )
        for parameter, argument in zip(kernel.params, arguments, strict=True)
    ]
    return kernel.__name__, str(forms), str(self.options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
@pytest.mark.parametrize(("channels", "most"), [(128, 5), (384, 8)])
def test_a_few_binaries_serve_all_lengths(op, dtype, channels, most):
    launches = []
    record = patch.object(launch.Launch, "__call__", lambda *arguments: launches.append(arguments))
    with stand_in(90, tf32=False), record:
        for n, m in LENGTHS:
            x = batch(op, n, m, channels, dtype)
            out = torch.empty(1, 8, 16, *((n, channels) if op == "tomm" else ()), device="meta")
            on_triton(x, out.to(dtype) if op == "tomm" else out)
    binaries = {binary_of(*arguments) for arguments in launches}
    assert 4 <= len(binaries) <= most + (op == "tomm_distance")


@pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
def test_a_few_checks_serve_all_lengths(op):
    assert len({key_of(op, batch(op, n, m, 128, torch.bfloat16), True) for n, m in LENGTHS}) == 2
