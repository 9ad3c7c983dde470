"""Random crops, colours and resampling, as tensor ops of static shape on the images' device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from toan.data.episodes import MASK, mix

DRAWS = 8  # random numbers that `augment` takes for each image
ASPECT = 0.15  # the log of the most that a crop stretches each side
JITTER = 0.2  # of brightness, contrast and saturation. Hue stays: it tells species apart
# Multiples of an image's fine detail. Other tools' shrinking adds up to 0.5, and noise of 0.9.
SHARPENING, ALIASING = (-0.5, 1.0), 2.0
JPEG_STEP = 6 / 255  # the coarsest, of a block's mean; JPEG's quality 75 has about 4 / 255


def draws(seed: int, episode: Tensor, rows: int, columns: int) -> Tensor:
    """Random integers [rows, columns] from 0 to MASK. They are hashes, so have no state to save."""
    state = mix(mix(episode & MASK) ^ (seed & MASK))
    hashes = mix(mix(torch.arange(rows * columns, device=episode.device)) ^ state)
    return hashes.view(rows, columns)


def random_crop(images: Tensor, random: Tensor, size: int) -> Tensor:
    """Images [N, 3, H, H] and draws [N, 2] -> crops [N, 3, size, size] of whole pixels."""
    count, _, side, _ = images.shape
    top, left = (random % (side - size + 1)).unbind(1)
    steps = torch.arange(size, device=images.device)
    image = torch.arange(count, device=images.device)[:, None, None]
    row, column = top[:, None, None] + steps[:, None], left[:, None, None] + steps
    return images.movedim(1, -1)[image, row, column].movedim(-1, 1)


def augment(images: Tensor, random: Tensor, size: int, smallest: float) -> Tensor:
    """Images [N, 3, H, W] and draws [N, DRAWS] -> flipped, recoloured crops [N, 3, size, size].

    A crop's side is between `smallest` and 1 times the image's.
    """
    uniform = random.to(images.dtype) * (2 / MASK) - 1  # from -1 to 1
    zoom, aspect, x, y, flip, brightness, contrast, saturation = uniform.unbind(1)
    side = smallest ** ((1 + zoom) / 2)
    width = (side * (ASPECT * aspect).exp()).clamp_max(1)
    height = (side * (-ASPECT * aspect).exp()).clamp_max(1)
    zero = torch.zeros_like(side)
    # Each image's 2x3 matrix, row by row. A negative width mirrors the crop.
    matrix = [width.copysign(flip), zero, x * (1 - width), zero, height, y * (1 - height)]
    shape = [len(images), 3, size, size]
    grid = F.affine_grid(torch.stack(matrix, 1).view(-1, 2, 3), shape, align_corners=False)
    # A crop reaches half a pixel past the outer pixels' centres at most. There "reflection" gives
    # the same as "border", which MPS lacks before PyTorch 2.13.
    images = F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)

    def factor(draw: Tensor) -> Tensor:
        return (1 + JITTER * draw).view(-1, 1, 1, 1)

    grey = images.mean(1, keepdim=True)
    images = grey.lerp(images, factor(saturation))
    images = grey.mean((2, 3), keepdim=True).lerp(images, factor(contrast))
    return (images * factor(brightness)).clamp_(0, 1)


def roughen(images: Tensor, seed: int, episode: Tensor) -> Tensor:
    """Images [N, 3, H, W] as if other tools had shrunk and saved them."""
    count, _, height, width = images.shape
    other_seed = MASK - (seed & MASK)  # so that these draws are not those of the crops
    uniform = draws(other_seed, episode, count, 3 + height * width).to(images.dtype) / MASK
    sharpening, aliasing, coarseness = uniform[:, :3].T[..., None, None, None]
    noise = 2 * uniform[:, 3:].view(count, 1, height, width) - 1
    detail = images - F.avg_pool2d(images, 3, 1, 1, count_include_pad=False)
    low, high = SHARPENING
    images = images.addcmul(detail, low + (high - low) * sharpening + ALIASING * aliasing * noise)
    return compress(images, JPEG_STEP * coarseness.clamp_min(1e-3)).clamp(0, 1)


def compress(images: Tensor, step: Tensor) -> Tensor:
    """JPEG's loss: the cosines of 8×8 blocks are rounded to multiples of `step` [N, 1, 1, 1].

    The multiple grows with the frequency, and is twice as large for colour as for brightness.
    JPEG's halving of the colours' resolution is left out.
    """
    height, width = images.shape[-2:]
    images = F.pad(images, (0, -width % 8, 0, -height % 8), "replicate")
    blocks = images.unflatten(3, (-1, 8)).unflatten(2, (-1, 8))
    colours, cosines = _cosines(3, images), _cosines(8, images)  # the first colour is grey
    frequency = torch.arange(8, device=images.device)
    table = 1 + frequency[:, None, None] + frequency
    by_colour = torch.where(torch.arange(3, device=images.device) == 0, 2, 4)
    steps = step[..., None, None] * table * by_colour.view(3, 1, 1, 1, 1)
    spectrum = torch.einsum("ncyixj,kc,ui,vj->nkyuxv", blocks, colours, cosines, cosines)
    spectrum = (spectrum / steps).round() * steps
    blocks = torch.einsum("nkyuxv,kc,ui,vj->ncyixj", spectrum, colours, cosines, cosines)
    return blocks.reshape(images.shape)[..., :height, :width]


def _cosines(size: int, like: Tensor) -> Tensor:
    """The orthonormal cosine transform, [frequency, position]."""
    i = torch.arange(size, dtype=like.dtype, device=like.device)
    return F.normalize(torch.cos(i[:, None] * (i + 0.5) * (math.pi / size)))
