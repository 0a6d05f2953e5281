"""Writes files so that they appear whole or not at all, and survive a crash."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_SUFFIX = ".partial"


@contextmanager
def atomic_file(path: Path, *, contended: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once the block ends without an error.

    Set `contended` if others may be writing the same path at once. The last to finish wins.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    own = f".{os.urandom(8).hex()}" if contended else ""
    partial = path.with_name(path.name + own + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path | str) -> None:
    """Flushes a file's contents, or a folder's entries, to storage."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
