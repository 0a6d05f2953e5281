"""Cuts one source into clips, holding no more than a clip's frames at a time."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from dsv.encoders.encoder import Space
from dsv.errors import UnusableSourceError
from dsv.media import Frame, Pixels
from dsv.prepare.buckets import bucket_sizes, nearest_bucket
from dsv.prepare.options import ClipOptions

_STILL_FPS = 16.0  # A lone frame has no rate, but readers of the manifest expect one.


class Cut(NamedTuple):
    pixels: Pixels  # [frames, height, width, 3]
    source_frames: tuple[int, int]  # The first of the source's frames, and one past the last.
    fps: float


class _Rendered(NamedTuple):
    number: int
    seconds: float
    pixels: Pixels


class Cutter:
    """For one source. `decoded` and `note` are final once `cut` is exhausted."""

    def __init__(self, options: ClipOptions, space: Space) -> None:
        self._options = options
        self._space = space
        self._buckets = (
            (options.size,)
            if options.exact_size
            else bucket_sizes(options.size, space.side_multiple)
        )
        self.decoded = 0
        self.note: str | None = None

    def cut(self, frames: Iterable[Frame]) -> Iterator[Cut]:
        """Yields whole clips, or one shorter clip if the source has too few frames for any."""
        options = self._options
        window: deque[_Rendered] = deque(maxlen=options.frames)
        size = None
        clips = 0
        for position, frame in enumerate(self._retime(frames)):
            next_start = clips * options.clip_stride
            if position < next_start:
                continue
            size = size or nearest_bucket(frame.aspect, self._buckets)
            window.append(_Rendered(self.decoded - 1, frame.seconds, frame.render(size)))
            if position + 1 == next_start + options.frames:
                yield _join(list(window))
                clips += 1
                if clips == options.max_clips:
                    return
        if clips == 0:
            yield _join(list(window)[: self._short_length(len(window))])

    def _retime(self, frames: Iterable[Frame]) -> Iterator[Frame]:
        """Keeps the first frame of each tick of `fps`. A slower video keeps its own rate."""
        start, last_tick = None, -1
        for frame in frames:
            self.decoded += 1
            if self._options.fps is not None:
                start = frame.seconds if start is None else start
                # The slack absorbs rounded timestamps.
                tick = math.floor((frame.seconds - start) * self._options.fps + 0.1)
                if tick == last_tick:
                    continue
                last_tick = tick
            yield frame

    def _short_length(self, kept: int) -> int:
        options = self._options
        if self.decoded == 0:
            raise UnusableSourceError("the file holds no frames")
        if self.decoded == 1:
            return 1

        counts, remedy = f"has {self.decoded} frames", "lower --min-frames"
        if kept < self.decoded:
            counts += f" at its own rate but {kept} at --fps {options.fps:g}"
            remedy = "raise --fps or leave it out, or lower --min-frames"
        if kept < options.min_frames:
            raise UnusableSourceError(f"{counts}, and {options.min_frames} are needed; {remedy}")
        length = self._space.fit_frames(kept)
        trimmed = f", trimmed to {length} to fit the encoder" if length < kept else ""
        self.note = f"{counts}{trimmed}: shorter than --frames {options.frames}"
        if kept < options.frames <= self.decoded:
            self.note += "; raise --fps or leave it out for a whole clip"
        return length


def _join(frames: list[_Rendered]) -> Cut:
    first, last = frames[0], frames[-1]
    fps = (len(frames) - 1) / (last.seconds - first.seconds) if len(frames) > 1 else _STILL_FPS
    pixels = np.stack([frame.pixels for frame in frames])
    return Cut(pixels, (first.number, last.number + 1), round(fps, 3))
