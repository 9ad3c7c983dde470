"""TOMM, GPBP and ConvBlock against the plain layers that they stand for, in float64."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import toan_kernels as tk
from toan_kernels.nn import ConvBlock

from .accuracy import assert_within_bounds, random_loss
from .test_autograd import CustomCalls

modes = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


def randomised(module):
    """Batch norms far from the identity, with scales of both signs: a pool must not assume one."""
    for norm in module.modules():
        if isinstance(norm, nn.BatchNorm2d):
            with torch.no_grad():
                norm.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(norm.weight).sign())
                norm.bias.normal_(0, 0.3)
                norm.running_mean.normal_(0, 0.3)
                norm.running_var.uniform_(0.5, 2)
    return module


def results(module, forward, inputs):
    """The output, the gradients of inputs and parameters, and the running statistics."""
    like = [*module.parameters(), *inputs][0]
    inputs = [x.detach().to(like).requires_grad_() for x in inputs]
    out = forward(module, *inputs)
    random_loss(out).backward()
    # Joined, because batch norm cancels a conv's bias, whose gradient alone is only rounding.
    layers = {
        f"d{name}": torch.cat([p.grad.flatten() for p in layer.parameters(recurse=False)])
        for name, layer in module.named_modules()
        if list(layer.parameters(recurse=False))
    }
    gradients = {f"dinput{i}": x.grad for i, x in enumerate(inputs)}
    return {
        "out": out,
        **gradients,
        **layers,
        **{f"state.{k}": v for k, v in module.named_buffers()},
    }


def compare(target, module, forward, plain_forward, *inputs):
    inputs = [x.to(target.device) for x in inputs]
    module = randomised(module).to(target.device)
    truth = results(copy.deepcopy(module).double(), plain_forward, [x.double() for x in inputs])
    assert_within_bounds(results(module, forward, inputs), truth)


def plain_tomm(module, query, support, softmax):
    def embed(d, x):
        return F.leaky_relu(d.norm(d.conv(x)), 0.2)

    images = [query, support.flatten(0, 1)]
    if module.d_query is not None:
        images = embed(module.d_query, images[0]), embed(module.d, images[1])
    elif module.d is not None:
        images = embed(module.d, torch.cat(images)).split([len(x) for x in images])
    key = images[1].unflatten(0, support.shape[:2])
    return tk.tomm(images[0], key, support, softmax=softmax, backend="reference")


@modes
@pytest.mark.parametrize(
    ("key_channels", "shared", "softmax", "parameters"),
    [(8, True, "per_shot", 120), (8, False, "joint", 240), (None, True, "per_shot", 0)],
)
def test_tomm(fast, key_channels, shared, softmax, parameters, training):
    module = tk.TOMM(12, key_channels, shared=shared, softmax=softmax, backend=fast.backend)
    assert sum(p.numel() for p in module.parameters()) == parameters
    compare(
        fast,
        module.train(training),
        nn.Module.__call__,
        lambda *arguments: plain_tomm(*arguments, softmax),
        torch.randn(2, 12, 4, 5),
        torch.randn(2, 2, 12, 4, 5),
    )


def test_tomm_takes_labels(fast):
    def with_labels(module, query, support):
        labels = torch.tensor([1, 0, 1, 0], device=fast.device)
        return module(query, support.flatten(0, 1)[[2, 0, 3, 1]], labels)

    module = tk.TOMM(12, 8, backend=fast.backend)
    inputs = torch.randn(2, 12, 4, 5), torch.randn(2, 2, 12, 4, 5)
    compare(fast, module, with_labels, lambda *a: plain_tomm(*a, "per_shot"), *inputs)


def plain_gpbp(module, prototypes, query, conv_weight=None, conv_bias=None, conv_padding=0):
    left = F.relu(module.u_norm(module.u(prototypes.flatten(0, 1))))
    right = F.relu(module.v_norm(module.v(query)))
    z = left * right.repeat_interleave(prototypes.shape[1], 0)
    if conv_weight is not None:
        z = F.conv2d(z, conv_weight, conv_bias, padding=conv_padding)
    return z.unflatten(0, prototypes.shape[:2])


def gpbp_inputs(mean=0.3):
    return torch.randn(2, 3, 12, 4, 5) + mean, torch.randn(2, 12, 4, 5) + mean


@modes
@pytest.mark.parametrize("padding", [None, 0, 1], ids=["no-conv", "conv", "padded-conv"])
def test_gpbp(fast, padding, training):
    conv = () if padding is None else (torch.randn(5, 24, 3, 3), torch.randn(5))
    compare(
        fast,
        tk.GPBP(12, 24, 3, backend=fast.backend).train(training),
        lambda module, *inputs: module(*inputs, conv_padding=padding or 0),
        lambda *arguments: plain_gpbp(*arguments, conv_padding=padding),
        *gpbp_inputs(),
        *conv,
    )


def test_gpbp_batch_norm_from_moments_is_exact_over_several_steps():
    module = randomised(tk.GPBP(12, 24, 3, backend="reference")).double()
    plain = copy.deepcopy(module)
    for _ in range(3):
        inputs = gpbp_inputs()
        got, truth = results(module, nn.Module.__call__, inputs), results(plain, plain_gpbp, inputs)
        torch.testing.assert_close(got, truth, rtol=1e-10, atol=1e-10)


def test_gpbp_variance_survives_a_large_mean(target):
    module = tk.GPBP(12, 24, 3, backend=target.backend).to(target.device)
    plain = copy.deepcopy(module).double()
    inputs = [x.to(target.device) for x in gpbp_inputs(mean=1000)]
    module(*inputs)
    plain_gpbp(plain, *(x.double() for x in inputs))
    assert_within_bounds(dict(module.named_buffers()), dict(plain.named_buffers()))


def test_gpbp_statistics_stay_out_of_autocast(fast):
    module = tk.GPBP(12, 24, 3, backend=fast.backend).to(fast.device)
    plain, inputs = copy.deepcopy(module).double(), [x.to(fast.device) for x in gpbp_inputs()]
    with torch.autocast(fast.device, torch.float16):
        assert module(*inputs).dtype == torch.float16
    plain_gpbp(plain, *(x.double() for x in inputs))
    assert_within_bounds(dict(module.named_buffers()), dict(plain.named_buffers()))


def test_gpbp_follows_the_mode_of_its_batch_norms(fast):
    module = tk.GPBP(12, 24, 3, backend=fast.backend).train()
    module.u_norm.eval()
    compare(fast, module, nn.Module.__call__, plain_gpbp, *gpbp_inputs())


def test_gpbp_folded(fast):
    def folded(module, *inputs):
        return tk.gpbp(*inputs, **module.folded(), backend=fast.backend)

    compare(fast, tk.GPBP(12, 24, 3).eval(), folded, plain_gpbp, *gpbp_inputs())


def plain_block(pool, slope):
    def forward(block, x):
        x = F.leaky_relu(block.norm(block.conv(x)), slope)
        return F.max_pool2d(x, 2) if pool else x

    return forward


@modes
@pytest.mark.parametrize(
    ("channels", "size", "options"),
    [
        ((3, 64), (14, 14), dict(padding=0, pool=True)),
        ((3, 64), (13, 11), dict(padding=1, pool=True, slope=0.2, bias=False)),
        ((3, 20), (6, 9), dict(padding=0, pool=False)),
        ((1, 1), (5, 4), dict(padding=1, pool=False)),
        ((64, 64), (13, 13), dict(padding=0, pool=True)),
        ((64, 64), (19, 19), dict(padding=1, pool=False)),
        ((64, 64), (8, 8), dict(padding=0, pool=True)),
        ((64, 64), (7, 10), dict(padding=1, pool=True, slope=0.2, bias=False)),
        ((5, 7), (7, 9), dict(padding=1, pool=False, slope=0.2)),
        ((48, 83), (4, 5), dict(padding=0, pool=True)),
        ((130, 17), (3, 3), dict(padding=0, pool=False)),
        ((640, 16), (1, 2), dict(padding=1, pool=False)),
        ((16, 256), (2, 3), dict(padding=1, pool=True)),
        ((8, 8), (4, 150), dict(padding=0, pool=True)),
    ],
    ids=lambda value: "-".join(map(str, value.values() if isinstance(value, dict) else value)),
)
def test_conv_block(simd, channels, size, options, training):
    block = ConvBlock(*channels, **options, backend="cpu").train(training)
    plain = plain_block(options["pool"], options.get("slope", 0.0))
    x = torch.randn(5, channels[0], *size)
    compare(simd, block, nn.Module.__call__, plain, x)

    # Without autograd the block may take another path.
    with torch.no_grad():
        truth = plain(copy.deepcopy(block).double(), x.double())
        got = block(x.contiguous(memory_format=torch.channels_last))
    assert_within_bounds({"out": got}, {"out": truth})


@modes
@pytest.mark.parametrize(
    ("outputs", "size", "options"),
    [
        (64, (14, 14), dict(padding=0)),
        (20, (13, 11), dict(padding=1, slope=0.2, bias=False)),
        (83, (4, 41), dict(padding=0, slope=0.2)),
    ],
    ids=str,
)
@pytest.mark.parametrize("mean", [0, 5])
def test_the_stem_trains_on_images_that_need_no_gradient(
    simd, outputs, size, options, mean, training
):
    block = randomised(ConvBlock(3, outputs, pool=True, **options, backend="cpu")).train(training)
    plain, images = plain_block(True, options.get("slope", 0.0)), torch.randn(5, 3, *size) + mean
    truth = results(copy.deepcopy(block).double(), lambda m: plain(m, images.double()), [])
    with CustomCalls() as mode:
        got = results(block, lambda m: m(images), [])
    assert "toan::stem_backward" in {op.name() for op, *_ in mode.calls}
    assert_within_bounds(got, truth)


@modes
@pytest.mark.parametrize("pool", [True, False])
def test_conv_block_finishes_a_conv_run_by_its_caller(simd, pool, training):
    def forward(block, x):
        return block.finish(F.conv2d(x, *block.conv_parameters()))

    block = ConvBlock(6, 20, padding=0, pool=pool, backend="cpu").train(training)
    compare(simd, block, forward, plain_block(pool, 0.0), torch.randn(3, 6, 9, 11))


@modes
def test_conv_block_gives_a_tied_pool_one_gradient(simd, training):
    def forward(block, y):
        return block.finish(y)

    def plain(block, y):
        # In eval mode the batch norm is already in the caller's conv.
        return F.max_pool2d(F.relu(block.norm(y) if training else y), 2)

    block = ConvBlock(1, 20, padding=0, pool=True, backend="cpu").train(training)
    y = torch.randn(3, 20, 2, 3).repeat_interleave(2, -1).repeat_interleave(2, -2)
    gradients = []
    for module, function, dtype in [
        (copy.deepcopy(block).double(), plain, torch.float64),
        (block, forward, torch.float32),
    ]:
        leaf = y.to(dtype, copy=True).requires_grad_()
        random_loss(function(module, leaf)).backward()
        gradients.append({"dy": leaf.grad})
    assert_within_bounds(gradients[1], gradients[0])


def test_conv_block_variance_survives_a_large_mean(simd):
    block = ConvBlock(1, 20, padding=0, pool=True, bias=False, backend="cpu")
    plain, y = copy.deepcopy(block).double(), torch.randn(8, 20, 30, 30) + 100
    block.finish(y)
    plain.norm(y.double())
    assert_within_bounds(dict(block.named_buffers()), dict(plain.named_buffers()))


@pytest.mark.parametrize("channels", [3, 64])
def test_conv_block_keeps_nan_in_its_image(simd, channels):
    block = ConvBlock(channels, 64, padding=1, pool=True, backend="cpu").eval()
    x = torch.randn(3, channels, 7, 7)
    with torch.no_grad():
        clean = block(x)
        x[1, 0, 3, 3] = torch.nan
        out = block(x)
    assert torch.equal(out[[0, 2]], clean[[0, 2]])
    assert out[1].isnan().any(), "the bad value was hidden"
