"""Turns a source's mask, an image or a video, into a loss weight for each latent position."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dsv.encoders.encoder import Space
from dsv.errors import UnusableSourceError
from dsv.media import Frame, Pixels, Size
from dsv.prepare.cutting import Cut

_SAME_ASPECT = math.log(1.03)


class MaskReader:
    """Reads a mask. White has a weight of 1, and black or transparent has a weight of 0."""

    def __init__(self, frames: Iterator[Frame]) -> None:
        self._frames = frames
        self._current: Frame | None = None
        self._rendered: dict[int, Pixels] = {}  # By the mask's frame number; clips may overlap.

    def weights(self, cut: Cut, source_size: Size) -> NDArray[np.float32]:
        """Returns a clip's weights, [frames, height, width]. Clips must be passed in order."""
        size = Size(cut.pixels.shape[2], cut.pixels.shape[1])
        try:
            levels = np.stack([self._render(number, size, source_size) for number in cut.numbers])
        except UnusableSourceError as error:
            raise type(error)(
                f"its mask {error}; --ignore-masks prepares it without a mask"
            ) from error
        self._rendered = {n: mask for n, mask in self._rendered.items() if n in (0, *cut.numbers)}
        # Segmentation tools write classes as 0, 1, 2.
        return np.asarray(levels > 0 if levels.max() <= 2 else levels / np.float32(255), np.float32)

    def _render(self, number: int, size: Size, source_size: Size) -> Pixels:
        while self._current is None or self._current.number < number:
            if (frame := next(self._frames, None)) is None:
                break
            self._current = frame
        current = self._current
        if current is None or 0 < current.number < number:
            raise UnusableSourceError(f"has no frame {number}")
        number = min(number, current.number)
        if number not in self._rendered:
            if abs(math.log(current.size.aspect / source_size.aspect)) > _SAME_ASPECT:
                raise UnusableSourceError(f"is {current.size}, and does not fit {source_size}")
            self._rendered[number] = current.render(size).max(axis=2)
        return self._rendered[number]


def to_cells(weights: NDArray[np.float32], space: Space) -> NDArray[np.float16]:
    """Averages pixel weights over each position of the `video` tensor, giving [1, T, H, W]."""
    frames, height, width = weights.shape
    _, rows, columns = space.stride
    planes = weights.reshape(frames, height // rows, rows, width // columns, columns).mean((2, 4))
    cells = np.split(planes, space.cell_starts(frames)[1:])
    return np.array([[cell.mean(axis=0) for cell in cells]], np.float16)
