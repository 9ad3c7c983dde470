import os
import random
from itertools import combinations

import pytest

from toan.data import load_images, open_dataset, resolve_split, synthetic, write_synthetic
from toan.errors import InputError


def load(folder):
    catalog = open_dataset(folder)
    return load_images(catalog, catalog.classes, 16)


def test_the_set_has_room_for_the_papers_episodes(tmp_path):
    image_set = load(write_synthetic(tmp_path / "new" / "birds"))
    split = resolve_split(open_dataset(tmp_path / "new" / "birds"), None, 0)
    assert min(len(split.train), len(split.val), len(split.test)) >= 5
    assert min(image_set.counts) >= 20
    assert len({image.tobytes() for image in image_set.images}) == sum(image_set.counts)


def test_the_seed_decides_the_set_and_it_can_be_written_again(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "IMAGES", 1)
    first, other, again = (load(write_synthetic(tmp_path, seed)).fingerprint for seed in (0, 1, 0))
    assert first == again != other


def test_writing_the_set_again_touches_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(synthetic, "CLASSES", 2)
    monkeypatch.setattr(synthetic, "IMAGES", 1)
    photo = write_synthetic(tmp_path) / "synthetic_01" / "00.jpg"
    os.utime(photo, (0, 0))
    write_synthetic(tmp_path)
    assert photo.stat().st_mtime == 0


def test_any_two_species_differ_in_three_colours():
    for one, other in combinations(synthetic._invent_species(random.Random(0)), 2):
        assert sum(a != b for a, b in zip(one.colours, other.colours, strict=True)) >= 3


def test_a_folder_with_other_files_is_left_alone(tmp_path):
    (tmp_path / "wren").mkdir()
    with pytest.raises(InputError, match="already holds other files"):
        write_synthetic(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["wren"]
