"""Finds and reads a folder's indexes: the tables, or pair of lists, that name its files."""

import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dsv.datasets import splits
from dsv.datasets.binary_tables import SPREADSHEET_SUFFIXES, open_parquet, open_sheets
from dsv.datasets.dataset import Entry, Hints, Split
from dsv.datasets.file_tree import FileTree, fold
from dsv.datasets.sidecars import Sidecars
from dsv.datasets.tables import (
    NAMES_NO_FILE,
    NotATableError,
    Table,
    better_file_column,
    read_entries,
)
from dsv.datasets.text_files import TextReader
from dsv.datasets.text_tables import JSON_SUFFIXES, open_delimited, open_json
from dsv.errors import UsageError
from dsv.spool import DiskList

_UNREAD_SUFFIXES = frozenset({".arrow", ".numbers"})
TABLE_SUFFIXES = (
    {".csv", ".tsv", ".parquet"} | JSON_SUFFIXES | SPREADSHEET_SUFFIXES | _UNREAD_SUFFIXES
)
FILE_LISTS = ("videos.txt", "video.txt", "images.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
MERGE_LIST = "merge.txt"
CAPTION_MAP = "captions.json"
# The usual names of an index. If a folder has several, only the first in this order is read.
_KNOWN_NAMES = (
    *("videos2caption.json", MERGE_LIST),
    *(f"metadata.{suffix}" for suffix in ("csv", "tsv", "jsonl", "json", "parquet", "xlsx")),
    *(CAPTION_MAP, *FILE_LISTS),
)
_PROMPTS_NAME = re.compile(r"(?<![a-z])(samples?|sampling|inference)(?![a-z])")


class Index(NamedTuple):
    path: Path
    split: Split | None = None


class IndexReader:
    """Reads indexes. `doubts` holds the errors of files that only look like indexes."""

    def __init__(self, tree: FileTree, text: TextReader, sidecars: Sidecars, hints: Hints) -> None:
        self._tree = tree
        self._text = text
        self._sidecars = sidecars
        self._hints = hints
        self._entries: dict[Path, DiskList[Entry]] = {}
        self.doubts: dict[Path, UsageError] = {}
        self.prompt_files: list[Path] = []

    def find(self, folder: Path) -> list[Index]:
        """Returns the files of a folder's index, with the training split first."""
        # video.txt beside video.mp4 is a caption, and 000.parquet beside 000.tar is a shard's
        # metadata. Neither is an index.
        others = {
            fold(path.name): path
            for path in self._tree.unpaired_files(folder)
            if (path.suffix.lower() in TABLE_SUFFIXES or fold(path.name) in _KNOWN_NAMES)
            and not self._tree.child(folder, f"{path.stem}.tar")
            and not fold(path.name).endswith(".info.json")
        }
        if not self._tree.child(folder, *_CAPTION_LISTS):
            others.pop("images.txt", None)  # COLMAP and other tools use this name for other data.
        for name in _KNOWN_NAMES:
            if known := others.pop(name, None):
                try:
                    self.entries(known)
                except NotATableError as error:
                    self.doubts[known] = error
                    continue
                self.prompt_files += filter(_may_hold_prompts, others.values())
                return [Index(known)]

        tables = []
        for path in others.values():
            try:
                self.entries(path)
                tables.append(path)
            except NotATableError:
                continue
            except UsageError as error:
                self.doubts[path] = error
        return self._choose(folder, tables)

    def _choose(self, folder: Path, tables: list[Path]) -> list[Index]:
        given = splits.splits_among(path.stem for path in tables)
        has_training = any(splits.split_in(path.stem) == "train" for path in tables)
        for path in list(filter(_may_hold_prompts, tables)):
            is_split = has_training and path.stem in given
            has_rivals = len(tables) > 1 or self._sidecars.any_under(folder)
            names_no_file = any(entry.fault == NAMES_NO_FILE for entry in self.entries(path))
            if (names_no_file and path.suffix.lower() == ".json") or (has_rivals and not is_split):
                tables.remove(path)
                self.prompt_files.append(path)
        families = {splits.family(path.stem) + path.suffix.lower() for path in tables}
        are_parts = all(path.stem in given or _is_shard(path) for path in tables)
        if len(tables) > 1 and (len(families) > 1 or not are_parts):
            names = " and ".join(self._tree.name(path) for path in tables[:3])
            raise UsageError(f"{names} each list clips; give one of them in place of the folder")
        indexes = [
            Index(path, given.get(path.stem) if len(tables) > 1 else None) for path in tables
        ]
        return sorted(indexes, key=lambda index: index.split != "train")

    def entries(self, path: Path) -> DiskList[Entry]:
        """Returns an index's rows. Raises UsageError if it is malformed or has unclear columns."""
        if path not in self._entries:
            if fold(path.name) in FILE_LISTS:
                self._entries[path] = DiskList(self._parallel_lists(path))
            elif fold(path.name) == MERGE_LIST:
                self._entries[path] = DiskList(self._merged_tables(path))
            else:
                self._entries[path] = DiskList(self._table(path))
        return self._entries[path]

    def better_file_column(self, path: Path, exists: Callable[[str], bool]) -> str | None:
        """Returns another column of the table, if that column names more existing files."""
        is_list = fold(path.name) in (*FILE_LISTS, MERGE_LIST)
        tables = [] if is_list else open_tables(path, self._text, self._hints)
        return next(
            filter(None, (better_file_column(t, self._hints, exists) for t in tables)), None
        )

    def _table(self, path: Path) -> Iterator[Entry]:
        for table in open_tables(path, self._text, self._hints):
            yield from read_entries(table, self._hints)

    def _lines(self, path: Path) -> list[str]:
        return [line.strip() for line in self._text.read(path).removesuffix("\n").split("\n")]

    def _parallel_lists(self, path: Path) -> list[Entry]:
        # "Copy as path" in Windows Explorer adds quotation marks.
        files = [line.strip('"') for line in self._lines(path)]
        named = list(filter(None, files))
        partner = self._tree.child(path.parent, *_CAPTION_LISTS)
        if partner is None:
            return [Entry(file, None) for file in named]

        captions = self._lines(partner)
        written = list(filter(None, captions))
        if len(written) == len(named):
            return [Entry(file, [text]) for file, text in zip(named, written, strict=True)]
        # The counts differ, so a blank line must mean a missing caption. Match the files by line.
        pairs = [(file, text) for file, text in zip(files, captions, strict=False) if file]
        if len(pairs) != len(named) or sum(bool(text) for _, text in pairs) != len(written):
            raise UsageError(
                f"{path} names {len(named)} files but {partner.name} has {len(written)} captions; "
                "they must match line by line, with a blank line for a missing caption"
            )
        return [Entry(file, [text]) for file, text in pairs]

    def _merged_tables(self, path: Path) -> Iterator[Entry]:
        for line in filter(None, self._lines(path)):
            folder, _, table = (part.strip().replace("\\", "/") for part in line.rpartition(","))
            # The paths are often those of the machine that wrote the list.
            exact = path.parent / table
            found = exact if os.path.isfile(exact) else self._tree.child(path.parent, exact.name)
            if not folder or found is None:
                raise UsageError(f"{path} has the line {line!r}; expected FOLDER,EXISTING_JSON")
            prefix = f"{folder}/" if (path.parent / folder).is_dir() else ""
            yield from (entry._replace(file=prefix + entry.file) for entry in self._table(found))


def open_tables(path: Path, text: TextReader, hints: Hints) -> list[Table]:
    suffix = path.suffix.lower()
    if suffix in _UNREAD_SUFFIXES:
        raise UsageError(f"{path} cannot be read; save it as CSV, Parquet or Excel")
    if suffix in SPREADSHEET_SUFFIXES:
        return open_sheets(path, hints)
    if suffix == ".parquet":
        return [open_parquet(path, hints)]
    opener = open_json if suffix in JSON_SUFFIXES else open_delimited
    return [opener(path, text.read(path), hints)]


def _may_hold_prompts(path: Path) -> bool:
    """Returns whether the name suggests a table of sampling prompts, and not of training data."""
    return splits.split_in(path.stem) == "validation" or bool(_PROMPTS_NAME.search(fold(path.stem)))


def _is_shard(path: Path) -> bool:
    return bool(re.search(r"(?<![a-z\d])\d{5}(?!\d)|(part|shard)\W?_?\d", fold(path.stem)))
