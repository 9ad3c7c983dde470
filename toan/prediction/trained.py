"""Scores of a trained model, which compares the features by itself."""

from functools import partial

import torch
from torch import Tensor

from toan.models import FewShotModel
from toan.prediction import encoding
from toan.prediction.reader import GPU_BATCH
from toan.prediction.scorer import MOST_CALIBRATED, Logits, Method, batches

# A trained model compares a left-out example with every class, so its calibration is limited to
# MOST_CALIBRATED pairs of them, but leaves out at least this many examples.
FEWEST_CALIBRATED = 20


def trained_method(model: FewShotModel, ways: int) -> Method:
    """Training has set the scale of the logits, so calibration starts from a sharpness of 1."""
    most = max(MOST_CALIBRATED // ways, FEWEST_CALIBRATED)
    return Method(partial(trained_logits, model), sharpness=1.0, most_calibrated=most)


def trained_logits(model: FewShotModel, support: Tensor, labels: Tensor, ways: int) -> Logits:
    """The model's own logits, as a function of the queries' features."""

    @torch.no_grad()
    def logits(query: Tensor) -> Tensor:
        supports = support.to(query.dtype)  # they differ under autocast
        if query.is_cuda and model.has_encoder:
            parts = [
                model.compare(supports, labels, query[rows], ways)[:count]
                for rows, count in batches(len(query), GPU_BATCH, padded=True)
            ]
            return encoding.finite("logits", torch.cat(parts).cpu())
        return encoding.finite("logits", model.compare(supports, labels, query, ways).cpu())

    return logits
