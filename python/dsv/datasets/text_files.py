"""Reads text files in any encoding, and with any line endings, that common editors write."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

import chardet

from dsv.errors import UsageError
from dsv.media.lfs import LFS_ADVICE, POINTER_START

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32")
# Windows saves Western, Chinese, Japanese and Korean text in these. Other alphabets' code pages are
# left out, because a short caption in Windows-1252 would often be taken for one of them.
_CODE_PAGES = ("cp1252", "gb18030", "big5", "cp932", "cp949")
# chardet gives Western captions a confidence of about 0.01 to 0.1 for Windows-1252, and Cyrillic or
# Greek captions far less.
_LEAST_CONFIDENCE = 0.005
_LINE = re.compile(r"[^\n]*\n|[^\n]+")


class TextReader:
    """Reads non-Unicode files in `encoding`. If that is None, it guesses and calls `on_guess`."""

    def __init__(self, encoding: str | None, on_guess: Callable[[Path, str], None]) -> None:
        self._encoding = encoding
        self._on_guess = on_guess

    def read(self, path: Path) -> str:
        """Returns the text with Unix line endings. Raises UsageError if it cannot be read."""
        try:
            return self.decode(path, path.read_bytes())
        except OSError as error:
            raise UsageError(f"{path} cannot be read: {error.strerror}") from error

    def decode(self, path: Path, data: bytes) -> str:
        if data.startswith(POINTER_START):
            raise UsageError(f"{path} {LFS_ADVICE}")
        guess = chardet.detect(
            data.rstrip(b"\x1a"),  # Old editors end a file with Ctrl-Z.
            max_bytes=len(data) + 1,
            include_encodings=_UNICODE if self._encoding else _UNICODE + _CODE_PAGES,
            no_match_encoding=None if self._encoding else "cp1252",
            compat_names=False,
        )
        found = guess["encoding"] if guess["confidence"] >= _LEAST_CONFIDENCE else None
        try:
            # Python's "undefined" codec always raises, so binary data is refused below.
            content = data.decode(found or self._encoding or "undefined")
        except UnicodeError:
            line = re.split("[\0\ufffd]", data.decode(errors="replace"))[0].count("\n") + 1
            raise UsageError(
                f"{path}, line {line}, is not {self._encoding or 'UTF-8'} text; save it as UTF-8, "
                "or name its encoding with --encoding (gbk, shift_jis, cp1251, utf-16-le...)"
            ) from None
        if found in _CODE_PAGES:
            self._on_guess(
                path, f"not UTF-8, so read as {found}; if that is wrong, give --encoding"
            )
        content = content.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")
        return re.sub(r"\r+\n|\r", "\n", content)


def lines_of(text: str) -> Iterator[str]:
    """Yields the lines with their endings. Unlike StringIO, this does not copy the whole text."""
    return (match[0] for match in _LINE.finditer(text))
