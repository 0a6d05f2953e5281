"""Detects truncated video files, which FFmpeg would read without any error."""

import os
import struct
from typing import BinaryIO

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide", b"skip")
_MATROSKA_MAGIC = b"\x1a\x45\xdf\xa3"


def missing_bytes(file: BinaryIO) -> int:
    """Returns the size that an MP4, Matroska or AVI file declares, less its real size, or 0."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(12).ljust(12, b"\0")
    if head[4:8] in _MP4_BOXES:
        end = _mp4_end(file, size)
    elif head.startswith(_MATROSKA_MAGIC):
        end = _matroska_end(file)
    elif head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        end = int.from_bytes(head[4:8], "little")
    else:
        end = 0
    file.seek(0)
    return max(0, end - size)


def _mp4_end(file: BinaryIO, size: int) -> int:
    position = 0
    while position + 16 <= size:
        file.seek(position)
        length, kind, long_length = struct.unpack(">I4sQ", file.read(16))
        length = long_length if length == 1 else length
        # Phones append data of their own after the last box.
        if length < 8 or (position + length > size and kind not in _MP4_BOXES):
            break
        position += length
    return position


def _matroska_end(file: BinaryIO) -> int:
    end = 0
    for _element in ("header", "segment"):
        file.seek(end + 4)
        field = file.read(8).ljust(8, b"\0")
        width = 9 - field[0].bit_length()
        unknown = (1 << 7 * width) - 1  # Live recordings write this to mean "unknown length".
        length = int.from_bytes(field[:width], "big") & unknown
        if width > 8 or length == unknown:
            return 0
        end += 4 + width + length
    return end
