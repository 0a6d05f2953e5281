"""Writes videos that browsers and phones play."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace

from dsv.files import atomic_file
from dsv.media import Pixels, Sound

_BT709 = 1  # H.264's code for that matrix.
_AAC_RATE = 48_000
_AAC_BITS_PER_SECOND = 192_000


def write_mp4(
    path: Path, frames: Pixels, fps: float, comment: str | None = None, sound: Sound | None = None
) -> None:
    """Writes [frames, height, width, 3] as H.264, and the sound as AAC.

    An odd width or height is padded by one pixel, as 4:2:0 chroma subsampling requires.
    """
    _, height, width, _ = frames.shape
    frames = np.pad(frames, ((0, 0), (0, height % 2), (0, width % 2), (0, 0)), mode="edge")
    with atomic_file(path) as file, av.open(file, "w", format="mp4") as container:
        if comment:
            container.metadata["comment"] = comment
        rate = Fraction(fps).limit_denominator(1001)
        stream = container.add_stream("libx264", rate, {"crf": "16", "preset": "veryfast"})
        stream.height, stream.width = frames.shape[1:3]
        stream.pix_fmt = "yuv420p"
        stream.codec_context.colorspace = _BT709
        stream.codec_context.color_range = ColorRange.MPEG
        if sound:
            _write_sound(container, sound)
        for pixels in frames:
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24").reformat(
                format="yuv420p", dst_colorspace=Colorspace.ITU709, dst_color_range=ColorRange.MPEG
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _write_sound(container: av.container.OutputContainer, sound: Sound) -> None:
    stream = container.add_stream("aac", _AAC_RATE, layout="stereo", bit_rate=_AAC_BITS_PER_SECOND)
    samples = np.ascontiguousarray(sound.samples.clip(-1, 1), np.float32)
    frame = av.AudioFrame.from_ndarray(samples, format="fltp", layout="stereo")
    frame.sample_rate, frame.time_base, frame.pts = sound.rate, Fraction(1, sound.rate), 0
    container.mux([*stream.encode(frame), *stream.encode(None)])
