"""Reads a video's sound in stereo, placing every sample by its timestamp."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import av
import numpy as np
from numpy.typing import NDArray

from dsv.errors import UnreachableSourceError, UnusableSourceError
from dsv.media import IMAGE_SUFFIXES
from dsv.media.storage import DiskFile, FrameFolder, Media
from dsv.media.video import open_container

_SIDECAR_SUFFIXES = (".wav", ".flac", ".m4a", ".mp3", ".opus")
# Containers round their timestamps, so only a larger difference is a gap or an overlap.
_JITTER_SECONDS = 0.02
# Decoders and resamplers need some sound from before the first sample that is wanted.
_LEAD_IN_SECONDS = 1.0


class Excerpt(NamedTuple):
    samples: NDArray[np.float32]  # [2, length], from -1 to 1.
    recorded: NDArray[np.bool_]  # [length]; False where the file has no sound.


class _Piece(NamedTuple):
    begin: int  # In samples, on the file's clock.
    samples: NDArray[np.float32]

    @property
    def end(self) -> int:
        return self.begin + int(self.samples.shape[1])


def find_sidecar(media: Media) -> DiskFile | None:
    """Finds a separate sound file named after a video, such as walk.wav for walk.mp4 or walk/."""
    if isinstance(media, FrameFolder):
        stem = media.path.rstrip(os.sep)
    elif isinstance(media, DiskFile) and media.suffix not in IMAGE_SUFFIXES:
        stem = os.path.splitext(media.path)[0]
    else:
        return None
    paths = (stem + suffix for lower in _SIDECAR_SUFFIXES for suffix in (lower, lower.upper()))
    return next((DiskFile(path) for path in paths if os.path.isfile(path)), None)


@contextmanager
def open_soundtrack(media: Media, rate: int) -> Iterator["Soundtrack | None"]:
    """Yields the sound, or None if there is none. A separate sound file overrides the video's."""
    sidecar = find_sidecar(media)
    stored = sidecar or media
    if isinstance(stored, FrameFolder) or stored.suffix in IMAGE_SUFFIXES:
        yield None
        return
    with ExitStack() as stack:
        with _reading("sound file" if sidecar else "sound"):
            file = stack.enter_context(stored.open())
            source = os.path.abspath(stored.path) if isinstance(stored, DiskFile) else file
            container = stack.enter_context(open_container(source))
            stream = container.streams.best("audio")
        if isinstance(stream, av.AudioStream):
            yield Soundtrack(stream, rate, is_sidecar=sidecar is not None)
        else:
            yield None


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (av.FFmpegError, OSError, ValueError, UnusableSourceError) as error:
        cause = getattr(error, "strerror", None) or error
        if isinstance(error, OSError) and error.errno:
            raise UnreachableSourceError(f"its {what} cannot be read: {cause}") from error
        raise UnusableSourceError(f"its {what} cannot be decoded: {cause}") from error


class Soundtrack:
    """Decodes sound on demand, and keeps only the samples that a later excerpt may need."""

    def __init__(self, stream: av.AudioStream, rate: int, *, is_sidecar: bool) -> None:
        self.fault: str | None = None  # Why some of the file's sound could not be used.
        self._stream = stream
        self._rate = rate
        self._is_sidecar = is_sidecar
        self._wanted_from = 0.0  # In seconds, on the file's clock.
        self._unread = self._resample(self._decode())
        self._held: deque[_Piece] = deque()

    def excerpt(self, origin: float, start: float, length: int) -> Excerpt:
        """The `length` samples that begin `start` seconds after the video's first frame.

        `origin` is that frame's timestamp. `start` must not decrease from one call to the next.
        """
        if self._is_sidecar:  # A separate sound file starts when the video starts.
            origin = float((self._stream.start_time or 0) * (self._stream.time_base or 0))
        self._wanted_from = origin + start
        begin = round(self._wanted_from * self._rate)
        with _reading("sound"):
            while not self._held or self._held[-1].end < begin + length:
                if (piece := next(self._unread, None)) is None:
                    break
                if piece.end > begin:
                    self._held.append(piece)
        while self._held and self._held[0].end <= begin:
            self._held.popleft()

        samples, recorded = np.zeros((2, length), np.float32), np.zeros(length, np.bool_)
        for piece in self._held:
            first, last = max(piece.begin, begin), min(piece.end, begin + length)
            if first < last:
                here = slice(first - begin, last - begin)
                # A mono piece fills both channels.
                samples[:, here] = piece.samples[:, first - piece.begin : last - piece.begin]
                recorded[here] = True
        return Excerpt(np.nan_to_num(samples).clip(-1, 1), recorded)

    def _decode(self) -> Iterator[av.AudioFrame]:
        stream = self._stream
        if stream.codec_context is None:
            self.fault = "its sound has a codec that is not known"
            return
        assert isinstance(stream.container, av.container.InputContainer)
        latest = -np.inf
        for packet in stream.container.demux(stream):
            if packet.pts is not None and packet.time_base:
                seconds = float(packet.pts * packet.time_base)
                if seconds < latest - _LEAD_IN_SECONDS:
                    self.fault = "its timestamps start again, so its later sound cannot be placed"
                    return
                latest = max(latest, seconds)
                end = seconds + float((packet.duration or np.inf) * packet.time_base)
                if end < self._wanted_from - _LEAD_IN_SECONDS:
                    continue
            try:
                yield from packet.decode()
            except av.FFmpegError:
                self.fault = "some of its sound is damaged"

    def _resample(self, frames: Iterator[av.AudioFrame]) -> Iterator[_Piece]:
        """Starts a new resampler after each gap, and wherever the sound's format changes."""
        resampler: av.AudioResampler | None = None
        kind = None
        due, position = 0.0, 0  # The next input's time, and the next output sample's index.

        def convert(frame: av.AudioFrame | None) -> Iterator[_Piece]:
            nonlocal position
            for converted in resampler.resample(frame) if resampler else ():
                yield _Piece(position, np.asarray(converted.to_ndarray(), np.float32))
                position += converted.samples

        for frame in frames:
            seconds = due if frame.time is None else frame.time
            own_kind = frame.format.name, frame.layout.name, frame.sample_rate
            if own_kind != kind or abs(seconds - due) > _JITTER_SECONDS:
                yield from convert(None)
                layout = "mono" if frame.layout.nb_channels == 1 else "stereo"
                # The option scales a downmix of surround sound, so that it cannot clip.
                resampler = av.AudioResampler(
                    "fltp", layout, self._rate, options={"rematrix_maxval": "1"}
                )
                kind, due, position = own_kind, seconds, round(seconds * self._rate)
            due += frame.samples / frame.sample_rate
            yield from convert(frame)
        yield from convert(None)
