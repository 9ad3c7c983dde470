"""Table IX's models as fast as PyTorch runs them in eval mode.

Batch norms are folded and weights are laid out once, ahead of the timing. Maps are [..., h, w, c].
"""

from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.speed.baselines import best_bitomm, best_nearest, best_ops
from benchmarks.speed.baselines.best_ops import channels_last
from benchmarks.speed.baselines.plain import LEAKY_SLOPE, embedding_of, slope_of
from benchmarks.speed.baselines.variant import Variant, bind, in_chunks, maybe_compiled
from toan.models.baselines.dn4 import NEIGHBOURS
from toan.models.baselines.metric import COSINE_SCALE
from toan.models.baselines.pabn import ROOT_EPSILON
from toan_kernels.backends.reference import convolve

Head = Callable[[Tensor, Tensor], Tensor]  # features [C, K, h, w, c], [P, h, w, c] -> [P, C]


def _fold(layer: nn.Module, norm: nn.Module, weight: str, bias: str) -> dict[str, Tensor]:
    fused = nn.utils.fuse_conv_bn_eval(layer, norm)
    return {weight: fused.weight, bias: fused.bias}


def _cast(weights: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: channels_last(weight.detach().to(dtype)) for name, weight in weights.items()}


def _pool(x: Tensor) -> Tensor:
    """2x2 max-pool. On the CPU max_pool2d also finds indices, which takes several times as long."""
    if not x.is_cpu or torch.compiler.is_compiling():
        out = F.max_pool2d(x.flatten(0, -4).movedim(-1, 1), 2)
        return out.movedim(1, -1).unflatten(0, x.shape[:-3])
    h, w = x.shape[-3] // 2 * 2, x.shape[-2] // 2 * 2
    rows = torch.maximum(x[..., 0:h:2, :w, :], x[..., 1:h:2, :w, :])
    return torch.maximum(rows[..., 0::2, :], rows[..., 1::2, :])


def encoder(model: nn.Module, dtype: torch.dtype, compiled: bool) -> Callable[[Tensor], Tensor]:
    """Images [N, 3, H, W] -> features [N, h, w, c]."""
    paddings = [block.conv.padding[0] for block in model.encoder.backbone]
    pools = [block.pool for block in model.encoder.backbone]
    slope = slope_of(model)
    weights = {}
    for i, block in enumerate(model.encoder.backbone):
        weights |= _fold(block.conv, block.norm, f"weight{i}", f"bias{i}")
    scale, shift = 1 / model.encoder.std, -model.encoder.mean / model.encoder.std
    if paddings[0] == 0:  # with no padding to get wrong, the normalisation folds into the conv
        weights["bias0"] = weights["bias0"] + (weights["weight0"] * shift).sum((1, 2, 3))
        weights["weight0"] = weights["weight0"] * scale

    def encode(images: Tensor, **w: Tensor) -> Tensor:
        images = torch.addcmul(shift, images, scale) if paddings[0] else images
        x = channels_last(images.to(dtype)).movedim(1, -1)
        for i, padding in enumerate(paddings):
            x = convolve(x, w[f"weight{i}"], w[f"bias{i}"], padding)
            x = _pool(x) if pools[i] else x  # before the ReLU, which then has a quarter to do
            x = F.leaky_relu_(x, slope) if slope else x.relu_()
        return x

    return bind(encode, _cast(weights, dtype), compiled)


def _regressor_weights(score: nn.Module) -> dict[str, Tensor]:
    weights = dict(w1=score.hidden.weight, b1=score.hidden.bias)
    weights |= dict(w2=score.output.weight, b2=score.output.bias)
    if hasattr(score, "block2"):
        weights |= _fold(score.block2.conv, score.block2.norm, "weight", "bias")
    return weights


def _regress(x: Tensor, *, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    return F.linear(F.linear(x, w1, b1).relu_(), w2, b2)[..., 0]


def _finish(pooled: Tensor, *, weight: Tensor, bias: Tensor, **linear: Tensor) -> Tensor:
    """The comparator, from its first pool's output [P, C, h, w, 64]."""
    x = _pool(convolve(pooled.relu_(), weight, bias)).relu_()
    return _regress(x.movedim(-1, 2).flatten(2), **linear)


def _toan(model: nn.Module, dtype: torch.dtype, variant: Variant) -> Head:
    relate, score, side = model.relate, model.score, model.score.used_side
    d = _cast(_fold(*embedding_of(model), "weight", "bias"), dtype)
    weights = _fold(relate.u, relate.u_norm, "u", "u_bias")
    weights |= _fold(relate.v, relate.v_norm, "v", "v_bias")
    weights |= _fold(score.block1.conv, score.block1.norm, "conv_weight", "conv_bias")
    weights = _cast(best_ops.prepare(variant, relate.u.in_channels, weights), dtype)

    def embed(x: Tensor, *, weight: Tensor, bias: Tensor) -> Tensor:
        return F.leaky_relu_(convolve(x, weight, bias), LEAKY_SLOPE)

    def relation(key: Tensor, value: Tensor, x: Tensor, query: Tensor, **w: Tensor) -> Tensor:
        prototypes = x if variant.align_first else best_ops.tomm(variant, x, key, value)
        return _pool(best_ops.gpbp(prototypes, query, **w))

    # In chunks nearly all the time is `relation`'s, and each compilation takes seconds.
    whole = variant.compiled and variant.chunk is None
    embed_, relation_ = bind(embed, d, whole), bind(relation, weights, variant.compiled)
    finish = bind(_finish, _cast(_regressor_weights(score), dtype), whole)

    def head(support: Tensor, query: Tensor) -> Tensor:
        query = query[:, :side, :side].contiguous()  # the pools drop the rest
        key, x = embed_(support), embed_(query)
        if variant.align_first:
            x = best_ops.tomm(variant, x, key, support)
        return finish(in_chunks(partial(relation_, key, support), variant.chunk, x, query))

    return head


def _relationnet(
    model: nn.Module, dtype: torch.dtype
) -> tuple[Callable[..., Tensor], Head, dict[str, Tensor]]:
    """The conv of a concatenation is a sum of two convs, each of one image and not of a pair."""
    score, side = model.score, model.score.used_side
    first = _fold(score.block1.conv, score.block1.norm, "weight", "bias")
    left, right = first["weight"].chunk(2, 1)
    classes = _cast(first | {"weight": left * model.align.shots}, dtype)

    def compare(prototypes: Tensor, query: Tensor, *, right: Tensor, **w: Tensor) -> Tensor:
        return _finish(
            _pool(prototypes + convolve(query[:, :side, :side], right, None)[:, None]), **w
        )

    def prepare(support: Tensor) -> Tensor:
        return convolve(support[:, :, :side, :side].mean(1), **classes)

    return prepare, compare, _regressor_weights(score) | {"right": right}


def _lrpabn(
    model: nn.Module, dtype: torch.dtype, variant: Variant
) -> tuple[Callable[..., Tensor], Head, dict[str, Tensor]]:
    relate, positions = model.relate, model.align.map
    u = _cast(_fold(relate.u, relate.u_norm, "weight", "bias"), dtype)

    def prepare(support: Tensor) -> Tensor:
        moved = positions(support.mean(1).flatten(1, 2).mT).mT
        left = convolve(moved[:, None], **u)[:, 0] / moved.shape[1]
        return left.permute(2, 0, 1).contiguous()  # [M, C, n]

    def compare(left: Tensor, query: Tensor, *, v: Tensor, v_bias: Tensor, **w: Tensor) -> Tensor:
        right = best_ops.product(variant, v.flatten(1), query.flatten(0, 2))  # [M, P * n]
        shift = v_bias[:, None, None] * left.sum(2, keepdim=True)
        pooled = torch.baddbmm(shift, left, right.unflatten(1, (len(query), -1)).mT)
        return _regress(pooled.permute(2, 1, 0), **w)

    weights = _fold(relate.v, relate.v_norm, "v", "v_bias")
    return prepare, compare, _regressor_weights(model.score) | weights


def _protonet(prototypes: Tensor, query: Tensor) -> Tensor:
    a, b = prototypes.flatten(1).float(), query.flatten(1).float()
    with torch.autocast(a.device.type, enabled=False):
        distances = a.square().sum(1) - 2 * b @ a.T + b.norm(dim=1, keepdim=True).square()
    return distances / -(query.shape[1] * query.shape[2])


def _unit_maps(support: Tensor) -> Tensor:
    return F.normalize(support.flatten(2).float(), dim=-1)


def _matchingnet(support: Tensor, query: Tensor) -> Tensor:
    b = query.flatten(1).float()
    with torch.autocast(b.device.type, enabled=False):
        cosines = b @ support.flatten(0, 1).T / b.norm(dim=1, keepdim=True)
    return (COSINE_SCALE * cosines).unflatten(1, support.shape[:2]).exp().mean(2).log()


def _dn4(variant: Variant) -> Head:
    """It needs the best cosines, and not their places."""
    normalise = maybe_compiled(_unit_rows, variant.compiled)

    @cache
    def searcher(class_size: int) -> Callable[[Tensor, Tensor], tuple[Tensor, ...]]:
        return best_nearest.searcher(variant, class_size, NEIGHBOURS, indices=False)

    def head(support: Tensor, query: Tensor) -> Tensor:
        keys = _unit_rows(support).flatten(1, 3)
        (cosines,) = searcher(keys.shape[1])(normalise(query).flatten(0, 2), keys)
        return cosines.unflatten(2, (len(query), -1)).sum((1, 3)).T

    return head


def _unit_rows(x: Tensor) -> Tensor:
    return F.normalize(x, dim=-1).to(x.dtype)


def _mean_columns(support: Tensor) -> Tensor:
    """The class means as [C, c, n], divided by n."""
    return support.mean(1).flatten(1, 2).mT / (support.shape[2] * support.shape[3])


def _pabn(prototypes: Tensor, query: Tensor, **w: Tensor) -> Tensor:
    z = (prototypes.flatten(0, 1) @ query.flatten(1, 2)).view(len(query), len(prototypes), -1)
    return _regress(F.normalize(z * (z.abs() + ROOT_EPSILON).rsqrt(), dim=-1), **w)


def head(model: nn.Module, dtype: torch.dtype, variant: Variant) -> Head:
    """Everything after the encoder. The work on the supports alone is done once an episode."""
    weights: dict[str, Tensor] = {}
    match model.config["name"]:
        case "toan":
            return _toan(model, dtype, variant)
        case "dn4":
            return _dn4(variant)
        case "bitomm":
            return best_bitomm.head(model, variant)
        case "relationnet":
            prepare, compare, weights = _relationnet(model, dtype)
        case "lrpabn":
            prepare, compare, weights = _lrpabn(model, dtype, variant)
        case "pabn":
            prepare, compare, weights = _mean_columns, _pabn, _regressor_weights(model.score)
        case "protonet":
            prepare, compare = partial(torch.mean, dim=1), _protonet
        case "matchingnet":
            prepare, compare = _unit_maps, _matchingnet
    bound = bind(compare, _cast(weights, dtype), variant.compiled)
    return lambda support, query: in_chunks(partial(bound, prepare(support)), variant.chunk, query)
