"""Attention, the mean over shots, both projections, their product and the conv in one pass (Eq. 4).

A program walks along one run of a class's rows. It attends just far enough ahead for its next tile
of results, and keeps those prototypes in a ring of a few hundred rows. So attention runs once a
row, though every kernel row and every block of Z's channels reads it. Triton has no explicit shared
memory: the rings are a scratch tensor, sized by the number of SMs and meant to stay in L2.
"""

# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from .gpbp_fwd import pack_conv, relate, tile_step
from .launch import launch, plan_for
from .relation import Relation, relation_for
from .tiles import steps, store
from .tomm_fwd import attend, attention_for, class_softmaxes, softmax_rate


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


def ring_rows(G: Relation) -> int:
    """Room for the longest range of `rows_read`, and for a tile of attention that overshoots it."""
    if not G.o:
        return G.block_rows
    lines = triton.cdiv(G.block_rows - 1, G.line)  # from a tile's first line to its last
    skipped = triton.cdiv(lines, G.out_h) * (G.h - G.out_h)  # between one query and the next
    return triton.next_power_of_2((lines + skipped + 3) * G.w + G.block_rows)


@triton.jit(do_not_specialize=["B", "P", "C", "S"])
def tomm_gpbp_fwd_kernel(
    query, key, value, offsets, features, projections, conv, out, rings,
    B, P, C, S, rate, STEP: tl.constexpr, RING: tl.constexpr, A: tl.constexpr, G: tl.constexpr,
):  # fmt: skip
    """The tiles of all episodes and classes are shared out evenly, in consecutive runs."""
    program, programs = tl.program_id(0).to(tl.int64), tl.num_programs(0)
    ring = rings + program * RING * G.c
    R = P.to(tl.int64) * A.area
    tiles = tl.cdiv(P.to(tl.int64) * (G.out_h * G.line), STEP)
    work = tiles * B * C

    attended = tl.full((), 0, tl.int64)  # the ring holds this class's rows up to here
    for index in steps(work * program // programs, work * (program + 1) // programs, 1):
        b, t, start = index // tiles // C, index // tiles % C, index % tiles * STEP
        first, softmaxes, length = class_softmaxes(offsets, t, A)
        supports = key, value, b * S + first, softmaxes, length
        low, high = rows_read(start, P, G)
        attended = tl.where(start == 0, 0, tl.maximum(attended, low))
        while attended < high:
            row = attended + tl.arange(0, A.block_rows)
            queries, live = query + (b * R + row) * A.d, row < R
            for channel in range(0, A.c, A.block_c):
                mean = attend(queries, live, supports, channel, rate, None, R, A)
                store(ring + (row & (RING - 1)) * A.c, live, channel, A.c, mean)
            attended += A.block_rows
        tl.debug_barrier()  # threads read rows that others wrote
        results = out + (b * P * C + t) * (G.out_h * G.out_w) * (G.o if G.o else G.m)
        episode = features + b * R * G.c
        relate(ring, A.area, RING, episode, projections, conv, results, start, P, C, G)
        tl.debug_barrier()  # and overwrite rows that others read


def tomm_gpbp_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Tensor,
    query_features: Tensor,
    u: Tensor,
    v: Tensor,
    u_bias: Tensor,
    v_bias: Tensor,
    conv_weight: Tensor | None,
    conv_bias: Tensor | None,
    joint: bool,
    scale: float,
    padding: int,
) -> Tensor:
    B, P = query.shape[:2]
    S, C = key.shape[1], len(offsets) - 1
    plan = plan_for("tomm_gpbp_fwd", query)
    A = attention_for(query, value, C, joint, scale, plan)
    G = relation_for(query_features, u, conv_weight, padding, plan)
    step, ring = tile_step(G), ring_rows(G)
    programs = min(plan.programs, B * C * triton.cdiv(P * G.out_h * G.line, step))
    out = query.new_empty(B, P, C, G.out_h, G.out_w, G.o or G.m)
    rings = query.new_empty(programs, ring, G.c)
    projections, conv = (u, v, u_bias, v_bias), pack_conv(conv_weight, conv_bias)
    tensors = query, key, value, offsets, query_features, projections, conv, out, rings
    scalars = B, P, C, S, softmax_rate(scale), step, ring, A, G
    launch(tomm_gpbp_fwd_kernel, programs, plan.config, *tensors, *scalars)
    return out
