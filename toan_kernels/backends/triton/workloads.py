"""The sizes at which the kernels are tuned and their compiled code is examined."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from toan_kernels.inputs import AlignedRelation, Attention, Bilinear, Distance, Relation, Search


class Kernel(NamedTuple):
    op: str  # one that launches it
    backward: bool = False  # only in that op's backward pass
    shares_rows: bool = False  # whether `Config.per_sm` matters to it
    in_table: bool = True  # or else its tiles are fixed, as they were timed
    spills: int = 0  # bytes of stack that it may take at the paper's sizes
    idle_sms: int = 0  # of an H100's, that it may leave without a program there


KERNELS = {
    "tomm_fwd": Kernel("tomm", spills=96),
    "tomm_bwd_query": Kernel("tomm", backward=True, spills=256),
    "tomm_bwd_key": Kernel("tomm", backward=True, shares_rows=True, spills=48, idle_sms=4),
    "tomm_weights": Kernel("tomm", spills=32),
    "tomm_dlogits": Kernel("tomm", backward=True, spills=32),
    "gpbp_fwd": Kernel("gpbp"),
    "gpbp_bwd": Kernel("gpbp", backward=True, shares_rows=True),
    "gpbp_bwd_conv": Kernel("gpbp", backward=True, shares_rows=True),
    "gpbp_roll_inputs": Kernel("gpbp", backward=True, in_table=False, spills=48, idle_sms=4),
    "gpbp_roll_taps": Kernel("gpbp", backward=True, in_table=False, spills=96),
    "tomm_gpbp_fwd": Kernel("tomm_gpbp", shares_rows=True, spills=128),
    "nearest_dot": Kernel("nearest", in_table=False),
    "nearest_bound": Kernel("nearest", in_table=False),
    "nearest_bwd_query": Kernel("nearest", backward=True, in_table=False),
    "nearest_bwd_key": Kernel("nearest", backward=True, in_table=False),
}
DTYPES = {"half": torch.bfloat16, "tf32": torch.float32, "float32": torch.float32}


@dataclass(frozen=True)
class Sizes:
    """The defaults are the paper's 1-shot episode."""

    queries: int = 75
    ways: int = 5
    shots: int = 1
    side: int = 19
    key_channels: int = 64
    channels: int = 64
    bilinear_dim: int = 1024
    groups: int = 4
    conv: int = 64  # output channels; 0 for no conv
    padding: int = 0
    joint: bool = False
    options: bool = False  # a key mask, dropout, weights in the distance, a euclidean search


PAPER = Sizes()
SIZES = {
    "paper": PAPER,
    "5-shot": replace(PAPER, queries=50, shots=5),
    "384": replace(PAPER, side=16, shots=5, key_channels=384, channels=384),
    "640": replace(PAPER, side=5, key_channels=640, channels=640, padding=1),
    "options": replace(PAPER, shots=5, options=True),
    "narrow": replace(PAPER, bilinear_dim=64),
    "padded": replace(PAPER, padding=1),
    "no-conv": replace(PAPER, conv=0, shots=5, joint=True),
    "resnet": replace(PAPER, side=21, channels=256),
    # The widest that one tile covers. Loads then run furthest ahead, in the most shared memory.
    "full": replace(PAPER, shots=2, key_channels=128, channels=128, groups=2, padding=1),
    "wide": replace(PAPER, side=7, key_channels=1152, channels=1152, conv=128, padding=1),
    "odd": Sizes(3, 2, 2, 7, 3, 15, 21, 3, 5, 1, True, True),
}


def inputs(
    op: str, sizes: Sizes, dtype: torch.dtype
) -> Attention | Distance | Relation | AlignedRelation | Search:
    """An op's inputs, as meta tensors."""

    def empty(*shape: int, dtype: torch.dtype = dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="meta")

    def optional(*shape: int, dtype: torch.dtype) -> Tensor | None:
        return empty(*shape, dtype=dtype) if sizes.options and op != "tomm_gpbp" else None

    P, C, c, M = sizes.queries, sizes.ways, sizes.channels, sizes.bilinear_dim
    S, d, n, side = C * sizes.shots, sizes.key_channels, sizes.side**2, sizes.side
    seed = optional(2, dtype=torch.int64)
    attention = Attention(
        query=empty(1, P, n, d),
        key=empty(1, S, n, d),
        value=empty(1, S, n, c),
        offsets=None,
        key_mask=optional(1, S, n, dtype=torch.bool),
        seed=seed,
        shots=sizes.shots,
        joint=sizes.joint,
        scale=d**-0.5,
        dropout_p=0.0 if seed is None else 0.1,
    )
    bilinear = Bilinear(
        features=empty(1, P, side, side, c),
        u=empty(M, c // sizes.groups),
        v=empty(M, c // sizes.groups),
        u_bias=empty(M, dtype=torch.float32),
        v_bias=empty(M, dtype=torch.float32),
        conv_weight=empty(sizes.conv, M, 3, 3) if sizes.conv else None,
        conv_bias=empty(sizes.conv, dtype=torch.float32) if sizes.conv else None,
        padding=sizes.padding,
    )
    if op == "nearest":
        query, key, _, offsets, key_mask, *_ = attention
        return Search(query, key, offsets, key_mask, sizes.shots, k=3, euclidean=sizes.options)
    if op == "tomm_distance":
        return Distance(attention, empty(1, P, n, c), optional(1, P, n, dtype=torch.float32))
    if op == "gpbp":
        return Relation(empty(1, P, C, side, side, c), bilinear)
    return AlignedRelation(attention, bilinear) if op == "tomm_gpbp" else attention
