"""Manages a run's checkpoint folders (see docs/formats.md). The script owns their contents."""

import contextlib
import fcntl
import json
import os
import re
import secrets
import shutil
import struct
from pathlib import Path
from typing import BinaryIO

from dsv.files import sync

_FLOCK = struct.Struct("hhqqi4x")  # Linux's struct flock.


def checkpoint_path(attempt: Path, step: int) -> Path:
    return attempt / "checkpoints" / f"step-{step:08d}"


def step_of(checkpoint: Path) -> int | None:
    match = re.fullmatch(r"step-(\d+)", checkpoint.name)
    return int(match[1]) if match else None


def open_run(run: Path) -> tuple[Path, Path | None, BinaryIO]:
    """Creates the folder for a new attempt, which is one launch of the script.

    Returns that folder, the checkpoint to resume from, and a file that locks the run while open.
    """
    (run / "attempts").mkdir(parents=True, exist_ok=True)
    if any(map(_is_locked, run.glob("attempts/*/attempt.json"))):
        raise RuntimeError(f"another job or script is using {run}; choose another output")
    numbers = sorted(int(e.name) for e in (run / "attempts").iterdir() if e.name.isdecimal())
    newest = None
    for number in numbers:
        complete = [p for p in run.glob(f"attempts/{number}/checkpoints/*") if step_of(p)]
        newest = max(complete, key=lambda path: step_of(path) or 0, default=newest)
    attempt = run / "attempts" / str(max(numbers, default=0) + 1)
    attempt.mkdir()
    claim = (attempt / "attempt.json").open("w+b", buffering=0)
    with contextlib.suppress(OSError):  # Some storage has no locks.
        fcntl.lockf(claim, fcntl.LOCK_SH)
    token = secrets.token_hex(4)
    label = {"format": "dsv-attempt", "format_version": 1, "job_id": f"script-{token}"}
    claim.write(json.dumps(label | {"token": token}).encode())
    return attempt, newest, claim


def _is_locked(path: Path) -> bool:
    with contextlib.suppress(OSError), path.open("rb") as file:
        found = fcntl.fcntl(file, fcntl.F_GETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
        return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)
    return False


def remove(checkpoint: Path) -> None:
    """Removes a checkpoint, unless a reader has locked one of its files."""
    with contextlib.suppress(OSError):
        if not any(map(_is_locked, checkpoint.iterdir())):
            # Rename the folder first, so that a half-deleted checkpoint is never loaded.
            shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(".partial")))


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if path.is_file():
                sync(path)
        sync(parent)
