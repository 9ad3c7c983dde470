"""The first block, from float32 NCHW images to pooled channels-last maps.

A pooled position, a *cell*, depends on 4×4 pixels of each colour. Those 16 are one row of a
product whose 256 columns are the cell's 4 corners × 64 channels, so no pixel is gathered twice
for a cell, and the pool is a maximum within each thread.
"""

# mypy: allow-untyped-defs, disable-error-code="assignment,misc"

import triton
import triton.language as tl

from ..scales import scale_for
from ..tiles import steps
from .operands import MOST, WIDTH, activate, as_operand, follow, gain_and_bias, higher, within

ROWS = tl.constexpr(64)  # cells in a tile
PER_SM = 2  # programs. Three fit only at 168 registers, which spill in scaled form
# In scaled form no pixel up to this size can overflow a layer; the models take those in [0, 1]. A
# higher limit costs digits: on trained weights, the fourth conv's bound is 2^20 times its inputs.
PIXEL_LIMIT = tl.constexpr(4.0)


def takes_one_product(arch: int) -> bool:
    """With tensor memory, each product of a chain gets its own sums, and three don't fit."""
    return 100 <= arch < 120


@triton.jit
def sums_by_colour(
    pixels, weights, means, gains, start,
    SIDE: tl.constexpr, PADDING: tl.constexpr, OUT: tl.constexpr,
):  # fmt: skip
    """[ROWS, 4 · WIDTH] for the cells from `start`, as a product for each colour."""
    # Pixels are read as 8 runs, (row, half) of the 4×4, along which neighbouring cells adjoin.
    runs, along = tl.arange(0, 8)[:, None], tl.arange(0, 2 * ROWS)[None, :]
    cell = tl.minimum(start + along // 2, OUT * OUT - 1)
    y = cell // OUT * 2 + runs // 2 - PADDING
    x = (cell % OUT + runs % 2) * 2 + along % 2 - PADDING
    offsets = y * SIDE + x
    if PADDING == 0 and SIDE % 2 == 0:
        offsets = tl.max_contiguous(tl.multiple_of(offsets, [1, 2]), [1, 2])
    sums = tl.zeros((ROWS, 4 * WIDTH), tl.float32)
    for colour in tl.static_range(3):
        plane = pixels + colour * SIDE * SIDE
        if PADDING == 0:
            patch = tl.load(plane + offsets) - means[colour]
        else:  # the padding is zero after the normalisation
            inside = within(y, SIDE) & within(x, SIDE)
            patch = tl.where(inside, tl.load(plane + offsets, inside) - means[colour], 0.0)
        patch = as_operand(patch * gains[colour], weights[colour].dtype)
        patch = patch.reshape(8, ROWS, 2).permute(1, 0, 2).reshape(ROWS, 16)
        sums = tl.dot(patch, weights[colour], sums)
    return sums


@triton.jit
def sums_at_once(
    pixels, weights, means, gains, start,
    SIDE: tl.constexpr, PADDING: tl.constexpr, OUT: tl.constexpr,
):  # fmt: skip
    """The same as one product, in which a fourth colour is zeros."""
    cell = tl.minimum(start + tl.arange(0, ROWS)[:, None], OUT * OUT - 1)
    taps = tl.arange(0, 64)[None, :]
    colour = taps // 16
    y, x = cell // OUT * 2 + taps // 4 % 4 - PADDING, cell % OUT * 2 + taps % 4 - PADDING
    mean = tl.where(colour == 0, means[0], tl.where(colour == 1, means[1], means[2]))
    gain = tl.where(colour == 0, gains[0], tl.where(colour == 1, gains[1], gains[2]))
    inside = within(y, SIDE) & within(x, SIDE) & (colour < 3)
    patch = tl.load(pixels + (colour * SIDE + y) * SIDE + x, inside)
    return tl.dot(as_operand(tl.where(inside, (patch - mean) * gain, 0.0), weights.dtype), weights)


@triton.jit(do_not_specialize=["firsts", "images"])
def stem_kernel(
    first, second, out, std, mean, weight, figures, next_limit, firsts, images,
    SIDE: tl.constexpr, PADDING: tl.constexpr, OUT: tl.constexpr, SLOPE: tl.constexpr,
    ONE_PRODUCT: tl.constexpr, OVERLAP: tl.constexpr,
):  # fmt: skip
    """A program keeps the weights and loops over tiles, each of `ROWS` cells of one image.

    Images come from `first` and then from `second`. `OUT` may leave out cells that nothing reads.
    """
    follow(OVERLAP)
    TYPE: tl.constexpr = weight.dtype.element_ty
    columns, taps = tl.arange(0, 4 * WIDTH)[:, None], tl.arange(0, 16)[None, :]
    weights, means, gains = (), (), ()
    for colour in tl.static_range(3):
        weights += (tl.trans(tl.load(weight + (colour * 4 * WIDTH + columns) * 16 + taps)),)
        means += (tl.load(mean + colour),)
        gains += (1 / tl.load(std + colour),)
    if ONE_PRODUCT:
        taps = tl.arange(0, 64)[None, :]
        offsets = (taps // 16 * 4 * WIDTH + columns) * 16 + taps % 16
        weights = tl.trans(tl.load(weight + offsets, taps < 3 * 16, other=0.0))
    if next_limit is None:
        gain, bias = gain_and_bias(figures, None, None)
    else:
        limit = 0.0
        for colour in tl.static_range(3):
            limit = tl.maximum(limit, (tl.abs(means[colour]) + PIXEL_LIMIT) * tl.abs(gains[colour]))
        scale = scale_for(limit, MOST=MOST)
        gains = gains[0] * scale, gains[1] * scale, gains[2] * scale
        gain, bias = gain_and_bias(figures, limit, next_limit)

    PARTS: tl.constexpr = (OUT * OUT + ROWS - 1) // ROWS
    for tile in steps(tl.program_id(0), images * PARTS, tl.num_programs(0)):
        image, start = tile // PARTS, tile % PARTS * ROWS
        index = tl.where(image < firsts, image, image - firsts)
        pixels = tl.where(image < firsts, first, second) + index * (3 * SIDE * SIDE)
        if ONE_PRODUCT:
            sums = sums_at_once(pixels, weights, means, gains, start, SIDE, PADDING, OUT)
        else:
            sums = sums_by_colour(pixels, weights, means, gains, start, SIDE, PADDING, OUT)
        left, right = sums.reshape(ROWS, 2, 2, WIDTH).permute(0, 3, 1, 2).split()
        upper, lower = higher(left, right).split()
        best = higher(upper, lower)
        cells = start + tl.arange(0, ROWS)[:, None]
        results = out + (image * OUT * OUT + cells) * WIDTH + tl.arange(0, WIDTH)[None, :]
        tl.store(results, as_operand(activate(best * gain + bias, SLOPE), TYPE), cells < OUT * OUT)
