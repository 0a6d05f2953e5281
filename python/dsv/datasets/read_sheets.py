"""A program that reads one spreadsheet, and writes its visible sheets to stdout as a pickle.

The spreadsheet library allocates every cell up to the farthest used one, and aborts if memory runs
out. So it runs in this separate process, with limits on memory and CPU time. The program imports
nothing from this package, in order to start quickly.
"""

import pickle
import resource
import sys
import zipfile

MAX_UNPACKED_BYTES = 256 << 20
MAX_MEMORY_BYTES = 1 << 30
MAX_CPU_SECONDS = 120
MAX_CELLS = 20_000_000
EXIT_UNREADABLE = 3
EXIT_TOO_LARGE = 4


def _limit(kind: int, most: int) -> None:
    _, hard = resource.getrlimit(kind)
    resource.setrlimit(kind, (most if hard == resource.RLIM_INFINITY else min(most, hard), hard))


def _read(path: str) -> dict[str, object]:
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            cells = (entry for entry in archive.infolist() if "/media/" not in entry.filename)
            if sum(entry.file_size for entry in cells) > MAX_UNPACKED_BYTES:
                raise MemoryError
    sheets: dict[str, object] = {}
    with CalamineWorkbook.from_path(path) as book:
        for name in (s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible):
            sheet = book.get_sheet_by_name(name)
            last_row, last_column = sheet.end or (0, 0)
            if (last_row + 1) * (last_column + 1) > MAX_CELLS:
                raise MemoryError
            sheets[name] = sheet.to_python(False)
    return sheets


def main(path: str) -> int:
    from python_calamine import CalamineError

    _limit(resource.RLIMIT_AS, MAX_MEMORY_BYTES)
    _limit(resource.RLIMIT_CPU, MAX_CPU_SECONDS)
    _limit(resource.RLIMIT_CORE, 0)
    try:
        pickle.dump(_read(path), sys.stdout.buffer)
    except (CalamineError, OSError, zipfile.BadZipFile) as error:
        print(error, file=sys.stderr)
        return EXIT_TOO_LARGE if "limit exceeded" in str(error) else EXIT_UNREADABLE
    except MemoryError:
        return EXIT_TOO_LARGE
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
