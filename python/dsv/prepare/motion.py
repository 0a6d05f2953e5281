"""Finds cuts and repeated pictures from how much each frame differs from the one before."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dsv.media import Pixels

_SAMPLED_SIDE = 24
_NEAR_STEPS = 3
# A change is the mean absolute difference between two frames' pixels, from 0 to 255.
_LEAST_CUT = 16
_CUT_OVER_MOTION = 2.5
# Unrelated frames differ by more than their contrast. A camera jolt changes a frame far less.
_CUT_OVER_CONTRAST = 0.7
_LEAST_MOTION = 0.5
_REPEAT_OVER_MOTION = 0.15
_STILL = 0.02


class Change(NamedTuple):
    levels: float
    is_large: bool  # Whether the change is large enough to be a scene cut.


class MotionMeter:
    def __init__(self) -> None:
        self._last: NDArray[np.int16] | None = None
        self._changes: list[float] = []
        self._shot_start = 0  # The index in `_changes` at which the current shot starts.

    def measure(self, pixels: Pixels | None, follows_on: bool) -> Change | None:
        """Returns the change from the previous frame, or None if either frame is missing."""
        last, self._last = self._last, None
        if pixels is None:
            return None
        stride = max(1, min(pixels.shape[:2]) // _SAMPLED_SIDE)
        self._last = pixels[::stride, ::stride].astype(np.int16)
        if last is None or not follows_on:
            return None
        levels = int(np.abs(self._last - last).sum(dtype=np.int32)) / last.size
        if levels < _LEAST_CUT:
            return Change(levels, False)
        contrast = min(np.abs(one - one.mean(axis=(0, 1))).mean() for one in (last, self._last))
        return Change(levels, levels > _CUT_OVER_CONTRAST * contrast)

    def is_cut(self, change: Change | None, next_change: Change | None) -> bool:
        """Call this for each frame in order. A cut is one large change, unlike lasting motion."""
        around = self._changes[max(self._shot_start, len(self._changes) - _NEAR_STEPS) :]
        around += [next_change.levels] if next_change else []
        if change and not (
            change.is_large and len(around) > 1 and change.levels > _CUT_OVER_MOTION * max(around)
        ):
            self._changes.append(change.levels)
            return False
        self._shot_start = len(self._changes)
        return change is not None

    @property
    def steps(self) -> int:
        return len(self._changes)

    def count_repeats(self) -> int:
        """Counts repeated frames in the midst of motion, as left by conversion to a higher rate."""
        if not self._changes:
            return 0
        peaks = sliding_window_view(np.pad(self._changes, _NEAR_STEPS), _NEAR_STEPS).max(axis=1)
        around = np.minimum(peaks[: self.steps], peaks[_NEAR_STEPS + 1 :])
        is_repeat = (around > _LEAST_MOTION) & (self._changes < _REPEAT_OVER_MOTION * around)
        return int(is_repeat.sum())

    def count_still(self) -> int:
        return sum(change < _STILL for change in self._changes)
