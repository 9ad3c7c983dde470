"""Every shipped configuration compiles for its GPU, fits it, and uses it well. No GPU is needed."""

import json
import os
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import pytest

from benchmarks.gpu.compiler import SHARED_MEMORY, WIDE_SIZES, Figures, faults
from toan_kernels.backends.triton import tables
from toan_kernels.backends.triton.tune import FLOAT32_PRODUCTS
from toan_kernels.backends.triton.workloads import DTYPES, KERNELS, SIZES

TABLES = sorted(int(path.stem.removeprefix("sm_")) for path in tables.CONFIGS.glob("*.json"))


def assert_no_faults(arch, precisions, sizes, kernels=KERNELS):
    # In a process of its own, because this one's kernels are the interpreter's.
    command = [sys.executable, "-m", "benchmarks.gpu.compiler", "--arch", str(arch)]
    done = subprocess.run(
        [*command, "--precision", *precisions, "--sizes", *sizes, "--kernel", *kernels],
        cwd=Path(__file__).resolve().parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    rows = [json.loads(line) for line in done.stdout.splitlines()]
    assert rows
    found = []
    for row in rows:
        figures = Figures(**{field.name: row[field.name] for field in fields(Figures)})
        broken = faults(figures, row["kernel"], arch, row["precision"], row["sizes"])
        if arch == 90 and row["precision"] == "half" and row["sizes"] == "paper":
            assert figures.mma == ("" if "nearest_bwd" in row["kernel"] else "wgmma"), row
        if (arch, row["kernel"], row["sizes"]) == (90, "gpbp_fwd", "paper"):
            three_on_an_sm = figures.registers <= 168 and 3 * figures.shared < SHARED_MEMORY[90]
            assert three_on_an_sm or row["precision"] == "float32", row
        if (arch, row["kernel"], row["sizes"]) == (90, "nearest_dot", "paper"):
            assert figures.registers <= 168 or row["precision"] == "float32", "three fit an SM"
        found += [f"{fault}: {row}" for fault in broken]
    assert not found, "\n".join(found)


@pytest.mark.parametrize("arch", TABLES)
def test_at_the_papers_sizes(arch):
    assert_no_faults(arch, DTYPES, ["paper"])


def test_wide_channels_fit_the_least_shared_memory():
    assert_no_faults(86, ["half"], ["full", "384"])


def test_wide_backward_kernels_dont_spill():
    assert_no_faults(90, ["half"], WIDE_SIZES, [name for name in KERNELS if KERNELS[name].backward])


@pytest.mark.slow
@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("arch", SHARED_MEMORY)
def test_at_other_sizes(arch, precision):
    assert_no_faults(arch, [precision], [name for name in SIZES if name != "paper"])


@pytest.mark.parametrize("arch", TABLES)
def test_each_table_is_complete_and_checked(arch):
    table = tables.read_table(tables.shipped(arch))
    assert table.keys() == {"half", "float32"}
    for precision, configs in table.items():
        absent = {name for name in KERNELS if precision != "half" and "tomm_gpbp" in name}
        absent |= {name for name, kernel in KERNELS.items() if not kernel.in_table}
        assert set(map(tables.kernel_of, configs)) == KERNELS.keys() - absent
        assert {config.products for config in configs.values()} <= set(FLOAT32_PRODUCTS)
    assert tables.table_text(table) == tables.shipped(arch).read_text()
    assert arch in SHARED_MEMORY, "give its shared memory there"


@pytest.mark.parametrize(
    "change",
    [
        dict(shared=101_377),
        dict(tensor_memory=1024),
        dict(mma=""),
        dict(spilled=8),
        dict(serialized=True),
        dict(programs=131),
    ],
    ids=str,
)
def test_each_fault_is_seen(change):
    good = Figures(132, 255, 0, 101_376, 512, False, "wgmma")
    assert not faults(good, "gpbp_fwd", 86, "half", "paper")
    assert len(faults(replace(good, **change), "gpbp_fwd", 86, "half", "paper")) == 1
