"""Writes the page that shows what the model will see. It is one file, and runs no script."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jinja2
import safetensors

from dsv.datasets.dataset import Dataset
from dsv.files import atomic_file
from dsv.prepare import report, thumbnails
from dsv.prepare.findings import KINDS, findings, group_findings
from dsv.prepare.manifest import Clip
from dsv.spool import DiskList

PAGE_NAME = "report.html"
_CLIPS_SHOWN = 600
_NOTED_SOURCES_SHOWN = 200


class _Card(NamedTuple):
    clip: Clip
    thumbnail: str  # In base64.
    notes: list[str]


def write_page(
    folder: Path, summary: report.Summary, clips: DiskList[Clip], dataset: Dataset
) -> None:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    pieces = template.generate(
        summary=summary,
        report=report,
        kinds=KINDS,
        groups=group_findings(dataset),
        findings_of=lambda kind: (found for found in findings(dataset) if found.kind == kind),
        cards=list(_cards(folder, clips, dataset)),
    )
    with atomic_file(folder / PAGE_NAME) as file:
        file.writelines(piece.encode(errors="replace") for piece in pieces)


def _cards(folder: Path, clips: DiskList[Clip], dataset: Dataset) -> Iterator[_Card]:
    """All of a small set. Of a large one, an even spread, each shape, and some with notes."""
    is_small = len(clips) <= _CLIPS_SHOWN
    notes: dict[str, list[str]] = {}
    for note in dataset.notes:
        if is_small or note["source"] in notes or len(notes) < _NOTED_SOURCES_SHOWN:
            notes.setdefault(note["source"], []).append(note["note"])
    unseen, shapes = set(notes), set()
    for place, clip in enumerate(clips):
        shape = tuple(clip["shape"])
        is_in_spread = place * _CLIPS_SHOWN % len(clips) < _CLIPS_SHOWN
        if is_in_spread or clip["source"] in unseen or shape not in shapes:
            unseen.discard(clip["source"])
            shapes.add(shape)
            yield _Card(clip, _thumbnail(folder / clip["file"]), notes.get(clip["source"], []))


def _thumbnail(path: Path) -> str:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return base64.b64encode(file.get_tensor(thumbnails.TENSOR_NAME).tobytes()).decode()
    except safetensors.SafetensorError:
        return ""
