"""GPBP's backward pass at standard sizes, with 32-bit offsets.

A tile is 64 columns of the gradient's `lines` (see `gpbp_bwd.py`). Both kernels walk down the lines
while the three kernel rows roll through registers, so a line is loaded once and not three times.

The loops, tiles and oddities are those of prototypes that were timed on an H100, where small
changes cost 20 to 50%. After any change, compare `benchmarks.gpu.compiler`'s figures.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.inputs import Relation

from . import launch
from .gpbp_bwd_operands import DFEATURES, gains_of, times
from .gpbp_operands import Operands
from .gpbp_packed import ASSEMBLY, gate, narrow, narrow_relu
from .gpbp_tiles import STANDARD_RELATIONS, GpbpSizes, whole_rows
from .launch import Launch, cdiv
from .tiles import divide, steps

COLUMNS = tl.constexpr(64)
# Channels of Z in a program, which has a warp for each 16. For the taps, two small programs on an
# SM beat one large one.
INPUTS_RELATIONS, TAPS_RELATIONS = tl.constexpr(STANDARD_RELATIONS), tl.constexpr(64)
TAPS_PER_SM = 4
STAGES = tl.constexpr(3)
TAPS_IN_REGISTERS = tl.constexpr(4)  # the other five leave shared memory for three stages
SHRINK = tl.constexpr(2.0**-7)  # keeps a scaled sum over INPUTS_RELATIONS channels in float16
SUM_ROWS, SUM_CHANNELS = tl.constexpr(16), tl.constexpr(64)


@triton.jit
def factor(weights, features, gain, bias):
    """relu(gain · weights · features + bias) as [channels of Z, columns]."""
    return narrow_relu(tl.dot(weights, tl.trans(features)) * gain + bias[:, None], weights.dtype)


@triton.jit
def in_registers(tile):
    """A dot reads a loaded tile from shared memory, but another dot's result from registers."""
    i = tl.arange(0, tile.shape[1])
    return tl.dot(tile, (i[:, None] == i[None, :]).to(tile.dtype)).to(tile.dtype)


@triton.jit
def beside(a, b):
    """[a | b]. It only renames registers."""
    return tl.reshape(tl.permute(tl.join(a, b), (0, 2, 1)), (a.shape[0], 2 * a.shape[1]))


@triton.jit
def store_in_place(start, tile):
    """Each thread stores its own pairs of a dot's result. tl.store would first exchange them
    through shared memory, behind two more barriers."""
    offsets = whole_rows(tl.arange(0, tile.shape[0]), tile.shape[1])
    if ASSEMBLY:
        CODE: tl.constexpr = "{.reg .b64 p; mad.wide.s32 p, $3, 2, $1; st.global.b32 [p], $5;}"
        arguments = start.to(tl.int64), offsets, tile
        tl.inline_asm_elementwise(CODE, "=r,l,l,r,r,r", arguments, tile.dtype, False, 2)
    else:
        tl.store(start + offsets, tile)


@triton.jit
def kernel_row(taps, grads, acc, KY: tl.constexpr):
    for kx in tl.static_range(3):
        acc = tl.dot(taps[3 * KY + kx], tl.trans(grads[kx]), acc)
    return acc


@triton.jit(do_not_specialize=["pairs", "C", "splits"])
def gpbp_roll_inputs_kernel(
    x, lines, pitch, dfeatures, dprojections, pairs, C, splits, zero, G: tl.constexpr
):
    """A program keeps the taps of one block of Z's channels for its whole life.

    `dfeatures` takes partial sums, [blocks, tiles, h, 2, COLUMNS, c/N], for the prototypes and the
    query of each pair.
    """
    TYPE: tl.constexpr = x.taps.dtype.element_ty
    RELATIONS: tl.constexpr = INPUTS_RELATIONS
    GROUP: tl.constexpr = G.group_c
    index, split = tl.program_id(0) % (G.m // RELATIONS), tl.program_id(0) // (G.m // RELATIONS)
    m = index * RELATIONS + tl.arange(0, RELATIONS)
    channel = index * RELATIONS // G.group_m * GROUP + tl.arange(0, GROUP)[None, :]
    u, v = tl.load(x.u + whole_rows(m, GROUP)), tl.load(x.v + whole_rows(m, GROUP))
    uv = beside(u, v)
    u_bias, v_bias = tl.load(x.u_bias + m), tl.load(x.v_bias + m)
    u_gain, v_gain = gains_of(x)
    taps = ()
    for tap in tl.static_range(9):
        weights = tl.load(x.taps + whole_rows(tap * G.m + m, G.o))
        taps += (in_registers(weights) if tap < TAPS_IN_REGISTERS else weights,)
    du, du_bias = tl.zeros((RELATIONS, GROUP), tl.float32), tl.zeros((RELATIONS, 8), tl.float32)
    dv, dv_bias = du, du_bias
    ones = tl.full((COLUMNS, 8), 1.0, TYPE)
    tiles, stacked = tl.cdiv(pairs * G.w, COLUMNS), tl.arange(0, 2 * COLUMNS)

    # Hoisted out of these loops, the taps' descriptors would spill.
    for tile in steps(split, tiles, splits, disable_licm=True):
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        pair, place = divide(tl.minimum(column, pairs * G.w - 1), G.w)
        left = ((pair * (G.h * G.w) + place) * G.c)[:, None] + channel
        right = ((pair // C * (G.h * G.w) + place) * G.c)[:, None] + channel
        # What the gradient's earlier lines gave to dZ on this line, and on the one below.
        this = tl.zeros((RELATIONS, COLUMNS), tl.float32)
        below = this
        for y in steps(0, G.h, 1, disable_licm=True, num_stages=STAGES):
            left_tile = tl.load(x.prototypes + y * (G.w * G.c) + left)
            right_tile = tl.load(x.query + y * (G.w * G.c) + right)
            grads = ()
            for kx in tl.static_range(3):
                start = lines + (y * pitch + tile * COLUMNS + 2 - kx) * G.o
                grads += (tl.load(start + whole_rows(tl.arange(0, COLUMNS), G.o)),)
            dz = narrow(kernel_row(taps, grads, this, 0), TYPE)
            a, b = factor(u, left_tile, u_gain, u_bias), factor(v, right_tile, v_gain, v_bias)
            da, db = gate(dz * b, a), gate(dz * a, b)
            # A bias's gradient sums the same rounded values as its weights'. A folded batch norm
            # subtracts one from the other, and their errors then cancel too.
            du, du_bias = tl.dot(da, left_tile, du), tl.dot(da, ones, du_bias)
            dv, dv_bias = tl.dot(db, right_tile, dv), tl.dot(db, ones, dv_bias)

            # One transposition serves both sides: four warps take da, and four take db.
            both = tl.reshape(tl.dot(tl.trans(beside(da, db)), uv), (2 * COLUMNS, 2, GROUP))
            by_u, by_v = tl.split(tl.permute(both, (0, 2, 1)))
            sides = tl.where(stacked[:, None] < COLUMNS, by_u, by_v)
            if x.gains is not None:
                sides *= SHRINK
            start = dfeatures + ((index * tiles + tile) * G.h + y) * (2 * COLUMNS * GROUP)
            store_in_place(start, sides.to(TYPE))

            # A copy that the compiler can't see through: it would make two in its place.
            this = below - zero
            # Triton starts the next line's loads before a loop's closing `if`, so these dots hide
            # them. `grads` must also feed a dot outside the `if`, or it gets too few buffers.
            if y < G.h - 2:
                this = kernel_row(taps, grads, this, 1)
                below = kernel_row(taps, grads, tl.zeros((RELATIONS, COLUMNS), tl.float32), 2)

    for side in tl.static_range(2):
        partial = dprojections + (2 * split + side) * (G.m * GROUP + G.m)
        tl.store(partial + whole_rows(m, GROUP), dv if side else du)
        tl.store(partial + G.m * GROUP + m, tl.max(dv_bias if side else du_bias, 1))  # 8 equal sums


@triton.jit(do_not_specialize=["P", "C"])
def gpbp_sum_features_kernel(dfeatures, units, dprototypes, dquery, P, C, G: tl.constexpr):
    """Adds up the partial sums of a group's blocks of Z, and for the query also the classes'."""
    GROUP: tl.constexpr = G.group_c
    BLOCKS: tl.constexpr = G.group_m // INPUTS_RELATIONS
    row = tl.program_id(0) // tl.cdiv(G.c, SUM_CHANNELS) * SUM_ROWS + tl.arange(0, SUM_ROWS)
    first = tl.program_id(0) % tl.cdiv(G.c, SUM_CHANNELS) * SUM_CHANNELS
    channel = first + tl.arange(0, SUM_CHANNELS)[None, :]
    live = (row < P * (G.h * G.w))[:, None] & (channel < G.c)
    p, position = divide(row, G.h * G.w)
    y, place = divide(position, G.w)
    block_rows = tl.cdiv(P * C * G.w, COLUMNS) * G.h * 2 * COLUMNS
    dfeatures += channel // GROUP * BLOCKS * block_rows * GROUP + channel % GROUP
    grow: tl.constexpr = 1.0 if units is None else 1 / SHRINK
    right = tl.zeros((SUM_ROWS, SUM_CHANNELS), tl.float32)
    for t in steps(0, C, 1):
        tile, column = divide((p * C + t) * G.w + place, COLUMNS)
        source = dfeatures + (((tile * G.h + y) * 2 * COLUMNS + column) * GROUP)[:, None]
        left = tl.zeros((SUM_ROWS, SUM_CHANNELS), tl.float32)
        for i in tl.static_range(BLOCKS):
            left += tl.load(source + i * block_rows * GROUP, live).to(tl.float32)
            right += tl.load(source + (i * block_rows + COLUMNS) * GROUP, live).to(tl.float32)
        rows = ((p * C + t) * (G.h * G.w) + position)[:, None] * G.c
        tl.store(dprototypes + rows + channel, times(left * grow, units, DFEATURES), live)
    tl.store(dquery + row[:, None] * G.c + channel, times(right * grow, units, DFEATURES + 1), live)


@triton.jit
def copy(tile, zero):
    """If ptxas moves a dot's operand itself, it waits after every wgmma of the kernel."""
    if ASSEMBLY:
        CODE: tl.constexpr = "xor.b32 $0, $1, $2;"
        tile = tl.inline_asm_elementwise(CODE, "=r,r,r,r", [tile, zero], tile.dtype, True, 2)
    return tile


@triton.jit
def finished(tile):
    """Makes Triton wait for the dot that gives the tile, so its operands may be overwritten."""
    if ASSEMBLY:
        tile = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [tile], tl.float32, True, 1)
    return tile


@triton.jit
def z_line(u, v, gains, biases, left, right):
    a = factor(u, tl.load(left), gains[0], biases[0])
    return a * factor(v, tl.load(right), gains[1], biases[1])


@triton.jit(do_not_specialize=["pairs", "C", "splits"])
def gpbp_roll_taps_kernel(x, lines, pitch, dtaps, pairs, C, splits, zero, G: tl.constexpr):
    """A program owns one kernel column's taps for a block of Z's channels, and a run of lines.

    Its columns are those of the conv's output, so it multiplies no padding.
    """
    RELATIONS: tl.constexpr = TAPS_RELATIONS
    GROUP: tl.constexpr = G.group_c
    BLOCKS: tl.constexpr = G.m // RELATIONS
    LINE: tl.constexpr = G.w * G.c
    index, kx = tl.program_id(0) % BLOCKS, tl.program_id(0) // BLOCKS % 3
    split = tl.program_id(0) // (3 * BLOCKS)
    m = index * RELATIONS + tl.arange(0, RELATIONS)
    channel = index * RELATIONS // G.group_m * GROUP + tl.arange(0, GROUP)[None, :]
    u, v = tl.load(x.u + whole_rows(m, GROUP)), tl.load(x.v + whole_rows(m, GROUP))
    biases, gains = (tl.load(x.u_bias + m), tl.load(x.v_bias + m)), gains_of(x)
    sum0 = tl.full((RELATIONS, G.o), 0.0, tl.float32)
    sum1, sum2 = sum0, sum0

    total = tl.cdiv(pairs * G.out_w, COLUMNS) * G.out_h
    first, last = total * split // splits, total * (split + 1) // splits
    for tile in steps(first // G.out_h, tl.cdiv(last, G.out_h), 1):
        top = tl.maximum(first - tile * G.out_h, 0)
        bottom = tl.minimum(last - tile * G.out_h, G.out_h)
        column = tile * COLUMNS + tl.arange(0, COLUMNS)
        pair, place = divide(tl.minimum(column, pairs * G.out_w - 1), G.out_w)
        left = x.prototypes + ((pair * (G.h * G.w) + place + kx) * G.c)[:, None] + channel
        right = x.query + ((pair // C * (G.h * G.w) + place + kx) * G.c)[:, None] + channel
        columns = tl.where(column < pairs * G.out_w, 2 + pair * G.w + place, 0)
        grads = lines + whole_rows(columns, G.o)
        z0 = z_line(u, v, gains, biases, left + top * LINE, right + top * LINE)
        z1 = z_line(u, v, gains, biases, left + (top + 1) * LINE, right + (top + 1) * LINE)
        for y in steps(top, bottom, 1):
            grad = tl.load(grads + y * pitch * G.o)
            z0, z1 = copy(z0, zero), copy(z1, zero)
            z2 = z_line(u, v, gains, biases, left + (y + 2) * LINE, right + (y + 2) * LINE)
            sum0 = tl.dot(z0, grad, sum0)
            sum1 = tl.dot(z1, grad, sum1)
            sum2 = finished(tl.dot(z2, grad, sum2))
            z0, z1 = z1, z2

    partial = dtaps + whole_rows((split * 9 + kx) * G.m + m, G.o)
    tl.store(partial, sum0)
    tl.store(partial + 3 * G.m * G.o, sum1)
    tl.store(partial + 6 * G.m * G.o, sum2)


def can_roll(G: GpbpSizes, pitch: int) -> bool:
    """Whether the sizes are standard, and 32 bits hold the offsets into the largest tensors."""
    channels = max(G.o, 2 * G.group_c * G.m // STANDARD_RELATIONS)  # the second is `dfeatures`'s
    return G.standard and max(G.h * pitch * channels, 9 * G.m * G.o) < 2**31


class RolledInputs:
    """As `TiledInputs`. It needs the shared memory and the instructions of sm_90."""

    def __init__(self, x: Relation, pitch: int, G: GpbpSizes) -> None:
        (B, P, C), device = x.prototypes.shape[:3], x.prototypes.device
        blocks, tiles = G.m // INPUTS_RELATIONS.value, cdiv(B * P * C * G.w, COLUMNS.value)
        splits = max(1, min(tiles, launch.describe(device).sms // blocks))
        options = dict(num_warps=INPUTS_RELATIONS.value // 16, num_stages=STAGES.value)
        self.roll = Launch(gpbp_roll_inputs_kernel, blocks * splits, device, **options)
        self.pitch, self.roll_sizes = pitch, (B * P * C, C, splits, 0.0, G)
        programs = cdiv(B * P * G.h * G.w, SUM_ROWS.value) * cdiv(G.c, SUM_CHANNELS.value)
        self.sum, self.sum_sizes = Launch(gpbp_sum_features_kernel, programs, device), (B * P, C, G)
        self.features_shape = blocks, tiles, G.h, 2, COLUMNS.value, G.group_c
        self.partial_shape = splits, 2, G.m * G.group_c + G.m
        self.dtype = x.prototypes.dtype

    def __call__(
        self, x: Operands, lines: Tensor, units: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        dfeatures = lines.new_empty(self.features_shape)
        dprojections = x.u_bias.new_empty(self.partial_shape)
        self.roll(x, lines, self.pitch, dfeatures, dprojections, *self.roll_sizes)
        dprototypes = torch.empty_like(x.prototypes, dtype=self.dtype)
        dquery = torch.empty_like(x.query, dtype=self.dtype)
        self.sum(dfeatures, units, dprototypes, dquery, *self.sum_sizes)
        return dprototypes, dquery, dprojections


class RolledTaps:
    """As `TiledTaps`."""

    def __init__(self, x: Relation, pitch: int, G: GpbpSizes) -> None:
        (B, P, C), device = x.prototypes.shape[:3], x.prototypes.device
        owners = 3 * G.m // TAPS_RELATIONS.value
        lines = cdiv(B * P * C * G.out_w, COLUMNS.value) * G.out_h
        splits = max(1, min(lines, launch.describe(device).sms * TAPS_PER_SM // owners))
        options = dict(num_warps=TAPS_RELATIONS.value // 16, num_stages=STAGES.value)
        self.roll = Launch(gpbp_roll_taps_kernel, owners * splits, device, **options)
        self.pitch, self.sizes = pitch, (B * P * C, C, splits, 0, G)
        self.partial_shape = splits, 3, 3, G.m, G.o

    def __call__(self, x: Operands, lines: Tensor) -> Tensor:
        dtaps = x.u_bias.new_empty(self.partial_shape)
        self.roll(x, lines, self.pitch, dtaps, *self.sizes)
        return dtaps
