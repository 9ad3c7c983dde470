"""From any of Pillow's modes, with any colour profile, to 8-bit sRGB."""

import functools
import io

import numpy as np
from PIL import ExifTags, Image, ImageCms

PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}  # an ICC colour space's Pillow mode


def squash_to_srgb(
    image: Image.Image, size: int, transform: ImageCms.ImageCmsTransform | None
) -> Image.Image:
    """Resize, and convert to sRGB. The profile is applied to the small image, which is quicker."""
    mode = transform.input_mode if transform else "RGB"
    if not (image.mode == mode == "CMYK"):
        image = to_rgb(image)
    image = image.resize((size, size), Image.Resampling.BILINEAR)
    if mode == "L" and not np.ptp(np.asarray(image), axis=-1).any():
        image = image.getchannel(0)
    # A profile of another mode is left over from a conversion, and no longer describes the pixels.
    return transform.apply(image) if transform and image.mode == mode else image


def transform_to_srgb(image: Image.Image) -> ImageCms.ImageCmsTransform | None:
    """None without a profile, for sRGB itself, and for a damaged one, which viewers ignore too."""
    profile = image.info.get("icc_profile")
    return _transform(profile) if isinstance(profile, bytes) and profile else None


@functools.lru_cache(maxsize=32)
def _transform(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space.strip()]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    if mode == "RGB":
        # Vendors' sRGB profiles differ by rounding. A tagged photo must equal its untagged copy.
        levels = np.arange(0, 256, 15, dtype=np.uint8)
        colours = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(1, -1, 3)
        moved = np.asarray(transform.apply(Image.fromarray(colours))).astype(int) - colours
        if np.abs(moved).mean() < 0.5:
            return None
    return transform


def to_rgb(image: Image.Image) -> Image.Image:
    """What is transparent is laid on white."""
    if image.has_transparency_data:
        rgba = (image.convert("LA") if image.mode == "La" else image).convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(rgba, mask=rgba)
    return image if image.mode == "RGB" else image.convert("RGB")


def stated_levels(image: Image.Image) -> tuple[int | None, bool]:
    """Deep grey's largest value, where the file states it, and whether 0 is white."""
    tags = getattr(image, "tag_v2", {})
    inverted = tags.get(ExifTags.Base.PhotometricInterpretation) == 0
    if image.mode.startswith("I;16"):
        return 2 ** tags.get(ExifTags.Base.BitsPerSample, (16,))[0] - 1, inverted
    # Pillow scales a PGM of any depth to 16 bits; before 10.3 a 16-bit PNG has this mode too.
    return (65535 if image.mode == "I" and image.format in ("PPM", "PNG") else None), inverted


def to_8_bit(image: Image.Image, largest: int | None, inverted: bool) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 65535:
        raise ValueError(f"its values run from {low} to {high}; scale them to 8 or 16 bits")
    largest = largest or next(level for level in (1, 255, 65535) if high <= level)
    grey = np.rint(values * np.float32(255 / largest)).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(255 - grey if inverted else grey)
