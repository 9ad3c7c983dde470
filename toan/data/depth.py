"""Images of more than 8 bits: which value is white, and those that Pillow would read wrongly."""

import re
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import ExifTags, Image

# Cameras put 10, 12 or 14 bits into 16 without saying so, and a model can't tell such dark frames
# apart. A picture that really is that dark is only brightened.
WHITES = (255, 1023, 4095, 16383, 65535)
DARKEST_COLOUR = 4095 >> 8  # Pillow keeps only the high byte of 16-bit colour

HDR_CURVES = {16: "PQ", 18: "HLG"}  # by their codes in ITU-T H.273
HEADER_BYTES = 2**16
# Pillow doesn't report the curve. In a PNG it follows the primaries in the cICP chunk, and in an
# AVIF in the first nclx box: a later box may describe the gain map of an ordinary photo.
CURVE_CODES = {
    "PNG": re.compile(rb"\0\0\0\x04cICP.(.)|IDAT", re.DOTALL),
    "AVIF": re.compile(rb"colrnclx..\0(.)|mdat", re.DOTALL),
}


def refuse_hdr(image: Any) -> None:
    """Call it before the image is loaded, while its file is open."""
    code = (image.info.get("nclx_profile") or {}).get("transfer_characteristics")
    if image.format in CURVE_CODES and image.fp:
        with suppress(OSError):  # a stream that can't seek
            position = image.fp.tell()
            image.fp.seek(0)
            found = CURVE_CODES[image.format].search(image.fp.read(HEADER_BYTES))
            image.fp.seek(position)
            code = found[1][0] if found and found[1] else None
    if code in HDR_CURVES:
        raise ValueError(
            f"it is an HDR photo ({HDR_CURVES[code]}), whose colours would be read wrongly; "
            "export it as an ordinary (SDR) JPEG"
        )


def stated_white(image: Any) -> int | None:
    """Deep grey's white, if the file says that it isn't 16-bit. Call it before `load`."""
    if image.format == "PPM" and image.tile and image.tile[0][0] != "raw":
        return 65535  # Pillow scales a PGM of any other depth to 16 bits
    bits = getattr(image, "tag_v2", {}).get(ExifTags.Base.BitsPerSample, (16,))[0]
    return 2**bits - 1 if bits < 16 else None


def is_deep_colour(image: Any) -> bool:
    """Whether it has 16 bits a channel, of which Pillow will keep 8. Call it before `load`."""
    tiles = getattr(image, "tile", None) or ()
    return not is_deep_grey(image) and any(re.search(";16[BLN]", str(t[3])) for t in tiles)


def refuse_dark_colour(image: Image.Image) -> None:
    if max(high for _, high in image.convert("RGB").getextrema()) <= DARKEST_COLOUR:  # type: ignore[misc]
        raise ValueError(
            "it has 16-bit colour but uses 12 bits or fewer, so it would be read as black; "
            "scale its values to 8 or 16 bits"
        )


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def to_8_bit(image: Image.Image, white: int | None) -> Image.Image:
    """Scale deep grey, which Pillow's own conversion would clip at 255."""
    values = np.asarray(image)
    low, high = values.min(), values.max()
    if not 0 <= low <= high <= 65535:
        raise ValueError(f"its values run from {low} to {high}; scale them to 8 or 16 bits")
    is_inverted = getattr(image, "tag_v2", {}).get(ExifTags.Base.PhotometricInterpretation) == 0
    whites = WHITES if image.mode.startswith("I;16") or image.format == "PPM" else (1, *WHITES)
    white = white or next(level for level in whites if high <= level)
    grey = np.rint(values * np.float32(255 / white)).astype(np.uint8)
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(255 - grey if is_inverted else grey)
