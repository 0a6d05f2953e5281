"""Reads the time range and the crop that a table's row gives for its file."""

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
# Each of these columns holds both a start and an end. The value is the column's unit.
_RANGES = {"cut": "frames", "framerange": "frames", "timestamp": "seconds"} | {
    "timestamps": "seconds",
    "timerange": "seconds",
    "segment": "",
    "segments": "",
}
_CROP_COLUMNS = (
    ("cropx", "cropy", "cropw", "croph"),
    ("cropx", "cropy", "cropwidth", "cropheight"),
)


class TimeColumns(NamedTuple):
    unit: str  # "frames", "seconds" or "milliseconds"; empty while it is not known.
    start: str
    end: str | None  # None if `start` holds both ends, or the row runs to the video's end.
    length: str | None = None

    def segments(self, row: Cells) -> list[Segment | None]:
        """Returns the row's time ranges, usually just one. None means the whole file."""
        return [self._segment(*ends) for ends in self._ends(row)]

    def _segment(self, start: object, end: object, length: object) -> Segment | None:
        if not cells.is_filled(start) and not cells.is_filled(end):
            return None
        read = cells.count if self.unit == "frames" else cells.seconds
        try:
            first = read(start if cells.is_filled(start) else "")
            last = read(end) if cells.is_filled(end) else math.inf
            if cells.is_filled(length):
                last = first + read(length)
        except CellError as error:
            raise CellError(f"start or end {error}") from None
        if last <= first:
            raise CellError(f"end, {last:g}, is not after its start, {first:g}")
        if self.unit == "frames":
            return Segment("frames", first, last)
        scale = 1000 if self.unit == "milliseconds" else 1
        return Segment("seconds", first / scale, last / scale)

    def _ends(self, row: Cells) -> list[tuple[object, object, object]]:
        """The start, the end and the length of each of the row's segments, as written."""
        first = cells.structure(row.get(self.start))
        if self.start in _RANGES:
            if not isinstance(first, list) or not first:  # The cell may be a date, for example.
                return [(None, None, None)]
            pairs = first if isinstance(first[0], list | tuple) else [first]
            if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
                raise CellError(f"{self.start} is neither [start, end] nor a list of such pairs")
            return [(start, end, None) for start, end in pairs]

        end, length = (cells.structure(row.get(n)) if n else None for n in (self.end, self.length))
        if not isinstance(first, list):
            return [(first, end, length)]
        others = end if self.end else length
        if not first or not isinstance(others, list) or len(others) != len(first):
            raise CellError(f"{self.start} lists {len(first)} starts, and each needs its own end")
        pairs = list(zip(first, others, strict=True))
        return [(one, other, None) if self.end else (one, None, other) for one, other in pairs]

    def holds(self, test: Callable[[object], bool], row: Cells) -> bool:
        try:
            return any(
                cells.is_filled(cell) and test(cell)
                for ends in self._ends(row)
                for cell in ends[:2]
            )
        except CellError:
            return False


def time_columns(
    path: Path, names: Sequence[str], rows: Callable[[], Iterable[Cells]], given: TimeUnit | None
) -> TimeColumns | None:
    """Finds the columns of start and end times among `names`, which have been through `plain`.

    Raises UsageError if it cannot tell whether they count frames or seconds.
    """
    starts, ends = _by_unit(_START, names), _by_unit(_END, names)
    found = [TimeColumns(unit, name, None) for name, unit in _RANGES.items() if name in names]
    for unit, start in starts.items():
        length = "duration" if unit != "frames" and unit not in ends else None
        found.append(TimeColumns(unit, start, ends.get(unit), length if length in names else None))
    found = [c for c in found if any(c.holds(lambda _: True, row) for row in rows())] or found
    # Prefer columns of frames, which are exact, and then columns whose header names a unit.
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
