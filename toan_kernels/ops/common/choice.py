"""Which back end runs a call of an op, given its inputs: a record of `inputs.py`."""

from typing import Any

from toan_kernels.backends.select import choose, has_kernel, package
from toan_kernels.inputs import first_tensor
from toan_kernels.ops.common.eager import is_watched


def backend_for(op: str, x: Any, backend: str, differentiated: bool) -> str:
    """The back end that runs this call, where the caller asked for `backend`.

    While a graph is traced the answer may stay "auto". The graph records that, and the custom op
    calls `settle` when it runs, on real tensors and on the machine that it runs on.
    """
    like = first_tensor(x)
    name = choose(backend, like.device, like.dtype)
    # An empty batch has nothing to compute: the reference gives its shape and zero gradients.
    if name == "reference" or like.numel() == 0:
        return "reference"
    if not has_kernel(name, op):
        return "torch"
    if backend != "auto" or is_watched(like):
        return backend
    return _faster(name, op, x, differentiated)


def settle(op: str, x: Any, backend: str, differentiated: bool) -> str:
    """In a custom op's body: its `backend` argument, with "auto" replaced by a back end."""
    if backend != "auto":
        return backend
    like = first_tensor(x)
    name = choose("auto", like.device, like.dtype)
    return _faster(name, op, x, differentiated) if has_kernel(name, op) else "torch"


def _faster(name: str, op: str, x: Any, differentiated: bool) -> str:
    """The fast back end `name`, or "torch" where that is the better of the two."""
    if name == "triton":
        return name if package("first_use").prefers_triton(op, x, differentiated) else "torch"
    return "torch" if package("cpu").torch_is_faster(op, x, differentiated) else name
