"""`nearest` as fast as PyTorch runs it: a search without a graph, in tiles that stay in cache, and
a sparse backward pass.

R is all the queries' positions together, C the classes and m a class's keys. A tile's keys form G
runs of g keys each: a run is a whole class, or an equal part of a class that is too large.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.speed.baselines.best_ops import product
from benchmarks.speed.baselines.variant import Variant, maybe_compiled

# Each way to select takes scores [G, g, rows] and returns the k best of each run, with their
# places in the run, both [G, k, rows].
Select = Callable[[Tensor, int], tuple[Tensor, Tensor]]

# Products for a GPU, where cuBLAS's fast kernels want rows in eights. One gives float32 for halves.
WIDE = "aligned-float32"
ALIGNED = "aligned", WIDE


def divisors(count: int) -> list[int]:
    return [size for size in range(1, count + 1) if count % size == 0]


def _topk(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return scores.max(1, keepdim=True) if k == 1 else scores.topk(k, 1)


def _rounds(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The maximum k times, which on a GPU is many times as fast as `topk`."""
    rounds = [scores.max(1, keepdim=True)]
    while len(rounds) < k:
        scores.scatter_(1, rounds[-1].indices, -torch.inf)
        rounds.append(scores.max(1, keepdim=True))
    return torch.cat([r.values for r in rounds], 1), torch.cat([r.indices for r in rounds], 1)


def _blocks(scores: Tensor, k: int, size: int) -> tuple[Tensor, Tensor]:
    """The k best keys lie in the k blocks with the highest maxima. `amax` is vectorised, and
    `topk`, which isn't, then has few scores to look at."""
    blocks = scores.unflatten(1, (-1, size))
    chosen = _topk(blocks.amax(2), k)[1]
    candidates = blocks.gather(1, chosen[:, :, None].expand(-1, -1, size, -1))
    values, places = _topk(candidates.flatten(1, 2), k)
    return values, chosen.gather(1, places // size) * size + places % size


def _merge(a: list[Tensor], b: list[Tensor], k: int) -> list[Tensor]:
    """The k largest of two descending lists, elementwise, by minima and maxima alone."""
    merged = []
    for rank in range(min(k, len(a) + len(b))):
        # The best rank + 1 all come from one list, or i + 1 come from `a` and the rest from `b`.
        terms = [side[rank] for side in (a, b) if rank < len(side)]
        for i in range(min(rank, len(a))):
            if rank - 1 - i < len(b):
                terms.append(torch.minimum(a[i], b[rank - 1 - i]))
        best = terms[0]
        for term in terms[1:]:
            best = torch.maximum(best, term)
        merged.append(best)
    return merged


def tournament(scores: Tensor, k: int) -> Tensor:
    """The k best values of each run, by merging its halves. It is slow unless compiled."""
    best, odd_ones = [scores], []
    while (length := best[0].shape[1]) > 1:
        half = length // 2
        if length % 2:
            odd_ones.append([x[:, -1:] for x in best])
        best = _merge([x[:, :half] for x in best], [x[:, half : 2 * half] for x in best], k)
    for odd_one in odd_ones:
        best = _merge(best, odd_one, k)
    return torch.cat(best, 1)


PLACE_BITS = 29  # the low bits of a float64 that no float32 uses


def _tournament_with_places(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Each score goes through the tournament as a float64 that has its place in the low bits."""
    places = torch.arange(scores.shape[1], device=scores.device)[:, None]
    tagged = (scores.double().view(torch.int64) + places).view(torch.float64)
    best = tournament(tagged, k).view(torch.int64)
    places = best % 2**PLACE_BITS
    return (best - places).view(torch.float64).float(), places


def _selection(variant: Variant, run: int, k: int) -> Select:
    if variant.select == "tournament":
        return _tournament_with_places
    if variant.select == "blocks":
        # The two calls of topk see run / size and k * size scores.
        sizes = [size for size in divisors(run) if run // size >= k]
        return partial(_blocks, size=min(sizes, key=lambda size: run // size + k * size))
    return _rounds if variant.select == "rounds" else _topk


def _scores(variant: Variant, keys: Tensor, rows: Tensor) -> Tensor:
    """[G, g, d], [rows, d] -> [G, g, rows], laid out as the way to select reads it fastest."""
    flat = keys.flatten(0, 1)
    if variant.product in ALIGNED:  # the rows that are added get scores too
        padded = F.pad(rows, (0, 0, 0, -len(rows) % 8))
        wide: dict[str, Any] = {"out_dtype": torch.float32} if variant.product == WIDE else {}
        scores = torch.mm(flat, padded.T, **wide)
    elif variant.select == "topk":
        scores = product(variant, rows, flat).T
    else:
        scores = product(variant, flat, rows)
    return scores.unflatten(0, keys.shape[:2])


def searcher(
    variant: Variant, class_size: int, k: int, *, euclidean: bool = False, indices: bool = True
) -> Callable[[Tensor, Tensor], tuple[Tensor, ...]]:
    """A function from rows [R, d] and keys [C, m, d] to values and, if asked for, indices, both
    [C, k, R]."""
    run = min(class_size, variant.keys or class_size)
    selection = _selection(variant, run, k)

    def select(scores: Tensor, half_norms: Tensor | None) -> tuple[Tensor, ...]:
        if half_norms is not None:  # -|q - k|² = 2 (q·k - |k|² / 2) - |q|²
            compiling = torch.compiler.is_compiling()
            scores = scores - half_norms if compiling else scores.sub_(half_norms)
        if indices:
            return selection(scores, k)
        if variant.select == "topk":
            return (scores.topk(k, 1, sorted=False).values,)
        if variant.select == "tournament":
            return (tournament(scores, k),)
        return selection(scores, k)[:1]

    select_ = maybe_compiled(select, variant.compiled)

    def search(rows: Tensor, keys: Tensor) -> tuple[Tensor, ...]:
        runs = keys.view(-1, run, keys.shape[-1])
        columns = []
        for tile in runs.split(variant.keys // run if variant.keys else len(runs)):
            half_norms = tile.norm(dim=-1, keepdim=True).square() / 2 if euclidean else None
            parts = rows.split(variant.rows or len(rows))
            found = [
                [x[..., : len(part)] for x in select_(_scores(variant, tile, part), half_norms)]
                for part in parts
            ]
            columns.append([torch.cat(each, 2) for each in zip(*found, strict=True)])
        values, *places = (torch.cat(each) for each in zip(*columns, strict=True))
        if run < class_size:
            values, winners = _topk(values.view(len(keys), -1, len(rows)), k)
            places = [
                winners // k * run + place.view(len(keys), -1, len(rows)).gather(1, winners)
                for place in places
            ]
        values = values.float()
        if euclidean:
            values = 2 * values - rows.float().square().sum(1)
        return values, *places

    return search


# Each form of the backward pass takes rows [R, d], all the keys [C * m, d], and the numbers of the
# chosen keys with their values' gradients, both [R, C * k]. It returns the first two's gradients.


def _bags(
    rows: Tensor, keys: Tensor, chosen: Tensor, grad: Tensor, euclidean: bool
) -> tuple[Tensor, Tensor]:
    """`embedding_bag` sums weighted vectors without writing them. For the keys' gradients, the
    matches are sorted by key."""
    grad = 2 * grad if euclidean else grad
    d_rows = F.embedding_bag(chosen, keys, mode="sum", per_sample_weights=grad)
    by_key, order = chosen.flatten().int().sort()
    starts = torch.searchsorted(by_key, torch.arange(len(keys), device=keys.device).int())
    weights = grad.flatten()[order]
    matched = order // chosen.shape[1]
    d_keys = F.embedding_bag(matched, rows, starts, mode="sum", per_sample_weights=weights)
    if euclidean:
        d_rows.addcmul_(rows, grad.sum(1, keepdim=True), value=-1)
        totals = grad.new_zeros(len(keys)).index_add_(0, by_key, weights)
        d_keys.addcmul_(keys, totals[:, None], value=-1)
    return d_rows, d_keys


def _scatter(
    rows: Tensor, keys: Tensor, chosen: Tensor, grad: Tensor, euclidean: bool
) -> tuple[Tensor, Tensor]:
    """Gather and `index_add`. Compiled, neither writes the matched vectors."""
    matched, weights = F.embedding(chosen, keys), grad[..., None].float()
    if euclidean:
        to_keys = 2 * weights * (rows[:, None] - matched)
        d_rows = -to_keys.sum(1)
    else:
        to_keys, d_rows = weights * rows[:, None], (weights * matched).sum(1)
    d_keys = torch.zeros_like(keys, dtype=torch.float32)
    d_keys.index_add_(0, chosen.flatten(), to_keys.flatten(0, 1))
    return d_rows.to(rows.dtype), d_keys.to(keys.dtype)


class _SparseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, keys: Tensor, search: Any, gradients: Any) -> Any:
        values, indices = search(rows, keys)
        ctx.save_for_backward(rows, keys, indices)
        ctx.mark_non_differentiable(indices)
        ctx.set_materialize_grads(False)
        ctx.gradients = gradients
        return values, indices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> Any:
        rows, keys, indices = ctx.saved_tensors
        first_keys = torch.arange(len(keys), device=keys.device) * keys.shape[1]
        chosen = (indices + first_keys[:, None, None]).flatten(0, 1).T.contiguous()
        grad = grad.flatten(0, 1).T.to(rows.dtype).contiguous()
        d_rows, d_keys = ctx.gradients(rows, keys.flatten(0, 1), chosen, grad)
        return d_rows, d_keys.view_as(keys), None, None


def nearest(
    variant: Variant, class_size: int, k: int, euclidean: bool
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """A function from query [P, n, d] and key [C, K, m, d] to values and indices [P, C, n, k]."""
    search = searcher(variant, class_size, k, euclidean=euclidean)
    if variant.gradient == "bags":
        gradients = partial(_bags, euclidean=euclidean)
    else:
        gradients = partial(maybe_compiled(_scatter, variant.compiled), euclidean=euclidean)

    def run(query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        found = _SparseBackward.apply(query.flatten(0, 1), key.flatten(1, 2), search, gradients)
        values, indices = (x.unflatten(2, query.shape[:2]).permute(2, 0, 3, 1) for x in found)
        return values, indices

    return run
