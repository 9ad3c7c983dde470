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
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# The base of every batch norm, `SyncBatchNorm` and the lazy ones among them.
BatchNorm = nn.modules.batchnorm._BatchNorm
# PyTorch's documented way to see every op of a thread, though in a private module.
TorchDispatchMode = _python_dispatch.TorchDispatchMode
tree_leaves = _pytree.tree_leaves  # the tensors among such an op's arguments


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


def is_intercepted() -> bool:
    """Whether something must see each op: `torch.jit.trace`, a transform, or a dispatch mode such
    as a FLOP counter. Every call asks, so this avoids the public functions' layers."""
    return (
        torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
    )


def switches() -> tuple[Any, ...]:
    """PyTorch's settings that a plan depends on, besides autocast. Their public forms are
    properties, which take ten times as long."""
    return (
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
        torch._C._get_deterministic_algorithms(),
    )


def is_profiled() -> bool:
    """A profiler's range costs microseconds even when no profiler runs."""
    return bool(torch.autograd.profiler._is_profiler_enabled)


def current_stream(device: int) -> int | None:
    """The raw handle of this thread's stream, or None if another device is the current one."""
    if torch._C._cuda_getDevice() != device:
        return None
    return torch._C._cuda_getCurrentRawStream(device)


def has_storage(tensor: Tensor) -> bool:
    """False for the batched gradients of a vectorised Jacobian, whose type is plain `Tensor`."""
    return torch._C._has_storage(tensor)


def is_view(tensor: Tensor) -> bool:
    """Autograd forbids changing a `Function`'s result in place if that result is a view."""
    return tensor._is_view()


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


def registries(module: nn.Module) -> list[dict[Any, Any]]:
    """The dicts that hold a module's own layers, tensors and hooks. They are changed in place."""
    hooks = [module._forward_hooks, module._forward_pre_hooks]
    hooks += module._backward_hooks, module._backward_pre_hooks
    return [module._modules, module._parameters, module._buffers, *hooks]


def global_hooks() -> list[dict[Any, Any]]:
    """The dicts of the hooks that are set on all modules."""
    hooks = [all_modules._global_forward_hooks, all_modules._global_forward_pre_hooks]
    return [*hooks, all_modules._global_backward_hooks, all_modules._global_backward_pre_hooks]


def has_forward_pre_hooks(module: nn.Module) -> bool:
    """Pruning and the older weight and spectral norms set a layer's weight in such a hook."""
    return bool(module._forward_pre_hooks)


def stall_gpu(cycles: int) -> None:
    """Keeps the current stream busy, so that the host can queue work ahead of it."""
    torch.cuda._sleep(cycles)
