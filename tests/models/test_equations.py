"""Every model against an independent statement of it, in float64."""

import copy

import pytest
import torch

from . import plain
from .episodes import VARIANTS, describe, episode, error, gradients, small, uneven


@pytest.mark.parametrize("options", VARIANTS, ids=describe)
def test_model_equals_its_equations(options):
    model = small(**options).double()
    twin = copy.deepcopy(model)

    # A training step on 2 shots, then eval mode on uneven shots with that step's statistics.
    support, query, query_labels = episode(model, ways=2, shots=2, queries=2)
    query_labels = query_labels.flip(0)  # wrong answers, so that no loss rounds to 0
    labelled = support.flatten(0, 1), torch.tensor([0, 0, 1, 1]), query, query_labels
    mixed = *uneven(model, queries=2)[:3], query_labels
    for ours, theirs in [((support, None, query, query_labels), labelled), (mixed, mixed)]:
        loss, logits = model.loss_and_logits(*ours)
        expected_loss, expected_logits = plain.loss_and_logits(twin, *theirs, trained_shots=2)
        assert error(logits, expected_logits) < 1e-10
        assert error(loss, expected_loss) < 1e-9
        assert error(gradients(model, loss), gradients(twin, expected_loss)) < 1e-8
        model.eval()
        twin.eval()


def test_pabn_has_finite_gradients_where_a_channel_is_silent():
    model = small("pabn").eval()
    features = torch.rand(3, *model.encoder.feature_shape)
    features[:, :5] = 0
    features.requires_grad_()
    model.compare(features[:2, None], None, features[2:]).sum().backward()
    assert features.grad.isfinite().all()
    assert features.grad.any()
