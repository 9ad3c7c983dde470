"""A JPEG that lacks only its end marker is read. One that lacks a part of its picture is not."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.data.samples import noise, save
from toan.data import read_image
from toan.errors import InputError

KINDS = {
    "baseline": {},
    "restarts": {"restart_marker_rows": 1},
    "progressive": {"progressive": True},
}
VIDEO = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(100_000)


@pytest.fixture(params=KINDS)
def path(tmp_path, request):
    return save(noise(0, 48, 64), tmp_path / "a.jpg", "JPEG", **KINDS[request.param])


@pytest.mark.parametrize("trailer", [b"", b"\xff", b"Image_UTC_DataSEFT", VIDEO], ids=len)
def test_a_whole_picture_without_an_end_marker(path, trailer):
    expected = read_image(path, 16)
    path.write_bytes(path.read_bytes()[:-2] + trailer)
    assert_array_equal(read_image(path, 16), expected)


def test_a_picture_that_is_cut_short_is_refused(path):
    whole = path.read_bytes()
    markers = [at for at in range(len(whole) - 2) if whole[at] == 0xFF and whole[at + 1] >= 0xC0]
    for end in [*range(700, len(whole) - 10, 37), *markers, *(at + 2 for at in markers)]:
        path.write_bytes(whole[:end])
        with pytest.raises(InputError, match=r"cannot read .*a\.jpg"):
            read_image(path, 16)
