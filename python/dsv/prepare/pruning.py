"""Decides which tensor files may be deleted, and deletes them.

Each published list of clips is a "version". A training run protects its version with a "hold",
which is a file in `holds/`, and its ranks lock the version's list. If a list may be damaged, no
file is deleted on the basis of that list.
"""

import fcntl
import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from dsv.command import printable
from dsv.errors import UsageError
from dsv.prepare import versions
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.report import Summary
from dsv.prepare.versions import FIRST_FORMAT, HOLDS, VERSIONS, DamagedVersionError
from dsv.spool import DiskSet

_MAX_PATH_BYTES = 4096


def prune(folder: PreparedFolder, fingerprint: str, wanted: DiskSet) -> int:
    """Deletes everything except version `fingerprint`, the `wanted` files and held versions.

    It writes nothing, so it works on a full disk. Returns the number of tensor files deleted.
    """
    held = ({_version_of(hold) for hold in _holds(folder)} | _locked(folder)) - {fingerprint}
    try:
        spared = _files_of(folder, held)
    except DamagedVersionError as error:
        raise UsageError(
            f"{error}, and a job holds that version, so nothing was deleted. Restore the file or, "
            f"if the job is over, delete its file in {folder.path / HOLDS}"
        ) from error
    for path in folder.path.glob(f"{VERSIONS}/*"):
        if path.name.partition(".")[0] not in {fingerprint, *held}:
            path.unlink()
    deleted = 0
    for name in folder.tensor_files():
        if name not in wanted and name not in spared:
            (folder.path / name).unlink()
            deleted += 1
    return deleted


def discard(folder: PreparedFolder, fingerprint: str, unused: DiskSet) -> None:
    """Deletes files that the newest version has no use for, unless an older one lists them."""
    if not len(unused):
        return
    stored = {path.name.partition(".")[0] for path in folder.path.glob(f"{VERSIONS}/*")}
    with suppress(DamagedVersionError):
        spared = _files_of(folder, stored - {fingerprint})
        for name, _ in unused.items():
            if name not in spared:
                (folder.path / name).unlink(missing_ok=True)


def count_leftovers(folder: PreparedFolder, wanted: DiskSet, summary: Summary) -> None:
    """Adds to `summary` the files that the newest version does not list, and their holds."""
    for name in folder.tensor_files():
        if name not in wanted:
            summary["old_files"] += 1
            summary["old_bytes"] += (folder.path / name).stat().st_size
    for hold in _holds(folder):
        if _version_of(hold) != summary["fingerprint"]:
            summary["holds"].append({"file": f"{HOLDS}/{hold.name}", "run": _run_of(hold)})


def count_versions_in_use(folder: PreparedFolder, fingerprint: str) -> int:
    """The number of older versions that running jobs are reading without a hold."""
    return len(_locked(folder) - {fingerprint, FIRST_FORMAT, *map(_version_of, _holds(folder))})


def _files_of(folder: PreparedFolder, fingerprints: Iterable[str]) -> DiskSet:
    return DiskSet(
        name for one in sorted(fingerprints) for name in versions.listed_files(folder, one)
    )


def _holds(folder: PreparedFolder) -> list[Path]:
    return [path for path in sorted(folder.path.glob(f"{HOLDS}/*-*")) if not path.suffix]


def _version_of(hold: Path) -> str:
    return hold.name.partition("-")[0]


def _locked(folder: PreparedFolder) -> set[str]:
    return {path.stem for path in folder.path.glob(f"{VERSIONS}/*") if _is_locked(path)}


def _is_locked(path: Path) -> bool:
    # NFS grants an exclusive lock only on a file that is open for writing.
    with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False


def _run_of(hold: Path) -> str:
    """Returns the training run's folder, which the hold file names. The file is untrusted."""
    if stat.S_ISREG(hold.lstat().st_mode):
        with suppress(OSError), hold.open(errors="replace") as file:
            return printable(file.read(_MAX_PATH_BYTES).strip())
    return "an unknown run"
