"""Builds the CPU kernels with ninja: one source, compiled once for each instruction set.

The CUDA kernel is compiled on first use, so a wheel only carries its sources.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

SOURCES = Path("csrc", "cpu")
CUDA_SOURCES = sorted(Path("csrc", "cuda").glob("*.cu*"))
AVX2 = ["-mavx2", "-mfma"]
AVX512 = ["-mavx512f", "-mavx512dq", "-mfma"]
BFLOAT16 = [*AVX512, "-mavx512bw", "-mavx512vl", "-mavx512bf16", "-DTOAN_BFLOAT16"]
AMX = [*BFLOAT16, "-mamx-tile", "-mamx-bf16", "-DTOAN_AMX"]
BOTH = ["kernels", "nearest"]

# Each set's flags, and the sources that are compiled for it.
Sets = dict[str, tuple[list[str], list[str]]]
INSTRUCTION_SETS: Sets = {"baseline": ([], BOTH)}
NEWER_SETS: Sets = {}  # left out if the compiler is too old for them
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = AVX2, BOTH
    INSTRUCTION_SETS["avx512"] = AVX512, BOTH
    NEWER_SETS["avx512_vnni"] = [*AVX512, "-mavx512vnni"], ["nearest"]
    NEWER_SETS["avx512_bf16"] = BFLOAT16, ["kernels"]
    if sys.platform == "linux":
        NEWER_SETS["amx"] = AMX, ["kernels"]

# On Linux the extension shares PyTorch's OpenMP pool. Apple's compiler has no OpenMP.
OPENMP = ["-fopenmp"] if sys.platform == "linux" else []
COMPILE = [
    "-std=c++17",
    "-O2",
    "-ffp-contract=fast",
    "-fPIC",
    "-fvisibility=hidden",
    "-Wall",
    *OPENMP,
]
LINK = ["-shared", *OPENMP, *(["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else [])]

COMPILER = os.environ.get("CXX", "c++")
PYTHON_HEADERS = [f"-I{sysconfig.get_path(name)}" for name in ("include", "platinclude")]

# What the build needs: Python's headers, C++17, GCC's vector types and, where it is used, OpenMP.
PROBE = """
#include <Python.h>
#include <optional>
#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef _WIN32
#error Windows is not supported
#endif
typedef float Vec __attribute__((vector_size(16)));
"""


def why_not(flags: list[str]) -> str | None:
    """Why the compiler can't build kernels with these flags. The probe holds none of their code."""
    options = [*COMPILE, *PYTHON_HEADERS, *flags]
    command = [*shlex.split(COMPILER), *options, "-fsyntax-only", "-x", "c++", "-"]
    try:
        result = subprocess.run(command, input=PROBE, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return f"{COMPILER} failed: {result.stderr.strip()}" if result.returncode else None


class NinjaBuild(build_ext):
    def run(self) -> None:
        if reason := why_not([]):
            self.warn(
                "toan is installed without its CPU kernels, which need GCC or Clang and Python's "
                "headers (python3-dev on Debian and Ubuntu); the ops will run on Triton or "
                f"PyTorch. {reason}"
            )
            self.extensions = []
        super().run()

    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        for directory in (folder, target.parent):
            directory.mkdir(parents=True, exist_ok=True)
        includes = [f"-I{pybind11.get_include()}", *PYTHON_HEADERS]
        newer = {
            name: (flags, sources)
            for name, (flags, sources) in NEWER_SETS.items()
            if not why_not(flags)
        }
        objects = {
            "binding.o": ("binding.cpp", includes + [f"-DTOAN_HAS_{name}" for name in newer]),
            "runtime.o": ("core/runtime.cpp", []),
        }
        for name, (flags, sources) in (INSTRUCTION_SETS | newer).items():
            for source in sources:
                objects[f"{source}_{name}.o"] = f"{source}.cpp", [f"-DTOAN_ISA={name}", *flags]
        common = [*COMPILE, f"-I{SOURCES.resolve()}"]
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)
            command = f"{COMPILER} $flags -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, depfile="$out.d", deps="gcc")
            writer.rule("link", f"{COMPILER} $in {shlex.join(LINK)} -o $out")
            for name, (source, flags) in objects.items():
                variables = {"flags": ninja.escape(shlex.join(common + flags))}
                writer.build(
                    name, "compile", str((SOURCES / source).resolve()), variables=variables
                )
            writer.build(str(target), "link", list(objects))
        subprocess.run(["ninja", "-C", folder], check=True)


class BuildWithCudaSources(build_py):
    def run(self) -> None:
        super().run()
        folder = Path(self.build_lib, "toan_kernels", "backends", "cuda", "csrc")
        self.mkpath(str(folder))
        for source in CUDA_SOURCES:
            self.copy_file(str(source), str(folder))

    def get_source_files(self) -> list[str]:
        """What an sdist holds."""
        return [*super().get_source_files(), *map(str, CUDA_SOURCES)]


setup(
    ext_modules=[
        Extension(
            "toan_kernels.backends.cpu._native",
            sources=sorted(map(str, SOURCES.rglob("*.cpp"))),
            depends=sorted(map(str, SOURCES.rglob("*.h"))),
        )
    ],
    cmdclass={"build_ext": NinjaBuild, "build_py": BuildWithCudaSources},
)
