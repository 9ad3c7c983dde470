"""The block that the encoder and the comparator are made of."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels.backends.select import PLAIN, Backend, choose
from toan_kernels.inputs import Activation, Conv, Normalisation, needs_gradient
from toan_kernels.nn.batch_norm import (
    call_norm,
    conv_norm,
    fold_running,
    fold_stem,
    split_bias,
    track,
)
from toan_kernels.nn.plain import foldable
from toan_kernels.ops.common.checks import autocast, operand_type
from toan_kernels.ops.conv import activation, conv, stem


class ConvBlock(nn.Module):
    """A 3×3 conv, batch norm, (Leaky)ReLU and an optional 2×2 max-pool, on maps [N, c, h, w].

    The `cpu` and `triton` back ends have kernels for it. The others use PyTorch's layers.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        *,
        padding: int,
        pool: bool,
        bias: bool = True,
        slope: float = 0.0,
        backend: Backend = "auto",
    ) -> None:
        super().__init__()
        self.padding, self.pool, self.slope, self.backend = padding, pool, slope, backend
        self.conv = nn.Conv2d(in_channels, out_channels, 3, padding=padding, bias=bias)
        self.norm = nn.BatchNorm2d(out_channels)

    def fusible(self) -> bool:
        return foldable(self.conv, self.norm, 3, self.padding) and self.conv.groups == 1

    def forward(self, maps: Tensor) -> Tensor:
        fusible = self.fusible()
        smallest = (4 if self.pool else 3) - 2 * self.padding  # the side that leaves one position
        if fusible and (
            maps.dim() != 4
            or maps.shape[1] != self.conv.in_channels
            or min(maps.shape[2:]) < smallest
        ):
            raise ValueError(
                f"maps must have shape [N, {self.conv.in_channels}, h, w] with h and w at least "
                f"{smallest}, got {list(maps.shape)}"
            )
        if not (fusible and _has_kernels(maps, self.backend)):
            return _activate(conv_norm(self.conv, self.norm, maps), self.slope, self.pool)
        maps = autocast(maps).movedim(1, -1)
        if self.pool and maps.shape[-1] == 3 and not needs_gradient(maps):
            return self._stem(maps).movedim(-1, 1)
        weight, bias = self.conv_parameters()
        maps = maps.contiguous()
        if self.norm.training or needs_gradient(maps, weight, bias):
            maps = maps.movedim(-1, 1)
            return self.finish(conv3x3(maps, weight, bias, self.padding, self.backend))
        assert bias is not None  # the folded batch norm's
        whole = Conv(maps, weight, bias.float(), self.padding, self.slope, self.pool)
        return conv.conv(whole, self.backend).movedim(-1, 1)

    def conv_parameters(self) -> tuple[Tensor, Tensor | None]:
        """A fusible block's conv weight and bias; in eval mode, with the batch norm folded in."""
        if self.norm.training:
            added, _ = split_bias(self.conv, self.backend)
            return self.conv.weight, added
        return fold_running(self.conv, self.norm, self.backend)

    def finish(self, maps: Tensor) -> Tensor:
        """The rest of the block, on the output of a conv with `conv_parameters`."""
        if self.norm.training:
            _, left_out = split_bias(self.conv, self.backend)
            return normalise(maps, left_out, self.norm, self.slope, self.pool, self.backend)
        if needs_gradient(maps):
            return _activate(maps, self.slope, self.pool)
        x = Activation(maps.movedim(1, -1), self.slope, self.pool)
        return activation.activate(x, self.backend).movedim(-1, 1)

    def _stem(self, images: Tensor) -> Tensor:
        """With batch norm folded in, in training too, the conv's output is never written."""
        images = (F.pad(images, (0, 0, 1, 1, 1, 1)) if self.padding else images).contiguous()
        if self.norm.training:
            weight, bias = fold_stem(self.conv, self.norm, images, self.backend)
        else:
            weight, bias = fold_running(self.conv, self.norm, self.backend)
        return stem.stem(images, weight, bias.float(), self.slope, self.backend)


def conv3x3(
    maps: Tensor, weight: Tensor, bias: Tensor | None, padding: int, backend: Backend
) -> Tensor:
    """The block's conv alone, on maps [N, c, h, w]. On a GPU it is cuDNN's."""
    name = choose(backend, maps.device, maps.dtype)
    if name == "triton":  # one copy, where autocast and cuDNN would each make their own
        weight = weight.to(operand_type(weight), memory_format=torch.channels_last)
    if name != "cpu" or maps.numel() == 0:
        return F.conv2d(maps, weight, bias, padding=padding)
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    maps = autocast(maps).movedim(1, -1).contiguous()
    return conv.conv(Conv(maps, weight, bias.float(), padding), backend).movedim(-1, 1)


def normalise(
    maps: Tensor,
    left_out: Tensor | None,
    norm: nn.BatchNorm2d,
    slope: float,
    pool: bool,
    backend: Backend,
) -> Tensor:
    """A plain batch norm with this batch's statistics, the activation and the optional pool.

    `left_out` is as `split_bias` gives it for the conv that made the maps.
    """
    if not _has_kernels(maps, backend):
        return _activate(call_norm(norm, maps), slope, pool)
    maps = maps.movedim(1, -1).contiguous()
    gain, shift = norm.weight.float(), norm.bias.float()
    x = Normalisation(Activation(maps, slope, pool), gain, shift, norm.eps, left_out)
    out, mean, variance = activation.normalise(x, backend)
    track(norm, mean, variance, maps.numel() // maps.shape[-1], left_out, backend)
    return out.movedim(-1, 1)


def _has_kernels(maps: Tensor, backend: Backend) -> bool:
    return choose(backend, maps.device, maps.dtype) not in PLAIN and maps.numel() > 0


def _activate(maps: Tensor, slope: float, pool: bool) -> Tensor:
    maps = F.max_pool2d(maps, 2) if pool else maps  # first, as it commutes with the activation
    return F.leaky_relu(maps, slope) if slope else F.relu(maps)
