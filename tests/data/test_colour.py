"""Colour profiles."""

import io

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageCms

from tests.data.samples import grey_ink_profile, icc_profile, noise, save
from toan.data import read_image

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
PROPHOTO = icc_profile(1.8, [(0.7977, 0.288, 0), (0.1352, 0.7119, 0), (0.0313, 0.0001, 0.8249)])
PICTURE = noise(0, 3, 3).resize((48, 48), Image.Resampling.BILINEAR)


def distance(source, picture):
    return np.abs(read_image(source, 16).astype(int) - read_image(picture, 16)).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_wide_gamut_export_reads_as_its_srgb_original(tmp_path, format):
    wide = ImageCms.profileToProfile(PICTURE, SRGB, io.BytesIO(PROPHOTO))
    options = {"JPEG": {"quality": 98, "subsampling": 0}, "WEBP": {"lossless": True}}.get(
        format, {}
    )
    path = save(wide, tmp_path / "wide", format, icc_profile=PROPHOTO, **options)
    assert distance(np.array(wide), PICTURE) > 10  # the same numbers, without their profile
    assert distance(path, PICTURE) < 2
    with Image.open(path) as image:  # as torchvision's ImageFolder gives it
        assert_array_equal(read_image(image.convert("RGB"), 16), read_image(path, 16))


def test_linear_grey_is_as_bright_as_a_viewer_shows_it(tmp_path):
    path = save(Image.new("L", (4, 4), 55), tmp_path / "a.png", icc_profile=icc_profile(1))
    assert np.abs(read_image(path, 2).astype(int) - 128).max() <= 1  # sRGB's 128 is 0.216


def test_inks_have_the_colours_of_their_profile(tmp_path):
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    path = save(cyan, tmp_path / "a.jpg", "JPEG", icc_profile=grey_ink_profile())
    assert np.abs(read_image(path, 2).astype(int) - 119).max() <= 2  # a lightness of 50


def test_transparency_stays_white(tmp_path):
    path = save(Image.new("RGBA", (4, 4)), tmp_path / "a.png", icc_profile=PROPHOTO)
    assert read_image(path, 2).min() == 255


@pytest.mark.parametrize(
    "profile", [SRGB.tobytes(), PROPHOTO[:150], b"junk", icc_profile(1)], ids=range(4)
)
def test_an_srgb_damaged_or_unfitting_profile_changes_no_pixel(tmp_path, profile):
    path = save(PICTURE, tmp_path / "a.png", icc_profile=profile)
    assert_array_equal(read_image(path, 16), read_image(PICTURE, 16))
