"""Builds the CPU kernels with ninja: one source, compiled once for each instruction set."""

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

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma"]
    INSTRUCTION_SETS["avx512"] = ["-mavx512f", "-mavx512dq", "-mfma"]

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


class NinjaBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        folder = Path(self.build_temp).resolve()
        target = Path(self.get_ext_fullpath(ext.name)).resolve()
        for directory in (folder, target.parent):
            directory.mkdir(parents=True, exist_ok=True)
        includes = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        objects = {
            "binding.o": ("binding.cpp", includes),
            "runtime.o": ("runtime.cpp", []),
            **{
                f"{name}.o": ("kernels.cpp", [f"-DTOAN_ISA={name}", *flags])
                for name, flags in INSTRUCTION_SETS.items()
            },
        }
        compiler = os.environ.get("CXX", "c++")
        with (folder / "build.ninja").open("w", encoding="utf-8") as file:
            writer = ninja.Writer(file)
            command = f"{compiler} $flags -MMD -MF $out.d -c $in -o $out"
            writer.rule("compile", command, depfile="$out.d", deps="gcc")
            writer.rule("link", f"{compiler} $in {shlex.join(LINK)} -o $out")
            for name, (source, flags) in objects.items():
                variables = {"flags": ninja.escape(shlex.join(COMPILE + flags))}
                writer.build(
                    name, "compile", str(Path("csrc", source).resolve()), variables=variables
                )
            writer.build(str(target), "link", list(objects))
        subprocess.run(["ninja", "-C", folder], check=True)


setup(
    ext_modules=[
        Extension(
            "toan_kernels.cpu._native",
            sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
        )
    ],
    cmdclass={"build_ext": NinjaBuild},
)
