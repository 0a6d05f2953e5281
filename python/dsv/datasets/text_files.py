"""Reads text however an editor or a spreadsheet saved it."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from dsv.errors import UsageError

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Western text has its accents one or two at a time; other scripts fill whole words.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|(?:[\x80-\x9f].){3}")
_END_OF_FILE = "\x1a"


class Text(NamedTuple):
    content: str  # Lines end in "\n".
    note: str | None  # Set if the encoding was a guess.


def read_text(path: Path, encoding: str | None) -> Text:
    """`encoding` is for files that are not Unicode; without it they must look Western."""
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}") from error
    note = None
    chosen = _unicode_encoding(data) or encoding
    if chosen is None and not _NOT_WESTERN.search(data):
        chosen = "cp1252"
        note = "not UTF-8, so read as Windows-1252; if that is wrong, give --encoding"
    try:
        content = data.decode(chosen or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(
            f"{path}, line {line}, is not {chosen or 'UTF-8'} text; save it as UTF-8, or name "
            "its encoding with --encoding (gbk, shift_jis, cp1251...)"
        ) from error
    content = content.replace("\ufeff", "").replace("\0", "").rstrip(_END_OF_FILE)
    return Text(re.sub(r"\r+\n|\r", "\n", content), note)


def _unicode_encoding(data: bytes) -> str | None:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if data[offset::2].count(0) > len(data) / 4 > data[1 - offset :: 2].count(0):
            return encoding
    try:
        data.decode()
    except UnicodeDecodeError:
        return None
    return "utf-8"
