"""The saved classifier. Format 1 is spelt out here, and must open in every release."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from tests.predict.conftest import Nearest
from tests.predict.test_classifier import LABELS
from tests.training.helpers import SIZE, keywords
from toan import Classifier, FewShotModel, InputError, class_means, create_model, load, train
from toan.prediction.examples import as_bytes, thumbnail

BACKBONE = "timm:vit_small_patch14_reg4_dinov2.lvd142m"
COLOURS = torch.tensor([[1.0, 0, 0], [0, 0, 1], [0.9, 0.1, 0]]).view(3, 3, 1, 1)
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
JPEGS = [thumbnail(as_bytes(colour.expand(3, 8, 8))) for colour in COLOURS]
NOTES = {
    "classifier": 1,
    "model": {"name": "cosine", "backbone": BACKBONE, "image_size": 16, "freeze_backbone": False},
    "pretrained": True,
    "classes": ["red", 7],
    "paths": ["/home/ann/red/1.png", None, "C:\\Users\\ann\\2.png"],
}
TENSORS = {
    "features": ((COLOURS - MEAN) / STD).expand(3, 3, 4, 4).reshape(3, 48, 1, 1),
    "labels": torch.tensor([0, 1, 0]),
    "thumbnails": torch.tensor(list(b"".join(JPEGS)), dtype=torch.uint8),
    "thumbnail_ends": torch.tensor([len(jpeg) for jpeg in JPEGS]).cumsum(0),
}
RELEASED_SCORES = [0.996289, 0.078412]  # of the class "red", from the release that wrote format 1


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mine.toan"


def write(file, **changes):
    tensors = {k: v for k, v in (TENSORS | changes).items() if isinstance(v, torch.Tensor)}
    notes = {k: v for k, v in (NOTES | changes).items() if k not in TENSORS | tensors}
    save_file(tensors, file, {"toan": json.dumps(notes)})
    return file


def contents(file):
    with safe_open(file, "pt") as saved:
        return load_file(file), json.loads(saved.metadata()["toan"])


def rewrite(file, **changes):
    tensors, notes = contents(file)
    save_file(tensors, file, {"toan": json.dumps(notes | changes)})


def test_format_1_opens_with_the_answers_of_its_release(backbones, file):
    classifier = Classifier.load(write(file, later_key=1, later_tensor=torch.ones(1)))
    assert backbones == [(BACKBONE.removeprefix("timm:"), 16)]
    queries = (
        torch.tensor([[0.6, 0.2, 0.57], [0.58, 0.2, 0.6]]).view(2, 3, 1, 1).expand(2, 3, 16, 16)
    )
    assert [p.label for p in classifier.predict(queries)] == ["red", 7]
    assert classifier.scores(queries)[:, 0].tolist() == pytest.approx(RELEASED_SCORES, rel=1e-3)
    blue = classifier._examples.photos[1].pixels(4)[:, 2, 2]
    assert blue.tolist() == pytest.approx([0, 0, 1], abs=0.02)


def test_format_1_saved_again_loses_its_paths_and_pixels(backbones, file):
    Classifier.load(write(file.with_name("old.toan"))).save(file)
    tensors, notes = contents(file)
    assert set(tensors) == {"features", "labels", "layouts"}
    assert torch.equal(tensors["features"], TENSORS["features"])
    assert (notes["classifier"], notes["names"]) == (2, ["red/1.png", None, "2.png"])
    assert b"/ann" not in file.read_bytes()


def test_a_copy_of_an_example_of_format_1_counts_once(backbones, file):
    classifier = Classifier.load(write(file))
    with pytest.warns(UserWarning, match="count once"):
        classifier.add(COLOURS[:1].expand(1, 3, 16, 16), ["red"])
    assert len(classifier._examples.photos) == 3


def test_a_file_holds_no_pixels_and_nothing_above_the_class_folders(
    trained, support, queries, file, tmp_path
):
    folder = shutil.copytree(support, tmp_path / "private" / "examples")
    classifier = Classifier(trained, folder)
    classifier.add({"d": shutil.copy(queries[0], tmp_path / "private" / "odd.png")})
    classifier.save(file)
    tensors, notes = contents(file)
    names = [path.relative_to(support).as_posix() for path in sorted(support.glob("*/*"))]
    assert sorted(notes["names"]) == [*names, "odd.png"]
    assert {name for name in tensors if not name.startswith("model.")} == {
        "features",
        "labels",
        "layouts",
    }
    for secret in (b"private", b"examples", b"JFIF", tmp_path.name.encode(), b"runs"):
        assert secret not in file.read_bytes()

    classifier.save(file, thumbnails=True)
    shutil.rmtree(folder)
    assert all(p.pixels(8) is not None for p in Classifier.load(file)._examples.photos)


def test_a_file_keeps_its_thumbnails_and_a_new_one_gets_none(toan, trained, support, file):
    def has_thumbnails(path):
        return "thumbnails" in contents(path)[0]

    classifier, other = Classifier(trained, support), file.with_name("other.toan")
    classifier.save(file, thumbnails=True)
    classifier.save(other)
    classifier.save(file)
    assert has_thumbnails(file) and not has_thumbnails(other)
    other.unlink()
    toan("predict", file, "--remove", "a", "--save", file).ok()
    toan("predict", file, "--save", other).ok()
    assert all(photo.thumbnail for photo in Classifier.load(file)._examples.photos)
    assert not has_thumbnails(other)
    toan("predict", file, "--save", file, "--no-thumbnails").ok()
    assert not has_thumbnails(file)


def test_a_model_of_whole_images_is_saved_only_if_pixels_are_allowed(support, file):
    with pytest.raises(InputError, match="thumbnails=True"):
        Classifier(Nearest(), support, image_size=8).save(file)
    assert not file.exists()


def test_a_backbone_that_has_changed_on_the_hub_is_refused(monkeypatch, support, file):
    timm = pytest.importorskip("timm")

    def publish(seed):
        torch.manual_seed(seed)
        net = nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 48))
        monkeypatch.setattr(timm, "create_model", lambda *_, **__: net)

    publish(0)
    Classifier("dinov2", support, image_size=16).save(file)
    assert Classifier.load(file).classes == ("a", "b", "c")
    publish(1)
    with pytest.raises(InputError, match="other weights"):
        Classifier.load(file)
    with pytest.raises(InputError, match="other weights"):
        Classifier.load(write(file))  # format 1 has no digest


def test_a_changed_model_does_not_load_as_the_stock_one(trained, support, queries, file):
    def changed():
        model = load(trained)
        model.encoder.register_forward_hook(lambda module, inputs, maps: maps.flip(1))
        return model

    classifier = Classifier(changed(), support)
    classifier.save(file)
    for model in (None, load(trained)):
        with pytest.raises(InputError, match="computes something else"):
            Classifier.load(file, model=model)
    with pytest.raises(InputError, match="class toan"):
        Classifier.load(file, model=Nearest())
    loaded = Classifier.load(file, model=changed())
    torch.testing.assert_close(loaded.scores(queries), classifier.scores(queries))


@pytest.mark.parametrize("size", ["bilinear_dim", "image_size"])
def test_a_declared_size_is_checked_before_it_is_allocated(size, trained, support, file):
    Classifier(trained, support).save(file)
    rewrite(file, model=contents(file)[1]["model"] | {size: 2**40})
    with pytest.raises(InputError, match=r"doesn't fit|limit|can't build"):
        Classifier.load(file)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"names": ["../a.png"] * 6}, "leads out"),
        ({"names": ["/a.png"] * 6}, "leads out"),
        ({"names": [7] * 6}, "damaged"),
        ({"digests": ["00"] * 6}, "no digest"),
        ({"digests": []}, "differ in number"),
        ({"spread": -1}, "spread"),
        ({"record": None}, "damaged"),
        ({"pretrained": True}, "no weights"),
    ],
)
def test_a_bad_file_of_format_2_is_explained(changes, message, trained, support, file):
    Classifier(trained, support).save(file)
    rewrite(file, **changes)
    with pytest.raises(InputError, match=message):
        Classifier.load(file)


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_loaded_classifier_answers_alike(pretrained, backbones, trained, support, queries, file):
    classifier = Classifier("dinov2" if pretrained else trained, support, image_size=SIZE)
    classifier.save(file)
    loaded = Classifier.load(file)
    relative = [(path.relative_to(support), *rest) for path, *rest in classifier.check().mistakes]
    assert loaded.check() == replace(classifier.check(), mistakes=tuple(relative))
    for got, wanted in zip(*(c.predict(queries[:3], 3) for c in (loaded, classifier)), strict=True):
        assert got.label == wanted.label
        assert dict(got.top) == pytest.approx(dict(wanted.top), abs=1e-6)
        assert got.probabilities == pytest.approx(wanted.probabilities, abs=1e-5)


@pytest.mark.parametrize(
    "make",
    [Nearest, lambda: create_model("protonet", backbone=nn.Conv2d(3, 4, 3), image_size=8)],
    ids=["model", "backbone"],
)
def test_own_code_is_passed_in_and_gets_its_weights(make, support, queries, file):
    classifier = Classifier(make(), support, image_size=8)
    classifier.save(file, thumbnails=True)
    with pytest.raises(InputError, match="model="):
        Classifier.load(file)
    loaded = Classifier.load(file, model=make())
    torch.testing.assert_close(loaded.scores(queries), classifier.scores(queries))


class Mine(FewShotModel):
    def __init__(self, encoder="conv4", *, power=1, weights_file=None, folders=()):
        super().__init__(encoder, image_size=16)
        self.power = power

    def logits(self, support, labels, query, ways):
        gaps = query[:, None] - class_means(support, labels, ways)
        return -gaps.abs().pow(self.power).mean((2, 3, 4))


def test_a_class_is_rebuilt_from_a_file_that_holds_none_of_its_paths(support, queries, file):
    model = Mine(power=2, weights_file="/home/ann/w.pt", folders=({"a": "C:\\ann"},))
    classifier = Classifier(model, support)
    classifier.save(file)
    assert "ann" not in json.dumps(contents(file)[1])
    loaded = Classifier.load(file, model=Mine)
    torch.testing.assert_close(loaded.scores(queries), classifier.scores(queries))


def test_predict_and_plot_take_a_class(toan, data, support, queries, file, tmp_path):
    run, own = tmp_path / "run", ["--model", f"{__name__}:Mine"]
    train(Mine(power=2), data, out=run, **keywords(episodes=1, val_episodes=0))
    toan("predict", run, support, queries[0]).fails("--model FILE.py:Mine")
    from_run = toan("predict", run, support, queries[0], "--save", file, *own).ok()
    toan("predict", file, queries[0]).fails("--model FILE.py:Mine")
    assert toan("predict", file, queries[0], *own).ok().out == from_run.out
    toan("predict", support, queries[0], *own).fails("--model is for a run")
    toan("plot", "predictions", file, queries[0], "--out", tmp_path / "a.png", *own).ok()
    toan("plot", "tsne", run, data, "--shots", 1, "--out", tmp_path / "b.png", *own).ok()
    images = ["--support", queries[0], "--query", queries[1], "--out", tmp_path / "c.png"]
    toan("plot", "alignment", run, *images, *own).fails("TOMM, which Mine doesn't have")


@pytest.mark.parametrize("label", [(1, 2), {1: 2}, b"bytes"], ids=str)
def test_a_label_that_would_come_back_changed_is_refused(label, trained, support, file):
    labels = [label if name == "a" else name for name in LABELS]
    with pytest.raises(InputError, match="can't be saved"):
        Classifier(trained, support, labels).save(file)
    assert not file.exists()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"classifier": 3}, "format 3.*upgrade"),
        ({"classifier": None}, "not a saved classifier"),
        ({"labels": None}, "lacks 'labels'"),
        ({"classes": ["red"]}, "labels don't match"),
        ({"classes": 3}, "damaged"),
        ({"paths": []}, "differ in number"),
        ({"features": torch.full((3, 48, 1, 1), torch.nan)}, "finite"),
        ({"features": torch.ones(3, 9, 1, 1)}, r"\[9, 1, 1\].*\[48, 1, 1\]"),
        ({"model": {"name": "later"}}, "can't build"),
    ],
)
def test_a_bad_file_is_explained(changes, message, backbones, file):
    with pytest.raises(InputError, match=message):
        Classifier.load(write(file, **changes))


def test_a_cut_or_missing_file_is_explained(file):
    with pytest.raises(InputError, match="no such file"):
        Classifier.load(file)
    file.write_bytes(write(file).read_bytes()[:-9])
    with pytest.raises(InputError, match="damaged"):
        Classifier.load(file)
