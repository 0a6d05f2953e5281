"""Records what `dsv prepare` has finished, so that a later run prepares only what is missing."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from dsv.files import atomic_file
from dsv.spool import DiskMap

JOURNAL_NAME = "journal.jsonl"
_PART_JOURNALS = "journal-*.jsonl"
_VERSION = 3


class StoredClip(TypedDict):
    file: str
    bytes: int
    shape: list[int]
    fps: float
    source_frames: list[int]


class Record(TypedDict):
    """What was made of one source, at one size and length."""

    key: str  # A hash of every input that the frames' tensors depend on.
    captions_key: str
    clips: list[StoredClip]
    # Files that were written for this source but are not in the newest manifest. They may be gone.
    unused: list[str]
    digests: list[str]  # Hashes of the content. Duplicate sources share at least one.
    tensors: list[str]  # The names of the tensors that the encoder made from the frames.
    notes: list[tuple[str, str]]  # Each is a warning's kind and text.
    caption_notes: list[tuple[str, str]]
    reason: str | None  # Why there are no clips.


class Journal:
    """Reads every journal in `folder`. Each parallel `--part` process appends to its own file."""

    def __init__(self, folder: Path, part_name: str | None) -> None:
        self._folder = folder
        self._records: DiskMap[Record | None] = DiskMap()
        self._file = (folder / (f"journal-{part_name}.jsonl" if part_name else JOURNAL_NAME)).open(
            "ab"
        )
        # A crash may have left the last line incomplete. The line break is added at the next write,
        # since the disk may be full now.
        self._separator = b"\n" if self._file.tell() else b""
        for path in (folder / JOURNAL_NAME, *sorted(folder.glob(_PART_JOURNALS))):
            self._load(path)

    def close(self) -> None:
        self._file.close()

    def get(self, key: str) -> Record | None:
        return self._records.get(key)

    def add(self, record: Record) -> None:
        self._records[record["key"]] = record
        self._file.write(self._separator + _line(record))
        self._file.flush()
        self._separator = b""

    def forget(self, key: str) -> None:
        self._records[key] = None

    def compact(self, keep: Callable[[Record], bool]) -> None:
        """Merges the journals into one line for each key. Call it last, with no other run open."""
        with atomic_file(self._folder / JOURNAL_NAME) as file:
            file.writelines(map(_line, filter(keep, filter(None, self._records.values()))))
        for path in self._folder.glob(_PART_JOURNALS):
            path.unlink()

    def _load(self, path: Path) -> None:
        with suppress(FileNotFoundError), path.open("rb") as file:
            for line in file:
                try:
                    record = json.loads(line)
                    if record.pop("format_version") == _VERSION:
                        self._records[record["key"]] = record
                except (ValueError, KeyError, TypeError, AttributeError):
                    continue  # That source is prepared again.


def _line(record: Record) -> bytes:
    return json.dumps({"format_version": _VERSION, **record}).encode() + b"\n"
