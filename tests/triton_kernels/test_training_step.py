"""A whole training step on the Triton back end: its launches, and where a few steps lead."""

import copy
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import toan
from benchmarks.gpu.compiler import stand_in
from toan.training.layout import channels_last_weights
from toan_kernels import private
from toan_kernels.backends import select
from toan_kernels.backends.triton.launch import Launch
from toan_kernels.nn import ConvBlock

from ..kernels.accuracy import Target, assert_within_bounds, relative_error
from .blocks import Block, check_block

aten = torch.ops.aten
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NO_LAUNCH = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided}
NO_LAUNCH |= {aten.new_empty_strided, aten._unsafe_view, aten.promote_types}


def on_backend(model, backend):
    for module in model.modules():
        if hasattr(module, "backend"):
            module.backend = backend
    return model.train()


def train(model, optimizer, support, query, target, dtype=torch.float32):
    """One step, as the benchmark takes it."""
    optimizer.zero_grad()
    with torch.autocast(query.device.type, dtype, enabled=dtype != torch.float32):
        logits = model(support, None, query).to(query.dtype)
    loss = F.mse_loss(logits.sigmoid(), target)
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss.detach()


class Launches(TorchDispatchMode):
    """Counts each of PyTorch's ops that isn't a view or an allocation as one launch.

    cuDNN takes one more for a bias, for each further gradient, and for a weight that it must copy.
    """

    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        def copies(weight):
            return not weight.is_contiguous(memory_format=torch.channels_last)

        name, count = op.overloadpacket, 1
        if name is aten.convolution:
            count = 1 + (args[2] is not None) + copies(args[1])
        elif name is aten.convolution_backward:
            count = sum(args[-1]) + copies(args[2])
        if op.namespace == "aten" and not op.is_view and name not in NO_LAUNCH:
            self.counts[name.__name__] += count
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_step_of_toan_takes_at_most_200_launches(monkeypatch, dtype):
    """CPU tensors take the path of an H100, and no Triton kernel runs.

    A few of PyTorch's ops launch twice, so this counts 374 for a step in which the H100's profiler
    saw 401. The bound allows for those 27.
    """
    launches = Launches()
    monkeypatch.setattr(
        Launch, "__call__", lambda self, *_: launches.counts.update([self.kernel.fn.__name__])
    )
    monkeypatch.setattr(select, "why_not", lambda *_: None)
    monkeypatch.setattr(private, "is_intercepted", lambda: False)
    monkeypatch.setattr("toan.models.base.check_pixels", lambda *_: None)  # only the CPU checks
    model = on_backend(toan.create_model("toan", bilinear_dim=1024), "triton")
    support, query = torch.rand(2, 1, 3, 84, 84), torch.rand(3, 3, 84, 84)
    target = torch.eye(3, 2)
    with stand_in(90, tf32=True), channels_last_weights(model):
        torch.backends.cuda.matmul.fp32_precision = "ieee"  # PyTorch's defaults
        optimizer = torch.optim.Adam(model.parameters(), 0.0, fused=True)
        train(model, optimizer, support, query, target, dtype)
        launches.counts.clear()
        with launches:
            train(model, optimizer, support, query, target, dtype)
    assert launches.counts["gpbp_roll_inputs_kernel"] == 1
    assert launches.counts.total() <= 200 - 27, launches.counts


@pytest.mark.slow
def test_a_few_steps_follow_the_reference(monkeypatch):
    """Plain gradient descent: Adam would blow the rounding of a gradient of 0 up to a step."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    start = toan.create_model("toan", image_size=22, bilinear_dim=32).to(DEVICE)
    for name, parameter in start.named_parameters():
        if name.endswith("conv.bias"):
            parameter.detach().normal_()
    episode = torch.rand(2, 1, 3, 22, 22), torch.rand(2, 3, 22, 22), torch.eye(2)

    def changes(backend, dtype):
        model = on_backend(copy.deepcopy(start), backend).to(dtype)
        with channels_last_weights(model):
            optimizer = torch.optim.SGD(model.parameters(), 0.05)
            losses = [
                train(model, optimizer, *(t.to(DEVICE, dtype) for t in episode)) for _ in "123"
            ]
        state = model.state_dict()
        assert all(tensor.is_contiguous() for tensor in state.values())
        moved = {name: state[name] - before for name, before in start.state_dict().items()}
        return moved | {"losses": torch.stack(losses)}

    got, truth = changes("triton", torch.float32), changes("reference", torch.float64)
    assert truth["losses"][-1] < 0.9 * truth["losses"][0]
    for name, true in truth.items():
        if name.endswith("conv.bias"):
            assert not got[name].any() and true.abs().max() < 1e-12, name
        else:
            assert relative_error(got[name], true) < 1e-3, name


@pytest.mark.parametrize("momentum", [None, 0.3])
@pytest.mark.parametrize("channels", [3, 4])
def test_running_statistics_include_the_bias_and_reach_buffers_that_are_views(channels, momentum):
    torch.manual_seed(0)
    block = ConvBlock(channels, 5, padding=0, pool=True, backend="triton").to(DEVICE)
    block.norm.momentum = momentum
    block.norm.running_mean = torch.zeros(11, device=DEVICE)[1::2]
    plain = copy.deepcopy(block).double()
    for maps in torch.randn(2, 2, channels, 4, 6, device=DEVICE):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            block(maps).sum().backward()
        plain.norm(plain.conv(maps.double()))
    assert_within_bounds(dict(block.named_buffers()), dict(plain.named_buffers()))
    assert not block.conv.bias.grad.any()


@pytest.mark.skipif(DEVICE == "cuda", reason="`test_block_kernels` has this case there")
def test_the_inputs_mean_cancels_in_a_folded_stem_under_tf32():
    with stand_in(90, tf32=True, sms=2):
        block = Block((3, 16), (4, 41), padding=1, bias=False, mean=5)
        check_block(Target("triton", tf32=True), block, training=True)


@pytest.mark.parametrize("how", ["compiled", "second derivatives"])
def test_the_folded_stem_under_autograds_other_modes(monkeypatch, how):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)
    start, images = ConvBlock(3, 5, padding=0, pool=True, slope=0.2), torch.randn(2, 3, 6, 6)

    def results(backend, dtype):
        block = on_backend(copy.deepcopy(start), backend).to(DEVICE, dtype)
        compiled = how == "compiled" and backend == "triton"
        call = torch.compile(block, backend="aot_eager", fullgraph=True) if compiled else block
        loss = call(images.to(DEVICE, dtype)).square().mean()
        if how == "second derivatives":
            (gradient,) = torch.autograd.grad(loss, block.conv.weight, create_graph=True)
            loss = gradient.square().sum()
        loss.backward()
        gradients = {"dweight": block.conv.weight.grad, "dgain": block.norm.weight.grad}
        return gradients | dict(block.named_buffers())

    assert_within_bounds(results("triton", torch.float32), results("reference", torch.float64))
