"""The ops inside PyTorch: opcheck, torch.compile, autocast, inference mode."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import toan_kernels as tk
from toan_kernels.nn import ConvBlock

from .accuracy import assert_same_bits, assert_within_bounds, differentiate
from .cases import PATHS, Case
from .conftest import DEVICE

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


def opcheck_each(calls, trace):
    for op, args, kwargs in calls:
        forward = not op.name().endswith(("_backward", "moments", "_gradient"))

        def leaf(x, forward=forward):
            return x.detach().requires_grad_(forward and x.is_floating_point())

        tests = ["test_schema", "test_autograd_registration", "test_faketensor"]
        tests += ["test_aot_dispatch_dynamic"] * (forward and trace)
        torch.library.opcheck(op, tree_map_only(torch.Tensor, leaf, args), kwargs, test_utils=tests)
    return {op.name().removeprefix("toan::") for op, *_ in calls}


@every_path
def test_opcheck(fast, case):
    one_pass = case.op == "tomm_gpbp"
    with CustomCalls() as mode:
        differentiate(case, fast.backend, fast.place(case.tensors()), () if one_pass else None)
    # Tracing is slow in the interpreter, and test_compile does it on the whole chain.
    names = opcheck_each(mode.calls, trace=not fast.interpreted)
    assert names == {case.op} | (set() if one_pass else {f"{case.op}_backward"})


def test_opcheck_of_every_other_op():
    pytest.importorskip("triton")  # which alone has `batch_fold`
    blocks = torch.nn.Sequential(*(ConvBlock(c, 5, padding=1, pool=True) for c in (3, 5)))
    images, maps = torch.randn(2, 3, 8, 9), torch.randn(2, 1, 4, 3, 3, requires_grad=True)
    with CustomCalls() as mode:
        blocks(images).sum().backward()
        with torch.no_grad():
            blocks[1].finish(blocks.eval()(images))
        tk.GPBP(4, 8, 2)(maps, maps[:, 0]).sum().backward()
        on_triton = maps.to(DEVICE)
        tk.GPBP(4, 8, 2, backend="triton").to(DEVICE)(on_triton, on_triton[:, 0]).sum().backward()
        tk.tomm(maps[:, 0], maps[:, 0], labels=torch.tensor([1, 0]))
    above = {name + suffix for name in tk.__all__ for suffix in ("", "_backward")}
    calls = {op.name(): (op, *rest) for op, *rest in mode.calls[::-1] if op.name()[6:] not in above}
    defined = {n[6:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("toan::")}
    assert opcheck_each(calls.values(), trace=False) == defined - above


def compiled(case, device, **how):
    torch.compiler.reset()
    options = case.options(device)
    op = getattr(tk, case.op)
    return torch.compile(
        lambda backend, **t: case.output(op(**t, **options, backend=backend)), fullgraph=True, **how
    )


@pytest.mark.parametrize(
    "case",
    [
        Case("tomm", **TINY),
        Case("tomm_distance", **TINY),
        Case("nearest", **TINY, mask=True),
        Case("gpbp", biases=(), **TINY),
        LONGEST,
    ],
    ids=lambda case: case.op,
)
def test_compile(fast, case):
    tensors = fast.place(case.tensors())
    got = differentiate(compiled(case, fast.device, backend="aot_eager"), fast.backend, tensors)
    assert_same_bits(got, differentiate(case, fast.backend, tensors))


@pytest.mark.parametrize(
    "case",
    [
        Case("tomm_distance", **TINY | dict(key_size=(9, 9)), mask=True),
        Case("tomm", **TINY, labels=(1, 0, 1), softmax="joint", dropout=0.5),
        Case("nearest", **TINY, labels=(1, 0, 1), metric="euclidean"),
        LONGEST,
    ],
    ids=lambda case: case.op,
)
def test_the_torch_back_end_compiles_for_any_number_of_queries(case):
    function = compiled(case, "cpu", backend="aot_eager")

    def seeded(*args, **tensors):
        torch.manual_seed(case.seed)
        for name in {"query", "query_features", "target", "weights"} & tensors.keys():
            torch._dynamo.mark_dynamic(tensors[name], 0)
        return function(*args, **tensors)

    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries in (2, 3):
            tensors = replace(case, queries=queries).tensors()
            assert_within_bounds(*(differentiate(f, "torch", tensors) for f in (seeded, case)))


def test_compile_once_for_any_number_of_queries(fast):
    function = compiled(LONGEST, fast.device, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        for queries in (2, 3):
            tensors = fast.place(replace(LONGEST, queries=queries).tensors())
            for name in ("query", "query_features"):
                torch._dynamo.mark_dynamic(tensors[name], 0)
            assert torch.equal(function(fast.backend, **tensors), LONGEST(fast.backend, **tensors))


@pytest.mark.slow  # Inductor builds C++ of its own for these
@pytest.mark.parametrize(
    "case", [Case("tomm_distance", **TINY), Case("nearest", **TINY)], ids=lambda case: case.op
)
def test_inductor_with_auto(fast, case):
    if fast.interpreted:
        pytest.skip("auto never takes the interpreter")
    tensors = fast.place(case.tensors())
    got = differentiate(compiled(case, fast.device), "auto", tensors)
    assert_within_bounds(got, differentiate(case, "auto", tensors))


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
    expected = torch.float32 if case.op in ("tomm_distance", "nearest") else dtype
    assert got["out"].dtype == plain["out"].dtype == expected
    assert all(got[f"d{name}"].dtype == x.dtype for name, x in tensors.items())
    assert_within_bounds(got, truth, plain)


def test_autocast_leaves_float64_alone():
    tensors = LONGEST.tensors()
    with torch.autocast("cpu", torch.bfloat16):
        out = LONGEST("auto", **tensors)
    torch.testing.assert_close(out, LONGEST("reference", **tensors), rtol=1e-12, atol=1e-12)


def test_training_after_inference_mode(fast):
    case = replace(LONGEST, labels=None, ways=3, biases=(), conv_bias=False)
    tensors = fast.place(case.tensors())
    with torch.inference_mode():
        out = case(fast.backend, **tensors)
    assert_within_bounds({"out": differentiate(case, fast.backend, tensors)["out"]}, {"out": out})


def test_backward_twice_through_a_retained_graph(fast):
    tensors = {name: x.requires_grad_() for name, x in fast.place(LONGEST.tensors()).items()}
    loss = LONGEST(fast.backend, **tensors).square().sum()
    first, second = (
        torch.autograd.grad(loss, list(tensors.values()), retain_graph=True) for _ in "12"
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
