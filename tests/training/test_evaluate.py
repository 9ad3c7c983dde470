"""`toan evaluate`, against episodes run one at a time."""

import copy
import json
import shutil
import statistics
import warnings
from typing import ClassVar
from unittest.mock import ANY

import pytest
import torch
from torch import nn

from tests.training.helpers import EPISODE, SIZE, TINY, write_classes, write_split
from toan import runs
from toan.data import PARTS, EpisodeSampler, load_images, open_dataset
from toan.errors import InputError
from toan.evaluation import accuracy as evaluation
from toan.evaluation import api
from toan.evaluation.accuracy import episode_accuracies
from toan.models import FewShotModel, create_model
from toan.runtime.user_code import import_class
from toan.training.api import train


@pytest.fixture
def sampler(data):
    catalog = open_dataset(data)
    return EpisodeSampler(load_images(catalog, catalog.classes, SIZE), 3, 2, 3, seed=1)


@pytest.fixture
def evaluate(toan, trained, data):
    def call(*args, run=trained, data=data):
        return toan("evaluate", run, data, *EPISODE, "--episodes", 10, *args)

    return call


@torch.no_grad()
def one_by_one(model, sampler, episodes):
    shares = []
    for support, query, labels in map(sampler.episode, range(episodes)):
        shares.append((model(support, None, query).argmax(1) == labels).double().mean())
    return torch.stack(shares)


@pytest.fixture
def encoded(monkeypatch):
    """The number of images in each call of `encode`."""
    counts, encode = [], FewShotModel.encode
    monkeypatch.setattr(
        FewShotModel, "encode", lambda m, x: (counts.append(len(x)), encode(m, x))[1]
    )
    return counts


def test_each_image_is_encoded_once(trained, sampler, encoded):
    model = runs.load(trained)
    expected = one_by_one(model, sampler, 20)
    assert len(expected.unique()) > 2
    assert torch.equal(episode_accuracies(model, sampler, 20), expected)
    assert encoded[:2] == [8, 7]  # the first episode, to see that two steps give what a call does
    assert sum(encoded[2:]) == len(sampler.indices(torch.arange(20)).unique())


@pytest.mark.parametrize("images", [1, 40])
def test_features_beyond_the_budget_go_in_blocks(trained, sampler, encoded, monkeypatch, images):
    model = runs.load(trained)
    monkeypatch.setattr(evaluation, "FEATURE_BYTES", images * 64 * 4 * 4 * 4)
    assert torch.equal(episode_accuracies(model, sampler, 12), one_by_one(model, sampler, 12))
    assert len(encoded) > 4
    assert max(encoded) <= max(images, 15)  # an episode's 15 images are always allowed


def test_batch_statistics_are_used_and_not_kept(trained, sampler):
    model = runs.load(trained)
    before = copy.deepcopy(model.state_dict())
    ours = episode_accuracies(model, sampler, 12, statistics="batch")
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not torch.equal(ours, one_by_one(model, sampler, 12))
    assert torch.equal(ours, one_by_one(model.train(), sampler, 12))


def test_testing_leaves_a_training_model_as_it_was(sampler):
    model = create_model("relationnet", image_size=SIZE)
    episode_accuracies(model, sampler, 2)
    assert all(layer.training for layer in model.modules())


def test_the_result_is_the_mean_and_interval_on_the_runs_test_classes(evaluate, trained, data):
    images = load_images(open_dataset(data), runs.read_config(trained)["split"]["test"], SIZE)
    shares = one_by_one(runs.load(trained), EpisodeSampler(images, 3, 1, 2, seed=7), 10)
    percent = (100 * shares.double()).tolist()
    result = evaluate("--json", "--seed", 7)
    assert "of these" not in result.err
    assert result.json() == {
        "accuracy": pytest.approx(statistics.mean(percent)),
        "ci95": pytest.approx(1.96 * statistics.stdev(percent) / 10**0.5),
        **dict(ways=3, shots=1, queries=2, episodes=10, statistics="running", seed=7),
        **dict(cropped=False, data="spots", part="test", classes=5, training_classes=[]),
        "split": runs.read_config(trained)["split"]["source"],
        "model": "toan",
        **dict(image_size=SIZE, resize=SIZE, accuracies=pytest.approx(percent)),
        **dict(photos_digest=ANY, pixels_digest=images.fingerprint[:16]),
        "trained_episodes": runs.read_weights(trained)[1]["episode"],
    }


def test_the_text_says_how_it_was_measured(evaluate):
    result, text = (evaluate("--statistics", "batch", *flag) for flag in (["--json"], []))
    assert f"{result.json()['accuracy']:.2f} ± {result.json()['ci95']:.2f}%" in text.out
    assert "uncropped, batch statistics" in text.out


def test_classes_that_the_run_has_seen_give_a_warning(evaluate, trained, tmp_path):
    seen = runs.read_config(trained)["split"]["train"]
    result = evaluate("--classes", "all", "--json")
    assert result.json()["training_classes"] == seen
    assert "warning: 6 of these 16 classes are training classes" in result.err
    assert "chosen on 5 of these classes" in result.err
    assert "of these" not in evaluate("--classes", "val").ok().err

    numbers = [int(name[1:]) for name in seen]
    split = write_split(tmp_path / "split", train=numbers[3:], test=numbers[:3])
    assert "3 of these 3 classes are training classes" in evaluate("--split", split).ok().err


def test_another_data_set_is_tested_whole(evaluate, tmp_path):
    other = write_classes(tmp_path / "other", "abcd", seed=1)
    assert "all 4 classes of other" in evaluate(data=other).ok().out
    evaluate("--classes", "test", data=other).fails("lacks the run's test classes", "--classes all")


def test_a_lost_test_class_is_named(evaluate, trained, data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "copy")
    lost = runs.read_config(trained)["split"]["test"][0]
    shutil.rmtree(copy / lost)
    evaluate(data=copy).fails(lost)


def test_cropping_follows_the_run(toan, evaluate, data, tmp_path):
    cub = tmp_path / "CUB_200_2011"
    shutil.copytree(data, cub / "images")
    names = sorted(folder.name for folder in data.iterdir())
    files = sorted(path.relative_to(data) for path in data.glob("*/*.png"))
    for file, values in {
        "classes.txt": names,
        "images.txt": files,
        "image_class_labels.txt": [names.index(f.parent.name) + 1 for f in files],
        "bounding_boxes.txt": ["2.0 2.0 8.0 8.0"] * len(files),
    }.items():
        (cub / file).write_text("".join(f"{i} {v}\n" for i, v in enumerate(values, start=1)))

    run = tmp_path / "run"
    toan("train", cub, "--out", run, *TINY, "--crop", "--episodes", 2).ok()
    assert "cropped to their boxes" in evaluate(run=run, data=cub).ok().out
    assert evaluate("--no-crop", "--json", run=run, data=cub).json()["cropped"] is False
    assert evaluate("--crop", "--json", data=cub).json()["cropped"] is True
    evaluate(run=run).fails("trained cropped", "--no-crop")


def test_weights_that_give_nan_have_no_accuracy(evaluate, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    weights, notes = runs.read_weights(trained)
    nan = {"score.output.bias": torch.tensor([torch.nan])}
    runs.write_weights(run, runs.load(trained), weights | nan, notes)
    evaluate(run=run).fails("NaN")


def test_a_seeded_split_is_drawn_as_in_training(evaluate, trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    dogs = write_classes(tmp_path / "dogs", [f"d{i}" for i in range(120)], images=3)
    config = runs.read_config(run)
    config["training"]["seed"] = 5
    del config["split"]["seed"]  # the first release had one seed
    (run / runs.CONFIG).write_text(json.dumps(config))
    result = evaluate("--split", "dogs_toan", "--seed", 9, "--json", run=run, data=dogs).json()
    assert "seed 5" in result["split"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--ways", 6], ["6 classes"]),
        (["--shots", 5], ["7 images"]),
        (["--episodes", 1], ["2 or more"]),
        (["--classes", "all", "--split", "cub_dn4"], ["--classes all", "--split"]),
    ],
)
def test_bad_input_is_named(evaluate, flags, words):
    evaluate(*flags).fails(*words)


def noise(classes, seed=0, name=int):
    images = torch.rand(classes, 4, 3, 8, 8, generator=torch.Generator().manual_seed(seed))
    return [(image, name(c)) for c in range(classes) for image in images[c]]


class Nearest(nn.Module):
    image_size = 8

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3, 1, 1))

    def encode(self, images):
        return (self.scale * images).flatten(1)

    def compare(self, support, labels, query):
        return -torch.cdist(query, support) @ nn.functional.one_hot(labels).float()

    def forward(self, support, labels, query):
        return self.compare(self.encode(support), labels, self.encode(query))


SMALL = dict(ways=2, queries=2, episodes=20, device="cpu")


def test_a_model_that_reads_no_pixel_scores_as_chance():
    class Blind(nn.Module):
        image_size = 8

        def forward(self, support, labels, query):
            return nn.functional.one_hot(torch.arange(len(query)) // 3).float()

    result = api.evaluate(Blind(), noise(8), queries=3, episodes=100, classes="all")
    assert result.accuracy == pytest.approx(20, abs=5)


def hooked(model):
    model.register_forward_hook(lambda layer, inputs, logits: logits.flip(-1))
    return model


def patched(model):
    forward = model.forward
    model.forward = lambda *episode: forward(*episode).flip(-1)
    return model


def overridden(model):
    class Flipped(type(model)):
        def forward(self, *episode):
            return super().forward(*episode).flip(-1)

    model.__class__ = Flipped
    return model


@pytest.mark.parametrize("change", [hooked, patched, overridden])
@pytest.mark.parametrize("build", [Nearest, lambda: create_model("protonet", image_size=SIZE)])
def test_testing_skips_nothing_that_a_call_does(data, build, change):
    model = build()
    plain = api.evaluate(model, data, **SMALL)
    assert plain.accuracy > 60
    flipped = api.evaluate(change(model), data, **SMALL)
    assert flipped.accuracies == [100 - percent for percent in plain.accuracies]


def test_an_encoder_that_looks_across_its_batch_gets_whole_episodes(sampler):
    class Centre(nn.Module):
        def forward(self, images):
            return (images - images.mean(0)).relu()

    model = create_model("protonet", backbone=Centre(), image_size=SIZE).eval()
    assert torch.equal(episode_accuracies(model, sampler, 20), one_by_one(model, sampler, 20))


def test_statistics_apart_normalise_supports_and_queries_separately(trained, sampler):
    model = runs.load(trained)
    ours = episode_accuracies(model, sampler, 12, statistics="batch-apart")
    assert not torch.equal(ours, episode_accuracies(model, sampler, 12, statistics="batch"))

    def in_two_batches(support, labels, query):
        features = model.encode(support.flatten(0, 1)).unflatten(0, support.shape[:2])
        return model.compare(features, labels, model.encode(query))

    model.train()
    assert torch.equal(ours, one_by_one(in_two_batches, sampler, 12))
    with pytest.raises(InputError, match="batch-apart calls encode and compare"):
        episode_accuracies(hooked(model), sampler, 2, statistics="batch-apart")


def test_resize_tests_on_the_centre(evaluate, trained, tmp_path):
    large = noise(4, name=lambda c: f"c{c}")
    large = [(nn.functional.interpolate(x[None], 12)[0], label) for x, label in large]
    centres = [(image[:, 2:10, 2:10], label) for image, label in large]
    ours = api.evaluate(Nearest(), large, resize=12, **SMALL)
    assert ours.accuracies == api.evaluate(Nearest(), centres, **SMALL).accuracies
    assert ours.accuracies != api.evaluate(Nearest(), large, **SMALL).accuracies
    assert "the central 8 of 12 pixels" in str(ours)

    run = shutil.copytree(trained, tmp_path / "run")
    config = runs.read_config(run)
    config["training"]["resize"] = 30
    runs.write_json(run / runs.CONFIG, config)
    assert evaluate("--json", run=run).json() == evaluate("--json", "--resize", 30).json()
    evaluate("--resize", 20).fails("at least the model's 24 pixels")


def test_copies_of_photos_change_no_result():
    once = api.evaluate(Nearest(), noise(4), **SMALL)
    with pytest.warns(UserWarning):
        assert api.evaluate(Nearest(), noise(4) * 2, **SMALL).accuracies == once.accuracies


def test_versus_pairs_the_episodes(trained, data):
    test = dict(SMALL, split={p: runs.read_config(trained)["split"][p] for p in PARTS})
    ours, theirs = api.evaluate(trained, data, **test), api.evaluate(Nearest(), data, **test)
    gains = [a - b for a, b in zip(ours.accuracies, theirs.accuracies, strict=True)]
    comparison = ours.versus(theirs)
    assert comparison.difference == pytest.approx(ours.accuracy - theirs.accuracy)
    assert comparison.ci95 == pytest.approx(1.96 * statistics.stdev(gains) / 20**0.5)
    assert (ours.versus(ours).difference, ours.versus(ours).ci95) == (0, 0)


@pytest.mark.parametrize(
    ("data", "settings", "message"),
    [
        (noise(4), {"seed": 1}, "seed is 0 in one and 1"),
        (noise(4), {"shots": 2}, "shots is 1"),
        (noise(4), {"episodes": 10}, "episodes is 20"),
        (noise(4, seed=1), {}, "classes or images differ"),
        (noise(4, seed=1), {"resize": 10}, "classes or images differ"),
        (noise(4)[:-1] + noise(4, seed=1)[-1:], {}, "classes or images differ"),
    ],
)
def test_versus_refuses_other_episodes(data, settings, message):
    ours = api.evaluate(Nearest(), noise(4), **SMALL)
    with pytest.raises(InputError, match=message):
        ours.versus(api.evaluate(Nearest(), data, **SMALL | settings))


@pytest.fixture(params=["marks", "fingerprints alone"])
def numbered(request, tmp_path):
    """A model that trained on classes 0 to 2 of `noise(6)`."""
    model, split = Nearest(), {"train": ["0", "1", "2"], "test": ["3", "4", "5"]}
    train(model, noise(6), out=tmp_path / "run", split=split, **SMALL | {"episodes": 2})
    if request.param != "marks":
        del runs.origin(model).config["data"]["marks"]
    return model


def test_numbered_data_is_the_runs_own_only_if_its_images_are(numbered):
    assert api.evaluate(numbered, noise(6), **SMALL).part == "test"
    assert api.evaluate(numbered, noise(6) + noise(9, seed=1)[24:], **SMALL).classes == 3
    with pytest.warns(UserWarning, match="count as new"):
        other = api.evaluate(numbered, noise(9, seed=1), **SMALL)
    assert (other.part, other.classes, other.training_classes) == ("all", 9, [])
    with pytest.raises(InputError, match=r"--classes test if .* --classes all if"):
        api.evaluate(numbered, noise(6, seed=1), **SMALL)
    assert api.evaluate(numbered, noise(6, seed=1), classes="test", **SMALL).classes == 3


@pytest.mark.parametrize("numbered", ["marks"], indirect=True)
@pytest.mark.parametrize("name", [lambda c: f"bird {c}", lambda c: c + 1])
def test_training_classes_under_other_names_are_never_a_default(numbered, name):
    renamed = noise(6, name=name)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with pytest.raises(InputError, match="3 of these 6 classes are training classes"):
            api.evaluate(numbered, renamed, **SMALL)
        asked = api.evaluate(numbered, renamed, classes="all", **SMALL)
    assert asked.training_classes == [str(name(c)) for c in range(3)]


def test_a_class_of_ones_own_is_run_only_when_it_is_named(toan, evaluate, data, tmp_path):
    (source := tmp_path / "mine.py").write_text(
        "import toan\n"
        "class Mine(toan.FewShotModel):\n"
        "    def __init__(self, encoder='conv4', *, power=2):\n"
        "        super().__init__(encoder)\n"
        "        self.power = power\n"
        "    def logits(self, support, labels, query, ways):\n"
        "        gaps = query[:, None] - toan.class_means(support, labels, ways)\n"
        "        return -gaps.abs().pow(self.power).mean((2, 3, 4))\n"
    )
    model = create_model(import_class(f"{source}:Mine"), image_size=SIZE, power=1)
    run = train(model, data, out=tmp_path / "run", **SMALL | {"episodes": 2})
    evaluate(run=run).fails("holds no code", "--model FILE.py:Mine")
    result = evaluate("--model", f"{source}:Mine", "--json", run=run).json()
    expected = api.evaluate(model, data, ways=3, queries=2, episodes=10, device="cpu")
    assert result["accuracies"] == expected.accuracies

    source.write_text(source.read_text().replace("mean(", "sum("))
    evaluate("--model", f"{source}:Mine", run=run).fails("computes something else")


def test_training_classes_that_are_spelt_differently_are_never_a_default():
    names = ["laysan albatross", "Sooty-Albatross", "Dodo"]
    with pytest.raises(InputError, match="2 of these 3 classes are training classes of toan-cub"):
        api.evaluate("toan-cub", noise(3, name=names.__getitem__), **SMALL)


@pytest.mark.parametrize("numbered", ["fingerprints alone"], indirect=True)
def test_a_run_that_knew_its_classes_as_numbers_keeps_its_split(numbered):
    class Named(list):
        class_to_idx: ClassVar = {f"bird {c}": c for c in range(6)}

    runs.origin(numbered).config["data"]["reader"] = 1
    assert api.evaluate(numbered, Named(noise(6)), **SMALL).part == "test"


@pytest.mark.parametrize("name", ["{:03}".format, int])
def test_training_classes_under_their_bare_numbers_are_never_a_default(name):
    birds = noise(3, name=lambda c: name(10 + c))  # of CUB's 10, 11 and 12, the last is no such
    with pytest.raises(InputError, match=r"2 of these 3 classes are training.*unless the numbers"):
        api.evaluate("bitomm-cub", birds, **SMALL)


def test_a_model_of_unknown_history_is_tested_on_what_training_sets_aside(trained, data):
    model = create_model(**runs.load(trained).config)
    model.load_state_dict(runs.load(trained).state_dict())
    result = api.evaluate(model, data, **SMALL)
    assert (result.part, result.classes) == ("test", 5)
    assert result.accuracies == api.evaluate(trained, data, **SMALL).accuracies
    with pytest.raises(InputError, match=r"has 5 test classes.*--classes all"):
        api.evaluate(model, data, ways=6)
