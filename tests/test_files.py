import errno
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from filelock import FileLock, Timeout

from toan import files
from toan.files import locked, replacing


def write(path, content):
    with replacing(path) as file:
        file.write(content)


@pytest.mark.parametrize("name", ["a.png", "é" * 127, "x" * 247 + ".partial", "caf\udce9\n$x"])
def test_the_file_appears_whole_at_the_end(tmp_path, name):
    with replacing(tmp_path / name) as file:
        file.write(b"new")
        file.flush()
        assert name not in os.listdir(tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {name: b"new"}


@pytest.mark.parametrize("before", [{}, {"a": b"old"}])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError, OSError])
def test_a_failure_leaves_the_folder_as_it_was(tmp_path, before, error):
    for name, content in before.items():
        write(tmp_path / name, content)
    with pytest.raises(error), replacing(tmp_path / "a") as file:
        file.write(b"half")
        raise error
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_errors_name_the_file_that_was_asked_for(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"absent/a'$"):
        write(tmp_path / "absent" / "a", b"")
    with pytest.raises(OSError, match=r"No space.*/a'$"), replacing(tmp_path / "a"):
        raise OSError(errno.ENOSPC, "No space left on device")
    with pytest.raises(IsADirectoryError):
        write(tmp_path, b"")


def test_a_link_and_permissions_survive(tmp_path):
    write(real := tmp_path / "real", b"old")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write(link, b"new")
    assert link.is_symlink()
    assert (real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (b"new", 0o600)


def test_a_pipe_is_written_to(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe, b"through")
        assert reader.read() == b"through"
    assert pipe.is_fifo()


def test_writers_at_once_leave_one_whole_file(tmp_path):
    contents = [bytes([n]) * 50_000 for n in range(4)]

    def write_and_read(content):
        with replacing(tmp_path / "a") as file:
            for start in range(0, len(content), 1000):
                file.write(content[start : start + 1000])
                file.flush()
        return (tmp_path / "a").read_bytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(write_and_read, contents * 5)) <= set(contents)
    assert os.listdir(tmp_path) == ["a"]


ADD_ONE = """
import runpy, sys
files = runpy.run_path(sys.argv[1])
for _ in range(40):
    with files["locked"](sys.argv[2]):
        count = int(open(sys.argv[2]).read())
        with files["replacing"](sys.argv[2]) as file:
            file.write(b"%d" % (count + 1))
"""


def test_no_change_made_under_the_lock_is_lost(tmp_path):
    write(counter := tmp_path / "counter", b"0")
    (link := tmp_path / "link").symlink_to(counter)
    adders = [
        subprocess.Popen([sys.executable, "-c", ADD_ONE, files.__file__, path])
        for path in (counter, link, counter)
    ]
    assert [adder.wait() for adder in adders] == [0, 0, 0]
    assert counter.read_bytes() == b"120"
    assert sorted(os.listdir(tmp_path)) == ["counter", "link"]


@pytest.mark.filterwarnings("ignore:flock")
def test_the_lock_keeps_others_out_on_a_file_system_without_flock(tmp_path, monkeypatch):
    """Before filelock 4.1, a second writer took the holder's lock file for its own."""

    def unsupported(*_):
        raise OSError(errno.ENOSYS, "no flock on this file system")

    monkeypatch.setattr("fcntl.flock", unsupported)
    with locked(tmp_path / "a"), pytest.raises(Timeout):
        FileLock(tmp_path / ".a.lock").acquire(blocking=False)
    assert os.listdir(tmp_path) == []


def test_what_a_killed_writer_left_is_taken_over(tmp_path):
    for name in ("a.partial", ".a.lock"):
        (tmp_path / name).write_bytes(b"stale")
    with locked(tmp_path / "a"):
        write(tmp_path / "a", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"a": b"new"}
