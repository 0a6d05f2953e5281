"""Keeps each list of clips ("version") that a folder has had, for the jobs that started with it.

`versions/FINGERPRINT.json` is a manifest without its lists, and `FINGERPRINT.clips` is the index
that common/data/clip_list.cc reads. They are written again only if they are damaged.
"""

import re
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from dsv.datasets.dataset import Dataset
from dsv.errors import UsageError
from dsv.files import atomic_file, sync
from dsv.prepare import manifest
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.manifest import MANIFEST_NAME, Clip
from dsv.spool import DiskList

VERSIONS = "versions"
HOLDS = "holds"
# A job asks for this version if its checkpoint has no fingerprint of the data.
FIRST_FORMAT = "0" * manifest.DIGEST_DIGITS
_INDEX_LINE_BYTES = 80
_INDEX_LINE = re.compile(rb"([!-~]+)(?: [1-9]\d*){4} *\n")


class DamagedVersionError(Exception):
    """A version's files are damaged, so its list of clips is unknown."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} is damaged or missing")


def add_version(folder: PreparedFolder, head: Mapping[str, Any], clips: DiskList[Clip]) -> None:
    """Writes the version's index and summary, unless they are there and right."""
    summary, index = _paths(folder, head["summary"]["fingerprint"])
    if not matches_index(folder, head["summary"]["fingerprint"], clips):
        with atomic_file(index) as file:
            file.writelines(_index_lines(clips))
    if not _matches_summary(summary, head):
        manifest.write_manifest(summary, head, {})
    sync(summary.parent)


def is_stored(folder: PreparedFolder, head: Mapping[str, Any], clips: DiskList[Clip]) -> bool:
    """Whether `add_version` would have nothing to write."""
    fingerprint = head["summary"]["fingerprint"]
    summary, _ = _paths(folder, fingerprint)
    return matches_index(folder, fingerprint, clips) and _matches_summary(summary, head)


def matches_index(folder: PreparedFolder, fingerprint: str, clips: DiskList[Clip]) -> bool:
    with suppress(FileNotFoundError), _paths(folder, fingerprint)[1].open("rb") as index:
        is_same = all(index.read(len(lines)) == lines for lines in _index_lines(clips))
        return is_same and not index.read(1)
    return False


def _matches_summary(path: Path, head: Mapping[str, Any]) -> bool:
    """Compares only the fields that a job relies on, as flags can change the others harmlessly."""
    try:
        stored = manifest.read_head(path) or {}
        if "clips" in stored:  # It is an archived manifest, which a job reads in full.
            return True
        counts = ("fingerprint", "training_draws", "validation_clips")
        is_same = all(stored["summary"][key] == head["summary"][key] for key in counts)
        is_same &= stored["empty_text"] == head["empty_text"]
        return is_same and manifest.is_as_written(path)
    except (UsageError, KeyError, TypeError):
        return False


def listed_files(folder: PreparedFolder, fingerprint: str) -> Iterator[str]:
    """A version's tensor files, or none if it is gone. Raises DamagedVersionError."""
    summary, index = _paths(folder, fingerprint)
    if not summary.exists() and not index.exists():
        return
    try:
        head = manifest.read_head(summary) or {}
        yield head["empty_text"]
        if "clips" in head:
            yield from (clip["file"] for clip in head["clips"])
            return
        lines = head["summary"]["training_draws"] + head["summary"]["validation_clips"]
    except (UsageError, KeyError, TypeError) as error:
        raise DamagedVersionError(summary) from error
    if not index.exists() or index.stat().st_size != lines * _INDEX_LINE_BYTES:
        raise DamagedVersionError(index)
    with index.open("rb") as file:
        while line := file.read(_INDEX_LINE_BYTES):
            # A corrupted digit in a name shows up as a file that does not exist.
            match = _INDEX_LINE.fullmatch(line)
            if not match or not (folder.path / (name := match[1].decode())).exists():
                raise DamagedVersionError(index)
            yield name


def _paths(folder: PreparedFolder, fingerprint: str) -> tuple[Path, Path]:
    """A version's summary and its index."""
    versions = folder.path / VERSIONS
    return versions / f"{fingerprint}.json", versions / f"{fingerprint}.clips"


def publish(
    folder: PreparedFolder, head: Mapping[str, Any], clips: DiskList[Clip], dataset: Dataset
) -> None:
    _archive_unindexed(folder.path / MANIFEST_NAME, folder.path / VERSIONS)
    _make_holds_folder(folder.path)
    folder.sync_tensors()
    add_version(folder, head, clips)
    lists: dict[str, Iterable[object]] = {
        "clips": clips,
        "skipped": dataset.skipped,
        "notes": dataset.notes,
    }
    manifest.write_manifest(folder.path / MANIFEST_NAME, head, lists)
    sync(folder.path)


def _make_holds_folder(prepared: Path) -> None:
    """Creates `holds/`, where any reader of the data may add a file but delete only their own."""
    mode = prepared.stat().st_mode
    with suppress(OSError):  # The folder may be another user's, or not support modes.
        (prepared / HOLDS).mkdir(exist_ok=True)
        (prepared / HOLDS).chmod(stat.S_IMODE(mode) | (mode & 0o444) >> 1 | stat.S_ISVTX)


def _index_lines(clips: DiskList[Clip]) -> Iterator[bytes]:
    for split in ("train", "validation"):
        for clip in (clip for clip in clips if clip["split"] == split):
            fields = clip["file"], *clip["shape"][1:], len(clip.get("captions", [""]))
            line = " ".join(map(str, fields)).ljust(_INDEX_LINE_BYTES - 1) + "\n"
            if len(line) > _INDEX_LINE_BYTES:
                raise UsageError(f"{clip['file']} has too long a name for the index")
            yield line.encode() * (clip.get("repeats", 1) if split == "train" else 1)


def _archive_unindexed(path: Path, versions: Path) -> None:
    """Saves a format 1 or hand-edited manifest, unchanged, as a version."""
    if not path.exists() or manifest.is_as_written(path):
        return
    try:
        fingerprint = manifest.summarise_clips(manifest.read_clips(path))["fingerprint"]
    except (KeyError, TypeError, AttributeError):
        return  # No job can have read it.
    is_first_format = (manifest.read_head(path) or {}).get("format_version") == 1
    for name in (fingerprint, *[FIRST_FORMAT] * is_first_format):
        archived = versions / f"{name}.json"
        if archived.exists():
            continue
        versions.mkdir(exist_ok=True)
        with suppress(OSError):
            if not path.is_symlink():
                archived.hardlink_to(path)  # A hard link keeps running jobs' file locks.
        if not archived.exists():
            with path.open("rb") as old, atomic_file(archived) as copy:
                shutil.copyfileobj(old, copy)
