"""Detects Git LFS pointers: the small text files that Git leaves in place of large files."""

from pathlib import Path

LFS_ADVICE = "is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository"
POINTER_START = b"version https://git-lfs.github.com/spec/"


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(POINTER_START)) == POINTER_START
