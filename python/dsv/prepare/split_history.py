"""Remembers how a folder has split each video, so that a later version splits it the same way."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dsv.files import atomic_file
from dsv.prepare.manifest import MANIFEST_NAME, Clip, read_clips
from dsv.spool import DiskMap

# A video's split is stored as its first held-out frame. It is 0 if the whole video is held out, and
# this value if none of it is.
ALL_TRAINING = math.inf
_FILE = "tensors/splits.jsonl"


class SplitHistory:
    """Stores each video's split by content hash and by name, even after the video is removed."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / _FILE
        self._splits: DiskMap[float] = DiskMap()
        # The manifest gives the splits of a folder that has no history, or has a damaged one.
        if (folder / MANIFEST_NAME).exists():
            for name, split in _splits_by_name(read_clips(folder / MANIFEST_NAME)).items():
                self._splits[_name_key(name)] = split
        with suppress(FileNotFoundError), self._path.open("rb") as file:
            for line in file:
                with suppress(ValueError, TypeError, AttributeError):
                    key, frame = json.loads(line)
                    self._splits[key] = ALL_TRAINING if frame is None else int(frame)

    def split_of(self, name: str, digests: Iterable[str]) -> float | None:
        """Returns None for a new video. Content is matched first, since files get renamed."""
        known = [split for split in map(self._splits.get, digests) if split is not None]
        return max(known) if known else self._splits.get(_name_key(name))

    def save(self, clips: Iterable[Clip], digests: DiskMap[list[str]]) -> None:
        """Adds the splits of `clips`. `digests` maps each source's name to its content hashes."""
        newest: DiskMap[float] = DiskMap()
        for name, split in _splits_by_name(clips).items():
            for key in (_name_key(name), *(digests.get(name) or ())):
                self._splits[key] = newest[key] = max(split, newest.get(key) or 0)
        with atomic_file(self._path) as file:
            for key, split in self._splits.items():
                line = json.dumps([key, None if split == ALL_TRAINING else split])
                file.write(line.encode() + b"\n")


def _name_key(name: str) -> str:
    return f"name {name}"


def _splits_by_name(clips: Iterable[Clip]) -> DiskMap[float]:
    # For each source: the end of the last training clip, and the start of the first held-out one.
    bounds: DiskMap[tuple[int, float]] = DiskMap()
    for clip in clips:
        name, (start, end) = str(clip.get("source")), clip.get("source_frames") or (0, 1)
        trained, held = bounds.get(name) or (0, ALL_TRAINING)
        is_held = clip.get("split") == "validation"
        bounds[name] = (trained, min(held, start)) if is_held else (max(trained, end), held)
    splits: DiskMap[float] = DiskMap()
    for name, (trained, held) in bounds.items():
        splits[name] = 0 if not trained else held if held >= trained else ALL_TRAINING
    return splits
