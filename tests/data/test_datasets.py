import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from tests.data.samples import class_folders, noise, squashed
from toan.data import EpisodeSampler, labelled_images, load_images, open_dataset, resolve_split
from toan.errors import InputError

NAMES = ["crow", "jay", "tit", "wren"]
ORDER = [6, 0, 2, 4, 1, 7, 3, 5]  # of class_folders' images, two a class


def as_tensor(image):
    return torch.from_numpy(np.array(image)).movedim(-1, 0)


class Birds(Dataset):
    classes = NAMES

    def __init__(self, image=lambda x: x, label=int):
        self.image, self.label = image, label

    def __len__(self):
        return len(ORDER)

    def __getitem__(self, index):
        return self.image(noise(ORDER[index])), self.label(ORDER[index] // 2)


class Table:
    """As Hugging Face's Dataset, which is not one of PyTorch's."""

    def __init__(self, label=int):
        self.birds = Birds(label=label)
        self.features = {"image": None, "label": SimpleNamespace(names=NAMES)}

    def __len__(self):
        return len(self.birds)

    def __getitem__(self, index):
        return dict(zip(("image", "label"), self.birds[index], strict=True))


def load(data):
    catalog = open_dataset(data)
    return load_images(catalog, catalog.classes, 8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "data",
    [
        Birds(),
        Birds(as_tensor, torch.tensor),
        Birds(lambda image: as_tensor(image) / 255, lambda label: np.array([label])),
        Subset(Birds(), range(8)),
        list(Birds(label=NAMES.__getitem__)),
        Birds(np.array),
        Birds(lambda image: torch.from_numpy(np.array(image) / 255)),
        Table(),
        {name: [noise(2 * n), np.array(noise(2 * n + 1))] for n, name in enumerate(NAMES)},
    ],
    ids=["pil", "bytes", "floats", "subset", "list", "array", "channels last", "dict rows", "dict"],
)
def test_a_dataset_serves_as_its_folder_does(tmp_path, cache, data):
    images = load(data)
    assert not list(cache.iterdir())
    folder = class_folders(tmp_path, dict.fromkeys(NAMES, 2))
    assert images.fingerprint == load(folder).fingerprint
    assert resolve_split(open_dataset(data), None, 1) == resolve_split(
        open_dataset(folder), None, 1
    )
    ours, theirs = (EpisodeSampler(i, 2, 1, 1, seed=0).episode(3) for i in (images, load(folder)))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_labels_without_names_and_a_dataset_that_changes():
    data = TensorDataset(torch.arange(4).byte().view(4, 1, 1, 1), torch.tensor([7.0, 3, 7, 7]))
    before = load(data)
    assert (before.classes, before.counts) == (("3", "7"), (1, 3))
    data.tensors[0][1] = 255
    after = load(data)
    assert before.images[:, 0, 0, 0].tolist() == [1, 0, 2, 3]
    assert after.images[:, 0, 0, 0].tolist() == [255, 0, 2, 3]
    assert open_dataset(data).numbered and not open_dataset(Birds()).numbered
    assert after.fingerprint != before.fingerprint


COINS = {"torch": lambda: torch.rand(()).item(), "python": random.random, "numpy": np.random.rand}


def flipping(coin):
    return Birds(lambda image: np.array(image)[:, ::-1] if coin() < 0.5 else image)


def generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("generator", COINS)
def test_a_random_transform_is_drawn_afresh_from_the_episode(generator):
    data, before = flipping(COINS[generator]), generator_states()
    images, plain = load(data), load(Birds()).images
    sampler, first_row = EpisodeSampler(images, 2, 1, 1, seed=0, fresh=True), torch.tensor([0])
    draws = torch.cat([sampler.fetch(first_row, episode) for episode in range(40)])
    assert generator_states() == before
    assert not sampler.resident

    draws = (draws * 255).round().movedim(1, -1).numpy()
    upright = sum(np.array_equal(draw, plain[0]) for draw in draws)
    assert upright + sum(np.array_equal(draw, plain[0][:, ::-1]) for draw in draws) == 40
    assert 10 < upright < 30

    COINS[generator]()  # as in a resumed run, whose generators are in other states
    again = load(data)
    assert again.fingerprint == images.fingerprint
    batch = EpisodeSampler(again, 2, 1, 1, seed=0, fresh=True).episode(torch.arange(5, 9))
    for place, episode in enumerate(range(5, 9)):
        ours = [part[place] for part in batch]
        torch.testing.assert_close(ours, list(sampler.episode(episode)), rtol=0, atol=0)


def test_testing_keeps_one_draw_and_fresh_draws_keep_the_centre_crop():
    images = load(flipping(random.random)).centre(4)
    fixed, fresh = (EpisodeSampler(images, 2, 1, 1, 0, fresh=fresh) for fresh in (False, True))
    rows = torch.arange(8)
    assert torch.equal(fixed.fetch(rows, 0), fixed.fetch(rows, 1))
    assert fresh.fetch(rows, 0).shape == (8, 3, 4, 4)


def test_copies_are_found_behind_a_random_transform():
    data = Birds(lambda image: as_tensor(image) / 255 * torch.rand(()))
    with pytest.warns(UserWarning, match="item 9 of the ConcatDataset is item 1"):
        assert load(ConcatDataset([data, data])).counts == (2, 2, 2, 2)


@pytest.mark.filterwarnings("error")
def test_photos_whose_random_crop_hits_the_background_are_no_copies():
    def on_white(image):
        crop = np.array(image)
        return np.full_like(crop, 255) if torch.rand(()) < 0.9 else crop

    images = load(Birds(on_white))
    assert images.counts == (2, 2, 2, 2)
    assert (images.images == 255).all((1, 2, 3)).sum() > 4
    assert images.recognise(images.marks()) == {name: name for name in NAMES}


@pytest.mark.filterwarnings("error")
def test_generated_images_are_no_copies():
    assert load(Birds(lambda _: torch.rand(3, 8, 8))).counts == (2, 2, 2, 2)


def test_an_item_that_draws_its_class_keeps_its_first_draw():
    class Drawn(Birds):
        def __getitem__(self, index):
            return noise(seed := random.randrange(1000)), seed % 4

    assert not load(Drawn()).random


def test_a_generator_of_its_own_is_named_and_does_not_stop_a_resume():
    data = flipping(np.random.default_rng(0).random)
    with pytest.warns(UserWarning, match="a random generator of its own"):
        first, second = load(data), load(data)
    assert first.random and first.fingerprint == second.fingerprint


def test_an_oserror_of_the_dataset_is_not_blamed_on_the_cache(tmp_path):
    catalog = open_dataset(data := Birds())
    data.image = lambda _: (tmp_path / "unplugged.jpg").read_bytes()
    with pytest.raises(FileNotFoundError, match=r"unplugged\.jpg"):
        load_images(catalog, NAMES, 8)


def test_every_form_gives_the_same_labelled_images(tmp_path):
    folder = class_folders(tmp_path, {"crow": 1, "wren": 2})
    paths, labels = sorted(folder.glob("*/*")), ["crow", "wren", "wren"]
    arrays = np.stack([noise(seed) for seed in range(3)])
    for arguments in (
        [folder],
        [{"crow": paths[0], "wren": folder / "wren"}],
        [list(zip(paths, labels, strict=True))],
        [paths, labels],
        [arrays, np.array(labels)],
        [TensorDataset(torch.from_numpy(arrays)), labels],
    ):
        images = labelled_images(*arguments)
        assert [label for _, label in images] == labels
        for seed, (image, _) in enumerate(images):
            np.testing.assert_array_equal(image.read(8), squashed(noise(seed), 8))


def test_labels_keep_their_types():
    labels = [7, "7", None, (1, 2), [3]]
    images = [noise(seed) for seed in range(5)]
    assert [label for _, label in labelled_images(images, labels)] == labels
    assert [label for _, label in labelled_images(list(zip(images, labels, strict=True)))] == labels


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (iter([]), "a Dataset with __len__ and __getitem__, got list_iterator"),
        ([], "the list has no images"),
        ([noise()], r"item 0 of the list is a Image; expected \(image, label\)"),
        ([{"img": noise(), "fine_label": 0}], r"keys \['img', 'fine_label'\], and its label"),
        ([(noise(0), 1), (noise(1), "1")], "the labels '1' both as numbers and as text"),
        (Table(label=lambda _: -1), "rows with the label -1"),
        ({"train": Table(), "test": Table()}, r"several classes.* pass data\['train'\]"),
        (Birds(lambda x: as_tensor(x) / 255 / 255), "divided by 255 twice"),
        (DataLoader(Birds()), "is a DataLoader; pass its .dataset"),
        (
            Birds(lambda image: image.tobytes()),
            "item 1 of the Birds: an image must be .* got bytes",
        ),
        (Birds(lambda x: as_tensor(x).float()), r"item 1 of the Birds: .* Divide bytes by 255"),
        (Birds(lambda x: as_tensor(x) / 128 - 1), r"item 1 of the Birds: .* lie in \[0, 1\]"),
        (Birds(label=lambda n: torch.eye(4)[n]), r"has the label \[0\.0, 0\.0, 0\.0, 1\.0\]"),
        (Birds(label=lambda n: float("nan")), "has the label nan"),
    ],
)
def test_faults_are_named(data, message):
    with pytest.raises(InputError, match=message):
        load(data)


def test_a_dataset_has_no_boxes():
    with pytest.raises(InputError, match="cannot crop: a torch Dataset"):
        open_dataset(Birds(), crop=True)
