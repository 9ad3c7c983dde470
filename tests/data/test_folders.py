"""Links, accents and unlistable folders among the class folders."""

import os
import re
import sys
import unicodedata

import pytest

from tests.data.samples import class_folders, noise, save
from toan.data import formats, list_classes, list_images, load_images, open_dataset, resolve_split
from toan.errors import InputError

CLEAN = {"crow": ["000.png"], "wren": ["000.png", "001.png"]}


@pytest.fixture
def root(tmp_path):
    save(noise(), tmp_path / "other" / "stray.png")
    return class_folders(tmp_path / "birds", {"crow": 1, "wren/may": 2})


def names(root):
    return {name: [path.name for path in paths] for name, paths in list_classes(root).items()}


@pytest.mark.parametrize(
    ("link", "target", "reason"),
    [
        ("crow/up", "..", "leads to a folder above"),
        ("crow/up", "../..", "leads to a folder above"),
        ("crow/see", "../wren", "belongs to the class 'wren'"),
        ("crow/see", "../wren/may", "belongs to the class 'wren'"),
        ("crow/more", "/nowhere", "is a broken link to /nowhere"),
        ("crow/loop", "loop", "is a broken link to loop"),
        ("a", "wren", "leads to the class 'wren'"),
        ("all", ".", "leads back to the data set"),
        ("all", "..", "leads back to the data set"),
    ],
)
def test_a_link_gives_no_class_the_photos_of_another(root, link, target, reason):
    (root / link).symlink_to(target)
    with pytest.warns(UserWarning, match=f"left out the images under .*{link}: it {reason}"):
        assert names(root) == CLEAN


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("link", "target"), [("latest", "may"), ("a", "may"), ("may/up", "..")])
def test_a_link_within_a_class_repeats_no_photo(root, link, target):
    (root / "wren" / link).symlink_to(target)
    assert names(root) == CLEAN


@pytest.mark.filterwarnings("error")
def test_links_to_photos_elsewhere_are_followed(root, tmp_path):
    (tmp_path / "set").mkdir()
    for name in CLEAN:
        (tmp_path / "set" / name).symlink_to(root / name)
    (root / "crow/more").symlink_to(tmp_path / "other")
    (root / "wren/x.png").symlink_to(tmp_path / "other/stray.png")
    (tmp_path / "alias").symlink_to(tmp_path / "set")
    expected = {"crow": ["000.png", "stray.png"], "wren": ["000.png", "001.png", "x.png"]}
    assert names(tmp_path / "alias") == expected


def test_two_classes_share_no_folder_elsewhere(root, tmp_path):
    for name in CLEAN:
        (root / name / "more").symlink_to(tmp_path / "other")
    with pytest.warns(UserWarning, match=r"wren/more: it is the same folder as .*crow/more"):
        assert names(root)["wren"] == CLEAN["wren"]


@pytest.mark.parametrize("target", ["/unplugged/tit", "tit"])
def test_a_broken_link_drops_no_class(root, target):
    (root / "tit").symlink_to(target)
    with pytest.warns(UserWarning, match=f"tit: it is a broken link to {target}"):
        assert names(root) == {**CLEAN, "tit": []}


def test_a_folder_that_cannot_be_listed_loses_no_other(root, monkeypatch):
    def scandir(path, real=os.scandir):
        if path == root / "crow":
            raise PermissionError(13, "Permission denied")
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    (root / "loop.jpg").symlink_to("loop.jpg")
    errors = []
    found = list_images(root, errors.append)
    assert [path.name for path in found] == ["loop.jpg", *CLEAN["wren"]]
    assert list(map(str, errors)) == [f"cannot list the folder {root / 'crow'}: Permission denied"]
    with pytest.raises(InputError, match="crow: Permission denied"):
        list_images(root)


@pytest.mark.parametrize(
    ("suffix", "start", "remedy"),
    [
        (".jxl", b"\xff\x0a", "JPEG XL is not read: convert it"),
        (".HIF", b"\0\0\0\x18ftypheix", "pip install pillow-heif"),
        (".CR3", b"\0\0\0\x18ftypcrx ", "camera raw files are not read: export"),
        (".psd", b"8BPS", "psd files are not read: convert them"),
    ],
)
def test_photos_in_other_formats_are_counted(root, monkeypatch, suffix, start, remedy):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(formats, "_formats", formats._formats.__wrapped__)
    for name in ("crow/a", "wren/b"):
        (root / name).with_suffix(suffix).write_bytes(start + bytes(99))
    (root / "crow/clip.mp4").write_bytes(b"\0\0\0\x18ftypmp42")
    message = rf"left out 2 photos in .*birds \('crow/a{suffix}', 'wren/b{suffix}'\).*{remedy}"
    with pytest.warns(UserWarning, match=message):
        assert names(root) == CLEAN
    errors = []
    assert len(list_images(root, errors.append)) == 3
    assert len(errors) == 1 and re.search(message, str(errors[0]))


def accented(root, form):
    """Decomposed, each 'é' sorts before 'f'; composed, after it."""
    paths = [f"{name}/{file}.png" for name in ("éa", "éb", "fa", "fb") for file in "éf"]
    for seed, path in enumerate(paths):
        save(noise(seed), root / unicodedata.normalize(form, path))
    return open_dataset(root)


def test_a_copy_from_a_mac_is_the_same_data(tmp_path):
    mac, linux = (accented(tmp_path / form, form) for form in ("NFD", "NFC"))
    assert mac.classes == linux.classes == ("fa", "fb", "\xe9a", "\xe9b")
    assert "e\u0301a" in linux.files
    assert resolve_split(mac, None, 0) == resolve_split(linux, None, 0)
    assert len({load_images(c, c.classes, 4).fingerprint for c in (mac, linux)}) == 1


def test_both_spellings_of_a_name_are_one_class(tmp_path):
    class_folders(tmp_path, {"e\u0301": 1, "\xe9": 2})
    if len(os.listdir(tmp_path)) == 1:
        pytest.skip("this file system has one spelling")
    with pytest.warns(UserWarning, match="read as one class"):
        assert names(tmp_path) == {"\xe9": ["000.png", "000.png", "001.png"]}


@pytest.mark.parametrize(
    "name", ["$RECYCLE.BIN", "#recycle", "@Recycle", "#snapshot", "System Volume Information"]
)
def test_a_recycle_bin_is_no_class_and_holds_no_images(root, name):
    for folder in (root, root / "crow"):
        save(noise(9), folder / name / "S-1-5" / "$R1.jpg")
        (folder / name / "S-1-5" / "$I1.jpg").write_bytes(bytes(28))
    assert names(root) == CLEAN
    assert len(list_images(root)) == 3


@pytest.mark.parametrize(
    "odd", ["blue\xa0tit", "blue\u202ftit", "\ufeffblue tit\u200b", "blue tit\xa0"]
)
def test_a_label_that_looks_the_same_is_the_same_class(tmp_path, odd):
    for number in range(3):
        save(noise(number), tmp_path / "images" / f"{number}.png")
    rows = f"filename,label\n0.png,blue tit\n1.png,{odd}\n2.png,wren\n"
    (tmp_path / "train.csv").write_text(rows, encoding="utf-8")
    for data in (tmp_path, [(noise(0), "blue tit"), (noise(1), odd), (noise(2), "wren")]):
        files = open_dataset(data).files
        assert {name: len(files[name]) for name in files} == {"blue tit": 2, "wren": 1}
