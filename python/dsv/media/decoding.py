"""Decodes a video stream's packets into frames, marks the damaged ones, and deinterlaces."""

import heapq
from collections import deque
from collections.abc import Iterator
from fractions import Fraction
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import av
from av.video.frame import PictureType

from dsv.media import Segment
from dsv.media.image import MAX_PIXELS

# FFmpeg's own decoders for these leave the alpha plane out.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# In these containers a packet is one timestamped frame, so frames can be counted without decoding.
_COUNTABLE_FORMATS = ("mov", "matroska")
# These containers may timestamp frames in decoding order, which is wrong if there are B-frames.
_MISSTAMPING_FORMATS = ("avi", "mxf")
_MAX_REORDERED_FRAMES = 16

_Packet: TypeAlias = "av.Packet[Any]"


class Decoded(NamedTuple):
    frame: av.VideoFrame | None  # None for a packet that failed.
    damaged: bool


class Decoder:
    """Decodes a stream. `skipped` counts the frames skipped at its start, from time `first_pts`."""

    def __init__(self, container: av.container.InputContainer, stream: av.VideoStream) -> None:
        self._container = container
        self._stream = stream
        self._codec = stream.codec_context
        has_alpha = "1" in (stream.metadata.get(key) for key in ("alpha_mode", "ALPHA_MODE"))
        if has_alpha and (name := _ALPHA_DECODERS.get(self._codec.name)):
            codec = av.CodecContext.create(name, "r")
            assert isinstance(codec, av.VideoCodecContext)
            self._codec = codec
        self._codec.options = {"max_pixels": str(2 * MAX_PIXELS)}
        if self._codec.name == "hevc":  # By default this decoder ignores a damaged slice.
            self._codec.options["err_detect"] = "crccheck+explode"
        self.skipped = 0
        self.first_pts: int | None = None

    def frames(self, segment: Segment | None) -> Iterator[Decoded]:
        """Starts at or before the segment. Raises FFmpegError if no packet can be decoded."""
        # Theora repeats a frame with an empty packet, which would end the decoder's stream.
        packets = (p for p in self._container.demux(self._stream) if p.size or p.pts is None)
        if segment and self._container.format.name.startswith(_COUNTABLE_FORMATS):
            return _deinterlace(self._decode(self._skip_towards(segment, packets)))
        if self._container.format.name in _MISSTAMPING_FORMATS and self._codec.has_b_frames:
            return _deinterlace(_sort_timestamps(self._decode(packets)))
        return _deinterlace(self._decode(packets))

    def _skip_towards(self, segment: Segment, packets: Iterator[_Packet]) -> Iterator[_Packet]:
        group: list[_Packet] = []  # From the last key frame that is safely before the start.
        count = 0
        for packet in packets:
            if packet.pts is None:
                group.append(packet)
                break
            if not packet.is_discard and (self.first_pts is None or packet.pts < self.first_pts):
                self.first_pts = packet.pts
            if segment.unit == "frames":
                is_early = count + _MAX_REORDERED_FRAMES <= segment.start
            else:
                elapsed = (packet.pts - (self.first_pts or 0)) * Fraction(packet.time_base or 0)
                is_early = elapsed < segment.start
            if packet.is_keyframe and is_early:
                group, self.skipped = [], count
            group.append(packet)
            count += not packet.is_discard
            if packet.is_keyframe and not is_early:
                break
        if self.skipped:
            # Drop frames displayed before the key frame, since they depend on skipped packets.
            key = group[0].pts or 0
            usable = [packet for packet in group if packet.pts is None or packet.pts >= key]
            self.skipped += len(group) - len(usable)
            group = usable
        else:
            self.first_pts = None
        return chain(group, packets)

    def _decode(self, packets: Iterator[_Packet]) -> Iterator[Decoded]:
        broken = False
        broken_pts = None
        failure = None
        any_decoded = False
        # B-frames come out before the later frame that they are predicted from.
        waiting: list[av.VideoFrame] = []
        for packet in packets:
            try:
                frames = self._codec.decode(packet)
            except av.InvalidDataError as error:
                failure, broken, broken_pts = error, True, packet.pts
                yield from (Decoded(frame, True) for frame in (*waiting, None))
                waiting.clear()
                continue
            for frame in frames:
                any_decoded = True
                waiting.append(frame)
                if frame.pict_type == PictureType.B and len(waiting) <= _MAX_REORDERED_FRAMES:
                    continue
                broken |= any(frame.is_corrupt for frame in waiting)
                yield from (Decoded(earlier, broken) for earlier in waiting[:-1])
                waiting.clear()
                is_later = broken_pts is None or frame.pts is None or frame.pts > broken_pts
                if frame.key_frame and is_later and not frame.is_corrupt:
                    broken = False
                yield Decoded(frame, broken)
        yield from (Decoded(frame, broken or frame.is_corrupt) for frame in waiting)
        if failure and not any_decoded:
            raise failure


def _sort_timestamps(stream: Iterator[Decoded]) -> Iterator[Decoded]:
    """Keeps the frames in order, and reassigns their timestamps so that they ascend."""
    held: deque[Decoded] = deque()
    timestamps: list[int] = []

    def release() -> Decoded:
        decoded = held.popleft()
        if decoded.frame is not None and decoded.frame.pts is not None:
            decoded.frame.pts = heapq.heappop(timestamps)
        return decoded

    for decoded in stream:
        held.append(decoded)
        if decoded.frame is not None and decoded.frame.pts is not None:
            heapq.heappush(timestamps, decoded.frame.pts)
        if len(held) > _MAX_REORDERED_FRAMES:
            yield release()
    while held:
        yield release()


def _deinterlace(stream: Iterator[Decoded]) -> Iterator[Decoded]:
    """Deinterlaces the frames that are flagged as interlaced. The frame count is unchanged."""
    graph = None
    inside: deque[tuple[av.VideoFrame, bool]] = deque()

    def drain(graph: av.filter.Graph) -> Iterator[Decoded]:
        while inside:
            try:
                woven = graph.vpull()
            except (av.BlockingIOError, av.EOFError):
                return
            original, damaged = inside.popleft()
            woven.pts, woven.time_base = original.pts, original.time_base
            yield Decoded(woven, damaged)

    for frame, damaged in stream:
        if graph and (frame is None or _geometry(frame) != _geometry(inside[-1][0])):
            graph.vpush(None)
            yield from drain(graph)
            graph = None
        if frame is None or not (graph or frame.interlaced_frame):
            yield Decoded(frame, damaged)
            continue
        graph = graph or _deinterlacer(frame)
        inside.append((frame, damaged))
        graph.vpush(frame)
        yield from drain(graph)
    if graph:
        graph.vpush(None)
        yield from drain(graph)


def _geometry(frame: av.VideoFrame) -> tuple[int, int, str]:
    return frame.width, frame.height, frame.format.name


def _deinterlacer(frame: av.VideoFrame) -> av.filter.Graph:
    graph = av.filter.Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        time_base=str(frame.time_base or 1),
        colorspace=str(int(frame.colorspace)),
        range=str(int(frame.color_range)),
    )
    weave = graph.add("bwdif", mode="send_frame", deint="interlaced")
    graph.link_nodes(source, weave, graph.add("buffersink")).configure()
    return graph
