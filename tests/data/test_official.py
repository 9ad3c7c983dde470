"""The four data sets at full size, rebuilt from their metadata around one placeholder image."""

import csv
import os
import shutil
from collections import Counter

import pytest
from scipy.io import loadmat

from tests.data import layouts
from tests.data.samples import catalog_of, noise, save
from toan.data import EpisodeSampler, load_images, open_dataset, resolve_split
from toan.errors import InputError

PARTS = ("train", "val", "test")


def place(root, paths):
    placeholder = save(noise(), root / ".placeholder", "JPEG")
    paths = [os.path.join(root, path) for path in paths]
    for folder in set(map(os.path.dirname, paths)):
        os.makedirs(folder, exist_ok=True)
    for path in paths:
        os.link(placeholder, path)


def birds(source, root):
    shutil.copytree(source, root)
    place(root, [f"images/{path}" for path in (root / "images.txt").read_text().split()[1::2]])
    return root


def dn4_rows(metadata, name):
    """Every image's (filename, label)."""
    files = [metadata / "split_csv" / name / f"{part}.csv" for part in PARTS]
    return [row for file in files for row in list(csv.reader(file.read_text().splitlines()))[1:]]


def cars_mat(metadata, name, variable):
    return loadmat(metadata / "cars" / name, simplify_cells=True)[variable]


def check(catalog, name, classes, images):
    photos = [photo for files in catalog.files.values() for photo in files]
    assert (catalog.name, len(catalog.classes), len(photos)) == (name, classes, images)
    assert len({photo.path for photo in photos if photo.path.is_file()}) == images
    for paper in ("toan", "pabn"):
        split = resolve_split(catalog, f"{name}_{paper}", 0)
        assert sorted(split.train + split.val + split.test) == list(catalog.classes)


def dn4_sizes(catalog, metadata):
    """The numbers of classes and of images in each part of DN4's split."""
    split = resolve_split(catalog, metadata / "split_csv" / catalog.name, 0)
    parts = [getattr(split, part) for part in PARTS]
    named = resolve_split(catalog, f"{catalog.name}_dn4", 0)
    assert [getattr(named, part) for part in PARTS] == parts
    return [(len(part), sum(len(catalog.files[name]) for name in part)) for part in parts]


def test_cub(metadata, tmp_path):
    root = birds(metadata / "cub", tmp_path / "CUB_200_2011")
    catalog = open_dataset(root, crop=True)
    check(catalog, "cub", 200, 11788)
    assert dn4_sizes(catalog, metadata) == [(130, 7648), (20, 1182), (50, 2958)]
    boxes = {photo.path.name: photo.box for photo in catalog.files["001.Black_footed_Albatross"]}
    assert boxes["Black_Footed_Albatross_0046_18.jpg"] == (60, 27, 385, 331)
    assert open_dataset(root / "images").files == open_dataset(root).files


@pytest.mark.parametrize("name", ["cub_dn4", "cub_closerlook", "cub_frn", "cub_bifrn"])
def test_named_cub_splits_are_the_published_lists(shared, metadata, name):
    catalog = catalog_of((metadata / "cub" / "classes.txt").read_text().split()[1::2])
    split = resolve_split(catalog, name, seed=7)
    for part in PARTS:
        published = (shared / "splits" / name / f"{part}.txt").read_text().split()
        assert list(getattr(split, part)) == sorted(published)


def test_cars_dn4_on_folders_named_by_number(shared, metadata):
    catalog = catalog_of(f"{number:03}" for number in range(1, 197))
    for choice in ("cars_dn4", metadata / "split_csv" / "cars"):
        split = resolve_split(catalog, choice, seed=7)
        for part in PARTS:
            published = (shared / "splits" / "cars_dn4" / f"{part}.txt").read_text().split()
            assert list(getattr(split, part)) == sorted(published)


def test_nabirds(metadata, tmp_path):
    catalog = open_dataset(birds(metadata / "nabirds", tmp_path / "nabirds"))
    check(catalog, "nabirds", 555, 48562)
    smallest = min(catalog.classes, key=lambda name: len(catalog.files[name]))
    for seed, photo in enumerate(catalog.files[smallest], start=1):
        photo.path.unlink()  # a link to the placeholder, which would count as a copy
        save(noise(seed), photo.path)
    with pytest.raises(InputError) as error:
        EpisodeSampler(load_images(catalog, [smallest], 4), ways=1, shots=1, queries=15, seed=0)
    assert f"{smallest!r} has 13" in str(error.value)


def test_dogs(metadata, tmp_path):
    place(tmp_path, [f"Images/{label}/{file}" for file, label in dn4_rows(metadata, "dogs")])
    catalog = open_dataset(tmp_path)
    check(catalog, "dogs", 120, 20580)
    assert dn4_sizes(catalog, metadata) == [(70, 11962), (20, 3478), (30, 5140)]


def test_cars_in_one_folder(metadata, tmp_path):
    # cars_annos.mat is not in the metadata: its files and labels are DN4's, its boxes made up.
    rows = [
        layouts.car((1, 1, 9, 9), int(label), relative_im_path=f"car_ims/{file}", test=0)
        for file, label in dn4_rows(metadata, "cars")
    ]
    names = cars_mat(metadata, "cars_meta.mat", "class_names")
    layouts.save_mat(tmp_path / "cars_annos.mat", rows, names)
    place(tmp_path, [row["relative_im_path"] for row in rows])
    catalog = open_dataset(tmp_path)
    check(catalog, "cars", 196, 16185)
    assert dn4_sizes(catalog, metadata) == [(130, 10744), (17, 1408), (49, 4033)]
    assert catalog.ids["174"] == "Ram C/V Cargo Van Minivan 2012"


def test_cars_with_devkit(metadata, tmp_path):
    shutil.copytree(metadata / "cars", tmp_path / "devkit")
    train = cars_mat(metadata, "cars_train_annos.mat", "annotations")
    place(tmp_path, [f"cars_train/{row['fname']}" for row in train])
    check(open_dataset(tmp_path), "cars", 196, 8144)

    # The test labels are not in the metadata: a class gets as many as DN4 has beyond cars_train.
    test = cars_mat(metadata, "cars_test_annos.mat", "annotations")
    labels = Counter(int(label) for _, label in dn4_rows(metadata, "cars"))
    labels.subtract(row["class"] for row in train)
    rows = [{**row, "class": n} for row, n in zip(test, labels.elements(), strict=True)]
    layouts.save_mat(tmp_path / "cars_test_annos_withlabels.mat", rows)
    place(tmp_path, [f"cars_test/{row['fname']}" for row in test])
    catalog = open_dataset(tmp_path, crop=True)
    check(catalog, "cars", 196, 16185)
    assert dn4_sizes(catalog, metadata) == [(130, 10744), (17, 1408), (49, 4033)]
    boxes = {photo.path: photo.box for photo in catalog.files[catalog.ids["14"]]}
    assert boxes[tmp_path / "cars_train" / "00001.jpg"] == (38, 115, 569, 375)
