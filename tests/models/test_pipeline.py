"""What holds for every model, and TOAN on the fused kernels."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from toan.models import MODELS, blocks, encoders

from .episodes import episode, error, gradients, small, uneven


class Watch(TorchDispatchMode):
    """Records the ops that run, and the most bytes behind any tensor that they return."""

    def __init__(self):
        super().__init__()
        self.ops, self.largest = [], 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        out = op(*args, **kwargs or {})
        if not op.is_view:
            for x in out if isinstance(out, tuple | list) else [out]:
                if isinstance(x, torch.Tensor):
                    self.largest = max(self.largest, x.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_forms_of_an_episode_agree(name):
    model = small(name, image_size=26).eval()
    support, query, _ = episode(model)
    expected = model(support, None, query)
    scores = model.scores(expected)
    assert ((scores >= 0) & (scores <= 1)).all()
    assert torch.equal(scores.argmax(1), expected.argmax(1))

    order = torch.tensor([4, 0, 3, 5, 2, 1])
    shuffled, labels = support.flatten(0, 1)[order], order // 2
    assert error(model(shuffled, labels.to(torch.uint8), query), expected) < 1e-5
    assert error(model(shuffled, 2 - labels, query, ways=3), expected.flip(1)) < 1e-5
    assert error(model(support.double(), None, query.mT.contiguous().mT), expected) < 1e-5

    features = model.encode(shuffled)
    alone = [model.compare(features, labels, model.encode(image[None])) for image in query]
    assert error(torch.cat(alone), expected) < 1e-5

    supports, queries = torch.stack([support, support.flip(0)]), torch.stack([query, query.flip(0)])
    both = torch.stack([expected, expected.flip(0, 1)])
    assert error(model(supports, None, queries), both) < 1e-5
    supports = model.encode(supports.flatten(0, 2)).unflatten(0, (2, 3, 2))
    queries = model.encode(queries.flatten(0, 1)).unflatten(0, (2, 4))
    assert error(model.compare(supports, None, queries), both) < 1e-5


@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("dn4", "bifrn")])
@torch.no_grad()
def test_a_class_gains_nothing_from_repeating_its_shots(name):
    model = small(name, image_size=26).eval()
    support, labels, query, _ = uneven(model)
    repeated = torch.cat([support, support[labels == 1]]), torch.cat([labels, labels[labels == 1]])
    assert error(model(*repeated, query), model(support, labels, query)) < 1e-5


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pairs", [1, 9])
@torch.no_grad()
def test_blocks_change_nothing(name, pairs, monkeypatch):
    model = small(name, image_size=26).eval()
    support, labels, query, _ = uneven(model)
    even = episode(model, ways=4, shots=1)[0]
    expected = model(support, labels, query), model(even, None, query)
    monkeypatch.setattr(blocks, "CPU_BLOCK", pairs * model.pair_size(model.encode(query)))
    monkeypatch.setattr(encoders, "CPU_PIXELS", 4 * 26**2)
    assert error(model(support, labels, query), expected[0]) < 1e-5
    assert error(model(even, None, query), expected[1]) < 1e-5


@pytest.mark.parametrize(
    "options",
    [
        {"name": "toan", "backend": "cpu", "bilinear_dim": 256},
        {"name": "toan", "backend": "reference", "bilinear_dim": 256},
        {"name": "matchingnet+tomm", "backend": "reference"},
        {"name": "relationnet"},
        {"name": "dn4", "backend": "reference"},
        {"name": "sosn"},
        {"name": "bitomm", "backend": "reference", "backbone": "convnet64"},
    ],
    ids=str,
)
@pytest.mark.parametrize(("ways", "queries"), [(60, 2), (2, 60)])
@torch.no_grad()
def test_no_tensor_outgrows_a_block(options, ways, queries, monkeypatch):
    model = small(**options).eval()
    features = torch.rand(ways + queries, *model.encoder.feature_shape)
    monkeypatch.setattr(blocks, "CPU_BLOCK", 2**19)
    with Watch() as watch:
        model.compare(features[:ways], torch.arange(ways), features[ways:])
    assert watch.largest <= 4 * 2**19  # float32; in one block, each case makes more


@pytest.mark.parametrize("name", MODELS)
def test_a_static_step_reads_no_value_on_the_host(name, monkeypatch):
    # Tensors on the meta device have no values, so any sync would raise. Nor has it autocast.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    model = small(name, backend="reference").to("meta")
    support, query, query_labels = (x.to("meta") for x in episode(model))
    assert gradients(model, model.loss(support, None, query, query_labels)).is_meta


@pytest.mark.parametrize("name", MODELS)
def test_autocast_keeps_float32_logits(name):
    model = small(name, image_size=26)
    support, query, query_labels = episode(model)
    expected = model.loss(support, None, query, query_labels)
    with torch.autocast("cpu", torch.bfloat16):
        loss, logits = model.loss_and_logits(support, None, query, query_labels)
        assert model.eval()(support, None, query).dtype == logits.dtype == torch.float32
    assert loss.item() == pytest.approx(expected.item(), rel=0.1, abs=0.01)
    assert gradients(model, loss).isfinite().all()


def train(model, steps, rate=1e-3):
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    losses = []
    for step in range(steps):
        support, query, query_labels = episode(model, 3, 1, 6, seed=step)
        loss = model.loss(support, None, query, query_labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return torch.tensor(losses)


@pytest.mark.parametrize("name", MODELS)
def test_every_model_learns_colours(name):
    model = small(name, image_size=22)
    train(model, 30)
    correct = 0  # with batch statistics: after so few steps the running ones lag
    with torch.no_grad():
        for seed in range(100, 110):
            support, query, query_labels = episode(model, 3, 1, 6, seed)
            correct += int((model(support, None, query).argmax(1) == query_labels).sum())
    assert correct >= 36  # of 60; chance is 20


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("options", [{}, {"grouping": "learned"}, {"image_size": 26}], ids=str)
def test_cpu_and_reference_give_the_same_scores_and_gradients(options, training):
    results = []
    for backend, dtype in [("cpu", torch.float32), ("reference", torch.float64)]:
        model = small(backend=backend, **options).to(dtype).train(training)
        loss, logits = model.loss_and_logits(*uneven(model))
        results.append((logits, gradients(model, loss)))
    (logits, grads), (expected_logits, expected_grads) = results
    assert error(logits, expected_logits) < 1e-5
    assert error(grads, expected_grads) < 1e-3


def test_cpu_and_reference_train_alike():
    fused = train(small(backend="cpu"), 20)
    expected = train(small(backend="reference").double(), 20)
    assert all(losses[-5:].mean() < 0.9 * losses[:5].mean() for losses in (fused, expected))
    # Training amplifies each rounding that flips a ReLU or a pool: in 20 steps the float32
    # reference drifts 9% from the float64 one. The next two tests are the sharp ones.
    torch.testing.assert_close(fused[:3], expected[:3], rtol=0.005, atol=0)
    assert error(fused, expected) < 0.1


def test_twenty_small_steps_on_cpu_and_reference_give_the_same_losses():
    fused, expected = (train(small(backend=name), 20, 1e-4) for name in ("cpu", "reference"))
    untrained = train(small(backend="cpu"), 20, 0.0)
    assert error(fused, expected) < 0.01 < error(untrained, expected) / 2


def test_each_training_step_on_cpu_equals_the_reference_from_the_same_weights():
    model, exact = small(backend="cpu"), small(backend="reference").double()
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)

    def gradient_error(seed):
        exact.load_state_dict(model.state_dict())
        support, query, query_labels = episode(model, 3, 1, 3, seed)
        loss, expected = (m.loss(support, None, query, query_labels) for m in (model, exact))
        assert error(loss, expected) < 1e-5
        torch.testing.assert_close(
            model.state_dict(), exact.state_dict(), rtol=1e-4, atol=1e-5, check_dtype=False
        )
        optimizer.zero_grad()
        loss.backward()
        grads = torch.cat([p.grad.flatten() for p in model.parameters()])
        return error(grads, gradients(exact, expected))

    # A rounding that flips a ReLU or a pool moves the gradient by up to a percent or so. That is
    # chance, unlike a fault, so the same weights must then agree closely on other images.
    flips = 0
    for step in range(20):
        while (found := gradient_error(seed=step + 100 * flips)) >= 1e-4:
            flips += 1
            assert found < 0.03 and flips <= 8, (step, found)
        optimizer.step()


@pytest.mark.parametrize("mode", ["training", "eval", "inference"])
def test_toan_never_writes_the_relation(mode):
    model = small(backend="cpu", bilinear_dim=1024).train(mode == "training")
    support, query, query_labels = episode(model, ways=8, shots=1, queries=4)
    with Watch() as watch, torch.set_grad_enabled(mode != "inference"):
        loss = model.loss(support, None, query, query_labels)
        if loss.requires_grad:
            loss.backward()
    assert watch.largest < 4 * (8 * 4) * 1024 * 10 * 10
    assert sum("tomm_gpbp" in op for op in watch.ops) == (mode == "inference")


@pytest.mark.parametrize("name", ["protonet+tomm", "crosstransformers", "bifrn", "bitomm"])
def test_distances_come_from_the_fused_op(name, monkeypatch):
    model, calls = small(name, image_size=26), []
    module = sys.modules[type(model).__module__]
    fused = module.tomm_distance
    monkeypatch.setattr(module, "tomm_distance", lambda *a, **k: calls.append(1) or fused(*a, **k))
    support, query, _ = episode(model)
    model(support, None, query)
    assert len(calls) == 1 + name.startswith("bi")


def test_dn4_writes_no_cosines_and_equals_its_parts():
    fused, parts = small("dn4", backend="cpu"), small("dn4", backend="reference")
    support, labels, query, query_labels = uneven(fused)
    wrong = support, labels, query, (query_labels + 1) % 3  # so that the loss doesn't round to 0
    loss, logits = fused.loss_and_logits(*wrong)
    expected_loss, expected = parts.loss_and_logits(*wrong)
    assert error(logits, expected) < 1e-6
    assert error(gradients(fused, loss), gradients(parts, expected_loss)) < 1e-2

    features = torch.rand(8, *fused.feature_shape)
    with Watch() as watch:
        fused.compare(features[:4, None], None, features[4:])
    assert watch.largest <= features.nbytes  # under a quarter of the cosines' size


def test_eval_mode_follows_every_change_of_the_weights():
    model = small()
    support, query, _ = episode(model)

    def check():
        fresh = small(backend="reference").double().eval()
        fresh.load_state_dict(model.state_dict())
        with torch.no_grad():
            logits = model.eval()(support, None, query)
            assert error(logits, fresh(support, None, query)) < 1e-5
        return logits

    first, saved = check(), copy.deepcopy(model.state_dict())
    train(model, 3)
    assert error(check(), first) > 1e-3
    model.load_state_dict(saved)
    assert torch.equal(check(), first)
    model.to(torch.float64)
    assert check().dtype == torch.float64


@torch.no_grad()
def test_batch_statistics_follow_the_norm_layers():
    model = small()
    support, query, _ = episode(model)
    expected = model(support, None, query)
    for layer in model.eval().modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.train()
    assert torch.equal(model(support, None, query), expected)


@torch.no_grad()
def test_off_the_cpu_a_small_episode_is_encoded_in_one_call(monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    model = small("protonet", backend="reference").to("meta").eval()
    support, query, _ = (x.to("meta") for x in episode(model))
    with Watch() as watch:
        model(support, None, query)
    assert sum("convolution" in op for op in watch.ops) == 4
