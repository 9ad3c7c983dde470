import errno
import multiprocessing
import os
import shutil
import signal
import threading
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.data.samples import class_folders, noise, save, squashed
from toan.data import EpisodeSampler, load_images, open_dataset, read_image
from toan.data import cache as cache_module
from toan.errors import InputError

EXPECTED = np.stack([squashed(noise(seed), 8) for seed in range(9)])

# A forked child needs no second import of PyTorch, and uses none of its threads.
forks = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture
def root(tmp_path):
    return class_folders(tmp_path / "birds", {"crow": 2, "tit": 3, "wren": 4})


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """Returns how many images have been decoded, by this process and its children."""
    log = tmp_path / "reads"
    log.touch()

    def logged(*arguments):
        with log.open("a") as file:
            file.write(".")
        return read_image(*arguments)

    monkeypatch.setattr("toan.data.entries.read_image", logged)
    return lambda: log.stat().st_size


def load(root, size=8):
    catalog = open_dataset(root)
    return load_images(catalog, catalog.classes, size)


def entries(cache):
    return [path for path in cache.iterdir() if path.suffix != ".lock"]


def start(function):
    process = multiprocessing.get_context("fork").Process(target=function, daemon=True)
    process.start()
    return process


def test_images_are_decoded_once_and_in_order(root, reads, monkeypatch):
    monkeypatch.setattr(cache_module, "BATCH", 4)
    for image_set in (load(root), load(root)):
        assert (image_set.classes, image_set.counts) == (("crow", "tit", "wren"), (2, 3, 4))
        assert isinstance(image_set.images, np.memmap)
        assert_array_equal(image_set.images, EXPECTED)
    assert reads() == 9


def test_images_are_decoded_in_parallel(root, monkeypatch):
    both = threading.Barrier(2, timeout=60)

    def meet(*arguments):
        both.wait()
        return read_image(*arguments)

    monkeypatch.setattr(os, "cpu_count", lambda: 2)
    monkeypatch.setattr("toan.data.entries.read_image", meet)
    assert_array_equal(load_images(open_dataset(root), ["wren"], 8).images, EXPECTED[5:])


def test_other_classes_and_sizes_are_other_entries(root, reads):
    catalog = open_dataset(root)
    for _ in range(2):
        images = load_images(catalog, ["wren", "crow"], 8).images
        assert_array_equal(images, EXPECTED[[5, 6, 7, 8, 0, 1]])
        assert load_images(catalog, ["wren", "crow"], 5).images.shape == (6, 5, 5, 3)
        assert load_images(catalog, [], 8).images.shape == (0, 8, 8, 3)
    assert reads() == 12


@pytest.mark.parametrize("change", ["replace", "add", "remove", "move"])
def test_a_changed_file_is_noticed(root, cache, change):
    before, path = load(root), root / "tit" / "000.png"
    if change == "remove":
        path.unlink()
    elif change == "move":
        path.rename(root / "crow" / "999.png")
    else:
        save(noise(99), path if change == "replace" else path.with_name("new.png"))
    after = load(root)
    assert_array_equal(after.images, [read_image(p, 8) for p in sorted(root.glob("*/*"))])
    assert after.counts == tuple(len(os.listdir(root / name)) for name in after.classes)
    assert after.fingerprint != before.fingerprint
    assert len(entries(cache)) == 1
    assert_array_equal(before.images, EXPECTED)  # a run in progress keeps its images


def test_a_replacement_with_the_same_size_and_date_is_noticed(root):
    path = save(noise(0), root / "crow" / "000.png", "BMP")
    load(root)
    old = path.stat()
    while path.stat().st_ctime_ns == old.st_ctime_ns:  # until the file system's clock ticks
        save(noise(99), path, "BMP")
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert_array_equal(load(root).images[0], squashed(noise(99), 8))


def test_the_fingerprint_is_of_classes_and_pixels(root, tmp_path):
    copy = shutil.copytree(root, tmp_path / "copy")
    save(noise(0), copy / "crow" / "000.png", "TIFF")
    assert load(copy).fingerprint == load(root).fingerprint
    (copy / "crow").rename(copy / "raven")
    assert load(copy).fingerprint != load(root).fingerprint


def test_an_entry_cut_short_is_made_again(root, cache):
    load(root)
    os.truncate(entries(cache)[0], 100)
    assert_array_equal(load(root).images, EXPECTED)


@forks
def test_kill_9_while_filling(root, cache):
    def die_before_the_rename():
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        load(root)

    process = start(die_before_the_rename)
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert [path.suffix for path in entries(cache)] == [".partial"]
    assert_array_equal(load(root).images, EXPECTED)
    assert [path.suffix for path in entries(cache)] == [".pixels"]


@forks
def test_two_processes_at_once_decode_once(root, cache, reads):
    both_missed = multiprocessing.get_context("fork").Barrier(2, timeout=60)

    def fill():
        lock = cache_module.FileLock

        def meet(path):
            both_missed.wait()
            return lock(path)

        cache_module.FileLock = meet
        assert_array_equal(load(root).images, EXPECTED)

    for process in [start(fill), start(fill)]:
        process.join()
        assert process.exitcode == 0
    assert (reads(), len(entries(cache))) == (9, 1)


def test_neither_filling_nor_sampling_holds_the_set_in_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_module, "BATCH", 4)
    monkeypatch.setattr(cache_module, "MAX_THREADS", 2)
    root = class_folders(tmp_path, {"crow": 50, "tit": 50})
    load_images(open_dataset(root), ["crow"], 4)  # so that no import is counted
    tracemalloc.start()
    try:
        image_set = load(root, size=224)
        EpisodeSampler(image_set, ways=2, shots=1, queries=1, seed=0).episode(0)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < image_set.images.nbytes / 4


def test_an_unreadable_image_is_named_and_nothing_is_cached(root, cache):
    (root / "tit" / "bad.jpg").write_text("<html>")
    with pytest.raises(InputError, match=r"cannot read .*bad\.jpg"):
        load(root)
    assert entries(cache) == []


def test_a_full_disk_is_named(root, cache, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left on device; set TOAN_CACHE"):
        load(root)
    assert entries(cache) == []


def test_a_file_that_another_process_replaces_is_made_again(root, cache, reads):
    first = load(root)
    entries(cache)[0].unlink()
    assert_array_equal(load(root).images, first.images)
    assert reads() == 18


def test_a_centre_crop_shares_the_file_of_its_resize(root, cache):
    catalog = open_dataset(root)
    cropped = load_images(catalog, catalog.classes, 4, resize=8)
    assert_array_equal(cropped.images, EXPECTED[:, 2:6, 2:6])
    assert_array_equal(load(root).centre(4).images, cropped.images)
    assert_array_equal(read_image(root / "crow/000.png", 4, resize=8), cropped.images[0])
    assert (cropped.fingerprint, len(entries(cache))) == (load(root).fingerprint, 1)
    with pytest.raises(InputError, match="resize must be at least the image size, 9; got 8"):
        load_images(catalog, catalog.classes, 9, resize=8)


def test_marks_find_a_class_under_any_name(root, tmp_path):
    marks = load(root).marks()
    other = shutil.copytree(root, tmp_path / "other")
    (other / "wren").rename(other / "0")
    (other / "0" / "000.png").unlink()
    for seed, path in enumerate(sorted((other / "crow").iterdir())):
        save(noise(100 + seed), path)
    assert load(other).recognise(marks) == {"0": "wren", "tit": "tit"}


def test_an_unknown_class_is_named(root):
    with pytest.raises(InputError, match="does not have the classes 'dodo'"):
        load_images(open_dataset(root), ["crow", "dodo"], 8)


def test_the_default_folder_is_the_users_cache(root, tmp_path, monkeypatch):
    monkeypatch.delenv("TOAN_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    load(root)
    assert len(entries(tmp_path / "xdg" / "toan")) == 1


def test_images_that_no_disk_holds_are_refused_before_they_are_decoded(root, cache, monkeypatch):
    monkeypatch.setattr("toan.data.entries.read_image", lambda *_: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"270,000,000,000\.0 MB .* lower --image-size"):
        load(root, size=10**8)
    assert entries(cache) == []
