"""Attention, the mean over shots, both projections, their product and the conv in one pass (Eq. 4).

A program walks along one run of a class's rows. It attends just far enough ahead for its next tile
of results, and keeps those prototypes in a ring of a few hundred rows. So attention runs once a
row, though every kernel row and every block of Z's channels reads it. Triton has no explicit shared
memory: the rings are a scratch tensor, sized by the number of SMs and meant to stay in L2.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import AlignedRelation

from .gpbp_fwd import GpbpForward, pack_conv, projections_of, relate, tile_step
from .gpbp_tiles import GpbpSizes, sizes_of
from .launch import TritonPlan, cdiv, configs_for, conv_precision, tiling_with
from .normalise import PoolAndActivate
from .tables import Config
from .tiles import steps, store
from .tomm import TommPlan
from .tomm_call import Call
from .tomm_tiles import attend, window_rows


@triton.jit
def rows_read(start, P, G: tl.constexpr):
    """The range of prototype rows that the tile of results from `start` reads."""
    if G.o == 0:
        low, high = start, start + G.block_rows
    else:
        first, last = start // G.line, (start + G.block_rows - 1) // G.line
        low = (first // G.out_h * G.h + tl.maximum(first % G.out_h - G.padding, 0)) * G.w
        high = (last // G.out_h * G.h + tl.minimum(last % G.out_h + 3 - G.padding, G.h)) * G.w
    return low, tl.minimum(high, P.to(tl.int64) * (G.h * G.w))


def ring_rows(G: GpbpSizes) -> int:
    """Room for the longest range of `rows_read`, and for a tile of attention that overshoots it."""
    if not G.o:
        return G.block_rows
    lines = cdiv(G.block_rows - 1, G.line)  # from a tile's first line to its last
    skipped = cdiv(lines, G.out_h) * (G.h - G.out_h)  # between one query and the next
    return triton.next_power_of_2((lines + skipped + 3) * G.w + G.block_rows)


@triton.jit(do_not_specialize=["B", "P", "C", "S"])
def tomm_gpbp_fwd_kernel(
    X, features, projections, conv, out, rings,
    B, P, C, S, STEP: tl.constexpr, RING: tl.constexpr, A: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """The tiles of all episodes and classes are shared out evenly, in consecutive runs."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    ring = rings + program * RING * G.c
    R = P.to(tl.int64) * A.n
    tiles = tl.cdiv(P.to(tl.int64) * (G.out_h * G.line), STEP)
    work = tiles * B * C

    attended = tl.full((), 0, tl.int64)  # the ring holds this class's rows up to here
    for index in steps(work * program // programs, work * (program + 1) // programs, 1):
        b, t, start = index // tiles // C, index // tiles % C, index % tiles * STEP
        low, high = rows_read(start, P, G)
        attended = tl.where(start == 0, 0, tl.maximum(attended, low))
        while attended < high:
            rows = window_rows(b, attended, P, 0, R, A)
            mean = attend(X, rows, t, S, 0, None, A)
            store(ring + (rows.row & (RING - 1)) * A.c, rows.live, 0, A.c, mean)
            attended += A.block_rows
        tl.debug_barrier()  # threads read rows that others wrote
        results = out + (b * P * C + t) * (G.out_h * G.out_w) * (G.o if G.o else G.m)
        episode = features + b * R * G.c
        relate(ring, A.n, RING, episode, projections, conv, results, start, P, C, G)
        tl.debug_barrier()  # and overwrite rows that others read


def one_pass_config(call: Call, dtype: torch.dtype) -> Config | None:
    """None where the two ops run in turn: where the table has found that faster, and for wide maps,
    whose logits one pass would make again for each block of value channels."""
    # The conv takes most of the time and the registers, so its precision picks the entry.
    config = configs_for(call.device, conv_precision(dtype))["tomm_gpbp_fwd"]
    return config if config.used and call.c <= config.width else None


class OnePassPlan(TritonPlan[AlignedRelation]):
    def __init__(self, x: AlignedRelation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        self.call = call = Call(x.attention)
        features = x.bilinear.features
        config = one_pass_config(call, features.dtype)
        self.finish = PoolAndActivate(x)
        self.in_turn = None
        if config is None:
            self.in_turn = TommPlan(x.attention, False), GpbpForward(x.bilinear, call.C)
            return
        tiling = tiling_with(config, call.device, conv_precision(features.dtype))
        A = call.sizes(tiling_with(config, call.device, call.precision))
        G = sizes_of(tiling, x.bilinear)
        step, ring = tile_step(G), ring_rows(G)
        programs = min(tiling.programs, call.B * call.C * cdiv(call.P * G.out_h * G.line, step))
        self.shape = call.B, call.P, call.C, G.out_h, G.out_w, G.o or G.m
        self.rings, self.sizes = (programs, ring, G.c), (*self.shape[:3], call.S, step, ring, A, G)
        self.launch = tiling.launch(tomm_gpbp_fwd_kernel, programs, features)

    def forward(self, x: AlignedRelation) -> tuple[Tensor, Saved]:
        attention, bilinear, features = x.attention, x.bilinear, x.bilinear.features
        if self.in_turn is not None:
            tomm, gpbp = self.in_turn
            out = gpbp(tomm.forward(attention)[0], bilinear)
        else:
            out, rings = features.new_empty(self.shape), features.new_empty(self.rings)
            inputs = features, projections_of(bilinear), pack_conv(bilinear)
            self.launch(self.call.operands(attention), *inputs, out, rings, *self.sizes)
        return self.finish(out), ()
