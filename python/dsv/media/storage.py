"""The places that can hold a video or an image: a file, a tar member or a folder of frames."""

import hashlib
import io
import json
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

from dsv.errors import UnusableSourceError
from dsv.media import IMAGE_SUFFIXES

_NUMBERED = re.compile(r"(.*?)(\d+)(\.\w+)")


class StoredFile(Protocol):
    @property
    def suffix(self) -> str:
        """The file's extension, in lower case."""

    def stamp(self) -> object:
        """Returns a JSON value that changes whenever the contents do. May raise OSError."""

    def open(self) -> BinaryIO:
        """Opens the contents for reading. May raise OSError."""


@dataclass(frozen=True)
class DiskFile:
    path: str

    @property
    def suffix(self) -> str:
        return os.path.splitext(self.path)[1].lower()

    def stamp(self) -> object:
        status = os.stat(self.path)
        return status.st_size, status.st_mtime_ns

    def open(self) -> BinaryIO:
        if os.stat(self.path).st_size == 0:  # Opening a named pipe would block; its size is 0.
            raise UnusableSourceError("the file is empty")
        return open(self.path, "rb")


@dataclass(frozen=True)
class TarMember:
    archive: DiskFile
    suffix: str
    offset: int
    size: int

    def stamp(self) -> object:
        return self.archive.stamp(), self.offset

    def open(self) -> BinaryIO:
        with self.archive.open() as file:
            file.seek(self.offset)
            return io.BytesIO(file.read(self.size))


@dataclass(frozen=True)
class FrameFolder:
    """A video as numbered images."""

    path: str

    def frames(self) -> list[DiskFile]:
        return [
            DiskFile(os.path.join(self.path, name)) for name in frame_names(os.listdir(self.path))
        ]

    def stamp(self) -> object:
        stamps = [(os.path.basename(frame.path), frame.stamp()) for frame in self.frames()]
        return hashlib.sha256(json.dumps(stamps).encode()).hexdigest()


Media = StoredFile | FrameFolder


def frame_names(names: list[str]) -> list[str]:
    """Sorts numbered images by number. Returns [] unless there are several, all in one pattern."""
    images = [
        name
        for name in names
        if Path(name).suffix.lower() in IMAGE_SUFFIXES and not name.startswith(".")
    ]
    matches = [match for name in images if (match := _NUMBERED.fullmatch(name))]
    patterns = {(match[1], match[3].lower()) for match in matches}
    if len(images) < 2 or len(matches) < len(images) or len(patterns) > 1:
        return []
    return [match[0] for match in sorted(matches, key=lambda match: int(match[2]))]
