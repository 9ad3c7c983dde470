"""`toan predict --sort-into`."""

import os
import shutil

import pytest

from tests.data.samples import noise, save
from toan import InputError, Prediction
from toan.prediction.sorting import Sorter


def files(folder):
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def sort(root, labels):
    """`labels` maps each photo to its label."""
    answers = [Prediction(path, label, 1.0, ((label, 1.0),)) for path, label in labels.items()]
    sorter = Sorter(root, list(dict.fromkeys(labels.values())))
    assert list(sorter.copying(answers)) == answers
    return sorter.copied, sorter.present


def test_each_photo_is_copied_once_into_its_labels_folder(toan, backbones, colours, tmp_path):
    photos = shutil.copytree(colours / "queries", tmp_path / "photos")
    originals, root = files(photos), photos / "sorted"
    command = ["predict", colours / "examples", photos, "--image-size", 16, "--unknown", "--json"]
    rows = toan(*command).json()
    wanted = {name.replace("other", "(unknown)"): data for name, data in originals.items()}
    for said in ("Copied 3 of 3", "Copied 0 of 3"):
        result = toan(*command, "--sort-into", root)
        assert (result.json(), files(root)) == (rows, wanted)
        assert said in result.err
    assert files(photos).items() >= originals.items()
    assert (root / "red/0.png").stat().st_mtime == (photos / "red/0.png").stat().st_mtime
    toan(*command, "--sort-into", tmp_path).fails("would count as sorted")


def test_nothing_is_overwritten_and_a_photo_that_the_user_moved_stays_there(tmp_path):
    root = tmp_path / "sorted"
    photos = [save(noise(n), tmp_path / str(n) / "a.bmp", "BMP") for n in range(3)]  # of one size
    own = save(noise(9), root / "wren" / "a.bmp", "BMP").read_bytes()
    (root / "wren" / "a-2.bmp").symlink_to(tmp_path / "nowhere")
    assert sort(root, dict.fromkeys(photos[:2], "wren")) == (2, 0)
    (root / "tit").mkdir()
    (root / "wren" / "a-3.bmp").rename(root / "tit" / "moved.bmp")
    assert sort(root, dict.fromkeys(photos, "wren")) == (1, 2)
    names = ["wren/a.bmp", "tit/moved.bmp", "wren/a-4.bmp", "wren/a-3.bmp"]
    assert files(root) == dict(zip(names, [own, *(p.read_bytes() for p in photos)], strict=True))
    assert not (tmp_path / "nowhere").exists()


def test_no_label_leads_out_of_the_folder(tmp_path):
    folders = {"..": "%2E%2E", "../up": "%2E.%2Fup", "/etc": "%2Fetc", "a\\b": "a%5Cb", "": "%00"}
    folders |= {"C:": "C%3A", "nul": "%6Eul", "x\ny": "x%0Ay", "鳥 (冬)": "鳥 (冬)", None: "None"}
    photos = [save(noise(n), tmp_path / "in" / f"{n}.png") for n in range(len(folders))]
    sort(tmp_path / "deep" / "out", dict(zip(photos, folders, strict=True)))
    wanted = {f"out/{name}/{n}.png" for n, name in enumerate(folders.values())}
    assert set(files(tmp_path / "deep")) == wanted


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (["Wren", "wren"], "would share"),
        ([7, "7"], "would share"),
        (["(unknown)"], "would share"),
        (["é" * 128], "too long"),
        (["link"], "it is a link"),
        (["file"], "it is a file"),
    ],
)
def test_a_label_that_can_have_no_folder_is_refused(tmp_path, classes, message):
    (tmp_path / "link").symlink_to(tmp_path.parent)
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match=message):
        Sorter(tmp_path, classes)


def test_a_copy_that_fails_leaves_no_half_photo(tmp_path, monkeypatch):
    def fill_the_disk(source, target):
        target.write_bytes(source.read_bytes()[:9])
        raise OSError(28, os.strerror(28))

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        sort(tmp_path / "out", {save(noise(), tmp_path / "a.png"): "wren"})
    assert files(tmp_path / "out") == {}
