"""However a copy of an image arrives, it counts once."""

import os
import shutil

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps, PngImagePlugin

from tests.data.samples import class_folders, noise, save
from toan.data import distinct, load_images, open_dataset
from toan.errors import InputError

CLASSES = ("crow", "tit", "wren")


def with_a_tag(source, target):
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Rating", "5")
    save(noise(0), target, pnginfo=tags)


# Each copies crow/000.png, which is noise(0).
COPIES = {
    "file": shutil.copy,
    "hard link": os.link,
    "symbolic link": os.symlink,
    "another format": lambda source, target: save(noise(0), target, "BMP"),
    "other tags": with_a_tag,
}


@pytest.fixture
def root(tmp_path):
    return class_folders(tmp_path / "birds", dict.fromkeys(CLASSES, 3))


def load(data, classes=CLASSES):
    return load_images(open_dataset(data), classes, 8)


@pytest.mark.parametrize("kind", COPIES)
def test_a_copy_in_its_class_changes_nothing(root, kind):
    clean = load(root)
    COPIES[kind](root / "crow/000.png", root / "crow/000b.png")
    for _ in ("decoded", "cached"):
        with pytest.warns(UserWarning, match=r"count once: .*000b\.png is .*000\.png"):
            images = load(root)
        assert (images.counts, images.fingerprint) == (clean.counts, clean.fingerprint)
        assert_array_equal(images.images, clean.images)


@pytest.mark.parametrize("kind", COPIES)
def test_an_image_with_two_labels_is_named_and_left_out(root, kind):
    clean = load(root)
    COPIES[kind](root / "crow/000.png", root / "tit/001b.png")
    with pytest.warns(UserWarning, match=r"000\.png \('crow'\) is .*001b\.png \('tit'\)"):
        images = load(root)
    assert images.counts == (2, 3, 3)
    assert_array_equal(images.images, clean.images[1:])


@pytest.mark.parametrize("as_rows", [False, True])
def test_no_image_is_both_trained_and_tested_on(root, as_rows):
    shutil.copy(root / "crow/000.png", root / "wren/copy.png")
    rows = [(noise(seed), CLASSES[seed // 3]) for seed in range(9)]
    data = [*rows, (np.array(noise(0)), "wren")] if as_rows else root
    for part, count in (("crow", 2), ("wren", 3)):
        with pytest.warns(UserWarning, match="two labels"):
            assert load(data, [part]).counts == (count,)
    assert load(data, ["tit"]).counts == (3,)


def test_one_file_behind_two_transforms_counts_once(root):
    datasets = pytest.importorskip("torchvision.datasets")
    both = datasets.ImageFolder(root) + datasets.ImageFolder(root, transform=ImageOps.mirror)
    with pytest.warns(UserWarning, match="item 9 of the ConcatDataset is item 0"):
        assert load(both).fingerprint == load(root).fingerprint


def test_a_copied_class_is_refused(root):
    shutil.copytree(root / "tit", root / "tit copy")
    with pytest.raises(InputError, match=r"every image of 'tit' also has another .*'tit copy'"):
        load(root)


@pytest.mark.filterwarnings("error")
def test_files_that_differ_only_in_the_middle_are_no_copies(tmp_path):
    pixels = np.array(noise())
    for name in CLASSES:
        pixels[8:16] //= 2
        save(Image.fromarray(pixels), tmp_path / name / "a.bmp", "BMP")
    assert load(tmp_path).counts == (1, 1, 1)


def test_distinct_keeps_the_first_of_each_image_with_one_label():
    with pytest.warns(UserWarning) as said:
        assert distinct("aabbab", "xxyzzw", range(6)) == [0, 2, 5]
    assert [str(warning.message).partition(": ")[2] for warning in said] == [
        "1 is 0",
        "3 ('b') is 4 ('a')",
    ]
