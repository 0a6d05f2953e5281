"""The videos and captions of a dataset, in one form whatever layout they were read from."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict

from dsv.media import Box, Segment, TimeUnit
from dsv.media.storage import Media
from dsv.spool import DiskList

Split = Literal["train", "validation", "test"]
MAX_REPEATS = 10_000
PROMPT_LIST = "a list of prompts"  # The layout of a dataset that has no videos.


class Source(NamedTuple):
    """A video, a part of one, an image, or a prompt alone."""

    name: str  # Relative to the dataset's folder where possible.
    media: Media | None  # None for a prompt.
    captions: tuple[str, ...]  # The tuple may be empty, but no caption in it is.
    segment: Segment | None = None
    crop: Box | None = None
    mask: Media | None = None
    repeats: int = 1
    split: Split | None = None  # It is set if the dataset names a split.


class Skipped(TypedDict):
    source: str
    reason: str


class Note(TypedDict):
    """A warning that a source was adjusted, or is used in a way that the user may not expect."""

    source: str
    kind: str  # One of the kinds that prepare/findings.py lists.
    note: str


@dataclass
class Dataset:
    layout: str
    sources: DiskList[Source] = field(default_factory=DiskList)
    skipped: DiskList[Skipped] = field(default_factory=DiskList)
    notes: DiskList[Note] = field(default_factory=DiskList)

    def skip(self, source: str, reason: str) -> None:
        self.skipped.append(Skipped(source=storable(source), reason=storable(reason)))

    def note(self, source: str, kind: str, note: str) -> None:
        self.notes.append(Note(source=storable(source), kind=kind, note=storable(note)))


@dataclass(frozen=True)
class Hints:
    """The user's options for reading a dataset whose files alone are ambiguous."""

    video_column: str | None = None
    caption_column: str | None = None
    videos: Path | None = None  # The folder that holds the files that a table names.
    encoding: str | None = None  # The encoding of text files that are not Unicode.
    sidecars: bool = False  # Ignore tables and dataset files.
    caption_lines: bool = False  # Each line of a caption is a caption of its own.
    time_unit: TimeUnit | None = None  # The unit of columns called just "start" and "end".
    whole_files: bool = False  # Ignore a table's times and crops.
    frame_folders: bool = False  # Every folder of numbered images is a video.
    ignore_splits: bool = False
    ignore_masks: bool = False
    prompts_only: bool = False  # Read the captions, and ignore any column of file names.


class Entry(NamedTuple):
    """A row of a table or list."""

    file: str  # The path as the table spells it.
    captions: list[str] | None  # None if the table has no place for captions.
    fault: str | None = None  # Why the row cannot be used.
    segment: Segment | None = None
    crop: Box | None = None
    mask: str | None = None  # The mask's path as the table spells it.
    repeats: int = 1
    split: Split | None = None
    media: Media | None = None  # It is set if the table itself holds the file's bytes.


def storable(text: str) -> str:
    """Replaces lone surrogates, which JSON and file names allow but UTF-8 does not."""
    return text.encode(errors="replace").decode()
