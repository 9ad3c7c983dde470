"""TOAN's training forward as fast as PyTorch runs it. The model must be channels-last."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.baselines import best_ops
from benchmarks.speed.baselines.plain import LEAKY_SLOPE, embedding_of
from benchmarks.speed.baselines.variant import Variant, in_chunks, maybe_compiled
from toan_kernels.backends.reference import convolve


def _finish(block: nn.Module, y: Tensor, pool: bool = True) -> Tensor:
    y = block.norm(y)
    return (F.max_pool2d(y, 2) if pool else y).relu_()  # after the pool, a quarter of the work


def encode(model: nn.Module, images: Tensor) -> Tensor:
    x = (best_ops.channels_last(images) - model.encoder.mean) / model.encoder.std
    for block in model.encoder.backbone:
        x = _finish(block, block.conv(x), block.pool)
    return x


def _fold_batch(layer: nn.Module, norm: nn.Module, x: Tensor) -> tuple[Tensor, Tensor]:
    """The weight and bias of norm(layer(x)) in training, from the moments of x [..., h, w, c]."""
    groups = layer.groups
    with torch.autocast(x.device.type, enabled=False):
        maps = x.flatten(0, -4).flatten(1, 2).float()
        count, mean = maps.shape[0] * maps.shape[1], maps.mean((0, 1))
        centred = maps - mean
        # A product for each map. One for each group would be so long and thin that it idles a GPU.
        covariance = (centred.mT @ centred).sum(0) / count
        bands = enumerate(covariance.chunk(groups))
        blocks = torch.stack([rows.chunk(groups, 1)[group] for group, rows in bands])
        weight = layer.weight.flatten(1).unflatten(0, (groups, -1))
        out_mean = (weight * mean.view(groups, 1, -1)).sum(2).flatten()
        variance = (weight @ blocks * weight).sum(2).flatten()
    with torch.no_grad():
        norm.running_mean.lerp_(out_mean, norm.momentum)
        norm.running_var.lerp_(variance * count / (count - 1), norm.momentum)
    scale = norm.weight * (variance + norm.eps).rsqrt()
    return layer.weight * scale.view(-1, 1, 1, 1), norm.bias - out_mean * scale


def forward(model: nn.Module, variant: Variant) -> Callable[[Tensor, Tensor], Tensor]:
    """Images [C, K, 3, H, W], [P, 3, H, W] -> logits [P, C]."""
    relate, score, (d_conv, d_norm) = model.relate, model.score, embedding_of(model)

    def align(support: Tensor, query: Tensor) -> tuple[Tensor, Tensor]:
        x = encode(model, torch.cat([query, support.flatten(0, 1)]))
        embedded = F.leaky_relu_(d_norm(d_conv(x)), LEAKY_SLOPE)
        sizes = [len(query), len(x) - len(query)]
        (features, value), (rows, key) = (t.movedim(1, -1).split(sizes) for t in (x, embedded))
        key, value = (t.unflatten(0, support.shape[:2]) for t in (key, value))
        return best_ops.tomm(variant, rows, key, value).contiguous(), features

    def with_batch_norm(prototypes: Tensor, query: Tensor) -> Tensor:
        left = relate.u_norm(relate.u(prototypes.flatten(0, 1).movedim(-1, 1))).relu_()
        right = relate.v_norm(relate.v(query.movedim(-1, 1))).relu_()
        z = left.movedim(1, -1).unflatten(0, prototypes.shape[:2]) * right.movedim(1, -1)[:, None]
        return convolve(z, score.block1.conv.weight, score.block1.conv.bias)

    def fold(prototypes: Tensor, query: Tensor) -> dict[str, Tensor]:
        weights = dict(conv_weight=score.block1.conv.weight, conv_bias=score.block1.conv.bias)
        weights["u"], weights["u_bias"] = _fold_batch(relate.u, relate.u_norm, prototypes)
        weights["v"], weights["v_bias"] = _fold_batch(relate.v, relate.v_norm, query)
        return best_ops.prepare(variant, query.shape[-1], weights)

    def finish(y: Tensor) -> Tensor:
        x = _finish(score.block1, y.flatten(0, 1).movedim(-1, 1))
        x = _finish(score.block2, score.block2.conv(x))
        return score.output(score.hidden(x.flatten(1)).relu_()).view(y.shape[:2])

    # A loop over chunks would be unrolled, so there the compiler gets the pieces.
    pieces = variant.compiled and variant.chunk is not None
    align_, gpbp, finish_ = (maybe_compiled(f, pieces) for f in (align, best_ops.gpbp, finish))

    def logits(support: Tensor, query: Tensor) -> Tensor:
        aligned = align_(support, query)
        if not variant.moments:
            return finish_(with_batch_norm(*aligned))
        return finish_(in_chunks(partial(gpbp, **fold(*aligned)), variant.chunk, *aligned))

    return maybe_compiled(logits, variant.compiled and not pieces)
