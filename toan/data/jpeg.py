"""JPEGs that hold a whole picture but no end marker, as some phones write their panoramas."""

import re

START, END = b"\xff\xd8", b"\xff\xd9"
START_OF_SCAN, PROGRESSIVE_FRAME = 0xDA, 0xC2
BETWEEN_SCANS = (0xC4, 0xDA, 0xDB, 0xDD)  # tables, and the next scan of a progressive JPEG
# In a scan's data, FF is followed by 00 or by a restart marker, D0 to D7. Anything else ends it.
END_OF_SCAN = re.compile(rb"\xff[^\x00\xd0-\xd7\xff]")


def with_two_endings(content: bytes) -> tuple[bytes, bytes]:
    """The file up to the end of its last scan, closed with two different paddings.

    A decoder that has the whole picture never uses the padding, so both give the same pixels.
    One that runs out of data decodes the padding, so a file that was cut short gives two pictures.
    """
    picture = content[: _end_of_picture(content)].rstrip(b"\xff")
    return picture + _padding(b"\x00") + END, picture + _padding(b"\xaa") + END


def _padding(byte: bytes) -> bytes:
    """With each restart marker, since a decoder that expects one skips all that comes before."""
    return b"".join(byte * 256 + bytes([0xFF, marker]) for marker in range(0xD0, 0xD8)) + byte * 256


def _end_of_picture(content: bytes) -> int:
    position, progressive = len(START), False
    while position + 4 <= len(content):
        marker = content[position + 1]
        progressive |= marker == PROGRESSIVE_FRAME
        position += 2 + int.from_bytes(content[position + 2 : position + 4], "big")
        if marker == START_OF_SCAN:
            found = END_OF_SCAN.search(content, position)
            if found is None:
                break
            position = found.start()
            if not (progressive and content[position + 1] in BETWEEN_SCANS):
                return position
    return len(content)
