"""Each list of clips that a folder has published, for the jobs that began with it.

`versions/FINGERPRINT.json` is a manifest without its lists, and `FINGERPRINT.clips` the index that
common/data/clip_list.cc reads. Neither changes once written, and only pruning deletes anything.
A run holds its version by a file in `holds/`, and its ranks lock the list of its clips.
"""

import fcntl
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dsv.command import printable
from dsv.datasets.dataset import Dataset
from dsv.errors import UsageError
from dsv.files import atomic_file
from dsv.prepare import manifest
from dsv.prepare.folder import PreparedFolder, sync_folder
from dsv.prepare.manifest import MANIFEST_NAME, Clip
from dsv.spool import DiskList, DiskMap

_VERSIONS = "versions"
_HOLDS = "holds"
_INDEX_LINE_BYTES = 80
_MAX_PATH_BYTES = 4096
# What a job asks for if its checkpoint is older than fingerprints.
_FIRST_FORMAT = "0" * manifest.DIGEST_DIGITS


class Leftovers(NamedTuple):
    """Tensor files that the newest version does not list."""

    kept: int = 0
    kept_bytes: int = 0
    deleted: int = 0
    holds: tuple[tuple[str, str], ...] = ()  # The file and the run of each that kept some.
    versions_in_use: int = 0  # Kept for running jobs that could not write a hold.


def add_index(folder: PreparedFolder, head: Mapping[str, Any], clips: DiskList[Clip]) -> None:
    summary = folder.path / _VERSIONS / f"{head['summary']['fingerprint']}.json"
    index = summary.with_suffix(".clips")
    if not index.exists():
        with atomic_file(index) as file:
            file.writelines(_index_lines(clips))
    if not summary.exists():
        manifest.write_manifest(summary, head, {})
    sync_folder(summary.parent)


def matches_index(folder: PreparedFolder, fingerprint: str, clips: DiskList[Clip]) -> bool:
    """An edit of shapes or captions alone leaves the fingerprint, and so the index, as it was."""
    with (folder.path / _VERSIONS / f"{fingerprint}.clips").open("rb") as index:
        return all(index.read(len(lines)) == lines for lines in _index_lines(clips))


def publish(
    folder: PreparedFolder, head: Mapping[str, Any], clips: DiskList[Clip], dataset: Dataset
) -> None:
    _archive_unindexed(folder.path / MANIFEST_NAME, folder.path / _VERSIONS)
    _make_holds_folder(folder.path)
    folder.sync_tensors()
    add_index(folder, head, clips)
    lists: dict[str, Iterable[object]] = {
        "clips": clips,
        "skipped": dataset.skipped,
        "notes": dataset.notes,
    }
    manifest.write_manifest(folder.path / MANIFEST_NAME, head, lists)
    sync_folder(folder.path)


def _make_holds_folder(prepared: Path) -> None:
    """Whoever may train on the data may add a hold, and remove only their own."""
    mode = prepared.stat().st_mode
    with suppress(OSError):  # It is another user's, or the storage knows no modes.
        (prepared / _HOLDS).mkdir(exist_ok=True)
        (prepared / _HOLDS).chmod(stat.S_IMODE(mode) | (mode & 0o444) >> 1 | stat.S_ISVTX)


def _index_lines(clips: DiskList[Clip]) -> Iterator[bytes]:
    for split in ("train", "validation"):
        for clip in (clip for clip in clips if clip["split"] == split):
            fields = clip["file"], *clip["shape"][1:], len(clip.get("captions", [""]))
            line = " ".join(map(str, fields)).ljust(_INDEX_LINE_BYTES - 1) + "\n"
            if len(line) > _INDEX_LINE_BYTES:
                raise UsageError(f"{clip['file']} has too long a name for the index")
            yield line.encode() * (clip.get("repeats", 1) if split == "train" else 1)


def _archive_unindexed(path: Path, versions: Path) -> None:
    """A manifest of format version 1, or an edited one, becomes a version as it stands."""
    if not path.exists() or manifest.is_as_written(path):
        return
    try:
        fingerprint = manifest.summarise_clips(manifest.read_clips(path))["fingerprint"]
    except (KeyError, TypeError, AttributeError):
        return  # No job can have read it.
    is_first_format = (manifest.read_head(path) or {}).get("format_version") == 1
    for name in (fingerprint, *[_FIRST_FORMAT] * is_first_format):
        archived = versions / f"{name}.json"
        if archived.exists():
            continue
        versions.mkdir(exist_ok=True)
        with suppress(OSError):
            if not path.is_symlink():
                archived.hardlink_to(path)  # So that the locks of running jobs come along.
        if not archived.exists():
            with path.open("rb") as old, atomic_file(archived) as copy:
                shutil.copyfileobj(old, copy)


def tidy(folder: PreparedFolder, fingerprint: str, *, prune: bool) -> Leftovers:
    """Counts what older versions have left. Pruning deletes it, unless a run holds its version."""
    versions = folder.path / _VERSIONS
    wanted = _files_of(versions, [fingerprint])
    holds = [path for path in sorted(folder.path.glob(f"{_HOLDS}/*-*")) if not path.suffix]
    held = {path.name.partition("-")[0] for path in holds} - {fingerprint}
    locked = {path.stem for path in versions.iterdir() if prune and _is_locked(path)}
    in_use = locked - {fingerprint, *held}
    spared = _files_of(versions, sorted(held | in_use) if prune else [])
    if prune:
        for path in versions.iterdir():
            if path.name.partition(".")[0] not in {fingerprint, *held, *in_use}:
                path.unlink()

    kept = kept_bytes = deleted = 0
    for name in (name for name in folder.tensor_files() if name not in wanted):
        if prune and name not in spared:
            (folder.path / name).unlink()
            deleted += 1
        else:
            kept, kept_bytes = kept + 1, kept_bytes + (folder.path / name).stat().st_size
    runs = tuple(
        (f"{_HOLDS}/{path.name}", _run_of(path))
        for path in holds
        if path.name.partition("-")[0] in held
    )
    return Leftovers(kept, kept_bytes, deleted, runs, len(in_use - {_FIRST_FORMAT}))


def _is_locked(path: Path) -> bool:
    # NFS grants an exclusive lock only on a file that is open for writing.
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _run_of(hold: Path) -> str:
    """Another user may have written it."""
    if stat.S_ISREG(hold.lstat().st_mode):
        with suppress(OSError), hold.open(errors="replace") as file:
            return printable(file.read(_MAX_PATH_BYTES).strip())
    return "an unknown run"


def _files_of(versions: Path, fingerprints: list[str]) -> DiskMap[None]:
    files: DiskMap[None] = DiskMap()
    for summary in (versions / f"{fingerprint}.json" for fingerprint in fingerprints):
        if (head := manifest.read_head(summary)) is None:
            continue
        files[head["empty_text"]] = None
        if "clips" in head:
            for clip in head["clips"]:
                files[clip["file"]] = None
            continue
        with summary.with_suffix(".clips").open() as index:
            for line in index:
                files[line.partition(" ")[0]] = None
    return files
