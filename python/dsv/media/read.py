"""Reads a video, an image or a folder of frames, one frame at a time."""

import math
import os
from collections.abc import Generator, Iterator
from pathlib import Path

import av
from PIL import UnidentifiedImageError

from dsv.errors import UnreachableSourceError, UnusableSourceError
from dsv.media import IMAGE_SUFFIXES, Frame, Segment, View
from dsv.media.image import image_frames
from dsv.media.lfs import LFS_ADVICE, POINTER_START
from dsv.media.storage import DiskFile, FrameFolder, Media, StoredFile
from dsv.media.truncation import missing_bytes
from dsv.media.video import video_frames

_WHOLE = View()
_ROUNDING_SECONDS = 0.005
# A file must cover this fraction of its row's time range. Tables round end times up, but a much
# shorter file is probably the wrong file.
_LEAST_OF_SEGMENT = 0.9
_FFMPEG_IMAGE_SUFFIXES = (".exr", ".tif", ".tiff")  # Pillow reads no floating-point colour.


def read_frames(media: Media | Path, view: View = _WHOLE) -> Generator[Frame, None, None]:
    """Yields frames in time order. Raises UnusableSourceError, possibly after some frames."""
    media = DiskFile(str(media)) if isinstance(media, Path) else media
    try:
        if isinstance(media, FrameFolder):
            frames = _folder_frames(media, view)
        else:
            frames = _file_frames(media, view)
        yield from _within(view.segment, frames) if view.segment else frames
    except UnidentifiedImageError as error:
        raise UnusableSourceError("cannot be decoded: not a known image format") from error
    # Pillow raises any of the last four exceptions for a damaged file.
    except (av.FFmpegError, OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, OSError | MemoryError) and getattr(error, "errno", None):
            raise UnreachableSourceError(f"cannot be read: {cause}") from error
        raise UnusableSourceError(f"cannot be decoded: {cause}") from error


def _file_frames(stored: StoredFile, view: View) -> Iterator[Frame]:
    with stored.open() as file:
        if file.read(len(POINTER_START)) == POINTER_START:
            raise UnusableSourceError(LFS_ADVICE)
        file.seek(0)
        if stored.suffix in IMAGE_SUFFIXES:
            try:
                yield from image_frames(file, view)
                return
            except UnidentifiedImageError:
                if stored.suffix not in _FFMPEG_IMAGE_SUFFIXES:
                    raise
        if missing := missing_bytes(file):
            raise UnusableSourceError(
                f"the file is truncated: at least {missing} bytes are missing"
            )
        is_video_on_disk = isinstance(stored, DiskFile) and stored.suffix not in IMAGE_SUFFIXES
        yield from video_frames(os.path.abspath(file.name) if is_video_on_disk else file, view)


def _folder_frames(folder: FrameFolder, view: View) -> Iterator[Frame]:
    size = None
    for number, image in enumerate(folder.frames()):
        try:
            frame = next(_file_frames(image, view._replace(segment=None)))
        except (UnusableSourceError, UnidentifiedImageError) as error:
            name = os.path.basename(image.path)
            raise UnusableSourceError(f"its frame {name} cannot be used: {error}") from error
        if (size := size or frame.size) != frame.size:
            raise UnusableSourceError(
                f"is captioned as one video, but has images of {size} and of {frame.size}; "
                "if they are stills, give each a caption file"
            )
        yield frame._replace(number=number, seconds=number / view.folder_fps)


def _within(segment: Segment, frames: Iterator[Frame]) -> Iterator[Frame]:
    end = step = position = 0.0
    for frame in frames:
        previous = position
        position = frame.number if segment.unit == "frames" else frame.seconds + _ROUNDING_SECONDS
        step = min(position - previous, 1)
        end = position + step
        if position >= segment.end:
            return
        if position >= segment.start:
            yield frame
    length = 0 if math.isinf(segment.end) else segment.end - segment.start
    if end <= segment.start + _LEAST_OF_SEGMENT * length:
        until = "" if math.isinf(segment.end) else f" to {segment.end:g}"
        raise UnusableSourceError(
            f"ends after {round(end, 1):g} {segment.unit}, but its row is from {segment.start:g}"
            f"{until}; if the files are cut already, give --whole-files"
        )
