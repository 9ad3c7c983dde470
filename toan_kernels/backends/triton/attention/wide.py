"""The launches of attention on wide maps. Triton makes the weights and their gradient, and cuBLAS
the four other products, a window of rows at a time."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from toan_kernels.backends.plan import Saved
from toan_kernels.inputs import Attention, full_precision

from ..launch import MIN_WARPS, Launch, block, cdiv
from .episode import MOST_TERMS, Counts, counts_of, factors_of, tiling_of, windows_of
from .layout import Layout
from .results import DistanceTerms, Residuals
from .wide_kernels import (
    DEEP,
    FINISH_ROWS,
    STRIP,
    tomm_dlogits_kernel,
    tomm_finish_kernel,
    tomm_weights_kernel,
)
from .wide_operands import (
    BLOCK,
    KEY_MULTIPLE,
    Options,
    Sizes,
    tomm_lay_grad_kernel,
    tomm_lay_kernel,
)

LAY_ROWS, LAY_ELEMENTS = 16, 1 << 14  # the most that a program lays out
# Keys in a tile, for a kernel that keeps two tiles in registers or takes a softmax in several.
SHORT_KEYS = 128
MOST_GRADIENT_TERMS = 8 * MOST_TERMS  # gradients have ten times the results' bound
LONG_GROUP = 1024  # keys, where one support has too many for a product


def product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    with full_precision(left):
        if left.is_cpu:  # for the interpreter and the simulator: only a GPU takes `out_dtype`
            return torch.bmm(left.float(), right.float()).to(dtype)
        if dtype == left.dtype:
            return torch.bmm(left, right)
        return torch.bmm(left, right, out_dtype=dtype)


class Matrices(NamedTuple):
    """Rows of the queries [B, R], and of the padded keys and values [B, S, M]."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    query_units: Tensor | None
    key_units: Tensor | None
    fine_values: Tensor | None  # for a distance in float32


class Weights(NamedTuple):
    """A window's, as left factors."""

    all: Tensor | None  # None where dropout makes them needless
    kept: Tensor  # by dropout
    fine: Tensor | None  # of those kept


class Window(NamedTuple):
    counts: Counts
    weights: Launch
    weights_again: Launch  # in the backward pass, whose arguments differ, as do the next one's
    finish: Launch
    finish_again: Launch
    lay_grad: Launch
    dlogits: Launch


class SoftmaxKernel:
    """The tiles of a kernel whose programs own a tile of rows and a softmax."""

    def __init__(self, kernel: Any, x: Attention, N: Counts, channels: int) -> None:
        self.kernel, self.device = kernel, x.query.device
        config = tiling_of(kernel.__name__.removesuffix("_kernel"), x).config
        joint = x.joint and not x.shots
        short = min(config.keys, SHORT_KEYS)
        deep = x.query.dtype == torch.float32 and channels > DEEP.value
        one_tile = not joint and N.m <= (short if deep else config.keys)
        keys = block(N.m, config.keys if one_tile else short)
        if keys <= STRIP.value and config.warps > MIN_WARPS:
            self.rows, warps = config.rows // 2, config.warps // 2
        else:
            self.rows, warps = config.rows, config.warps
        self.width = config.width
        self.constants = one_tile, self.rows, keys, config.width
        self.options = {"num_warps": warps, "num_stages": config.stages}
        self.softmaxes = len(x.query) * (N.C if joint else N.S)

    def launch(self, rows: int) -> Launch:
        programs = self.softmaxes * cdiv(rows, self.rows)
        return Launch(self.kernel, programs, self.device, **self.options)


class Wide:
    """The passes of `tomm`, or of a `distance`, for the calls of one signature."""

    def __init__(self, x: Attention, differentiated: bool, distance: bool) -> None:
        N, d, c = counts_of(x), x.query.shape[-1], x.value.shape[-1]
        self.counts, self.batch, self.distance = N, len(x.query), distance
        self.layout, self.factors = Layout(x), factors_of(x)
        self.weights = SoftmaxKernel(tomm_weights_kernel, x, N, d)
        self.dlogits = SoftmaxKernel(tomm_dlogits_kernel, x, N, c)
        split = x.query.dtype == torch.float32
        padded_d, padded_c = (
            cdiv(channels, kernel.width) * kernel.width
            for channels, kernel in ((d, self.weights), (c, self.dlogits))
        )
        self.sizes = Sizes(
            d=d,
            c=c,
            padded_d=padded_d,
            padded_c=padded_c,
            parts=3 if split else 1,
            single=N.shots == 1,
            joint=x.joint and not x.shots,
            negate=x.scale < 0,
            lay_rows=min(LAY_ROWS, max(1, LAY_ELEMENTS // triton.next_power_of_2(padded_d))),
        )
        self.dtype = torch.bfloat16 if split else x.query.dtype  # of cuBLAS's factors
        self.channel_blocks = cdiv(c, BLOCK.value)
        self.plan_groups(split)
        self.plan_laying(x)
        self.plan_windows(x)
        # The backward pass makes the weights again if they exceed a window, or if dropout would
        # have it save two tensors of that size.
        self.saves = differentiated and not distance and len(self.windows) == 1 and x.seed is None

    def plan_groups(self, split: bool) -> None:
        """Sets M, a support's padded keys, and K, the keys in a group that one product sums over.

        A group is a class, and for dquery (`dlogits_K`) an episode. It is smaller where only the
        device knows a class's shots, and in float32 where the sums would be too long.
        """
        N = self.counts
        cut = split and N.m > MOST_TERMS
        multiple = LONG_GROUP if cut else KEY_MULTIPLE.value
        M = self.M = cdiv(N.m, multiple) * multiple
        if N.shots and not (split and N.shots * M > MOST_TERMS):
            self.K = N.shots * M
        else:
            self.K = LONG_GROUP if cut else M
        self.dlogits_K = self.K if split and N.S * M > MOST_GRADIENT_TERMS else N.S * M
        self.groups = self.batch * N.S * M // self.K

    def plan_laying(self, x: Attention) -> None:
        B, N, A = self.batch, self.counts, self.sizes

        def tiles(rows: int, channels: int) -> int:
            return cdiv(rows, A.lay_rows) * cdiv(channels, BLOCK.value)

        rows, keys = B * N.R, B * N.S * self.M
        self.right_tiles = tiles(rows, A.padded_d), tiles(keys, A.padded_d)
        self.tiles = [*self.right_tiles, tiles(keys, A.padded_c)]
        if A.parts > 1:  # a program takes whole rows, to find their units
            self.tiles[:2] = tiles(rows, 1), tiles(keys, 1)
        else:  # a tensor that is laid out already is read in place
            whole = x.key_mask is None and N.m == self.M
            fits = A.d == A.padded_d, whole and A.d == A.padded_d, whole and A.c == A.padded_c
            for i, channels_first in enumerate(self.layout.channels_first):
                if fits[i] and not channels_first:
                    self.tiles[i] = 0
        self.lay = Launch(tomm_lay_kernel, sum(self.tiles), x.query.device)
        self.lay_right = Launch(tomm_lay_kernel, sum(self.right_tiles), x.query.device)

    def plan_windows(self, x: Attention) -> None:
        B, N, A, device = self.batch, self.counts, self.sizes, x.query.device
        # What a row adds to the scratch: its weights and their gradient, and each group's product.
        factors = 2 + (x.seed is not None) + (self.distance and A.parts > 1)
        row_bytes = B * N.S * self.M * 2 * A.parts * factors
        row_bytes += self.groups * A.padded_c * (4 + 2 * A.parts)
        if self.dlogits_K != N.S * self.M:
            row_bytes += self.groups * A.padded_d * (4 + 2 * A.parts)
        # dkey and dvalue are sums over a window's rows, with each row's parts in turn.
        most_rows = MOST_GRADIENT_TERMS // 3 if A.parts > 1 else N.R
        tile_rows = max(self.weights.rows, self.dlogits.rows)
        self.windows = []
        for window in windows_of(x, row_bytes, tile_rows, self.distance, most_rows):
            finishing = B * N.C * cdiv(window.size, FINISH_ROWS.value) * self.channel_blocks
            laying = self.groups * cdiv(window.size, A.lay_rows) * cdiv(A.padded_c, BLOCK.value)
            launches = (
                *(self.weights.launch(window.size) for _ in range(2)),
                *(Launch(tomm_finish_kernel, finishing, device) for _ in range(2)),
                Launch(tomm_lay_grad_kernel, laying, device),
                self.dlogits.launch(window.size),
            )
            self.windows.append(Window(window, *launches))

    def matrices(self, x: Attention, X: Options) -> Matrices:
        B, N, A, new = self.batch, self.counts, self.sizes, x.query.new_empty
        rows, keys = B * N.R, B * N.S * self.M
        if A.parts > 1:
            laid = Matrices(
                new(rows * 2 * A.padded_d, dtype=torch.float16),
                new(keys * 2 * A.padded_d, dtype=torch.float16),
                new(keys * 3 * A.padded_c, dtype=torch.bfloat16),
                new(rows),
                new(keys),
                new(keys * 3 * A.padded_c, dtype=torch.bfloat16) if self.distance else None,
            )
        else:
            laid = Matrices(
                new(rows * A.padded_d) if self.tiles[0] else x.query,
                new(keys * A.padded_d) if self.tiles[1] else x.key,
                new(keys * A.padded_c) if self.tiles[2] else x.value,
                None,
                None,
                None,
            )
        if self.tiles != [0, 0, 0]:
            counts = *N, self.M, self.K, B, *self.tiles[:2]
            self.lay(X, x.query, x.key, x.value, *laid, *counts, *self.layout.channels_first, A)
        return laid

    def right_factors(self, x: Attention, X: Options) -> tuple[Tensor, Tensor]:
        """Float32 queries and keys as cuBLAS takes them."""
        B, N, A = self.batch, self.counts, self.sizes
        queries, keys = (
            x.query.new_empty(B * rows * 3 * A.padded_d, dtype=torch.bfloat16)
            for rows in (N.R, N.S * self.M)
        )
        self.lay_right(
            X, x.query, x.key, None, queries, keys, None, None, None, None,
            *N, self.M, self.dlogits_K, B, *self.right_tiles, *self.layout.channels_first, A,
        )  # fmt: skip
        return queries, keys

    def empty_left(self, like: Tensor, rows: int, K: int) -> Tensor:
        # Under a joint softmax no program owns a support that unchecked labels leave with no class.
        new = like.new_zeros if self.sizes.joint else like.new_empty
        return new((self.groups * self.K // K, rows, self.sizes.parts * K), dtype=self.dtype)

    def weigh(
        self, launch: Launch, X: Options, laid: Matrices, window: Counts, undropped: bool
    ) -> Weights:
        kept = self.empty_left(laid.values, window.size, self.K)
        weights = fine = None
        if laid.fine_values is not None:
            fine = self.empty_left(laid.values, window.size, self.K)
        if X.seed is None:
            weights = kept
        elif undropped:
            weights = self.empty_left(laid.values, window.size, self.K)
        launch(
            X, laid.queries, laid.keys, laid.query_units, laid.key_units,
            weights, None if X.seed is None else kept, fine,
            *window, self.M, self.K, self.sizes.padded_d, *self.weights.constants, self.sizes,
        )  # fmt: skip
        return Weights(weights, kept, fine)

    def attend(self, weights: Weights, laid: Matrices, dtype: torch.dtype) -> Tensor:
        """Each group's term of its class's prototypes."""
        shape = self.groups, -1, self.sizes.padded_c
        products = product(weights.kept, laid.values.view(shape), dtype)
        if weights.fine is not None and laid.fine_values is not None:
            products += product(weights.fine, laid.fine_values.view(shape), dtype)
        return products

    def forward(self, x: Attention, out: Tensor | None, Y: DistanceTerms | None) -> Saved:
        X = Options(x.offsets, x.key_mask, x.seed, *self.factors)
        laid = self.matrices(x, X)
        is_result = out is not None and self.groups == self.batch * self.counts.C
        dtype = x.query.dtype if is_result else torch.float32  # of the products
        for window in self.windows:
            weights = self.weigh(window.weights, X, laid, window.counts, undropped=False)
            products = self.attend(weights, laid, dtype)
            window.finish(X, out, Y, products, *window.counts, self.M, self.K, self.sizes)
            if self.saves:  # there is one window
                factors = () if self.sizes.parts > 1 else laid[:2]  # float32 lays these out anew
                return weights.kept, laid.values, *factors
            del weights, products  # the next window's take their place
        return ()

    def backward(
        self, x: Attention, saved: Saved, grad: Tensor | Residuals
    ) -> tuple[Tensor, Tensor, Tensor]:
        B, N, A, x = self.batch, self.counts, self.sizes, self.layout.arrange(x)
        X = Options(x.offsets, x.key_mask, x.seed, *self.factors)
        if self.saves:
            values, *factors = (tensor.contiguous() for tensor in saved[1:])
        else:
            laid = self.matrices(x, X)
            values, factors = laid.values, [laid.queries, laid.keys]
        queries, keys = self.right_factors(x, X) if A.parts > 1 else factors
        queries = queries.view(B, 1, N.R, A.parts * A.padded_d)
        keys = keys.view(-1, A.parts * self.dlogits_K, A.padded_d)
        sum_type = x.query.dtype if len(self.windows) == 1 else torch.float32

        def through(window: Window) -> tuple[Tensor, Tensor, Tensor]:
            """The window's rows of dquery, and its shares of dkey and dvalue."""
            counts, rows = window.counts, window.counts.size
            if self.saves:
                weights = Weights(saved[0], saved[0], None)
            else:
                weights = self.weigh(window.weights_again, X, laid, counts, undropped=True)
            if isinstance(grad, Residuals):
                Y, products = grad.empty(counts), self.attend(weights, laid, torch.float32)
                window.finish_again(X, None, Y, products, *counts, self.M, self.K, A)
                dout = grad.take(Y, counts)
            else:
                dout = grad
            grads = values.new_empty(self.groups, rows * A.parts, A.padded_c)
            window.lay_grad(X, dout, grads, *counts, self.M, self.K, not self.distance, A)
            dlogits = self.empty_left(values, rows, self.dlogits_K)
            window.dlogits(
                X, grads, values, weights.all, dlogits, x.scale,
                *counts, self.M, self.K, self.dlogits_K, A.padded_c, *self.dlogits.constants, A,
            )  # fmt: skip
            dquery = product(dlogits, keys, x.query.dtype)
            if len(dquery) > B:
                dquery = dquery.unflatten(0, (B, -1)).sum(1)
            own = queries.narrow(2, counts.low, rows).expand(-1, len(dlogits) // B, -1, -1)
            own = own.reshape(len(dlogits), rows * A.parts, A.padded_d)
            # [rows, parts · K] is also [rows · parts, K], so a left factor serves on either axis.
            dkey = product(dlogits.view(len(dlogits), -1, self.dlogits_K).mT, own, sum_type)
            kept = weights.kept.view(self.groups, -1, self.K)
            return dquery, dkey, product(kept.mT, grads, sum_type)

        dquery, dkey, dvalue = through(self.windows[0])
        pieces = [dquery]
        for window in self.windows[1:]:
            dquery, key_share, value_share = through(window)
            pieces.append(dquery)
            dkey += key_share
            dvalue += value_share
        dquery = torch.cat(pieces, 1) if len(pieces) > 1 else dquery
        return (
            unpadded(dquery, x.query, N.R),
            unpadded(dkey, x.key, N.m, self.M),
            unpadded(dvalue, x.value, N.m, self.M),
        )


def unpadded(gradient: Tensor, like: Tensor, positions: int, padded: int | None = None) -> Tensor:
    """The gradient of `like`, from one that has `padded` rows for every so many positions."""
    rows = gradient.view(-1, padded or positions, gradient.shape[-1])
    rows = rows[:, :positions, : like.shape[-1]]
    return rows.to(like.dtype).contiguous().view(like.shape)
