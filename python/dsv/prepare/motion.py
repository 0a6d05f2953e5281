"""Finds cuts and repeated pictures from how much each frame differs from the one before."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from dsv.media import Pixels

_SAMPLED_SIDE = 32
_NEAR_STEPS = 3
# Changes are mean differences, in levels of 255.
_LEAST_CUT = 25
_CUT_OVER_MOTION = 2.5
_LEAST_MOTION = 0.5
_REPEAT_OVER_MOTION = 0.15
_STILL = 0.02


class MotionMeter:
    """For one video."""

    def __init__(self) -> None:
        self._last: NDArray[np.int16] | None = None
        self._changes: list[float] = []
        self._shot_start = 0  # In `_changes`.

    def lose_track(self) -> None:
        """The next frame does not follow on from the last."""
        self._last = None
        self._shot_start = len(self._changes)

    def is_cut(self, pixels: Pixels) -> bool:
        """Takes the next frame, and tells whether another shot begins with it."""
        stride = max(1, min(pixels.shape[:2]) // _SAMPLED_SIDE)
        last, self._last = self._last, pixels[::stride, ::stride].astype(np.int16)
        if last is None:
            return False
        change = float(np.abs(self._last - last).mean())
        recent = self._changes[max(self._shot_start, len(self._changes) - _NEAR_STEPS) :]
        if len(recent) > 1 and change > max(_LEAST_CUT, _CUT_OVER_MOTION * max(recent)):
            self._shot_start = len(self._changes)
            return True
        self._changes.append(change)
        return False

    @property
    def steps(self) -> int:
        return len(self._changes)

    def count_repeats(self) -> int:
        """The steps that stand still amid motion, as after a conversion to a higher rate."""
        if not self._changes:
            return 0
        peaks = sliding_window_view(np.pad(self._changes, _NEAR_STEPS), _NEAR_STEPS).max(axis=1)
        around = np.minimum(peaks[: self.steps], peaks[_NEAR_STEPS + 1 :])
        is_repeat = (around > _LEAST_MOTION) & (self._changes < _REPEAT_OVER_MOTION * around)
        return int(is_repeat.sum())

    def count_still(self) -> int:
        return sum(change < _STILL for change in self._changes)
