"""A run's checkpoint folders, which docs/formats.md describes. Only the script reads inside."""

import os
import re
from pathlib import Path


def checkpoint_path(attempt: Path, step: int) -> Path:
    return attempt / "checkpoints" / f"step-{step:08d}"


def step_of(checkpoint: Path) -> int | None:
    match = re.fullmatch(r"step-(\d+)", checkpoint.name)
    return int(match[1]) if match else None


def open_run(run: Path) -> tuple[Path, Path | None]:
    """Creates a new attempt's folder. Returns it, and the checkpoint to resume from."""
    (run / "attempts").mkdir(parents=True, exist_ok=True)
    numbers = sorted(int(e.name) for e in (run / "attempts").iterdir() if e.name.isdecimal())
    newest = None
    for number in numbers:
        complete = [p for p in run.glob(f"attempts/{number}/checkpoints/*") if step_of(p)]
        newest = max(complete, key=lambda path: step_of(path) or 0, default=newest)
    attempt = run / "attempts" / str(max(numbers, default=0) + 1)
    attempt.mkdir()
    return attempt, newest


def sync(path: Path | str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(folder: Path) -> None:
    for parent, _, names in os.walk(folder):
        for path in (Path(parent, name) for name in names):
            if path.is_file():
                sync(path)
        sync(parent)
