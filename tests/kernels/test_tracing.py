"""The ops in a graph: `torch.export`, `torch.jit.trace`, and what `auto` means when one runs."""

import io
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.export import Dim

import toan_kernels as tk
from toan_kernels.backends import select
from toan_kernels.backends.plan import forget_plans
from toan_kernels.nn import ConvBlock

from .accuracy import Target, assert_same_bits, assert_within_bounds, differentiate, random_loss
from .cases import PATHS, Case
from .test_autograd import CustomCalls

FLOAT32 = Target("cpu")
every_path = pytest.mark.parametrize("case", PATHS.values(), ids=PATHS)
backends = pytest.mark.parametrize("backend", ["auto", "torch"])


class Call(nn.Module):
    def __init__(self, case, backend):
        super().__init__()
        self.case, self.backend = case, backend

    def forward(self, tensors):
        return self.case(self.backend, **tensors)


def dynamic_shapes(case, other, dims):
    """Each axis on which the two cases differ, as the `Dim` that `dims` has for its first size."""
    return {
        name: {
            axis: dims[a] for axis, (a, b) in enumerate(zip(shape, bigger, strict=True)) if a != b
        }
        for (name, shape), bigger in zip(
            case.shapes().items(), other.shapes().values(), strict=True
        )
    }


@backends
@every_path
def test_export_with_every_count_and_side_dynamic(case, backend):
    case = replace(case, lead=(7,), queries=2, ways=3, shots=4, size=(5, 6))
    other = replace(case, lead=(2,), queries=3, ways=2, shots=2, size=(9, 10))
    # A conv's result is two smaller than its input, and `export` sets the sizes 0 and 1 apart.
    dims = {size: Dim(f"size{size}", min=4 if size in (5, 6) else None) for size in range(2, 8)}
    shapes = dynamic_shapes(case, other, dims)
    example = FLOAT32.place(case.tensors())
    program = torch.export.export(
        Call(case, backend), (example,), dynamic_shapes=(shapes,)
    ).module()
    tensors = FLOAT32.place(other.tensors())
    # It was exported without gradients, and still has them.
    got = differentiate(lambda _, **t: program(t), backend, tensors)
    assert_within_bounds(got, differentiate(other, "reference", other.tensors()))


@pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
def test_a_changing_scale_is_compiled_twice_at_most(op):
    case = Case(op, target=False)
    tensors, function = FLOAT32.place(case.tensors()), getattr(tk, op)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    for step, scale in enumerate([0.1, 0.2, 0.35, -0.4]):
        with torch._dynamo.config.patch(error_on_recompile=step > 1):
            got = differentiate(lambda _, s=scale, **t: compiled(**t, scale=s), "auto", tensors)
        assert_within_bounds(got, differentiate(replace(case, scale=scale), "auto", tensors))


def saved_trace(function, *example):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, example, check_trace=False), file)
    file.seek(0)
    return torch.jit.load(file)


tracer_warnings = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore:.*torch.jit.*deprecated"
)


@tracer_warnings
@backends
@every_path
def test_a_saved_trace_takes_new_inputs(case, backend):
    case = replace(case, key_size=(9, 9))
    trace = saved_trace(Call(case, backend), FLOAT32.place(case.tensors()))
    other = replace(case, seed=1, queries=3)
    got = differentiate(lambda _, **t: trace(t), backend, FLOAT32.place(other.tensors()))
    assert_within_bounds(got, differentiate(other, "reference", other.tensors()))


@tracer_warnings
@pytest.mark.parametrize("backend", ["auto", "torch", "reference"])
@pytest.mark.parametrize("op", ["tomm_distance", "nearest"])
def test_a_trace_follows_other_labels_or_refuses(op, backend):
    case = Case(op, labels=(0, 0, 1, 1), value=False, target=False, weights=False)
    query, key = FLOAT32.place(case.tensors()).values()

    def function(labels):
        return case.output(getattr(tk, op)(query, key, labels=labels, backend=backend))

    if backend == "reference":
        with pytest.raises(RuntimeError, match="reference back end reads labels on the host"):
            saved_trace(function, torch.tensor(case.labels))
        return
    trace, labels = saved_trace(function, torch.tensor(case.labels)), torch.tensor([1, 0, 1, 1])
    torch.testing.assert_close(trace(labels), function(labels))
    with pytest.raises(RuntimeError, match=r"labels must lie in 0\.\.1, got 2"):
        trace(torch.tensor([0, 1, 2, 2]))


@tracer_warnings
@backends
@pytest.mark.parametrize("change", [dict(ways=1, shots=2), dict(key_channels=8)], ids=str)
def test_a_trace_refuses_the_sizes_that_it_has_fixed(backend, change):
    case = Case("tomm", shots=1, key_size=(9, 9))
    trace = saved_trace(Call(case, backend), FLOAT32.place(case.tensors()))
    with pytest.raises(RuntimeError, match="unflatten"):
        trace(FLOAT32.place(replace(case, **change).tensors()))


class Layers(nn.Module):
    """Every op of the modules."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(
            *(ConvBlock(c, 8, padding=1, pool=True, bias=False) for c in (3, 8))
        )
        self.align, self.relate = tk.TOMM(8, 8), tk.GPBP(8, 8, 2)

    def forward(self, images):
        maps = self.blocks(images)
        return self.relate(self.align(maps[2:], maps[:2, None]), maps[2:])


@tracer_warnings
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_a_saved_trace_of_the_modules(training):
    layers, (example, images) = Layers().train(training), torch.randn(2, 4, 3, 12, 16)
    assert_within_bounds({"out": saved_trace(layers, example)(images)}, {"out": layers(images)})


@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
@pytest.mark.parametrize("kernels", [True, False], ids=["here", "without-the-extension"])
def test_the_modules_export_and_run_anywhere(monkeypatch, training, kernels):
    layers, example = Layers().train(training), torch.randn(5, 3, 12, 16)
    with torch.set_grad_enabled(training):
        shapes = ({0: Dim("images", min=4)},)
        program = torch.export.export(layers, (example,), dynamic_shapes=shapes).module()

    def results(module, images):
        out = module(images)
        gradients = torch.autograd.grad(random_loss(out), [*module.parameters()])
        return {"out": out, "dall": torch.cat([x.flatten() for x in gradients])}

    images = torch.randn(6, 3, 12, 16)
    truth = results(layers, images)
    if not kernels:
        monkeypatch.setattr(select, "choose", lambda *_: "torch")
        forget_plans()
    assert_within_bounds(results(program, images), truth)


@pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
def test_a_backward_pass_reads_no_statistics_of_another_back_end(monkeypatch, op):
    """Two traced calls of one shape, and `auto` changes its mind after each."""

    def let_auto_take(name):
        monkeypatch.setattr("toan_kernels.backends.cpu.torch_is_faster", lambda x: name == "torch")
        forget_plans()

    case, losses = Case(op), {}
    tensors = FLOAT32.place(case.tensors())
    leaves = {name: x.clone().requires_grad_() for name, x in tensors.items()}
    with CustomCalls():
        for ran in ("torch", "cpu"):
            let_auto_take(ran)
            losses[ran] = random_loss(case("auto", **leaves))
    for ran, loss in losses.items():
        other = "cpu" if ran == "torch" else "torch"
        let_auto_take(other)
        gradients = torch.autograd.grad(loss, [*leaves.values()])
        truth = differentiate(case, other, tensors)
        del truth["out"]
        assert_same_bits(dict(zip(truth, gradients, strict=True)), truth)
