"""Parameter counts, configurations, and what is refused."""

import json

import pytest
import safetensors.torch
import torch

from toan.errors import InputError
from toan.models import create_model

from .episodes import SIZE, VARIANTS, describe, episode, small


def count(model):
    return sum(p.numel() for p in model.parameters())


@pytest.mark.parametrize(
    ("name", "bilinear_dim", "expected"),
    [
        ("protonet", None, 113_088),
        ("matchingnet", None, 113_088),
        ("relationnet", None, 228_689),  # Table IX prints 228,686
        ("dn4", None, 112_832),
        ("pabn", None, 375_361),
        ("lrpabn", None, 344_251),
        ("toan", 64, 198_417),
        ("toan", 128, 237_585),
        ("toan", 256, 315_921),
        ("toan", 512, 472_593),
        ("toan", None, 785_937),
    ],
)
def test_parameter_counts_of_table_ix(name, bilinear_dim, expected):
    assert count(create_model(name, bilinear_dim=bilinear_dim)) == expected


@pytest.mark.parametrize(
    ("options", "extra"),
    [
        ({"embedding": "none"}, -4288),
        ({"embedding": "separate"}, 4288),
        ({"grouping": "learned"}, 1024),
    ],
)
def test_parameter_counts_of_variants(options, extra):
    assert count(create_model(**options)) == 785_937 + extra


@pytest.mark.parametrize("width", [64, 128, 256, 512])
@pytest.mark.parametrize(("family", "side"), [("convnet", 19), ("resnet", 21)])
def test_backbones_of_table_viii(family, side, width):
    model = create_model(backbone=f"{family}{width}", bilinear_dim=8).eval()
    with torch.no_grad():
        features = model.encode(torch.rand(1, 3, 84, 84))
        assert features.shape == (1, width, side, side)
        assert features.is_contiguous(memory_format=torch.channels_last)
        assert model.compare(features[None], None, features).isfinite().all()


@pytest.mark.parametrize("size", [22, 23, 45, 46, 47, 53, 57, 224])
def test_any_image_size(size):
    model = small(image_size=size).eval()
    support, query, _ = episode(model, 1, 1, 1)
    with torch.no_grad():
        assert model.encode(query).shape[1:] == model.encoder.feature_shape
        assert model(support, None, query).shape == (1, 1)


@pytest.mark.parametrize("options", VARIANTS, ids=describe)
def test_config_and_weights_rebuild_the_model(options):
    model = small(**options)
    support, query, _ = episode(model, 2, 2, 1)
    with torch.no_grad():
        model(support, None, query)  # moves the running statistics
        rebuilt = create_model(**json.loads(json.dumps(model.config)))
        rebuilt.load_state_dict(safetensors.torch.load(safetensors.torch.save(model.state_dict())))
        assert rebuilt.config == model.config
        assert torch.equal(rebuilt.eval()(support, None, query), model.eval()(support, None, query))


def test_stored_config():
    assert create_model().config == {
        "name": "toan",
        "backbone": "convnet64",
        "image_size": 84,
        "freeze_backbone": False,
        "embedding": "shared",
        "key_channels": 64,
        "bilinear_dim": 1024,
        "groups": 4,
        "grouping": "split",
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "TOAN"}, "one of toan, protonet.*'TOAN'"),
        ({"backend": "gpu"}, "backend must be one of auto"),
        ({"name": "protonet", "groups": 2}, "protonet has no option 'groups'"),
        ({"alignment_loss": "loss1"}, "toan has no option 'alignment_loss'"),
        ({"backbone": "resnet18"}, "timm:NAME; got 'resnet18'"),
        ({"backbone": ["convnet64"]}, "backbone must be one of"),
        ({"embedding": True}, "embedding must be one of shared"),
        ({"bilinear_dim": 0}, "bilinear_dim must be a positive integer"),
        ({"groups": 2.0}, "groups must be a positive integer"),
        ({"groups": 3, "bilinear_dim": 9}, "groups=3 must divide.*64 channels"),
        ({"bilinear_dim": 10}, "groups=4 must divide both bilinear_dim=10"),
        ({"image_size": 21}, "image_size=21 is too small.*4x4.*3x3"),
        ({"name": "cosine", "image_size": 4}, "image_size=4 is too small"),
        ({"name": "dn4", "image_size": 7}, "image_size=7 is too small"),
        ({"freeze_backbone": "no"}, "True or False"),
        ({"freeze_backbone": True}, "needs a pretrained backbone"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        create_model(**options)


def images(*axes, **keywords):
    return torch.zeros(*axes, 3, SIZE, SIZE, **keywords)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"support": images(3).numpy()}, "support.* must be a torch.Tensor, got ndarray"),
        ({"support": images(3, 1)}, r"with labels.*\[S, 3, 50, 50\].*got \[3, 1, 3, 50, 50\]"),
        ({"labels": None}, r"without labels.*\[C, K, 3, 50, 50\]"),
        ({"query": images(1)[0]}, r"query must have shape \[P, 3, 50, 50\]"),
        ({"query": images(2).movedim(1, -1)}, r"got \[2, 50, 50, 3\]"),
        ({"query": torch.zeros(2, 3, 84, 84)}, r"got \[2, 3, 84, 84\]"),
        ({"query": images(0)}, "not be empty"),
        (
            {"query": images(2, dtype=torch.uint8)},
            r"floats \(images in \[0, 1\]\), got torch.uint8",
        ),
        ({"query": images(2, device="meta")}, "query is on meta, but the model is on cpu"),
        ({"labels": [0, 1, 2]}, "labels must be a torch.Tensor, got list"),
        ({"labels": torch.zeros(3)}, "labels must be integers"),
        ({"labels": torch.arange(2)}, r"labels must have shape \[3\]"),
        ({"labels": torch.tensor([0, -1, 1])}, "from 0 to 1 for 2 classes, got -1"),
        ({"labels": torch.tensor([1, 2, 3])}, "lack 0"),
        ({"labels": torch.tensor([0, 1, 2**40])}, "lack 2"),
        ({"ways": 2}, "from 0 to 1 for 2 classes, got 2"),
        ({"ways": 4}, "lack 3"),
        ({"ways": 0}, "ways must be a positive integer"),
        ({"support": images(3, 1), "labels": None, "ways": 2}, "ways is 2, but support has 3"),
        ({"support": images(2, 3, 1), "labels": None, "query": images(1, 2)}, "2 episodes"),
    ],
)
def test_bad_episodes(changes, message):
    good = {"support": images(3), "labels": torch.arange(3), "query": images(2)}
    with pytest.raises(InputError, match=message):
        small()(**good | changes)


@pytest.mark.parametrize("name", ["toan", "bitomm", "dn4", "pabn"])
def test_a_call_reads_its_labels_once(name, monkeypatch):
    model, labels, reads = small(name), torch.tensor([1, 0, 1]), []
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda x: reads.append(x) or tolist(x))
    for _ in range(2):  # a back end's first call checks itself
        reads.clear()
        model.loss(images(3), labels, images(2), torch.tensor([0, 1]))
    assert len(reads) == 1
    assert not vars(labels)  # the caller may change them, and then call an op


def test_bad_query_labels_and_features():
    model = small()
    with pytest.raises(InputError, match="query_labels must be from 0 to 2 for 3 classes, got 3"):
        model.loss(images(3, 1), None, images(2), torch.tensor([0, 3]))
    with pytest.raises(InputError, match=r"query_labels must have shape \[2\]"):
        model.loss(images(3, 1), None, images(2), torch.tensor([0]))
    with pytest.raises(InputError, match="the loss takes one episode"):
        model.loss(images(1, 3, 1), None, images(1, 2), torch.tensor([0, 1]))
    with pytest.raises(InputError, match=r"\[C, K, 64, 11, 11\]"):
        model.compare(images(3, 1), None, images(2))
    with pytest.raises(InputError, match=r"images must have shape \[N, 3, 50, 50\]"):
        model.encode(images(3, 1))
