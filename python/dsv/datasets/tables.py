"""Turns the rows of a table, in whichever format, into files with their captions."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from dsv.datasets import cells
from dsv.datasets.cells import CellError, is_filled, plain, unquoted
from dsv.datasets.dataset import MAX_REPEATS, Entry, Hints, Split
from dsv.datasets.segments import Cells, crop_of, time_columns
from dsv.datasets.splits import split_labelled
from dsv.errors import UsageError
from dsv.media.storage import StoredFile

# Column names, normalised by `plain`. A row's file is in the first of these that is not empty.
_FILE_COLUMNS = (
    *("filename", "video", "videopath", "filepath", "path", "file"),
    *("imagepath", "image", "mediapath", "videoid"),
)
CAPTION_COLUMNS = ("caption", "captions", "cap", "prompt", "text")
_MASK_COLUMNS = ("mask", "maskpath", "maskfile", "maskfilename")
_REPEAT_COLUMNS = ("repeats", "numrepeats")
MAX_TITLE_ROWS = 50
_ROWS_TRIED = 200
NAMES_NO_FILE = "the row names no file"
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0+$")  # An integer id that was saved as a float.


class NotATableError(UsageError):
    """The file is valid, but does not hold a list of rows."""


class Row(NamedTuple):
    place: str  # Such as "line 5".
    cells: Cells  # The keys are the columns' names, after `plain`.
    fault: str | None = None


class Table(NamedTuple):
    path: Path
    names: list[str]
    rows: Callable[[], Iterator[Row]]  # Each call starts from the first row.


class Embedded(NamedTuple):
    """A cell that holds a file's bytes."""

    name: str
    file: StoredFile


def file_columns(names: Iterable[str], hints: Hints) -> list[str]:
    present = set(map(plain, names))
    wanted = [plain(hints.video_column)] if hints.video_column else _FILE_COLUMNS
    return [name for name in wanted if name in present and not hints.prompts_only]


def _caption_columns(hints: Hints) -> tuple[str, ...]:
    return (*CAPTION_COLUMNS, "prompts") if hints.prompts_only else CAPTION_COLUMNS


def likeness_to_header(row: Sequence[str], hints: Hints) -> tuple[bool, bool, int]:
    """Scores how much a row looks like the header, as opposed to a title above the header."""
    names = [name for name in map(plain, row) if name]
    captions = {*_caption_columns(hints), plain(hints.caption_column or "name")}
    return bool(file_columns(names, hints)), not captions.isdisjoint(names), len(names)


def is_blank_or_header(row: Sequence[object], names: list[str]) -> bool:
    if not any(map(is_filled, row)):
        return True
    return plain(str(row[0])) == names[0] and [plain(str(cell)) for cell in row] == names


def read_entries(table: Table, hints: Hints) -> Iterator[Entry]:
    """Returns a table's entries. Raises UsageError if it is malformed or has unclear columns."""
    reader = _RowReader(table, hints)
    return chain.from_iterable(map(reader.entries, table.rows()))


def better_file_column(table: Table, hints: Hints, exists: Callable[[str], bool]) -> str | None:
    """Returns a column whose first rows name more existing files than the chosen column's do."""
    rows = [row.cells for row in islice(table.rows(), _ROWS_TRIED)]

    def count_files(names: Sequence[str]) -> int:
        written = (_first(row, names) for row in rows)
        return sum(map(exists, {_file_name(cell) for cell in written if cell is not None}))

    others = [name for name in table.names if not re.search("mask|ref|cond|control", plain(name))]
    counts = {name: count_files([plain(name)]) for name in others}
    best = max(counts, key=counts.__getitem__, default=None)
    return best if best and counts[best] > count_files(file_columns(table.names, hints)) else None


class _RowReader:
    def __init__(self, table: Table, hints: Hints) -> None:
        def rows() -> Iterator[Cells]:
            return (row.cells for row in table.rows())

        self._path = table.path
        self._whole_files = hints.whole_files
        self._ignore_splits = hints.ignore_splits
        self._files, self._caption = _choose_columns(table.path, table.names, hints)
        names = list(map(plain, table.names))
        self._times = (
            None if hints.whole_files else time_columns(table.path, names, rows, hints.time_unit)
        )
        # Quotation marks around every caption are taken to be formatting, and are removed.
        captions = (str(cell) for row in rows() if is_filled(cell := row.get(self._caption or "")))
        self._all_quoted = all(re.fullmatch(r'\s*"[^"]*"\s*', caption) for caption in captions)

    def entries(self, row: Row) -> list[Entry]:
        """Returns one entry for each time range in the row, or one for the whole file."""
        place = f"{self._path.name}, {row.place}"
        cell = _first(row.cells, self._files) if self._files else place
        if cell is None:
            return [Entry(place, None, row.fault or NAMES_NO_FILE)]
        entry = Entry(_file_name(cell), None, row.fault)
        if isinstance(cell, Embedded):
            entry = entry._replace(media=cell.file)
        if row.fault:
            return [entry]
        try:
            whole = self._fill(entry, row.cells)
            return self._cut(whole, row.cells, quoted=unquoted(str(cell)) is not None)
        except CellError as error:
            return [entry._replace(fault=f"its {error} ({place})")]

    def _cut(self, entry: Entry, row: Cells, quoted: bool) -> list[Entry]:
        segments = self._times.segments(row) if self._times else [None]
        entries = [entry._replace(segment=segment) for segment in segments]
        if not self._caption:
            return entries
        cell = row.get(self._caption)
        if isinstance(cell, str) and (quoted or self._all_quoted):
            cell = cell if (inner := unquoted(cell)) is None else inner
        captions = cells.listed(cell) if len(entries) > 1 else None
        if captions is None:
            return [captioned(part, cell) for part in entries]
        if len(captions) != len(entries):
            raise CellError(f"row lists {len(entries)} segments but {len(captions)} captions")
        return list(map(captioned, entries, captions))

    def _fill(self, entry: Entry, row: Cells) -> Entry:
        if not self._whole_files:
            entry = entry._replace(crop=crop_of(row))
        if (mask := _first(row, _MASK_COLUMNS)) is not None:
            entry = entry._replace(mask=_file_name(mask))
        if (repeats := _first(row, _REPEAT_COLUMNS)) is not None:
            entry = entry._replace(repeats=read_repeats(repeats))
        if not self._ignore_splits and is_filled(split := row.get("split")):
            entry = entry._replace(split=_read_split(split))
        return entry


def captioned(entry: Entry, cell: object) -> Entry:
    try:
        return entry._replace(captions=cells.texts(cell))
    except CellError as error:
        return entry._replace(fault=f"its caption {error}")


def read_repeats(cell: object) -> int:
    try:
        if (repeats := cells.count(cell)) <= MAX_REPEATS:
            return repeats
    except CellError:
        pass
    raise CellError(f"number of repeats is {cell!r}; allowed: a whole number up to {MAX_REPEATS}")


def _read_split(cell: object) -> Split:
    if split := split_labelled(str(cell)):
        return split
    # An unknown label may mean "held out", so it is not safe to assume that it means training.
    raise CellError(
        f"split is {cell!r}; allowed: train, validation, test, or any with --ignore-splits"
    )


def _first(row: Cells, names: Sequence[str]) -> object | None:
    return next(filter(is_filled, map(row.get, names)), None)


def _file_name(cell: object) -> str:
    if isinstance(cell, Embedded):
        return cell.name
    # Hugging Face's tables hold a file as {"path": ..., "bytes": ...}.
    written = cells.text(cell.get("path") if isinstance(cell, dict) else cell).strip()
    return _WHOLE_NUMBER.sub(r"\1", (unquoted(written) or written).strip())


def _choose_columns(path: Path, names: list[str], hints: Hints) -> tuple[list[str], str | None]:
    found = f"its columns are {', '.join(repr(name) for name in names if name.strip())}"
    files = file_columns(names, hints)
    if not files and not hints.prompts_only:
        wanted = f"called {hints.video_column!r}" if hints.video_column else "of file names"
        raise UsageError(f"{path} has no column {wanted}; {found}; name one with --video-column")

    known = [plain(hints.caption_column)] if hints.caption_column else _caption_columns(hints)
    captions = [name for name in names if plain(name) in known]
    if not captions and not hints.caption_column:
        if "videoid" in files:  # WebVid
            captions = [name for name in names if plain(name) == "name"]
        if files and all(plain(name) in (*files, *_MASK_COLUMNS, "split", "") for name in names):
            return files, None
    if len(set(captions)) > 1:
        raise UsageError(
            f"{path} has captions in {' and '.join(map(repr, captions))}; "
            "choose one with --caption-column"
        )
    if not captions:
        wanted = f"called {hints.caption_column!r}" if hints.caption_column else "of captions"
        raise UsageError(f"{path} has no column {wanted}; {found}; name one with --caption-column")
    return files, plain(captions[0])


def check_unique(path: Path, header: list[str], hints: Hints) -> None:
    """Refuses a table in which the column of files or of captions appears twice."""
    files, caption = _choose_columns(path, header, hints)
    for name in (*files[:1], caption):
        if name and list(map(plain, header)).count(name) > 1:
            raise UsageError(f"{path} has two columns called {name!r}; rename one")
