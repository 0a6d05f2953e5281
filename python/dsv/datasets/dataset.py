"""A dataset with its layout taken away."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, TypedDict


class Source(NamedTuple):
    """A video or image with its caption, which may be empty."""

    name: str  # Relative to the dataset's folder where possible.
    path: Path
    caption: str


class Skipped(TypedDict):
    source: str
    reason: str


class Note(TypedDict):
    """Something that was changed to make a source fit."""

    source: str
    note: str


@dataclass
class Dataset:
    layout: str
    sources: list[Source] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)


@dataclass(frozen=True)
class Hints:
    """What the user says where a layout cannot be told from its files."""

    video_column: str | None = None
    caption_column: str | None = None
    videos: Path | None = None  # Where the files that a table names are.
    encoding: str | None = None  # Of text files that are not Unicode.
    sidecars: bool = False  # Ignore tables.


class Entry(NamedTuple):
    """A row of a table or list."""

    file: str  # As written there.
    captions: list[str] | None  # None if the table has no place for captions.
    fault: str | None = None  # Why the row cannot be used.
