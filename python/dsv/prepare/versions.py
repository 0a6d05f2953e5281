"""Each list of clips that a folder has published, for the jobs that began with it.

`versions/FINGERPRINT.json` is a manifest without its lists, and `FINGERPRINT.clips` the index that
common/clip_list.cc reads. Neither changes once written, and only pruning deletes anything.
"""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from dsv.datasets.dataset import Dataset
from dsv.files import atomic_file
from dsv.prepare import manifest
from dsv.prepare.folder import PreparedFolder, sync_folder
from dsv.prepare.manifest import MANIFEST_NAME, Clip
from dsv.spool import DiskList, DiskMap

_VERSIONS = "versions"
_HOLDS = "holds"
_INDEX_LINE_BYTES = 80
# What a job asks for if its checkpoint is older than fingerprints.
_FIRST_FORMAT = "0" * manifest.DIGEST_DIGITS


class Leftovers(NamedTuple):
    """Tensor files that the newest version does not list."""

    kept: int = 0
    kept_bytes: int = 0
    deleted: int = 0
    holds: tuple[tuple[str, str], ...] = ()  # The file and the run of each that kept some.


def publish(
    folder: PreparedFolder, head: Mapping[str, Any], clips: DiskList[Clip], dataset: Dataset
) -> None:
    versions = folder.path / _VERSIONS
    _archive_unindexed(folder.path / MANIFEST_NAME, versions)
    folder.sync_tensors()
    summary = versions / f"{head['summary']['fingerprint']}.json"
    if not summary.with_suffix(".clips").exists():
        with atomic_file(summary.with_suffix(".clips")) as file:
            file.writelines(_index_lines(clips))
    if not summary.exists():
        manifest.write_manifest(summary, head, {})
    sync_folder(versions)
    lists: dict[str, Iterable[object]] = {
        "clips": clips,
        "skipped": dataset.skipped,
        "notes": dataset.notes,
    }
    manifest.write_manifest(folder.path / MANIFEST_NAME, head, lists)
    sync_folder(folder.path)


def _index_lines(clips: DiskList[Clip]) -> Iterator[bytes]:
    for split in ("train", "validation"):
        for clip in (clip for clip in clips if clip["split"] == split):
            fields = clip["file"], *clip["shape"][1:], len(clip.get("captions", [""]))
            line = " ".join(map(str, fields)).ljust(_INDEX_LINE_BYTES - 1) + "\n"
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
        if not (versions / f"{name}.json").exists():
            with path.open("rb") as old, atomic_file(versions / f"{name}.json") as copy:
                shutil.copyfileobj(old, copy)


def tidy(folder: PreparedFolder, fingerprint: str, *, prune: bool) -> Leftovers:
    """Counts what older versions have left. Pruning deletes it, unless a run holds its version."""
    versions = folder.path / _VERSIONS
    wanted = _files_of(versions, [fingerprint])
    holds = [path for path in sorted(folder.path.glob(f"{_HOLDS}/*-*")) if not path.suffix]
    held = {path.name.partition("-")[0] for path in holds} - {fingerprint}
    spared = _files_of(versions, sorted(held) if prune else [])
    if prune:
        for path in versions.iterdir():
            if path.name.partition(".")[0] not in {fingerprint, *held}:
                path.unlink()

    kept = kept_bytes = deleted = 0
    for name in (name for name in folder.tensor_files() if name not in wanted):
        if prune and name not in spared:
            (folder.path / name).unlink()
            deleted += 1
        else:
            kept, kept_bytes = kept + 1, kept_bytes + (folder.path / name).stat().st_size
    runs = tuple(
        (f"{_HOLDS}/{path.name}", path.read_text(errors="replace").strip())
        for path in holds
        if path.name.partition("-")[0] in held
    )
    return Leftovers(kept, kept_bytes, deleted, runs)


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
