"""From a model's layers to the steps of its planned inference. See `backends/steps.py`."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from toan_kernels import private
from toan_kernels.backends.select import FAST_DTYPES, choose
from toan_kernels.backends.steps import (
    Block,
    CheckedStep,
    EncoderStep,
    FoldInPyTorch,
    Job,
    Step,
    TokenLayers,
    Weights,
    sides_of,
    without_norm,
)
from toan_kernels.inputs import Conv, Folding
from toan_kernels.nn.batch_norm import running_statistics
from toan_kernels.nn.conv_block import ConvBlock
from toan_kernels.nn.plain import is_plain
from toan_kernels.nn.planning.snapshot import is_ordinary
from toan_kernels.ops.conv.conv import conv


def settings(device: torch.device) -> Hashable:
    """All that a plan depends on besides its model."""
    autocast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    return autocast, private.switches()


def run_block(block: Block, maps: Tensor, weight: Tensor, bias: Tensor, backend: str) -> Tensor:
    """A block that has no step, on maps [N, h, w, c], with its folded weight and bias."""
    return conv(Conv(maps, weight, bias, block.padding, block.slope, block.pool), backend)


class Planner:
    """Makes steps for one back end, device and type. A method gives None where no kernel fits.

    On `torch` and `reference` there are no steps, and the fold is PyTorch's, which can be traced.
    """

    def __init__(self, backend: str, device: torch.device, dtype: torch.dtype) -> None:
        castable = dtype != torch.float64 and device.type != "meta"
        if castable and torch.is_autocast_enabled(device.type):
            dtype = torch.get_autocast_dtype(device.type)
        self.backend, self.device, self.dtype = backend, device, dtype
        self.kernels = choose(backend, device, dtype)
        self.on_gpu = self.has_gpu_convs = self.kernels == "triton"
        if self.on_gpu:
            from toan_kernels.backends.triton.launch import conv_precision

            self.has_gpu_convs = conv_precision(dtype) != "float32"  # they have TF32's digits

    # Layers as the back ends take them.

    def can_read(self, *modules: nn.Module) -> bool:
        """Whether a kernel may take the tensors of these modules by their addresses."""
        for layer in (layer for module in modules for layer in module.modules()):
            if isinstance(layer, nn.BatchNorm2d):
                vectors = layer.weight, layer.bias, layer.running_mean, layer.running_var
                if layer.training or not all(self.can_read_pair(layer.weight, v) for v in vectors):
                    return False
            elif isinstance(layer, nn.Conv2d | nn.Linear):
                if not self.can_read_tensors(layer.weight):
                    return False
                if layer.bias is not None and not self.can_read_pair(layer.weight, layer.bias):
                    return False
        return True

    def can_read_pair(self, weight: Tensor | None, vector: Tensor | None) -> bool:
        """The same for a weight, and a vector that has a value for each of its rows."""
        if weight is None or vector is None or not self.can_read_tensors(weight, vector):
            return False
        return vector.shape == weight.shape[:1] and vector.is_contiguous()

    def can_read_tensors(self, *tensors: Tensor) -> bool:
        return all(
            is_ordinary(t) and t.device == self.device and t.dtype in FAST_DTYPES for t in tensors
        )

    def folding(self, conv: nn.Conv2d, norm: nn.BatchNorm2d) -> Folding:
        if norm.weight.shape != conv.weight.shape[:1]:
            raise ValueError(f"{norm} can't follow {conv}: their numbers of channels differ")
        tensors = conv.weight, conv.bias, norm.weight, norm.bias, *running_statistics(norm)
        return Folding(*tensors, norm.eps, self.dtype)

    def linear(self, layer: nn.Linear) -> Folding:
        return without_norm(layer.weight, layer.bias, self.dtype)

    def block(self, block: ConvBlock) -> Block:
        layer = self.folding(block.conv, block.norm)
        return Block(layer, block.padding, bool(block.pool), float(block.slope))

    # Steps.

    def encoder(
        self,
        layers: Sequence[Any],
        size: int,
        mean: Tensor,
        std: Tensor,
        embedding: tuple[Job, float] | None,
    ) -> EncoderStep | None:
        """Conv blocks on normalised images. A GPU's last conv also applies a 1×1 `embedding`."""
        if len(layers) < 2 or not all(is_plain(layer, ConvBlock) for layer in layers):
            return None
        if not (self.can_read(*layers) and self.can_read_tensors(mean, std)):
            return None
        blocks = [self.block(layer) for layer in layers]
        widths = [3, *(len(block.layer.weight) for block in blocks)]
        if not (
            all(t.shape == (3, 1, 1) and t.is_contiguous() for t in (mean, std))
            and [block.layer.weight.shape[1] for block in blocks] == widths[:-1]
            and all(block.padding in (0, 1) for block in blocks)
            and blocks[0].pool
            and min(sides_of(blocks, size)) > 0
        ):
            return None
        if self.kernels == "cpu":
            from toan_kernels.backends.cpu import encoder as cpu

            return cpu.Encoder(blocks, size, mean, std, on_tiles=self._convolves_in_torch())
        if self.has_gpu_convs:
            from toan_kernels.backends.triton.inference.encoder import Encoder

            if Encoder.covers(blocks, size):
                return Encoder(blocks, size, mean, std, embedding)
        return None

    def tail(
        self, block: ConvBlock, hidden: nn.Linear, output: nn.Linear, shape: tuple[int, int]
    ) -> Step | None:
        """A conv block and two linear layers, on maps whose channels and side are `shape`."""
        if not (self.kernels == "cpu" or self.has_gpu_convs):
            return None
        if not (self._can_read_linear(hidden, output) and self.can_read(block)):
            return None
        if block.conv.weight.shape[1] != shape[0] or block.padding not in (0, 1):
            return None
        layers = self.block(block), self.linear(hidden), self.linear(output)
        if self.kernels == "cpu":
            from toan_kernels.backends.cpu import tail as cpu

            return None if self._convolves_in_torch() else cpu.Tail(*layers)
        from toan_kernels.backends.triton.inference.comparator import Tail

        return Tail(*layers, shape[1]) if Tail.covers(*layers, shape[1]) else None

    def concatenated_block(
        self, block: ConvBlock, shape: tuple[int, int, int], factor: Tensor
    ) -> Step | None:
        """A pooled block on pairs of maps with 64 channels each, the first times `factor`."""
        if not (self.has_gpu_convs and self.can_read_tensors(factor) and factor.shape == ()):
            return None
        from toan_kernels.backends.triton.inference.comparator import ConcatenatedBlock

        layer, (channels, side, _) = self.block(block), shape
        fits = ConcatenatedBlock.covers(layer, channels)
        return ConcatenatedBlock(layer, side, factor) if fits else None

    def metric(self, length: int, *, cosine: bool, factor: float) -> Step | None:
        if not self.on_gpu:
            return None
        from toan_kernels.backends.triton.inference.metric import Metric

        return Metric(length, cosine, float(factor), self.device, self.dtype)

    def directions(self, channels: int) -> Step | None:
        if not self.on_gpu:
            return None
        from toan_kernels.backends.triton.inference.metric import Directions

        return Directions(channels, self.device, self.dtype)

    def outer_product(self, positions: int, channels: int, floor: float) -> Step | None:
        if not self.on_gpu:
            return None
        from toan_kernels.backends.triton.inference.bilinear import WIDTH, OuterProduct

        fits = channels == WIDTH.value
        return OuterProduct(positions, floor, self.device, self.dtype) if fits else None

    def low_rank_product(
        self, u: Folding, v: Folding, positions: int, channels: int
    ) -> Step | None:
        if not self.on_gpu:
            return None
        from toan_kernels.backends.triton.inference.bilinear import LowRankProduct

        return LowRankProduct(u, v, positions) if LowRankProduct.covers(u, v, channels) else None

    def regressor(self, hidden: nn.Linear, output: nn.Linear, features: int) -> Step | None:
        if not (self.on_gpu and self._can_read_linear(hidden, output)):
            return None
        from toan_kernels.backends.triton.inference.bilinear import Regressor

        layers = self.linear(hidden), self.linear(output)
        return Regressor(*layers) if Regressor.covers(*layers, features) else None

    def token_steps(
        self, layers: TokenLayers, shape: tuple[int, int, int], heads: int
    ) -> tuple[Step, Step] | None:
        """What comes before BiTOMM's self-attention, and what follows it."""
        if not self.on_gpu:
            return None
        from toan_kernels.backends.triton.inference.tokens import Parts, Projections

        if not Parts.covers(layers, shape[0], heads):
            return None
        return Projections(layers, shape[1]), Parts(layers, shape[1])

    def _convolves_in_torch(self) -> bool:
        from toan_kernels.backends.cpu.winograd import torch_is_faster

        maps = torch.empty(0, dtype=self.dtype, device=self.device)
        return self.backend == "auto" and torch_is_faster(maps)

    def _can_read_linear(self, *layers: nn.Module) -> bool:
        return all(is_plain(layer, nn.Linear) for layer in layers) and self.can_read(*layers)

    # The whole plan.

    def fold(self, jobs: Sequence[Job]) -> Callable[[], Weights]:
        """The function that makes one call's weights: on a GPU, in one launch."""
        if not (self.on_gpu and jobs):
            return FoldInPyTorch
        from toan_kernels.backends.triton.inference.fold import Fold, tensors_in

        fold, layers = Fold(jobs), tuple(tensors_in(job.layer) for job in jobs)
        return lambda: dict(zip(jobs, fold(layers), strict=True))

    def trusts(self, steps: Sequence[Step], jobs: Sequence[Job]) -> bool | None:
        """The first-use check's verdict, under `auto`. None while a graph's capture forbids it."""
        if not (self.on_gpu and self.backend == "auto" and (steps or jobs)):
            return True
        from toan_kernels.backends import first_use

        checked = [step for step in steps if isinstance(step, CheckedStep)]
        winner = first_use.winner_of_steps(checked, jobs, self.device, self.dtype)
        return None if winner is None else winner == "triton"
