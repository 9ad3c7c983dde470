"""The kernel's sources reach users, who have no checkout."""

import os
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

from toan_kernels.backends.cuda import compiler

ROOT = Path(__file__).resolve().parents[2]


def build(what, project):
    """With no C++ compiler, so that only the Python part and the CUDA sources are built."""
    script = f"from setuptools import build_meta; build_meta.build_{what}('dist')"
    options = dict(cwd=project, env=os.environ | {"CXX": "false"}, capture_output=True, text=True)
    done = subprocess.run([sys.executable, "-c", script], **options)
    assert done.returncode == 0, done.stderr
    return next((project / "dist").iterdir())


def test_a_wheel_made_from_the_sdist_has_the_sources_where_the_compiler_looks(tmp_path):
    project = tmp_path / "checkout"
    for folder in ("csrc", "toan_kernels"):
        shutil.copytree(ROOT / folder, project / folder, ignore=shutil.ignore_patterns("*.so"))
    for file in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, project)
    with tarfile.open(build("sdist", project)) as sdist:
        sdist.extractall(tmp_path / "sdist", filter="data")
    with zipfile.ZipFile(build("wheel", next((tmp_path / "sdist").iterdir()))) as wheel:
        wheel.extractall(tmp_path / "site")

    installed = tmp_path / "site" / compiler.HERE.relative_to(ROOT)
    found = compiler.sources_beside(installed).iterdir()
    assert {path.name: path.read_text(encoding="utf-8") for path in found} == compiler.sources()
    assert compiler.MAIN in compiler.sources()
