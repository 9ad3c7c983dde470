"""Examples that are nearly the same photo, as the shots of a burst are.

An example that is left out is labelled too easily while a near copy of it stays in. Two
examples are near copies if the model finds them nearly the same, and they are framed alike too:
in an easy task the model finds all photos of a class nearly the same.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.prediction.encoded import Encoded, directions
from toan.runtime.compute import without_autocast

# In cosine distance. Under DINOv2, a photo moves by 0.01 to 0.1 when the camera shifts a little,
# and two photos of one species of bird or model of car are at least 0.16 apart.
FURTHEST = 0.1
# Other models put all photos closer together, so a near copy must also be within this share of
# the distance to the nearest example of another class.
SHARE_OF_RIVAL = 0.5
RIVALS = 2048  # examples among which that nearest one is sought, so that the time stays linear

LAYOUT_SIDE = 7
LAYOUT_BITS = 2 * LAYOUT_SIDE * (LAYOUT_SIDE - 1)
# The layouts of a burst differ in a tenth of their bits, and those of other photos in half.
MOST_DIFFERING_BITS = round(0.3 * LAYOUT_BITS)


def layouts_of(images: Tensor) -> Tensor:
    """Whether each cell of a coarse grid is darker than the next one down and the next one right.

    Images [N, 3, H, W] -> booleans [N, LAYOUT_BITS], which are far too few to show the picture.
    """
    grey = F.adaptive_avg_pool2d(images.mean(1), LAYOUT_SIDE)
    return torch.cat([grey.diff(dim=1).flatten(1), grey.diff(dim=2).flatten(1)], 1) > 0


@without_autocast()
def group_near_copies(examples: Encoded, labels: Tensor, order: Tensor | None = None) -> Tensor:
    """For each example, the number of the first example of its group: [S].

    A group lies within one class. Near copies of near copies join it, as the frames of a video do.
    Among very many examples, the rivals are taken evenly from `order`, a permutation of them.
    """
    vectors, labels = directions(examples.features), labels.cpu()
    layouts = examples.layouts
    if layouts is None:  # the features decide alone
        layouts = torch.zeros(len(labels), LAYOUT_BITS, dtype=torch.bool)
    layouts = layouts.cpu()
    order = torch.arange(len(labels)) if order is None else order
    reach = (SHARE_OF_RIVAL * _rival_distances(vectors, labels, order)).clamp_max(FURTHEST)
    groups = torch.arange(len(labels))
    for members in labels.argsort(stable=True).split(labels.bincount().tolist()):
        groups[members] = members[_connect(vectors[members], reach[members], layouts[members])]
    return groups


def _rival_distances(vectors: Tensor, labels: Tensor, order: Tensor) -> Tensor:
    count = min(RIVALS, len(labels))
    rivals = order[torch.arange(count) * len(labels) // count]
    distances = torch.empty_like(vectors[:, 0])
    for rows in torch.arange(len(labels)).split(RIVALS):
        cosines = vectors[rows] @ vectors[rivals].T
        cosines.masked_fill_(labels[rows, None] == labels[rivals], -1)
        distances[rows] = 1 - cosines.amax(1)
    return distances


def _connect(vectors: Tensor, reach: Tensor, layouts: Tensor) -> Tensor:
    """The first of each vector's group. Two vectors are linked if each reaches the other."""
    first = torch.full((len(vectors),), -1)
    for start in range(len(vectors)):
        if first[start] >= 0:
            continue
        first[start], waiting = start, [start]
        while waiting:
            current = waiting.pop()
            is_near = 1 - vectors @ vectors[current] < reach.clamp_max(reach[current])
            looks_alike = (layouts != layouts[current]).sum(1) <= MOST_DIFFERING_BITS
            joining = is_near & looks_alike & (first < 0)
            first[joining] = start
            waiting += joining.nonzero()[:, 0].tolist()
    return first
