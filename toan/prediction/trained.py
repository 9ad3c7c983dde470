"""Scores of a trained model, which compares the features by itself."""

import math
from functools import partial

import torch
from torch import Tensor

from toan.models import FewShotModel
from toan.models.encoders import CUSTOM
from toan.prediction import encoding
from toan.prediction.reader import GPU_BATCH
from toan.prediction.scorer import MOST_CALIBRATED, Logits, Method, batches

# A trained model compares a left-out example with every class or every example. Its calibration
# is limited to MOST_CALIBRATED pairs with a class and MOST_PAIRS with an example, but leaves out at
# least FEWEST_CALIBRATED examples, so its time grows no faster than the examples.
MOST_PAIRS = 10_000
FEWEST_CALIBRATED = 20

# Most heads favour a class with more shots: its mean is less noisy, or it has more to match. TOAN
# and bitomm were measured not to, and a user's own head keeps its logits.
TAKE_UNEVEN_SHOTS = ("toan", "bitomm", CUSTOM)


def trained_method(model: FewShotModel, ways: int, examples: int) -> Method:
    """Training has set the scale of the logits, so calibration starts from a sharpness of 1."""
    most = max(min(MOST_CALIBRATED // ways, MOST_PAIRS // examples), FEWEST_CALIBRATED)
    fit = own_logits if model.config["name"] in TAKE_UNEVEN_SHOTS else logits_of_equal_groups
    return Method(partial(fit, model), sharpness=1.0, most_calibrated=most)


def logits_of_equal_groups(
    model: FewShotModel, support: Tensor, labels: Tensor, ways: int
) -> Logits:
    """A class's logit is its mean over groups of as many shots as the smallest class has.

    The model takes each group for a class. A class's last group is filled up with its first shots.
    """
    shots = labels.bincount(minlength=ways).tolist()
    size = min(shots)
    if size == max(shots):
        return own_logits(model, support, labels, ways)
    counts = [math.ceil(count / size) for count in shots]  # of each class's groups
    members = labels.cpu().argsort(stable=True).split(shots)
    rows = torch.cat(
        [own[torch.arange(n * size) % len(own)] for own, n in zip(members, counts, strict=True)]
    )
    groups = torch.arange(len(rows), device=labels.device) // size
    of_groups = own_logits(model, support[rows], groups, sum(counts))
    return lambda query: torch.stack([x.mean(1) for x in of_groups(query).split(counts, 1)], 1)


def own_logits(model: FewShotModel, support: Tensor, labels: Tensor, ways: int) -> Logits:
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
