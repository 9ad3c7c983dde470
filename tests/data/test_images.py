import struct
import sys
import warnings
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image, ImageFile, ImageOps, PngImagePlugin, features

from tests.data.samples import (
    deep_colour_png,
    grey_tiff,
    icc_profile,
    noise,
    png_chunk,
    save,
    squashed,
)
from toan.data import as_float, formats, list_classes, list_images, read_image
from toan.errors import InputError

SIZE = 12
PALETTE = noise().quantize(64)
COLOUR = PALETTE.convert("RGB")  # few enough colours for every mode to hold it exactly
GREY = COLOUR.convert("L")
GREY_16 = np.asarray(GREY).astype(np.uint16) * 257
BILEVEL = GREY.convert("1")


def gradient():
    """A picture smooth enough for lossy formats, and different under every flip and turn."""
    y, x = np.mgrid[:64, :96]
    return Image.fromarray(np.stack([x * 2, y * 3, 200 - x - y], axis=-1).astype(np.uint8))


def assert_near(pixels, picture):
    assert np.abs(pixels.astype(int) - squashed(picture, SIZE)).max() <= 4


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


LOSSLESS = {
    "rgb png": (COLOUR, COLOUR, "PNG"),
    "rgb bmp": (COLOUR, COLOUR, "BMP"),
    "rgb tiff": (COLOUR, COLOUR, "TIFF"),
    "rgb webp": (COLOUR, COLOUR, "WEBP"),
    "rgb ppm": (COLOUR, COLOUR, "PPM"),
    "rgb jpeg 2000": (COLOUR, COLOUR, "JPEG2000"),
    "rgba png": (COLOUR, COLOUR.convert("RGBA"), "PNG"),
    "rgba tiff": (COLOUR, COLOUR.convert("RGBA"), "TIFF"),
    "palette png": (COLOUR, PALETTE, "PNG"),
    "palette gif": (COLOUR, PALETTE, "GIF"),
    "palette bmp": (COLOUR, PALETTE, "BMP"),
    "palette and alpha tiff": (COLOUR, PALETTE.convert("PA"), "TIFF"),
    "cmyk tiff": (COLOUR, COLOUR.convert("CMYK"), "TIFF"),
    "grey png": (GREY, GREY, "PNG"),
    "grey and alpha png": (GREY, GREY.convert("LA"), "PNG"),
    "16-bit png": (GREY, Image.fromarray(GREY_16), "PNG"),
    "16-bit tiff": (GREY, Image.fromarray(GREY_16), "TIFF"),
    "16-bit big-endian tiff": (GREY, Image.fromarray(GREY_16.astype(">u2")), "TIFF"),
    "16-bit pgm": (GREY, Image.fromarray(GREY_16.astype(np.int32)), "PPM"),
    "32-bit tiff of 8-bit values": (GREY, GREY.convert("I"), "TIFF"),
    "float tiff to 255": (GREY, GREY.convert("F"), "TIFF"),
    "float tiff to 1": (GREY, Image.fromarray(np.asarray(GREY, np.float32) / 255), "TIFF"),
    "bilevel png": (BILEVEL, BILEVEL, "PNG"),
}


@pytest.mark.parametrize("kind", LOSSLESS)
def test_a_picture_reads_the_same_in_every_mode_and_format(tmp_path, kind):
    picture, stored, format = LOSSLESS[kind]
    path = save(stored, tmp_path / "photo", format, lossless=True)
    for source in (path, str(path), stored):
        pixels = read_image(source, SIZE)
        assert pixels.dtype == np.uint8
        assert_array_equal(pixels, squashed(picture, SIZE))


@pytest.mark.parametrize(
    ("mode", "format"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGB", "WEBP"), ("RGB", "AVIF")]
)
def test_lossy_formats(tmp_path, mode, format):
    if format == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    path = save(gradient().convert(mode), tmp_path / "photo", format, quality=95)
    assert_near(read_image(path, SIZE), gradient())


@pytest.mark.parametrize("mode", ["YCbCr", "HSV", "RGBX"])
def test_modes_of_images_in_memory(mode):
    assert_near(read_image(gradient().convert(mode), SIZE), gradient())


def test_a_jpeg_reads_like_a_png_of_its_pixels(tmp_path):
    jpeg = save(noise(height=300, width=400), tmp_path / "a.jpg", "JPEG")
    with Image.open(jpeg) as image:
        png = save(image, tmp_path / "a.png")
    assert_array_equal(read_image(jpeg, SIZE), read_image(png, SIZE))


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_fewer_bits_in_a_16_bit_file_read_like_the_8_bit_picture(tmp_path, format, bits):
    values = np.rint(np.asarray(GREY) * ((2**bits - 1) / 255))
    stored = Image.fromarray(values.astype(np.int32 if format == "PPM" else np.uint16))
    path = save(stored, tmp_path / "frame", format)
    assert_array_equal(read_image(path, SIZE), squashed(GREY, SIZE))


def test_a_dark_part_of_a_16_bit_picture_stays_dark(tmp_path):
    path = save(Image.fromarray(np.array([[200, 16384]], np.uint16)), tmp_path / "night.png")
    assert read_image(path, 2)[0, :, 0].tolist() == [1, 64]
    assert (read_image(path, 2, box=(0, 0, 1, 1)) == 1).all()


def test_12_bit_colour_in_a_16_bit_file_is_refused(tmp_path):
    path = tmp_path / "frame.png"
    path.write_bytes(deep_colour_png((4096, 512, 0)))
    assert read_image(path, 1).tolist() == [[[16, 2, 0]]]
    path.write_bytes(deep_colour_png((4095, 512, 0)))
    with pytest.raises(InputError, match=r"frame\.png: it has 16-bit colour but uses 12 bits"):
        read_image(path, 1)


@pytest.mark.parametrize(("largest", "value", "level"), [(4095, 8, 0), (1023, 1023, 255)])
def test_a_pgm_is_as_bright_as_its_header_says(tmp_path, largest, value, level):
    (tmp_path / "a.pgm").write_bytes(b"P5 2 2 %d " % largest + struct.pack(">H", value) * 4)
    assert (read_image(tmp_path / "a.pgm", 2) == level).all()
    assert (read_image(tmp_path / "a.pgm", 2, box=(0, 0, 1, 1)) == level).all()


@pytest.mark.parametrize(
    ("bits", "photometric", "row", "level"),
    [(12, 1, b"\xff\xff\xff", 255), (12, 1, b"\x80\x08\x00", 128), (16, 0, bytes(4), 255)],
    ids=["12-bit white", "12-bit grey", "white is zero"],
)
def test_a_tiff_is_as_bright_as_its_header_says(tmp_path, bits, photometric, row, level):
    (tmp_path / "a.tif").write_bytes(grey_tiff(bits, photometric, row))
    assert (read_image(tmp_path / "a.tif", 2) == level).all()


def test_the_clear_level_of_16_bit_grey_is_laid_on_white(tmp_path):
    image = Image.fromarray(np.array([[300, 16384]] * 2, np.uint16))
    path = save(image, tmp_path / "a.png", transparency=300)
    assert read_image(path, 2)[0, :, 0].tolist() == [255, 64]


@pytest.mark.parametrize("convert", [lambda x: x, lambda x: x / 255, lambda x: x.double() / 255])
def test_a_tensor_reads_like_its_picture(convert):
    tensor = convert(torch.from_numpy(np.array(COLOUR)).movedim(-1, 0))
    assert_array_equal(read_image(tensor, SIZE), squashed(COLOUR, SIZE))


@pytest.mark.parametrize("value", [-1.0, 1e6, np.nan])
def test_values_that_are_no_grey_levels_are_refused(value):
    with pytest.raises(InputError, match="a PIL image: its values run from"):
        read_image(Image.new("F", (4, 4), value), 2)


def test_transparency_is_laid_on_white(tmp_path):
    palette = Image.new("P", (4, 4), 0)
    palette.putpalette([9, 9, 9])
    sources = {
        save(Image.new("RGBA", (4, 4), (9, 99, 9, 0)), tmp_path / "clear.png"): 255,
        save(Image.new("LA", (4, 4), (0, 204)), tmp_path / "partly.png"): 51,
        save(palette, tmp_path / "keyed.gif", "GIF", transparency=0): 255,
    }
    for path, level in sources.items():
        assert (read_image(path, 2) == level).all()
    for premultiplied in (Image.new("La", (4, 4), (0, 204)), Image.new("RGBa", (4, 4), 204 << 24)):
        assert (read_image(premultiplied, 2) == 51).all()


def test_an_animation_gives_its_first_frame(tmp_path):
    path = save(PALETTE, tmp_path / "a.gif", "GIF", save_all=True, append_images=[noise(1)])
    assert_array_equal(read_image(path, SIZE), squashed(COLOUR, SIZE))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize("value", range(1, 9))
def test_exif_rotation(tmp_path, format, value):
    path = save(noise(), tmp_path / "photo", format, exif=orientation(value), lossless=True)
    with Image.open(save(noise(), tmp_path / "plain", format, lossless=True)) as plain:
        stored = plain.convert("RGB")
    stored.info["exif"] = orientation(value).tobytes()
    upright = squashed(ImageOps.exif_transpose(stored), SIZE)
    assert_array_equal(read_image(path, SIZE), upright)
    with Image.open(path) as image:
        assert_array_equal(read_image(image, SIZE), upright)
        assert_array_equal(read_image(image, SIZE), upright)  # the caller's image is as it was


@pytest.mark.parametrize("value", range(1, 9))
@pytest.mark.parametrize("kind", [kind for kind in LOSSLESS if kind.endswith("tiff")])
def test_an_uncompressed_tiff_is_turned_in_every_mode(tmp_path, kind, value):
    picture, stored, _ = LOSSLESS[kind]
    path = save(stored, tmp_path / "scan.tif", "TIFF", exif=orientation(value))
    picture = picture.copy()
    picture.info["exif"] = orientation(value).tobytes()
    upright = squashed(ImageOps.exif_transpose(picture), SIZE)
    assert_array_equal(read_image(path, SIZE), upright)
    with Image.open(path) as image:
        assert_array_equal(read_image(image, SIZE), upright)
        assert image.filename == str(path)


@pytest.mark.parametrize("text", ["\nexif\n  8\nnot hex\n", "\nexif\n  2\n4578\n", ""])
def test_damaged_exif_text_does_not_lose_a_png(tmp_path, text):
    (chunks := PngImagePlugin.PngInfo()).add_text("Raw profile type exif", text)
    path = save(COLOUR, tmp_path / "a.png", pnginfo=chunks)
    assert_array_equal(read_image(path, SIZE), squashed(COLOUR, SIZE))


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", b"Exif\0\0II*\0\xff\xff\0\0", b"Exif\0\0II"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
def test_damaged_exif_does_not_lose_the_picture(tmp_path, format, exif):
    path = save(gradient(), tmp_path / "photo", format, exif=exif, quality=95)
    assert_near(read_image(path, SIZE), gradient())


def test_heic_with_a_rotation(tmp_path):
    pillow_heif = pytest.importorskip("pillow_heif")
    stored = pillow_heif.from_pillow(gradient().transpose(Image.Transpose.ROTATE_90))
    stored.save(tmp_path / "IMG_1.HEIC", quality=95, exif=orientation(6).tobytes())
    assert list_images(tmp_path) == [tmp_path / "IMG_1.HEIC"]
    assert_near(read_image(tmp_path / "IMG_1.HEIC", SIZE), gradient())


@pytest.mark.parametrize("name", ["IMG_1.HEIC", "IMG_1.jpg"])
def test_heic_without_the_extra_names_it(tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(formats, "_formats", formats._formats.__wrapped__)
    (tmp_path / name).write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    with pytest.raises(InputError, match=rf"{name}.*pip install pillow-heif"):
        read_image(tmp_path / name, SIZE)


@pytest.mark.parametrize("name", ["a.JPG", "a.Png", "a.jpg", "a.jpg_large", "a.txt", "a"])
def test_the_content_decides_not_the_extension(tmp_path, name):
    path = save(COLOUR, tmp_path / name)
    assert list_images(tmp_path) == [path]
    assert_array_equal(read_image(path, SIZE), squashed(COLOUR, SIZE))


@pytest.mark.parametrize("damage", ["missing", "empty", "text", "cut jpeg", "cut png", "folder"])
def test_an_unreadable_image_is_named(tmp_path, damage):
    path = tmp_path / "bird 1.jpg"
    if damage.startswith("cut"):
        whole = save(noise(), path, damage[4:].upper()).read_bytes()
        path.write_bytes(whole[:-200])
    elif damage == "folder":
        path.mkdir()
    elif damage != "missing":
        path.write_text("<html>" if damage == "text" else "")
    with pytest.raises(InputError, match=r"cannot read .*bird 1\.jpg: \w"):
        read_image(path, SIZE)


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_opens(tmp_path):
    photo = Image.new("L", (16320, 12240), 40)
    photo.paste(220, (0, 0, 8160, 12240))
    path = save(photo, tmp_path / "phone.jpg", "JPEG", exif=orientation(6))
    pixels = read_image(path, 8)
    assert (pixels[:3] == 220).all()
    assert (pixels[5:] == 40).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [15812, 100_000])
def test_an_image_past_the_limit_is_refused_before_it_is_decoded(tmp_path, monkeypatch, side):
    path = save(Image.new("L", (1, 1)), tmp_path / "huge.png")
    png = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + png[24:29]
    path.write_bytes(png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:])
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(InputError, match=r"huge\.png: .* 250 megapixels"):
        read_image(path, SIZE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["huge.gif", "huge"])
@pytest.mark.parametrize("side", [15812, 30_000])
def test_a_gif_past_the_limit_is_refused_before_opening_allocates(
    tmp_path, monkeypatch, name, side
):
    size = struct.pack("<HH", side, side)
    clear_after_showing = b"\x21\xf9\x04\x08\0\0\0\0"
    frame = b"\x2c\0\0\0\0" + size + b"\0\x02\x02\x44\x01\0"
    gif = b"GIF89a" + size + b"\x80\0\0" + bytes(6) + clear_after_showing + frame + b";"
    (tmp_path / name).write_bytes(gif)
    monkeypatch.setattr(Image.core, "fill", lambda *_: pytest.fail("allocated"))
    with pytest.raises(InputError, match=r"huge.*: .* 250 megapixels"):
        read_image(*list_images(tmp_path), SIZE)


def test_pillows_own_limit_is_put_back(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    path = save(COLOUR, tmp_path / "a.png")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_image, [path] * 40, [SIZE] * 40))
    with pytest.raises(InputError):
        read_image(tmp_path / "missing.png", SIZE)
    assert Image.MAX_IMAGE_PIXELS == 10


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_a_cut_file_is_refused_whatever_another_library_told_pillow(tmp_path, monkeypatch, format):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    path = save(noise(), tmp_path / "cut", format)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(InputError, match="truncated"):
        read_image(path, SIZE)
    assert ImageFile.LOAD_TRUNCATED_IMAGES


def test_reading_does_not_make_python_repeat_its_warnings():
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("default")
        for _ in range(3):
            read_image(COLOUR, SIZE)
            warnings.warn("shown once", stacklevel=1)
    assert len(said) == 1


def test_a_png_with_large_metadata(tmp_path):
    profile = icc_profile(1)
    (history := PngImagePlugin.PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * 2**21, zip=True)
    small = save(GREY, tmp_path / "small.png", icc_profile=profile)
    large = save(GREY, tmp_path / "large.png", icc_profile=profile + bytes(2**21), pnginfo=history)
    assert_array_equal(read_image(large, SIZE), read_image(small, SIZE))
    assert read_image(large, SIZE).mean() > np.mean(GREY) + 20  # the profile was applied


def with_curve(path, format, code):
    """A photo that states this transfer curve of ITU-T H.273."""
    if format == "HEIF":
        heif = pytest.importorskip("pillow_heif").from_pillow(gradient())
        heif.save(path, quality=95, save_nclx_profile=True, transfer_characteristics=code)
        return path
    if format == "AVIF" and "avif" not in features.get_supported_modules():
        pytest.skip("this Pillow has no AVIF")
    content = save(gradient(), path, format, quality=95).read_bytes()
    if format == "PNG":
        path.write_bytes(content[:33] + png_chunk(b"cICP", bytes([1, code, 0, 1])) + content[33:])
    else:
        at = content.index(b"colrnclx") + 11
        path.write_bytes(content[:at] + bytes([code]) + content[at + 1 :])
    return path


@pytest.mark.parametrize("format", ["HEIF", "AVIF", "PNG"])
def test_an_hdr_photo_is_refused_by_name(tmp_path, format):
    assert_near(read_image(with_curve(tmp_path / "srgb", format, 13), SIZE), gradient())
    for code, name in ((16, "PQ"), (18, "HLG")):
        path = with_curve(tmp_path / name, format, code)
        with Image.open(path) as opened:
            for source in (path, opened):
                with pytest.raises(InputError, match=rf"an HDR photo \({name}\).* export it"):
                    read_image(source, SIZE)


@pytest.mark.parametrize(
    ("box", "inside"), [((4.5, 2, 20, 9.5), (4, 2, 20, 10)), ((-3, 8, 99, 99), (0, 8, 32, 24))]
)
def test_a_box_is_rounded_outward_and_kept_inside(box, inside):
    assert_array_equal(read_image(COLOUR, SIZE, box), squashed(COLOUR.crop(inside), SIZE))


def test_a_box_outside_the_image_is_refused():
    with pytest.raises(InputError, match="holds none of its 32 x 24 pixels"):
        read_image(COLOUR, SIZE, (40, 0, 50, 10))


@pytest.mark.filterwarnings("error")
def test_junk_is_ignored(tmp_path):
    junk = [".hidden.png", "._b.jpg", "Thumbs.db", ".ipynb_checkpoints/b-checkpoint.png"]
    junk += ["__MACOSX/b.jpg", "@eaDir/b.jpg/thumb.jpg", "b.NEF", "b.NRW"]
    for name in [*junk, "b.jpg", "a/2.png", "a/1.png"]:
        save(COLOUR, tmp_path / name, "TIFF")
    (tmp_path / "notes.txt").write_text("BMW photos from May")
    (tmp_path / "desktop.ini").write_text("[.ShellClassInfo]")
    (tmp_path / "damaged.jpg").touch()  # listed, so that reading it names it
    found = [path.relative_to(tmp_path).as_posix() for path in list_images(tmp_path)]
    assert found == ["a/1.png", "a/2.png", "b.jpg", "damaged.jpg"]
    assert list(list_classes(tmp_path)) == ["a"]


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot list the folder .*nowhere"):
        list_images(tmp_path / "nowhere")


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_as_float(wrap):
    pixels = np.stack([np.asarray(noise(0)), np.asarray(noise(1))])
    floats = as_float(wrap(pixels))
    assert floats.dtype == torch.float32
    assert floats.is_contiguous(memory_format=torch.channels_last)
    assert_array_equal(floats, pixels.transpose(0, 3, 1, 2) / np.float32(255))
