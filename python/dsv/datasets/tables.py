"""Reads the tables that pair files with captions: CSV and its kin, JSON and JSON Lines."""

import csv
import io
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from dsv.datasets.dataset import Entry, Hints
from dsv.errors import UsageError
from dsv.media import MEDIA_SUFFIXES

JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
BINARY_SUFFIXES = frozenset({".arrow", ".numbers", ".ods", ".parquet", ".xls", ".xlsx"})
TABLE_SUFFIXES = frozenset({".csv", ".tsv"}) | JSON_SUFFIXES | BINARY_SUFFIXES

# Names as `_plain` leaves them. A row's file is in the first of these that it fills.
_FILE_COLUMNS = (
    *("filename", "video", "videopath", "filepath", "path", "file"),
    *("imagepath", "image", "videoid"),
)
_CAPTION_COLUMNS = ("caption", "captions", "cap", "prompt", "text")
_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
_WHOLE_NUMBER = re.compile(r"^(\d+)\.0+$")  # An id that went through a column of floats.
_SPACE = re.compile(r"\s*")


class NotATableError(UsageError):
    """The file is sound, but is no list of rows."""


class _Columns(NamedTuple):
    files: list[str]
    caption: str | None


def read_table(path: Path, text: str, hints: Hints) -> list[Entry]:
    """Raises UsageError if the table is malformed, or its columns cannot be told."""
    if path.suffix.lower() in JSON_SUFFIXES:
        return _read_json(path, text, hints)
    return list(_read_delimited(path, text, hints))


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _file_columns(names: Iterable[str], hints: Hints) -> list[str]:
    present = set(map(_plain, names))
    wanted = [_plain(hints.video_column)] if hints.video_column else _FILE_COLUMNS
    return [name for name in wanted if name in present]


def _choose_columns(path: Path, names: list[str], hints: Hints) -> _Columns:
    found = f"its columns are {', '.join(repr(name) for name in names if name.strip())}"
    files = _file_columns(names, hints)
    if not files:
        wanted = f"called {hints.video_column!r}" if hints.video_column else "of file names"
        raise UsageError(f"{path} has no column {wanted}; {found}; name one with --video-column")

    known = [_plain(hints.caption_column)] if hints.caption_column else _CAPTION_COLUMNS
    captions = [name for name in names if _plain(name) in known]
    if not captions and not hints.caption_column:
        if "videoid" in files:  # WebVid
            captions = [name for name in names if _plain(name) == "name"]
        if all(_plain(name) in (*files, "") for name in names):
            return _Columns(files, None)
    if len(set(captions)) > 1:
        raise UsageError(
            f"{path} has captions in {' and '.join(map(repr, captions))}; "
            "choose one with --caption-column"
        )
    if not captions:
        wanted = f"called {hints.caption_column!r}" if hints.caption_column else "of captions"
        raise UsageError(f"{path} has no column {wanted}; {found}; name one with --caption-column")
    return _Columns(files, _plain(captions[0]))


def _entry(row: Mapping[str, Any], columns: _Columns, place: str) -> Entry:
    cells = [row.get(column) for column in columns.files]
    names = [str(cell).strip() for cell in cells if _is_filled(cell)]
    file = next(filter(None, names), None)
    if file is None:
        return Entry(place, None, "the row names no file")
    file = _WHOLE_NUMBER.sub(r"\1", file)
    return _captioned(file, row.get(columns.caption)) if columns.caption else Entry(file, None)


def _captioned(file: str, cell: object) -> Entry:
    captions = cell if isinstance(cell, list) else [cell]
    if any(isinstance(caption, dict | list) for caption in captions):
        return Entry(file, None, "its caption is neither text nor a list of texts")
    return Entry(file, [str(text) for text in captions if _is_filled(text)])


def _is_filled(cell: object) -> bool:
    # pandas writes a missing value as NaN.
    return cell is not None and not (isinstance(cell, float) and math.isnan(cell))


def _read_delimited(path: Path, text: str, hints: Hints) -> Iterator[Entry]:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    title_lines, separator, header = _find_header(path, text, hints)
    columns = _choose_columns(path, header, hints)
    names = list(map(_plain, header))
    for name in (columns.files[0], columns.caption):
        if name and names.count(name) > 1:
            raise UsageError(f"{path} has two columns called {name!r}; rename one")

    lines = islice(io.StringIO(text), title_lines + 1, None)
    # Leniency would let one stray quotation mark swallow the rows after it.
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        line = title_lines + reader.line_num + 2
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise UsageError(
                f"{path}, line {line}: a quotation mark is out of place ({error}); "
                'inside a quoted cell, write it as ""'
            ) from error
        if cells is None:
            return
        if not "".join(cells).strip() or list(map(_plain, cells)) == names:
            continue
        entry = _entry(dict(zip(names, cells, strict=False)), columns, f"{path.name}, line {line}")
        if "".join(cells[len(names) :]).strip():
            entry = entry._replace(
                fault=f"line {line} of {path.name} has {len(cells)} cells and the header "
                f"{len(names)}; put quotation marks around a caption that holds {separator!r}"
            )
        yield entry


def _find_header(path: Path, text: str, hints: Hints) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the separator, and the header's cells."""
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(islice(io.StringIO(text), _MAX_TITLE_LINES))
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise UsageError(f"{path} is empty")

    def likeness(candidate: tuple[int, str, list[str]]) -> tuple[bool, bool, int]:
        names = [name for name in map(_plain, candidate[2]) if name]
        has_files = bool(_file_columns(names, hints))
        captions = {*_CAPTION_COLUMNS, _plain(hints.caption_column or "name")}
        return has_files, not captions.isdisjoint(names), len(names)

    return max(candidates, key=likeness)


def _read_json(path: Path, text: str, hints: Hints) -> list[Entry]:
    values = list(_json_values(path, text))
    if len(values) == 1 and isinstance(values[0], dict):
        only = values[0]
        if any(Path(key.strip()).suffix.lower() in MEDIA_SUFFIXES for key in only):
            return [_captioned(file.strip(), cell) for file, cell in only.items()]
        if not _file_columns(only, hints):
            # A list of rows under some key, beside facts about the dataset.
            values = [value for value in only.values() if isinstance(value, list)]
    rows = values[0] if len(values) == 1 and isinstance(values[0], list) else values
    names = dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row)
    if not names:
        raise NotATableError(f"{path} holds no rows: expected objects with a file and a caption")

    columns = _choose_columns(path, list(names), hints)
    return [
        _entry(
            {_plain(name): cell for name, cell in row.items()} if isinstance(row, dict) else {},
            columns,
            f"{path.name}, row {number}",
        )
        for number, row in enumerate(rows, 1)
    ]


def _json_values(path: Path, text: str) -> Iterator[Any]:
    """One value after another, so that JSON and JSON Lines may each bear the other's suffix."""
    decoder = json.JSONDecoder(strict=False)
    position = 0
    while (space := _SPACE.match(text, position)) and space.end() < len(text):
        try:
            value, position = decoder.raw_decode(text, space.end())
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON: {error}") from error
        yield value
