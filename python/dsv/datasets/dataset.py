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
