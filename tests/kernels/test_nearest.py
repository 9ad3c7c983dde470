"""`nearest`: the right keys in the right order, their scores and their gradients."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

import toan_kernels as tk
from toan_kernels.backends import reference
from toan_kernels.backends.torch import nearest as torch_nearest
from toan_kernels.backends.torch import nearest_backward, nearest_forward
from toan_kernels.inputs import Search

from .accuracy import (
    Target,
    assert_same_bits,
    assert_within_bounds,
    check,
    differentiate,
    relative_error,
)
from .cases import Case
from .conftest import DEVICE
from .tf32 import ProductsInTf32

metrics = pytest.mark.parametrize("metric", ["dot", "euclidean"])
UNEVEN = dict(labels=(2, 0, 2, 1, 2, 0), ways=3)
ONE_PAIR = dict(queries=1, ways=1, shots=1)
SHAPES = {
    "k=1": dict(k=1),
    "k=3": dict(shots=3, queries=3),
    "k=8": dict(k=8, key_size=(9, 9), **ONE_PAIR),
    "k=40": dict(k=40, size=(2, 3), key_size=(7, 7), **ONE_PAIR),
    "one-key-a-class": dict(k=1, key_size=(1, 1), shots=1, ways=7),
    "labels": UNEVEN,
    "labels-of-one-shot": dict(labels=(1, 2, 0), ways=3),
    "leading-axes-labels-mask": dict(lead=(2, 2), queries=1, mask=True, **UNEVEN),
    "mask": dict(mask=True, shots=1, ways=3),
    "more-than-the-keys": dict(k=5, key_size=(1, 2), mask=True),
    "more-than-a-shot's-keys": dict(k=10, key_size=(1, 4), **UNEVEN),
    "one-position": dict(size=(1, 1), key_size=(1, 1), queries=5, shots=4),
    "7x9-on-21x21": dict(size=(7, 9), key_size=(21, 21), **ONE_PAIR),
    "21x21-on-3x3": dict(size=(21, 21), key_size=(3, 3), **ONE_PAIR),
    "many-keys": dict(size=(1, 3), key_size=(54, 54), mask=True, queries=1, ways=1),
    **{
        f"{d}-channels": dict(key_channels=d, size=(2, 3), **ONE_PAIR) for d in (1, 3, 48, 150, 640)
    },
}


def nearest(target, query, key, **options):
    """On tokens, with the results back on the CPU."""
    query, key = (x.to(target.device, target.dtype) for x in (query, key))
    options = {n: x.to(target.device) if torch.is_tensor(x) else x for n, x in options.items()}
    found = tk.nearest(query, key, layout="tokens", backend=target.backend, **options)
    return tk.Nearest(*(x.cpu() for x in found))


def by_sorting(query, keys, k, metric):
    """One row's matches in a list of keys, where None is a masked key. In plain Python."""

    def score(key):
        pairs = list(zip(query.tolist(), key.tolist(), strict=True))
        return sum(a * b if metric == "dot" else -((a - b) ** 2) for a, b in pairs)

    ranked = sorted((-score(key), index) for index, key in enumerate(keys) if key is not None)
    return [(-cost, index) for cost, index in [*ranked, *[(np.inf, -1)] * k][:k]]


@metrics
def test_the_reference_is_a_sort_of_each_classs_keys(metric):
    query, key = torch.randint(-2, 3, (2, 3, 4)).double(), torch.randint(-2, 3, (5, 2, 4)).double()
    labels, mask = torch.tensor([1, 0, 1, 2, 1]), torch.rand(5, 2) < 0.8
    options = dict(layout="tokens", labels=labels, key_mask=mask, backend="reference")
    values, indices = tk.nearest(query, key, k=3, metric=metric, **options)
    for p, t, i in np.ndindex(2, 3, 3):
        pairs = zip(key[labels == t].flatten(0, 1), mask[labels == t].flatten(), strict=True)
        expected = by_sorting(query[p, i], [x if on else None for x, on in pairs], 3, metric)
        assert (
            list(zip(values[p, t, i].tolist(), indices[p, t, i].tolist(), strict=True)) == expected
        )


@metrics
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_values_indices_and_gradients(target, metric, shape):
    check_indices_too(target, Case("nearest", metric=metric, **shape))


def check_indices_too(target, case):
    """The inputs lie on a grid, so every score is exact in every type, and ties are common."""
    many_keys = np.prod(case.key_size or case.size) > 1000  # the backward pass has a program each
    check(target, case, wanted=() if target.interpreted and many_keys else None)
    tensors = target.place(case.tensors())
    got, truth = (
        tk.nearest(**tensors, **case.options(target.device), backend=backend)
        for backend in (target.backend, "reference")
    )
    assert got.indices.dtype == torch.int64
    assert_same_bits(got._asdict(), truth._asdict())


@metrics
def test_scores_that_round(target, metric):
    """A narrower product may take either of two keys that are all but tied, and no other."""
    query, key = (torch.randn(shape).to(target.dtype) for shape in [(2, 30, 64), (2, 2, 150, 64)])
    got = nearest(target, query, key, k=3, metric=metric)
    options = dict(metric=metric, layout="tokens", backend="reference")
    every = tk.nearest(query.double(), key.double(), k=300, **options)
    scores = every.values.gather(-1, every.indices.argsort(-1))
    bound = 1e-3 if target.tf32 else 1e-5
    assert relative_error(got.values, every.values[..., :3]) < bound
    assert relative_error(got.values, scores.gather(-1, got.indices)) < bound
    assert (got.values.diff() <= 0).all()


@metrics
def test_copies_of_a_key_are_found_in_order(target, metric):
    key = torch.randn(1, 3, 401, 24)
    copies = [5, 63, 64, 400, 401, 1202]
    key.view(-1, 24)[copies] = best = 3 * torch.randn(24)
    found = nearest(target, best + 0.1 * torch.randn(2, 5, 24), key, k=5, metric=metric)
    # A library's matrix product may round a key's score by its place, and then there is no tie.
    if (target.backend == "torch" or target.interpreted) and metric == "dot":
        assert (found.indices.diff()[found.values.diff() == 0] > 0).all()
        assert set(found.indices.flatten().tolist()) <= set(copies)
    else:
        assert torch.equal(found.indices, torch.tensor(copies[:5]).expand(2, 1, 5, 5))


@pytest.mark.parametrize("gap", [1e-2, 1e-4])
def test_a_distance_near_zero_keeps_its_relative_accuracy(each, gap):
    """All 200 keys are so close to the queries that |q|² + |k|² − 2 q·k would be only rounding."""
    centre = 10 + torch.randn(32)
    query, key = centre + gap * torch.randn(2, 9, 32), centre + gap * torch.randn(1, 2, 100, 32)
    query[0, 0] = key[0, 1, 7]
    got = nearest(each, query, key, k=2, metric="euclidean")
    options = dict(k=2, metric="euclidean", layout="tokens", backend="reference")
    truth = tk.nearest(query.double(), key.double(), **options)
    torch.testing.assert_close(got.values.double(), truth.values, rtol=1e-5, atol=0)
    assert got.values[0, 0, 0, 0] == 0 and got.indices[0, 0, 0, 0] == 107


def assert_as_in_float64(target, query, key, **options):
    got = nearest(target, query, key, **options)
    inputs = (x.to(target.dtype).double() for x in (query, key))
    truth = tk.nearest(*inputs, layout="tokens", backend="reference", **options)
    assert torch.equal(got.indices, truth.indices)
    torch.testing.assert_close(got.values.double(), truth.values, rtol=1e-5, atol=0, equal_nan=True)


def _lengths_vary(query, key):
    return [x.abs() * (8 * torch.randn_like(x[..., :1])).exp() for x in (query, key)]


def _one_huge_key(query, key):
    key[:, :, 70] *= 1e12
    return query.abs(), key.abs()


SCORES = {
    "negative": lambda query, key: (query.abs(), -key.abs()),
    "zero": lambda query, key: (0 * query, key.round()),
    "lengths-vary": _lengths_vary,
    "one-huge-key": _one_huge_key,
    "tiny-keys": lambda query, key: (query.abs() * 1e10, key.abs() * 1e-30),
}


@pytest.mark.parametrize("k", [3, 9])
@pytest.mark.parametrize("change", SCORES.values(), ids=SCORES)
def test_dot_products_of_any_sign_and_size(each, change, k):
    query, key = change(torch.randn(1, 9, 32), torch.randn(2, 1, 150, 32))
    assert_as_in_float64(each, query, key, k=k)


@metrics
@pytest.mark.parametrize("k", [1, 3, 9])
@pytest.mark.parametrize("keys", [20, 150])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter
def test_keys_and_queries_that_are_not_finite(each, metric, k, keys):
    """A NaN ranks first, an infinity where its score puts it, and a masked key nowhere."""
    query, key = torch.rand(1, 5, 16) + 1, torch.rand(3, 1, keys, 16)
    key[0, 0, :11, 3], key[1, 0, 12, 5], key[1, 0, 14, 0] = -torch.inf, torch.inf, torch.nan
    key[2, 0, 7, 1], query[0, 2, 9] = torch.nan, torch.nan
    mask = torch.ones(3, 1, keys, dtype=torch.bool)
    mask[2, 0, 7] = False
    assert_as_in_float64(each, query, key, k=k, metric=metric, key_mask=mask)


@pytest.mark.parametrize("sign", [1, -1])
def test_tensor_cores_put_a_nan_of_either_sign_first(gpu, sign):
    query, key = (torch.rand(s).to(gpu.dtype) for s in [(1, 5, 16), (1, 1, 150, 16)])
    key[0, 0, 77, 3] = torch.tensor(torch.nan, dtype=gpu.dtype).copysign(sign)
    assert nearest(gpu, query, key, k=3).indices[..., 0].eq(77).all()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_key_infinitely_far_away_is_still_a_key(each):
    key = torch.tensor([[[[1, 2], [torch.inf, 0], [5, 5]]]])
    found = nearest(each, torch.ones(1, 1, 2), key, k=4, metric="euclidean")
    assert found.indices.flatten().tolist() == [0, 2, 1, -1]
    assert found.values.flatten().tolist() == [-1, -32, -torch.inf, -torch.inf]


@pytest.mark.parametrize("distance", [1e6, 1e12, 1e25])
@pytest.mark.parametrize("k", [1, 2])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_clusters_far_from_the_origin_and_from_each_other(each, distance, k):
    query, key = torch.rand(2, 2, 3, 2), torch.rand(2, 2, 2, 12, 2)
    query[1, :, 1:, 0], key[..., ::2, 0] = distance, distance
    options = dict(k=k, metric="euclidean", key_mask=torch.rand(2, 2, 2, 12) < 0.8)
    assert_as_in_float64(each, query, key, **options)
    assert_as_in_float64(Target("auto", dtype=torch.float64), query, key, **options)


@pytest.mark.parametrize("activations", ["half", "float32"])
def test_autocast_leaves_a_distance_in_float32_as_it_leaves_cdist(each, activations):
    dtype = torch.float16 if each.interpreted else torch.bfloat16
    query, key = (10 + 0.3 * torch.randn(s).to(each.device) for s in [(1, 9, 16), (1, 1, 99, 16)])
    query = query.to(dtype) if activations == "half" else query
    options = dict(k=2, metric="euclidean", layout="tokens", backend=each.backend)
    with torch.autocast(each.device, dtype):
        got = tk.nearest(query, key, **options)
    assert_same_bits(got._asdict(), tk.nearest(query.float(), key, **options)._asdict())


@pytest.mark.parametrize("keys", [2, 30])
@pytest.mark.parametrize("reduce", [torch.sum, torch.amax])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_root_of_a_zero_distance_has_the_gradient_of_cdist(each, keys, reduce):
    patches, bank = torch.randn(1, 5, 16), torch.randn(keys, 16)
    patches[0, 3] = bank[1]

    def distances(backend, patches, bank):
        if backend == "cdist":
            return torch.cdist(patches, bank).amin(-1)
        options = dict(metric="euclidean", layout="tokens", backend=backend)
        return (-tk.nearest(patches, bank[None, None], **options).values).sqrt().view(1, 5)

    tensors = each.place({"patches": patches, "bank": bank})
    got = differentiate(distances, each.backend, tensors, loss=reduce)
    wide = {name: tensor.double() for name, tensor in tensors.items()}
    assert_within_bounds(got, differentiate(distances, "cdist", wide, loss=reduce))


def test_the_torch_back_end_never_takes_tf32_and_leaves_the_switch_alone():
    query, key = (torch.randn(s, device=DEVICE) + 3 for s in [(1, 2, 9, 32), (1, 2, 99, 32)])
    x = Search(query, key, None, None, 1, 3, euclidean=False)
    switch = torch.backends.cuda.matmul if query.is_cuda else torch.backends.mkldnn.matmul
    before, switch.fp32_precision = switch.fp32_precision, "tf32"

    class Watched(ProductsInTf32):
        def __torch_dispatch__(self, *args, **kwargs):
            assert switch.fp32_precision == "tf32"
            return super().__torch_dispatch__(*args, **kwargs)

    try:
        with Watched():  # a mode sees nothing inside the custom op, so this calls its body
            values, indices = nearest_forward(x)
    finally:
        switch.fp32_precision = before
    truth = reference.nearest(x._replace(query=query.double(), key=key.double()))
    assert torch.equal(indices, truth[1]) and relative_error(values, truth[0]) < 1e-6


@metrics
@pytest.mark.parametrize("elements", [2**9, 2**20])
@pytest.mark.parametrize("shape", ["k=3", "leading-axes-labels-mask", "more-than-the-keys"])
def test_the_torch_back_ends_form_for_a_gpu(monkeypatch, metric, elements, shape):
    monkeypatch.setattr(torch_nearest, "_rows_innermost", lambda x: True)
    monkeypatch.setattr(torch_nearest, "CPU_ELEMENTS", elements)
    check_indices_too(Target("torch"), Case("nearest", metric=metric, **SHAPES[shape]))


class Searches(torch.nn.Module):
    def __init__(self, backend="auto", **options):
        super().__init__()
        self.options = dict(layout="tokens", backend=backend, **options)
        self.register_buffer("bank", torch.randint(-2, 3, (2, 2, 50, 24)) + 100.0)
        self.register_buffer("mask", torch.rand(2, 2, 50) < 0.5)
        self.mask[1, :, 1:] = False

    def forward(self, patches):
        options = dict(self.options, k=3, key_mask=self.mask)
        by_distance = tk.nearest(patches, self.bank, metric="euclidean", **options)
        return *by_distance, *tk.nearest(patches, self.bank, **options)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_onnx_export_takes_any_number_of_queries(backend):
    onnx = pytest.importorskip("onnx", reason="needs the extra 'onnx'")
    module, patches = Searches(backend).eval(), torch.randint(-2, 3, (3, 7, 24)) + 100.0
    shapes = [{0: "queries"}]
    program = torch.onnx.export(module, (patches[:2],), dynamic_shapes=shapes, verbose=False)
    assert all(map(torch.equal, program(patches), module(patches)))
    for value in onnx.shape_inference.infer_shapes(program.model_proto).graph.value_info:
        sizes = [max(1, axis.dim_value) for axis in value.type.tensor_type.shape.dim]
        assert np.prod(sizes) < 7 * 100 * 24, "it has every difference"


def test_onnx_export_names_labels_as_what_it_lacks(monkeypatch):
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    module = Searches(labels=torch.tensor([1, 0]), ways=2)
    module.bank, module.mask = module.bank[:, 0], module.mask[:, 0]
    with pytest.raises(ValueError, match="ONNX can't sort the keys by `labels`"):
        torch.export.export(module, (torch.randn(2, 7, 24),))


@metrics
def test_absent_matches_are_minus_infinity_and_pass_no_gradient(each, metric):
    query, key = (
        torch.randn(2, 3, 8, requires_grad=True),
        torch.randn(2, 1, 200, 8).requires_grad_(),
    )
    mask = torch.zeros(2, 1, 200, dtype=torch.bool)
    mask[1, 0, 3] = True
    values, indices = nearest(each, query, key, k=2, metric=metric, key_mask=mask)
    assert indices[0, :, 0].tolist() == [[-1, -1], [3, -1]]
    assert torch.equal(values == -torch.inf, indices == -1)
    dquery, dkey = torch.autograd.grad(values, (query, key), torch.where(indices < 0, torch.nan, 1))
    assert dquery.isfinite().all() and dkey[1, 0, 3].all() and not dkey[~mask].any()


def test_a_large_bank(each):
    if each.interpreted or each.large:
        pytest.skip("too slow in the interpreter, or in tiles of a few keys")
    bank = torch.randn(1, 1, 100_000, 16)
    rows = torch.tensor([0, 31, 4096, 65_536, 99_999])
    found = nearest(each, bank[0, :, rows] + 1e-3, bank, k=2, metric="euclidean")
    assert torch.equal(found.indices[0, 0, :, 0], rows)


def test_tokens_are_flattened_maps():
    case = Case("nearest", lead=(2,), key_size=(3, 4), mask=True, **UNEVEN)
    tensors, options = case.tensors(), case.options("cpu")
    maps = tk.nearest(**tensors, **options)
    options["key_mask"] = options["key_mask"].flatten(-2)
    tokens = {name: x.flatten(-2).mT for name, x in tensors.items()}
    for a, b in zip(maps, tk.nearest(**tokens, **options, layout="tokens"), strict=True):
        assert a.shape == (2, 2, 3, 3, 5, 5) and torch.equal(a.flatten(-2).mT, b)


def test_the_values_may_be_changed_in_place(each):
    case = Case("nearest")

    def changed(backend, **tensors):
        return tk.nearest(**tensors, k=3, backend=backend).values.mul_(1)

    tensors = each.place(case.tensors())
    assert_within_bounds(*(differentiate(f, each.backend, tensors) for f in (changed, case)))


def test_indices_that_were_changed_never_reach_a_kernel(each):
    query, key = each.place(Case("nearest").tensors()).values()
    values, indices = tk.nearest(query.requires_grad_(), key, backend=each.backend)
    indices.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        values.sum().backward()


@metrics
def test_float64_passes_gradcheck(metric):
    case = Case("nearest", metric=metric, size=(1, 2), key_size=(2, 2), key_channels=3, **UNEVEN)
    leaves = [torch.randn_like(x).requires_grad_() for x in case.tensors().values()]

    def values(query, key):
        return replace(case, k=2)("auto", query=query, key=key)

    assert torch.autograd.gradcheck(values, leaves, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(values, leaves, fast_mode=True)


@pytest.mark.parametrize("seed", range(3))
def test_random_shapes(each, seed):
    rng = random.Random(seed)
    for _ in range(1 if each.interpreted else 8):
        ways = rng.randint(1, 4)
        labels = [*range(ways), *rng.choices(range(ways), k=rng.randint(0, 3))]
        case = Case(
            "nearest",
            lead=rng.choice([(), (3,)]),
            ways=ways,
            labels=rng.choice([None, tuple(rng.sample(labels, len(labels)))]),
            size=(rng.randint(1, 3), rng.randint(1, 5)),
            key_size=(rng.randint(1, 12), rng.randint(1, 12)),
            key_channels=rng.randint(1, 20),
            mask=rng.random() < 0.5,
            k=rng.choice([1, 2, 3, 8, 9, 17]),
            metric=rng.choice(["dot", "euclidean"]),
        )
        print(case)
        check_indices_too(each, case)


@pytest.mark.parametrize(
    "offsets", [[0, 0, 4], [0, 4, 4], [1, 2, 3], [4, 4, 4], [0, 0, 0]], ids=str
)
def test_unchecked_labels_keep_the_torch_back_end_in_bounds(offsets):
    """A CUDA graph's labels are never checked. On the CPU, an index out of bounds would raise."""
    query, key = torch.randn(2, 1, 3, 4), torch.randn(2, 4, 5, 4)
    x = Search(query, key, torch.tensor(offsets, dtype=torch.int32), None, 0, 3, euclidean=True)
    values, indices = nearest_forward(x)
    gradients = nearest_backward(x, indices, torch.ones_like(values))
    assert all(gradient.isfinite().all() for gradient in gradients)
