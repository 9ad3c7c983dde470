"""Pretrained and untrained timm backbones."""

import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from toan import runs
from toan.errors import InputError
from toan.models import create_model

from .episodes import episode, gradients

RESNET = "timm:resnet18.a1_in1k"


@pytest.fixture
def timm():
    return pytest.importorskip("timm", reason="needs the extra 'timm'")


@pytest.fixture
def pretrained(timm):
    try:
        return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    except OSError as error:
        pytest.skip(f"resnet18.a1_in1k can't be downloaded: {error}")


def test_cosine_prototypes_need_no_training(pretrained):
    model = create_model("cosine", backbone="timm:timm/resnet18.a1_in1k").eval()
    assert model.image_size == 224
    support, query, query_labels = episode(model, 2, 2, 2)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    with torch.no_grad():
        logits = model(support, None, query)
        prototypes = torch.stack([pretrained((shots - mean) / std).mean(0) for shots in support])
        cosines = F.cosine_similarity(pretrained((query - mean) / std)[:, None], prototypes, -1)
    torch.testing.assert_close(logits, 30 * cosines, rtol=1e-4, atol=0)
    assert torch.equal(logits.argmax(1), query_labels)


def test_a_saved_model_rebuilds_without_a_download(pretrained, timm, monkeypatch):
    model = create_model(backbone=RESNET, image_size=128, bilinear_dim=8).eval()
    assert torch.equal(model.encoder.backbone.net.conv1.weight, pretrained.conv1.weight)
    monkeypatch.setattr(timm.models._builder, "load_pretrained", None)
    with pytest.raises(InputError, match=r"could not be loaded.*not callable"):
        create_model(**model.config)
    rebuilt = create_model(**model.config, pretrained=False).eval()
    rebuilt.load_state_dict(model.state_dict())
    support, query, _ = episode(model, 2, 1, 1)
    with torch.no_grad():
        assert torch.equal(rebuilt(support, None, query), model(support, None, query))


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("name", "size"), [("test_resnet", 128), ("test_vit", 64)])
def test_frozen_and_fine_tuned(timm, name, size, frozen):
    torch.manual_seed(0)
    options = {"image_size": size, "freeze_backbone": frozen, "bilinear_dim": 8}
    model = create_model(backbone=f"timm:{name}", pretrained=False, **options).train()
    before = {key: value.clone() for key, value in model.state_dict().items()}
    support, query, query_labels = episode(model, 2, 1, 2)
    loss = model.loss(support, None, query, query_labels)
    loss.backward()
    torch.optim.Adam(model.parameters()).step()
    moved = {
        key.partition(".")[0]
        for key, value in model.state_dict().items()
        if not torch.equal(value, before[key])
    }
    assert moved == {"align", "relate", "score"} | (set() if frozen else {"encoder"})


def test_vit_tokens_become_a_map_with_its_own_normalisation(timm):
    model = create_model("protonet", backbone="timm:test_vit", pretrained=False).eval()
    net = model.encoder.backbone.net
    images = torch.rand(2, 3, 160, 160)
    with torch.no_grad():
        tokens = net.forward_features((images - 0.5) / 0.5)
        features = model.encode(images)
    assert features.shape == (2, 64, 10, 10)
    torch.testing.assert_close(features[:, :, 2, 3], tokens[:, 1 + 23], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["test_convnext", "test_mambaout"])
def test_layers_after_the_map_are_not_left_without_gradients(timm, name):
    model = create_model("protonet", backbone=f"timm:{name}", image_size=64, pretrained=False)
    assert model.encoder.feature_shape == (model.encoder.backbone.net.num_features, 2, 2)
    support, query, query_labels = episode(model, 2, 1, 2)
    assert gradients(model, model.loss(support, None, query, query_labels)).isfinite().all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone": "timm:resnet19"}, "'timm:resnet19' is not in timm"),
        ({"backbone": "timm:resnet18.a9"}, "'timm:resnet18.a9'.*list_pretrained"),
        ({"backbone": "timm:test_vit", "image_size": 8}, "image_size=8"),
        ({"backbone": "timm:test_resnet", "image_size": 64}, "too small.*2x2"),
    ],
)
def test_bad_backbones(timm, options, message):
    with pytest.raises(InputError, match=message):
        create_model(**options, pretrained=False)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(InputError, match="pip install timm"):
        create_model(backbone=RESNET)


@pytest.mark.parametrize("name", ["coat_lite_tiny", "volo_d1_224"])
def test_an_uncounted_class_token_is_left_out_of_the_map(timm, name):
    model = create_model("protonet", backbone=f"timm:{name}", image_size=64, pretrained=False)
    images, encoder = torch.rand(1, 3, 64, 64), model.eval().encoder
    with torch.no_grad():
        tokens = encoder.backbone.net.forward_features((images - encoder.mean) / encoder.std)
        features = model.encode(images)
    torch.testing.assert_close(features.flatten(2).mT, tokens[:, 1:], rtol=1e-3, atol=1e-3)


def test_several_feature_maps_can_only_be_pooled(timm):
    options = {"backbone": "timm:crossvit_tiny_240", "pretrained": False}
    assert create_model("cosine", **options).feature_shape == (288, 1, 1)
    with pytest.raises(InputError, match=r"crossvit_tiny_240.*several feature maps"):
        create_model("protonet", **options)


@pytest.mark.parametrize("name", ["pit_ti_224", "pit_ti_distilled_224"])
def test_a_class_token_is_no_map_but_a_stored_model_with_one_opens(timm, name):
    options = {"backbone": f"timm:{name}", "image_size": 64}
    assert create_model("cosine", **options, pretrained=False).feature_shape == (256, 1, 1)
    with pytest.raises(InputError, match="single token, not a feature map"):
        create_model("protonet", **options, pretrained=False)
    stored = runs.build({"name": "protonet", **options}, Path("run"), None, "auto")
    assert stored.feature_shape == (256, 1, 1)
