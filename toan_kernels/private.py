"""Every private name of PyTorch that the package uses, each with the reason that it is needed.

A new PyTorch release that breaks the package will most likely break it here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch.autograd import forward_ad
from torch.nn.modules import module as all_modules

Function = TypeVar("Function", bound=Callable[..., Any])

# The base of every batch norm, `SyncBatchNorm` and the lazy ones among them.
BatchNorm = nn.modules.batchnorm._BatchNorm


def constant(function: Function) -> Function:
    """As `torch.compiler.assume_constant_result`, which would take seconds to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@constant
def transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode derivatives.

    A custom op supports neither: its tangent would silently be zero. No public function tells.
    """
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def in_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode` is active, such as a FLOP counter or the fake-tensor mode."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_storage(tensor: Tensor) -> bool:
    """False for the batched gradients of a vectorised Jacobian, whose type is plain `Tensor`."""
    return torch._C._has_storage(tensor)


def is_view(tensor: Tensor) -> bool:
    """Autograd forbids changing a `Function`'s result in place if that result is a view."""
    return tensor._is_view()


def functions_of(op: torch.library.CustomOpDef) -> tuple[Any, Any, Any]:
    """The body, `setup_context` and `backward` that an op was given, which it has no getter for."""
    return op._init_fn, op._setup_context_fn, op._backward_fn


@contextmanager
def autograd_in_custom_op() -> Iterator[None]:
    """Inside a custom op's body the dispatcher skips autograd, even under `torch.enable_grad`."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.ADInplaceOrView, False),
    ):
        yield


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module would run a hook: its own, or one that is set on all modules."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Pruning and the older weight and spectral norms set a layer's weight in such a hook."""
    return bool(module._forward_pre_hooks)


def stall_gpu(cycles: int) -> None:
    """Keeps the current stream busy, so that the host can queue work ahead of it."""
    torch.cuda._sleep(cycles)
