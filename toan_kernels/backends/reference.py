"""The paper's equations in plain PyTorch. Every other back end is checked against these.

A function has its op's name, and `inputs.py` gives the shapes.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.inputs import (
    Activation,
    AlignedRelation,
    Attention,
    BatchFolding,
    Conv,
    Distance,
    Folding,
    Images,
    MomentsGradient,
    Normalisation,
    Relation,
    Rows,
    Search,
    Stem,
    Tracking,
    at_least_float32,
    full_precision,
)


def tomm(x: Attention) -> Tensor:
    """Eq. 6."""
    logits = at_least_float32(torch.einsum("bpid,bsjd->bpisj", x.query, x.key) * x.scale)
    value = x.value
    factors = None  # of the weights, after the softmax
    if x.key_mask is not None:
        value = value.masked_fill(~x.key_mask[..., None], 0)  # its gradients could overflow
        mask = x.key_mask[:, None, None]
        # Not −inf: a softmax with no key left must stay finite until its factors make it 0.
        logits, factors = logits.masked_fill(~mask, torch.finfo(logits.dtype).min), mask
    if x.seed is not None:
        dropout = kept(x).to(logits.dtype) / (1 - x.dropout_p)
        factors = dropout if factors is None else factors * dropout

    def align(
        ways: int, logits: Tensor, factors: Tensor | None, value: Tensor, key_mask: Tensor | None
    ) -> Tensor:
        """The prototypes of classes that share these supports equally."""
        scores = logits.unflatten(3, (ways, -1))  # [B, P, n, C, K, m]
        if x.joint:
            weights = scores.flatten(-2).softmax(-1).reshape(scores.shape)
        elif key_mask is None:
            weights = scores.softmax(-1) / scores.shape[-2]
        else:  # a wholly masked shot counts as absent
            present = key_mask.any(-1).unflatten(1, (ways, -1))  # [B, C, K]
            shots = present.sum(-1).clamp_min(1)
            weights = scores.softmax(-1) / shots[:, None, None, :, None, None]
        if factors is not None:
            weights = weights * factors.unflatten(3, (ways, -1))
        values = value.unflatten(1, (ways, -1))
        return torch.einsum("bpitkj,btkjc->bptic", weights.to(values), values)

    if x.shots:
        return align(x.ways, logits, factors, value, x.key_mask)
    classes = zip(
        _by_class(x, logits, 3),
        _by_class(x, factors, 3),
        _by_class(x, value, 1),
        _by_class(x, x.key_mask, 1),
        strict=True,
    )
    return torch.cat([align(1, *parts) for parts in classes], 2)


def _by_class(x: Attention | Search, tensor: Tensor | None, axis: int) -> Sequence[Any]:
    """Each class's part of the tensor, which has the supports on this axis."""
    if torch.jit.is_tracing():
        raise RuntimeError(
            "the reference back end reads labels on the host, so a trace would keep these labels "
            'for every input: trace backend="auto" or "torch"'
        )
    assert x.offsets is not None
    return [None] * x.ways if tensor is None else tensor.split(x.offsets.diff().tolist(), axis)


def kept(x: Attention, first_query: int | Tensor = 0) -> Tensor:
    """The attention weights [B, P, n, S, m] that dropout keeps.

    It is a hash of the seed and the weight's place, so every back end draws the same mask, in any
    order of tiles, forward and backward.
    """
    assert x.seed is not None
    (batch, queries, n, _), (_, supports, m, _) = x.query.shape, x.key.shape
    rows = torch.arange(queries * n, device=x.seed.device) + first_query * n
    columns = torch.arange(batch * supports * m, device=x.seed.device)
    rows = _mix(rows ^ x.seed[0]).view(queries, n, 1, 1)
    columns = _mix(columns ^ x.seed[1]).view(batch, 1, 1, supports, m)
    return _mix(rows ^ columns) >> 8 >= round(x.dropout_p * 2**24)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit values, with constants from Wellons's hash prospector."""
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & 0xFFFFFFFF
    x = ((x ^ (x >> 15)) * 0x735A2D97) & 0xFFFFFFFF
    return x ^ (x >> 15)


def tomm_distance(x: Distance) -> Tensor:
    return distance(tomm(x.attention), x.target, x.weights)


def distance(prototypes: Tensor, target: Tensor, weights: Tensor | None) -> Tensor:
    squares = (prototypes - at_least_float32(target)[:, :, None]).square().sum(-1)  # [B, P, C, n]
    return (squares if weights is None else squares * weights[:, :, None]).sum(-1)


def nearest(x: Search) -> tuple[Tensor, Tensor]:
    """Every score, sorted."""
    query, key = at_least_float32(x.query), at_least_float32(x.key)
    if x.euclidean:
        differences = query[:, :, :, None, None] - key[:, None, None]
        scores = -differences.square().sum(-1)  # [B, P, n, S, m]
    else:
        with full_precision(query):
            scores = torch.einsum("bpid,bsjd->bpisj", query, key)
    mask = torch.ones_like(key[..., 0], dtype=torch.bool) if x.key_mask is None else x.key_mask

    def best(ways: int, scores: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """The results of classes that share these supports equally."""
        candidates = scores.unflatten(3, (ways, -1)).flatten(-2)
        present = mask[:, None, None].unflatten(3, (ways, -1)).flatten(-2)
        # With k absent keys more, there are always k to take.
        candidates, present = F.pad(candidates, (0, x.k)), F.pad(present, (0, x.k))
        candidates = candidates.masked_fill(~present, -torch.inf)  # [B, P, n, C, keys]
        indices = candidates.argsort(dim=-1, descending=True, stable=True)[..., : x.k]
        values = candidates.gather(-1, indices)
        indices = indices.masked_fill(~present.expand_as(candidates).gather(-1, indices), -1)
        return values.transpose(2, 3), indices.transpose(2, 3)

    if x.shots:
        return best(x.ways, scores, mask)
    classes = zip(_by_class(x, scores, 3), _by_class(x, mask, 1), strict=True)
    values, indices = zip(*(best(1, *parts) for parts in classes), strict=True)
    return torch.cat(values, 2), torch.cat(indices, 2)


def convolve(maps: Tensor, weight: Tensor, bias: Tensor | None, padding: int = 0) -> Tensor:
    """`F.conv2d` on maps […, h, w, c], in as many groups as the weight's shape implies."""
    groups = maps.shape[-1] // weight.shape[1]
    weight, bias = weight.to(maps), None if bias is None else bias.to(maps)
    out = F.conv2d(maps.flatten(0, -4).movedim(-1, 1), weight, bias, padding=padding, groups=groups)
    return out.movedim(1, -1).unflatten(0, maps.shape[:-3])


def gpbp(x: Relation) -> Tensor:
    """Eq. 7–11."""
    b = x.bilinear
    left = convolve(x.prototypes, b.u[:, :, None, None], b.u_bias).relu()
    right = convolve(b.features, b.v[:, :, None, None], b.v_bias).relu()
    z = left * right[:, :, None]
    return z if b.conv_weight is None else convolve(z, b.conv_weight, b.conv_bias, b.padding)


def tomm_gpbp(x: AlignedRelation) -> Tensor:
    """Eq. 4."""
    prototypes = tomm(x.attention).unflatten(3, x.bilinear.features.shape[2:4])
    out = gpbp(Relation(prototypes, x.bilinear))
    return pool_and_activate(out, x.pool, x.slope)


def pool_and_activate(maps: Tensor, pool: bool, slope: float) -> Tensor:
    """`activate` on maps […, h, w, c]. The pool drops an odd last row or column."""
    if not pool and slope == 1:
        return maps
    return activate(Activation(maps.flatten(0, -4), slope, pool)).unflatten(0, maps.shape[:-3])


def conv(x: Conv) -> Tensor:
    return activate(Activation(convolve(x.maps, x.weight, x.bias, x.padding), x.slope, x.pool))


def stem(x: Stem) -> Tensor:
    return conv(Conv(x.images, x.weight, x.bias, 0, x.slope, pool=True))


def activate(x: Activation) -> Tensor:
    maps = x.maps
    if x.pool:  # first, as it commutes with the activation
        maps = F.max_pool2d(maps.movedim(-1, 1), 2).movedim(1, -1)
    if x.slope == 1:
        return maps
    return F.leaky_relu(maps, x.slope) if x.slope else F.relu(maps)


def normalise(x: Normalisation) -> tuple[Tensor, Tensor, Tensor]:
    maps = x.activation.maps
    variance, mean = torch.var_mean(at_least_float32(maps), (0, 1, 2), correction=0)
    normal = (maps - mean) * (x.weight * torch.rsqrt(variance + x.eps))
    normal = normal + _with_zero_gradient(x.bias, x.left_out)
    return activate(x.activation._replace(maps=normal.to(maps))), mean, variance


def _with_zero_gradient(shift: Tensor, left_out: Tensor | None) -> Tensor:
    """Without one, DistributedDataParallel and weight decay would take the bias for unused."""
    return shift if left_out is None else shift + 0 * left_out


def fold(x: Folding) -> tuple[Tensor, Tensor]:
    offset = x.weight.new_zeros(x.weight.shape[0]) if x.bias is None else x.bias
    if x.gain is None or x.variance is None:
        return x.weight.to(x.dtype), at_least_float32(offset)
    gain = x.gain * torch.rsqrt(at_least_float32(x.variance) + x.eps)
    bias = gain * (offset if x.mean is None else offset - x.mean)
    weight = (x.weight * gain[:, None, None, None]).to(x.dtype)
    return weight, bias if x.shift is None else x.shift + bias


def batch_fold(x: BatchFolding) -> tuple[Tensor, Tensor, Tensor]:
    """If a group's input a has mean μ and covariance Σ, Ua has mean Uμ and variance diag(UΣUᵀ)."""
    width = x.weight.shape[1]
    groups = x.mean.shape[0] // width
    blocks = x.covariance.view(groups, width, groups, width).diagonal(0, 0, 2).movedim(-1, 0)
    weight = x.weight.to(blocks.dtype).reshape(groups, -1, width)
    mean = (weight * x.mean.view(groups, 1, width)).sum(-1).flatten()
    with full_precision(weight):
        variance = (weight @ blocks * weight).sum(-1).flatten().clamp_min(0)
    gain = x.gain * torch.rsqrt(variance + x.eps)
    bias = _with_zero_gradient(x.shift, x.left_out) - gain * mean
    folded = torch.cat([(x.weight * gain[:, None]).flatten(), bias])
    dtype = torch.promote_types(x.weight.dtype, torch.float32)
    return folded.to(dtype), mean.to(dtype), variance.to(dtype)


def track(x: Tracking) -> tuple[Tensor, Tensor]:
    x.batches.add_(1)
    rate: Any = 1 / x.batches.to(x.running_mean.dtype) if x.momentum is None else x.momentum
    mean = x.mean if x.left_out is None else x.mean + x.left_out
    unbiased = x.variance * (x.values / (x.values - 1))
    x.running_mean.lerp_(mean.to(x.running_mean), rate)
    x.running_variance.lerp_(unbiased.to(x.running_variance), rate)
    return x.running_mean, x.running_variance


def stem_moments(x: Images) -> tuple[Tensor, Tensor]:
    squares = x.images.double().unfold(1, 3, 1).unfold(2, 3, 1).movedim(3, -1)
    return moments(Rows(squares.reshape(-1, 27), 27))


def moments(x: Rows) -> tuple[Tensor, Tensor]:
    mean = x.rows.mean(0, dtype=torch.promote_types(x.rows.dtype, torch.float32))
    centred = x.rows - mean
    return mean, centred.T @ centred / x.rows.shape[0]


def moments_gradient(x: MomentsGradient) -> Tensor:
    through_moments = torch.addmm(x.offset, x.inputs.rows - x.mean, x.slope)
    return (x.carried + through_moments).to(x.carried)


FORMULAS: dict[type, Callable[[Any], Any]] = {
    Attention: tomm,
    Distance: tomm_distance,
    Search: nearest,
    Relation: gpbp,
    AlignedRelation: tomm_gpbp,
    Conv: conv,
    Stem: stem,
    Activation: activate,
    Normalisation: normalise,
    Folding: fold,
    BatchFolding: batch_fold,
    Tracking: track,
    Images: stem_moments,
    Rows: moments,
    MomentsGradient: moments_gradient,
}
