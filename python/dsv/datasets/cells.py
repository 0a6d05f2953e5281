"""Reads the values in a table's cells, as spreadsheets, pandas and people write them."""

import ast
import datetime
import json
import math
import re
import unicodedata
import warnings
from decimal import Decimal

_QUOTED = re.compile(r"""\s*(?:"(.*)"|'(.*)'|\u201c(.*)\u201d)\s*""", re.DOTALL)
_STRING = r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
# NumPy prints an array without commas.
_LIST_OF_STRINGS = re.compile(
    rf"\s*(?:\[\s*(?:{_STRING}\s*,?\s*)*+\]|\((?:{_STRING},\s*)+{_STRING}?\))\s*"
)
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):(\d+(?:[.,]\d+)?)")
_GROUPED = re.compile(
    r"(?P<whole>[1-9]\d{0,2}(?P<mark>[,.' ])\d{3}(?:(?P=mark)\d{3})*)(?P<fraction>[.,]\d+)?"
)


class CellError(ValueError):
    """A bad cell. The message follows "its" and a column's name, as in "is not a number"."""


def plain(name: str) -> str:
    """A column's name without case, spaces or punctuation."""
    return "".join(filter(str.isalnum, name.casefold()))


def is_filled(cell: object) -> bool:
    # pandas writes a missing value as NaN.
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return False
    return not isinstance(cell, str) or bool(cell.strip())


def unquoted(text: str) -> str | None:
    """Returns `text` without its enclosing quotation marks, or None if it has none."""
    match = _QUOTED.fullmatch(text)
    return match[match.lastindex or 0] if match else None


def listed(cell: object) -> list[object] | None:
    """The cell's list of texts, blank ones included, or None if it holds no list."""
    if isinstance(cell, str) and _LIST_OF_STRINGS.fullmatch(cell):
        return [_literal(string) for string in re.findall(_STRING, cell)]
    return cell if isinstance(cell, list) else None


def texts(cell: object) -> list[str]:
    """Returns the texts in a cell, which holds either one text or a list of them."""
    if (items := listed(cell)) is None:
        items = [cell]
    if any(isinstance(item, dict | list | bytes) for item in items):
        raise CellError("is neither text nor a list of texts")
    return [text(item) for item in items if is_filled(item)]


def text(cell: object) -> str:
    # A spreadsheet stores every number as a float, and ijson reads 3.0 as a Decimal.
    cell = float(cell) if isinstance(cell, Decimal) else cell
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def structure(cell: object) -> object:
    """Parses a list or a mapping that a cell holds as text. Other cells are returned unchanged."""
    if not isinstance(cell, str) or not cell.strip().startswith(("[", "(", "{")):
        return cell
    value = _literal(re.sub(r"(?<=[\d.'\]])\s+(?=[\d'\[])", ", ", cell.strip()))
    return list(value) if isinstance(value, tuple) else value


def is_clearly_seconds(cell: object) -> bool:
    if isinstance(cell, datetime.time | datetime.timedelta):
        return True
    return ":" in str(cell) or bool(re.search(r"[.,]\d*[1-9]|\ds$", str(cell)))


def number(cell: object) -> float:
    """Reads a number of 0 or more. Refuses "1,234", whose comma could be a decimal point."""
    written = _typed(cell)
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", written):
        raise CellError(f"is {written!r}, whose comma may or may not be a decimal point")
    if (grouped := _GROUPED.fullmatch(written)) and not re.fullmatch(r"\d+\.\d+", written):
        written = re.sub(r"\D", "", grouped["whole"]) + (grouped["fraction"] or "")
    try:
        value = float(written.replace(",", "."))
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise CellError(f"is {written!r}; allowed: a number, 0 or more")
    return value


def count(cell: object) -> int:
    written = _typed(cell)
    if (
        isinstance(cell, str)
        and (grouped := _GROUPED.fullmatch(written))
        and not grouped["fraction"]
    ):
        if re.fullmatch(r"\d+\.000", written):
            raise CellError(f"is {written!r}, whose point may or may not mark thousands")
        return int(re.sub(r"\D", "", written))
    value = number(cell)
    if not value.is_integer():
        raise CellError(f"is {written!r}; allowed: a whole number")
    return int(value)


def seconds(cell: object) -> float:
    """Reads a number of seconds, or a time such as 1:02:03.5."""
    if isinstance(cell, datetime.timedelta):
        return cell.total_seconds()
    written = _typed(cell)
    if clock := _CLOCK.fullmatch(written):
        return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
    return number(re.sub(r"(?<=\d) ?s$", "", written))


def _typed(cell: object) -> str:
    """Returns the cell's text without quotation marks, and with ASCII digits and spaces."""
    return unicodedata.normalize("NFKC", unquoted(str(cell)) or str(cell)).strip()


def _literal(written: str) -> object:
    """Parses JSON, or else a value as Python prints it."""
    try:
        return json.loads(written, strict=False)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):  # Python warns of unknown escapes.
            return ast.literal_eval(written)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise CellError(f"holds {written[:60]!r}, which cannot be read") from None
