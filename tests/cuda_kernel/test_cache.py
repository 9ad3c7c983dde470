"""The cubins on disk. A counter stands in for the compiler."""

import multiprocessing
from pathlib import Path

import pytest
import torch

from toan_kernels.backends.cuda import compiler
from toan_kernels.backends.cuda.variant import Variant

NARROW = Variant(torch.bfloat16, 10, 64, pool=True)
WIDE = NARROW._replace(m=128)


def cubin_of(variant):
    return repr(variant).encode() * 1000


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    made = []

    def compile_variant(variant):
        made.append(variant)
        return compiler.Compiled(cubin_of(variant), "", "")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler, "compile_variant", compile_variant)
    return made


def files(tmp_path):
    return sorted(Path(tmp_path, "cache", compiler.CACHE).iterdir())


def test_a_variant_is_compiled_once_for_each_source_and_compiler(compilations, monkeypatch):
    for variant in (NARROW, WIDE, NARROW, WIDE):
        assert compiler.cubin_for(variant) == cubin_of(variant)
    assert compilations == [NARROW, WIDE]
    monkeypatch.setitem(compiler.sources(), "hopper.cuh", "// edited")
    compiler.cubin_for(NARROW)
    monkeypatch.setattr(compiler, "nvrtc_version", lambda: (99, 0))
    compiler.cubin_for(NARROW)
    assert compilations == [NARROW, WIDE, NARROW, NARROW]


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own[:100] + b"\0" + own[101:],
        lambda own, other: other,
    ],
    ids=["empty", "cut short", "one byte", "another variant's"],
)
def test_a_damaged_file_is_replaced(compilations, tmp_path, damage):
    compiler.cubin_for(NARROW)
    (own,) = files(tmp_path)
    compiler.cubin_for(WIDE)
    (other,) = set(files(tmp_path)) - {own}
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert compiler.cubin_for(NARROW) == compiler.cubin_for(NARROW) == cubin_of(NARROW)
    assert compilations == [NARROW, WIDE, NARROW]


def test_a_cache_that_cannot_be_made_costs_only_the_compiling(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file, where the folder should be")
    assert compiler.cubin_for(NARROW) == cubin_of(NARROW)


def _read_and_remove(folder):
    for _ in range(100):
        assert compiler.cubin_for(NARROW) == cubin_of(NARROW)
        for path in folder.glob("*.bin"):
            path.unlink(missing_ok=True)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_processes_share_the_cache(compilations, tmp_path):
    folder, context = tmp_path / "cache" / compiler.CACHE, multiprocessing.get_context("fork")
    processes = [context.Process(target=_read_and_remove, args=[folder]) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 3


def test_an_error_of_the_compiler_is_shown(monkeypatch):
    monkeypatch.setitem(compiler.sources(), "layout.cuh", "#error a real mistake")
    with pytest.raises(compiler.CompileError, match="a real mistake"):
        compiler.compile_variant(NARROW)


def test_a_kernel_that_would_wait_for_registers_is_refused(monkeypatch):
    monkeypatch.setattr(compiler, "REGISTERS", 176)
    with pytest.raises(compiler.CompileError, match="its 176 registers"):
        compiler.compile_variant(Variant(torch.bfloat16, 19, 64, pool=False))
