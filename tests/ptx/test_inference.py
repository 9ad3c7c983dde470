"""The kernels of the models' inference as compiled PTX, on the simulator."""

import pytest

from .test_kernels import run


def assert_right(arch, kind, *options):
    status, lines = run("--arch", arch, "--type", kind, *options, module="tests.ptx.inference")
    assert (status, lines) == (0, [f"sm_{arch} {kind}: ok"]), "\n".join(lines)


def test_every_step_is_right():
    assert_right("90", "bfloat16")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "tf32"])
@pytest.mark.parametrize("arch", ["80", "86", "90"])
def test_other_encoders_types_and_gpus(arch, kind):
    assert_right(arch, kind, "--encoder", "toan", "dn4", "bitomm")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "tf32"])
@pytest.mark.parametrize("arch", ["86", "90", "100"])
def test_the_papers_sizes_compile_and_fit(arch, kind):
    assert_right(arch, kind, "--compile-only", "--encoder", "toan", "dn4", "bitomm")
