"""Reads from a table's row which part of its file is meant."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from dsv.datasets import cells
from dsv.datasets.cells import CellError
from dsv.errors import UsageError
from dsv.media import Box, Segment, TimeUnit

Cells = Mapping[str, object]

_UNIT_WORDS = {
    **dict.fromkeys(("frame", "frames", "frameidx", "frameindex", "idx", "index"), "frames"),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds", "time", "timestamp"), "seconds"),
    **dict.fromkeys(("times", "timesec", "timeseconds", "timecode", "ts"), "seconds"),
    **dict.fromkeys(("ms", "timems", "milliseconds"), "milliseconds"),
    "": "",
}
_START = re.compile(r"(?:clip|segment|shot|scene)?(.*?)(?:start|begin)(.*)")
_END = re.compile(r"(?:clip|segment|shot|scene)?(.*?)(?:end|stop)(.*)")
# Columns that hold both ends.
_RANGES = {"cut": "frames", "framerange": "frames", "timestamp": "seconds"} | {
    "timestamps": "seconds",
    "timerange": "seconds",
    "segment": "",
}
_CROP_COLUMNS = (
    ("cropx", "cropy", "cropw", "croph"),
    ("cropx", "cropy", "cropwidth", "cropheight"),
)


class TimeColumns(NamedTuple):
    unit: str  # "frames", "seconds" or "milliseconds"; empty while it is not known.
    start: str
    end: str | None  # None if `start` holds both, or the row runs to the video's end.
    length: str | None = None

    def segment(self, row: Cells) -> Segment | None:
        start, end = self._ends(row)
        if not cells.is_filled(start) and not cells.is_filled(end):
            return None
        read = cells.count if self.unit == "frames" else cells.seconds
        try:
            first = read(start if cells.is_filled(start) else "")
            last = read(end) if cells.is_filled(end) else math.inf
            if self.length and cells.is_filled(row.get(self.length)):
                last = first + read(row[self.length])
        except CellError as error:
            raise CellError(f"start or end {error}") from None
        if last <= first:
            raise CellError(f"end, {last:g}, is not after its start, {first:g}")
        if self.unit == "frames":
            return Segment("frames", first, last)
        scale = 1000 if self.unit == "milliseconds" else 1
        return Segment("seconds", first / scale, last / scale)

    def _ends(self, row: Cells) -> tuple[object, object]:
        if self.start not in _RANGES:
            return row.get(self.start), row.get(self.end or "")
        both = cells.structure(row.get(self.start))
        if not isinstance(both, list) or not both:  # Such as the date that a row was made on.
            return None, None
        if len(both) != 2 or isinstance(both[0], list):
            raise CellError(f"{self.start} is not one start and one end; give each its own row")
        return both[0], both[1]

    def holds(self, test: Callable[[object], bool], row: Cells) -> bool:
        try:
            return any(cells.is_filled(cell) and test(cell) for cell in self._ends(row))
        except CellError:
            return False


def time_columns(
    path: Path, names: Sequence[str], rows: Callable[[], Iterable[Cells]], given: TimeUnit | None
) -> TimeColumns | None:
    """`names` are plain. Raises UsageError if nothing tells frames from seconds."""
    starts, ends = _by_unit(_START, names), _by_unit(_END, names)
    found = [TimeColumns(unit, name, None) for name, unit in _RANGES.items() if name in names]
    for unit, start in starts.items():
        length = "duration" if unit != "frames" and unit not in ends else None
        found.append(TimeColumns(unit, start, ends.get(unit), length if length in names else None))
    found = [c for c in found if any(c.holds(lambda _: True, row) for row in rows())] or found
    # Frames are exact, and a unit that the header names is better than none.
    columns = min(found, key=lambda c: (c.unit != "frames", c.unit == ""), default=None)
    if columns is None or columns.unit:
        return columns
    if given:
        return columns._replace(unit=given)
    if any(columns.holds(cells.is_clearly_seconds, row) for row in rows()):
        return columns._replace(unit="seconds")
    if not any(columns.holds(lambda _: True, row) for row in rows()):
        return None
    raise UsageError(
        f"{path} has whole numbers under {columns.start!r}, which may be frames or seconds; "
        "say which with --time-unit, or ignore them with --whole-files"
    )


def _by_unit(pattern: re.Pattern[str], names: Sequence[str]) -> dict[str, str]:
    words = {name: match[1] + match[2] for name in names if (match := pattern.fullmatch(name))}
    return {_UNIT_WORDS[word]: name for name, word in words.items() if word in _UNIT_WORDS}


def crop_of(row: Cells) -> Box | None:
    value = cells.structure(row.get("crop"))
    for names in _CROP_COLUMNS:
        if all(cells.is_filled(row.get(name)) for name in names):
            value = dict(zip("xywh", map(row.get, names), strict=True))
    if not cells.is_filled(value) or value == []:
        return None
    try:
        box = _box(value)
    except CellError:
        box = None
    if box is None or box.left >= box.right or box.top >= box.bottom:
        raise CellError(
            f"crop is {value!r}; allowed: [left, right, top, bottom], or FFmpeg's W:H:X:Y"
        )
    return box


def _box(value: object) -> Box | None:
    if isinstance(value, list) and len(value) == 4:  # In Open-Sora-Plan's order.
        left, right, top, bottom = map(cells.count, value)
        return Box(left, top, right, bottom)
    if isinstance(value, str) and value.count(":") == 3:
        value = dict(zip("whxy", value.strip().removeprefix("crop=").split(":"), strict=True))
    if not isinstance(value, dict):
        return None
    sides = {str(name).lower()[:1]: side for name, side in value.items()}
    if "l" in sides:
        return Box(*(cells.count(sides.get(letter)) for letter in "ltrb"))
    x, y, width, height = (cells.count(sides.get(letter)) for letter in "xywh")
    return Box(x, y, x + width, y + height)
