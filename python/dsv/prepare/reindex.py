"""Builds the index of clips for a manifest that has format version 1 or was edited by hand."""

import json
import re
from pathlib import Path

from dsv.datasets.dataset import MAX_REPEATS, Dataset
from dsv.errors import UsageError
from dsv.prepare import manifest, versions
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.manifest import MANIFEST_NAME, Clip
from dsv.spool import DiskList

_FILE_NAME = re.compile(r"(?!/|.*\.\.)[!-~]+")


def reindex(path: Path) -> int:
    """Writes the index, and returns the number of clips. No tensors are encoded or changed."""
    if not (path / MANIFEST_NAME).exists():
        raise UsageError(f"--reindex needs a prepared folder, and {path} is not one")
    with PreparedFolder(path).opened() as folder:
        head = json.loads((path / MANIFEST_NAME).read_bytes())
        clips: DiskList[Clip] = DiskList()
        for number, clip in enumerate(head.pop("clips", [])):
            if not _is_sound(clip, head.get("channels")):
                raise UsageError(f"clips[{number}] cannot be indexed: {str(clip)[:400]}")
            clips.append(clip)
        summary = manifest.summarise_clips(clips)
        if not summary["training_draws"]:
            raise UsageError(f"{path / MANIFEST_NAME} lists no clip for training")
        rest = Dataset("", skipped=DiskList(head.pop("skipped", [])))
        rest.notes.extend(head.pop("notes", []))
        head.pop("bytes", None)
        head |= {"format_version": manifest.FORMAT_VERSION, "summary": summary}
        # Editing only shapes or captions does not change the fingerprint, so an index may already
        # exist under this name, and it must not be overwritten with different contents.
        fingerprint = summary["fingerprint"]
        if _has_index(folder, fingerprint) and not versions.matches_index(
            folder, fingerprint, clips
        ):
            raise UsageError(
                "the manifest gives its files other shapes or numbers of captions than they were "
                "prepared with, so it stays without an index"
            )
        versions.publish(folder, head, clips, rest)
    return len(clips)


def _has_index(folder: PreparedFolder, fingerprint: str) -> bool:
    try:
        is_sound = sum(1 for _ in versions.listed_files(folder, fingerprint)) > 0
    except versions.DamagedVersionError:
        return False
    return is_sound and (folder.path / versions.VERSIONS / f"{fingerprint}.clips").exists()


def _is_sound(clip: Clip, channels: object) -> bool:
    try:
        counts = *clip["shape"], clip.get("repeats", 1), len(clip.get("captions", [""]))
        return (
            _FILE_NAME.fullmatch(clip["file"]) is not None
            and clip["split"] in ("train", "validation")
            and clip["shape"][:-3] == [channels]
            and all(type(count) is int and 1 <= count <= MAX_REPEATS for count in counts)
        )
    except (KeyError, TypeError, AttributeError):
        return False
