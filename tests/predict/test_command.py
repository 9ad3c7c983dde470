"""`toan predict`."""

import contextlib
import csv
import io
import json
import os
import shutil
import struct
import sys
import threading
import zlib

import numpy as np
import pytest
from PIL import Image

from tests.data.samples import noise, save
from tests.data.test_images import COLOUR, GREY, LOSSLESS, gradient, orientation
from toan import Classifier
from toan.cli import main
from toan.data import formats

NAMES = ["007", "=SUM(A1)", "+1", "@me", "[red]", "$x$", "鳥 (冬)", 'a, "b"', "x\x1b[2J\ny"]


@pytest.fixture
def predict(toan, trained, support):
    return lambda *args, support=support: toan("predict", trained, support, *args, "--device=cpu")


@pytest.fixture
def own_support(support, tmp_path):
    return shutil.copytree(support, tmp_path / "support")


@pytest.fixture
def named(tmp_path):
    for seed, name in enumerate(NAMES):
        save(noise(seed), tmp_path / "named" / name / "my [1] фото.png")
    return tmp_path / "named"


def scores(rows):
    return np.array(
        [[e["score"] for e in sorted(r["top"], key=lambda e: e["label"])] for r in rows]
    )


def test_the_three_forms_agree_with_python(predict, trained, support, queries):
    expected = Classifier(trained, support).predict(queries, top=2)
    flat = [(str(p.path), label, score) for p in expected for label, score in p.top]
    near = [(path, label, pytest.approx(score, abs=2e-6)) for path, label, score in flat]
    chances = [chance for p in expected for chance in p.probabilities]
    folder = queries[0].parents[1]

    result = predict(folder, "--top", 2, "--json")
    rows = result.json()
    assert [(r["path"], r["label"], r["score"]) for r in rows] == near[::2]
    assert [(r["path"], e["label"], e["score"]) for r in rows for e in r["top"]] == near
    assert [e["probability"] for r in rows for e in r["top"]] == pytest.approx(chances, abs=1e-5)
    assert [r["known"] for r in rows] == pytest.approx([p.known for p in expected], abs=1e-5)
    assert "support:" in result.err and "0/12" in result.err  # the progress bars

    rows = list(csv.DictReader(io.StringIO(predict(folder, "--top", 2, "--csv").ok().out)))
    assert [(r["path"], r["label"], float(r["score"])) for r in rows] == near
    assert [r["rank"] for r in rows] == ["1", "2"] * len(queries)
    assert list(rows[0]) == ["path", "label", "score", "rank", "probability", "known"]
    assert [float(r["probability"]) for r in rows] == pytest.approx(chances, abs=1e-5)

    header, *lines = predict(folder, "--top", 2).ok().out.splitlines()
    assert header.split() == ["image", "label", "score", "probability"]
    cells = [[*row[:2], f"{row[2]:.3f}", f"{p:.3f}"] for row, p in zip(flat, chances, strict=True)]
    cells = [row[i % 2 :] for i, row in enumerate(cells)]
    assert [line.split() for line in lines] == cells
    assert {len(line) for line in lines} == {len(header)}


def test_a_result_does_not_depend_on_the_other_queries(predict, queries):
    together = scores(predict(*queries[::-1], "--json", "--top", 9).json())
    alone = scores(predict(queries[0], "--json", "--top", 9).json())
    np.testing.assert_allclose(alone[0], together[-1], atol=2e-6)


def test_a_picture_scores_the_same_however_it_is_saved(predict, tmp_path):
    kinds = {kind: entry for kind, entry in LOSSLESS.items() if entry[0] in (COLOUR, GREY)}
    files = {save(stored, tmp_path / kind, form, lossless=True): picture
             for kind, (picture, stored, form) in kinds.items()}  # fmt: skip
    turned = COLOUR.transpose(Image.Transpose.ROTATE_90)
    files[save(turned, tmp_path / "turned.png", exif=orientation(6))] = COLOUR
    files[save(COLOUR, tmp_path / "UPPER.PNG")] = COLOUR
    files[save(COLOUR, tmp_path / "wrong.jpg")] = COLOUR
    rows = predict(tmp_path, "--json", "--top", 3).json()
    by_path = dict(zip([row["path"] for row in rows], scores(rows), strict=True))
    assert by_path.keys() == set(map(str, files))
    colour, grey = (by_path[str(tmp_path / kind)] for kind in ("rgb png", "grey png"))
    assert np.abs(colour - grey).max() > 2e-5
    for path, picture in files.items():
        wanted = colour if picture is COLOUR else grey
        np.testing.assert_allclose(by_path[str(path)], wanted, atol=2e-6, err_msg=path.name)


def test_heic_scores_as_its_pixels(predict, tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    pillow_heif.from_pillow(gradient()).save(tmp_path / "IMG_1.HEIC")
    save(pillow_heif.open_heif(tmp_path / "IMG_1.HEIC").to_pillow(), tmp_path / "same.png")
    heic, png = scores(predict(tmp_path, "--json", "--top", 3).json())
    np.testing.assert_allclose(heic, png, atol=2e-6)


def test_heic_without_the_extra_names_it(predict, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(formats, "_formats", formats._formats.__wrapped__)
    (tmp_path / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    result = predict(tmp_path, "--json")
    assert (result.status, json.loads(result.out)) == (1, [])
    assert "pip install pillow-heif" in result.err


def test_junk_changes_nothing(predict, own_support):
    command = [own_support, "--json", "--top", 9]
    clean = predict(*command, support=own_support).json()
    for folder in (own_support, own_support / "a"):
        for name in (".hidden.png", "._0.png", "Thumbs.db", ".ipynb_checkpoints/0.png"):
            save(noise(), folder / name)
    result = predict(*command, support=own_support)
    assert result.json() == clean
    assert "warning" not in result.err


def test_names_stay_text(predict, named):
    query = named / "007"
    (row,) = predict(query, "--json", "--top", 99, support=named).json()
    assert row["path"] == str(query / "my [1] фото.png")
    assert sorted(entry["label"] for entry in row["top"]) == sorted(NAMES)

    out = predict(query, "--csv", "--top", 99, support=named).ok().out
    guarded = ["'" + name if name[0] in "=+@" else name for name in NAMES]
    assert sorted(row["label"] for row in csv.DictReader(io.StringIO(out))) == sorted(guarded)

    out = predict(query, "--top", 99, support=named).ok().out
    assert len(out.splitlines()) == 1 + len(NAMES)
    for name in [*NAMES[:-1], r"x\x1b[2J\ny"]:
        assert f"  {name}  " in out
    wide = {len(line) + line.count("鳥") + line.count("冬") for line in out.splitlines()}
    assert len(wide) == 1


def test_a_path_is_no_formula_either(predict, tmp_path, monkeypatch):
    monkeypatch.chdir(save(noise(), tmp_path / "=1+1.png").parent)
    assert predict(".", "--csv").ok().out.splitlines()[1].startswith('"\'=1+1.png"')


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
@pytest.mark.parametrize("form", [[], ["--csv"], ["--json"]])
def test_a_file_name_that_is_not_utf_8(predict, tmp_path, form):
    save(noise(), tmp_path / os.fsdecode(b"caf\xe9.png"))
    assert r"caf\udce9.png" in predict(tmp_path, *form).ok().out


def test_unreadable_queries_are_named_and_the_rest_answered(predict, queries, tmp_path):
    png = queries[0].read_bytes()
    header = b"IHDR" + struct.pack(">II", 20_000, 20_000) + png[24:29]
    huge = png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]
    (tmp_path / "huge.png").write_bytes(huge)
    (tmp_path / "cut.png").write_bytes(png[:200])
    (tmp_path / "empty").mkdir()
    bad = [tmp_path / name for name in ("huge.png", "cut.png", "empty", "missing.jpg")]
    result = predict(bad[0], queries[0], *bad[1:], queries[1], "--json")
    assert result.status == 1
    assert json.loads(result.out) == predict(*queries[:2], "--json").json()
    errors = [line for line in result.err.splitlines() if line.startswith("toan: error")]
    assert [sum(str(path) in line for line in errors) for path in bad] == [1] * len(bad)
    assert "250 megapixels" in result.err


def test_photos_in_another_format_are_counted_and_the_rest_answered(predict, queries, tmp_path):
    shutil.copy(queries[0], tmp_path / "a.png")
    for name in ("b.jxl", "c.jxl"):
        (tmp_path / name).write_bytes(b"\xff\x0a" + bytes(9))
    result = predict(tmp_path, "--json")
    assert (result.status, len(json.loads(result.out))) == (1, 1)
    assert "left out 2 photos" in result.err and "convert" in result.err


def test_one_class_gives_no_probability(predict, support, queries, tmp_path):
    shutil.copytree(support / "c", tmp_path / "one" / "c")
    result = predict(queries[0], "--json", support=tmp_path / "one")
    assert result.json()[0]["probability"] is None and "only one class" in result.err
    predict(queries[0], "--sort-into", tmp_path / "out", support=tmp_path / "one").fails("only one")


def test_a_photo_is_added_or_corrected(toan, trained, support, queries, tmp_path):
    shots, file = sorted(support.glob("*/*.png")), tmp_path / "mine.toan"
    Classifier(trained, shots, [1, 2, 3, 3, 3, 3]).save(file)
    additions = ["--add", shots[2], "--as", 2, "--add", queries[0].parent, "--as", "wren"]
    said = toan("predict", file, *additions, "--save", file).ok().err
    assert "'wren' is a new class" in said and said.count("new class") == 1
    wanted = Classifier(trained, [*shots, *queries[:3]], [1, 2, 2, 3, 3, 3, *["wren"] * 3])
    assert Classifier.load(file).classes == wanted.classes
    np.testing.assert_allclose(Classifier.load(file).scores(queries), wanted.scores(queries), 1e-5)

    toan("predict", file, "--add", shots[0], "--save", file).fails("--as LABEL")
    toan("predict", file, "--as", "a", "--add", shots[0], "--save", file).fails("must follow")
    toan("predict", file, "--add", *shots[:2], "--as", "a", "--save", file).fails("one photo")


def test_a_bad_support_set_is_an_error(predict, own_support, queries, tmp_path):
    predict(queries[0], support=tmp_path / "nowhere").fails("nowhere")
    predict(queries[0], support=own_support / "a").fails("no class folders")
    (own_support / "d").mkdir()
    predict(queries[0], support=own_support).fails("no images of 'd'")
    (own_support / "d" / "bad.jpg").write_text("<html>")
    predict(queries[0], "--json", support=own_support).fails("cannot read", "bad.jpg")


def test_an_image_beside_the_class_folders_is_named(predict, own_support):
    loose = save(noise(), own_support / "loose.png")
    assert "left out 'loose.png'" in predict(loose, support=own_support).ok().err


def test_bad_arguments(toan, predict, support, queries, tmp_path):
    toan("predict", tmp_path, support, queries[0]).fails("not a run")
    toan("predict", support.parent / "dinov3", support, queries[0]).fails("doesn't exist", "dinov2")
    toan("predict", queries[0], queries[1]).fails("not a saved classifier")
    toan("predict", "toan-cub").fails("folder of class folders")
    toan("predict").fails("folder of examples")
    predict().fails("give the images")
    predict(queries[0], "--check").fails("one folder of class folders")
    predict(queries[0], "--image-size", 48).fails("48", "24")
    predict(queries[0], "--top", 0).fails("--top")
    predict(queries[0], "--json", "--csv").fails("not allowed")


def test_a_folder_of_runs_is_not_taken_for_examples(toan, trained, support, queries):
    toan("predict", trained.parent, support, queries[0]).fails("not a run")


def test_options_may_stand_between_the_inputs(toan, predict, trained, support, queries):
    mixed = toan("predict", "--top", 2, trained, "--json", support, "--device=cpu", *queries[:2])
    assert mixed.json() == predict(*queries[:2], "--json", "--top", 2).json()


def test_a_folder_that_cannot_be_listed_loses_no_other_answer(predict, tmp_path, monkeypatch):
    good, _ = (save(noise(), tmp_path / name / "0.png") for name in ("good", "locked"))
    scandir = os.scandir

    def refusing(folder):
        if folder == tmp_path / "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(folder)

    monkeypatch.setattr(os, "scandir", refusing)
    result = predict(tmp_path, "--json")
    assert (result.status, [row["path"] for row in json.loads(result.out)]) == (1, [str(good)])
    assert "locked: Permission denied" in result.err


def test_without_a_model_the_default_is_used(toan, backbones, colours):
    examples, queries = colours / "examples", colours / "queries"
    rows = toan("predict", examples, queries / "red", queries / "blue", "--json").json()
    assert [row["label"] for row in rows] == ["red", "blue"]
    toan("predict", "dinov2", examples, queries / "red", "--image-size", 32).ok()
    name = "vit_small_patch14_reg4_dinov2.lvd142m"
    assert backbones == [(name, 224), (name, 32)]


def test_unknown_in_the_three_forms(toan, backbones, colours):
    command = ["predict", colours / "examples", colours / "queries", "--image-size", 16, "--top", 2]
    assert None not in [row["label"] for row in toan(*command, "--json").json()]
    rows = toan(*command, "--unknown", "--json").json()
    assert [row["label"] for row in rows] == ["blue", None, "red"]
    assert rows[1]["known"] < 0.5 < rows[0]["known"]
    assert rows[1]["top"][0]["label"] in ("red", "green", "blue")
    rows = list(csv.DictReader(io.StringIO(toan(*command, "--unknown", "--csv").ok().out)))
    assert [row["label"] for row in rows if row["rank"] == "1"] == ["blue", "", "red"]
    lines = toan(*command, "--unknown").ok().out.splitlines()
    assert lines[3].split()[1] == "(unknown)"
    assert (len(lines), len({len(line) for line in lines})) == (6, 1)


def test_check_names_a_misfiled_example(toan, backbones, colours, tmp_path):
    examples = shutil.copytree(colours / "examples", tmp_path / "examples")
    misfiled = (examples / "red" / "0.png").rename(examples / "blue" / "red.png")
    shutil.copytree(colours / "queries" / "other", examples / "lone")
    command = ["predict", examples, "--check", "--image-size", 16]
    counts = {"blue": (5, 6), "green": (5, 5), "lone": (0, 0), "red": (4, 4)}
    assert toan(*command, "--json").json() == {
        "accuracy": pytest.approx(14 / 15, abs=1e-6),
        "left_out": True,
        "near_copies": Classifier("dinov2", examples, image_size=16).check().near_copies,
        "votes": False,
        "classes": [{"label": k, "right": n, "tested": of} for k, (n, of) in counts.items()],
        "confused": [{"labels": ["blue", "red"], "mistakes": 1}],
        "mistakes": [{"path": str(misfiled), "label": "blue", "taken_for": "red"}],
    }
    lines = [" ".join(line.split()) for line in toan(*command).ok().out.splitlines()]
    assert "14 of 15" in lines[0] and "the examples against each other" in lines[0]
    assert lines[lines.index("class right") + 1] == "blue 5 of 6"
    assert {"lone only one example", "blue red 1", f"{misfiled} blue red"} <= set(lines)
    assert "only one" in toan("predict", colours / "queries", *command[2:]).ok().out


def test_check_says_that_a_burst_was_left_out_together(toan, backbones, colours, tmp_path):
    for name in ("red", "blue"):
        with Image.open(colours / "examples" / name / "0.png") as image:
            for shot in range(3):
                save(image.point(lambda x, shot=shot: x + shot), tmp_path / name / f"{shot}.png")
    command = ["predict", tmp_path, "--check", "--image-size", 16]
    assert "near copies" in toan(*command).ok().out
    result = toan(*command, "--json").json()
    assert (result["accuracy"], result["near_copies"]) == (None, 4)


def test_without_probabilities_their_cells_are_empty(predict, named, queries):
    result = predict(queries[0], support=named).ok()
    assert result.out.splitlines()[1].endswith("  -")
    assert "no probabilities" in result.err
    (row,) = predict(queries[0], "--json", support=named).json()
    assert (row["probability"], row["known"], row["top"][0]["probability"]) == (None, None, None)
    (row,) = csv.DictReader(io.StringIO(predict(queries[0], "--csv", support=named).ok().out))
    assert (row["probability"], row["known"]) == ("", "")
    predict(queries[0], "--unknown", support=named).fails("second photo")


def at_once(monkeypatch, *commands):
    """The exit statuses of commands that each wait a while for the others before they save."""
    meeting, add_examples, statuses = threading.Barrier(len(commands)), Classifier.add, {}

    def add(self, folder):
        with contextlib.suppress(threading.BrokenBarrierError):
            meeting.wait(timeout=1)
        add_examples(self, folder)

    def run(number):
        statuses[number] = main(["predict", *map(str, commands[number]), "--device=cpu"])

    monkeypatch.setattr(Classifier, "add", add)
    threads = [threading.Thread(target=run, args=(n,)) for n in range(len(commands))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return [statuses[number] for number in range(len(commands))]


def test_a_command_that_succeeds_has_its_change_in_the_file(
    trained, support, tmp_path, monkeypatch
):
    for seed, name in enumerate("wxyz"):
        save(noise(seed), tmp_path / name / name / "0.png")
    file = tmp_path / "mine.toan"
    creating = [[trained, support, "--add", tmp_path / name, "--save", file] for name in "wx"]
    statuses = at_once(monkeypatch, *creating)
    assert sorted(statuses) == [0, 2]
    monkeypatch.undo()
    changing = [[file, "--add", tmp_path / name, "--save", file] for name in "yz"]
    assert at_once(monkeypatch, *changing) == [0, 0]
    assert set(Classifier.load(file).classes) == {*"abcyz", "wx"[statuses.index(0)]}


def test_a_classifier_is_saved_changed_and_used(toan, predict, own_support, queries, tmp_path):
    expected = predict(*queries[:2], "--json", "--top", 3).json()
    (tmp_path / "more").mkdir()
    (own_support / "c").rename(tmp_path / "more" / "c")
    save(noise(), own_support / "z" / "0.png")
    file = tmp_path / "new" / "mine.toan"
    assert predict("--save", file, support=own_support).ok().out == ""
    predict("--save", file).fails("already exists")
    shutil.rmtree(own_support)

    toan("predict", file, "--remove", "y", "--save", file).fails("no class 'y'")
    toan("predict", file, "--remove", "z", "--add", tmp_path / "more", "--save", file).ok()
    rows = toan("predict", file, *queries[:2], "--json", "--top", 3).json()
    np.testing.assert_allclose(scores(rows), scores(expected), atol=2e-6)
    toan("predict", file, queries[0], "--image-size", 48).fails("has its image size")
