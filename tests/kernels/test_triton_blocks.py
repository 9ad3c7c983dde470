"""The Triton kernels of a conv block and of GPBP's statistics."""

import copy

import pytest
import torch
import torch.nn.functional as F

from toan_kernels.nn import ConvBlock

from ..triton_kernels.blocks import BLOCKS, check_block
from .accuracy import assert_within_bounds, random_loss
from .conftest import TRITON, _fixture

kernels = _fixture(TRITON)
float32 = _fixture(TRITON[:1])


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
@pytest.mark.parametrize("block", BLOCKS.values(), ids=BLOCKS)
def test_block_kernels(kernels, block, training):
    check_block(kernels, block, training)


def test_a_tied_pool_gives_one_corner_the_gradient(float32):
    block = ConvBlock(1, 20, padding=0, pool=True, backend="triton").to(float32.device)
    y = torch.randn(3, 20, 2, 3).repeat_interleave(2, -1).repeat_interleave(2, -2)
    ours, plain = (
        y.to(float32.device, t).clone().requires_grad_() for t in (y.dtype, torch.double)
    )
    random_loss(F.max_pool2d(F.relu(copy.deepcopy(block).double().norm(plain)), 2)).backward()
    random_loss(block.finish(ours)).backward()
    assert_within_bounds({"dy": ours.grad}, {"dy": plain.grad})


def test_the_variance_survives_a_large_mean(float32):
    block = ConvBlock(1, 20, padding=0, pool=True, bias=False, backend="triton").to(float32.device)
    plain, y = copy.deepcopy(block).double(), torch.randn(4, 20, 12, 12).to(float32.device) + 100
    block.finish(y)
    plain.norm(y.double())
    assert_within_bounds(dict(block.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("channels", [3, 16])
def test_a_nan_stays_in_its_image_and_is_not_hidden(float32, channels):
    block = ConvBlock(channels, 16, padding=1, pool=True, backend="triton")
    block, x = block.to(float32.device).eval(), torch.randn(3, channels, 7, 7).to(float32.device)
    with torch.no_grad():
        clean = block(x)
        x[1, 0, 3, 3] = torch.nan
        out = block(x)
    assert torch.equal(out[[0, 2]], clean[[0, 2]])
    assert out[1].isnan().any()
