"""Compiles csrc/cuda with NVRTC, which comes with PyTorch and needs no GPU, and caches cubins."""

import functools
import hashlib
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from cuda.bindings import nvrtc
from triton.runtime.cache import FileCacheManager

from .variant import Variant

HERE = Path(__file__).resolve().parent
MAIN = "one_pass.cu"
CACHE = "toan-cubins"  # a folder in Triton's cache
CHECKSUM_BYTES = 32
REGISTERS = 168  # a thread's share of an SM, which `setmaxnreg` deals out again as 200, 152 and 152


class CompileError(RuntimeError):
    pass


class Compiled(NamedTuple):
    cubin: bytes
    ptx: str
    log: str  # ptxas reports registers, spills and serialised products here


def checked(result: tuple[Any, ...]) -> Any:
    """The value, if any, of a call of `cuda.bindings`, which returns its status first."""
    if result[0]:
        raise RuntimeError(f"CUDA reports {result[0].name}")
    return result[1] if len(result) > 1 else None


def nvrtc_version() -> tuple[int, int]:
    """Raises RuntimeError if NVRTC's library can't be found."""
    _, major, minor = nvrtc.nvrtcVersion()
    return major, minor


def sources_beside(package: Path) -> Path:
    """setup.py copies them into a wheel's package. A checkout has them only in their own folder."""
    copies = package / "csrc"
    return copies if copies.is_dir() else package.parents[2] / "csrc" / "cuda"


@functools.cache
def sources() -> dict[str, str]:
    paths = sorted(sources_beside(HERE).glob("*.cu*"))
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def fingerprint() -> str:
    """Changes with the sources and with the compiler."""
    return hashlib.sha256(repr((nvrtc_version(), sources())).encode()).hexdigest()[:8]


def cubin_for(variant: Variant) -> bytes:
    """From the cache on disk, or compiled now. Trouble with the cache costs only the compiling.

    A file is renamed into place whole, so processes need no lock. It starts with a checksum,
    because the driver takes a cubin without its length, and would read past a truncated one.
    """
    program = repr((nvrtc_version(), *_program(variant))).encode()
    name = f"{hashlib.sha256(program).hexdigest()[:32]}.bin"
    with suppress(OSError):
        if path := FileCacheManager(CACHE).get_file(name):
            stored = Path(path).read_bytes()
            checksum, cubin = stored[:CHECKSUM_BYTES], stored[CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(program + cubin).digest():
                return cubin
    cubin = compile_variant(variant).cubin
    with suppress(OSError):
        FileCacheManager(CACHE).put(hashlib.sha256(program + cubin).digest() + cubin, name)
    return cubin


def compile_variant(variant: Variant) -> Compiled:
    files, options = _program(variant)
    main = files.pop(MAIN).encode()
    names, texts = [name.encode() for name in files], [text.encode() for text in files.values()]
    program = checked(nvrtc.nvrtcCreateProgram(main, MAIN.encode(), len(names), texts, names))

    def read(get_size: Any, get: Any) -> bytes:
        buffer = bytearray(checked(get_size(program)))
        checked(get(program, buffer))
        return bytes(buffer)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
        log = read(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode().rstrip("\0")
        if status:
            raise CompileError(f"NVRTC reports {status.name} for {variant}\n{log}")
        cubin = read(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
        ptx = read(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode().rstrip("\0")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    # With fewer registers, the warpgroup that asks for more would wait for them for ever.
    if "setmaxnreg" in ptx and not re.search(rf"Used {REGISTERS} registers", log):
        raise CompileError(f"NVRTC didn't give {variant} its {REGISTERS} registers\n{log}")
    return Compiled(cubin, ptx, log)


def _program(variant: Variant) -> tuple[dict[str, str], list[str]]:
    """Each file's text, and the compiler's options."""
    sizes = variant.defines()
    widths = sorted({64, sizes["STEP"], sizes["BLOCK"]})
    products = [_product(n, in_registers=True, add=add) for n in widths for add in (False, True)]
    products.append(_product(sizes["N"], in_registers=False, add=True))
    half = "bf16" if variant.dtype == torch.bfloat16 else "f16"
    options = ["-arch=sm_90a", "-std=c++17", "--ptxas-options=-v", f'-DHALF="{half}"']
    options += [f"-D{name}={value}" for name, value in sizes.items()]
    return sources() | {"products.cuh": "".join(products)}, options


def _product(columns: int, *, in_registers: bool, add: bool) -> str:
    """`multiply` or `multiply_add`, 64 × `columns`. Inline PTX must list every register.

    The right operand is in shared memory, and so is the left unless it is `in_registers`.
    """
    count = columns // 2
    sums = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"{"+" if add else "="}f"(sums[{i}])' for i in range(count))
    if in_registers:
        left, flags = "const unsigned (&left)[4]", "1, 1, 0"
        place = "{" + ", ".join(f"%{count + 1 + i}" for i in range(4)) + "}"
        inputs = ", ".join(f'"r"(left[{i}])' for i in range(4))
    else:
        left, flags = "unsigned long long left", "1, 1, 0, 0"
        place, inputs = f"%{count + 1}", '"l"(left)'
    return f"""
__device__ __forceinline__ void {"multiply_add" if add else "multiply"}(
    float (&sums)[{count}], {left}, unsigned long long right) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}k16.f32." HALF "." HALF
      " {{{sums}}}, {place}, %{count}, {int(add)}, {flags};" : {outputs} : "l"(right), {inputs});
}}
"""
