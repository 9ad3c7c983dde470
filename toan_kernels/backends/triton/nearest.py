"""Plans for `nearest`: which of the two searches a call takes, and with what tiles.

The tiles start from those that were fastest on an H100, and fit every supported GPU. No kernel is
compiled for a number of rows, keys or classes.
"""

import torch
import triton
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Saved
from toan_kernels.inputs import Search

from . import launch
from .launch import Launch, TritonPlan, cdiv
from .nearest_bounds import KEYS, nearest_bound_kernel, nearest_refine_kernel
from .nearest_bwd import NearestBackward
from .nearest_dot import nearest_dot_kernel
from .nearest_tiles import NearestSizes, nearest_prepare_kernel

MOST_K = 128  # `nearest_refine_kernel` ranks the best by comparing all pairs
MOST_CHANNELS = 2**14  # `nearest_prepare_kernel` holds a whole vector
MOST_VECTORS = 2**30  # rows or keys in an episode, which are counted in 32 bits
HELD_K = 8  # the most keys that `nearest_dot_kernel` keeps in registers
HELD_CHANNELS = 128  # and the widest queries that it loads only once
LONG_CLASS = 4096  # keys
MOST_BOUNDS = 2**24  # at a time, in 64 MiB, unless one tile of rows has more
ROWS = 128  # in a tile of a product

Operand = tuple[Tensor, Tensor | None, Tensor | None]  # with its units and its norms


def plan_nearest(x: Search, differentiated: bool) -> "NearestPlan | None":
    """None for a call beyond the kernels' limits."""
    (batch, queries, n, d), (_, supports, m, _) = x.query.shape, x.key.shape
    if x.k > MOST_K or d > MOST_CHANNELS or max(queries * n, supports * m) > MOST_VECTORS:
        return None
    # A program of the dot search walks through a whole class, so a few programs leave SMs idle.
    programs = batch * x.ways * cdiv(queries * n, ROWS)
    idle = programs < launch.describe(x.query.device).sms and supports * m > LONG_CLASS * x.ways
    if x.euclidean or x.k > HELD_K or idle:
        return BoundedSearch(x, differentiated)
    return DotSearch(x, differentiated)


class NearestPlan(TritonPlan[Search]):
    """What both searches share: their operands, their results and the backward pass."""

    def __init__(self, x: Search, differentiated: bool, sizes: NearestSizes, rows: int) -> None:
        """A program prepares at most `rows` vectors."""
        super().__init__(x, differentiated)
        (batch, queries, n, _), (_, supports, m, _) = x.query.shape, x.key.shape
        self.sizes = sizes
        self.shape = batch, queries, x.ways, n, x.k
        self.counts = queries * n, n, x.ways, supports * m, x.shots, m  # as the kernels take them
        self.vectors = batch * queries * n, batch * supports * m
        self.split = x.query.dtype == torch.float32
        self.copies = self.split or sizes.padded != sizes.d
        self.prepared_rows = max(1, min(rows, 4096 // triton.next_power_of_2(sizes.padded)))
        programs = sum(cdiv(count, self.prepared_rows) for count in self.vectors)
        self.prepare = Launch(nearest_prepare_kernel, programs, x.query.device)
        if differentiated:
            self.gradients = NearestBackward(x)

    def operands(self, x: Search, measured: bool) -> tuple[Operand, Operand]:
        """Of the query and of the key. A half type is its own operand, unless it needs padding."""
        if not (self.copies or measured):
            return (x.query, None, None), (x.key, None, None)
        width = self.sizes.parts * self.sizes.padded
        dtype = torch.float16 if self.split else x.query.dtype
        arguments, operands = [], []
        for tensor, count in zip((x.query, x.key), self.vectors, strict=True):
            copy = tensor.new_empty((count, width), dtype=dtype) if self.copies else None
            units = tensor.new_empty(count) if self.split else None
            norms = tensor.new_empty(count, dtype=torch.float32) if measured else None
            arguments += [tensor, copy, units, norms]
            operands.append((tensor if copy is None else copy, units, norms))
        self.prepare(*arguments, *self.vectors, self.prepared_rows, self.sizes)
        return operands[0], operands[1]

    def search(self, x: Search, values: Tensor, indices: Tensor) -> None:
        raise NotImplementedError

    def forward(self, x: Search) -> tuple[tuple[Tensor, Tensor], Saved]:
        values = x.query.new_empty(self.shape, dtype=torch.float32)
        indices = x.query.new_empty(self.shape, dtype=torch.int64)
        self.search(x, values, indices)
        return (values, indices), (indices,)

    def backward(self, x: Search, saved: Saved, grad: Tensor) -> Gradients:
        return self.gradients(x, saved[0], grad)


class DotSearch(NearestPlan):
    def __init__(self, x: Search, differentiated: bool) -> None:
        batch, queries, n, d = x.query.shape
        parts = 2 if x.query.dtype == torch.float32 else 1
        padded, width = (16 * cdiv(d, 16),) * 2 if d <= HELD_CHANNELS else _in_steps(d)
        super().__init__(x, differentiated, NearestSizes(d, padded, parts, width, x.k, False), 32)
        # Four warps have registers for ROWS rows only with short lists and narrow queries. Hopper's
        # tensor cores leave more, since they read the queries from shared memory.
        arch = launch.describe(x.query.device).arch
        widest = HELD_CHANNELS if parts == 1 else 96 if arch == 90 else 0
        self.rows = ROWS if x.k <= 4 and padded <= widest else ROWS // 2
        options = {"num_warps": 4, "num_stages": 2 if parts == 2 else 3}
        if d > HELD_CHANNELS:  # these tiles were not timed. They were chosen not to spill
            self.rows = ROWS if arch == 90 else ROWS // 2
            options |= {"num_warps": 8 if parts == 1 or arch in (90, 100) else 4, "maxnreg": 255}
        programs = batch * x.ways * cdiv(queries * n, self.rows)
        self.kernel = Launch(nearest_dot_kernel, programs, x.query.device, **options)

    def search(self, x: Search, values: Tensor, indices: Tensor) -> None:
        query, key = self.operands(x, measured=False)
        tensors = *query[:2], *key[:2], x.offsets, x.key_mask, values, indices
        self.kernel(*tensors, *self.counts, self.rows, self.sizes)


class BoundedSearch(NearestPlan):
    def __init__(self, x: Search, differentiated: bool) -> None:
        (batch, queries, n, d), (_, supports, m, _) = x.query.shape, x.key.shape
        (padded, width), device = _in_steps(d), x.query.device
        super().__init__(x, differentiated, NearestSizes(d, padded, 1, width, x.k, x.euclidean), 8)
        # The most that a product can be off, as a share of |q|·|k|. So that is also the most for
        # 2q·k − |q|² − |k|², as a share of |q|² + |k|². A float32 factor is rounded to 11 bits.
        self.slack = 2**-20 + d * 2**-22 + (2**-10 if self.split else 0)

        # A short class has small groups, which one warp scores without a barrier. In a long one,
        # an SM has room for four programs.
        if supports * m > LONG_CLASS * x.ways:
            self.group, self.window, options = 32, 2048, {"num_warps": 4, "maxnreg": 128}
        else:
            self.group, self.window, options = 8, 128, {"num_warps": 1}
        key_tiles, row_tiles = cdiv(supports * m, KEYS.value), cdiv(queries * n, ROWS)
        self.groups = key_tiles * KEYS.value // self.group
        passes = cdiv(row_tiles, max(1, MOST_BOUNDS // (batch * ROWS * self.groups)))
        self.held = min(queries * n, ROWS * cdiv(row_tiles, passes))  # rows in one pass
        self.rows = (
            32 if launch.describe(device).interpreted else 1
        )  # its time goes by the programs
        tiles = batch * key_tiles * cdiv(self.held, ROWS)
        owners = batch * x.ways * cdiv(self.held, self.rows)
        self.passes = {
            first: (
                Launch(nearest_bound_kernel, tiles, device, num_stages=3),
                Launch(nearest_refine_kernel, owners, device, num_stages=1, **options),
            )
            for first in range(0, queries * n, self.held)
        }

    def search(self, x: Search, values: Tensor, indices: Tensor) -> None:
        query, key = self.operands(x, measured=True)
        rows, _, _, keys, _, _ = self.counts
        bounds = values.new_empty((len(values), self.held, self.groups))
        for first, (bound, refine) in self.passes.items():
            bound(
                *query, *key, x.key_mask, bounds, first, self.held, rows, keys, self.groups,
                self.sizes.padded, self.slack, ROWS, self.group, self.sizes,
            )  # fmt: skip
            refine(
                x.query, x.key, x.offsets, x.key_mask, bounds, values, indices, first, self.held,
                *self.counts, self.groups, self.rows, self.group, self.window, self.sizes,
            )  # fmt: skip


def _in_steps(channels: int) -> tuple[int, int]:
    """For a product that loops over its channels: their padded number, and that of one step."""
    padded = 32 * cdiv(channels, 32)
    return padded, 32 if padded % 64 else 64
