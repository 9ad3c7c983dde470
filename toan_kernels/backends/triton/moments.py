"""The mean and covariance of GPBP's inputs, rows [n, c], each pass in one reading of them."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import MomentsGradient, Rows

from .cells import CONFIG, channel_values, tiling_of
from .launch import Launch, TritonPlan, block, cdiv
from .tiles import dot, load, steps, store

ROWS = tl.constexpr(2 * CONFIG.rows)


@triton.jit
def near_mean(tensor, rows, channel, C: tl.constexpr, BLOCK: tl.constexpr):
    """A point about which sums of squares don't cancel: the median of three far-apart rows.

    Every kernel gets the same bits for it, which the order of a sum would not promise.
    """
    rows = rows.to(tl.int64)
    a = channel_values(tensor + rows // 7 * C, channel, C, BLOCK)
    b = channel_values(tensor + rows * 3 // 7 * C, channel, C, BLOCK)
    c = channel_values(tensor + rows * 6 // 7 * C, channel, C, BLOCK)
    return tl.maximum(tl.minimum(a, b), tl.minimum(tl.maximum(a, b), c))


@triton.jit
def centred(tensor, row, rows, centre, channel, C: tl.constexpr, BLOCK: tl.constexpr):
    tile = load(tensor + row * C, row < rows, channel, C, BLOCK).to(tl.float32)
    return tl.where(row[:, None] < rows, tile - centre[None, :], 0.0)


@triton.jit(do_not_specialize=["rows", "splits"])
def moments_kernel(
    tensor, sums, centre, rows, splits,
    C: tl.constexpr, BLOCK: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """A program owns a block of the covariance and a share of the rows.

    `sums` is [splits, C + 1, C]: the mean products about `centre`, and then the mean offset.
    """
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    split, pair = tl.program_id(0) % splits, tl.program_id(0) // splits
    left, right = pair // blocks * BLOCK, pair % blocks * BLOCK
    of_left = near_mean(tensor, rows, left, C, BLOCK)
    of_right = near_mean(tensor, rows, right, C, BLOCK)
    products = tl.full((BLOCK, BLOCK), 0.0, tl.float32)
    total = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    for start in steps(split.to(tl.int64) * ROWS, rows, splits * ROWS):
        row = start + tl.arange(0, ROWS)
        b = centred(tensor, row, rows, of_right, right, C, BLOCK)
        a = b if blocks == 1 else centred(tensor, row, rows, of_left, left, C, BLOCK)
        products = dot(tl.trans(a), b, products, PRODUCTS)
        total += b

    share = sums + split.to(tl.int64) * (C + 1) * C
    lefts, rights = left + tl.arange(0, BLOCK), right + tl.arange(0, BLOCK)
    store(share + lefts * C, lefts < C, right, C, products / rows)
    tl.store(share + C * C + rights, tl.sum(total, 0) / rows, (rights < C) & (left == 0))
    tl.store(centre + rights, of_right, (rights < C) & (left == 0) & (split == 0))


@triton.jit(do_not_specialize=["splits"])
def add_moments_kernel(
    sums, centre, mean, covariance, splits,
    C: tl.constexpr, LINES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Adds up the shares of `moments_kernel`, and moves the moments from `centre` to the mean.

    A program owns LINES × BLOCK of the covariance, and sums in that tensor's type.
    """
    TYPE: tl.constexpr = covariance.dtype.element_ty
    SHARES: tl.constexpr = 64 // LINES
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    left = tl.program_id(0) // blocks * LINES + tl.arange(0, LINES)[:, None]
    right = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    products = tl.zeros((LINES, BLOCK), TYPE)
    of_left, of_right = tl.zeros((LINES, 1), TYPE), tl.zeros((1, BLOCK), TYPE)
    for start in steps(0, splits, SHARES):
        split = start + tl.arange(0, SHARES)[:, None, None]
        share, live = sums + split.to(tl.int64) * (C + 1) * C, split < splits
        tile = tl.load(share + left * C + right, live & (left < C) & (right < C), other=0.0)
        products += tl.sum(tile.to(TYPE), 0)
        of_left += tl.sum(tl.load(share + C * C + left, live & (left < C), other=0.0).to(TYPE), 0)
        of_right += tl.sum(tl.load(share + C * C + right, live & (right < C), 0.0).to(TYPE), 0)
    tl.store(covariance + left * C + right, products - of_left * of_right, (left < C) & (right < C))
    first = (right < C) & (tl.program_id(0) < blocks)
    tl.store(mean + right, tl.load(centre + right, first) + of_right, first)


@triton.jit(do_not_specialize=["rows"])
def moments_bwd_kernel(
    tensor, carried, mean, slope, offset, out, rows,
    WIDTH: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr, PRODUCTS: tl.constexpr,
):  # fmt: skip
    """A program owns a tile of rows and a block of channels, whose groups have WIDTH each."""
    blocks: tl.constexpr = (C + BLOCK - 1) // BLOCK
    channel = tl.program_id(0) % blocks * BLOCK
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    acc = tl.full((ROWS, BLOCK), 0.0, tl.float32)
    last = tl.minimum(tl.cdiv(channel + BLOCK, WIDTH) * WIDTH, C)
    for start in steps(channel // WIDTH * WIDTH // BLOCK * BLOCK, last, BLOCK):
        centre, inner = channel_values(mean, start, C, BLOCK), start + tl.arange(0, BLOCK)
        slopes = load(slope + inner * C, inner < C, channel, C, BLOCK)
        acc = dot(centred(tensor, row, rows, centre, start, C, BLOCK), slopes, acc, PRODUCTS)
    acc += channel_values(offset, channel, C, BLOCK)[None, :]
    acc += load(carried + row * C, row < rows, channel, C, BLOCK)
    store(out + row * C, row < rows, channel, C, acc)


def _precision(rows: Tensor) -> str:
    """TF32 has at least the digits of a half type."""
    return "float32" if rows.element_size() == 4 else "tf32"


class AddMoments:
    """The mean and covariance of c channels, from a kernel's `sums` about its `centre`."""

    def __init__(self, c: int, dtype: torch.dtype, device: torch.device) -> None:
        # A narrow covariance has many shares to add, and a wide one few.
        lines, width = 1 if c <= CONFIG.width else 16, block(c, CONFIG.width)
        self.launch = Launch(add_moments_kernel, cdiv(c, lines) * cdiv(c, width), device)
        self.c, self.dtype, self.constants = c, dtype, (c, lines, width)

    def __call__(self, sums: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        mean = sums.new_empty(self.c, dtype=self.dtype)
        covariance = mean.new_empty((self.c, self.c))
        self.launch(sums, centre, mean, covariance, len(sums), *self.constants)
        return mean, covariance


class MomentsPlan(TritonPlan[Rows]):
    def __init__(self, x: Rows, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        (rows, c), tiling = x.rows.shape, tiling_of(x.rows)
        width = block(c, CONFIG.width)
        pairs = cdiv(c, width) ** 2
        splits = tiling.splits(2 * pairs, cdiv(rows, ROWS.value))
        self.launch = tiling.launch(moments_kernel, pairs * splits, x.rows)
        self.add = AddMoments(c, torch.float32, x.rows.device)
        self.shape, self.sizes = (splits, c + 1, c), (rows, splits, c, width, tiling.products)

    def forward(self, x: Rows) -> tuple[tuple[Tensor, Tensor], Saved]:
        sums = x.rows.new_empty(self.shape, dtype=torch.float32)
        centre = sums.new_empty(self.shape[-1])
        self.launch(x.rows, sums, centre, *self.sizes)
        return self.add(sums, centre), ()


class MomentsGradientPlan(TritonPlan[MomentsGradient]):
    def __init__(self, x: MomentsGradient, differentiated: bool) -> None:
        super().__init__(x, differentiated)
        tensor, group = x.inputs
        (rows, c), tiling = tensor.shape, tiling_of(tensor, _precision(tensor))
        width = block(c, CONFIG.width)
        programs = cdiv(rows, ROWS.value) * cdiv(c, width)
        self.launch = tiling.launch(moments_bwd_kernel, programs, tensor)
        self.sizes = rows, group, c, width, tiling.products

    def forward(self, x: MomentsGradient) -> tuple[Tensor, Saved]:
        out = torch.empty_like(x.carried)
        self.launch(x.inputs.rows, x.carried, x.mean, x.slope, x.offset, out, *self.sizes)
        return out, ()
