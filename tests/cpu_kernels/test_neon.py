"""The kernels cross-compiled for aarch64, with every call of one run under qemu-user.

On Debian: apt-get install g++-aarch64-linux-gnu qemu-user
"""

import ctypes
import runpy
import shutil
import subprocess
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch

from toan_kernels.backends.cpu import layout, runtime, winograd
from toan_kernels.nn import ConvBlock

from ..kernels.accuracy import Target, check, relative_error
from ..kernels.cases import Case
from . import test_nearest, test_tomm

ROOT = Path(__file__).resolve().parents[2]
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
NEON = Target("cpu")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)),
        reason=f"needs {COMPILER} and {EMULATOR}",
    ),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """It has setup.py's flags but no OpenMP, so it also tests the threads that macOS uses."""
    with mock.patch("setuptools.setup"):
        flags = [f for f in runpy.run_path(ROOT / "setup.py")["COMPILE"] if f != "-fopenmp"]
    sources = [
        ROOT / "csrc/cpu" / name for name in ("kernels.cpp", "nearest.cpp", "core/runtime.cpp")
    ]
    sources.append(Path(__file__).with_name("one_call.cpp"))
    path = tmp_path_factory.mktemp("aarch64") / "one_call"
    options = ["-Werror", "-DTOAN_ISA=baseline", f"-I{ROOT / 'csrc/cpu'}", "-static", "-pthread"]
    subprocess.run([COMPILER, *flags, *options, *sources, "-o", path], check=True)
    return path


def emulate(program, kernel, *arguments):
    """Passes the tensors to one_call.cpp in a file, and copies them back."""
    named = {}
    for number, argument in enumerate(arguments):
        if isinstance(argument, dict):
            named |= {f"{number}.{field}": value for field, value in argument.items()}
        else:
            named[str(number)] = argument
    memory, words, tensors = bytearray(), [], []
    for name, value in named.items():
        if isinstance(value, torch.Tensor):
            assert value.is_contiguous()
            tensors.append((value, len(memory)))
            words += [name, " ".join(map(str, [len(memory), *value.shape]))]
            data = ctypes.string_at(value.data_ptr(), value.nbytes)
            memory += data.ljust(runtime.round_up(len(data), runtime.VECTOR_BYTES))
        elif value is not None:
            words += [name, repr(float(value))]
    file = program.with_name("tensors")
    file.write_bytes(memory)
    subprocess.run([EMULATOR, program, kernel, file, *words], check=True)
    results = file.read_bytes()
    for tensor, offset in tensors:
        ctypes.memmove(tensor.data_ptr(), results[offset : offset + tensor.nbytes], tensor.nbytes)


@pytest.fixture(autouse=True)
def calls(program, monkeypatch, set_threads):
    """Makes the emulated kernels the only ones, and lists those that ran."""
    ran = []

    def run(kernel, *arguments):
        ran.append(kernel)
        emulate(program, kernel, *arguments)

    kernels = {name: partial(run, name) for name in runtime._KERNELS["baseline"][torch.float32]}
    monkeypatch.setattr(runtime, "_KERNELS", {"baseline": {torch.float32: kernels}})
    monkeypatch.delenv("TOAN_CPU_ISA", raising=False)
    set_threads(2)
    yield ran
    assert ran, "the test ran no kernel"


@pytest.mark.parametrize("op", ["tomm", "tomm_distance"])
@pytest.mark.parametrize("cut", ["chunks", "one-deep-chunk", "panels", "class-groups"])
@pytest.mark.parametrize("options", [{}, dict(mask=True, dropout=0.2)], ids=["plain", "masked"])
def test_attention(op, cut, options):
    check(NEON, Case(op, **test_tomm.CUTS[cut], **options))


@pytest.mark.parametrize("op", ["gpbp", "tomm_gpbp"])
@pytest.mark.parametrize("conv", [{}, dict(conv=24, padding=1)], ids=["alone", "conv"])
def test_gpbp(op, conv):
    check(NEON, Case(op, bilinear_dim=80, **conv))


@pytest.mark.parametrize(("tile", "size"), [((4, 8), (6, 10)), ((6, 6), (8, 8))], ids=str)
def test_the_larger_winograd_tiles(monkeypatch, tile, size):
    monkeypatch.setattr(winograd, "winograd_tile", lambda *sizes: tile)
    check(NEON, Case("gpbp", size=size, bilinear_dim=80, conv=16))


@pytest.mark.parametrize("channels", [3, 21])
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_conv_block(channels, training):
    block = ConvBlock(channels, 19, padding=1, pool=True, slope=0.2).train(training)
    maps, grad = torch.randn(2, channels, 7, 9), torch.randn(2, 19, 3, 4)

    def results(backend, dtype):
        block.to(dtype).backend = backend
        out = block(maps.to(dtype))
        weights = block.conv.weight, block.norm.weight, block.norm.bias
        return out, *torch.autograd.grad(out, weights, grad.to(dtype))

    got, truth = results("cpu", torch.float32), results("reference", torch.float64)
    assert max(map(relative_error, got, truth)) < 1e-5


@pytest.mark.parametrize("dtype", layout.TYPES, ids=str)
def test_moving_channels_last(dtype):
    moved = torch.randn(3, 17, 5, 5).to(dtype).movedim(1, -1)
    assert torch.equal(layout.contiguous(moved), moved)


@test_nearest.both_metrics
@pytest.mark.parametrize("cut", test_nearest.CUTS.values(), ids=test_nearest.CUTS)
def test_nearest_cuts(set_threads, euclidean, cut):
    test_nearest.test_cuts(set_threads, euclidean, cut, masked=True)


@test_nearest.both_metrics
def test_nearest_with_a_nan(euclidean):
    test_nearest.test_a_nan_ranks_first_and_spoils_nothing_else(euclidean, "key")
