"""The CPU kernels of a conv block besides its Winograd conv."""

import torch
from torch import Tensor

from toan_kernels.backends.cpu.layout import CpuPlan
from toan_kernels.backends.cpu.runtime import (
    empty,
    empty_padded,
    gradient_of,
    kernel_type,
    padded,
    padded_per_channel,
    run,
    trimmed,
)
from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Activation, Images, Normalisation, Stem

TAPS = 27  # of a 3×3 conv on RGB, ordered by row, column and colour


class StemMomentsPlan(CpuPlan[Images]):
    def forward(self, x: Images) -> tuple[tuple[Tensor, Tensor], Saved]:
        images = x.images.float()
        # Subtracting a sample's mean is enough to keep the sums of products from cancelling.
        centre = images[:, ::4, ::4].mean((0, 1, 2)).repeat(9)
        sums = empty_padded(len(images), TAPS + 1, TAPS)
        run("stem_moments", images, padded(centre), sums)
        products = sums.sum(0, dtype=torch.float64)
        products = products[:, :TAPS] / products[TAPS, TAPS]  # the count, as the last tap is 1
        offset = products[TAPS]
        return (centre + offset, products[:TAPS] - offset.outer(offset)), ()


def stem_weights(weight: Tensor, bias: Tensor) -> Tensor:
    """[TAPS + 1, padded channels], with the bias last."""
    return padded(torch.cat([weight.float().permute(2, 3, 1, 0).flatten(0, 2), bias[None]]))


def _stem_inputs(x: Stem) -> tuple[Tensor, Tensor, float]:
    return x.images.float(), stem_weights(x.weight, x.bias), x.slope


class StemPlan(CpuPlan[Stem]):
    def forward(self, x: Stem) -> tuple[Tensor, Saved]:
        count, height, width, _ = x.images.shape
        out = empty_padded(count, (height - 2) // 2, (width - 2) // 2, len(x.weight))
        run("stem_forward", *_stem_inputs(x), out)
        return trimmed(out, len(x.weight), x.images.dtype), ()

    def backward(self, x: Stem, saved: Saved, grad: Tensor) -> Gradients:
        sums = empty_padded(len(x.images), TAPS + 1, len(x.weight))
        run("stem_backward", *_stem_inputs(x), padded(grad), sums)
        total = sums[..., : len(x.weight)].sum(0)
        taps = total[:TAPS].reshape(3, 3, 3, -1).permute(3, 2, 0, 1)
        return None, x.weight.new_empty(x.weight.shape).copy_(taps), total[TAPS].clone()


def _activate(x: Activation, maps: Tensor, *norm: Tensor) -> Tensor:
    """Activates (maps − mean) · gain + bias, where `maps` is x's, padded."""
    count, height, width, channels = x.maps.shape
    side, dtype = 2 if x.pool else 1, maps.dtype
    out = empty_padded(count, height // side, width // side, channels, dtype=dtype)
    affine = padded_per_channel(maps, torch.stack(norm))
    run("activate_forward", maps, affine, x.slope, x.pool, out, dtype=dtype)
    return trimmed(out, channels, x.maps.dtype)


class ActivatePlan(CpuPlan[Activation]):
    def forward(self, x: Activation) -> tuple[Tensor, Saved]:
        zero = x.maps.new_zeros(x.maps.shape[-1], dtype=torch.float32)
        return _activate(x, padded(x.maps, kernel_type(x.maps)), zero, zero + 1, zero), ()


class NormalisePlan(CpuPlan[Normalisation]):
    def forward(self, x: Normalisation) -> tuple[tuple[Tensor, Tensor, Tensor], Saved]:
        maps = padded(x.activation.maps, kernel_type(x.activation.maps))
        each = empty(len(maps), 2, maps.shape[-1])
        run("channel_moments", maps, each, dtype=maps.dtype)
        means, squares = each[..., : len(x.weight)].unbind(1)
        mean = means.mean(0)
        variance = (squares / maps.shape[1:3].numel() + (means - mean).square()).mean(0)
        gain = x.weight * torch.rsqrt(variance + x.eps)
        out = _activate(x.activation, maps, mean, gain, x.bias)
        return (out, mean, variance), (mean, variance)

    def backward(self, x: Normalisation, saved: Saved, grad: Tensor) -> Gradients:
        (given, slope, pool), (mean, variance) = x.activation, saved
        channels, dtype = given.shape[-1], kernel_type(given)
        maps, inverse_std = padded(given, dtype), torch.rsqrt(variance + x.eps)
        norm = padded_per_channel(maps, torch.stack([mean, x.weight * inverse_std, x.bias]))
        inputs = maps, norm, slope, pool, padded(grad, dtype)
        each = empty(len(maps), 2, maps.shape[-1])
        run("activate_sums", *inputs, each, dtype=dtype)
        dbias, dweight = each[:, 0, :channels].sum(0), each[:, 1, :channels].sum(0) * inverse_std
        means = torch.stack([dbias, dweight * inverse_std]) / maps.shape[:3].numel()
        dmaps = empty(*maps.shape, dtype=dtype)
        run("activate_backward", *inputs, padded_per_channel(maps, means), dmaps, dtype=dtype)
        gradients = gradient_of(given, dmaps), dweight, dbias
        return gradients if x.left_out is None else (*gradients, torch.zeros_like(x.left_out))
