"""TOMM through `scaled_dot_product_attention`, or through one large matrix product.

In both, the positions of all queries form one axis of R rows. Both return [B, C, P, n, c].
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_efficient_attention

from toan_kernels.backends import reference
from toan_kernels.backends.torch.chunks import chunk_size, in_chunks
from toan_kernels.backends.torch.classes import classes_of
from toan_kernels.backends.torch.nearest_scores import multiplies_into_float32
from toan_kernels.inputs import Attention, at_least_float32, full_precision, needs_gradient
from toan_kernels.private import transformed

FEW_KEYS = 64  # up to here a support doesn't fill SDPA's tiles, and the one product is faster
MANY_CHANNELS = 256  # on a GPU, the one product is also faster with more channels than this
MOST_HEADS = 65_535  # an axis of a CUDA grid
ALIGNMENT = 8  # SDPA's fused kernels on a GPU need a multiple of this many channels


def tomm(x: Attention) -> Tensor:
    return aligned(x, lambda prototypes: prototypes)


def aligned(x: Attention, finish: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """`finish(prototypes, *tensors)`, for a few queries at a time."""
    (batch, _, n, _), (_, supports, m, c) = x.query.shape, x.value.shape
    fused = _sdpa_is_fused(x)
    # What each row of a query adds to the largest intermediate. A result doesn't count as one.
    if fused:
        row = supports * c
    elif not x.shots:
        row = supports * max(m, c)
    elif tensors:
        row = max(supports * m, x.ways * c)
    else:
        row = supports * m
    size = chunk_size(x.query, batch * n * row)
    if fused and not tensors and needs_gradient(*x):  # SDPA keeps its results in any case
        size = None
    key, value = x.key, x.value
    if size is not None and needs_gradient(key, value):  # the chunks' gradients are summed in these
        key, value = at_least_float32(key), at_least_float32(value)

    def chunk(first: int, query: Tensor, *rest: Tensor | None) -> Tensor:
        if fused:
            prototypes = sdpa(x._replace(query=query, key=key.to(query), value=value.to(query)))
        else:
            prototypes = gemm(x._replace(query=query, key=key, value=value), first)
        return finish(prototypes.transpose(1, 2), *rest)

    return in_chunks(chunk, size, x.query, *tensors, remake=size is not None or x.seed is not None)


def _sdpa_is_fused(x: Attention) -> bool:
    """Whether SDPA can do this attention, and does it without writing the attention matrix."""
    (batch, supports, m, c), d = x.value.shape, x.key.shape[-1]
    if x.seed is not None:  # SDPA would draw a dropout mask of its own
        return False
    if transformed() or x.scale <= 0 or (x.joint and not x.shots):
        return False
    # A comparison of sizes would tie an exported program to the sizes on one side of it.
    exporting = torch.compiler.is_exporting()
    if not exporting and (m <= FEW_KEYS or max(batch, supports) > MOST_HEADS):
        return False
    if x.query.is_cpu:
        return d == c
    if not x.query.is_cuda or x.query.dtype == torch.float64:
        return False
    has_fast_product = x.query.dtype == torch.float32 or _multiplies_in_half(x)
    if not exporting and has_fast_product and max(d, c) > MANY_CHANNELS:
        return False
    if torch.compiler.is_compiling():
        return True
    # The answer depends on the GPU, the type and the caller's `sdpa_kernel`.
    probe = x.query.new_empty(1, 1, ALIGNMENT, ALIGNMENT)
    return can_use_efficient_attention(SDPAParams(probe, probe, probe, None, 0.0, False, False))


def _by_pairs(x: Attention) -> bool:
    """Whether each query is an entry of SDPA's batch, and not a run of one long sequence.

    A GPU's backward pass has a block for each tile of keys, so with one sequence it leaves most SMs
    idle. By pairs the keys' gradient is written once for each query, hence the limit on them.
    """
    keeps_sizes_free = torch.compiler.is_exporting() or torch.jit.is_tracing()
    if x.query.is_cpu or keeps_sizes_free or not needs_gradient(*x):
        return False
    batch, queries, n, _ = x.query.shape
    return batch * queries <= MOST_HEADS and x.key.shape[2] <= 2 * n


def sdpa(x: Attention) -> Tensor:
    """Each softmax is a head."""
    (batch, queries, n, d), channels = x.query.shape, x.value.shape[-1]
    heads = x.ways if x.joint else x.key.shape[1]
    key, value = x.key.reshape(batch, heads, -1, d), x.value.reshape(batch, heads, -1, channels)
    sequences = queries if _by_pairs(x) else 1  # of each episode
    rows = x.query.reshape(batch * sequences, 1, -1, d)
    mask = None
    if x.key_mask is not None:
        # SDPA's kernels disagree on a softmax with no key left, so that one attends to zeros.
        mask = x.key_mask.reshape(batch, heads, 1, -1)
        key, value = key.masked_fill(~mask.mT, 0), value.masked_fill(~mask.mT, 0)
        mask = mask | ~mask.any(-1, keepdim=True)
    if rows.is_cpu:
        rows = rows.expand(-1, heads, -1, -1)
    else:
        # Padding also copies, so that every address is aligned. The rows are repeated, not
        # expanded: in PyTorch 2.11, cuDNN can't lay out the result of a query with a stride of 0.
        rows, key, value = (F.pad(t, (0, -t.shape[-1] % ALIGNMENT)) for t in (rows, key, value))
        rows = rows.repeat(1, heads, 1, 1)
    if sequences > 1:
        key, value = _for_each(key, sequences), _for_each(value, sequences)
        mask = None if mask is None else _for_each(mask, sequences)
    out = F.scaled_dot_product_attention(rows, key, value, mask, scale=x.scale)
    if out.requires_grad and not (torch.compiler.is_compiling() or torch.jit.is_tracing()):
        out = _TwiceDifferentiable.apply(out, rows, key, value, mask, x.scale)
    out = out[..., :channels].unflatten(0, (batch, sequences)).transpose(1, 2)
    out = out.reshape(batch, heads, queries, n, channels)
    if x.joint or x.shots == 1:
        # SDPA saves its result for the backward pass, and the caller may change ours in place.
        return out.clone() if out.requires_grad else out
    if x.shots and x.key_mask is None:
        return out.unflatten(1, (x.ways, -1)).mean(2)
    return (_class_sums(out, x) / _shots_present(x)[:, :, None, None, None]).to(out.dtype)


def _for_each(tensor: Tensor, count: int) -> Tensor:
    """Each episode's tensor so many times. With one episode that is a view."""
    return tensor[:, None].expand(-1, count, -1, -1, -1).flatten(0, 1)


def gemm(x: Attention, first_query: int = 0) -> Tensor:
    """One product gives all logits, and the next also sums over the shots.

    The logits are float32 at least: one near 70, rounded to bfloat16, would change its weight by a
    quarter. Half types stay the factors where a GPU can multiply them into float32.
    """
    in_half = _multiplies_in_half(x)
    with full_precision(x.query):
        rows, keys = x.query.flatten(1, 2), x.key.flatten(1, 2)
        if in_half:
            logits = _HalfLogits.apply(rows, keys.to(rows), x.scale)
        else:
            logits = (at_least_float32(rows) * x.scale) @ at_least_float32(keys).mT
        logits = logits.unflatten(2, x.key.shape[1:3])  # [B, R, S, m]
        if x.key_mask is not None:
            logits = logits.masked_fill(~x.key_mask[:, None], torch.finfo(logits.dtype).min)
        if not x.joint:
            weights = logits.softmax(-1)
        elif x.shots:
            weights = logits.reshape(*rows.shape[:2], x.ways, -1).softmax(-1).view(logits.shape)
        else:
            weights = _class_softmax(logits, x)
        if x.seed is not None:
            weights = weights * reference.kept(x, first_query).flatten(1, 2)

        # There are far fewer values than weights, so the factors go to the values.
        values = at_least_float32(x.value)
        if x.key_mask is not None:
            values = values.masked_fill(~x.key_mask[..., None], 0)
        if x.seed is not None:
            values = values / (1 - x.dropout_p)
        if not x.joint and (x.key_mask is not None or not x.shots):
            values = values / _shots_present(x)[:, classes_of(x), None, None]
        elif not x.joint:
            values = values / x.shots
        if in_half:
            weights, values = weights.to(rows), values.to(rows)
        groups = x.ways if x.shots else x.key.shape[1]
        weights = weights.reshape(*rows.shape[:2], groups, -1).transpose(1, 2)
        out = weights @ values.reshape(values.shape[0], groups, -1, values.shape[-1])
        out = (out if x.shots else _class_sums(out, x)).to(x.query.dtype)
        return out.unflatten(2, x.query.shape[1:3])


def _multiplies_in_half(x: Attention) -> bool:
    """Not under a transform or a tracer, whose program may run on another device."""
    recorded = torch.compiler.is_compiling() or torch.jit.is_tracing() or transformed()
    return not recorded and multiplies_into_float32(x.query)


class _HalfLogits(torch.autograd.Function):
    """scale · rows·keysᵀ in float32, from half types. PyTorch has no derivative for `out_dtype`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, keys: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(rows, keys)
        ctx.scale = scale
        return torch.bmm(rows, keys.mT, out_dtype=torch.float32).mul_(scale)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        rows, keys = ctx.saved_tensors
        with full_precision(rows):
            grad = (grads[0] * ctx.scale).to(rows)
            return grad @ keys, grad.mT @ rows, None


def _shots_present(x: Attention) -> Tensor:
    """[B or 1, C]: what a class's sum over its shots is divided by. A masked shot is absent."""
    if x.key_mask is None:
        assert x.offsets is not None
        return x.offsets.diff()[None]
    return _class_sums(x.key_mask.any(-1), x).clamp_min(1)


def _class_sums(each: Tensor, x: Attention) -> Tensor:
    """[B, S, …] → [B, C, …], in float32 or wider."""
    if x.shots:
        dtype = torch.promote_types(each.dtype, torch.float32)
        return each.unflatten(1, (x.ways, -1)).sum(2, dtype=dtype)
    terms = at_least_float32(each)
    sums = terms.new_zeros(each.shape[0], x.ways, *each.shape[2:])
    return sums.index_add(1, classes_of(x), terms)


def _class_softmax(logits: Tensor, x: Attention) -> Tensor:
    classes, zeros = classes_of(x), logits.new_zeros(*logits.shape[:2], x.ways)
    highest = logits.detach().amax(-1)
    highest = zeros.scatter_reduce(
        2, classes.expand_as(highest), highest, "amax", include_self=False
    )
    weights = (logits - highest[:, :, classes, None]).exp()
    return weights / zeros.index_add(2, classes, weights.sum(-1))[:, :, classes, None]


class _TwiceDifferentiable(torch.autograd.Function):
    """Passes SDPA's result on. Its fused backward passes have no derivatives, so a backward pass
    that is itself recorded takes the formula's."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Any) -> Tensor:
        rows, key, value, mask, ctx.scale = inputs
        ctx.save_for_backward(rows, key, value, mask)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        if not torch.is_grad_enabled():
            # cuDNN wants the gradient laid out as the result is.
            return grad if grad.is_cpu else grad.contiguous(), None, None, None, None, None
        *operands, mask = ctx.saved_tensors
        rows, key, value, grad = map(at_least_float32, (*operands, grad))
        with full_precision(rows):
            logits = rows @ key.mT * ctx.scale
            if mask is not None:
                logits = logits.masked_fill(~mask, -torch.inf)
            weights, dweights = logits.softmax(-1), grad @ value.mT
            dlogits = weights * (dweights - (weights * dweights).sum(-1, keepdim=True)) * ctx.scale
            return None, dlogits @ key, dlogits.mT @ rows, weights.mT @ grad, None, None
