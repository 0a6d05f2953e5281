"""Opens tables in CSV and other delimited formats, JSON and JSON Lines."""

import csv
import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import ijson

from dsv.datasets import tables
from dsv.datasets.cells import plain
from dsv.datasets.dataset import Hints
from dsv.datasets.splits import split_labelled
from dsv.datasets.tables import NotATableError, Row, Table
from dsv.datasets.text_files import lines_of
from dsv.errors import UsageError
from dsv.media import MEDIA_SUFFIXES

JSON_SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
_SEPARATORS = ",;\t|"
_MAX_JSON_DEPTH = 64  # ijson's memory grows with the square of the depth.
_JSON_TOKEN = re.compile(
    r'"(?:[^"\\]++|\\.)*+"?|[][{}]|//[^\n]*|NaN|-?Infinity|,(?=\s*+[]}])', re.DOTALL
)
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}

_plain_key = lru_cache(maxsize=1024)(plain)


def open_delimited(path: Path, text: str, hints: Hints) -> Table:
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    title_lines, separator, header = _find_header(path, text, hints)
    tables.check_unique(path, header, hints)
    names = list(map(plain, header))

    def rows() -> Iterator[Row]:
        lines = islice(lines_of(text), title_lines + 1, None)
        # Without `strict`, one stray quotation mark would merge all the later rows into one cell.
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
            if tables.is_blank_or_header(cells, names):
                continue
            fault = None
            if "".join(cells[len(names) :]).strip():
                fault = (
                    f"line {line} of {path.name} has {len(cells)} cells and the header "
                    f"{len(names)}; put quotation marks around a caption that holds {separator!r}"
                )
            yield Row(f"line {line}", dict(zip(names, cells, strict=False)), fault)

    return Table(path, header, rows)


def _find_header(path: Path, text: str, hints: Hints) -> tuple[int, str, list[str]]:
    """The number of lines above the header, the separator, and the header's cells."""
    candidates = [
        (number, separator, next(csv.reader([line], delimiter=separator, skipinitialspace=True)))
        for number, line in enumerate(islice(lines_of(text), tables.MAX_TITLE_ROWS))
        for separator in _SEPARATORS
        if line.strip()
    ]
    if not candidates:
        raise UsageError(f"{path} is empty")
    if not hints.prompts_only:
        return max(candidates, key=lambda candidate: tables.likeness_to_header(candidate[2], hints))
    # A prompt such as "logo, text, neon" looks like a header, so the earliest likely line wins.
    number, separator, header = max(
        candidates, key=lambda c: (tables.likeness_to_header(c[2], hints)[1], -c[0], len(c[2]))
    )
    # A table with one column has no separator, so the commas in its prompts need no quotes.
    return number, separator if len(header) > 1 else "\0", header


def open_json(path: Path, text: str, hints: Hints) -> Table:
    data = standard_json(path, text)
    first = list(islice(json_values(path, data), 2))
    inner = None
    if len(first) == 1 and isinstance(only := first[0], dict):
        if any(Path(key.strip()).suffix.lower() in MEDIA_SUFFIXES for key in only):
            inner = [_keyed_row(file, value, hints) for file, value in only.items()]
        elif not tables.file_columns(only, hints):
            inner = _nested_rows(only)

    def objects() -> Iterator[Any]:
        for row in json_values(path, data) if inner is None else inner:
            yield {"text": row} if hints.prompts_only and isinstance(row, str) else row

    def rows() -> Iterator[Row]:
        for number, row in enumerate(objects(), 1):
            items = row.items() if isinstance(row, dict) else ()
            yield Row(f"row {number}", {_plain_key(name): cell for name, cell in items})

    names = dict.fromkeys(name for row in objects() if isinstance(row, dict) for name in row)
    if not names:
        raise NotATableError(f"{path} holds no rows: expected objects with a file and a caption")
    return Table(path, list(names), rows)


def _keyed_row(file: str, value: object, hints: Hints) -> dict[str, object]:
    cells = value if isinstance(value, dict) else {hints.caption_column or "caption": value}
    return cells | {hints.video_column or "file_name": file}


def _nested_rows(document: dict[str, Any]) -> list[Any]:
    """Returns the rows inside a JSON object that holds one list of rows, or one for each split."""
    lists = {key: value for key, value in document.items() if isinstance(value, list)}
    if len(lists) == 1:
        return next(iter(lists.values()))
    splits = [rows for key, rows in lists.items() if split_labelled(key)]
    columns = {name for rows in splits for row in rows[:1] if isinstance(row, dict) for name in row}
    return [
        {"split": key} | row
        for key, rows in lists.items()
        # Similar rows under an unknown key are kept, so that the user is told about them.
        if split_labelled(key) or (rows and isinstance(rows[0], dict) and set(rows[0]) == columns)
        for row in rows
        if isinstance(row, dict)
    ]


def standard_json(path: Path, text: str) -> bytes:
    """Converts loose JSON (NaN, comments, raw line breaks, trailing commas) to standard JSON."""
    depth = 0

    def rewrite(match: re.Match[str]) -> str:
        nonlocal depth
        token = match[0]
        if token[0] == '"':
            return token if token.isprintable() else token.translate(_ESCAPES)
        if token not in "[]{}":
            return "" if token[0] in ",/" else "null"
        if (depth := depth + (1 if token in "[{" else -1)) > _MAX_JSON_DEPTH:
            raise UsageError(f"{path} is not valid JSON: it is over {_MAX_JSON_DEPTH} levels deep")
        return token

    return _JSON_TOKEN.sub(rewrite, text).strip().encode()


def json_values(path: Path, data: bytes) -> Iterator[Any]:
    """Yields the elements of a JSON list, or the values of JSON Lines, whatever the suffix."""
    count = 0
    try:
        prefix = "item" if data.startswith(b"[") else ""
        for value in ijson.items(data, prefix, multiple_values=True) if data else ():
            count += 1
            yield value
    except (ijson.JSONError, ValueError, ArithmeticError) as error:
        cause = " ".join(str(error).partition("(right here)")[0].split())
        raise UsageError(f"{path} is not valid JSON, in row {count + 1}: {cause}") from error
