"""Bad arguments get one error that names the cause, the same on every back end."""

import pytest
import torch

import toan_kernels as tk

from .cases import Case

ATTENTION, LABELLED = Case("tomm"), Case("tomm", labels=(0, 1, 1, 0))
POOLING, FUSED = Case("gpbp", conv=8), Case("tomm_gpbp", conv=8)
ones = torch.ones


def labels(*values):
    return dict(labels=torch.tensor(values))


BAD_ATTENTION = {
    "not-a-tensor": (dict(query=[1.0]), TypeError, "query must be a torch.Tensor, got list"),
    "integers": (dict(key=ones(2, 2, 16, 5, 5).long()), TypeError, "key must.*float.*int64"),
    "mixed-types": (dict(value=ones(2, 2, 16, 5, 5).double()), TypeError, "value.*64.*query.*32"),
    "mixed-devices": (dict(key=ones(2, 2, 16, 5, 5, device="meta")), ValueError, "key.*meta"),
    "one-map": (dict(query=ones(16, 5, 5)), ValueError, r"query.*P, d, h, w.*\[16, 5, 5\]"),
    "no-positions": (dict(query=ones(2, 16, 0, 5)), ValueError, "query needs.*a position"),
    "no-shot-axis": (dict(key=ones(4, 16, 5, 5)), ValueError, r"key.*C, K.*\[4, 16, 5, 5\]"),
    "key-width": (dict(key=ones(2, 2, 8, 5, 5)), ValueError, r"key.*16.*got \[2, 2, 8, 5, 5\]"),
    "value-size": (dict(value=ones(2, 2, 16, 5, 4)), ValueError, r"value.*5, 5\].*5, 4\]"),
    "value-shots": (dict(value=ones(2, 1, 16, 5, 5)), ValueError, r"value.*got \[2, 1,"),
    "broadcast": (
        dict(query=ones(3, 2, 16, 5, 5), key=ones(1, 2, 2, 16, 5, 5)),
        ValueError,
        r"key.*\[3, C.*got \[1, 2",
    ),
    "no-shots": (dict(key=ones(2, 0, 16, 5, 5)), ValueError, "key needs.*a shot"),
    "no-classes": (dict(key=ones(0, 2, 16, 5, 5)), ValueError, "key needs a class"),
    "ways": (dict(ways=3), ValueError, "ways is 3, but key has 2"),
    "softmax": (dict(softmax="all"), ValueError, "softmax.*'per_shot'.*'joint'.*'all'"),
    "learned-scale": (dict(scale=ones(())), TypeError, "scale must be a float, got Tensor"),
}
BAD_LABELS = {
    "list": (dict(labels=[0, 1, 1, 0]), TypeError, "labels must be a torch.Tensor, got list"),
    "floats": (labels(0.0, 1.0, 1.0, 0.0), TypeError, "labels.*integer.*float32"),
    "booleans": (labels(False, True, True, False), TypeError, "labels.*integer.*bool"),
    "too-few": (labels(0, 1, 1), ValueError, r"labels.*\[4\], got \[3\]"),
    "negative": (labels(0, 1, -1, 0), ValueError, r"labels.*0\.\.1, got -1"),
    "past-ways": (labels(0, 1, 2, 0), ValueError, r"labels.*0\.\.1, got 2"),
    "past-32-bits": (labels(0, 1, 2**32, 0), ValueError, f"labels.*got {2**32}"),
    "class-without-shots": (dict(ways=3), ValueError, "class 2 has no shots"),
    "gap": (labels(0, 2, 2, 0) | dict(ways=None), ValueError, "class 1 has no shots"),
    "huge": (labels(0, 1, 2**40, 0) | dict(ways=None), ValueError, "a class has no shots"),
    "no-ways": (dict(ways=0), ValueError, "ways must be a positive integer, got 0"),
    "shot-axis": (dict(key=ones(2, 2, 16, 5, 5)), ValueError, r"key.*S, d.*\[2, 2, 16"),
}
BAD_WEIGHTS = {
    "3x3-projection": (dict(u=ones(32, 8, 3, 3)), ValueError, r"u must.*got \[32, 8, 3, 3\]"),
    "group-width": (dict(u=ones(32, 5)), ValueError, "u reads 5 channels.*16"),
    "uneven-rows": (dict(u=ones(33, 8)), ValueError, "u has 33 rows.*2 groups"),
    "v-unlike-u": (dict(v=ones(32, 16)), ValueError, r"v must.*\[32, 8\], got \[32, 16\]"),
    "weight-type": (dict(v=ones(32, 8).double()), TypeError, "v has dtype torch.float64"),
    "bias-length": (dict(u_bias=ones(31)), ValueError, r"u_bias.*\[32\], got \[31\]"),
    "conv-inputs": (dict(conv_weight=ones(8, 16, 3, 3)), ValueError, "conv_weight.*32.*16"),
    "5x5-conv": (dict(conv_weight=ones(8, 32, 5, 5)), ValueError, "conv_weight.*3, 3.*5, 5"),
    "conv-bias": (dict(conv_bias=ones(7)), ValueError, r"conv_bias.*\[8\], got \[7\]"),
    "padding": (dict(conv_padding=2), ValueError, "conv_padding must be 0 or 1, got 2"),
    "bias-without-conv": (dict(conv_weight=None), ValueError, "need a conv_weight"),
}
BAD_MAPS = {
    "pairs": (dict(prototypes=ones(3, 2, 16, 5, 5)), ValueError, r"prototypes.*\[2, C.*\[3, 2"),
    "too-small": (
        dict(prototypes=ones(2, 2, 16, 2, 5), query=ones(2, 16, 2, 5)),
        ValueError,
        "2×5 map.*conv_padding=1",
    ),
}
BAD_FEATURES = {
    "features": (dict(query_features=ones(2, 8, 5, 5)), ValueError, r"query_features.*16.*\[2, 8"),
    "pool-without-conv": (
        dict(conv_pool=True, conv_weight=None, conv_bias=None),
        ValueError,
        "conv_pool needs a conv_weight",
    ),
    "slope-without-conv": (
        dict(conv_slope=0.0, conv_weight=None, conv_bias=None),
        ValueError,
        "conv_slope needs a conv_weight",
    ),
    "slope": (dict(conv_slope=None), TypeError, "conv_slope must be a float, got NoneType"),
    "too-small-to-pool": (
        dict(conv_pool=True, query=ones(2, 16, 3, 5), query_features=ones(2, 16, 3, 5)),
        ValueError,
        "3×5 map is smaller than conv_pool's",
    ),
}
BAD_SEARCH = {
    "metric": (dict(metric="cosine"), ValueError, "metric must be 'dot' or 'euclidean'.*'cosine'"),
    "no-matches": (dict(k=0), ValueError, "k must be a positive integer, got 0"),
    "fractional-k": (dict(k=1.5), ValueError, "k must be a positive integer, got 1.5"),
    "layout": (dict(layout="nchw"), ValueError, "layout must be 'maps' or 'tokens'"),
    "mask-type": (dict(key_mask=ones(2, 2, 5, 5)), TypeError, "key_mask must be bool"),
    "mask-shape": (dict(key_mask=ones(2, 2, 25) > 0), ValueError, r"key_mask.*\[2, 2, 5, 5\]"),
    "mixed-types": (dict(key=ones(2, 2, 16, 5, 5).double()), TypeError, "key.*64.*query.*32"),
} | {
    name: call for name, call in BAD_ATTENTION.items() if call[0].keys() <= {"query", "key", "ways"}
}
BAD_CALLS = [
    pytest.param(case, *call, id=f"{case.op}-{name}")
    for case, calls in [
        (ATTENTION, BAD_ATTENTION),
        (LABELLED, BAD_LABELS),
        (Case("nearest"), BAD_SEARCH),
        (Case("nearest", labels=(0, 1, 1, 0)), BAD_LABELS),
        (POOLING, BAD_WEIGHTS | BAD_MAPS),
        (FUSED, BAD_ATTENTION | BAD_WEIGHTS | BAD_FEATURES),
    ]
    for name, call in calls.items()
]


@pytest.mark.parametrize(("case", "changes", "error", "message"), BAD_CALLS)
def test_bad_arguments(fast, case, changes, error, message):
    good = fast.place(case.tensors()) | case.options(fast.device)
    bad = {
        name: x.to(fast.device) if isinstance(x, torch.Tensor) and x.is_cpu else x
        for name, x in changes.items()
    }
    for backend in (fast.backend, "reference"):
        with pytest.raises(error, match=message):
            getattr(tk, case.op)(**good | bad, backend=backend)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tk.GPBP(64, 1024, 3), r"groups \(3\) must divide channels \(64\)"),
        (lambda: tk.GPBP(64, 30, 4), r"bilinear_dim \(30\)"),
        (lambda: tk.TOMM(0), "must be positive, got 0"),
        (lambda: tk.TOMM(8)(ones(2, 8, 3, 3), ones(2, 1, 4, 3, 3)), r"support.*8.*\[2, 1, 4,"),
        (lambda: tk.GPBP(8, 8)(ones(2, 1, 8, 3, 3), ones(2, 4, 3, 3)), r"query.*8.*\[2, 4,"),
        (lambda: tk.GPBP(8, 8)(ones(1, 2, 8, 1, 1), ones(1, 8, 1, 1)), "2 or more values"),
    ],
)
def test_bad_modules(call, message):
    with pytest.raises(ValueError, match=message):
        call()
