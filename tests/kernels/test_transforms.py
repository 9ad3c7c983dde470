"""`auto` works wherever plain PyTorch does: second derivatives, `torch.func` and `vmap`."""

import copy
from dataclasses import replace

import pytest
import torch
from torch import nn

import toan_kernels as tk
from toan_kernels.nn import ConvBlock

from .accuracy import Target, assert_within_bounds, random_loss
from .cases import PATHS, Case

TINY = dict(queries=2, size=(3, 4), key_size=(2, 3), groups=1, bilinear_dim=16)
CASES = {name: replace(case, **TINY) for name, case in PATHS.items()} | {
    "mask-labels": Case("tomm", **TINY, mask=True, labels=(1, 0, 1)),
    "dropout-joint": Case("tomm_distance", **TINY, dropout=0.3, softmax="joint"),
    "euclidean": Case("nearest", **TINY, metric="euclidean", mask=True, labels=(1, 0, 1)),
    "aliases": Case("tomm_distance", **TINY, value=False, target=False, weights=False),
}
every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
FLOAT32 = Target("cpu")


def second_derivatives(out, leaves):
    first = torch.autograd.grad(random_loss(out.square()), list(leaves.values()), create_graph=True)
    loss = sum(random_loss(gradient.square()) for gradient in first)
    second = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {f"d{name}": gradient for name, gradient in zip(leaves, second, strict=True)}


@every_case
def test_second_derivatives(each, case):
    def results(backend, tensors):
        leaves = {name: x.detach().requires_grad_() for name, x in tensors.items()}
        return second_derivatives(case(backend, **leaves), leaves)

    tensors = each.place(case.tensors())
    truth = results("reference", {name: x.double() for name, x in tensors.items()})
    assert_within_bounds(results(each.backend, tensors), truth)


def test_the_reference_has_second_derivatives():
    case = Case("tomm_gpbp", **TINY | dict(key_channels=2, channels=2, bilinear_dim=2), conv=1)
    tensors = case.tensors()
    query = tensors.pop("query").requires_grad_()
    assert torch.autograd.gradgradcheck(lambda q: case("reference", query=q, **tensors), query)


class Layers(nn.Module):
    """Every op of the modules, the stem among them."""

    def __init__(self, backend):
        super().__init__()
        block = dict(padding=1, bias=False, slope=0.2, backend=backend)
        self.blocks = nn.Sequential(
            ConvBlock(3, 8, pool=True, **block), ConvBlock(8, 8, pool=False, **block)
        )
        self.align, self.relate = tk.TOMM(8, 8, backend=backend), tk.GPBP(8, 8, 2, backend=backend)

    def forward(self, images):
        query, support = self.blocks(images).chunk(2)
        return self.relate(self.align(query, support[:, None]), query)


def twins(training):
    """The layers on `auto`, and the same on the reference in float64."""
    ours, plain = Layers("auto").train(training), Layers("reference").double().train(training)
    plain.load_state_dict(ours.state_dict())
    return ours, plain


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_second_derivatives_of_the_modules(training):
    images = torch.randn(4, 3, 6, 8)
    got, truth = (
        second_derivatives(m(images.to(m.relate.u.weight)), dict(m.named_parameters()))
        for m in twins(training)
    )
    # Joined, because batch norm cancels a conv's bias, whose gradient alone is only rounding.
    assert_within_bounds(
        *({"dall": torch.cat([x.flatten() for x in r.values()])} for r in (got, truth))
    )


@pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])
def test_per_episode_gradients_of_the_modules(training):
    (ours, plain), episodes = twins(training), torch.randn(2, 4, 3, 6, 8)

    def loss(parameters, buffers, images):
        return torch.func.functional_call(ours, (parameters, buffers), images).square().sum()

    buffers = {name: torch.stack([x, x]) for name, x in ours.named_buffers()}
    parameters = dict(ours.named_parameters())
    got = torch.vmap(torch.func.grad(loss), (None, 0, 0))(parameters, buffers, episodes)
    alone = copy.deepcopy(plain)
    truth = torch.autograd.grad(alone(episodes[1].double()).square().sum(), [*alone.parameters()])
    vectors = (torch.cat([x.flatten() for x in xs]) for xs in ([x[1] for x in got.values()], truth))
    assert_within_bounds(*({"dall": vector} for vector in vectors))
    assert_within_bounds({n: x[1] for n, x in buffers.items()}, dict(alone.named_buffers()))


@pytest.mark.filterwarnings("error:toan_kernels")
@every_case
@pytest.mark.parametrize("mapped", ["query", "all"])
def test_vmap_of_grad(case, mapped):
    episodes = [FLOAT32.place(case.tensors()) for _ in range(2)]
    episodes[1]["query"] = episodes[1]["query"].flip(0)
    names = ["query"] if mapped == "query" else list(episodes[0])

    def gradients(backend):
        def loss(some, rest):
            return case(backend, **rest | some).square().sum()

        return torch.func.grad(loss)

    stacked = {name: torch.stack([episode[name] for episode in episodes]) for name in names}
    got = torch.vmap(gradients("auto"), (0, None), randomness="same")(stacked, episodes[0])
    wide = {name: x.double() for name, x in episodes[1].items()}
    truth = gradients("reference")({name: wide[name] for name in names}, wide)
    assert_within_bounds(
        {f"d{name}": got[name][1] for name in names}, {f"d{name}": truth[name] for name in names}
    )


@pytest.mark.parametrize("softmax", ["per_shot", "joint"])
def test_vmap_over_labels(softmax):
    tensors = FLOAT32.place(Case("tomm", labels=(0, 0, 0)).tensors())
    labels = torch.tensor([[0, 1, 1], [1, 0, 0]])

    def align(labels):
        return tk.tomm(**tensors, labels=labels, ways=2, softmax=softmax)

    torch.testing.assert_close(torch.vmap(align)(labels), torch.stack([*map(align, labels)]))


@pytest.mark.parametrize("path", ["tomm_distance", "nearest", "gpbp+conv"])
def test_a_vectorised_jacobian(path):
    case = replace(CASES[path], conv=CASES[path].conv and 2)
    tensors = FLOAT32.place(case.tensors())
    query = tensors.pop("query")
    got, truth = (
        torch.autograd.functional.jacobian(
            lambda q, backend=backend: case(backend, query=q, **tensors), query, vectorize=True
        )
        for backend in ("auto", "reference")
    )
    assert_within_bounds({"dquery": got}, {"dquery": truth})


def test_a_named_back_end_refuses_a_transform():
    tensors = FLOAT32.place(CASES["tomm"].tensors())
    with pytest.raises(RuntimeError, match=r"cpu back end can't run.*torch\.func"):
        torch.func.grad(lambda t: CASES["tomm"]("cpu", **t).sum())(tensors)
