"""Opens Parquet files and spreadsheets. Their slow libraries are imported only when needed."""

import hashlib
import io
import pickle
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

from dsv.datasets import read_sheets, tables
from dsv.datasets.cells import plain
from dsv.datasets.dataset import Hints
from dsv.datasets.splits import split_labelled
from dsv.datasets.tables import Embedded, Row, Table
from dsv.errors import UsageError
from dsv.media import MEDIA_SUFFIXES
from dsv.media.lfs import LFS_ADVICE, is_lfs_pointer

SPREADSHEET_SUFFIXES = frozenset({".ods", ".xls", ".xlsb", ".xlsm", ".xlsx"})
_ROWS_AT_ONCE = 64  # Batches are small because a cell may hold a whole video.


@dataclass(frozen=True)
class ParquetCell:
    """A video or image whose bytes are stored in a cell of a Parquet table."""

    table: Path
    column: str
    group: int
    row: int
    suffix: str
    digest: str

    def stamp(self) -> object:
        return self.digest

    def open(self) -> BinaryIO:
        cell = _column(self.table, self.column, self.group)[self.row].as_py()
        return io.BytesIO(_bytes_in(cell) or b"")


@lru_cache(maxsize=2)
def _column(table: Path, name: str, group: int) -> Any:  # noqa: ANN401 (pyarrow is untyped)
    from pyarrow.parquet import ParquetFile

    with table.open("rb") as file:
        return ParquetFile(file).read_row_group(group, [name])[name]


def _bytes_in(cell: object) -> bytes | None:
    data = cell.get("bytes") if isinstance(cell, dict) else cell
    return data if isinstance(data, bytes) else None


def open_parquet(path: Path, hints: Hints) -> Table:
    from pyarrow import ArrowException
    from pyarrow.parquet import ParquetFile

    try:
        names = ParquetFile(path).schema_arrow.names
    except (ArrowException, OSError) as error:
        raise _unreadable(path, error) from error
    wanted = tables.file_columns(names, hints)
    file_names = [name for name in names if plain(name) in wanted]

    def stored_rows() -> Iterator[tuple[int, int, dict[str, Any]]]:
        try:
            file = ParquetFile(path)
            for group in range(file.num_row_groups):
                batches = file.iter_batches(_ROWS_AT_ONCE, [group], use_threads=False)
                rows = (row for batch in batches for row in batch.to_pylist())
                yield from ((group, place, row) for place, row in enumerate(rows))
        except (ArrowException, OSError) as error:
            raise _unreadable(path, error) from error

    def rows() -> Iterator[Row]:
        for number, (group, place, row) in enumerate(stored_rows(), 1):
            for name in file_names:
                if data := _bytes_in(cell := row[name]):
                    own = (cell.get("path") if isinstance(cell, dict) else None) or ""
                    suffix = Path(own).suffix.lower()
                    if suffix not in MEDIA_SUFFIXES:  # Decoders detect the format from the bytes.
                        suffix = ".png" if "image" in plain(name) else ".mp4"
                    digest = hashlib.sha256(data).hexdigest()
                    stored = ParquetCell(path, name, group, place, suffix, digest)
                    row[name] = Embedded(f"row {number} {Path(own).name}".strip(), stored)
            yield Row(f"row {number}", {plain(name): cell for name, cell in row.items()})

    return Table(path, names, rows)


def open_sheets(path: Path, hints: Hints) -> list[Table]:
    """Returns each visible sheet that names files.

    If no sheet names files, this returns those with captions, or else the first sheet, so that the
    error can list its columns.
    """
    # -P keeps this package's folder off the program's import path.
    done = subprocess.run([sys.executable, "-P", read_sheets.__file__, path], capture_output=True)
    if done.returncode == read_sheets.EXIT_TOO_LARGE or done.returncode < 0:
        raise UsageError(
            f"{path} is too large a spreadsheet; allowed: {read_sheets.MAX_CELLS:,} cells up to a "
            f"sheet's farthest one, {read_sheets.MAX_UNPACKED_BYTES >> 20} MiB unpacked, and "
            f"{read_sheets.MAX_MEMORY_BYTES >> 30} GiB of memory and "
            f"{read_sheets.MAX_CPU_SECONDS} s to read it. Delete stray cells, or save it as CSV"
        )
    if done.returncode:
        raise _unreadable(path, done.stderr.decode(errors="replace").strip().rpartition("\n")[2])
    sheets = pickle.loads(done.stdout)
    found = [_sheet_table(path, name, list(rows), hints) for name, rows in sheets.items() if rows]
    if not found:
        raise UsageError(f"{path} is empty")
    listing = [table for table in found if tables.file_columns(table.names, hints)]
    for table in listing:
        tables.check_unique(path, table.names, hints)
    captioned = [table for table in found if tables.likeness_to_header(table.names, hints)[1]]
    return listing or captioned or found[:1]


def _sheet_table(path: Path, sheet: str, cells: list[list[Any]], hints: Hints) -> Table:
    heads = [list(map(str, row)) for row in cells[: tables.MAX_TITLE_ROWS]]
    header = max(heads, key=lambda row: tables.likeness_to_header(row, hints))
    names, first = list(map(plain, header)), heads.index(header) + 1
    given = {"split": sheet} if split_labelled(sheet) else {}

    def rows() -> Iterator[Row]:
        for number, row in enumerate(cells[first:], first + 1):
            if not tables.is_blank_or_header(row, names):
                yield Row(f"row {number} of {sheet}", given | dict(zip(names, row, strict=False)))

    return Table(path, header, rows)


def _unreadable(path: Path, error: object) -> UsageError:
    if path.is_file() and is_lfs_pointer(path):
        return UsageError(f"{path} {LFS_ADVICE}")
    return UsageError(f"{path} cannot be read as a table: {error}")
