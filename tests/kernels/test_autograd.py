"""The ops inside PyTorch: opcheck, torch.compile, autocast, inference mode, second derivatives."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import toan_kernels as tk

from .accuracy import assert_same_bits, assert_within_bounds, differentiate
from .cases import PATHS, Case

TINY = dict(queries=1, shots=1, size=(3, 4), key_size=(2, 3), groups=1, bilinear_dim=16)
LONGEST = Case("tomm_gpbp", conv=8, labels=(1, 0, 1), **TINY)

every_path = pytest.mark.parametrize(
    "case", [replace(c, **TINY) for c in PATHS.values()], ids=PATHS
)


class CustomCalls(TorchDispatchMode):
    """Records each call of an op that isn't PyTorch's own."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace.startswith("toan"):
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


@every_path
def test_opcheck(fast, case):
    with CustomCalls() as mode:
        differentiate(case, fast.backend, fast.place(case.tensors()))
    assert len(mode.calls) >= 2, "the forward and the backward pass are each a custom op"
    for index, (op, args, kwargs) in enumerate(mode.calls):

        def leaf(x, forward=index == 0):
            return x.detach().requires_grad_(forward and x.is_floating_point())

        # Tracing is slow, and test_compile does it on the whole chain.
        tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
        tests += ["test_aot_dispatch_dynamic"] * (index == 0 and not fast.interpreted)
        torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, args), kwargs, test_utils=tests)


def compiled(case, device, **how):
    torch.compiler.reset()
    options = case.options(device)
    op = getattr(tk, case.op)
    return torch.compile(
        lambda backend, **t: op(**t, **options, backend=backend), fullgraph=True, **how
    )


@pytest.mark.parametrize(
    "case",
    [Case("tomm", **TINY), Case("gpbp", biases=(), **TINY), LONGEST],
    ids=lambda case: case.op,
)
def test_compile(fast, case):
    tensors = fast.place(case.tensors())
    got = differentiate(compiled(case, fast.device, backend="aot_eager"), fast.backend, tensors)
    assert_same_bits(got, differentiate(case, fast.backend, tensors))


def test_compile_once_for_any_number_of_queries(fast):
    function = compiled(LONGEST, fast.device, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries in (2, 3):
            tensors = fast.place(replace(LONGEST, queries=queries).tensors())
            for name in ("query", "query_features"):
                torch._dynamo.mark_dynamic(tensors[name], 0)
            assert torch.equal(function(fast.backend, **tensors), LONGEST(fast.backend, **tensors))


def test_inductor(fast):
    # Inductor asserts that the real strides are the fake ones. These inputs need no copy, so it
    # has next to no code of its own to build.
    case = replace(LONGEST, labels=None)
    tensors = fast.place(case.tensors())
    got = differentiate(compiled(case, fast.device), fast.backend, tensors)
    assert_within_bounds(got, differentiate(case, fast.backend, tensors))


@every_path
@pytest.mark.parametrize("activations", ["half", "float32"])
def test_autocast(fast, case, activations):
    dtype = torch.float16 if fast.interpreted else torch.bfloat16
    case = replace(case, size=(6, 5))

    def under_autocast(backend, **tensors):
        with torch.autocast(fast.device, dtype):
            return case(backend, **tensors)

    tensors = {
        name: x.to(dtype) if activations == "half" and x.dim() >= 4 and name != "conv_weight" else x
        for name, x in fast.place(case.tensors()).items()
    }
    truth = differentiate(case, "reference", {name: x.double() for name, x in tensors.items()})
    plain = differentiate(under_autocast, "reference", tensors)
    got = differentiate(under_autocast, fast.backend, tensors)
    assert got["out"].dtype == plain["out"].dtype == dtype
    assert all(got[f"d{name}"].dtype == x.dtype for name, x in tensors.items())
    assert_within_bounds(got, truth, plain)


def test_autocast_leaves_float64_alone():
    tensors = LONGEST.tensors()
    with torch.autocast("cpu", torch.bfloat16):
        out = LONGEST("auto", **tensors)
    assert torch.equal(out, LONGEST("reference", **tensors))


def test_training_after_inference_mode(fast):
    case = replace(LONGEST, labels=None, ways=3, biases=(), conv_bias=False)
    tensors = fast.place(case.tensors())
    with torch.inference_mode():
        out = case(fast.backend, **tensors)
    assert torch.equal(differentiate(case, fast.backend, tensors)["out"], out)


def test_backward_twice_through_a_retained_graph(fast):
    tensors = {name: x.requires_grad_() for name, x in fast.place(LONGEST.tensors()).items()}
    loss = LONGEST(fast.backend, **tensors).square().sum()
    first, second = (
        torch.autograd.grad(loss, list(tensors.values()), retain_graph=True) for _ in "12"
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def second_derivative(case, backend, tensors):
    query = tensors["query"].requires_grad_()
    loss = case(backend, **tensors).square().sum()
    (gradient,) = torch.autograd.grad(loss, query, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), query)[0]


@every_path
def test_second_derivatives_point_to_the_reference(fast, case):
    with pytest.raises(RuntimeError, match="reference"):
        second_derivative(case, fast.backend, fast.place(case.tensors()))


def test_the_reference_has_second_derivatives():
    case = Case("tomm_gpbp", **TINY | dict(key_channels=2, channels=2, bilinear_dim=2), conv=1)
    tensors = case.tensors()
    query = tensors.pop("query").requires_grad_()
    assert torch.autograd.gradgradcheck(lambda q: case("reference", query=q, **tensors), query)
