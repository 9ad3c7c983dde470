"""Whatever is done to a part or a layer acts as it does in plain PyTorch."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations

from toan.models import MODELS, blocks, create_model, encoders, set_backend

from . import plain
from .episodes import episode, error, gradients, small

FUSING = [
    {"name": "toan"},
    {"name": "toan", "grouping": "learned"},
    {"name": "relationnet"},
    {"name": "lrpabn"},
    {"name": "protonet+tomm"},
]


class Adapted(nn.Module):
    """A layer as LoRA wraps it: the old weight still shows, but no longer says what it does."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.gain = layer, nn.Parameter(torch.tensor(0.5))

    def __getattr__(self, name):
        own = name in ("layer", "gain")
        return super().__getattr__(name) if own else getattr(self.layer, name)

    def forward(self, *inputs):
        return self.layer(*inputs) * self.gain


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", FUSING, ids=str)
@torch.no_grad()
def test_a_hook_on_any_one_module_sees_what_it_would_if_nothing_were_fused(options, training):
    model = small(**options, image_size=26).train(training)
    support, query, _ = episode(model, 2, 1, 2)
    layers = {n: m for n, m in model.named_modules() if not n.startswith("encoder.backbone.")}

    def outputs(names):
        seen = {name: [] for name in names}
        hooks = [
            layers[n].register_forward_hook(lambda m, i, out, n=n: seen[n].append(out.clone()))
            for n in names
        ]
        model(support, None, query)
        for hook in hooks:
            hook.remove()
        return seen

    for name, expected in outputs(layers).items():
        assert len(expected) > 0, name
        torch.testing.assert_close(outputs([name])[name], expected, rtol=1e-3, atol=1e-3, msg=name)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "align.d.conv"),
        ({}, "relate.u"),
        ({}, "relate.v_norm"),
        ({}, "score.block1.norm"),
        ({"grouping": "learned"}, "relate.group"),
        ({"name": "lrpabn"}, "align.map"),
        ({"name": "lrpabn"}, "relate.v"),
    ],
    ids=str,
)
def test_a_wrapped_layer_acts_and_trains(options, name, training):
    model = small(**options, image_size=26)
    model.set_submodule(name, Adapted(model.get_submodule(name)))
    twin = copy.deepcopy(model.train(training)).double()
    support, query, query_labels = episode(model, 2, 1, 2)
    loss, logits = model.loss_and_logits(support, None, query, query_labels)
    flat = support.flatten(0, 1).double(), torch.arange(2), query.double(), query_labels
    expected_loss, expected = plain.loss_and_logits(twin, *flat, trained_shots=1)
    assert error(logits, expected) < 1e-4
    assert error(gradients(model, loss), gradients(twin, expected_loss)) < 1e-2


@pytest.mark.parametrize("part", ["align", "relate", "score"])
@pytest.mark.parametrize("options", FUSING, ids=str)
@torch.no_grad()
def test_a_replaced_part_is_called(options, part):
    model = small(**options, image_size=26).eval()
    support, query = (model.encode(x.flatten(0, -4)) for x in episode(model, 2, 1, 2)[:2])
    before = model.compare(support[:, None], None, query)
    setattr(model, part, Adapted(getattr(model, part)))
    expected = model.score(model.relate(model.align(query, support[:, None]), query))
    assert (
        error(model.compare(support[:, None], None, query), expected)
        < 1e-5
        < error(before, expected)
    )


@torch.no_grad()
def test_the_encoder_can_be_any_module():
    model = small("protonet", image_size=26).eval()
    model.encoder = nn.Conv2d(3, 64, 5, stride=5)
    support, query, _ = episode(small(image_size=26), 2, 1, 2)
    differences = model.encoder(support[:, 0]) - model.encoder(query)[:, None]
    assert error(model(support, None, query), -differences.square().sum(2).mean((2, 3))) < 1e-4


@torch.no_grad()
def test_a_parametrised_comparator_conv_is_called():
    model = small().eval()
    support, query, _ = episode(model, 2, 1, 2)
    twin = copy.deepcopy(model)
    parametrizations.spectral_norm(model.score.block1.conv)
    twin.score.block1.conv.weight.copy_(model.eval().score.block1.conv.weight)
    assert error(model(support, None, query), twin(support, None, query)) < 1e-5


@torch.no_grad()
def test_blocks_are_not_cut_under_a_hook_or_for_a_replaced_part(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_BLOCK", 1)
    monkeypatch.setattr(encoders, "CPU_PIXELS", 1)
    model, sizes = small(image_size=26).eval(), []
    support, query, _ = episode(model, 3, 1, 4)
    for part in (model.encoder.backbone[-1], model.relate):
        part.register_forward_hook(lambda m, i, out: sizes.append(len(out)))
    model(support, None, query)
    assert sizes == [3, 4, 4]

    model = small("protonet", image_size=26).eval()
    model.score = nn.Softmax(0)  # over the queries
    torch.testing.assert_close(model(support, None, query).sum(0), torch.ones(3))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_can_be_pickled(name):
    model = small(name, image_size=22).eval()
    support, query, _ = episode(model, 2, 1, 1)
    restored = pickle.loads(pickle.dumps(model))
    assert type(restored) is type(model)
    assert torch.equal(restored(support, None, query), model(support, None, query))


@pytest.mark.parametrize("name", ["covamnet", "bifrn"])
@torch.no_grad()
def test_dropout_acts_in_training_alone(name):
    model = create_model(name, image_size=32)
    support, query, _ = episode(model)
    assert not torch.equal(model(support, None, query), model(support, None, query))
    assert torch.equal(model.eval()(support, None, query), model(support, None, query))


@pytest.mark.parametrize("name", ["toan", "relationnet", "protonet+tomm"])
def test_vmap_gives_each_episodes_gradient(name):
    model = small(name, image_size=22).eval()
    episodes = [episode(model, 2, 1, 2, seed) for seed in range(2)]
    weights = dict(model.named_parameters())

    def loss(weights, support, query, query_labels):
        logits = torch.func.functional_call(model, weights, (support, None, query))
        return model.criterion(logits, query_labels)

    support, query, query_labels = map(torch.stack, zip(*episodes, strict=True))
    grads = torch.vmap(torch.func.grad(loss), (None, 0, 0, 0))(
        weights, support, query, query_labels
    )
    losses = torch.vmap(model.loss, (0, None, 0, 0))(support, None, query, query_labels)
    for index, (s, q, q_labels) in enumerate(episodes):
        expected = model.loss(s, None, q, q_labels)
        assert error(losses[index], expected) < 1e-5
        flat = torch.cat([grad[index].flatten() for grad in grads.values()])
        assert error(flat, gradients(model, expected)) < 1e-3


@pytest.mark.parametrize("name", ["toan", "dn4", "bitomm", "bifrn", "lrpabn"])
def test_second_derivatives(name):
    model = small(name, image_size=22)
    support, query, _ = episode(model, 2, 1, 2)

    def curvature(model):
        images = query.to(model.dtype).requires_grad_()
        logits = model(support, None, images)
        (slope,) = torch.autograd.grad(logits[:, 0].sum(), images, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.encoder.backbone[3].conv.weight)[0]

    exact = copy.deepcopy(model).double()
    set_backend(exact, "reference")
    assert error(curvature(model), curvature(exact)) < 1e-2
