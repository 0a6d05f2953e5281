"""Finds and reads the caption file that is named after a video or an image."""

import os
import re
from pathlib import Path

from dsv.datasets import cells
from dsv.datasets.dataset import Hints
from dsv.datasets.file_tree import FileTree
from dsv.datasets.tables import CAPTION_COLUMNS
from dsv.datasets.text_files import TextReader
from dsv.datasets.text_tables import json_values, standard_json
from dsv.errors import UsageError

# People write ".txt.txt" because Windows hides suffixes.
_SUFFIXES = (
    *(".txt", ".txt.txt", ".caption", ".cap", ".text", ".prompt"),
    *(".caption.txt", ".prompt.txt", ".text.txt", ".json", ".caption.json"),
)
# WebDataset names a sample's files KEY.FIELD.SUFFIX, and unpacked shards keep those names.
_MEDIA_FIELD = re.compile(r"(?<=.)\.(?:video|image|img|clip|rgb)$", re.IGNORECASE)


def without_media_field(stem: str) -> str:
    return _MEDIA_FIELD.sub("", stem)


class Sidecars:
    def __init__(
        self, tree: FileTree, text: TextReader, hints: Hints, suffix: str | None = None
    ) -> None:
        self._tree = tree
        self._text = text
        self._suffixes = (suffix,) if suffix else _SUFFIXES
        self._keys = (
            [cells.plain(hints.caption_column)] if hints.caption_column else CAPTION_COLUMNS
        )

    def names(self, name: str, stem: str | None = None) -> list[str]:
        """Returns the possible names of a file's caption file, in order of preference."""
        stem = stem or os.path.splitext(name)[0]
        starts = dict.fromkeys((name, stem, without_media_field(stem)))
        return [start + suffix for suffix in self._suffixes for start in starts]

    def find(self, media: Path) -> Path | None:
        return self._tree.child(media.parent, *self.names(media.name))

    def of_frames(self, folder: Path) -> Path | None:
        """The caption beside a folder of frames, or in it."""
        names = self.names(folder.name, folder.name)
        # Do not look above the dataset's root, where the files may be unrelated.
        beside = self._tree.child(folder.parent, *names) if folder != self._tree.root else None
        if beside and beside.suffix.lower() == ".json" and not self._has_caption(beside):
            beside = None  # For example, train.json beside train/ is a table, not a caption.
        return beside or self._tree.child(folder, f"{folder.name}.txt", "caption.txt", "prompt.txt")

    def any_under(self, folder: Path) -> bool:
        folders = (inner for inner in self._tree.folders if inner.is_relative_to(folder))
        files = (path for inner in folders for path in self._tree.files(inner, media=True))
        return any(map(self.find, files))

    def read(self, sidecar: Path, data: bytes | None = None) -> list[str]:
        """Returns the captions in a caption file. Raises UsageError if it cannot be read."""
        text = self._text.read(sidecar) if data is None else self._text.decode(sidecar, data)
        if sidecar.suffix.lower() != ".json":
            return [text]
        captions = []
        for value in json_values(sidecar, standard_json(sidecar, text)):
            if isinstance(value, dict):
                row = {cells.plain(key): cell for key, cell in value.items()}
                value = next(filter(cells.is_filled, map(row.get, self._keys)), None)
            elif not isinstance(value, str):  # Skip annotations such as boxes and key points.
                continue
            try:
                captions += cells.texts(value)
            except cells.CellError as error:
                raise UsageError(f"in {sidecar} {error}") from None
        return captions

    def _has_caption(self, sidecar: Path) -> bool:
        try:
            text = self._text.read(sidecar)
            values = json_values(sidecar, standard_json(sidecar, text))
            is_one_object = isinstance(next(values, None), dict) and next(values, None) is None
            return is_one_object and bool(self.read(sidecar))
        except UsageError:
            return False
