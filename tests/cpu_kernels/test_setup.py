"""What setup.py does with each kind of compiler."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def project(tmp_path):
    shutil.copy(ROOT / "setup.py", tmp_path)
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    (tmp_path / "setup.cfg").write_text("[metadata]\nname = toan\n[options]\npackages =\n")
    return tmp_path


def setup(project, *arguments, **variables):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])  # for ninja
    options = dict(cwd=project, env=os.environ | {"PATH": path} | variables, text=True)
    return subprocess.run([sys.executable, "setup.py", *arguments], capture_output=True, **options)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"], ids=["missing", "unsupported"])
def test_without_a_compiler_the_build_warns_and_succeeds(project, compiler):
    done = setup(project, "build_ext", "--inplace", CXX=compiler)
    assert done.returncode == 0, done.stderr
    assert "without its CPU kernels" in done.stderr and compiler in done.stderr


def test_without_pythons_headers_the_build_warns_and_succeeds(project):
    elsewhere = "import sysconfig; sysconfig.get_path = lambda *args, **options: 'no-such-folder'\n"
    script = project / "setup.py"
    script.write_text(
        script.read_text().replace("PYTHON_HEADERS = ", elsewhere + "PYTHON_HEADERS = ")
    )
    done = setup(project, "build_ext", "--inplace")
    assert done.returncode == 0, done.stderr
    assert "without its CPU kernels" in done.stderr and "Python.h" in done.stderr


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("clang++") is None, reason="needs clang++")
def test_clang_builds_kernels_that_pass_the_tests(project):
    """On Debian: apt-get install clang libomp-dev"""
    for folder in ("toan_kernels", "tests"):
        ignored = shutil.ignore_patterns("*.so", "__pycache__")
        shutil.copytree(ROOT / folder, project / folder, ignore=ignored)
    done = setup(project, "build_ext", "--inplace", CXX="clang++")
    assert done.returncode == 0 and "warning" not in done.stdout, done.stdout + done.stderr
    assert list(project.glob("toan_kernels/backends/cpu/*.so")), done.stderr

    shutil.copy(ROOT / "pyproject.toml", project)
    tests = ["tests/cpu_kernels", "tests/kernels/test_accuracy.py", "-k", "cpu and not test_setup"]
    options = dict(cwd=project, env=os.environ | {"PYTHONPATH": str(project)}, text=True)
    command = [sys.executable, "-m", "pytest", "-q", "-x", *tests]
    done = subprocess.run(command, capture_output=True, **options)
    assert done.returncode == 0, done.stdout[-5000:]


def test_a_compile_error_fails_the_build(project):
    for source in (project / "csrc").rglob("*.cpp"):
        source.write_text("#error a real mistake\n")
    done = setup(project, "build_ext")
    assert done.returncode != 0 and "a real mistake" in done.stdout


def test_the_sdist_holds_every_source(project):
    (project / "package").mkdir()  # the CUDA sources go with the Python ones
    (project / "package" / "__init__.py").touch()
    (project / "setup.cfg").write_text("[metadata]\nname = toan\n[options]\npackages = package\n")
    assert setup(project, "sdist").returncode == 0
    with tarfile.open(next((project / "dist").iterdir())) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    sources = {path.relative_to(project).as_posix() for path in project.glob("csrc/**/*.*")}
    assert "csrc/cpu/core/simd.h" in sources and sources <= packed
