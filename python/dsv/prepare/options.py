"""The options that decide how videos are cut into clips."""

import os
import resource
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path

from dsv.encoders.encoder import Space
from dsv.errors import UsageError
from dsv.media import Size

_DEFAULT_MIN_FRAMES = 5
# A clip is in memory several times: as frames, stacked, in fp32, in fp16 and as a file's bytes.
_BYTES_PER_PIXEL = 3 * 14
# Memory estimates cap the length here, since users give a huge --frames to keep videos whole.
_LIKELY_MOST_FRAMES = 256


@dataclass(frozen=True)
class ClipOptions:
    """Everything besides the encoder and the source that a clip's tensors depend on."""

    frames: int
    min_frames: int
    clip_stride: int
    max_clips: int | None
    fps: float | None
    size: Size
    exact_size: bool
    split_scenes: bool
    skip_small: bool
    crop_bars: bool


def fit_options(space: Space, flags: Namespace) -> tuple[list[ClipOptions], list[str]]:
    """Returns the options for each --size at each --frames, rounded down to what `space` accepts.

    It also returns a message for each value that was rounded.
    """
    fps, min_frames = flags.fps, flags.min_frames
    changes: list[str] = []
    if fps and space.sound and (fixed := space.sound.fixed_fps) and fps != fixed:
        raise UsageError(
            f"--fps is {fps:g}; allowed: {fixed:g}, the only rate at which this model keeps sound "
            "in step with frames"
        )
    lengths = flags.frames or [space.default_frames]
    if min_frames is not None and min_frames > max(lengths):
        raise UsageError(f"--min-frames is {min_frames}; allowed: at most --frames, {max(lengths)}")
    fitted_lengths = [_fit_length(space, frames, changes) for frames in lengths]
    fitted_sizes = [_fit_size(space, size, changes) for size in flags.size or [space.default_size]]
    variants = [
        ClipOptions(
            frames=frames,
            min_frames=min(min_frames or max(_DEFAULT_MIN_FRAMES, space.shortest_video), frames),
            clip_stride=flags.clip_stride or frames,
            max_clips=flags.max_clips,
            fps=fps or space.default_fps,
            size=size,
            exact_size=flags.exact_size,
            split_scenes=flags.split_scenes,
            skip_small=flags.skip_small,
            crop_bars=flags.crop_bars,
        )
        for size, frames in dict.fromkeys(product(fitted_sizes, fitted_lengths))
    ]
    return variants, changes


def _fit_length(space: Space, frames: int, changes: list[str]) -> int:
    fitted = space.fit_frames(frames)
    if fitted != frames:
        lengths = ", ".join(str(space.shortest_video + k * space.frame_step) for k in range(3))
        changes.append(f"--frames {frames} becomes {fitted}: clips have {lengths}... frames")
    return fitted


def _fit_size(space: Space, size: Size, changes: list[str]) -> Size:
    multiple = space.side_multiple
    if min(size) < multiple:
        raise UsageError(f"--size is {size}; allowed: sides of {multiple} or more")
    fitted = Size(*(side - side % multiple for side in size))
    if fitted != size:
        changes.append(f"--size {size} becomes {fitted}: sides are multiples of {multiple}")
    return fitted


def fit_jobs(jobs: int, variants: Sequence[ClipOptions]) -> int:
    """Lowers `jobs` to the number of clips that fit in memory. Raises UsageError if none fits."""

    def clip_bytes(options: ClipOptions) -> int:
        pixels = options.size.width * options.size.height
        return pixels * min(options.frames, _LIKELY_MOST_FRAMES) * _BYTES_PER_PIXEL

    largest, memory = max(variants, key=clip_bytes), _memory_bytes()
    if clip_bytes(largest) > memory:
        raise UsageError(
            f"a clip of {largest.frames} frames at --size {largest.size} takes "
            f"{clip_bytes(largest) / 2**30:.1f} GiB to prepare, but the memory is "
            f"{memory / 2**30:.1f} GiB; lower --size or --frames"
        )
    return min(jobs, memory // clip_bytes(largest))


def _memory_bytes() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    limits.append(resource.getrlimit(resource.RLIMIT_AS)[0])
    with suppress(OSError, ValueError):  # A container's limit; "max" if it has none.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limit for limit in limits if limit > 0)
