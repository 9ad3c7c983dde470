"""The one image reader, for training and prediction alike."""

import io
import math
import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image

from toan.data import colour, depth, jpeg
from toan.data.formats import MAX_PIXELS, open_image, reading
from toan.errors import InputError

Box = tuple[float, float, float, float]  # left, top, right, bottom, in the file's stored pixels
Pixels = NDArray[np.uint8]
Source = str | os.PathLike[str] | Image.Image | torch.Tensor | NDArray[Any]

READER = 3  # raise it when the same files give other images. Runs record it

# A JPEG is decoded at 1/2, 1/4 or 1/8 scale while its shorter side stays this long, which saves
# most of the 800 MB that 200 megapixels take and leaves ordinary photos untouched.
DRAFT_SIDE = 2048
ROUNDING = 1e-3  # how far past [0, 1] an earlier resize or colour transform may leave a float

# ImageOps.exif_transpose also rewrites the EXIF block, which fails on some cameras' tags.
UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(
    source: Source, size: int, box: Box | None = None, resize: int | None = None
) -> Pixels:
    """Return the picture as upright sRGB, squashed to uint8 [size, size, 3].

    `source` is a file, a PIL image, or a tensor or array that `checked_tensor` takes. With
    `resize`, it is squashed to that side, and the central `size` pixels are kept.
    """
    check_resize(size, size if resize is None else resize)
    if resize is not None:
        return centre(read_image(source, resize, box), size).copy()
    if isinstance(source, torch.Tensor | np.ndarray):
        tensor = checked_tensor(source)
        tensor = (tensor * 255).round().byte() if tensor.is_floating_point() else tensor
        source = Image.fromarray(tensor.movedim(0, -1).contiguous().numpy())
    if isinstance(source, Image.Image):
        with reading(getattr(source, "filename", "") or "a PIL image"):
            return _decode(source, size, box)
    if not isinstance(source, str | os.PathLike):
        raise InputError(
            "an image must be a path, a PIL image, a tensor or an array, "
            f"got {type(source).__name__}"
        )
    with open_image(Path(source)) as image:
        try:
            return _decode(image, size, box, draft=box is None)
        except OSError:
            is_jpeg = image.format in ("JPEG", "MPO")
            if is_jpeg and (pixels := _decode_unclosed_jpeg(Path(source), size, box)) is not None:
                return pixels
            raise


def check_resize(size: int, resize: int) -> None:
    if size < 1:
        raise InputError(f"size must be at least 1, got {size}")
    if resize < size:
        raise InputError(f"resize must be at least the image size, {size}; got {resize}")


def centre(pixels: Pixels, size: int) -> Pixels:
    """A view of the middle of [..., side, side, 3], rounded as torchvision's CenterCrop does."""
    start = round((pixels.shape[-2] - size) / 2)
    return pixels[..., start : start + size, start : start + size, :]


def checked_tensor(image: torch.Tensor | NDArray[Any]) -> torch.Tensor:
    """Return an image as uint8 or float32 [3, H, W], on the CPU.

    It may be [H, W], [1 or 3, H, W] or [H, W, 1 or 3], of uint8 or of floats in [0, 1]; or
    [H, W, 4] of uint8 RGBA.
    """
    is_array = isinstance(image, np.ndarray)
    if isinstance(image, np.ndarray):
        if image.dtype != np.uint8 and image.dtype.kind != "f":
            raise InputError(f"an image array must be uint8 or floats, got {image.dtype}")
        image = torch.from_numpy(image.astype(np.float32 if image.dtype.kind == "f" else np.uint8))
    image = _channels_first(image.detach().cpu(), last_if_unclear=is_array).expand(3, -1, -1)
    if image.dtype == torch.uint8:
        return image
    if not image.is_floating_point():
        raise InputError(f"an image tensor must be uint8 or floats, got {image.dtype}")
    low, high = image.min().item(), image.max().item()
    if not -ROUNDING <= low <= high <= 1 + ROUNDING:
        raise InputError(
            f"a float image must lie in [0, 1], got values from {low:.3g} to {high:.3g}. Divide "
            "bytes by 255, and leave out Normalize: the model normalises its own input"
        )
    return image.float().clamp(0, 1)


def _channels_first(image: torch.Tensor, last_if_unclear: bool) -> torch.Tensor:
    """[1 or 3, H, W]. NumPy's images have their channels last by custom, and PyTorch's first."""
    if image.ndim == 2 and image.numel():
        return image[None]
    if image.ndim == 3 and image.numel():
        is_rgba = image.shape[2] == 4 and image.dtype == torch.uint8
        may_be_first, may_be_last = image.shape[0] in (1, 3), image.shape[2] in (1, 3) or is_rgba
        if may_be_first and not (may_be_last and last_if_unclear):
            return image
        if is_rgba:
            rgba = Image.fromarray(image.contiguous().numpy())
            image = torch.from_numpy(np.array(colour.to_rgb(rgba)))
        if may_be_last:
            return image.movedim(-1, 0)
    raise InputError(
        f"an image must be [3, H, W], [H, W, 3] or grey [H, W], got {list(image.shape)}"
    )


def as_float(images: Pixels | torch.Tensor) -> torch.Tensor:
    """uint8 [..., H, W, 3] -> float32 [..., 3, H, W] in [0, 1], channels last in memory."""
    if isinstance(images, np.ndarray):
        floats = torch.from_numpy(images.astype(np.float32, order="C"))
    else:
        floats = images.to(torch.float32, copy=True)
    # In place: a second episode-sized buffer costs more in page faults than the division does.
    return floats.div_(255).movedim(-1, -3)


def _decode(image: Image.Image, size: int, box: Box | None, draft: bool = False) -> Pixels:
    if image.width * image.height > MAX_PIXELS:  # the caller opened it, under another limit
        raise Image.DecompressionBombError
    if draft:
        image.draft(None, (max(DRAFT_SIDE, size),) * 2)
    depth.refuse_hdr(image)
    white, is_deep_colour = depth.stated_white(image), depth.is_deep_colour(image)
    _load(image)  # before the orientation is read: the TIFF decoder applies it and drops the tag
    if is_deep_colour:
        depth.refuse_dark_colour(image)
    turn, transform = UPRIGHT.get(_orientation(image)), colour.transform_to_srgb(image)
    if depth.is_deep_grey(image):
        image = depth.to_8_bit(image, white)
    if box is not None:
        image = _crop(image, box)
    if turn is not None:
        image = image.transpose(turn)
    return np.array(colour.squash_to_srgb(image, size, transform))


def _decode_unclosed_jpeg(path: Path, size: int, box: Box | None) -> Pixels | None:
    """The pixels of a JPEG that lacks only its end marker. None if the picture is cut short."""
    checksums = set()  # of the full-size pictures, where no resizing can hide a difference
    for content in jpeg.with_two_endings(path.read_bytes()):
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            pixels = _decode(image, size, box, draft=box is None)
            checksums.add(zlib.crc32(image.tobytes()))
    return pixels if len(checksums) == 1 else None


def _load(image: Any) -> None:
    # With a file's name, Pillow maps an uncompressed TIFF at its upright size, not its stored one.
    name, image.filename = getattr(image, "filename", ""), ""
    try:
        image.load()
    finally:
        image.filename = name


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show a picture with damaged EXIF as it is stored
        return 1


def _crop(image: Image.Image, box: Box) -> Image.Image:
    # Some official boxes reach past the edge, where Pillow would pad with black.
    left, top = max(math.floor(box[0]), 0), max(math.floor(box[1]), 0)
    right, bottom = (min(math.ceil(box[2]), image.width), min(math.ceil(box[3]), image.height))
    if left >= right or top >= bottom:
        raise ValueError(f"the box {box} holds none of its {image.width} x {image.height} pixels")
    return image.crop((left, top, right, bottom))
