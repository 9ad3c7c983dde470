"""The cuda back end: on a Hopper GPU, or with no GPU on the stand-in of tests/cuda_kernel."""

from dataclasses import replace

import pytest
import torch

import toan_kernels as tk
from toan_kernels.backends import why_not

from .accuracy import Target, assert_same_bits, check, differentiate, relative_error
from .cases import Case
from .test_gpu import capture

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
HALF = [Target("cuda", DEVICE, dtype) for dtype in (torch.bfloat16, torch.float16)]
TF32 = Target("cuda", DEVICE, tf32=True)
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

SIZES = dict(key_channels=64, channels=64, groups=4, bilinear_dim=64, conv=64, size=(10, 10))
SMALL = Case("tomm_gpbp", shots=1, pool=True, **SIZES)
GPBP = replace(SMALL, op="gpbp", pool=False)
# On a GPU, more pairs than twice its SMs, so that each program walks over several.
PAPER = replace(SMALL, size=(19, 19), bilinear_dim=1024, ways=5, queries=75 if ON_GPU else 1)
CASES = {
    "paper": PAPER,
    "shots": replace(SMALL, shots=3, queries=3, bilinear_dim=128),
    "labels": replace(SMALL, labels=(2, 0, 2, 1, 2, 0), ways=3),
    "labels-at-one-shot": replace(SMALL, labels=(1, 0)),
    "episodes": replace(SMALL, lead=(2, 2)),
    "episodes-with-labels": replace(SMALL, lead=(3,), labels=(1, 0, 1)),
    "unpooled": replace(SMALL, size=(13, 13), pool=False),
    "pooled-afterwards": replace(SMALL, size=(14, 14)),
    "other-keys": replace(SMALL, size=(11, 11), key_size=(3, 43), scale=0.3, softmax="joint"),
    "no-biases": replace(SMALL, biases=(), conv_bias=False),
    "gpbp": replace(GPBP, lead=(2,), size=(19, 19), bilinear_dim=128),
}


def _fixture(targets):
    @pytest.fixture(params=targets, ids=str)
    def fixture(request):
        from ..cuda_kernel.stand_in import standing_in, tf32_convs

        if ON_GPU and (reason := why_not("cuda", torch.device("cuda", 0), torch.float16)):
            pytest.skip(reason)
        with tf32_convs() if ON_GPU else standing_in():
            yield request.param

    return fixture


hopper, half, bfloat16, tf32 = map(_fixture, ([*HALF, TF32], HALF, HALF[:1], [TF32]))


def forward(case, tensors, backend="cuda"):
    return differentiate(case, backend, tensors, wanted=())


@pytest.mark.parametrize("name", CASES)
def test_one_pass(hopper, name):
    if hopper.tf32 and name == "paper" and not ON_GPU:
        pytest.skip("its attention takes long in the interpreter")
    check(hopper, CASES[name], wanted=())


def test_gpbp_has_tritons_gradients(hopper):
    if hopper.dtype == torch.bfloat16 and not ON_GPU:
        pytest.skip("the interpreter's bfloat16 is wrong")
    case = replace(GPBP, queries=1)
    tensors = hopper.place(case.tensors())
    got, on_triton = (differentiate(case, backend, tensors) for backend in ("cuda", "triton"))
    assert torch.equal(got.pop("out"), forward(case, tensors)["out"])
    del on_triton["out"]
    assert_same_bits(got, on_triton)


@pytest.mark.parametrize("side", [10, 13], ids=["in the kernel", "afterwards"])
def test_the_slope_follows_the_pool(bfloat16, side):
    tensors = bfloat16.place(replace(SMALL, size=(side, side)).tensors())
    linear = tk.tomm_gpbp(**tensors, conv_pool=True, backend="cuda")
    leaky = tk.tomm_gpbp(**tensors, conv_pool=True, conv_slope=0.25, backend="cuda")
    assert (linear < 0).any() and torch.equal(leaky, torch.nn.functional.leaky_relu(linear, 0.25))


@pytest.mark.parametrize("name, factor", [("prototypes", 1e12), ("query", 1e-12), ("query", 0)])
def test_float32_gives_each_pair_its_own_scale(tf32, name, factor):
    case = replace(GPBP, biases=(), conv_bias=False)
    tensors = tf32.place(case.tensors())
    tensors["prototypes"] *= 100
    ordinary = forward(case, tensors)["out"]
    tensors[name][0] *= factor
    scaled = forward(case, tensors)["out"]
    assert torch.equal(scaled[1], ordinary[1])
    assert relative_error(scaled[0], factor * ordinary[0].double()) < 1e-3


@pytest.mark.parametrize("name", ["u", "v", "conv_weight"])
@pytest.mark.parametrize("factor", [2.0**40, 2.0**-40])
def test_float32_weights_may_have_any_size(tf32, name, factor):
    case = replace(GPBP, biases=(), conv_bias=False, bilinear_dim=384)
    tensors = tf32.place(case.tensors())
    tensors[name][-1] *= 300  # the largest lies in the last share of the last program
    ordinary = check(tf32, case, tensors, wanted=())["out"]
    scaled = forward(case, tensors | {name: factor * tensors[name]})["out"]
    assert torch.equal(scaled, factor * ordinary)


def test_a_nan_spoils_only_the_outputs_that_it_reaches(hopper):
    tensors = hopper.place(GPBP.tensors())
    tensors["query"][0, 5, 0, 0] = torch.nan
    got, truth = forward(GPBP, tensors), forward(GPBP, tensors, "reference")
    assert got["out"].isnan().any(-3).nonzero().tolist() == [[0, 0, 0, 0], [0, 1, 0, 0]]
    assert relative_error(got["out"][0, ..., 4:, 4:], truth["out"][0, ..., 4:, 4:]) < 0.02


def test_tensors_that_start_at_any_address(half):
    def shifted(tensor):
        flat = torch.cat([tensor.new_zeros(1), tensor.flatten()])
        return flat[1:].view(tensor.shape)

    tensors = half.place(SMALL.tensors())
    moved = {
        name: shifted(t.movedim(-3, -1)).movedim(-1, -3) if t.shape[-1] == 10 else shifted(t)
        for name, t in tensors.items()
    }
    assert_same_bits(forward(SMALL, moved), forward(SMALL, tensors))


@pytest.mark.parametrize(
    "changes, limit",
    [
        (dict(conv=None, pool=False), "needs a conv_weight$"),
        (dict(conv=32), "64 output channels, got 32"),
        (dict(padding=1), "conv_padding=0, got 1"),
        (dict(groups=2), "64 channels in 4 groups, got 64 in 2"),
        (dict(channels=128), "64 channels in 4 groups, got 128 in 4"),
        (dict(bilinear_dim=192), "M of 64 or a multiple of 128 .* got 192"),
        (dict(size=(20, 20)), "side of 10 to 19, got 20×20"),
        (dict(size=(9, 9)), "side of 10 to 19, got 9×9"),
        (dict(size=(10, 11)), "square maps .* got 10×11"),
        (dict(key_channels=32), "keys of 64 channels, got 32"),
        (dict(key_size=(5, 77)), "at most 384 positions, got 385"),
        (dict(shots=2, softmax="joint"), 'softmax="per_shot"'),
        (dict(scale=-1.0), "positive scale"),
        (dict(scale=0.0), "positive scale"),
    ],
)
def test_a_call_past_a_limit_is_refused_by_name(bfloat16, changes, limit):
    case = replace(SMALL, **changes)
    with pytest.raises(ValueError, match=f"cuda back end can't run .* tomm_gpbp: it .*{limit}"):
        forward(case, bfloat16.place(case.tensors()))


def test_float32_is_refused_where_tf32_is_off(tf32):
    tensors = tf32.place(GPBP.tensors())
    forward(GPBP, tensors)
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        pytest.raises(ValueError, match="TF32, which is turned off"),
    ):
        forward(GPBP, tensors)


def test_another_op_runs_on_triton(tf32):
    case = Case("tomm")
    tensors = tf32.place(case.tensors())
    assert_same_bits(forward(case, tensors), forward(case, tensors, "triton"))


@needs_gpu
@pytest.mark.parametrize("name", ["paper", "episodes-with-labels", "gpbp"])
def test_one_pass_repeats_give_the_same_bits(hopper, name):
    case = replace(CASES[name], queries=75)
    tensors = hopper.place(case.tensors())
    first = forward(case, tensors)
    for _ in range(30):
        assert_same_bits(forward(case, tensors), first)


@needs_gpu
def test_one_pass_in_a_graph_follows_new_inputs_and_survives_bad_labels(hopper):
    case = replace(SMALL, labels=(0, 1, 1, 0), queries=200)
    static, labels = hopper.place(case.tensors()), torch.tensor(case.labels, device="cuda")

    def step():
        return tk.tomm_gpbp(**static, labels=labels, ways=2, conv_pool=True, backend="cuda")

    graph, result = capture(step)
    for name, tensor in replace(case, seed=1).tensors().items():
        static[name].copy_(tensor)
    for values in ([2**40, -(2**40), 2, -1], [0, 0, 0, 0], [1, 1, 0, 1]):
        labels.copy_(torch.tensor(values))
        graph.replay()
        torch.cuda.synchronize()  # an access out of bounds would raise here
    assert torch.equal(result, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_pass_on_another_device_than_the_current_one(hopper):
    with torch.cuda.device(0):
        got = check(replace(hopper, device="cuda:1"), SMALL, wanted=())
        assert torch.cuda.current_device() == 0
    assert got["out"].device.index == 1
