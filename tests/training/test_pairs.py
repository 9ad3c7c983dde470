"""`--recipe pairs`: every image against every other, on images that grow."""

import io
import itertools
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from tests.models.episodes import small
from tests.training.helpers import PAIRS, assert_same_training, read_metrics, write_classes
from toan.data import EpisodeSampler, load_images, open_dataset
from toan.models import MODELS, create_model
from toan.training import objectives
from toan.training.augment import compress, roughen
from toan.training.batches import Batches, Crops
from toan.training.processes import Processes
from toan.training.recipes import RECIPES, Start
from toan.training.settings import Settings
from toan.training.step import TrainStep


@pytest.fixture
def pairs(toan, data, tmp_path):
    return lambda *args: toan("train", data, "--out", tmp_path / "run", *PAIRS, *args)


def sampler_of(folder, size, ways, queries, shots=1):
    catalog = open_dataset(folder)
    return EpisodeSampler(load_images(catalog, catalog.classes, size), ways, shots, queries, 0)


def grid_of(sampler, episode):
    return Batches(sampler, 0, 24, False).grid(torch.tensor(episode), Crops(24, 1))


@pytest.mark.parametrize(("name", "in_one_pass"), [("bitomm", True), ("dn4", False)])
def test_the_loss_is_that_of_every_one_shot_episode_in_the_batch(data, name, in_one_pass):
    model, sampler = small(name, image_size=24).double(), sampler_of(data, 24, 4, 2)
    objective = objectives.AllPairs(model, sampler, multi_shot_weight=1).eval()
    assert objective.in_one_pass == in_one_pass
    images, classes, keys = grid_of(sampler, 3)
    loss, accuracy = objective(images.double(), classes, keys)

    grid, labels = images.double().unflatten(0, (4, 3)), torch.arange(4).repeat(6)
    columns = itertools.permutations(range(3), 2)
    logits = torch.cat([model(grid[:, s, None], None, grid[:, q]) for s, q in columns])
    maps = model.encode(images)
    summaries = model.embed(maps)[1] if in_one_pass else objectives.root_mean_square(maps)
    expected = F.cross_entropy(logits, labels)
    expected += F.cross_entropy(
        objective.classifier(summaries), classes, label_smoothing=objectives.LABEL_SMOOTHING
    )
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(accuracy, (logits.argmax(1) == labels).float().mean())


def test_more_shots_add_the_loss_of_episodes_with_that_many(data):
    model, sampler = small("bitomm", image_size=24).double(), sampler_of(data, 24, 3, 2, shots=3)
    objective = objectives.AllPairs(model, sampler, multi_shot_weight=0.5).eval()
    images, classes, keys = grid_of(sampler, 0)
    with_them = objective(images.double(), classes, keys)[0]
    objective.multi_shot_weight = 0
    without = objective(images.double(), classes, keys)[0]

    grid, labels = images.double().unflatten(0, (3, 5)), torch.arange(3).repeat_interleave(2)
    episodes = [([0, 1, 2], [3, 4]), ([3, 4, 0], [1, 2])]
    logits = torch.cat([model(grid[:, s], None, grid[:, q].flatten(0, 1)) for s, q in episodes])
    torch.testing.assert_close(with_them - without, 0.5 * F.cross_entropy(logits, labels.repeat(2)))


@pytest.mark.parametrize("name", MODELS)
def test_every_model_takes_the_recipe(data, name):
    model = small(name, image_size=24)
    settings = Settings("pairs", episodes=1, multi_shot_weight=1)
    step = TrainStep(model, sampler_of(data, 24, 2, 1, shots=2), settings, Processes())
    step(0)
    assert step.is_finite()
    assert all(p.grad is not None for p in model.encoder.parameters())


def test_a_batch_has_the_right_classes_when_their_sizes_differ(tmp_path):
    for name, count in [("a", 2), ("b", 7), ("c", 3)]:
        write_classes(tmp_path, [name], count, seed=count)
    sampler = sampler_of(tmp_path, 24, 2, 1)
    images, classes, _ = map(torch.cat, zip(*(grid_of(sampler, e) for e in range(40)), strict=True))
    stored = torch.tensor(sampler.image_set.images).movedim(-1, 1) / 255
    rows = (images[:, None] - stored).abs().sum((2, 3, 4)).argmin(1)
    assert rows.unique().tolist() == list(range(12))
    assert torch.equal(classes, torch.tensor([0] * 2 + [1] * 7 + [2] * 3)[rows])


@pytest.mark.parametrize("own_backbone", [False, True])
def test_images_grow_unless_the_backbone_is_a_stranger(data, own_backbone):
    backbone = torch.nn.Conv2d(3, 7, 21, stride=21) if own_backbone else None
    model, sides = create_model("bitomm", backbone=backbone), []
    model.encoder.register_forward_pre_hook(lambda _, inputs: sides.append(inputs[0].shape[-1]))
    settings = Settings(recipe="pairs", episodes=100)
    step = TrainStep(model, sampler_of(data, 84, 2, 1), settings, Processes())
    for episode in (0, 59, 60, 87, 88):
        step(episode)
    assert sides == ([84] * 5 if own_backbone else [48, 48, 64, 64, 84])
    assert step.is_finite()


def test_the_defaults_follow_the_data():
    def defaults(sizes, processes=1, pretrained=False):
        s = RECIPES["pairs"].settings({"recipe": "pairs"}, Start(sizes, processes, pretrained))
        s.check(processes)
        return s.episodes, s.ways, s.queries

    assert defaults([60] * 100) == (12_000, 16, 3)
    assert defaults([60] * 100, pretrained=True) == (4_800, 16, 3)
    assert defaults([60] * 100, processes=7) == (11_998, 16, 3)
    assert defaults([2, 9, 9]) == (300, 3, 1)


def test_it_learns(data):
    torch.manual_seed(0)
    model, settings = create_model("bitomm", image_size=24), Settings("pairs", episodes=60, lr=3e-3)
    step = TrainStep(model, sampler_of(data, 24, 6, 2), settings, Processes())
    objective = step.stages[0].objective
    unseen = [step.stages[-1].batch(torch.tensor(episode)) for episode in range(100, 110)]
    before = sum(objective(*batch)[0].item() for batch in unseen)
    for episode in range(settings.episodes):
        step(episode)
    assert sum(objective(*batch)[0].item() for batch in unseen) < 0.8 * before


def test_stopped_after_every_step_it_ends_alike(pairs, tmp_path, monkeypatch):
    """Nine episodes reach all three sizes."""
    pairs("--out", tmp_path / "whole").ok()
    call = TrainStep.__call__
    monkeypatch.setattr(
        TrainStep, "__call__", lambda *a: (call(*a), signal.raise_signal(signal.SIGINT))
    )
    for done in range(1, 10):
        pairs("--resume").fails(f"episode {done};", status=130)
    assert_same_training(tmp_path / "run", tmp_path / "whole")


def test_it_trains_in_bfloat16(pairs, tmp_path):
    pairs("--precision", "bfloat16").ok()
    pairs("--out", tmp_path / "float32").ok()
    half, full = (read_metrics(tmp_path / name)[0]["loss"] for name in ("run", "float32"))
    assert half != full
    assert half == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--recipe", "fast", "--multi-shot-weight", 1], "needs --recipe pairs"),
        (["--halve-every", 2], "--halve-every needs --recipe paper"),
        (["--pretrain", 2], "--pretrain needs --recipe fast"),
    ],
)
def test_settings_that_do_not_fit(pairs, tmp_path, flags, words):
    pairs(*flags).fails(words)
    assert not (tmp_path / "run").exists()


def texture(height, width):
    noise = torch.rand(1, 3, height // 3, width // 3, generator=torch.Generator().manual_seed(0))
    return F.interpolate(0.3 + 0.4 * noise, (height, width), mode="bicubic")


def loss_to_jpeg(images, **options):
    file, pixels = io.BytesIO(), (255 * images[0]).round().byte().movedim(0, -1).numpy()
    Image.fromarray(pixels).save(file, "JPEG", subsampling=0, **options)
    return torch.tensor(np.array(Image.open(file))).movedim(-1, 0) / 255 - images


def loss_to_compress(images, step):
    return compress(images, torch.full((1, 1, 1, 1), step / 255)) - images


def test_compress_rounds_as_jpeg_does():
    images = (texture(44, 51) * 255).round() / 255
    assert loss_to_compress(images, 1e-5).abs().max() < 1e-5
    assert 0.7 < loss_to_compress(images, 4).norm() / loss_to_jpeg(images, quality=75).norm() < 1.4

    # Given the same table, only JPEG's integers differ. Our grey is √3 times its brightness.
    grey, table = images[:, [0, 0, 0]], [8 * (1 + u + v) for u in range(8) for v in range(8)]
    real = loss_to_jpeg(grey, qtables=[table, table])
    apart = loss_to_compress(grey, 4 * 3**0.5) - real  # a near tie may round the other way
    assert apart.abs().median() < 0.5 / 255 < 2 / 255 < real.abs().median()


def test_roughen_changes_the_detail_and_keeps_the_picture():
    images = texture(32, 32).expand(50, -1, -1, -1)
    rough, again, later = (roughen(images, 0, torch.tensor(e)) for e in (1, 1, 2))
    assert torch.equal(rough, again)
    assert not torch.equal(rough, later)
    change = rough - images
    assert F.avg_pool2d(change, 8).std() < 0.3 * change.std()
    detail = rough.diff().flatten(1).std(1) / images.diff().std()
    assert detail.min() < 0.95 < 1.2 < detail.max()
