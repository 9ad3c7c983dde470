"""`nearest` in PyTorch: a search by tiles without a graph, and a sparse backward pass.

Unlike the other ops of this back end, it has the kernels' two functions, and is not differentiated
by autograd. Nothing here reads a tensor on the host, so a CUDA graph can capture it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Plan, Saved
from toan_kernels.backends.torch.classes import classes_of, first_supports
from toan_kernels.inputs import Search, at_least_float32, full_precision

# The most elements of any temporary tensor. Several exist at once, of up to 8 bytes an element.
CPU_ELEMENTS = 2**20
GPU_ELEMENTS = 2**21
TILE_ROWS = 256  # a product with fewer rows than this mostly waits for its keys to be read
# A group is neighbouring keys, whose highest score stands for them all in a first selection.
SMALLEST_GROUP, LARGEST_GROUP = 8, 32
FEW = 8  # up to this k, taking the maximum k times is faster than sorting
NOISE = 2**-48  # a squared distance below this share of |q|² is lost in the rounding of float64
SORT_COST = 8  # temporary elements for each candidate that is sorted


class NearestPlan(Plan[Search]):
    backend = "torch"

    def forward(self, x: Search) -> tuple[tuple[Tensor, Tensor], Saved]:
        values, indices = nearest_forward(x)
        return (values, indices), (indices,)

    def backward(self, x: Search, saved: Saved, grad: Tensor) -> Gradients:
        return nearest_backward(x, saved[0], grad)


def nearest_forward(x: Search) -> tuple[Tensor, Tensor]:
    (batch, queries, n, _), like = x.query.shape, x.query
    shape = batch, queries, x.ways, n, x.k
    with torch.no_grad(), full_precision(like):
        indices = like.new_empty(shape, dtype=torch.int64)
        values = like.new_empty(shape, dtype=torch.promote_types(like.dtype, torch.float32))
        _search(x, values, indices)
        if x.euclidean:
            _measure_again(x, values, indices)
    return values, indices


def nearest_backward(x: Search, indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """It touches only the keys that were found. Autograd can differentiate it in turn."""
    rows, keys, grad = x.query.flatten(0, 2), x.key.flatten(0, 2), grad.flatten()
    drows, dkeys = grad.new_zeros(rows.shape), grad.new_zeros(keys.shape)
    for part, row, key, found in _matches(x, indices):
        query_terms, key_terms = at_least_float32(rows[row]), at_least_float32(keys[key])
        if x.euclidean:
            to_query = 2 * (key_terms - query_terms) * grad[part, None]
            to_key = -to_query
        else:
            to_query, to_key = key_terms * grad[part, None], query_terms * grad[part, None]
        _add_rows(drows, row, to_query.where(found[:, None], 0))
        _add_rows(dkeys, key, to_key.where(found[:, None], 0))
    return drows.view(x.query.shape).to(x.query.dtype), dkeys.view(x.key.shape).to(x.key.dtype)


def _search(x: Search, values: Tensor, indices: Tensor) -> None:
    """Fills in the results, for a few episodes and rows at a time.

    A *set* is the keys that are searched together: a class's, or with uneven shots a support's.
    """
    (batch, _, n, d), supports = x.query.shape, x.key.shape[1]
    even = x.shots > 0 or x.ways in (1, supports)
    sets = x.ways if even else supports
    rows, keys = x.query.flatten(1, 2), x.key.reshape(batch, sets, -1, d)
    mask = None if x.key_mask is None else x.key_mask.reshape(keys.shape[:-1])

    room = _room(rows)
    tile_keys = max(1, room // max(min(rows.shape[1], TILE_ROWS), d))
    row_cost = max(min(tile_keys, keys.shape[1] * keys.shape[2]), d, SORT_COST * sets * x.k)
    tile_rows = max(1, room // row_cost)
    episodes = max(1, room // max(rows.shape[1] * row_cost, keys[0].numel()))
    for b in _slices(batch, episodes):
        for r in _slices(rows.shape[1], tile_rows):
            part_mask = None if mask is None else mask[b]
            scores, places = _best_of_sets(x, rows[b, r], keys[b], part_mask, tile_keys)
            if not even:
                scores, places = _best_of_classes(x, scores, places)
            places = places.masked_fill(scores == -torch.inf, -1)
            row = torch.arange(r.start, r.stop, device=rows.device)
            # Two index tensors with a slice between them put their axis first: [rows, B, C, k].
            values[b, row // n, :, row % n] = scores.transpose(0, 1).to(values.dtype)
            indices[b, row // n, :, row % n] = places.transpose(0, 1)


def _best_of_sets(
    x: Search, rows: Tensor, keys: Tensor, mask: Tensor | None, tile_keys: int
) -> tuple[Tensor, Tensor]:
    """Rows [B, R, d] and keys [B, sets, L, d] → the k best scores and places, [B, R, sets, k]."""
    _, sets, length, _ = keys.shape
    all_scores, all_places = [], []
    for s in _slices(sets, max(1, tile_keys // length)):
        for part in _slices(length, tile_keys):
            tile = _scores(rows, keys[:, s, part], x.euclidean)
            if mask is not None:
                tile.masked_fill_(~mask[:, None, s, part], -torch.inf)
            new_scores, new_places = _top_of_many(tile, x.k)
            if part.start == 0:
                scores, places = new_scores, new_places
            else:  # the earlier keys come first, so they win a tie
                scores, order = _top(torch.cat([scores, new_scores], -1), x.k)
                places = torch.cat([places, new_places + part.start], -1).gather(-1, order)
        all_scores.append(scores)
        all_places.append(places)
    return torch.cat(all_scores, 2), torch.cat(all_places, 2)


def _scores(rows: Tensor, keys: Tensor, euclidean: bool) -> Tensor:
    """[B, R, d] and [B, sets, L, d] → [B, R, sets, L]."""
    rows, flat = at_least_float32(rows), at_least_float32(keys.flatten(1, 2))
    if not euclidean:
        scores = rows @ flat.mT
    elif rows.is_mps:  # it has no float64
        scores = -torch.cdist(rows, flat, compute_mode="donot_use_mm_for_euclid_dist").square()
    else:
        scores = _negative_distances(rows.double(), flat.double()).to(rows.dtype)
    return scores.unflatten(2, keys.shape[1:3])


def _negative_distances(rows: Tensor, keys: Tensor) -> Tensor:
    """2 q·k − |q|² − |k|², in float64.

    In float32 the terms would cancel, and of several keys close to a query any might win. Copies
    of a key can differ in their last bits here, and tie again once the caller has rounded them.
    """
    row_norms = torch.linalg.vecdot(rows, rows)[:, :, None]
    key_norms = torch.linalg.vecdot(keys, keys)[:, None]
    scores = torch.baddbmm(key_norms, rows, keys.mT, beta=-1, alpha=2).sub_(row_norms)
    return scores.clamp_max_(-NOISE * row_norms)  # so that copies of the query itself tie


def _top_of_many(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `_top`, but faster on long rows: the k best keys lie in the k best groups."""
    length = scores.shape[-1]
    group = min(length // (4 * k), LARGEST_GROUP)  # so at most a quarter of the keys are read twice
    if group < SMALLEST_GROUP:
        return _top(scores, k)
    whole = length - length % group
    highest = scores[..., :whole].unflatten(-1, (-1, group)).amax(-1)
    best, groups = _top(highest, k)
    groups, order = groups.sort(-1)
    # Where fewer than k groups have a key left, `_top` may name a group twice.
    unused = (best == -torch.inf).gather(-1, order).repeat_interleave(group, -1)
    members = (groups[..., None] * group + torch.arange(group, device=scores.device)).flatten(-2)
    rest = torch.arange(whole, length, device=scores.device).expand(*scores.shape[:-1], -1)
    candidates = scores.gather(-1, members).masked_fill_(unused, -torch.inf)
    best, order = _top(torch.cat([candidates, scores[..., whole:]], -1), k)
    return best, torch.cat([members, rest], -1).gather(-1, order)


def _top(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """As `topk`, but a tie goes to the lowest place. It overwrites `scores`.

    Where a result is −inf, its place is within the row, but otherwise meaningless.
    """
    if k > FEW:
        best, places = scores.sort(dim=-1, descending=True, stable=True)
        missing = (0, max(0, k - scores.shape[-1]))
        return F.pad(best[..., :k], missing, value=-torch.inf), F.pad(places[..., :k], missing)
    rounds = [scores.max(-1, keepdim=True)]
    while len(rounds) < k:
        scores.scatter_(-1, rounds[-1].indices, -torch.inf)
        rounds.append(scores.max(-1, keepdim=True))
    return torch.cat([r.values for r in rounds], -1), torch.cat([r.indices for r in rounds], -1)


def _best_of_classes(x: Search, scores: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """Each support's k best [B, R, S, k] → each class's [B, R, C, k]."""
    assert x.offsets is not None
    (_, supports, m, _), classes, offsets = x.key.shape, classes_of(x), x.offsets.long()
    shots = torch.arange(supports, device=scores.device) - offsets[classes]
    places = (places + shots[:, None] * m).flatten(2)
    # Sorted by score and then, stably, by class, a class's k best come first in its run.
    scores, by_score = scores.flatten(2).sort(dim=-1, descending=True, stable=True)
    by_class = classes[by_score // x.k].argsort(dim=-1, stable=True)
    firsts = offsets[:-1, None].clamp_max(supports - 1) * x.k
    best = by_class[..., (firsts + torch.arange(x.k, device=scores.device)).flatten()]
    scores, places = scores.gather(-1, best), places.gather(-1, by_score.gather(-1, best))
    return scores.unflatten(2, (x.ways, x.k)), places.unflatten(2, (x.ways, x.k))


def _measure_again(x: Search, values: Tensor, indices: Tensor) -> None:
    """Takes the winners' distances from their differences, which don't cancel near zero."""
    rows, keys = x.query.flatten(0, 2), x.key.flatten(0, 2)
    for part, row, key, found in _matches(x, indices):
        differences = at_least_float32(rows[row]) - at_least_float32(keys[key])
        values.view(-1)[part] = (-differences.square_().sum(-1)).where(found, -torch.inf)
    if x.k == 1:
        return
    # Rounding can swap two distances that are all but equal.
    values, indices = values.view(-1, x.k), indices.view(-1, x.k)
    for part in _slices(len(values), max(1, _room(values) // (SORT_COST * x.k))):
        ascending, order = indices[part].sort(-1)
        scores = values[part].gather(-1, order)
        values[part], order = scores.sort(dim=-1, descending=True, stable=True)
        indices[part] = ascending.gather(-1, order)


def _matches(x: Search, indices: Tensor) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """The flattened results, a part at a time.

    Yields the part, the rows of the flattened query and key that each of its results joins, and
    whether a key was found at all.
    """
    (_, queries, n, d), (_, supports, m, _) = x.query.shape, x.key.shape
    indices = indices.flatten()
    for part in _slices(len(indices), max(1, _room(indices) // max(2 * d, SORT_COST))):
        result = torch.arange(part.start, part.stop, device=indices.device) // x.k
        position, pair = result % n, result // n
        way, query = pair % x.ways, pair // x.ways  # queries are counted through all episodes
        # Under graph capture labels are unchecked, and a bad one must not index out of bounds.
        in_episode = (first_supports(x, way) * m + indices[part]).clamp(0, supports * m - 1)
        key = query // queries * supports * m + in_episode
        yield part, query * n + position, key, indices[part] >= 0


def _add_rows(sums: Tensor, rows: Tensor, terms: Tensor) -> None:
    """`sums[rows] += terms`, by whichever function adds in a fixed order on this device."""
    if sums.is_cuda:
        sums.index_put_((rows,), terms, accumulate=True)
    else:
        sums.index_add_(0, rows, terms)


def _room(like: Tensor) -> int:
    return CPU_ELEMENTS if like.is_cpu else GPU_ELEMENTS


def _slices(count: int, size: int) -> Iterator[slice]:
    return (slice(start, min(start + size, count)) for start in range(0, count, size))
