"""`--recipe fast`: pre-training, then episodes, in the one loop."""

import signal

import pytest
import torch

from tests.training.helpers import (
    EPISODE,
    FAST,
    SIZE,
    assert_same_training,
    read_metrics,
    write_classes,
    write_split,
)
from toan import runs
from toan.data import EpisodeSampler, load_images, open_dataset
from toan.data.episodes import MASK
from toan.models import MODELS, create_model
from toan.training.augment import DRAWS, JITTER, augment, draws
from toan.training.batches import Batches, Crops
from toan.training.optimizer import orthogonalise
from toan.training.processes import Processes
from toan.training.recipes import RECIPES, Start
from toan.training.recipes.start import start_as_a_metric
from toan.training.settings import Settings
from toan.training.step import TrainStep

MIDDLE = MASK // 2  # the draw that changes nothing


@pytest.fixture
def fast(toan, data, tmp_path):
    return lambda *args: toan("train", data, "--out", tmp_path / "run", *FAST, *args)


def test_draws_are_uniform_and_depend_on_seed_and_episode_alone():
    first, again, later, other = (
        draws(seed, torch.tensor(episode), 2000, DRAWS)
        for seed, episode in [(0, 1), (0, 1), (0, 2), (1, 1)]
    )
    assert torch.equal(first, again)
    columns = torch.cat([first, later, other], 1).T / MASK
    assert (columns.mean(1) - 0.5).abs().max() < 0.03
    assert (columns.corrcoef() - torch.eye(len(columns))).abs().max() < 0.1


def test_augment_flips_crops_and_brightens():
    images = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0)) / 2

    def augmented(size, zoom=0, x=MIDDLE, y=MIDDLE, flip=MASK, brightness=MIDDLE):
        random = torch.tensor([[zoom, MIDDLE, x, y, flip, brightness, MIDDLE, MIDDLE]])
        return augment(images, random, size, smallest=0.5)

    torch.testing.assert_close(augmented(8), images)
    torch.testing.assert_close(augmented(8, flip=0), images.flip(-1))
    torch.testing.assert_close(augmented(4, zoom=MASK, x=MASK, y=0), images[..., :4, 4:])
    torch.testing.assert_close(augmented(8, brightness=MASK), images * (1 + JITTER))


def test_an_enlarged_crop_repeats_the_images_edge():
    images = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    whole = torch.tensor([[0, MIDDLE, MIDDLE, MIDDLE, MASK, MIDDLE, MIDDLE, MIDDLE]])
    expected = torch.nn.functional.interpolate(images, 24, mode="bilinear")
    torch.testing.assert_close(augment(images, whole, 24, smallest=0.5), expected)


def test_a_batch_of_pretraining_has_the_right_labels(tmp_path):
    """With classes of unequal size."""
    for name, count in [("a", 2), ("b", 7), ("c", 3)]:
        write_classes(tmp_path, [name], count, seed=count)
    images = load_images(open_dataset(tmp_path), ("a", "b", "c"), SIZE)
    source = Batches(EpisodeSampler(images, 2, 1, 1, 0), 0, SIZE, augmentation=False)
    batches, labels = source.mixed(torch.tensor(0), Crops(SIZE, 1), count=256)
    stored = torch.tensor(images.images).movedim(-1, 1) / 255
    rows = (batches[:, None] - stored).abs().sum((2, 3, 4)).argmin(1)
    assert rows.unique().tolist() == list(range(12))
    assert torch.equal(labels, torch.tensor([0] * 2 + [1] * 7 + [2] * 3)[rows])


@pytest.mark.parametrize("shape", [(8, 27), (27, 8)])
def test_orthogonalise_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    matrix = 1e-3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    u, _, vh = torch.linalg.svd(matrix, full_matrices=False)
    values = u.T @ orthogonalise(matrix) @ vh.T
    torch.testing.assert_close(values, values.diag().diag(), rtol=0, atol=1e-4)
    assert ((values.diag() > 0.65) & (values.diag() < 1.25)).all()


def test_each_stage_warms_up_and_anneals():
    settings = Settings(recipe="fast", episodes=3000, pretrain=2000, lr=1)
    for start, end in [(0, 2000), (2000, 3000)]:
        rates = [RECIPES["fast"].share_of_rate(settings, e) for e in range(start, end)]
        assert 0 < rates[0] < 0.1
        assert max(rates) == pytest.approx(1, abs=0.01)
        assert rates[len(rates) // 2] == pytest.approx(0.5)
        assert 0 < rates[-1] < 1e-4


def test_the_defaults_follow_the_data():
    def defaults(sizes, processes=1, pretrained=False, **given):
        s = RECIPES["fast"].settings(
            {"recipe": "fast", **given}, Start(sizes, processes, pretrained)
        )
        s.check(processes)
        return s.episodes, s.pretrain, s.ways, s.queries

    assert defaults([60] * 100) == (18_000, 10_800, 5, 2)
    assert defaults([60] * 100, episodes=900) == (900, 540, 5, 2)
    assert defaults([60] * 100, pretrained=True) == (7_200, 0, 5, 2)
    assert defaults([60] * 100, processes=7) == (17_997, 10_801, 5, 2)
    assert defaults([2, 9, 9]) == (300, 180, 3, 1)


def test_gpbp_is_narrow_unless_a_class_has_its_own_width():
    class Wide(MODELS["toan"]):
        def __init__(self, encoder="conv4", *, bilinear_dim=256):
            super().__init__(encoder, bilinear_dim=bilinear_dim)

    defaults = RECIPES["fast"].model_defaults
    assert defaults(MODELS["toan"]) == defaults(MODELS["relationnet+gpbp"]) == {"bilinear_dim": 128}
    assert defaults(MODELS["lrpabn"]) == defaults(Wide) == {}


def test_pretraining_changes_the_encoder_alone(data):
    catalog = open_dataset(data)
    sampler = EpisodeSampler(load_images(catalog, catalog.classes, SIZE), 3, 1, 2, 0)
    model = create_model(image_size=SIZE, bilinear_dim=16)
    step = TrainStep(model, sampler, Settings(recipe="fast", episodes=2, pretrain=1), Processes())

    def changed_by(episode):
        before = {name: t.clone() for name, t in model.state_dict().items()}
        step(episode)
        return {name for name, t in model.state_dict().items() if not torch.equal(t, before[name])}

    assert {name.split(".")[0] for name in changed_by(0)} == {"encoder"}
    assert {name.split(".")[0] for name in changed_by(1)} == {"encoder", "align", "relate", "score"}


@pytest.mark.parametrize("recipe", ["fast", "pairs"])
@pytest.mark.parametrize(
    ("name", "backbone", "share"),
    [("relationnet", "convnet64", 0.1), ("relationnet", "conv4", 1), ("toan", "convnet64", 1)],
)
def test_relationnets_wide_hidden_layer_takes_small_steps(data, recipe, name, backbone, share):
    """Adam's first step moves a weight by its rate."""
    catalog = open_dataset(data)
    sampler = EpisodeSampler(load_images(catalog, catalog.classes, 84), 2, 1, 1, 0)
    torch.manual_seed(0)
    model = create_model(name, backbone=backbone)
    before = model.score.hidden.weight.detach().clone()
    settings = Settings(recipe=recipe, episodes=1, lr=0.01, ways=2, queries=1)
    TrainStep(model, sampler, settings, Processes())(0)
    moved = (model.score.hidden.weight.detach() - before).abs().max()
    assert float(moved) == pytest.approx(share * 0.01, rel=0.01)


def test_the_pretrained_encoder_does_not_depend_on_the_head(data):
    catalog = open_dataset(data)
    sampler = EpisodeSampler(load_images(catalog, catalog.classes, SIZE), 3, 1, 2, 0)
    settings, encoders = Settings(recipe="fast", episodes=3, pretrain=2), []
    for name in ("toan", "matchingnet"):
        torch.manual_seed(0)
        model = create_model(name, image_size=SIZE)
        step = TrainStep(model, sampler, settings, Processes())
        step(0)
        step(1)
        encoders.append(model.encoder.state_dict())
    torch.testing.assert_close(*encoders, rtol=0, atol=0)


def test_it_learns_in_both_stages(fast, toan, data, tmp_path):
    fast("--episodes", 70, "--pretrain", 30, "--log-every", 10, "--val-every", 20).ok()
    lines = {line["episode"]: line for line in read_metrics(tmp_path / "run")}
    assert lines[30]["accuracy"] > 2 * 100 / 6
    assert [episode for episode, line in lines.items() if "val_accuracy" in line] == [40, 60, 70]
    result = toan("evaluate", tmp_path / "run", data, *EPISODE, "--episodes", 60, "--json").json()
    assert result["accuracy"] - 2 * result["ci95"] > 100 / 3


def test_stopped_after_every_step_it_ends_alike(fast, tmp_path, monkeypatch):
    fast("--out", tmp_path / "whole").ok()
    call = TrainStep.__call__
    monkeypatch.setattr(
        TrainStep, "__call__", lambda *a: (call(*a), signal.raise_signal(signal.SIGINT))
    )
    for done in range(1, 5):
        fast("--resume").fails(f"episode {done};", status=130)
    assert_same_training(tmp_path / "run", tmp_path / "whole")
    assert read_metrics(tmp_path / "run") == read_metrics(tmp_path / "whole")
    fast("--resume", "--episodes", 8).fails("--episodes is 8, but the run has 4")


@pytest.mark.parametrize("model", ["protonet", "relationnet", "dn4", "pabn", "cosine"])
def test_other_models_on_a_very_small_folder(toan, tmp_path, model):
    data = write_classes(tmp_path / "data", [f"c{i:02}" for i in range(5)], images=2)
    split = write_split(tmp_path / "split", train=[0, 1, 2], val=[], test=[3, 4])
    flags = ["--recipe", "fast", "--model", model, "--image-size", SIZE, "--episodes", 3]
    toan("train", data, "--out", tmp_path / "run", "--split", split, *flags).ok()
    assert runs.read_weights(tmp_path / "run")[1]["episode"] == 3


def test_the_smallest_image_that_a_model_takes_can_be_pretrained_on(toan, data, tmp_path):
    flags = ["--recipe", "fast", "--model", "protonet", "--image-size", 10, "--episodes", 3]
    toan("train", data, "--out", tmp_path / "run", *flags).ok()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--recipe", "paper"], "--pretrain needs --recipe fast"),
        (["--halve-every", 2], "--halve-every needs --recipe paper"),
        (["--pretrain", 4], "must be below 4"),
        (["--pretrain", 0], "needs a trained encoder"),
        (["--pretrain", 3, "--episodes-per-step", 2], "--pretrain must be a multiple"),
        (["--backbone", "timm:resnet18"], "pretrained already"),
    ],
)
def test_settings_that_do_not_fit(fast, tmp_path, flags, words):
    fast(*flags).fails(words)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_gpbp_starts_as_the_product_of_like_channels(dim):
    model = create_model(image_size=SIZE, bilinear_dim=dim, backend="reference").eval()
    start_as_a_metric(model)
    a, b = torch.randn(2, 1, 64, 4, 4, generator=torch.Generator().manual_seed(0))
    terms = [a.relu() * b.relu(), (-a).relu() * b.relu()]
    terms += [a.relu() * (-b).relu(), (-a).relu() * (-b).relu()]
    expected = torch.stack([t.unflatten(1, (4, 16)) for t in terms[: dim // 64]], 2).flatten(1, 3)
    torch.testing.assert_close(model.relate(a[None], b)[0], expected, rtol=1e-4, atol=0)
