"""From any of Pillow's 8-bit modes, with any colour profile, to sRGB."""

import functools
import io

import numpy as np
from PIL import Image, ImageCms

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
