"""Looking at the Triton back end's launches, without a GPU."""

import torch


def compiled_for(argument):
    """All that Triton may specialise a binary on."""
    if isinstance(argument, tuple):
        return tuple(map(compiled_for, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.device, argument.data_ptr() % 16 == 0
    return float if isinstance(argument, float) else argument


def expect_alike_launches(monkeypatch):
    """The interpreter has no binary, so it would not notice that a cached one doesn't fit."""
    from toan_kernels.backends.triton.launch import Launch

    call = Launch.__call__

    def checked(launch, *args):
        first = vars(launch).setdefault("first_call", compiled_for(args))
        assert compiled_for(args) == first, f"{launch.kernel} needs another binary"
        call(launch, *args)

    monkeypatch.setattr(Launch, "__call__", checked)
