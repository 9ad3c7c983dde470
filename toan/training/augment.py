"""Random crops, flips and colour jitter, as tensor ops of static shape on the images' device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.data.episodes import MASK, _mix

DRAWS = 8  # random numbers for each image
ASPECT = 0.15  # the log of the most that a crop stretches each side
JITTER = 0.2  # of brightness, contrast and saturation. Hue stays: it tells species apart


def draws(seed: int, episode: Tensor, rows: int, columns: int) -> Tensor:
    """Random 32-bit integers [rows, columns]. As with episodes, there is no state to save."""
    state = _mix(_mix(episode & MASK) ^ (seed & MASK))
    hashes = _mix(_mix(torch.arange(rows * columns, device=episode.device)) ^ state)
    return hashes.view(rows, columns)


def augment(images: Tensor, random: Tensor, size: int, smallest: float) -> Tensor:
    """Images [N, 3, H, W] and draws [N, DRAWS] -> [N, 3, size, size].

    A crop's side is between `smallest` and 1 times the image's.
    """
    uniform = random * (2 / MASK) - 1
    zoom, aspect, x, y, flip, brightness, contrast, saturation = uniform.unbind(1)
    side = smallest ** ((1 + zoom) / 2)
    width, height = ((side * (sign * ASPECT * aspect).exp()).clamp_max(1) for sign in (1, -1))
    zero = torch.zeros_like(side)
    rows = width.copysign(flip), zero, x * (1 - width), zero, height, y * (1 - height)
    grid = F.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), [len(images), 3, size, size], False)
    images = F.grid_sample(images, grid, padding_mode="border", align_corners=False)

    def factor(draw: Tensor) -> Tensor:
        return (1 + JITTER * draw).view(-1, 1, 1, 1)

    grey = images.mean(1, keepdim=True)
    images = grey.lerp(images, factor(saturation))
    images = grey.mean((2, 3), keepdim=True).lerp(images, factor(contrast))
    return (images * factor(brightness)).clamp_(0, 1)
