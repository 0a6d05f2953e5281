"""Holds clips out for validation, so that none of their frames is trained on."""

import hashlib
from collections import defaultdict
from typing import Literal

from dsv.prepare.manifest import Clip

SplitBy = Literal["auto", "source", "time"]

_ENOUGH_SOURCES = 10


def split_clips(clips: list[Clip], share: float, by: SplitBy) -> list[Clip]:
    """Marks about `share` of the sources, or of the clips, as validation; some always train.

    Returns `clips` without the training clips that share a frame with a held-out one.
    """
    by_source: dict[str, list[Clip]] = defaultdict(list)
    # An order by hash ignores how files are named, and changes little when some are added.
    for clip in sorted(clips, key=lambda clip: hashlib.sha256(clip["source"].encode()).digest()):
        by_source[clip["source"]].append(clip)
    sources = list(by_source.values())

    if by == "source" or (by == "auto" and len(sources) >= _ENOUGH_SOURCES):
        count = min(max(1, round(share * len(sources))), len(sources) - 1) if share else 0
        held_out = [clip for source in sources[:count] for clip in source]
    else:
        held_out = _endings(sources, int(share * len(clips) + 0.5))

    first_held_out: dict[str, int] = {}
    for clip in held_out:
        clip["split"] = "validation"
        start = clip["source_frames"][0]
        first_held_out[clip["source"]] = min(start, first_held_out.get(clip["source"], start))

    def leaks(clip: Clip) -> bool:
        end = clip["source_frames"][1]
        return clip["split"] == "train" and end > first_held_out.get(clip["source"], end)

    return [clip for clip in clips if not leaks(clip)]


def _endings(sources: list[list[Clip]], count: int) -> list[Clip]:
    """The last clips of the sources, each in proportion to its length, sparing its first clip."""
    candidates = []
    for source in sources:
        first_end = min(clip["source_frames"][1] for clip in source)
        latest_first = sorted(source, key=lambda clip: clip["source_frames"], reverse=True)
        candidates += [
            (place / len(source), clip)
            for place, clip in enumerate(latest_first)
            if clip["source_frames"][0] >= first_end
        ]
    candidates.sort(key=lambda candidate: candidate[0])
    return [clip for _, clip in candidates[:count]]
