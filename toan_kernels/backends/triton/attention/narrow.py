"""The launches of attention on maps of up to 128 channels, whose rows fit in registers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import Attention

from ..launch import Launch, Tiling, block, cdiv
from .episode import MOST_TERMS, Counts, counts_of, tiling_of, windows_of
from .layout import dense_mask
from .narrow_bwd import (
    SUM_BLOCK,
    TERMS,
    tomm_bwd_key_kernel,
    tomm_bwd_query_kernel,
    tomm_bwd_sum_kernel,
)
from .narrow_fwd import tomm_fwd_kernel
from .packing import Operands, Packing
from .results import DistanceTerms, Residuals

MOST_HALF_TERMS = 1 << 16  # as MOST_TERMS, for the half types
# In half types training stores each shot's result, which spares the backward pass two products of
# nine. With more shots than this, the memory matters more. The results are float32: what all keys
# have in common, as after a ReLU, would carry their rounding into dquery.
MOST_STORED_SHOTS = 5
WGMMA_ROWS = 64  # the key kernel's warps share its keys, and need so many
MOST_WAVES = 8
SHORTEST_RUN = 1024  # rows. With fewer, writing a program's share costs more than a full wave gains


def is_narrow(x: Attention) -> bool:
    return max(x.query.shape[-1], x.value.shape[-1]) <= tiling_of("tomm_fwd", x).config.width


def launch_with(
    tiling: Tiling, kernel: Any, programs: int, x: Attention, capped: bool = True
) -> Launch:
    config = tiling.config
    registers = config.registers if capped and config.registers else None
    options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": registers}
    return Launch(kernel, programs, x.query.device, **options)


def row_splits(owners: int, rows: int, tiling: Tiling, most_rows: int) -> int:
    """Among how many programs each of `owners` tiles of keys shares the rows: the fewest that fill
    whole waves of the GPU, to within an eighth."""
    slots = tiling.programs
    waves = cdiv(owners * cdiv(rows, most_rows), slots)
    most_waves = min(MOST_WAVES, owners * rows // (SHORTEST_RUN * slots))
    while waves * slots % owners > waves * slots // 8 and waves < most_waves:
        waves += 1
    return waves * slots // owners


class Window(NamedTuple):
    """The backward pass's launches for some of the rows."""

    counts: Counts
    padded_rows: int
    forward: Launch  # only for a distance
    query: Launch
    key: Launch
    sum: Launch
    support_blocks: tuple[int, int]  # of dkey and dvalue, which the last window adds up


class Narrow:
    """The passes of `tomm`, or of a `distance`, for the calls of one signature."""

    channel_blocks = 1

    def __init__(self, x: Attention, differentiated: bool, distance: bool) -> None:
        self.tilings = [tiling_of(f"tomm_{name}", x) for name in ("fwd", "bwd_query", "bwd_key")]
        forward, query, key = (tiling.config for tiling in self.tilings)
        N = counts_of(x)
        self.forward_tile = forward.rows, block(N.m, forward.keys)
        self.query_tile = query.rows, block(N.m, query.keys)
        self.key_tile = key.rows, block(max(N.m, WGMMA_ROWS), key.keys)
        row_multiple = max(forward.rows, query.rows, key.rows)
        self.packing = Packing(x, row_multiple, max(self.forward_tile[1], self.query_tile[1]))
        A = self.sizes = self.packing.sizes
        self.layout, self.counts, self.batch = self.packing.layout, N, len(x.query)

        self.distance, self.saves = distance, differentiated and not distance
        self.stores_results = A.parts == 1 and not A.joint and N.S <= MOST_STORED_SHOTS * N.C
        self.whole = self.forward_launch(x, self.packing.padded_rows)
        self.forward_arguments = *N, *self.forward_tile, A
        if differentiated:
            self.plan_backward(x)

    def forward_launch(self, x: Attention, padded_rows: int) -> Launch:
        programs = self.batch * self.counts.C * padded_rows // self.forward_tile[0]
        # The table's cap on registers is for the plain loop.
        capped = x.seed is None and not self.sizes.long
        return launch_with(self.tilings[0], tomm_fwd_kernel, programs, x, capped)

    def plan_backward(self, x: Attention) -> None:
        B, N, A, (_, query, key) = self.batch, self.counts, self.sizes, self.tilings
        most_terms = MOST_TERMS if A.parts == 2 else MOST_HALF_TERMS
        # What a row adds to the scratch: for its classes, its softmaxes, and the keys' shares.
        row_bytes = N.C * (2 * A.parts * A.padded_c + 4 * A.d) + N.S * 4 * TERMS.value
        row_bytes += cdiv(N.S * N.m * 4 * (A.d + A.c), most_terms)
        windows = windows_of(x, B * row_bytes, A.row_multiple, self.distance)

        owners = B * N.S * cdiv(N.m, self.key_tile[1])
        sizes = [window.size for window in windows]
        wanted = row_splits(owners, max(sizes), key, most_terms)
        self.splits = min(wanted, cdiv(min(sizes), self.key_tile[0]))  # no run may be empty

        self.windows = []
        for window in windows:
            padded_rows = cdiv(window.size, A.row_multiple) * A.row_multiple
            keys = N.S * N.m if window is windows[-1] else 0
            blocks = [cdiv(n, SUM_BLOCK.value) for n in (keys * A.d, keys * A.c, window.size * A.d)]
            query_programs = B * N.C * padded_rows // self.query_tile[0]
            launches = (
                self.forward_launch(x, padded_rows),
                launch_with(query, tomm_bwd_query_kernel, query_programs, x),
                launch_with(key, tomm_bwd_key_kernel, owners * self.splits, x),
                Launch(tomm_bwd_sum_kernel, B * sum(blocks), x.query.device),
            )
            self.windows.append(Window(window, padded_rows, *launches, (blocks[0], blocks[1])))

    def empty_saved(self, X: Operands, padded_rows: int) -> tuple[Tensor, Tensor | None]:
        """`attend`'s stats and results."""
        rows = self.batch * self.counts.S * padded_rows
        stats = X.queries.new_empty(2 * rows, dtype=torch.float32)
        return stats, stats.new_empty(rows * self.sizes.padded_c) if self.stores_results else None

    def forward(self, x: Attention, out: Tensor | None, Y: DistanceTerms | None) -> Saved:
        X = self.packing.pack(x)
        if not self.saves:
            self.whole(X, out, Y, None, None, *self.forward_arguments)
            return ()
        saved = self.empty_saved(X, self.packing.padded_rows)
        self.whole(X, out, Y, *saved, *self.forward_arguments)
        return X.queries, X.supports, X.units, X.biases, *saved

    def backward(
        self, x: Attention, saved: Saved, grad: Tensor | Residuals
    ) -> tuple[Tensor, Tensor, Tensor]:
        B, N, A = self.batch, self.counts, self.sizes
        if isinstance(grad, Residuals):
            X = self.packing.pack(self.layout.arrange(x))
        else:
            queries, supports, units, biases, *saved_by_rows = saved
            optional = x.offsets, dense_mask(x), x.seed
            X = Operands(queries, supports, units, biases, *optional, *self.packing.factors)

        def floats(count: int) -> Tensor:
            return x.query.new_empty(B * count, dtype=torch.float32)

        def add(window: Window) -> None:
            rows, counts = window.padded_rows, window.counts
            if isinstance(grad, Residuals):
                Y, (stats, results) = grad.empty(counts), self.empty_saved(X, rows)
                window.forward(X, None, Y, stats, results, *counts, *self.forward_tile, A)
                dout = grad.take(Y, counts)
            else:
                dout, (stats, results) = grad, saved_by_rows
            grads = X.queries.new_empty(B * N.C * rows * A.parts * A.padded_c)
            terms, query_shares = floats(N.S * TERMS.value * rows), floats(N.C * rows * A.d)
            whole = not self.distance
            window.query(
                X, dout, stats, results, grads, terms, query_shares, abs(x.scale),
                *counts, whole, *self.query_tile, A,
            )  # fmt: skip
            window.key(
                X, grads, stats, terms, *support_shares, x.scale,
                *counts, self.splits, counts.low > 0, whole, *self.key_tile, A,
            )  # fmt: skip
            window.sum(
                query_shares, *support_shares, dquery, dkey, dvalue,
                *counts, self.splits, *window.support_blocks, A,
            )  # fmt: skip

        dquery, dkey, dvalue = (t.new_empty(t.shape) for t in (x.query, x.key, x.value))
        support_shares = [floats(self.splits * N.S * N.m * width) for width in (A.d, A.c)]
        for window in self.windows:
            add(window)
        return dquery, dkey, dvalue
