"""Stands in for CUDA's driver, so that the cuda back end runs on CPU tensors.

It keeps the driver's rules on contexts and shared memory. A launch gets only what a GPU would: the
raw bytes of its parameter. `emulator.py` or the compiled PTX then computes from those.
"""

import ctypes
import functools
import pickle
import re
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
from cuda.bindings.driver import CUfunction_attribute, CUresult

import toan_kernels.backends.cuda as back_end
from toan_kernels.backends import select
from toan_kernels.backends.cuda import compiler, driver, one_pass
from toan_kernels.backends.plan import forget_plans

from . import emulator
from .warpgroups import simulate

OK = CUresult.CUDA_SUCCESS
DEFAULT_SHARED_BYTES, MOST_SHARED_BYTES = 48 * 1024, 227 * 1024
PARAMETERS = {"pack_inputs": "Packing", "one_pass": "Arguments"}

compiled = functools.cache(compiler.compile_variant)


@functools.cache
def struct_in_source(name):
    """A struct of csrc/cuda in ctypes, so that the host's copy is held to the source."""
    body = re.search(rf"struct {name} {{(.*?)}};", "".join(compiler.sources().values()), re.DOTALL)
    fields = []
    for declaration in re.sub(r"//.*|\bconst\b", "", body[1]).split(";")[:-1]:
        kind, names = re.fullmatch(r"\s*(\w+)(.*)", declaration, re.DOTALL).groups()
        for field in names.split(","):
            scalar = {"int": ctypes.c_int, "float": ctypes.c_float}.get(kind)
            fields.append((field.strip(" *\n"), ctypes.c_void_p if "*" in field else scalar))
    return type(name, (ctypes.Structure,), {"_fields_": fields})


class Launched(NamedTuple):
    kernel: str
    variant: object
    gpu: int
    stream: int
    programs: int


class Driver(threading.local):
    """The attributes that `__init__` sets are a thread's own, but for the list of launches."""

    CUfunction_attribute = CUfunction_attribute

    def __init__(self, launched, order):
        self.launched, self.order = launched, order
        self.contexts, self.stream, self.gpu = [], 0, 0
        self.tensors = {}  # whose addresses the host has taken since its last one pass

    def cuDeviceGet(self, index):
        return OK, SimpleNamespace(index=index)

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, ("context", device.index)

    def cuCtxPushCurrent(self, context):
        self.contexts.append(context)
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, self.contexts.pop()

    def cuModuleLoadData(self, image):
        if not self.contexts:
            return CUresult.CUDA_ERROR_INVALID_CONTEXT, None
        return OK, SimpleNamespace(variant=pickle.loads(image), context=self.contexts[-1])

    def cuModuleGetFunction(self, module, name):
        if f"void {name.decode()}(" not in re.sub(r"__launch_bounds__\S* \S* ", "", _all_sources()):
            return CUresult.CUDA_ERROR_NOT_FOUND, None
        return OK, SimpleNamespace(name=name.decode(), module=module, shared=DEFAULT_SHARED_BYTES)

    def cuFuncSetAttribute(self, kernel, attribute, value):
        assert attribute == CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        kernel.shared = value
        return (OK if value <= MOST_SHARED_BYTES else CUresult.CUDA_ERROR_INVALID_VALUE,)

    def cuLaunchKernel(self, kernel, *launch):
        programs, _, _, threads, _, _, shared_bytes, stream, pointers, extra = launch
        assert (*launch[1:3], *launch[4:6], extra) == (1, 1, 1, 1, 0)
        variant, context = kernel.module.variant, kernel.module.context
        if self.contexts[-1:] != [context]:
            return (CUresult.CUDA_ERROR_INVALID_HANDLE,)
        if shared_bytes > kernel.shared or not 0 < programs < 2**31:
            return (CUresult.CUDA_ERROR_INVALID_VALUE,)
        self.launched.append(Launched(kernel.name, variant, context[1], stream, programs))

        struct = struct_in_source(PARAMETERS[kernel.name])
        raw = ctypes.string_at(ctypes.c_void_p.from_address(pointers).value, ctypes.sizeof(struct))
        tensors = list(self.tensors.values())
        if self.order:
            sizes = programs, threads, shared_bytes
            simulate(compiled(variant).ptx, kernel.name, raw, tensors, *sizes, self.order)
        else:
            run = getattr(emulator.Emulator(variant, tensors), kernel.name)
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                run(struct.from_buffer_copy(raw), programs, threads, shared_bytes)
        self.tensors = {} if kernel.name == "one_pass" else {id(t): t for t in tensors}
        return (OK,)


def tf32_convs():
    """PyTorch's default, whatever an earlier test has set."""
    return torch.backends.cudnn.flags(enabled=True, allow_tf32=True)


def _all_sources():
    return "".join(compiler.sources().values())


@contextmanager
def standing_in(order=None, sms=2):
    """CPU tensors count as on the GPU `Driver.gpu`. With an `order` of warpgroups the PTX runs."""
    fake = Driver([], order)
    data_ptr = torch.Tensor.data_ptr

    def noted_data_ptr(tensor):
        fake.tensors[id(tensor)] = tensor
        return data_ptr(tensor)

    def forget():
        driver.load.cache_clear()
        select._why_not_of.cache_clear()
        forget_plans()

    with ExitStack() as stack:
        for owner, name, value in [
            (driver, "driver", fake),
            (driver, "cubin_for", pickle.dumps),
            (driver, "current_stream", lambda index: fake.stream),
            (one_pass, "describe", lambda device: SimpleNamespace(sms=sms)),
            (torch.Tensor, "data_ptr", noted_data_ptr),
            (torch.Tensor, "get_device", lambda tensor: fake.gpu),
            (back_end, "_why_not_gpu", lambda device: None),
            (back_end.triton_backend, "why_not", lambda device, dtype: None),
        ]:
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(tf32_convs())
        stack.callback(forget)
        forget()
        yield fake
        assert fake.contexts == []
