import dataclasses
import json
import unicodedata

import pytest

from tests.data.samples import catalog_of
from toan.data import Split, resolve_split
from toan.data.published import DOGS
from toan.errors import InputError

BIRDS = catalog_of(["007", "7", "blue tit", "crow, hooded", "Rødhals", "Mésange", "wren"])
LISTS = {"train": ["wren", "007", "Mésange"], "val": ["Rødhals"], "test": ["crow, hooded", "7"]}
CUB = [f"{number:03}.Bird" for number in range(1, 201)]


def numbered(count):
    return catalog_of(f"class {number:03}" for number in range(count))


def sizes(split):
    return len(split.train), len(split.val), len(split.test)


def write(folder, files):
    for name, content in files.items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


def as_txt(labels):
    return "".join(f"{label}\n" for label in labels)


def as_csv(labels):
    return "filename,label\n" + "".join(f'{i}.jpg,"{label}"\n' for i in (1, 2) for label in labels)


SAVED = {
    "clean": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "blank lines": lambda text: "\n" + text.replace("\n", "\n\n \t\n"),
    "no last newline": str.rstrip,
    "padded": lambda text: " " + text.replace("\n", " \t\n "),
    "decomposed accents": lambda text: unicodedata.normalize("NFD", text),
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize(("suffix", "render"), [("txt", as_txt), ("csv", as_csv)])
def test_split_files_as_people_save_them(tmp_path, suffix, render, saved):
    files = {f"{part}.{suffix}": SAVED[saved](render(labels)) for part, labels in LISTS.items()}
    split = resolve_split(BIRDS, write(tmp_path, files), 0)
    source = f"the files in {tmp_path}"
    assert split == Split(("007", "Mésange", "wren"), ("Rødhals",), ("7", "crow, hooded"), source)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("test.txt", "blue tit/\n"),
        ("Test.CSV", "filename,label\na.jpg,blue tit\nb.jpg,blue tit\n"),
        ("test.csv", ",Label, Filename\n0,blue tit,a.jpg\n,,\n"),
        ("test.csv", "filename,label\na.jpg,blue tit,,\nb.jpg,blue tit\n"),
        ("test.csv", "label,filename\nblue tit,a.jpg,\nblue tit,b.jpg,\n"),
        ("test.csv", "filename;label\na.jpg;blue tit\n;\n"),
        ("test.csv", "filename\tlabel\na.jpg\tblue tit\n"),
    ],
)
def test_other_spellings_and_no_validation_file(tmp_path, name, text):
    split = resolve_split(BIRDS, write(tmp_path, {"train.txt": "wren", name: text}), 0)
    assert (split.train, split.val, split.test) == (("wren",), (), ("blue tit",))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"test.txt": "blue_tit\ndodo"}, r"test\.txt .* 'blue_tit', 'dodo'; .* 'blue tit'\?"),
        ({"test.txt": "7\nblue tit\n7 "}, r"test\.txt lists '7' more than once"),
        ({"test.txt": "7\nwren"}, "'wren' for both train and test"),
        ({"test.txt": "7", "val.txt": "7"}, "'7' for both val and test"),
        ({"test.txt": "\n"}, r"test\.txt lists no classes"),
        ({"test.txt": "7".encode("utf-16")}, r"test\.txt: save it as UTF-8"),
        ({"test.csv": "a.jpg,7"}, r"test\.csv starts with 'a\.jpg,7'; expected the header"),
        ({"test.csv": "filename,label\n\na.jpg,7\nb.jpg"}, r"test\.csv, line 4, has no label"),
        ({"test.csv": "filename,label\na.jpg,7, Ivory"}, "line 2, has more cells .* double quotes"),
        ({"test.csv": "filename;label;\na.jpg;7;\nb.jpg;7;Ivory"}, "line 3, has more cells"),
        ({"test.csv": "label,filename\n7, Ivory,a.jpg"}, "line 2, has more cells"),
        ({"test.csv": "label,note\n7,\n7, Ivory,"}, "line 3, has more cells"),
        ({"test.csv": 'filename,label\na.jpg,"7\nb.jpg,7'}, "runs on to line 3; close its quote"),
        ({"test.csv": "", "test.txt": "7"}, r"both test\.txt and test\.csv"),
        ({"test.json": "{"}, r"cannot read .*test\.json: Expecting"),
        ({"test.json": '{"class_names": [7]}'}, r"test\.json has no list of strings"),
        ({}, r"neither test\.txt nor test\.csv"),
    ],
)
def test_faults_in_split_files_are_named(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        resolve_split(BIRDS, write(tmp_path, {"train.txt": "wren", **files}), 0)


def test_an_unknown_split_lists_the_names():
    with pytest.raises(InputError, match=r"'cub_dn5' is neither a folder .* cub_dn4, "):
        resolve_split(BIRDS, "cub_dn5", 0)


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        (None, (2, 0, 2)),
        (None, (5, 0, 4)),
        (None, (5, 0, 5)),
        (None, (9, 0, 5)),
        (None, (5, 5, 5)),
        (None, (29, 7, 12)),
        (None, (120, 30, 50)),
        ("cub_toan", (120, 30, 50)),
        ("dogs_toan", (70, 20, 30)),
        ("cars_toan", (130, 17, 49)),
        ("nabirds_toan", (350, 66, 139)),
        ("cub_pabn", (150, 0, 50)),
        ("dogs_pabn", (90, 0, 30)),
        ("cars_pabn", (147, 0, 49)),
        ("nabirds_pabn", (416, 0, 139)),
    ],
)
def test_seeded_splits_share_out_every_class(name, counts):
    catalog = numbered(sum(counts))
    split = resolve_split(catalog, name, seed=3)
    assert sizes(split) == counts
    assert sorted(split.train + split.val + split.test) == list(catalog.classes)
    assert "seed 3" in split.source
    assert split.drawn


def test_the_split_by_seed_never_changes():
    # for c in a b c d e f g h i j; do echo $(printf 0:$c | sha256sum) $c; done | sort | head -5
    assert resolve_split(catalog_of("abcdefghij"), None, seed=0).test == tuple("dfghj")


def test_the_seed_matters_and_both_papers_get_the_same_test_classes():
    toan = [resolve_split(numbered(120), "dogs_toan", seed).test for seed in (0, 1)]
    assert toan[0] != toan[1]
    assert toan[1] == resolve_split(numbered(120), "dogs_pabn", 1).test


@pytest.mark.parametrize(
    ("name", "counts", "first_test"),
    [
        ("cub_dn4", (130, 20, 50), "012.Bird"),
        ("cub_closerlook", (100, 50, 50), "004.Bird"),
        ("cub_frn", (100, 50, 50), "003.Bird"),
        ("cub_bifrn", (130, 20, 50), "003.Bird"),
    ],
)
def test_named_cub_splits_on_class_folders(name, counts, first_test):
    split = resolve_split(catalog_of(CUB), name, 0)
    assert (sizes(split), split.test[0], split.source) == (counts, first_test, name)
    assert resolve_split(catalog_of(split.test), name, 0) == Split((), (), split.test, name)


@pytest.mark.parametrize("spelling", ["{}", "{:03}", "{:04}_Car"])
def test_cars_dn4_goes_by_number(spelling):
    split = resolve_split(catalog_of(map(spelling.format, range(1, 197))), "cars_dn4", 0)
    assert (sizes(split), split.drawn) == ((130, 17, 49), False)
    assert {spelling.format(2), spelling.format(194)} < set(split.test)


def test_dogs_dn4_goes_by_wordnet_id():
    split = resolve_split(catalog_of(f"n{n:08}-dog" for n in DOGS.numbers), "dogs_dn4", 0)
    assert (sizes(split), split.test[0]) == ((70, 20, 30), "n02089867-dog")


def test_a_spreadsheet_may_drop_the_zeros_of_a_number(tmp_path):
    split = resolve_split(catalog_of(["001", "020"]), {"train": [1], "test": ["0020"]}, 0)
    assert (split.train, split.test) == (("001",), ("020",))
    with pytest.raises(InputError, match="does not have: '07'"):
        resolve_split(BIRDS, {"train": ["07"]}, 0)  # either '007' or '7'


def test_a_split_given_as_lists():
    split = resolve_split(BIRDS, LISTS, 0)
    assert [list(getattr(split, part)) for part in LISTS] == list(map(sorted, LISTS.values()))
    assert resolve_split(BIRDS, split, 0) == split


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"train": ["wren"], "test": ["wren"]}, "'wren' for both train and test"),
        ({"train": "wren"}, r"split\['train'\] must be a list"),
        ({"training": ["wren"]}, "the parts 'training'"),
        (0.8, "split must be a name, .* got float"),
    ],
)
def test_faults_in_lists_are_named(split, message):
    with pytest.raises(InputError, match=message):
        resolve_split(BIRDS, split, 0)


@pytest.mark.parametrize(
    ("classes", "name", "message"),
    [
        (["crow", "tit", "wren"], None, "only the classes 'crow', 'tit', 'wren'.* at least 4"),
        (CUB, "dogs_toan", "dogs_toan is for 120 classes, but birds has 200"),
        (CUB, "dogs_dn4", "needs Stanford Dogs' class names.* '001.Bird'"),
        (CUB, "cars_dn4", "needs Stanford Cars' class names.* '197.Bird'"),
        (CUB[1:], "cub_dn4", "lacks the train classes '001'"),
        ([*CUB, "wren"], "cub_dn4", "needs CUB's class names.* 'wren'"),
        ([*CUB, "001.Bird copy"], "cub_frn", "needs CUB's class names.* '001.Bird copy'"),
    ],
)
def test_a_split_that_does_not_fit_the_data_set(classes, name, message):
    with pytest.raises(InputError, match=message):
        resolve_split(catalog_of(classes), name, 0)


def test_a_split_goes_to_json_and_back():
    split = resolve_split(BIRDS, None, 0)
    assert Split(**json.loads(json.dumps(dataclasses.asdict(split)))) == split
