"""Holds clips out for validation, so that none of their frames is trained on."""

import hashlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Any, Literal, NamedTuple

from dsv.prepare.manifest import Clip
from dsv.prepare.split_history import ALL_TRAINING, SplitHistory
from dsv.spool import DiskList, DiskMap

SplitBy = Literal["auto", "source", "time"]

DEFAULT_SHARE = 0.05
_ENOUGH_SOURCES = 10
# With fewer videos or clips than this, holding one out would cost over a quarter of the data.
_ENOUGH_TO_SPARE_ONE = 4


class SplitRequest(NamedTuple):
    share: float
    by: SplitBy
    is_changed: bool  # Whether it differs from the last run's. Only then are videos split again.


def split_request(
    share: float | None, by: SplitBy | None, stored: Mapping[str, Any]
) -> SplitRequest:
    """Returns the request. An omitted flag keeps its `stored` value from the manifest."""
    last = stored.get("validation", DEFAULT_SHARE), stored.get("split_by", "auto")
    wanted = last[0] if share is None else share, by or last[1]
    return SplitRequest(*wanted, is_changed=bool(stored) and wanted != last)


class Split(NamedTuple):
    clips: DiskList[Clip]  # Training clips that share a frame with a held-out one are left out.
    why_no_validation: str | None
    notes: DiskList[tuple[str, str]]  # Each is a source's name and a text.


@dataclass
class _Video:
    """A file and its copies, with all their segments, sizes and lengths."""

    names: list[str] = field(default_factory=list)
    earlier: float | None = None  # Its first held-out frame in earlier runs; None if it is new.
    starts: set[int] = field(default_factory=set)  # The first frames of its clips.
    first_ends: dict[tuple[int, ...], int] = field(default_factory=dict)  # By clip shape.
    apart: int = 0  # The number of its clips that do not overlap each other.
    end: int = 0  # The end of the last clip counted in `apart`.

    def endings(self) -> list[int]:
        """Returns where validation could start, latest first, sparing a clip of each shape."""
        spared = max(self.first_ends.values())
        return sorted((start for start in self.starts if start >= spared), reverse=True)

    def kept_split(self) -> float:
        """Returns the earlier first held-out frame, moved forward to the start of a clip."""
        if not self.earlier:
            return 0
        return min((end for end in self.endings() if end >= self.earlier), default=ALL_TRAINING)


def split_clips(
    clips: DiskList[Clip], digests: DiskMap[list[str]], history: SplitHistory, request: SplitRequest
) -> Split:
    """Marks about the requested share of the videos, or of the clips, as validation.

    Some clips are always left for training, and a dataset's own validation split is kept unchanged.
    `digests` maps each source's name to the hashes of its content.
    """
    copies = _Copies(digests)
    if any(clip["split"] == "validation" for clip in clips):
        return Split(clips, None, DiskList(_copies_in_both_splits(clips, copies)))
    if request.share == 0:
        return Split(clips, "--validation is 0", DiskList())

    videos = _gather_videos(clips, copies, history)
    # If only held-out videos are left, some of them have to train.
    keeps_splits = not request.is_changed and any(video.earlier != 0 for video in videos)
    kept = DiskList(video for video in videos if keeps_splits and video.earlier is not None)
    free = DiskList(video for video in videos if not keeps_splits or video.earlier is None)

    held_from: DiskMap[float] = DiskMap()
    notes: DiskList[tuple[str, str]] = DiskList()
    for video, first in _choose(videos, kept, free, request):
        for name in video.names:
            held_from[name] = first
            if first < (video.earlier or 0):
                notes.append((name, "is now held out, though an earlier version trains on it"))
    if len(held_from):
        return Split(DiskList(_marked(clips, held_from)), None, notes)
    if request.by == "time" and not any(video.endings() for video in videos):
        why = "no video is long enough for its ending to be held out"
    elif len(kept):
        why = "files keep their earlier split; give another --validation to split them again"
    else:
        why = f"that needs at least {_ENOUGH_TO_SPARE_ONE} clips, or a larger --validation"
    return Split(clips, why, notes)


def _choose(
    videos: DiskList[_Video], kept: DiskList[_Video], free: DiskList[_Video], request: SplitRequest
) -> Iterator[tuple[_Video, float]]:
    """Yields each video that is held out, wholly or in part, and its first held-out frame."""
    held_videos = held_starts = 0
    for video in kept:
        if (first := video.kept_split()) != ALL_TRAINING:
            held_videos += 1
            held_starts += sum(start >= first for start in video.starts)
            yield video, first

    share, by, _ = request
    is_whole = len(videos) >= _ENOUGH_SOURCES or not any(video.endings() for video in videos)
    if by == "source" or (by == "auto" and is_whole):
        at_least_one = by == "source" or len(videos) >= _ENOUGH_TO_SPARE_ONE
        count = _count(share, len(videos), at_least_one) - held_videos
        if len(kept):  # At most half of the newly added files are held out.
            count = min(count, len(free) // 2)
        yield from ((video, 0) for video in islice(free, max(count, 0)))
    elif endings := sum(len(video.endings()) for video in free):
        starts = sum(len(video.starts) for video in videos)
        at_least_one = sum(video.apart for video in videos) >= _ENOUGH_TO_SPARE_ONE
        count = min(endings, max(_count(share, starts, at_least_one) - held_starts, 0))
        passed = taken = 0
        for video in free:  # Each gives clips in proportion to its length.
            passed += len(own := video.endings())
            if due := (count * passed + endings // 2) // endings - taken:
                yield video, own[due - 1]
                taken += due


def _count(share: float, total: int, at_least_one: bool) -> int:
    return max(0, min(max(int(share * total + 0.5), at_least_one), total - 1))


class _Copies:
    """Groups the sources that share a digest, by union-find."""

    def __init__(self, digests: DiskMap[list[str]]) -> None:
        self.digests = digests
        self._parents: DiskMap[str] = DiskMap()
        first_names: DiskMap[str] = DiskMap()
        for name, own in digests.items():
            for digest in own:
                if (first := first_names.get(digest)) is None:
                    first_names[digest] = name
                elif (root := self.original(first)) != (other := self.original(name)):
                    self._parents[other] = root

    def original(self, name: str) -> str:
        """The one name that stands for a source and all its copies."""
        while (parent := self._parents.get(name)) is not None:
            name = parent
        return name


def _copies_in_both_splits(clips: DiskList[Clip], copies: _Copies) -> Iterator[tuple[str, str]]:
    trained: DiskMap[str] = DiskMap()
    for name, _ in groupby(clip["source"] for clip in clips if clip["split"] == "train"):
        trained[copies.original(name)] = name
    for name, _ in groupby(clip["source"] for clip in clips if clip["split"] == "validation"):
        if (twin := trained.get(copies.original(name))) not in (None, name):
            yield name, f"is held out by the dataset, but is a copy of {twin}, which is trained on"


def _gather_videos(
    clips: DiskList[Clip], copies: _Copies, history: SplitHistory
) -> DiskList[_Video]:
    """Returns the videos in the order to hold them out: held out before, new, then trained on."""
    videos: DiskMap[_Video] = DiskMap()
    for name, run in groupby(clips, key=lambda clip: clip["source"]):
        video = videos.get(original := copies.original(name)) or _Video()
        if name not in video.names[-1:]:
            video.names.append(name)
            earlier = history.split_of(name, copies.digests.get(name) or ())
            if earlier is not None:  # If any copy was trained on, they all train.
                video.earlier = max(earlier, video.earlier or 0)
        for clip in run:
            (start, end), shape = clip["source_frames"], tuple(clip["shape"])
            video.starts.add(start)
            if start >= video.end:
                video.apart, video.end = video.apart + 1, end
            video.first_ends[shape] = min(end, video.first_ends.get(shape, end))
        videos[original] = video

    ordered: DiskMap[_Video] = DiskMap()
    for original, video in videos.items():
        rank = 1 if video.earlier is None else 2 if video.earlier == ALL_TRAINING else 0
        # Sorting by hash makes the choice independent of the order of the file names.
        ordered[f"{rank} {hashlib.sha256(original.encode()).hexdigest()}"] = video
    return DiskList(video for _, video in ordered.items(by_key=True))


def _marked(clips: DiskList[Clip], held_from: DiskMap[float]) -> Iterator[Clip]:
    for clip in clips:
        start, end = clip["source_frames"]
        first = held_from.get(clip["source"])
        if first is not None and start >= first:
            clip["split"] = "validation"
        if first is None or start >= first or end <= first:
            yield clip
