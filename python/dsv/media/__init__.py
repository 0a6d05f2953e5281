"""Reading and writing videos and images."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]  # RGB, with the channel last.

VIDEO_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts"}
    | {".mxf", ".ogg", ".ogv", ".ts", ".webm", ".wmv", ".y4m"}
)
IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".gif", ".heic", ".jfif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
    | {".apng", ".exr", ".heif", ".hif"}
)
MEDIA_SUFFIXES = VIDEO_SUFFIXES | IMAGE_SUFFIXES


class Size(NamedTuple):
    width: int
    height: int

    @property
    def aspect(self) -> float:
        return self.width / self.height

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Sound(NamedTuple):
    samples: NDArray[np.float32]  # [2, length], from -1 to 1.
    rate: int


class Box(NamedTuple):
    """A rectangle in the pixels of the displayed picture. `right` and `bottom` are exclusive."""

    left: int
    top: int
    right: int
    bottom: int


TimeUnit = Literal["frames", "seconds"]


class Segment(NamedTuple):
    """A part of a video, counted from its first frame."""

    unit: TimeUnit
    start: float
    end: float  # Exclusive. It is infinite if the segment runs to the video's end.


class View(NamedTuple):
    """How to read a file."""

    segment: Segment | None = None
    crop: Box | None = None
    background: str = "white"  # The colour that replaces transparency.
    folder_fps: float = 16  # A folder of frames has no rate of its own.


class Frame(NamedTuple):
    """A decoded frame. It is scaled only when `render` is called, since many are never used."""

    number: int
    seconds: float  # Since frame 0.
    size: Size  # As displayed.
    render: Callable[[Size], Pixels]  # Upright, scaled to cover the size and cropped centrally.
    damaged: bool = False  # It, or a frame that it is predicted from, failed to decode.
    origin: float = 0  # The timestamp of frame 0, in seconds, for aligning the sound.
    stated_fps: float | None = None  # The rate that the file claims, which may be wrong.
