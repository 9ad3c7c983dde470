"""The saved classifier. Format 1 is spelt out here, and must open in every release."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

from tests.predict.conftest import Nearest
from tests.predict.test_classifier import LABELS
from tests.training.helpers import SIZE
from toan import Classifier, InputError, create_model
from toan.prediction.examples import thumbnail

BACKBONE = "timm:vit_small_patch14_reg4_dinov2.lvd142m"
COLOURS = torch.tensor([[1.0, 0, 0], [0, 0, 1], [0.9, 0.1, 0]]).view(3, 3, 1, 1)
JPEGS = [thumbnail(colour.expand(3, 8, 8)) for colour in COLOURS]
NOTES = {
    "classifier": 1,
    "model": {"name": "cosine", "backbone": BACKBONE, "image_size": 16, "freeze_backbone": False},
    "pretrained": True,
    "classes": ["red", 7],
    "paths": ["red/1.png", None, "red/2.png"],
}
TENSORS = {
    "features": (4 * COLOURS - 2).expand(3, 3, 4, 4).reshape(3, 48, 1, 1),
    "labels": torch.tensor([0, 1, 0]),
    "thumbnails": torch.tensor(list(b"".join(JPEGS)), dtype=torch.uint8),
    "thumbnail_ends": torch.tensor([len(jpeg) for jpeg in JPEGS]).cumsum(0),
}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "mine.toan"


def write(file, **changes):
    tensors = {k: v for k, v in (TENSORS | changes).items() if isinstance(v, torch.Tensor)}
    notes = {k: v for k, v in (NOTES | changes).items() if k not in TENSORS | tensors}
    save_file(tensors, file, {"toan": json.dumps(notes)})
    return file


def test_format_1_opens_and_is_what_we_write(backbones, colours, file):
    classifier = Classifier.load(write(file, later_key=1, later_tensor=torch.ones(1)))
    assert backbones == [(BACKBONE.removeprefix("timm:"), 16)]
    queries = [colours / "queries" / name for name in ("red", "blue")]
    assert [p.label for p in classifier.predict(queries)] == ["red", 7]
    assert classifier._examples.picture(1).getpixel((4, 4)) == pytest.approx((0, 0, 255), abs=3)

    classifier.save(file)
    with safe_open(file, "pt") as saved:
        assert json.loads(saved.metadata()["toan"]) == NOTES | {"classifier": 2}
        assert set(saved.keys()) == set(TENSORS)
        for name, tensor in TENSORS.items():
            torch.testing.assert_close(saved.get_tensor(name), tensor, rtol=0, atol=0)


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_loaded_classifier_answers_alike(pretrained, backbones, trained, support, queries, file):
    classifier = Classifier("dinov2" if pretrained else trained, support, image_size=SIZE)
    classifier.save(file)
    loaded = Classifier.load(file)
    assert loaded.check() == classifier.check()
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
    classifier.save(file)
    with pytest.raises(InputError, match="model=my_model"):
        Classifier.load(file)
    loaded = Classifier.load(file, model=make())
    torch.testing.assert_close(loaded.scores(queries), classifier.scores(queries))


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
