"""Decodes a video with FFmpeg, without trusting the frame count and rate in its header."""

import math
import struct
from collections.abc import Iterator
from functools import cache, partial
from typing import BinaryIO, NoReturn

import av
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter
from PIL import Image

from dsv.errors import UnusableSourceError
from dsv.media import Frame, Pixels, Size, View, colour
from dsv.media.decoding import Decoder
from dsv.media.image import check_crop, check_size, fit_picture

_FALLBACK_FPS = 25
_SCALING = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_BT709, _UNSPECIFIED = 1, 2


def open_container(file: BinaryIO | str) -> av.container.InputContainer:
    # A playlist disguised as a video must not be able to open network connections.
    options = {"protocol_whitelist": "file"}
    return av.open(file, "r", options=options, metadata_errors="replace")


def video_frames(file: BinaryIO | str, view: View) -> Iterator[Frame]:
    """Yields the frames from the start of the view's segment, or earlier, to the video's end."""
    with open_container(file) as container:
        stream = container.streams.best("video")
        if not isinstance(stream, av.VideoStream):
            raise UnusableSourceError("the file has no video stream")
        if stream.codec_context is None:
            raise UnusableSourceError("cannot be decoded: its codec is not known")
        check_size(stream.width, stream.height)
        interval = 1 / float(stream.guessed_rate or _FALLBACK_FPS)
        tick = float(stream.time_base or 0)
        renderer = _Renderer(float(stream.sample_aspect_ratio or 1), view)
        decoder = Decoder(container, stream)
        frames = decoder.frames(view.segment)
        origin = decoder.first_pts
        seconds = -interval
        for number, (frame, damaged) in enumerate(frames, decoder.skipped):
            stamp = -math.inf
            if frame is not None and frame.pts is not None:
                origin = frame.pts if origin is None else origin
                stamp = (frame.pts - origin) * tick
            seconds = stamp if stamp > seconds else seconds + interval * (frame is not None)
            if frame is None:
                yield Frame(number, seconds, Size(1, 1), _nothing_to_render, damaged)
            else:
                size, render = renderer.displayed_size(frame), partial(renderer.render, frame)
                yield Frame(
                    number, seconds, size, render, damaged, (origin or 0) * tick, 1 / interval
                )


def _nothing_to_render(_: Size) -> NoReturn:
    raise UnusableSourceError("cannot be decoded: a frame is damaged")


class _Renderer:
    def __init__(self, pixel_aspect: float, view: View) -> None:
        self._pixel_aspect = pixel_aspect
        self._view = view
        self._scaler = VideoReformatter()
        self._first: tuple[int, bool, bytes | None] | None = None

    def displayed_size(self, frame: av.VideoFrame) -> Size:
        """Returns the frame's size as displayed. This must be called before `render`."""
        if self._first is None:  # Reading side data is slow, and it holds for the whole stream.
            profile = frame.side_data.get("ICC_PROFILE")
            self._first = (*_orientation(frame), bytes(profile) if profile is not None else None)
        sideways = self._first[0] % 2 == 1
        width, height = (frame.height, frame.width) if sideways else (frame.width, frame.height)
        if crop := self._view.crop:
            check_crop(crop, Size(width, height))
            width, height = crop.right - crop.left, crop.bottom - crop.top
        if sideways:
            return Size(width, max(1, round(height * self._pixel_aspect)))
        return Size(max(1, round(width * self._pixel_aspect)), height)

    def render(self, frame: av.VideoFrame, size: Size) -> Pixels:
        assert self._first is not None
        # As players do: HD is BT.709 unless it says otherwise, and SD is BT.601.
        is_hd = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        if frame.colorspace == _UNSPECIFIED and is_hd and not frame.format.is_rgb:
            frame.colorspace = _BT709
        colours = self._first[2] or colour.space_to_convert(frame.color_primaries, frame.color_trc)
        shown = self.displayed_size(frame)
        has_alpha = _may_be_transparent(frame.format.name)

        if has_alpha or self._view.crop or isinstance(colours, bytes):
            whole = self._upright(frame, None, "rgba" if has_alpha else "rgb24")
            picture = Image.fromarray(whole).crop(self._view.crop)
            picture = picture.resize(shown, Image.Resampling.BICUBIC)
            return fit_picture(picture, colours, self._view.background, size)

        width = max(size.width, round(size.height * shown.aspect))
        height = max(size.height, round(size.width / shown.aspect))
        pixels = self._upright(frame, Size(width, height), "rgb48le" if colours else "rgb24")
        top, left = (height - size.height) // 2, (width - size.width) // 2
        pixels = pixels[top : top + size.height, left : left + size.width]
        if colours:
            return colour.convert(pixels.astype(np.uint16), colours)
        return pixels.astype(np.uint8)

    def _upright(self, frame: av.VideoFrame, size: Size | None, pixel_format: str) -> Pixels:
        assert self._first is not None
        quarter_turns, mirrored, _ = self._first
        width, height = (size[:: -1 if quarter_turns % 2 else 1]) if size else (None, None)
        try:
            # Several files are decoded in parallel, so more threads here would not help.
            scaled = self._scaler.reformat(
                frame, width, height, format=pixel_format, interpolation=_SCALING, threads=1
            )
        except av.FFmpegError as error:
            raise UnusableSourceError(f"cannot be converted to RGB: {error.strerror}") from error
        pixels: Pixels = np.rot90(scaled.to_ndarray(), quarter_turns)
        return pixels[:, :: -1 if mirrored else 1]


@cache
def _may_be_transparent(pixel_format: str) -> bool:
    described = av.VideoFormat(pixel_format)
    return described.has_palette or any(part.is_alpha for part in described.components)


def _orientation(frame: av.VideoFrame) -> tuple[int, bool]:
    """Anticlockwise quarter turns, and whether to mirror left and right after them."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return 0, False
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
    mirrored = a * d < b * c
    return round(math.atan2(-b, -a if mirrored else a) / (math.pi / 2)) % 4, mirrored
