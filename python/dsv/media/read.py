"""Decodes a video or an image frame by frame. Counts and rates in headers are not believed."""

import math
import struct
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image, ImageOps, ImageSequence, UnidentifiedImageError

from dsv.errors import UnusableSourceError
from dsv.media import IMAGE_SUFFIXES, Frame, Pixels, Size
from dsv.media.truncation import missing_bytes

_FALLBACK_FPS = 25
_ANIMATED_FORMATS = ("GIF", "WEBP", "PNG", "AVIF")
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def read_frames(path: Path) -> Generator[Frame, None, None]:
    """Yields frames at rising times. Raises UnusableSourceError, perhaps after some frames."""
    try:
        if path.stat().st_size == 0:
            raise UnusableSourceError("the file is empty")
        yield from (_image_frames if path.suffix.lower() in IMAGE_SUFFIXES else _video_frames)(path)
    except UnidentifiedImageError as error:
        raise UnusableSourceError("cannot be decoded: not a known image format") from error
    # Pillow reports a damaged file by any of the last three.
    except (
        av.FFmpegError,
        Image.DecompressionBombError,
        OSError,
        SyntaxError,
        ValueError,
    ) as error:
        cause = getattr(error, "strerror", None) or error
        raise UnusableSourceError(f"cannot be decoded: {cause}") from error


def _video_frames(path: Path) -> Iterator[Frame]:
    if missing := missing_bytes(path):
        raise UnusableSourceError(f"the file is truncated: at least {missing} bytes are missing")
    # A playlist with a video's name must not make us fetch anything.
    options = {"protocol_whitelist": "file"}
    with av.open(str(path.absolute()), options=options, metadata_errors="replace") as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise UnusableSourceError("the file has no video stream")
        interval = 1 / float(stream.guessed_rate or _FALLBACK_FPS)
        pixel_aspect = float(stream.sample_aspect_ratio or 1)
        scaler = VideoReformatter()
        seconds = -interval
        for packet in container.demux(stream):
            # Theora repeats a frame with an empty packet, which a decoder takes for the end.
            if packet.size == 0 and packet.pts is not None:
                continue
            for frame in packet.decode():
                assert isinstance(frame, av.VideoFrame)
                stamped = frame.pts is not None and frame.time > seconds
                seconds = frame.time if stamped else seconds + interval
                yield _upright(frame, seconds, pixel_aspect, scaler)


def _upright(
    frame: av.VideoFrame, seconds: float, pixel_aspect: float, scaler: VideoReformatter
) -> Frame:
    quarter_turns, mirrored = _orientation(frame)
    sideways = quarter_turns % 2 == 1
    aspect = frame.width * pixel_aspect / frame.height
    if sideways:
        aspect = 1 / aspect

    def render(size: Size) -> Pixels:
        width = max(size.width, round(size.height * aspect))
        height = max(size.height, round(size.width / aspect))
        stored = Size(height, width) if sideways else Size(width, height)
        try:
            scaled = scaler.reformat(frame, *stored, format="rgb24", interpolation=_SCALING)
        except av.FFmpegError as error:
            raise UnusableSourceError(f"cannot be converted to RGB: {error.strerror}") from error
        pixels = np.rot90(scaled.to_ndarray(), quarter_turns)[:, :: -1 if mirrored else 1]
        top, left = (height - size.height) // 2, (width - size.width) // 2
        return pixels[top : top + size.height, left : left + size.width].astype(np.uint8)

    return Frame(seconds, aspect, render)


def _orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Anticlockwise quarter turns, and whether to mirror left and right after them."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0, False
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    mirrored = a * d < b * c
    return round(math.atan2(-b, -a if mirrored else a) / (math.pi / 2)) % 4, mirrored


def _image_frames(path: Path) -> Iterator[Frame]:
    with Image.open(path) as image:
        # The further pictures of a JPEG or TIFF are previews or pages, not motion.
        pictures = ImageSequence.Iterator(image) if image.format in _ANIMATED_FORMATS else [image]
        seconds = 0.0
        for picture in pictures:
            rgb = _to_rgb(ImageOps.exif_transpose(picture))
            yield Frame(seconds, rgb.width / rgb.height, partial(_fit_image, rgb))
            seconds += (picture.info.get("duration") or 1000 / _FALLBACK_FPS) / 1000


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16"):  # Pillow would clamp these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    white = Image.new("RGBA", image.size, "white")
    return Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")


def _fit_image(image: Image.Image, size: Size) -> Pixels:
    return np.asarray(ImageOps.fit(image, size, Image.Resampling.BICUBIC))
