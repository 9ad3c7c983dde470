"""The one rule for when a layer may be fused: reading its tensors must equal calling it."""

import torch
from torch import Tensor, nn

from toan_kernels.private import has_hooks


def is_plain(module: object, *kinds: type) -> bool:
    """Whether `module` is exactly one of these types, and a call would run just that type's code.

    So it is no subclass, wrapper or parametrisation, and has no hook or replaced `forward`. A
    module that fuses layers of its own says in `fusible()` whether they are plain too.
    """
    if type(module) not in kinds or not isinstance(module, nn.Module):
        return False
    if has_hooks(module) or "forward" in module.__dict__:
        return False
    if isinstance(module, nn.Conv2d):
        simple = module.stride == module.dilation == (1, 1) and module.padding_mode == "zeros"
        return simple and _is_dense(module.weight)
    if isinstance(module, nn.BatchNorm2d):
        tensors = module.weight, module.bias, module.running_mean, module.running_var
        return module.track_running_stats and all(_is_dense(tensor) for tensor in tensors)
    fusible = getattr(type(module), "fusible", None)
    return True if fusible is None else fusible(module)


def foldable(conv: nn.Conv2d, norm: nn.BatchNorm2d, size: int, padding: int = 0) -> bool:
    """Whether these are a plain conv of this kernel size and padding, and a plain batch norm."""
    return (
        is_plain(conv, nn.Conv2d)
        and is_plain(norm, nn.BatchNorm2d)
        and conv.kernel_size == (size, size)
        and conv.padding == (padding, padding)
    )


def _is_dense(tensor: Tensor | None) -> bool:
    """Quantised and sharded weights are subclasses, and so are a tracer's stand-ins."""
    if torch.compiler.is_compiling():
        return tensor is not None
    return type(tensor) in (nn.Parameter, Tensor)
