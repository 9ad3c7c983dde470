"""The reference, which judges the kernels, against loops written from the paper's equations."""

import itertools
from dataclasses import replace

import pytest
import torch

from .accuracy import differentiate, relative_error
from .cases import Case


def prototype(query, keys, values, softmax, scale):
    """Eq. 6 for one query and the shots of one class, each a matrix [channels, positions].

    A masked position is left out of its matrix, and a shot with no position left is absent.
    """
    if softmax == "joint":
        keys, values = [torch.cat(keys, 1)], [torch.cat(values, 1)]
    aligned = []
    for key, value in zip(keys, values, strict=True):
        weights = torch.exp(query.T @ key * (len(query) ** -0.5 if scale is None else scale))
        aligned.append((weights / weights.sum(1, keepdim=True) @ value.T).T)
    present = [key for key in keys if key.numel()]
    return sum(aligned) / max(len(present), 1)


def relation(a, b, u, v, u_bias, v_bias, groups):
    """Eq. 7 to 11 for one pair, a row of Z at a time."""
    rows = []
    for p in range(len(u)):
        k = p // (len(u) // groups)
        left = u[p] @ a.chunk(groups)[k] + (0 if u_bias is None else u_bias[p])
        right = v[p] @ b.chunk(groups)[k] + (0 if v_bias is None else v_bias[p])
        rows.append(left.clamp(min=0) * right.clamp(min=0))
    return torch.stack(rows)


def convolve(z, weight, bias, padding):
    z = torch.nn.functional.pad(z, [padding] * 4)
    h, w = z.shape[1] - 2, z.shape[2] - 2
    out = 0 if bias is None else bias[:, None, None]
    for y, x in itertools.product(range(3), repeat=2):
        out = out + torch.tensordot(weight[:, :, y, x], z[:, y : y + h, x : x + w], 1)
    return out


def pair(case, t, episode, p, way):
    if case.op == "gpbp":
        a = t["prototypes"][episode][p, way].flatten(1)
    else:
        if case.labels is None:
            shots = [(*episode, way, shot) for shot in range(case.shots)]
        else:
            shots = [(*episode, s) for s, label in enumerate(case.labels) if label == way]
        keys = [t["key"][s].flatten(1) for s in shots]
        values = [t.get("value", t["key"])[s].flatten(1) for s in shots]
        if case.mask:
            masks = [case.key_mask()[s].flatten() for s in shots]
            keys, values = (
                [x[:, m] for x, m in zip(xs, masks, strict=True)] for xs in (keys, values)
            )
        a = prototype(t["query"][episode][p].flatten(1), keys, values, case.softmax, case.scale)
    if case.op == "tomm":
        return a.unflatten(1, case.size)
    if case.op == "tomm_distance":
        squares = (a - t.get("target", t["query"])[episode][p].flatten(1)).square().sum(0)
        return squares @ t["weights"][episode][p].flatten() if case.weights else squares.sum()
    b = t.get("query_features", t["query"])[episode][p].flatten(1)
    z = relation(a, b, t["u"], t["v"], t.get("u_bias"), t.get("v_bias"), case.groups)
    z = z.unflatten(1, case.size)
    return (
        z if case.conv is None else convolve(z, t["conv_weight"], t.get("conv_bias"), case.padding)
    )


SMALL = Case("tomm", size=(3, 4), key_size=(2, 3), key_channels=5, channels=6, bilinear_dim=8)
UNEVEN = dict(labels=(2, 0, 2, 1, 2, 0), ways=3)


@pytest.mark.parametrize(
    "changes",
    [
        dict(),
        dict(value=False, shots=3),
        dict(softmax="joint", scale=0.7, lead=(2, 3)),
        dict(**UNEVEN, lead=(2,)),
        dict(**UNEVEN, softmax="joint"),
        dict(mask=True, lead=(2,)),
        dict(mask=True, softmax="joint", shots=1),
        dict(**UNEVEN, mask=True, softmax="joint"),
        dict(op="tomm_distance", lead=(2,), **UNEVEN),
        dict(op="tomm_distance", value=False, target=False, weights=False, mask=True),
        dict(op="gpbp", lead=(2,)),
        dict(op="gpbp", groups=1, biases=()),
        dict(op="gpbp", conv=3, biases=("v_bias",)),
        dict(op="gpbp", conv=3, padding=1, conv_bias=False, lead=(2, 1)),
        dict(op="tomm_gpbp", scale=0.7),
        dict(op="tomm_gpbp", **UNEVEN, softmax="joint", conv=3, padding=1, lead=(2,)),
    ],
    ids=lambda changes: "-".join(f"{k}={v}" for k, v in changes.items()).replace(" ", ""),
)
def test_reference_equals_the_equations(changes):
    case = replace(SMALL, **changes)

    def loops(_, **tensors):
        axes = (*case.lead, case.queries, case.ways)
        pairs = [
            pair(case, tensors, index[:-2], *index[-2:])
            for index in itertools.product(*map(range, axes))
        ]
        return torch.stack(pairs).unflatten(0, axes)

    truth = differentiate(loops, None, case.tensors())
    got = differentiate(case, "reference", case.tensors())
    for name in truth:
        assert got[name].shape == truth[name].shape
        assert relative_error(got[name], truth[name]) < 1e-12, name
    assert case.op == "tomm_distance" or got["out"].movedim(-3, -1).is_contiguous()
