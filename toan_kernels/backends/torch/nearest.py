"""`nearest` in PyTorch: a search by tiles without a graph, and a sparse backward pass.

Unlike the other ops of this back end, it is not differentiated by autograd. A CUDA graph can
capture it.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from toan_kernels.backends.plan import Gradients, Plan, Saved
from toan_kernels.backends.torch import nearest_scores
from toan_kernels.backends.torch.classes import classes_of, first_supports
from toan_kernels.backends.torch.nearest_scores import Scores
from toan_kernels.inputs import Search, at_least_float32, full_precision

# The most elements of any temporary tensor. Several exist at once, of up to 8 bytes an element.
CPU_ELEMENTS = 2**20
GPU_ELEMENTS = 2**24
STREAMED = 4  # times as many where a GPU only passes over float32 scores, and so holds no others
ALIGNED = 8  # elements, in multiples of which cuBLAS's fast kernels take a row of their result
TILE_ROWS = 256  # a product with fewer rows than this mostly waits for its keys to be read
# A group is neighbouring keys, whose highest score stands for them all in a first selection.
SMALLEST_GROUP, LARGEST_GROUP = 8, 32
FEW = 8  # up to this k, taking the maximum k times is faster than sorting
SORT_COST = 8  # temporary elements for each candidate that is sorted


class NearestPlan(Plan[Search]):
    backend = "torch"

    def forward(self, x: Search) -> tuple[tuple[Tensor, Tensor], Saved]:
        values, indices = nearest_forward(x)
        return (values, indices), (indices,)

    def backward(self, x: Search, saved: Saved, grad: Tensor) -> Gradients:
        return nearest_backward(x, saved[0], grad)


def nearest_forward(x: Search) -> tuple[Tensor, Tensor]:
    with torch.no_grad(), full_precision(x.query):
        if not x.euclidean:
            return _search(x, nearest_scores.dot_products(x.query))
        if x.query.is_mps:  # it has no float64
            return _search_by_distance(x, nearest_scores.distances_by_differences)
        # One key more shows whether the product can have confused the last with another.
        found = _search_by_distance(x._replace(k=x.k + 1), nearest_scores.distances_by_product)
        values, indices = (each[..., :-1].contiguous() for each in found)
        if not (x.query.is_cuda and torch.cuda.is_current_stream_capturing()):
            _search_again(x, _doubtful_rows(x, found[0]), values, indices)
        return values, indices


def nearest_backward(x: Search, indices: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """It touches only the keys that were found. Autograd can differentiate it in turn."""
    rows, keys, grad = x.query.flatten(0, 2), x.key.flatten(0, 2), grad.flatten()
    drows, dkeys = grad.new_zeros(rows.shape), grad.new_zeros(keys.shape)
    for part, row, key, found in _matches(x, indices):
        query_terms, key_terms = at_least_float32(rows[row]), at_least_float32(keys[key])
        if x.euclidean:
            # At a distance of 0, its square root sends back inf or NaN. As in cdist, that gives 0.
            differences = key_terms - query_terms
            apart = differences.square().sum(-1) != 0
            to_query = 2 * differences * grad[part].where(apart | grad[part].isfinite(), 0)[:, None]
            to_key = -to_query
        else:
            to_query, to_key = key_terms * grad[part, None], query_terms * grad[part, None]
        _add_rows(drows, row, to_query.where(found[:, None], 0))
        _add_rows(dkeys, key, to_key.where(found[:, None], 0))
    return drows.view(x.query.shape).to(x.query.dtype), dkeys.view(x.key.shape).to(x.key.dtype)


def _search(x: Search, score: Scores) -> tuple[Tensor, Tensor]:
    """For a few episodes and rows at a time.

    A *set* is the keys that are searched together: a class's, or with uneven shots a support's.
    """
    (batch, queries, n, d), supports = x.query.shape, x.key.shape[1]
    even = x.shots > 0 or x.ways in (1, supports)
    sets = x.ways if even else supports
    rows, keys = x.query.flatten(1, 2), x.key.reshape(batch, sets, -1, d)
    mask = None if x.key_mask is None else x.key_mask.reshape(keys.shape[:-1])

    room = _room(rows) * (STREAMED if _rows_innermost(x) and not x.euclidean else 1)
    tile_keys = max(1, room // max(min(rows.shape[1], TILE_ROWS), d))
    row_cost = max(min(tile_keys, keys.shape[1] * keys.shape[2]), d, SORT_COST * sets * x.k)
    tile_rows = room // row_cost // ALIGNED * ALIGNED or max(1, room // row_cost)
    episodes = max(1, room // max(rows.shape[1] * row_cost, keys[0].numel()))

    dtype = torch.promote_types(rows.dtype, torch.float32)
    values = rows.new_empty((batch, queries * n, x.ways, x.k), dtype=dtype)
    indices = torch.empty_like(values, dtype=torch.int64)
    for b in _slices(batch, episodes):
        for r in _slices(rows.shape[1], tile_rows):
            part_mask = None if mask is None else mask[b]
            found = _best_of_sets(x, score, rows[b, r], keys[b], part_mask, tile_keys)
            values[b, r], indices[b, r] = found if even else _best_of_classes(x, *found)
    indices.masked_fill_(values == -torch.inf, -1)
    values, indices = (t.unflatten(1, (queries, n)).transpose(2, 3) for t in (values, indices))
    return values.contiguous(), indices.contiguous()


def _best_of_sets(
    x: Search, score: Scores, rows: Tensor, keys: Tensor, mask: Tensor | None, tile_keys: int
) -> tuple[Tensor, Tensor]:
    """Rows [B, R, d] and keys [B, sets, L, d] → the k best scores and places, [B, R, sets, k]."""
    _, sets, length, _ = keys.shape
    all_scores, all_places = [], []
    for s in _slices(sets, max(1, tile_keys // length)):
        for part in _slices(length, tile_keys):
            part_mask = None if mask is None else mask[:, s, part]
            new_scores, new_places = _best_of_tile(x, score, rows, keys[:, s, part], part_mask)
            if part.start == 0:
                scores, places = new_scores, new_places
            else:  # the earlier keys come first, so they win a tie
                scores, order = _top(torch.cat([scores, new_scores], -1), x.k)
                places = torch.cat([places, new_places + part.start], -1).gather(-1, order)
        all_scores.append(scores)
        all_places.append(places)
    if len(all_scores) == 1:
        return scores, places
    return torch.cat(all_scores, 2), torch.cat(all_places, 2)


def _rows_innermost(x: Search) -> bool:
    """A GPU takes maxima fastest where neighbouring threads read neighbouring rows."""
    return not x.query.is_cpu and x.k <= FEW


def _best_of_tile(
    x: Search, score: Scores, rows: Tensor, keys: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As `_best_of_sets`, with all the scores at once."""
    if not _rows_innermost(x):
        scores = score(rows, keys.flatten(1, 2)).unflatten(2, keys.shape[1:3])
        if mask is not None:
            scores.masked_fill_(~mask[:, None], -torch.inf)
        return _top_of_many(scores, x.k)
    count = rows.shape[1]
    if count % ALIGNED:
        rows = F.pad(rows, (0, 0, 0, -count % ALIGNED))
    scores = score(keys.flatten(1, 2), rows).unflatten(1, keys.shape[1:3])
    if mask is not None:
        scores.masked_fill_(~mask[..., None], -torch.inf)
    best, places = _maxima(scores, x.k, axis=2)
    return best.movedim(3, 1)[:, :count], places.movedim(3, 1)[:, :count]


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
    return _maxima(scores, k, axis=-1)


def _maxima(scores: Tensor, k: int, axis: int) -> tuple[Tensor, Tensor]:
    """As `_top`, for a small k."""
    rounds = [scores.max(axis, keepdim=True)]
    while len(rounds) < k:
        scores.scatter_(axis, rounds[-1].indices, -torch.inf)
        rounds.append(scores.max(axis, keepdim=True))
    return torch.cat([r.values for r in rounds], axis), torch.cat([r.indices for r in rounds], axis)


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


def _search_by_distance(x: Search, score: Scores) -> tuple[Tensor, Tensor]:
    """The winners' distances are taken again from differences, which don't cancel near zero."""
    values, indices = _search(x, score)
    rows, keys = x.query.flatten(0, 2), x.key.flatten(0, 2)
    for part, row, key, found in _matches(x, indices):
        differences = at_least_float32(rows[row]) - at_least_float32(keys[key])
        values.view(-1)[part] = (-differences.square_().sum(-1)).where(found, -torch.inf)
    # Rounding can have swapped two distances that are all but equal.
    lists, places = values.view(-1, x.k), indices.view(-1, x.k)
    for part in _slices(len(lists), max(1, _room(lists) // (SORT_COST * x.k))):
        by_place = (places[part] % 2**62).argsort(-1)  # −1 comes last
        lists[part], order = lists[part].gather(-1, by_place).sort(descending=True, stable=True)
        places[part] = places[part].gather(-1, by_place.gather(-1, order))
    return values, indices


def _doubtful_rows(x: Search, values: Tensor) -> Tensor:
    """From the k + 1 best by a product: bool [B, P, n], where its noise may have lost a key.

    That takes a k-th and a next key that it can't tell apart, though the result's type could.
    """
    squares = torch.linalg.vector_norm(x.query, dim=-1, dtype=torch.float64).square()[:, :, None]
    last, following = values[..., -2], values[..., -1]
    noise = nearest_scores.noise(squares, last.double(), x.query.shape[-1])
    close = (last - following <= 4 * noise) & (noise > torch.finfo(values.dtype).eps * -last)
    return (close | (3 * squares).isinf()).any(2)


def _search_again(x: Search, doubtful: Tensor, values: Tensor, indices: Tensor) -> None:
    """Replaces those rows' results with exact ones. This waits for a GPU."""
    for b in doubtful.flatten(1).any(1).nonzero().flatten().tolist():
        query, position = doubtful[b].nonzero(as_tuple=True)
        few = x._replace(
            query=x.query[b, query, position][None, :, None],
            key=x.key[b, None],
            key_mask=None if x.key_mask is None else x.key_mask[b, None],
        )
        exact = _search_by_distance(few, nearest_scores.distances_by_differences)
        values[b, query, :, position], indices[b, query, :, position] = (
            t[0, :, :, 0] for t in exact
        )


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
