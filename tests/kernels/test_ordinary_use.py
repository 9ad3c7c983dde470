"""What works with any of PyTorch's own ops and layers works with these."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import toan_kernels as tk
from toan_kernels.nn import ConvBlock

from .accuracy import Target, assert_same_bits, assert_within_bounds, differentiate, random_loss
from .cases import PATHS, Case
from .test_tracing import Layers

FLOAT32 = Target("cpu")
every_path = pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)


@pytest.mark.parametrize("op", ["tomm", "tomm_distance", "gpbp", "tomm_gpbp"])
@pytest.mark.parametrize(
    "shape", [dict(queries=1, ways=1, shots=1), dict(softmax="joint"), {}], ids=str
)
def test_a_result_may_be_changed_in_place(each, op, shape):
    case = Case(op, size=(3, 3), **shape)
    tensors = each.place(case.tensors())
    got = differentiate(lambda b, **t: case(b, **t).mul_(2).relu_(), each.backend, tensors)
    expected = differentiate(lambda b, **t: (2 * case(b, **t)).relu(), each.backend, tensors)
    assert_same_bits(got, expected)


@every_path
def test_activation_checkpointing(each, case):
    case = replace(case, queries=1, size=(3, 3))
    tensors = each.place(case.tensors())

    def checkpointed(backend, **tensors):
        return checkpoint(case, backend, **tensors, use_reentrant=False)

    assert_same_bits(*(differentiate(f, each.backend, tensors) for f in (checkpointed, case)))


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "case",
    [*PATHS.values(), Case("tomm_gpbp", conv=8, padding=1, pool=True)],
    ids=[*PATHS, "pool"],
)
def test_the_flop_counter_sees_the_references_products(case):
    case = replace(case, lead=(2,), key_size=(3, 4), key_channels=8, groups=1)
    tensors = FLOAT32.place(case.tensors())

    def count(backend, wanted):
        return flops(lambda: differentiate(case, backend, tensors, wanted))

    assert count("auto", ()) == count("reference", ()) > 0
    if case.op == "nearest":  # its backward pass is sparse
        assert count("auto", ()) < count("auto", None) < count("reference", None)
    else:
        assert count("auto", None) == count("reference", None)


@pytest.mark.parametrize("channels", [3, 8], ids=["stem", "conv"])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_the_flop_counter_sees_a_conv_block(channels, training):
    def count(backend):
        block = ConvBlock(channels, 8, padding=1, pool=True, backend=backend).train(training)
        maps = torch.randn(2, channels, 30, 31, requires_grad=channels > 3)
        return flops(lambda: block(maps).sum().backward())

    assert count("auto") == pytest.approx(count("reference"), rel=0.03)  # batch norm is folded


@pytest.fixture(params=["float64", "meta"])
def other_defaults(request):
    """A function that runs another under the defaults that a third library may have set."""

    def run(function):
        if request.param == "meta":
            with torch.device("meta"):
                return function()
        torch.set_default_dtype(torch.float64)
        try:
            return function()
        finally:
            torch.set_default_dtype(torch.float32)

    return run


@pytest.mark.parametrize("backend", ["auto", "torch", "reference"])
@every_path
def test_the_default_type_and_device_do_not_matter(other_defaults, case, backend):
    case = replace(case, biases=(), conv_bias=False, labels=(1, 0, 1))
    tensors, options = FLOAT32.place(case.tensors()), case.options("cpu")

    def function(backend, **tensors):
        return case.output(getattr(tk, case.op)(**tensors, **options, backend=backend))

    def results():
        return differentiate(function, backend, tensors, loss=lambda out: out.square().sum())

    assert_same_bits(other_defaults(results), results())


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_nor_do_they_matter_to_the_modules(other_defaults, training):
    layers, images = Layers().train(training), torch.randn(4, 3, 12, 16)

    def results():
        out = layers(images)
        return out, torch.autograd.grad(out.square().sum(), [*layers.parameters()])

    torch.testing.assert_close(other_defaults(results), results(), rtol=0, atol=0)


def test_lazy_layers_in_the_modules():
    layers, images = Layers(), torch.randn(4, 3, 12, 16)
    layers.blocks[1].conv, layers.align.d.norm = (
        nn.LazyConv2d(8, 3, padding=1),
        nn.LazyBatchNorm2d(),
    )
    layers.relate.u_norm = nn.LazyBatchNorm2d()
    called, fused = layers(images), layers(images)  # the first call makes them plain layers
    assert all(part.fusible() for part in (layers.blocks[1], layers.align, layers.relate))
    assert_within_bounds({"out": fused}, {"out": called})


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize(
    "kinds", [(ConvBlock, tk.TOMM, tk.GPBP), (nn.Conv2d,)], ids=["fused", "convs"]
)
def test_fully_sharded_modules(monkeypatch, request, kinds):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    mesh, plain, images = request.getfixturevalue("mesh"), Layers(), torch.randn(4, 3, 12, 16)
    sharded = copy.deepcopy(plain)
    for module in [*(m for m in sharded.modules() if isinstance(m, kinds)), sharded]:
        fully_shard(module, mesh=mesh)
    for layers in (plain, sharded):
        random_loss(layers(images)).backward()
    got = torch.cat([p.grad.full_tensor().flatten() for p in sharded.parameters()])
    truth = torch.cat([p.grad.flatten() for p in plain.parameters()])
    assert_within_bounds({"dall": got}, {"dall": truth})
