"""Self-attention over an image's positions, on tokens [N, hw, c].

`nn.TransformerEncoderLayer` isn't used, because in eval mode it reads its layers' weights without
calling them, and so skips an adapter such as LoRA. The weights here have the same names as its own.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toan.models.blocks import can_cut, row_by_row
from toan_kernels import tomm
from toan_kernels.backends import Backend

CPU_TOKENS = 2048  # that a layer takes at a time in eval mode, so that its tensors stay in cache


class SelfAttention(nn.Module):
    """`nn.MultiheadAttention` of tokens with themselves. It calls `out_proj`."""

    backend: Backend = "auto"

    def __init__(self, channels: int, heads: int, *, bias: bool = True) -> None:
        super().__init__()
        self.heads = heads
        self.in_proj_weight = nn.Parameter(torch.empty(3 * channels, channels))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * channels)) if bias else None
        self.out_proj = nn.Linear(channels, channels)
        nn.init.xavier_uniform_(self.in_proj_weight)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, tokens: Tensor) -> Tensor:
        projected = F.linear(tokens, self.in_proj_weight, self.in_proj_bias)
        # Each is [N * heads, 1, hw, c / heads]. To `tomm`, an image's head is an episode of one
        # query, and of one class with one shot. Unlike PyTorch's kernel, it has second derivatives.
        by_head = projected.unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        query, key, value = by_head.flatten(1, 2)[:, :, None]
        attended = tomm(query, key[:, None], value[:, None], layout="tokens", backend=self.backend)
        heads = attended[:, 0, 0].unflatten(0, (-1, self.heads))  # [N, heads, hw, c / heads]
        return self.out_proj(heads.transpose(1, 2).flatten(2))


@row_by_row
class PreNormLayer(nn.Module):
    """A Transformer's encoder layer, with a layer norm at the start of each branch."""

    def __init__(self, channels: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.self_attn = SelfAttention(channels, heads)
        self.linear1 = nn.Linear(channels, hidden)
        self.linear2 = nn.Linear(hidden, channels)
        self.norm1 = nn.LayerNorm(channels)
        self.norm2 = nn.LayerNorm(channels)

    def forward(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not x.is_cpu or not can_cut(self):
            return self._refine(x)
        images = max(1, CPU_TOKENS // x.shape[1])
        return torch.cat([self._refine(part) for part in x.split(images)])

    def _refine(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.norm1(x))
        return x + feed_forward(self.norm2(x), self.linear1, self.linear2)


def feed_forward(x: Tensor, linear1: nn.Module, linear2: nn.Module) -> Tensor:
    return linear2(F.gelu(linear1(x)))
