"""The opt-in tier (`--slow`), for when the kernels or the build change.

The tests of installation need the package index, and those of 2^31 elements about 10 GiB.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy
import pytest
import torch

from toan.data import write_synthetic

from .accuracy import assert_within_bounds, check, differentiate
from .cases import GRID_LIMIT, OPS, Case

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
OTHER_TORCH = "2.13.*" if torch.__version__.startswith("2.11.") else "2.11.*"


@pytest.mark.parametrize(
    "case",
    [
        Case("tomm", key_size=(1, 2), key_channels=4, channels=512),
        Case("gpbp", channels=4, groups=1, bilinear_dim=512, biases=()),
        Case("gpbp", channels=4, groups=1, bilinear_dim=4, biases=(), conv=512, padding=1),
        Case(
            "tomm_gpbp",
            key_size=(1, 2),
            key_channels=4,
            channels=4,
            groups=1,
            bilinear_dim=512,
            biases=(),
        ),
    ],
    ids=["tomm", "gpbp", "gpbp+conv", "tomm_gpbp"],
)
def test_last_pair_of_an_output_past_32_bits(fast, case):
    if fast.interpreted:
        pytest.skip("the interpreter would take days, and treats overflow differently")
    case = replace(case, queries=257, ways=64, shots=1, size=(16, 16))
    tensors = fast.place({name: torch.randn(shape) for name, shape in case.shapes().items()})
    out = case(fast.backend, **tensors)
    assert out.numel() > 2**31
    per_query = {"query", "query_features", "prototypes"}
    last = {name: (x[-1:] if name in per_query else x).double() for name, x in tensors.items()}
    assert_within_bounds({"out": out[-1:, -1]}, {"out": case("reference", **last)[:, -1]})


def test_last_gradient_of_an_input_past_32_bits(fast):
    if fast.interpreted:
        pytest.skip("the interpreter would take days, and treats overflow differently")
    case = Case("gpbp", channels=512, groups=1, bilinear_dim=2, queries=1, ways=64, size=(16, 16))
    last = fast.place(case.tensors())
    # Zeros that are never written take no memory, so only the gradient needs its 8 GiB.
    storage = torch.from_numpy(numpy.zeros((257, 64, 16, 16, 512), "float32")).to(fast.device)
    tensors = last | {
        "prototypes": storage.movedim(-1, -3),
        "query": last["query"].expand(257, -1, -1, -1),
    }
    tensors["prototypes"][-1:] = last["prototypes"]
    how = dict(wanted=["prototypes", "query"], loss=torch.sum)
    got = differentiate(case, fast.backend, tensors, **how)
    truth = differentiate(case, "reference", {name: x.double() for name, x in last.items()}, **how)
    assert_within_bounds({name: x[-1:] for name, x in got.items()}, truth)


@pytest.mark.parametrize("op", OPS)
def test_many_pairs_in_the_interpreter(fast, op):
    # Without the conv, which has a program for each pair. test_inputs.py has the compiled kernels.
    if not fast.interpreted:
        pytest.skip("in the default tier")
    check(fast, Case(op, **GRID_LIMIT), wanted=())


def run(*command, cwd, **environment):
    """The command's output. It sees nothing of the checkout unless `cwd` is in it."""
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=inherited | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stdout


UNDER_VALGRIND = """
from toan_kernels.backends import cpu
from toan_kernels.backends.plan import forget_plans
from toan_kernels.nn import ConvBlock
from tests.kernels.accuracy import Target, check
from tests.kernels.test_accuracy import random_case
import os, torch

print(cpu.instruction_sets())
for os.environ["TOAN_CPU_ISA"] in cpu.instruction_sets():
    cpu.instruction_set.cache_clear()
    forget_plans()
    for seed in range(9):
        check(Target("cpu"), random_case(seed))
    for channels in (3, 21):
        block = ConvBlock(channels, 19, padding=1, pool=True, backend="cpu")
        block(torch.randn(2, channels, 7, 9, requires_grad=True)).sum().backward()
        with torch.no_grad():
            block.eval()(torch.randn(2, channels, 7, 9))
"""


@pytest.mark.skipif(shutil.which("valgrind") is None, reason="needs valgrind")
def test_cpu_without_avx512_and_no_access_out_of_bounds(tmp_path):
    # Valgrind presents a CPU without AVX-512, and stops at any instruction of it.
    log = tmp_path / "valgrind.xml"
    valgrind = [
        "valgrind",
        "--xml=yes",
        f"--xml-file={log}",
        "--undef-value-errors=no",
        "--leak-check=no",
        "--show-leak-kinds=none",
    ]
    output = run(*valgrind, sys.executable, "-c", UNDER_VALGRIND, cwd=ROOT, OMP_NUM_THREADS="1")
    assert "512" not in output
    ours = [
        error.findtext("what")
        for error in ElementTree.parse(log).iter("error")
        if error.findtext("kind").startswith("Invalid")
        and any(
            "toan_kernels" in Path(obj.text).parts[-2] for obj in error.find("stack").iter("obj")
        )
    ]
    assert ours == []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from a clone, so that a file missing from git is missing here too."""
    folder = tmp_path_factory.mktemp("wheel")
    run("git", "clone", ROOT, "source", cwd=folder)
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./source", cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_cpu_training_from_an_installation(request, tmp_path, source):
    requirement = request.getfixturevalue("wheel") if source == "wheel" else f"git+{ROOT.as_uri()}"
    # A new environment that borrows the dependencies of this one, but not its editable install:
    # .pth files are not read in a folder that a .pth file adds.
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    (packages,) = tmp_path.glob("env/lib/python*/site-packages")
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", requirement, cwd=tmp_path)
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))

    where = run(
        python,
        "-c",
        "import toan, toan_kernels as k; print(toan.__file__, k.__file__)",
        cwd=tmp_path,
    )
    assert all(Path(file).is_relative_to(packages) for file in where.split())
    data = write_synthetic(tmp_path / "data")
    options = ["--backend", "cpu", "--bilinear-dim", 64, "--queries", 2, "--episodes", 3]
    run(
        tmp_path / "env/bin/toan",
        "train",
        data,
        "--out",
        "run",
        *options,
        cwd=tmp_path,
        CUDA_VISIBLE_DEVICES="",
    )
    assert list(tmp_path.glob("run/*.safetensors"))


# What runs under the other PyTorch: a `-k` expression, and files of tests/kernels.
UNDER_ANOTHER_PYTORCH = [
    ("cpu or torch-", "accuracy attention autograd modules threads"),
    ("not triton", "nearest ordinary_use torch_backend tracing transforms"),
]
COMPILED_TRITON = [
    "tests/triton_kernels/test_compiler.py::test_at_the_papers_sizes[90]",
    "tests/ptx/test_kernels.py::test_every_kernel_is_right[90-bfloat16]",
]


def test_one_cpu_build_under_another_pytorch(wheel, tmp_path):
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"

    def passes(*arguments):
        return " passed" in run(python, "-m", "pytest", "-q", *arguments, cwd=tmp_path)

    try:
        run(python, "-m", "pip", "install", wheel, f"torch=={OTHER_TORCH}", "pytest", cwd=tmp_path)
        for folder in ("tests", "benchmarks"):
            shutil.copytree(ROOT / folder, tmp_path / folder)
        for expression, names in UNDER_ANOTHER_PYTORCH:
            files = [f"tests/kernels/test_{name}.py" for name in names.split()]
            assert passes("-k", expression, *files)
        for test in COMPILED_TRITON:
            assert passes("--slow", test)
    finally:
        shutil.rmtree(tmp_path / "env")  # gigabytes, which pytest would keep for three runs
