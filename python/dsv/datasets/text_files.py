"""Reads text however an editor or a spreadsheet saved it."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import charset_normalizer

from dsv.errors import UsageError
from dsv.media.lfs import LFS_ADVICE, POINTER_START

_END_OF_FILE = "\x1a"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


class TextReader:
    """`encoding` is for files that are not Unicode; without it they must look Western."""

    def __init__(self, encoding: str | None, on_guess: Callable[[Path, str], None]) -> None:
        self._encoding = encoding and codecs.lookup(encoding).name
        self._on_guess = on_guess

    def read(self, path: Path) -> str:
        """Lines end in "\\n". Raises UsageError."""
        try:
            return self.decode(path, path.read_bytes())
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}") from error

    def decode(self, path: Path, data: bytes) -> str:
        if data.startswith(POINTER_START):
            raise UsageError(f"{path} {LFS_ADVICE}")
        # Offered UTF-16 without a mark, the library would take short Western text for it.
        unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in data else []
        matches = charset_normalizer.from_bytes(
            data,
            cp_isolation=["utf_8", "utf_16", "utf_32", *unmarked, self._encoding or "cp1252"],
            threshold=0.5 if self._encoding is None else 10,
            preemptive_behaviour=False,
        )
        # Bytes that are sound UTF-8 are so by no accident, unless they hold zeros.
        match = min(matches, key=lambda m: bool(unmarked) or m.encoding != "utf_8", default=None)
        if match is None:
            line = data.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
            raise UsageError(
                f"{path}, line {line}, is not {self._encoding or 'UTF-8'} text; save it as UTF-8, "
                "or name its encoding with --encoding (gbk, shift_jis, cp1251...)"
            )
        if match.encoding == "cp1252" and not self._encoding:
            guess = "not UTF-8, so read as Windows-1252; if that is wrong, give --encoding"
            self._on_guess(path, guess)
        content = str(match).replace("\ufeff", "").replace("\0", "").rstrip(_END_OF_FILE)
        return re.sub(r"\r+\n|\r", "\n", content)


def lines_of(text: str) -> Iterator[str]:
    """With their endings, and without the copy that StringIO would make of a large table."""
    return (match[0] for match in _LINE.finditer(text))
