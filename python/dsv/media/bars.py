"""Finds the black bars of a letterboxed or pillarboxed picture, and crops them."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsv.media import Frame, Pixels, Size

# Brightness thresholds, out of 255. A wrongly converted colour range leaves bars at 16.
_BLACK = 24
_LIT = 36
_MOST_BAR_SPREAD = 5
_BLACK_SHARE_OF_BAR = 0.95  # A bar may contain a logo.
_LIT_SHARE_OF_EDGE = 0.6
_EDGE_LINES = 3  # Scaling and compression blur a bar's edge over this many lines.
_THINNEST_BAR = 0.015
_SEARCHED_SIDE = 640
_SEARCHED_FRAMES = 1500
_SEARCH_STRIDE = 5


class Bars(NamedTuple):
    """Each side's bar, as a share of the picture's width or height."""

    left: float
    top: float
    right: float
    bottom: float


class BarFinder:
    """Finds bars in frames of one size. A bar must be black in all the frames."""

    def __init__(self) -> None:
        self._peak: NDArray[np.uint8] | None = None

    def add(self, pixels: Pixels) -> None:
        self._peak = pixels if self._peak is None else np.maximum(self._peak, pixels)

    def bars(self) -> Bars | None:
        if self._peak is None:
            return None
        peak = self._peak.max(axis=2)
        (height, width), rows, columns = peak.shape, _black_lines(peak), _black_lines(peak.T)
        if sum(rows) >= height or sum(columns) >= width:
            return None
        picture = peak[rows[0] : height - rows[1], columns[0] : width - columns[1]]
        top, bottom = _shares(rows, peak, picture)
        left, right = _shares(columns, peak.T, picture.T)
        return Bars(left, top, right, bottom) if top or left else None


def _black_lines(peak: NDArray[np.uint8]) -> tuple[int, int]:
    """The numbers of black rows at the top and at the bottom."""
    lit = np.flatnonzero((peak <= _BLACK).mean(axis=1) < _BLACK_SHARE_OF_BAR)
    return (int(lit[0]), len(peak) - 1 - int(lit[-1])) if len(lit) else (len(peak), 0)


def _shares(
    lines: tuple[int, int], peak: NDArray[np.uint8], picture: NDArray[np.uint8]
) -> tuple[float, float]:
    """Returns two bars' relative heights, or zeros if the black may be only a dark scene.

    Unlike a dark scene or backdrop, bars come in pairs, are uniform and have a straight edge.
    """
    side = len(peak)
    if min(lines) < max(_THINNEST_BAR * side, max(lines) / 2):
        return 0, 0
    levels = np.median(np.concatenate([peak[: lines[0]], peak[-lines[1] :]]), axis=1)
    is_flat = np.quantile(levels, 0.75, method="lower") - levels.min() <= _MOST_BAR_SPREAD
    edges = picture[:_EDGE_LINES].max(axis=0), picture[-_EDGE_LINES:].max(axis=0)
    if not is_flat or all((edge >= _LIT).mean() < _LIT_SHARE_OF_EDGE for edge in edges):
        return 0, 0
    return (lines[0] + 1) / side, (lines[1] + 1) / side  # The next line is partly black.


def find_bars(frames: Iterable[Frame]) -> Bars | None:
    """Finds bars in a sample of a video's early frames."""
    finder, size = BarFinder(), None
    sound = (frame for frame in frames if not frame.damaged)
    for frame in islice(sound, 0, _SEARCHED_FRAMES, _SEARCH_STRIDE):
        scale = min(1, _SEARCHED_SIDE / max(frame.size))
        size = size or Size(*(max(1, round(side * scale)) for side in frame.size))
        finder.add(frame.render(size))
    return finder.bars()


def without_bars(frames: Iterable[Frame], bars: Bars) -> Iterator[Frame]:
    for frame in frames:
        width = max(1, round(frame.size.width * (1 - bars.left - bars.right)))
        height = max(1, round(frame.size.height * (1 - bars.top - bars.bottom)))
        inner = Size(width, height)
        yield frame._replace(size=inner, render=partial(_render, frame, bars, inner))


def _render(frame: Frame, bars: Bars, inner: Size, size: Size) -> Pixels:
    """Scales the whole frame until its picture covers `size`, and takes the picture's middle."""
    scale = max(size.width / inner.width, size.height / inner.height)
    whole = Size(*(math.ceil(side * scale) for side in frame.size))
    left = round((whole.width * (1 + bars.left - bars.right) - size.width) / 2)
    top = round((whole.height * (1 + bars.top - bars.bottom) - size.height) / 2)
    left = min(max(left, 0), whole.width - size.width)
    top = min(max(top, 0), whole.height - size.height)
    return frame.render(whole)[top : top + size.height, left : left + size.width]
