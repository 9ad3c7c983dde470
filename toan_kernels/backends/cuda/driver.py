"""Loads the kernels through CUDA's driver, and launches them on PyTorch's current stream."""

import functools
from ctypes import Structure, addressof, c_float, c_int, c_void_p

import triton
from cuda.bindings import driver

from .compiler import checked, cubin_for
from .variant import SHARED_BYTES, Variant

PACK_THREADS = 128
THREADS = 384
# PyTorch calls its default stream 0, which an environment variable of cuda.bindings can redefine.
LEGACY_STREAM = 1


class Packing(Structure):
    """The parameter of `pack_inputs`."""

    _fields_ = (
        *((name, c_void_p) for name in ("u", "v", "conv", "u_bias", "v_bias", "weights")),
        *((name, c_void_p) for name in ("key", "value", "supports", "given_offsets", "offsets")),
        ("sizes", c_void_p),
        *((name, c_int) for name in ("ways", "episode_supports")),
    )


class Arguments(Structure):
    """The parameter of `one_pass`."""

    _fields_ = (
        *((name, c_void_p) for name in ("rows", "features", "supports", "weights", "offsets")),
        *((name, c_void_p) for name in ("bias", "out", "largest_rows", "largest_features")),
        ("sizes", c_void_p),
        *((name, c_int) for name in ("pairs", "ways")),
        *((name, c_float) for name in ("rate", "slope", "coarse_rate")),
        *((name, c_int) for name in ("episode_pairs", "episode_supports")),
    )


def current_stream(index: int) -> int:
    """As `torch.cuda.current_stream(index).cuda_stream`, which takes microseconds."""
    return triton.runtime.driver.active.get_current_stream(index)


class Module:
    """One variant's two kernels on one GPU.

    The driver works in the thread's current context, which may be another GPU's, or none at all in
    a new thread. So each use pushes this GPU's primary context, which is the one that PyTorch uses.
    """

    def __init__(self, variant: Variant, index: int) -> None:
        cubin = cubin_for(variant)
        self.index = index
        self.context = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            module = checked(driver.cuModuleLoadData(cubin))
            self.pack_inputs = checked(driver.cuModuleGetFunction(module, b"pack_inputs"))
            self.one_pass = checked(driver.cuModuleGetFunction(module, b"one_pass"))
            most = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(self.one_pass, most, SHARED_BYTES))
        finally:
            driver.cuCtxPopCurrent()

    def launch(
        self, packing: Packing, pack_programs: int, arguments: Arguments, programs: int
    ) -> None:
        """Both kernels in turn. The driver copies their parameters, also into a CUDA graph."""
        stream = current_stream(self.index) or LEGACY_STREAM
        launches = (
            (self.pack_inputs, pack_programs, PACK_THREADS, 0, packing),
            (self.one_pass, programs, THREADS, SHARED_BYTES, arguments),
        )
        checked(driver.cuCtxPushCurrent(self.context))
        try:
            for kernel, grid, threads, shared_bytes, parameter in launches:
                pointers = c_void_p(addressof(parameter))  # an array of one
                shape = grid, 1, 1, threads, 1, 1, shared_bytes
                checked(driver.cuLaunchKernel(kernel, *shape, stream, addressof(pointers), 0))
        finally:
            driver.cuCtxPopCurrent()


@functools.cache
def load(variant: Variant, index: int) -> Module:
    """A module is never unloaded, because a CUDA graph may still hold its kernels."""
    return Module(variant, index)
