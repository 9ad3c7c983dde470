"""Which calls the kernel covers. Each function names the first limit that a call breaks."""

import torch

from toan_kernels.backends.triton.launch import conv_precision
from toan_kernels.inputs import AlignedRelation, Attention, Relation

from .variant import CHANNELS, GROUPS, KEY_TILE

# Z has room for 19×19. Attention and Z cost as much for any smaller map, so tiny ones would lose.
SIDES = range(10, 20)
MOST_KEYS = 3 * KEY_TILE  # attention's loop over them is unrolled
SCALES = (2.0**-60, 2.0**60)  # far inside float32's range, in which the kernel gets the scale
# The kernels count pairs, threads and the weights' bytes in 32 bits.
MOST_M = 2**16
MOST_PAIRS = 2**30
MOST_SUPPORTS = 2**19


def broken_limit(x: Relation | AlignedRelation) -> str | None:
    b = x.bilinear
    episodes, queries, height, width, channels = b.features.shape
    outputs = None if b.conv_weight is None else b.conv_weight.shape[0]
    sizes = height, width, channels, channels // b.u.shape[1], b.u.shape[0], outputs, b.padding
    if reason := broken_by_sizes(b.features.dtype, *sizes):
        return reason
    ways = x.prototypes.shape[2] if isinstance(x, Relation) else x.attention.ways
    if (pairs := episodes * queries * ways) > MOST_PAIRS:
        return f"it takes at most {MOST_PAIRS:,} pairs of a query and a class, got {pairs:,}"
    if isinstance(x, AlignedRelation) and attends(b.features.dtype):
        return _broken_by_attention(x.attention)
    return None


def attends(dtype: torch.dtype) -> bool:
    """Attention in float32 needs more digits than the kernel has, so there it runs on Triton."""
    return dtype != torch.float32


def broken_by_sizes(
    dtype: torch.dtype,
    height: int,
    width: int,
    channels: int,
    groups: int,
    m: int,
    outputs: int | None,
    padding: int,
) -> str | None:
    """GPBP's limits. `outputs` are the conv's channels, or None if there is no conv."""
    if conv_precision(dtype) == "float32":
        return "it runs float32 with the digits of TF32, which is turned off for convs"
    if outputs is None:
        return "it needs a conv_weight"
    if outputs != CHANNELS:
        return f"it needs a conv_weight with {CHANNELS} output channels, got {outputs}"
    if padding:
        return f"it needs conv_padding=0, got {padding}"
    if (channels, groups) != (CHANNELS, GROUPS):
        return f"it needs {CHANNELS} channels in {GROUPS} groups, got {channels} in {groups}"
    if m != 64 and (m % 128 or m > MOST_M):
        return f"it needs an M of 64 or a multiple of 128 up to {MOST_M:,}, got {m}"
    if height != width or height not in SIDES:
        return (
            f"it needs square maps with a side of {SIDES[0]} to {SIDES[-1]}, got {height}×{width}"
        )
    return None


def _broken_by_attention(x: Attention) -> str | None:
    episodes, supports, keys, channels = x.key.shape
    if channels != CHANNELS:
        return f"it needs queries and keys of {CHANNELS} channels, got {channels}"
    if keys > MOST_KEYS:
        return f"it takes supports of at most {MOST_KEYS} positions, got {keys}"
    if episodes * supports > MOST_SUPPORTS:
        return f"it takes at most {MOST_SUPPORTS:,} supports, got {episodes * supports:,}"
    if x.joint and supports > x.ways:  # at one shot the two softmaxes are the same
        return 'it needs softmax="per_shot" for several shots, got "joint"'
    if not SCALES[0] <= x.scale <= SCALES[1]:
        return f"it needs a positive scale, from 2^-60 to 2^60, got {x.scale}"
    return None
