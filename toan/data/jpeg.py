"""JPEGs that hold a whole picture but no end marker, as some phones write their panoramas."""

import re
from itertools import product

START, END = b"\xff\xd8", b"\xff\xd9"
START_OF_SCAN = 0xDA
SEQUENTIAL_FRAMES, PROGRESSIVE_FRAME = (0xC0, 0xC1), 0xC2
COEFFICIENTS = 64  # of a block of 8 x 8 pixels
# In a scan's data, FF is followed by 00 or by a restart marker, D0 to D7. Anything else ends it.
END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


def with_two_endings(content: bytes) -> list[bytes]:
    """The file up to the end of its last scan, closed with two different paddings.

    A decoder that has the whole picture never uses the padding, so both give the same pixels.
    One that runs out of data decodes the padding, so a file that was cut short gives two pictures.
    The list is empty if a whole scan is missing.
    """
    end = _end_of_last_scan(content)
    if end is None:
        return []
    picture = content[:end].rstrip(b"\xff")
    return [picture + _padding(byte) + END for byte in (b"\x00", b"\xaa")]


def _padding(byte: bytes) -> bytes:
    """With each restart marker, since a decoder that expects one skips all that comes before."""
    return b"".join(byte * 256 + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)) + byte * 256


def _end_of_last_scan(content: bytes) -> int | None:
    """Follow the segments (ITU-T T.81, annex B) until every coefficient has all of its bits."""
    position, progressive = len(START), False
    missing: set[tuple[int, int]] = set()  # (colour component, coefficient)
    while position + 4 <= len(content):
        marker = content[position + 1]
        end = position + 2 + int.from_bytes(content[position + 2 : position + 4], "big")
        header, position = content[position + 4 : end], end
        if marker in (*SEQUENTIAL_FRAMES, PROGRESSIVE_FRAME):
            progressive = marker == PROGRESSIVE_FRAME
            missing = set(product(header[6::3], range(COEFFICIENTS)))
        elif marker == START_OF_SCAN and end <= len(content):
            components, (first, last, bit_positions) = header[1:-3:2], header[-3:]
            if not progressive:
                missing -= set(product(components, range(COEFFICIENTS)))
            elif bit_positions % 16 == 0:  # its low half is the lowest bit that the scan holds
                missing -= set(product(components, range(first, last + 1)))
            found = END_OF_SCAN.search(content, position)
            position = found.start() if found else len(content)
            if not missing:
                return position
    return None
