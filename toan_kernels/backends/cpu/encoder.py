"""An encoder of conv blocks as one step. Its weights are transformed once for all its images."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends import reference
from toan_kernels.backends.cpu import winograd
from toan_kernels.backends.cpu.conv_block import stem_weights
from toan_kernels.backends.cpu.runtime import empty, kernels, round_up
from toan_kernels.backends.steps import Block, EncoderStep, Job, Weights, sides_of
from toan_kernels.inputs import Conv

# Pixels that go through the blocks at a time. ConvNet-64 makes 64 bytes of each, so its maps stay
# in the L3 cache. More than four threads get twice as many, so that each has several images.
PIXELS = 2**17


class Encoder(EncoderStep):
    """The maps stay float32 up to the features, unless PyTorch runs the convs on AMX tiles."""

    def __init__(
        self, blocks: Sequence[Block], size: int, mean: Tensor, std: Tensor, on_tiles: bool
    ) -> None:
        self.blocks, self.size, self.mean, self.std = blocks, size, mean, std
        self.dtype, self.on_tiles = blocks[0].layer.dtype, on_tiles
        self.jobs = [Job(block.layer._replace(dtype=torch.float32)) for block in blocks]
        self.shapes = []  # of each block's maps of one image, with padded channels
        for block, side in zip(blocks, sides_of(blocks, size), strict=True):
            self.shapes.append((side, side, round_up(len(block.layer.weight))))
        self.shape = len(blocks[-1].layer.weight), *self.shapes[-1][:2]

    def __call__(self, weights: Weights, *batches: Any) -> tuple[Tensor, None]:
        threads, run = torch.get_num_threads(), kernels()
        most = max(1, PIXELS * (1 if threads <= 4 else 2) // self.size**2)
        parts = [p for batch in batches for p in batch.tensor_split(math.ceil(len(batch) / most))]
        counts = [part.shape[0] for part in parts]
        first, *others = self.blocks
        stem = stem_weights(*weights[self.jobs[0]])
        convs = [
            self._prepare(block, *weights[job], (max(counts), *shape))
            for block, job, shape in zip(others, self.jobs[1:], self.shapes[1:], strict=True)
        ]
        gain = self.std.float().reciprocal()
        shift = -self.mean * gain

        features = empty(sum(counts), *self.shape[1:], self.shape[0], dtype=self.dtype)
        for part, count, out in zip(parts, counts, features.split_with_sizes(counts), strict=True):
            maps = torch.addcmul(shift, part.float(), gain).movedim(1, -1)
            maps = (F.pad(maps, (0, 0, 1, 1, 1, 1)) if first.padding else maps).contiguous()
            result = empty(count, *self.shapes[0])
            run["stem_forward"](maps, stem, first.slope, result, threads)
            if self.on_tiles:
                result = result[..., : len(first.layer.weight)].to(self.dtype)
            for conv, shape in zip(convs, self.shapes[1:], strict=True):
                maps = result
                if self.on_tiles:
                    result = reference.conv(Conv(maps, *conv))
                else:
                    result = empty(count, *shape)
                    run["conv_forward"](maps, conv, result, threads)
            out[...] = result[..., : self.shape[0]]
        return features, None

    def _prepare(self, block: Block, weight: Tensor, bias: Tensor, out: tuple[int, ...]) -> Any:
        options = block.padding, block.slope, block.pool
        if self.on_tiles:
            return weight.to(self.dtype), bias, *options
        return winograd.describe_forward(weight, bias, out, *options)
