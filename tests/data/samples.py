"""Small pictures, folders and catalogs for the data tests."""

import struct
import zlib
from pathlib import Path

import numpy as np
from PIL import Image

from toan.data import Catalog


def noise(seed=0, height=24, width=32):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def squashed(image, size):
    return np.asarray(image.convert("RGB").resize((size, size), Image.Resampling.BILINEAR))


def save(image, path, format="PNG", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, format, **options)
    return path


def grey_tiff(bits, photometric, row):
    """A TIFF of 2 x 1 pixels, in forms that Pillow does not write."""
    tags = {256: 2, 257: 1, 258: bits, 259: 1, 262: photometric, 273: 8, 278: 1, 279: len(row)}
    entries = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<I", 12) + row.ljust(4, b"\0")
    return header + struct.pack("<H", len(tags)) + entries + bytes(4)


def png_chunk(kind, content):
    checksum = struct.pack(">I", zlib.crc32(kind + content))
    return struct.pack(">I", len(content)) + kind + content + checksum


def deep_colour_png(pixel):
    """A PNG of one pixel with 16 bits a channel, which Pillow does not write."""
    header = png_chunk(b"IHDR", struct.pack(">IIBB3x", 1, 1, 16, 2))
    pixels = png_chunk(b"IDAT", zlib.compress(struct.pack(">x3H", *pixel)))
    return b"\x89PNG\r\n\x1a\n" + header + pixels + png_chunk(b"IEND", b"")


def class_folders(root, counts):
    """Write `counts[name]` images a class; the n-th of them all is `noise(n)`."""
    paths = [root / name / f"{i:03}.png" for name, count in counts.items() for i in range(count)]
    for seed, path in enumerate(paths):
        save(noise(seed), path)
    return root


def catalog_of(classes):
    """A catalog with no files, which is all that splitting needs."""
    return Catalog("birds", Path("birds"), dict.fromkeys(sorted(classes), ()))


def icc_profile(gamma, primaries=None):
    """A minimal ICC profile: RGB with these XYZ primaries, or else grey."""
    curve = b"curv" + bytes(4) + struct.pack(">IH2x", 1, round(gamma * 256))
    if primaries is None:
        return _profile(b"mntrGRAYXYZ ", {b"kTRC": curve})
    tags = {}
    for channel, primary in zip((b"r", b"g", b"b"), primaries, strict=True):
        tags |= {channel + b"XYZ": _xyz(primary), channel + b"TRC": curve}
    return _profile(b"mntrRGB XYZ ", tags)


def grey_ink_profile():
    """A CMYK profile in which the three coloured inks print a middle grey."""
    white, grey, black = (bytes([lightness, 128, 128]) for lightness in (255, 128, 0))
    corners = white + black + (grey + black) * 7  # in Lab; K changes fastest
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    ramp = bytes(range(256))
    table = b"mft1" + bytes(4) + bytes([4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    return _profile(b"prtrCMYKLab ", {b"A2B0": table})


def _xyz(values):
    return b"XYZ " + bytes(4) + struct.pack(">3i", *(round(value * 65536) for value in values))


def _profile(kind, tags):
    """`kind` is the header's device class, colour space and connection space."""
    white = _xyz((0.9642, 1, 0.8249))
    tags = {b"wtpt": white, **tags}
    table, offset = struct.pack(">I", len(tags)), 132 + 12 * len(tags)
    for name, content in tags.items():
        table += struct.pack(">4sII", name, offset, len(content))
        offset += len(content)
    header = struct.pack(">I4xI12s12x4s28x", offset, 0x02100000, kind, b"acsp") + white[8:]
    return header.ljust(128, b"\0") + table + b"".join(tags.values())
