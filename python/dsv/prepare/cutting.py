"""Cuts one video into clips, keeping at most one clip's frames in memory."""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from dsv.encoders.encoder import Space
from dsv.errors import UnusableSourceError
from dsv.media import Frame, Pixels, Size
from dsv.media.bars import BarFinder
from dsv.prepare.buckets import bucket_sizes, nearest_bucket
from dsv.prepare.motion import Change, MotionMeter
from dsv.prepare.options import ClipOptions

_STILL_FPS = 16.0  # A lone frame has no rate, but readers of the manifest expect one.
_SHORTEST_PAUSE_SECONDS = 0.25
_PAUSE_OVER_INTERVAL = 3.5
# The report warns about a source that goes beyond one of these ratios.
_MOST_ENLARGEMENT = 1.1
_MOST_REPEATS = 0.12
_MOST_STILL = 0.25
_MOST_LEFT_OVER = 0.25
_LEAST_RATE = 0.9
_SAME_RATE = 1.02  # A source faster than --fps by at most this factor keeps every frame.
_SLACK_TICKS = 0.1  # Allows for rounded timestamps. A tick is one frame interval at --fps.
# A frame may be shown early by this fraction of an interval, so that converting 23.976 fps to 24
# rarely repeats a frame.
_MOST_EARLY = 0.4


class Cut(NamedTuple):
    pixels: Pixels  # [frames, height, width, 3]
    numbers: list[int]  # The frames' numbers in the source.
    fps: float
    start: float  # Seconds since the source's frame 0.


class _Rendered(NamedTuple):
    number: int
    seconds: float
    pixels: Pixels


class _Step(NamedTuple):
    frame: _Rendered | None  # None if it lies between clips.
    begins_run: bool
    change: Change | None


class Cutter:
    """Cuts one video into clips.

    The frames are first divided into runs, at damaged frames, at pauses and, with --split-scenes,
    at scene cuts. No clip spans two runs. If the video `has_sound`, its clips keep their real
    speed, so that the sound stays in sync without a change of pitch.
    """

    def __init__(self, options: ClipOptions, space: Space, *, has_sound: bool = False) -> None:
        self._options = options
        self._space = space
        self._has_sound = has_sound
        self.origin = 0.0  # The time of frame 0 on the file's own clock.
        self._filled = 0  # The number of frames that were added by repeating one.
        self._window: deque[_Rendered] = deque(maxlen=options.frames)
        self._motion = MotionMeter()
        self._bars = BarFinder()
        self.source_size = self._size = Size(0, 0)
        self._run_frames = self._run_clips = 0
        self._decoded = self._kept = self._used = self._longest_run = 0
        self._damaged: list[int] = []
        self._pauses: list[int] = []
        self._shots: list[int] = []
        self._rates: list[float] = []  # Each clip's frame rate.

    def cut(self, frames: Iterable[Frame]) -> Iterator[Cut]:
        """Yields the clips. Raises UnusableSourceError if there are none."""
        retime = self._keep_real_time if self._has_sound else self._retime
        for cut in self._cut_runs(self._render(retime(self._mark_runs(frames)))):
            yield cut
            if len(self._rates) == self._options.max_clips:
                return
        if not self._rates:
            raise UnusableSourceError(self._why_no_clip())

    def _mark_runs(self, frames: Iterable[Frame]) -> Iterator[tuple[Frame, bool]]:
        """Yields each undamaged frame, and whether it begins a new run."""
        shortest_pause = max(_SHORTEST_PAUSE_SECONDS, 2 / (self._options.fps or math.inf))
        last_seconds, last_gap = None, math.inf
        frames, following = iter(frames), None
        while frame := following or next(frames, None):
            following = None
            self._decoded += 1
            if frame.damaged:
                self._damaged.append(frame.number)
                last_seconds, last_gap = None, math.inf
                continue
            begins_run = last_seconds is None
            if last_seconds is not None:
                usual, last_gap = last_gap, frame.seconds - last_seconds
                if last_gap > shortest_pause:  # Looking ahead is slow, so it is done only here.
                    following = next(frames, None)
                    next_gap = following.seconds - frame.seconds if following else 0
                    begins_run = last_gap > _PAUSE_OVER_INTERVAL * min(usual, next_gap or math.inf)
                    self._pauses += [frame.number - 1] * begins_run
            last_seconds = frame.seconds
            yield frame, begins_run

    def _retime(self, frames: Iterable[tuple[Frame, bool]]) -> Iterator[tuple[Frame, bool]]:
        """Drops frames to reach `fps`, keeping the first in each interval. Slower video is kept."""
        start, last_tick = 0.0, -1
        due = 0.0  # A frame that comes before this tick shows that the video is faster than `fps`.
        for frame, begins_run in frames:
            if self._options.fps is not None:
                if begins_run:
                    start, last_tick, due = frame.seconds, -1, 0.0
                ticks = (frame.seconds - start) * self._options.fps
                is_faster = ticks + _SLACK_TICKS < due
                due = math.inf if is_faster else max(due, ticks) + 1 / _SAME_RATE
                tick = math.floor(ticks + _SLACK_TICKS)
                if is_faster and tick == last_tick:
                    continue
                last_tick = tick
            yield frame, begins_run

    def _keep_real_time(self, frames: Iterable[tuple[Frame, bool]]) -> Iterator[tuple[Frame, bool]]:
        """Resamples to a fixed frame rate without changing speed, repeating frames if needed."""
        start = interval = gap = 0.0
        tick = 0
        for current, following in pairwise(chain(frames, [None])):
            assert current is not None
            frame, begins_run = current
            if begins_run:
                self.origin, start, tick = frame.origin, frame.seconds, 0
                interval = gap = 1 / self._real_time_fps(frame)
            if (
                following and not following[1]
            ):  # A run's last frame lasts as long as the one before.
                gap = following[0].seconds - frame.seconds
            end = frame.seconds + gap - _MOST_EARLY * min(gap, interval)
            first_tick = tick
            while (seconds := start + tick * interval) < end:
                self._filled += tick > first_tick
                yield frame._replace(seconds=seconds), tick == 0
                tick += 1

    def _real_time_fps(self, frame: Frame) -> float:
        """Returns the clips' frame rate. A slower video keeps its own, if the model allows it."""
        assert self._space.sound is not None
        assert self._options.fps is not None
        own, wanted = frame.stated_fps or math.inf, self._options.fps
        return self._space.sound.fixed_fps or (own if own <= _SAME_RATE * wanted else wanted)

    def _render(self, frames: Iterable[tuple[Frame, bool]]) -> Iterator[_Step]:
        options, position = self._options, 0
        for frame, begins_run in frames:
            if not self._size.width:
                self._choose_size(frame.size)
            position = 0 if begins_run else position + 1
            is_between_clips = position % options.clip_stride >= options.frames
            is_wanted = options.split_scenes or not is_between_clips
            pixels = frame.render(self._size) if is_wanted else None
            change = self._motion.measure(pixels, follows_on=not begins_run)
            rendered = None if pixels is None else _Rendered(frame.number, frame.seconds, pixels)
            yield _Step(rendered, begins_run, change)

    def _cut_runs(self, steps: Iterable[_Step]) -> Iterator[Cut]:
        options = self._options
        for step, following in pairwise(chain(steps, [None])):
            assert step is not None
            is_cut = self._motion.is_cut(step.change, following.change if following else None)
            if step.begins_run or (is_cut and options.split_scenes):
                yield from self._end_run()
            if step.frame:
                self._window.append(step.frame)
                self._shots += [step.frame.number] * is_cut
            self._kept += 1
            self._run_frames += 1
            if self._run_frames == self._run_clips * options.clip_stride + options.frames:
                self._used += options.clip_stride if self._run_clips else options.frames
                self._run_clips += 1
                yield self._join(list(self._window))
        yield from self._end_run()

    def _end_run(self) -> Iterator[Cut]:
        """Yields one shorter clip if the run had too few frames for a whole one."""
        frames = [] if self._run_clips else list(self._window)
        self._longest_run = max(self._longest_run, self._run_frames)
        self._window.clear()
        self._run_frames = self._run_clips = 0
        if len(frames) >= self._options.min_frames or len(frames) == self._decoded == 1:
            length = self._space.fit_frames(len(frames))
            self._used += length
            yield self._join(frames[:length])

    def _join(self, frames: list[_Rendered]) -> Cut:
        duration = frames[-1].seconds - frames[0].seconds
        # A model with sound needs a frame rate even for a still image, so use the model's default.
        still_fps = (self._space.sound and self._space.default_fps) or _STILL_FPS
        self._rates.append(round((len(frames) - 1) / duration, 3) if duration else still_fps)
        pixels = np.stack([frame.pixels for frame in frames])
        self._bars.add(pixels[:: -(-len(pixels) // 4)].max(axis=0))
        return Cut(pixels, [frame.number for frame in frames], self._rates[-1], frames[0].seconds)

    def _choose_size(self, source: Size) -> None:
        options = self._options
        buckets = bucket_sizes(options.size, self._space.side_multiple)
        self._size = options.size if options.exact_size else nearest_bucket(source.aspect, buckets)
        self.source_size = source
        if options.skip_small and self._is_enlarged():
            raise UnusableSourceError(f"is {source}, smaller than {self._size} (--skip-small)")

    def _is_enlarged(self) -> bool:
        sides = zip(self._size, self.source_size, strict=True)
        return any(wanted > _MOST_ENLARGEMENT * own for wanted, own in sides)

    def _is_one_run(self) -> bool:
        return not (self._damaged or self._pauses or (self._shots and self._options.split_scenes))

    def _counts(self) -> str:
        counts = f"has {self._decoded} frames"
        if self._kept < self._decoded - len(self._damaged):
            counts += f" at its own rate but {self._kept} at --fps {self._options.fps:g}"
        return counts

    def _why_no_clip(self) -> str:
        needed = self._options.min_frames
        if self._decoded == 0:
            return "the file holds no frames"
        if len(self._damaged) == self._decoded:
            return "cannot be decoded: every frame is damaged"
        if not self._is_one_run():
            breaks = "damaged frames" if self._damaged else "pauses" if self._pauses else "cuts"
            return f"has at most {self._longest_run} frames between {breaks}; {needed} are needed"
        remedy = "raise --fps, or " * (self._kept < self._decoded) + "lower --min-frames"
        return f"{self._counts()}, and {needed} are needed; {remedy}"

    def notes(self) -> Iterator[tuple[str, str]]:
        """Yields the kind and text of each warning. Call this after `cut` has finished."""
        if self._is_one_run() and self._decoded > 1 and self._kept < self._options.frames:
            trimmed = f", trimmed to {self._used} to fit the encoder" * (self._used < self._kept)
            remedy = "; raise --fps for a whole clip" * (self._options.frames <= self._decoded)
            shorter = f"shorter than --frames {self._options.frames}"
            yield "short", f"{self._counts()}{trimmed}: {shorter}{remedy}"
        if self._is_enlarged():
            yield "small", f"is {self.source_size}, and is enlarged to {self._size}"
        if not self._options.crop_bars and (bars := self._bars.bars()):
            places = ["above and below"] * bool(bars.top) + ["at its sides"] * bool(bars.left)
            yield "bars", f"has black bars {', and '.join(places)}, which the model would learn"
        if self._decoded > 1:
            yield from self._notes_on_breaks()
            yield from self._notes_on_time()

    def _notes_on_breaks(self) -> Iterator[tuple[str, str]]:
        if damaged := self._damaged:
            where = f"from frame {damaged[0]} to {damaged[-1]}"
            yield "damaged", f"{len(damaged)} frames are damaged, {where}, and are in no clip"
        if self._pauses:
            yield "pause", f"pauses after {_name_frames(self._pauses)}; no clip spans a pause"
        if self._shots and not self._options.split_scenes:
            yield "cut", f"cuts to another shot at {_name_frames(self._shots)}"

    def _notes_on_time(self) -> Iterator[tuple[str, str]]:
        options, steps = self._options, self._motion.steps
        many = max(3, _MOST_REPEATS * steps)
        if self._filled > many:
            rate = f"{max(self._rates):g} frames a second"
            yield (
                "filled",
                f"{self._filled} frames are repeated to keep its sound in step at {rate}",
            )
        elif (repeats := self._motion.count_repeats()) > many:
            yield "repeats", f"{repeats} of {steps} frames repeat the one before"
        elif (still := self._motion.count_still()) > _MOST_STILL * steps:
            yield "still", f"stands still for {still} of {steps} frames"
        is_slow = options.fps and min(self._rates) < _LEAST_RATE * options.fps
        takes_any_rate = self._space.sound is not None and not self._space.sound.fixed_fps
        if is_slow and options.frames > 1 and not takes_any_rate:
            yield "slow", f"has {min(self._rates):g} frames a second, under --fps {options.fps:g}"
        is_all_wanted = (
            options.clip_stride <= options.frames and len(self._rates) != options.max_clips
        )
        lost = self._kept - self._used
        if is_all_wanted and lost > _MOST_LEFT_OVER * self._kept:
            yield "leftover", f"{self._counts()}, and {lost} of them are in no clip"


def _name_frames(numbers: Sequence[int]) -> str:
    more = f" and {len(numbers) - 5} more" * (len(numbers) > 5)
    return f"frame{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}"
