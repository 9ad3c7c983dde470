"""Models are ordinary classes, and a user's own needs only `logits`."""

import copy
import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import toan
from toan import InputError, create_model
from toan.models import MODELS, blocks, default_backbone, model_options

from .episodes import episode, error, small, uneven


class Mine(toan.FewShotModel):
    def __init__(self, encoder="conv4", *, temperature=0.1, activation=torch.abs):
        super().__init__(encoder)
        self.temperature, self.activation = temperature, activation

    def logits(self, support, labels, query, ways):
        prototypes = toan.class_means(support, labels, ways)
        return -self.activation(query[:, None] - prototypes).mean((2, 3, 4)) / self.temperature


class OwnLayers(Mine):
    def __init__(self, width=4):
        toan.FewShotModel.__init__(self, nn.Conv2d(3, width, 8, stride=8), image_size=16)
        self.temperature, self.activation = 1.0, torch.abs


class FixedBackbone(toan.TOAN):
    def __init__(self, gain=2.0, **options):
        super().__init__("conv4-s8", **options)


class Narrow(toan.TOAN):
    def __init__(self, **options):
        super().__init__(**{"bilinear_dim": 8} | options)


class FixedSize(toan.FewShotModel):
    def __init__(self, **options):
        super().__init__(image_size=32, **options)


class OnlyLogits(toan.FewShotModel):
    logits = Mine.logits


def rebuilt(model):
    config = json.loads(json.dumps(model.config))
    assert (config.pop("name"), config.pop("class")) == ("custom", type(model).__name__)
    return create_model(type(model), **config)


@pytest.mark.parametrize("name", MODELS)
def test_a_class_needs_no_arguments_and_is_what_create_model_returns(name):
    torch.manual_seed(0)
    direct = MODELS[name]()
    torch.manual_seed(0)
    created = create_model(name)
    assert type(created) is MODELS[name]
    assert all(len(cls.__bases__) == 1 for cls in type(created).__mro__[:-1])
    assert direct.config == created.config
    torch.testing.assert_close(direct.state_dict(), created.state_dict(), rtol=0, atol=0)


def test_constructors_check_their_keywords_and_record_them_as_json():
    model = toan.TOAN("resnet64", bilinear_dim=np.int64(8), image_size=np.int32(32))
    assert create_model(**json.loads(json.dumps(model.config))).config == model.config
    with pytest.raises(InputError, match="bilinear_dim must be a positive integer"):
        toan.TOAN(bilinear_dim=0)
    with pytest.raises(TypeError, match="bilinear_dimension"):
        toan.TOAN(bilinear_dimension=8)


@torch.no_grad()
def test_a_subclass_gets_every_call():
    model = create_model(Mine, image_size=16, temperature=0.5).eval()
    support, labels, query, query_labels = uneven(model)
    s, q = model.encode(support), model.encode(query)
    means = torch.stack([s[labels == t].mean(0) for t in range(3)])
    expected = -2 * (q[:, None] - means).abs().mean((2, 3, 4))
    assert error(model(support, labels, query), expected) < 1e-5
    assert error(model.compare(s, labels, q), expected) < 1e-5
    loss = model.loss(support, labels, query, query_labels)
    assert error(loss, nn.functional.cross_entropy(expected, query_labels)) < 1e-5
    assert not model.capturable


def test_a_subclass_records_its_class_and_what_json_holds_of_its_arguments():
    assert copy.deepcopy(Mine("conv4-s8", temperature=0.5)).config == {
        "name": "custom",
        "class": "Mine",
        "backbone": "conv4-s8",
        "image_size": 84,
        "freeze_backbone": False,
        "temperature": 0.5,
    }
    assert {name: o.default for name, o in model_options(Mine).items()} == {"temperature": 0.1}
    assert default_backbone(Mine) == "conv4"


@pytest.mark.parametrize(
    "build",
    [
        lambda: create_model(Mine, backbone="convnet64", image_size=22, temperature=3.0),
        lambda: Mine(temperature=None),
        lambda: OwnLayers(6),
        lambda: Mine(temperature={1: (2.0, 3)}),
        FixedSize,
        OnlyLogits,
        lambda: OnlyLogits("conv4", image_size=32, pooled=True),
        lambda: FixedBackbone(3.0, image_size=32, bilinear_dim=8),
        lambda: Narrow(encoder="resnet64", image_size=32, groups=2),
    ],
)
def test_a_subclass_is_built_again_from_its_config(build):
    model = build()
    twin = rebuilt(model)
    assert twin.config == model.config
    twin.load_state_dict(model.state_dict())


def test_a_required_argument_that_json_cannot_hold_is_named():
    class Needy(Mine):
        def __init__(self, activation):
            super().__init__(activation=activation)

    with pytest.raises(InputError, match=r"Needy can't be built.*'activation'"):
        rebuilt(Needy(torch.abs))


def test_the_encoders_options_need_no_passing_on():
    assert create_model(OwnLayers, image_size=32).feature_shape == (4, 4, 4)
    assert create_model(FixedBackbone, backbone="conv4").feature_shape == (64, 5, 5)


def test_a_constructor_runs_once_and_its_own_errors_come_through():
    class Faulty(Mine):
        def __init__(self, encoder="conv4"):
            calls.append(encoder)
            raise TypeError("f() got multiple values for argument 'x'")

    calls = []
    with pytest.raises(TypeError, match="argument 'x'"):
        create_model(Faulty, backbone="resnet12", image_size=32)
    assert calls == ["resnet12"]


@pytest.mark.parametrize("training", [True, False])
def test_a_subclass_may_view_its_features(training):
    class Flat(toan.FewShotModel):
        def logits(self, support, labels, query, ways):
            rows = support.view(*support.shape[:-3], -1)
            return -torch.cdist(query.view(len(query), -1), toan.class_means(rows, labels, ways))

    model = Flat(image_size=24).train(training)
    support, query, _ = episode(model)
    assert model(support, None, query).shape == (4, 3)
    assert model(*uneven(model)[:3]).shape[1] == 3


def test_a_backbone_that_a_class_ignores_is_refused():
    with pytest.raises(InputError, match="OwnLayers has backbone='custom', not 'conv4'"):
        create_model(OwnLayers, backbone="conv4")
    with pytest.raises(InputError, match="pass one like it as backbone="):
        rebuilt(Mine(nn.Conv2d(3, 4, 42, stride=42)))


@torch.no_grad()
def test_a_subclass_gets_whole_episodes_until_it_declares_its_pairs_independent(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK", 1)
    sizes = []

    class Watching(toan.TOAN):
        def logits(self, support, labels, query, ways):
            sizes.append((len(query), ways))
            return super().logits(support, labels, query, ways)

    class Independent(Watching):
        def pair_size(self, query):
            return 1

    for cls, expected in ((Watching, [(4, 3)]), (Independent, [(1, 1)] * 12)):
        model = cls(bilinear_dim=8, image_size=22).eval()
        sizes.clear()
        support, query, _ = episode(model)
        model(support, None, query)
        assert sizes == expected


def test_a_subclasss_mistakes_are_named():
    class Transposed(Mine):
        def logits(self, *episode):
            return super().logits(*episode).T

    support, query, _ = episode(small(image_size=22))
    with pytest.raises(InputError, match=r"\[queries, ways\] = \[4, 3\], got \[3, 4\]"):
        create_model(Transposed, image_size=22)(support, None, query)
    with pytest.raises(NotImplementedError, match="FewShotModel must define logits"):
        toan.FewShotModel(image_size=22)(support, None, query)


@pytest.mark.parametrize("name", ["protonet", "pabn"])
@torch.no_grad()
def test_a_hook_on_the_model_acts_in_the_loss(name):
    model = small(name, image_size=22).eval()
    support, query, query_labels = episode(model)
    loss, logits = model.loss_and_logits(support, None, query, query_labels)
    model.register_forward_hook(lambda module, inputs, logits: -logits)
    hooked_loss, hooked = model.loss_and_logits(support, None, query, query_labels)
    assert torch.equal(hooked, -logits)
    change = model.criterion(hooked, query_labels) - model.criterion(logits, query_labels)
    assert error(hooked_loss, loss + change) < 1e-5


def test_the_examples_of_the_docs_run():
    """All but those that need a download or a file."""
    text = (Path(__file__).parents[2] / "docs" / "models.md").read_text()
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    names = {}
    for example in examples:
        if "timm:" not in example and "torch.load" not in example:
            exec(example, names)
    assert names["mine"].config["temperature"] == 0.2
    assert names["logits"].shape == (4, 3)
    assert names["relation"].shape == (4, 3, 64, 19, 19)
