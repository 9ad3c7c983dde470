"""The block that the encoder and the comparator are made of."""

import torch.nn.functional as F
from torch import Tensor, nn

from toan_kernels.backends import Backend
from toan_kernels.batch_norm import fold_running


class ConvBlock(nn.Module):
    """A 3×3 conv, batch norm, (Leaky)ReLU and an optional 2×2 max-pool."""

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

    def conv_parameters(self) -> tuple[Tensor, Tensor | None]:
        """The conv's weight and bias; in eval mode, with the batch norm folded in."""
        if self.norm.training:
            return self.conv.weight, self.conv.bias
        return fold_running(self.conv, self.norm)

    def finish(self, maps: Tensor) -> Tensor:
        """The rest of the block, on the output of a conv with `conv_parameters`."""
        if self.norm.training:
            maps = self.norm(maps)
        if self.pool:
            maps = F.max_pool2d(maps, 2)
        return F.leaky_relu(maps, self.slope) if self.slope else F.relu(maps)

    def forward(self, maps: Tensor) -> Tensor:
        return self.finish(F.conv2d(maps, *self.conv_parameters(), padding=self.padding))
