"""Recognises a dataset's layout."""

from pathlib import Path

from dsv.datasets.dataset import Dataset, Source
from dsv.errors import UsageError
from dsv.media import MEDIA_SUFFIXES


def read_dataset(source: Path) -> Dataset:
    """Reads a folder of videos with sidecar captions."""
    if not source.is_dir():
        raise UsageError(f"{source} is not a folder")
    dataset = Dataset("sidecars")
    for path in sorted(source.rglob("*")):
        if path.suffix.lower() in MEDIA_SUFFIXES and path.is_file():
            sidecar = path.with_suffix(".txt")
            caption = sidecar.read_text("utf-8-sig", "replace").strip() if sidecar.exists() else ""
            dataset.sources.append(Source(str(path.relative_to(source)), path, caption))
    if not dataset.sources:
        raise UsageError(f"{source} holds no videos or images")
    return dataset
