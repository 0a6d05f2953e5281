"""How sources become clips."""

from dataclasses import dataclass

from dsv.encoders.encoder import Space
from dsv.errors import UsageError
from dsv.media import Size

_DEFAULT_MIN_FRAMES = 5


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


def fit_options(
    space: Space,
    *,
    frames: int | None = None,
    min_frames: int | None = None,
    clip_stride: int | None = None,
    max_clips: int | None = None,
    fps: float | None = None,
    size: Size | None = None,
    exact_size: bool = False,
) -> tuple[ClipOptions, list[str]]:
    """Fills in defaults and rounds down to what `space` accepts. Also returns what was rounded."""
    frames, size = frames or space.default_frames, size or space.default_size
    multiple = space.side_multiple
    if min(size) < multiple:
        raise UsageError(f"--size is {size}; allowed: sides of {multiple} or more")
    if min_frames is not None and min_frames > frames:
        raise UsageError(f"--min-frames is {min_frames}; allowed: at most --frames, {frames}")

    changes = []
    fitted_frames = space.fit_frames(frames)
    if fitted_frames != frames:
        lengths = ", ".join(str(space.shortest_video + k * space.frame_step) for k in range(3))
        changes.append(f"--frames {frames} becomes {fitted_frames}: clips have {lengths}... frames")
    fitted_size = Size(*(side - side % multiple for side in size))
    if fitted_size != size:
        changes.append(f"--size {size} becomes {fitted_size}: sides are multiples of {multiple}")

    options = ClipOptions(
        frames=fitted_frames,
        min_frames=min(min_frames or _DEFAULT_MIN_FRAMES, fitted_frames),
        clip_stride=clip_stride or fitted_frames,
        max_clips=max_clips,
        fps=fps,
        size=fitted_size,
        exact_size=exact_size,
    )
    return options, changes
