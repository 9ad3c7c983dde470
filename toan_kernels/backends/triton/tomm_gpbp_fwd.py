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
from toan_kernels.inputs import AlignedRelation, Relation, copy_tensors

from .attention import TommPlan
from .attention.episode import COUNTS, Counts, counts_of
from .attention.layout import Layout
from .attention.narrow import is_narrow
from .attention.narrow_fwd import attend
from .attention.packing import Packing as AttentionPacking
from .gpbp import GpbpPlan
from .gpbp_fwd import relate, relate_launch, tile_step
from .gpbp_operands import Packing
from .gpbp_tiles import GpbpSizes, gpbp_sizes, line_rows
from .launch import MIN_BLOCK, Tiling, TritonPlan, block, cdiv, configs_for, tiling_with
from .normalise import PoolAndActivate
from .tiles import steps, store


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


@triton.jit(do_not_specialize=[*COUNTS, "B", "span_blocks"])
def tomm_gpbp_fwd_kernel(
    X, x, bias, out, C, S, shots, P, n, m, R, low, size, B, span_blocks,
    STEP: tl.constexpr, RING: tl.constexpr, KEYS: tl.constexpr, A: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """The tiles of all episodes and classes are shared out evenly, in consecutive runs.

    `x.prototypes` is the rings.
    """
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    ring = x.prototypes + program * RING * G.c
    N = Counts(C, S, shots, P, n, m, R, low, size)
    tiles = tl.cdiv(P.to(tl.int64) * (G.out_h * G.line), STEP)
    work = tiles * B * C

    attended = tl.full((), 0, tl.int64)  # the ring holds this class's rows up to here
    for index in steps(work * program // programs, work * (program + 1) // programs, 1):
        b, t, start = index // tiles // C, index // tiles % C, index % tiles * STEP
        first, end = rows_read(start, P, G)
        attended = tl.where(start == 0, 0, tl.maximum(attended, first))
        while attended < end:
            rows = attended + tl.arange(0, G.block_rows)
            mean = attend(X, b, t.to(tl.int32), attended, None, None, N, G.block_rows, KEYS, A)
            store(ring + (rows & (RING - 1)) * A.c, rows < R, 0, A.c, mean)
            attended += G.block_rows
        tl.debug_barrier()  # threads read rows that others wrote
        p, y, place = line_rows(start, G)
        p = p.to(tl.int32)
        live, p = p < P, tl.minimum(p, P - 1)
        query = b.to(tl.int32) * P + p
        maps = p, query, query * C + t.to(tl.int32)
        relate(x, bias, out, maps, y, place, live, span_blocks, RING, G)
        tl.debug_barrier()  # and overwrite rows that others read


def one_pass_tiling(x: AlignedRelation) -> Tiling:
    device = x.bilinear.features.device
    return tiling_with(configs_for(device, "half")["tomm_gpbp_fwd"], device, "half")


def tomm_gpbp_plan(x: AlignedRelation) -> TritonPlan[AlignedRelation]:
    """In float32 one pass is slower than the two ops in turn: 2,904 against 2,090 µs on an H100.
    On wide maps it would make the logits again for each block of value channels."""
    features = x.bilinear.features
    wide = features.shape[-1] > one_pass_tiling(x).config.width or not is_narrow(x.attention)
    if features.dtype == torch.float32 or wide:
        return InTurnPlan(x, False)
    return OnePassPlan(x, False)


class AlignedRelationPlan(TritonPlan[AlignedRelation]):
    layout: Layout  # of attention's inputs

    def lay_out(self, x: AlignedRelation) -> AlignedRelation:
        bilinear = copy_tensors(x.bilinear, self.dense)
        return x._replace(attention=self.layout.lay_out(x.attention), bilinear=bilinear)


class OnePassPlan(AlignedRelationPlan):
    def __init__(self, x: AlignedRelation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        tiling, B, N = one_pass_tiling(x), len(x.attention.query), counts_of(x.attention)
        keys = block(N.m, tiling.config.keys)
        self.attention = AttentionPacking(x.attention, MIN_BLOCK, keys)
        self.layout = self.attention.layout
        A, G = self.attention.sizes, gpbp_sizes(tiling, x.bilinear)
        step, ring = tile_step(G), ring_rows(G)
        programs = min(tiling.programs, B * N.C * cdiv(N.P * G.out_h * G.line, step))
        self.packing, self.rings = Packing(x.bilinear, G), (programs, ring, G.c)
        self.shape = B, N.P, N.C, G.out_h, G.out_w, G.o or G.m
        self.sizes = *N, B, G.span_blocks, step, ring, keys, A, G
        self.launch = relate_launch(tomm_gpbp_fwd_kernel, programs, tiling, x.bilinear, G)
        self.finish = PoolAndActivate(x)

    def forward(self, x: AlignedRelation) -> tuple[Tensor, Saved]:
        bilinear = x.bilinear
        operands = self.packing.operands(bilinear.features.new_empty(self.rings), bilinear)
        out = bilinear.features.new_empty(self.shape)
        self.launch(
            self.attention.pack(x.attention), operands, bilinear.conv_bias, out, *self.sizes
        )
        return self.finish(out), ()


class InTurnPlan(AlignedRelationPlan):
    def __init__(self, x: AlignedRelation, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        features = x.bilinear.features
        self.shape = *features.shape[:2], x.attention.ways, *features.shape[2:]
        self.tomm = TommPlan(x.attention, False)
        self.layout = self.tomm.passes.layout
        self.gpbp = GpbpPlan(Relation(features[:, :, None].expand(self.shape), x.bilinear), False)
        self.finish = PoolAndActivate(x)

    def forward(self, x: AlignedRelation) -> tuple[Tensor, Saved]:
        prototypes, _ = self.tomm.forward(x.attention)
        out, _ = self.gpbp.forward(Relation(prototypes.view(self.shape), x.bilinear))
        return self.finish(out), ()
