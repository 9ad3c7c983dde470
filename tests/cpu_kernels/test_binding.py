import pytest
import torch

from toan_kernels.backends.cpu import runtime


def test_an_instruction_set_may_be_named_in_any_case(target, monkeypatch):
    monkeypatch.setenv("TOAN_CPU_ISA", target.instruction_set.upper())
    assert runtime.instruction_set() == target.instruction_set
    assert runtime.kernel_type(torch.ones(1).bfloat16()) == target.dtype
    assert runtime.kernel_type(torch.ones(1).half()) == torch.float32


@pytest.mark.parametrize(
    "maps",
    [
        torch.ones(1, 2, 2, 16).double(),
        torch.ones(1, 2, 2, 32)[..., ::2],
        torch.ones(1, 2, 2, 16, device="meta"),
    ],
    ids=["type", "strides", "device"],
)
def test_a_tensor_is_never_converted(maps):
    with pytest.raises(TypeError, match="contiguous CPU tensor of float32"):
        runtime.run("channel_moments", maps, torch.empty(1, 2, 16))


def test_a_struct_takes_exactly_its_fields():
    conv = dict(weights=None, bias=None, padding=0, slope=1.0)
    with pytest.raises(KeyError, match="pool"):
        runtime.run("conv_forward", None, conv, None)
    with pytest.raises(TypeError, match="doesn't read"):
        runtime.run("conv_forward", None, conv | dict(pool=False, stride=2), None)
