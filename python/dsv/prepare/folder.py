"""A prepared folder, and the journal that lets an interrupted run go on.

A tensor file is named by a key that covers all it depends on. A run therefore never changes what
the last manifest lists, and removes stale files only once the new manifest is in place.
"""

import fcntl
import json
import os
import re
from pathlib import Path
from typing import Self, TypedDict

from dsv.errors import UsageError
from dsv.files import PARTIAL_SUFFIX, atomic_file
from dsv.prepare.manifest import FORMAT, FORMAT_VERSION, MANIFEST_NAME, Clip, Manifest

KEY_DIGITS = 24
_TENSORS = "tensors"
_JOURNAL = "journal.jsonl"
_OUR_FILE = re.compile(rf"[0-9a-f]{{{KEY_DIGITS}}}-\d+\.safetensors({re.escape(PARTIAL_SUFFIX)})?")


class Record(TypedDict):
    """A line of the journal: one source, fully prepared."""

    format_version: int
    key: str
    clips: list[Clip]
    note: str | None


def tensor_file(key: str, index: int) -> str:
    """A file's name, relative to the prepared folder."""
    return f"{_TENSORS}/{key}-{index}.safetensors"


class PreparedFolder:
    """A context manager; it keeps other runs out of the folder while it is open."""

    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UsageError(f"--out is {path}, which is a file; give a folder")
        _refuse_foreign_manifest(path / MANIFEST_NAME)
        self.path = path

    def __enter__(self) -> Self:
        (self.path / _TENSORS).mkdir(parents=True, exist_ok=True)
        self._journal = (self.path / _TENSORS / _JOURNAL).open("a+b")
        try:
            fcntl.flock(self._journal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._journal.close()
            raise UsageError(f"another dsv prepare is writing to {self.path}") from None
        self._records = self._read_journal()
        return self

    def __exit__(self, *_: object) -> None:
        self._journal.close()

    def find(self, key: str) -> Record | None:
        """What an earlier run made for `key`, if its files are all still there."""
        record = self._records.get(key)
        return record if record and all(map(self._is_intact, record["clips"])) else None

    def remember(self, record: Record) -> None:
        self._journal.write(json.dumps(record).encode() + b"\n")
        self._journal.flush()

    def publish(self, manifest: Manifest, records: list[Record]) -> None:
        """Puts the manifest in place, then forgets all but `records` and their files."""
        _sync_folder(self.path / _TENSORS)
        with atomic_file(self.path / MANIFEST_NAME) as file:
            file.write(json.dumps(manifest, indent=1, ensure_ascii=False).encode() + b"\n")
        _sync_folder(self.path)

        self._journal.truncate(0)
        for record in records:
            self.remember(record)
        wanted = {clip["file"] for record in records for clip in record["clips"]}
        wanted.add(manifest["empty_text"])
        for name in os.listdir(self.path / _TENSORS):
            if _OUR_FILE.fullmatch(name) and f"{_TENSORS}/{name}" not in wanted:
                (self.path / _TENSORS / name).unlink()

    def _is_intact(self, clip: Clip) -> bool:
        file = self.path / clip["file"]
        return file.is_file() and file.stat().st_size == clip["bytes"]

    def _read_journal(self) -> dict[str, Record]:
        records = {}
        intact_bytes = 0
        self._journal.seek(0)
        for line in self._journal:
            try:
                record = json.loads(line)
                if not line.endswith(b"\n") or record["format_version"] != FORMAT_VERSION:
                    break
                records[record["key"]] = record
            except (ValueError, KeyError, TypeError):
                break  # Torn by a crash; those sources are prepared again.
            intact_bytes += len(line)
        self._journal.truncate(intact_bytes)
        return records


def _refuse_foreign_manifest(path: Path) -> None:
    try:
        manifest = json.loads(path.read_bytes())
    except FileNotFoundError:
        return
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise UsageError(f"{path} is damaged or another program's; remove it or change --out")
    if (version := manifest.get("format_version")) != FORMAT_VERSION:
        raise UsageError(
            f"{path} has format version {version}, and this DSV writes {FORMAT_VERSION}; "
            "upgrade DSV or change --out"
        )


def _sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
