"""What `tomm` and `tomm_distance` share: tokens, the key mask and dropout."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import toan_kernels as tk

from .accuracy import assert_same_bits, assert_within_bounds, check, differentiate, relative_error
from .cases import Case

both_ops = pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
UNEVEN = dict(labels=(2, 0, 2, 1, 2, 0), ways=3)
SHAPES = {
    "per-shot": dict(lead=(2,)),
    "one-shot": dict(shots=1),  # the mask leaves one key, so dquery and dkey are exactly 0
    "three-ways": dict(shots=1, ways=3, queries=3),
    "joint": dict(softmax="joint", key_channels=8),
    "labels": dict(**UNEVEN, queries=1),
    "labels-joint": dict(**UNEVEN, softmax="joint", queries=1),
    "several-tiles": dict(size=(7, 11), key_size=(9, 16), ways=1, shots=3, queries=2),
    "wide": dict(key_channels=160, channels=144, size=(3, 3), ways=1),
}


@both_ops
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_mask_and_dropout(target, op, shape):
    # With fewer distances than these, the ratio of two rounding errors is mostly luck.
    check(target, Case(op, mask=True, dropout=0.3, **{"queries": 5} | shape))


@both_ops
@pytest.mark.parametrize("softmax", ["per_shot", "joint"])
@pytest.mark.parametrize("option", [dict(mask=True), dict(dropout=0.6)], ids=str)
def test_each_alone(each, op, softmax, option):
    check(each, Case(op, softmax=softmax, **option))


@pytest.mark.parametrize("softmax", ["per_shot", "joint"])
def test_a_softmax_with_no_key_gives_zeros_and_zero_gradients(target, softmax):
    tensors = target.place(Case("tomm").tensors())
    mask = torch.ones(2, 2, 5, 5, dtype=torch.bool, device=target.device)
    mask[1] = False

    def masked(backend, **tensors):
        return tk.tomm(**tensors, key_mask=mask, softmax=softmax, backend=backend)

    got = check(target, masked, tensors)
    assert not any(x.any() for x in (got["out"][:, 1], got["dkey"][1], got["dvalue"][1]))


@both_ops
@pytest.mark.parametrize("labelled", [False, True], ids=["grid", "labels"])
def test_a_wholly_masked_shot_counts_as_absent(target, op, labelled):
    """Padding uneven shots gives what leaving those shots out gives, in each episode."""
    case = Case(op, lead=(2,), queries=3, shots=3, target=False, weights=False)
    present = (
        torch.tensor([[[1, 0, 0], [1, 1, 1]], [[0, 1, 1], [0, 0, 1]]], device=target.device) > 0
    )
    labels = torch.arange(6, device=target.device) // 3
    function = getattr(tk, op)

    def padded(backend, query, key, value):
        if backend == "reference":
            episodes = zip(query, key, value, present, strict=True)
            return torch.stack(
                [
                    function(q, k[on], v[on], labels=labels[on.flatten()], backend=backend)
                    for q, k, v, on in episodes
                ]
            )
        mask = present[..., None, None].expand(-1, -1, -1, 5, 5)
        if not labelled:
            return function(query, key, value, key_mask=mask, backend=backend)
        key, value, mask = (x.flatten(1, 2) for x in (key, value, mask))
        return function(query, key, value, key_mask=mask, labels=labels, backend=backend)

    check(target, padded, case.tensors())


def test_the_reference_counts_a_wholly_masked_shot_as_absent():
    query, key = torch.randn(2, 4, 8), torch.randn(1, 2, 4, 8)
    mask = torch.tensor([[[False] * 4, [True] * 4]])
    padded = tk.tomm(query, key, key_mask=mask, layout="tokens", backend="reference")
    torch.testing.assert_close(padded, tk.tomm(query, key[:, 1:], layout="tokens"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("keys", [64, 65])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_types_do_not_round_their_logits(each, dtype, keys, autocast):
    """The logits lie near 72, where bfloat16 counts in halves."""
    if each.interpreted and dtype == torch.bfloat16:
        pytest.skip("the interpreter computes bfloat16 wrongly")
    query, key = 3 + torch.randn(2, 9, 64), 3 + torch.randn(2, 1, keys, 64)
    tensors = [x.to(each.device, dtype) for x in (query, key, torch.randn(2, 1, keys, 64))]
    truth = tk.tomm(*(x.double() for x in tensors), layout="tokens", backend="reference")
    with torch.autocast(each.device, dtype, enabled=autocast):
        got = tk.tomm(*tensors, layout="tokens", backend=each.backend)
    assert got.dtype == dtype and relative_error(got, truth) < torch.finfo(dtype).eps


@pytest.mark.parametrize("create_graph", [False, True])
def test_large_masked_values_do_not_overflow_a_gradient(each, create_graph):
    case = Case("tomm_distance", mask=True, value=False, target=False, weights=False)
    tensors = replace(each, dtype=torch.float16).place(case.tensors())
    query, mask = tensors["query"].requires_grad_(), case.key_mask()[:, :, None].to(each.device)

    def gradient(backend, padding):
        out = case(backend, query=query, key=tensors["key"].masked_fill(~mask, padding))
        return torch.autograd.grad(out.sum(), query, create_graph=create_graph)[0]

    for backend in (each.backend, "reference"):
        assert torch.equal(gradient(backend, -1e4), gradient(backend, 0))


def test_a_masked_key_with_the_highest_logit_takes_no_part(target):
    case = Case("tomm", mask=True)
    tensors = case.tensors()
    tensors["key"] = tensors["key"].where(case.key_mask()[:, :, None], 300 * tensors["key"])
    check(target, case, tensors)


def test_tokens_with_heads_and_a_mask_equal_sdpa(each):
    heads, queries, ways, n, m, d = 2, 3, 2, 7, 9, 8
    query = torch.randn(queries, heads, n, d, device=each.device)
    key, value = torch.randn(2, ways, heads, m, d, device=each.device)
    mask = torch.arange(m, device=each.device) < torch.tensor([[4], [m]], device=each.device)
    expected = [
        F.scaled_dot_product_attention(q.expand(ways, -1, -1, -1), key, value, mask[:, None, None])
        for q in query
    ]
    out = tk.tomm(
        query.movedim(1, 0),
        *(x.movedim(1, 0)[:, :, None] for x in (key, value)),
        layout="tokens",
        key_mask=mask[:, None].expand(heads, -1, -1, -1),
        backend=each.backend,
    )
    assert out.is_contiguous()
    assert_within_bounds({"out": out.movedim(0, 2)}, {"out": torch.stack(expected)})


@both_ops
def test_tokens_are_flattened_maps(op):
    case = Case(op, lead=(2,), key_size=(3, 4), key_channels=8, mask=True, **UNEVEN)
    tensors, options = case.tensors(), case.options("cpu")
    tokens = {n: x.flatten(-2) if n == "weights" else x.flatten(-2).mT for n, x in tensors.items()}
    options["key_mask"] = options["key_mask"].flatten(-2)
    maps = case("auto", **tensors)
    expected = maps.flatten(-2).mT if op == "tomm" else maps
    assert torch.equal(getattr(tk, op)(**tokens, **options, layout="tokens"), expected)


def dropped_weights(p, backend="auto"):
    """With equal logits and one-hot values, the result is the weights: [rows, columns]."""
    query, key = torch.zeros(4, 64, 1), torch.zeros(4, 1, 64, 1)
    value = torch.eye(64).expand(4, 1, -1, -1)
    out = tk.tomm(query, key, value, layout="tokens", dropout_p=p, backend=backend)
    return out.transpose(1, 2).reshape(256, 256) * 64


@pytest.mark.parametrize("p", [0.1, 0.5, 0.9])
def test_dropout_drops_independently_at_its_rate_and_keeps_the_mean(p):
    weights = dropped_weights(p)
    kept = weights > 0
    torch.testing.assert_close(weights, kept / (1 - p))
    scores = (kept.double() - (1 - p)) / (p * (1 - p)) ** 0.5
    assert scores.mean().abs() < 4 / 256
    for axis in (0, 1):  # four standard errors
        assert 0.8 < (scores.mean(axis) * 16).std() < 1.2
        for shift in (1, 2, 16, 64):
            assert (scores * scores.roll(shift, axis)).mean().abs() < 4 / 256


def test_dropout_follows_the_seed_and_differs_from_call_to_call():
    torch.manual_seed(5)
    first, second = dropped_weights(0.5), dropped_weights(0.5)
    torch.manual_seed(5)
    assert torch.equal(dropped_weights(0.5), first)
    assert 0.48 < (first == second).float().mean() < 0.52


def test_no_dropout_draws_nothing():
    state = torch.get_rng_state()
    dropped_weights(0.0)
    assert torch.equal(torch.get_rng_state(), state)


@both_ops
def test_the_dropout_mask_is_not_stored(each, op):
    case = Case(op, dropout=0.5, queries=1, ways=1, shots=1, size=(12, 12))
    tensors = {name: x.requires_grad_() for name, x in each.place(case.tensors()).items()}
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.numel()), lambda x: x):
        case(each.backend, **tensors)
    assert 0 < max(sizes) < 144 * 144


def test_compiled_dropout_draws_one_mask_for_both_passes(fast):
    case = Case("tomm", dropout=0.5, queries=1)
    torch.compiler.reset()
    function = torch.compile(tk.tomm, backend="aot_eager", fullgraph=True)

    def compiled(backend, **tensors):
        torch.manual_seed(case.seed)
        return function(**tensors, dropout_p=0.5, backend=backend)

    tensors = fast.place(case.tensors())
    assert_same_bits(*(differentiate(f, fast.backend, tensors) for f in (compiled, case)))


def test_the_module_drops_only_in_training():
    module, (query, support) = tk.TOMM(8, None, dropout=0.5), torch.randn(2, 2, 1, 8, 3, 3)
    exact = tk.tomm(query[:, 0], support)
    assert not torch.allclose(module(query[:, 0], support), exact)
    assert torch.equal(module.eval()(query[:, 0], support), exact)


@pytest.mark.parametrize(("gap", "channels"), [(1e-2, 16), (1e-3, 16), (1e-3, 136)])
def test_a_small_distance_does_not_cancel(target, gap, channels):
    """Expanding the square would lose the distance where the prototype is near the target."""
    # With fewer distances than these, an error of twice PyTorch's would be luck.
    case = Case("tomm_distance", queries=16, ways=1, weights=False, channels=channels)
    tensors = case.tensors()
    attention = {name: tensors[name] for name in ("query", "key", "value")}
    prototypes = replace(case, op="tomm")("reference", **attention)
    tensors["target"] = prototypes[:, 0] + gap * tensors["target"]
    check(target, case, tensors, extreme=True)


def test_numpy_scalars_count_as_numbers():
    query, key, labels = torch.randn(2, 4, 3, 3), torch.randn(2, 4, 3, 3), torch.tensor([1, 0])
    options = dict(ways=np.int64(2), scale=np.float32(0.5), dropout_p=np.float32(0))
    expected = tk.tomm(query, key, labels=labels, scale=0.5)
    assert torch.equal(tk.tomm(query, key, labels=labels, **options), expected)
    assert torch.equal(tk.tomm(query, key.flip(0)[:, None], **options), expected)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(layout="nchw"), ValueError, "layout must be 'maps' or 'tokens'"),
        (dict(layout="tokens"), ValueError, r"value must have shape \[…, C, K, m, c\]"),
        (dict(key_mask=torch.ones(2, 2, 5, 5)), TypeError, "key_mask must be bool"),
        (dict(key_mask=torch.ones(2, 2, 25) > 0), ValueError, r"key_mask.*\[2, 2, 5, 5\]"),
        (dict(key_mask=[True]), TypeError, "key_mask must be a torch.Tensor"),
        (dict(dropout_p=1), ValueError, "dropout_p must be at least 0 and below 1"),
        (dict(dropout_p=-0.1), ValueError, "dropout_p"),
        (dict(dropout_p=float("nan")), ValueError, "dropout_p"),
        (dict(target=None), ValueError, "16 channels where value has 8: pass a target"),
        (dict(target=torch.ones(2, 8, 5, 4).double()), ValueError, r"target.*\[2, 8, 5, 5\]"),
        (dict(target=torch.ones(2, 8, 5, 5)), TypeError, "target has dtype"),
        (dict(weights=torch.ones(2, 25)), ValueError, r"weights.*\[2, 5, 5\]"),
        (dict(weights=torch.ones(2, 5, 5) > 0), TypeError, "weights.*floating-point"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        tk.tomm_distance(**Case("tomm_distance", channels=8).tensors() | change)


@both_ops
@pytest.mark.parametrize("channels", [16, 136])
def test_saved_inputs_may_come_back_with_other_strides(fast, op, channels):
    """As they do from `save_on_cpu`, where the kernels have read NCHW maps in place."""
    case = Case(op, queries=1, ways=1, channels=channels)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().contiguous(), lambda x: x):
        check(fast, case)
