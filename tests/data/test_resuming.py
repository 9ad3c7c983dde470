"""Which images a run may be resumed on. The fingerprints are those that release 0.1.0 recorded."""

import shutil
from types import MappingProxyType

import pytest
from PIL import Image

from tests.data.samples import grey_tiff, icc_profile, noise, save
from toan.data import (
    READER,
    as_first_named,
    check_same_images,
    load_images,
    open_dataset,
    resolve_split,
)
from toan.errors import InputError

CLEAN = "4add673704c510963557b6616b9c62557c1bfe6bdfbb311be825449c8a557349"
# What is added to the class "a", the run's fingerprint, and the reason that the warning gives.
CHANGES = {
    "copy": (
        "9a5d11eae2e1b022ed006c8ef3354b56868c933f4598b4cbe0f98c4ad8eebce8",
        "copies of an image now count once",
    ),
    "profile": (
        "93da893c9266df40926c202134db1c709dddb1d6138c189e85ef8f39956ca7c6",
        "has a colour profile",
    ),
    "deep": (
        "f2b6f418bc4d4168934fa3e2dcb4051f8c2a4d149f618abcafaa420e00cf4090",
        "is a TIFF, or deep grey",
    ),
    "link": (
        "7883dc51ff5e49d920315fce965888c0c56d4abfb46f0e2f72927fc605701297",
        "is a linked folder",
    ),
    "bin": ("27297fd90f0e68c18a3c1c67af70d9ef1316b8b0da07b397efb4cba6c09f22ef", "is now left out"),
    "accent": (
        "27297fd90f0e68c18a3c1c67af70d9ef1316b8b0da07b397efb4cba6c09f22ef",
        "is now sorted by its composed accents",
    ),
}


def grey(level, path, **options):
    """An image of one colour, which no resizing moves."""
    save(Image.new("L", (2, 2), level), path, **options)


def write(root, change=None):
    for level, path in enumerate(["a/f.png", "a/g.png", "b/f.png"]):
        grey(level, root / path)
    if change == "copy":
        shutil.copy(root / "a/f.png", root / "a/h.png")
    elif change == "profile":
        grey(55, root / "a/h.png", icc_profile=icc_profile(1))
    elif change == "deep":
        (root / "a/h.tif").write_bytes(grey_tiff(12, 1, b"\xff" * 3))
    elif change == "link":
        (root / "a/see").symlink_to("../b")
    elif change == "bin":
        grey(9, root / "a/#recycle/h.png")
    elif change == "accent":
        grey(9, root / "a/e\u0301.png")
    return root


def resume(root, fingerprint, reader):
    catalog = open_dataset(root)
    images = load_images(catalog, ["a", "b"], 2)
    check_same_images(catalog, images, fingerprint, reader)
    return images


@pytest.mark.filterwarnings("error")
def test_plain_files_have_the_fingerprint_that_they_had(tmp_path):
    assert resume(write(tmp_path), CLEAN, reader=1).fingerprint == CLEAN


@pytest.mark.parametrize("reader", [1, 2, READER])
def test_other_images_are_refused(tmp_path, reader):
    grey(99, write(tmp_path) / "a/f.png")
    with pytest.raises(InputError, match="not the ones that the run began with"):
        resume(tmp_path, CLEAN, reader)


@pytest.mark.filterwarnings("ignore:left out", "ignore:copies")
@pytest.mark.parametrize("change", CHANGES)
def test_an_old_run_goes_on_with_the_right_pixels_and_says_so(tmp_path, change):
    fingerprint, reason = CHANGES[change]
    write(tmp_path, change)
    with pytest.warns(UserWarning, match=f"{reason}. It goes on with the images as they are read"):
        resume(tmp_path, fingerprint, reader=1)
    with pytest.raises(InputError, match="not the ones that the run began with"):
        resume(tmp_path, fingerprint, READER)


def test_a_run_of_reader_2_goes_on_only_where_its_files_are_now_read_differently(tmp_path):
    with pytest.raises(InputError, match="not the ones that the run began with"):
        resume(write(tmp_path, "profile"), CLEAN, reader=2)
    save(Image.new("I;16", (2, 2), 4095), tmp_path / "a/i.png")
    with pytest.warns(UserWarning, match=r"i\.png is deep grey\. It goes on"):
        assert (resume(tmp_path, CLEAN, reader=2).images[3] == 255).all()


def test_an_old_run_finds_classes_that_had_only_numbers_then():
    class Named(list):
        class_to_idx = MappingProxyType({"wren": 0, "crow": 1})

    rows = [(noise(seed), seed % 2) for seed in range(4)]
    catalog, numbers = open_dataset(Named(rows)), ["0", "1"]
    then = load_images(open_dataset(rows), numbers, 2)
    now = load_images(as_first_named(catalog, numbers, reader=1), numbers, 2)
    assert now.fingerprint == then.fingerprint
    assert as_first_named(catalog, numbers, READER).classes == ("crow", "wren")
    assert resolve_split(catalog, {"train": [1], "test": [0]}).test == ("wren",)
