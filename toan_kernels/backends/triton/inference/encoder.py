"""An encoder of conv blocks with 64 channels, from images to features: a launch for each block."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels import inputs
from toan_kernels.backends import reference
from toan_kernels.backends.steps import (
    STEM,
    Block,
    CheckedStep,
    EncoderStep,
    Job,
    Weights,
    copied,
    sides_of,
)

from .. import launch
from . import stem
from .conv import Conv
from .operands import WIDTH, Launcher, aligned

PIXELS = 2**21  # in one launch, which bounds the memory of its maps and keeps offsets small
MOST_SCALED = 4  # blocks. The bounds loosen with each, so a deeper encoder multiplies in TF32


class Encoder(EncoderStep, CheckedStep):
    """`embedding` is a 1×1 conv and the slope of its LeakyReLU. It is applied if it fits."""

    @staticmethod
    def covers(blocks: Sequence[Block], size: int) -> bool:
        return all(len(block.layer.weight) == WIDTH.value for block in blocks) and size**2 <= PIXELS

    def __init__(
        self,
        blocks: Sequence[Block],
        size: int,
        mean: Tensor,
        std: Tensor,
        embedding: tuple[Job, float] | None,
    ) -> None:
        if embedding and embedding[0].layer.weight.shape[:2] != (WIDTH.value, WIDTH.value):
            embedding = None
        self.blocks, self.size, self.embedding = blocks, size, embedding
        self.dtype, self.device = blocks[0].layer.dtype, blocks[0].layer.weight.device
        self.scaled = self.dtype == torch.float32 and len(blocks) <= MOST_SCALED
        self.operand = torch.float16 if self.scaled else self.dtype
        first, *others = (b._replace(layer=b.layer._replace(dtype=self.operand)) for b in blocks)

        side = sides_of(blocks, size)[0]
        self.stem = Launcher(stem.stem_kernel, self.device)
        self.stem_job = Job(first.layer, STEM, 16, self.scaled, rounded=True)
        gpu = launch.describe(self.device)
        one_product = stem.takes_one_product(gpu.arch)
        self.stem_constants = size, first.padding, side, first.slope, one_product
        self.stem_side, self.stem_tiles = side, launch.cdiv(side * side, stem.ROWS.value)
        self.stem_programs = gpu.sms * stem.PER_SM

        self.convs = []
        for block in others[:-1]:
            self.convs.append(Conv(block, side, last=False, scaled=self.scaled))
            side = self.convs[-1].side
        self.last = Conv(others[-1], side, last=True, scaled=self.scaled, embedding=embedding)
        self.shape = WIDTH.value, self.last.side, self.last.side
        convs = *self.convs, self.last
        self.normalisation = copied(std, mean)
        self.jobs = [self.normalisation, self.stem_job, *(conv.job for conv in convs)]
        self.constants = self.stem_constants, *(conv.constants for conv in convs)

    def __call__(self, weights: Weights, *batches: Any) -> tuple[Tensor, Tensor | None]:
        count = sum([batch.shape[0] for batch in batches])
        features = self._empty(count, self.last.side, self.dtype)
        embedded = None if self.embedding is None else torch.empty_like(features)
        most = PIXELS // self.size**2
        if count <= most:
            self._encode(weights, batches, features, embedded)
            return features, embedded
        start = 0
        for part in (part for batch in batches for part in batch.split(most)):
            rows = slice(start, start := start + len(part))
            outputs = features[rows], None if embedded is None else embedded[rows]
            self._encode(weights, [part], *outputs)
        return features, embedded

    def _encode(
        self, weights: Weights, batches: Sequence[Tensor], features: Tensor, embedded: Tensor | None
    ) -> None:
        """One or two batches, which the stem reads where they lie."""
        batches = [aligned(batch, torch.float32) for batch in batches]
        count = features.shape[0]
        limits: tuple[Tensor | None, ...] = (None,) * len(self.blocks)  # of each block's output
        if self.scaled:  # 16 bytes apart
            limits = *features.new_empty(len(self.blocks) - 1, 4).unbind(), None

        maps = self._empty(count, self.stem_side, self.operand)
        folded = *weights[self.normalisation], *weights[self.stem_job]
        tensors = batches[0], batches[-1], maps, *folded, limits[0]
        programs = min(self.stem_programs, count * self.stem_tiles)
        self.stem(programs, *tensors, batches[0].shape[0], count, *self.stem_constants)
        for i, conv in enumerate(self.convs):
            out = self._empty(count, conv.side, self.operand)
            conv(weights, maps, out, None, limits[i : i + 2])
            maps = out
        self.last(weights, maps, features, embedded, limits[-2:])

    def _empty(self, count: int, side: int, dtype: torch.dtype) -> Tensor:
        return torch.empty((count, side, side, WIDTH.value), dtype=dtype, device=self.device)

    def sample(self, draw: Callable[..., Tensor]) -> tuple[Any, ...]:
        # Images for more tiles than programs, so that the stem's loop repeats, as far as the
        # CPU can soon make their truth.
        count = min(self.stem_programs // self.stem_tiles + 1, 16)
        return draw(1, 3, self.size, self.size), draw(count, 3, self.size, self.size)

    def formula(self, weights: Weights, *batches: Any) -> tuple[Tensor, Tensor | None]:
        std, mean = weights[self.normalisation]
        maps = (torch.cat(batches).movedim(1, -1) - mean) / std.flatten()
        for block, job in zip(self.blocks, self.jobs[1:], strict=True):
            maps = reference.conv(
                inputs.Conv(maps, *weights[job], block.padding, block.slope, block.pool)
            )
        if self.embedding is None:
            return maps, None
        job, slope = self.embedding
        return maps, F.leaky_relu(reference.convolve(maps, *weights[job]), slope)
