"""Holds clips out for validation, so that none of their frames is trained on."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Literal

from dsv.prepare.manifest import Clip
from dsv.spool import DiskList, DiskMap

SplitBy = Literal["auto", "source", "time"]

_ENOUGH_SOURCES = 10
# With fewer, holding one out would cost over a quarter of the data.
_ENOUGH_TO_SPARE_ONE = 4


@dataclass
class _Video:
    """A file, with all its segments, sizes and lengths."""

    name: str
    starts: set[int] = field(default_factory=set)  # Of its clips.
    first_ends: dict[tuple[int, ...], int] = field(default_factory=dict)  # By shape.
    apart: int = 0  # How many of its clips share no frame.
    end: int = 0  # Of the last of those.

    def endings(self) -> list[int]:
        """The frames that it may be held out from, latest first. A clip of each shape trains."""
        spared = max(self.first_ends.values())
        return sorted((start for start in self.starts if start >= spared), reverse=True)


def split_clips(
    clips: DiskList[Clip], share: float, by: SplitBy
) -> tuple[DiskList[Clip], str | None]:
    """Marks about `share` of the sources, or of the clips, as validation; some always train.

    A dataset's own validation split is left as it is. Returns `clips` without the training clips
    that share a frame with a held-out one, and why none is held out if that is so.
    """
    if any(clip["split"] == "validation" for clip in clips):
        return clips, None
    if share == 0:
        return clips, "--validation is 0"

    videos = _gather_videos(clips)
    endings = sum(len(video.endings()) for video in videos.values())
    held_from: DiskMap[int] = DiskMap()  # The first held-out frame of a video.
    if by == "source" or (by == "auto" and (len(videos) >= _ENOUGH_SOURCES or not endings)):
        count = _count(share, len(videos), by == "source" or len(videos) >= _ENOUGH_TO_SPARE_ONE)
        for _, video in islice(videos.items(by_key=True), count):
            held_from[video.name] = 0
    elif endings:
        starts = sum(len(video.starts) for video in videos.values())
        apart = sum(video.apart for video in videos.values())
        count = min(endings, _count(share, starts, apart >= _ENOUGH_TO_SPARE_ONE))
        passed = taken = 0
        for _, video in videos.items(by_key=True):  # Each gives in proportion to its length.
            passed += len(own := video.endings())
            if due := (count * passed + endings // 2) // endings - taken:
                held_from[video.name] = own[due - 1]
                taken += due
    if len(held_from):
        return DiskList(_marked(clips, held_from)), None
    if by == "time" and not endings:
        return clips, "no video is long enough to spare its ending"
    return clips, f"it takes {_ENOUGH_TO_SPARE_ONE} clips to spare one, or a larger --validation"


def _count(share: float, total: int, at_least_one: bool) -> int:
    return max(0, min(max(int(share * total + 0.5), at_least_one), total - 1))


def _gather_videos(clips: DiskList[Clip]) -> DiskMap[_Video]:
    videos: DiskMap[_Video] = DiskMap()
    for name, run in groupby(clips, key=lambda clip: clip["source"]):
        # An order by hash ignores how files are named, and changes little when some are added.
        key = hashlib.sha256(name.encode()).hexdigest()
        video = videos.get(key) or _Video(name)
        for clip in run:
            (start, end), shape = clip["source_frames"], tuple(clip["shape"])
            video.starts.add(start)
            if start >= video.end:
                video.apart, video.end = video.apart + 1, end
            video.first_ends[shape] = min(end, video.first_ends.get(shape, end))
        videos[key] = video
    return videos


def _marked(clips: DiskList[Clip], held_from: DiskMap[int]) -> Iterator[Clip]:
    for clip in clips:
        start, end = clip["source_frames"]
        first = held_from.get(clip["source"])
        if first is not None and start >= first:
            clip["split"] = "validation"
        if first is None or start >= first or end <= first:
            yield clip
