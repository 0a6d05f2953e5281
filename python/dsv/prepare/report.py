"""Tells the user what a run did."""

from collections import Counter
from pathlib import Path
from typing import TypedDict

from dsv.command import printable
from dsv.datasets.dataset import Note, Skipped
from dsv.prepare.manifest import MANIFEST_NAME
from dsv.prepare.pipeline import Outcome

_LINES_SHOWN = 20


class Bucket(TypedDict):
    shape: list[int]
    clips: int


class Summary(TypedDict):
    """What `--json` prints."""

    out: str
    layout: str
    space: str
    sources: int
    reused_sources: int
    clips: int
    validation_clips: int
    missing_captions: int
    buckets: list[Bucket]
    skipped: list[Skipped]
    notes: list[Note]


def summarise(outcome: Outcome, out: Path) -> Summary:
    manifest = outcome.manifest
    clips = manifest["clips"]
    shapes = Counter(tuple(clip["shape"]) for clip in clips)
    return Summary(
        out=str(out.absolute()),
        layout=manifest["layout"],
        space=manifest["space"],
        sources=len({clip["source"] for clip in clips}),
        reused_sources=outcome.reused_sources,
        clips=len(clips),
        validation_clips=sum(clip["split"] == "validation" for clip in clips),
        missing_captions=manifest["missing_captions"],
        buckets=[Bucket(shape=list(shape), clips=count) for shape, count in shapes.most_common()],
        skipped=manifest["skipped"],
        notes=manifest["notes"],
    )


def describe(summary: Summary) -> str:
    lines = [
        f"Prepared {_count(summary['clips'], 'clip')} from {_count(summary['sources'], 'file')} "
        f"({summary['layout']}) in {summary['out']}"
    ]
    for bucket in summary["buckets"]:
        _, frames, height, width = bucket["shape"]
        lines.append(
            f"  {_count(bucket['clips'], 'clip')} of {width}x{height} {summary['space']}s, "
            f"{_count(frames, 'frame')}"
        )
    if count := summary["validation_clips"]:
        lines.append(f"Held out {_count(count, 'clip')} for validation")
    if count := summary["reused_sources"]:
        lines.append(f"Reused {_count(count, 'file')} from an earlier run")
    if count := summary["missing_captions"]:
        lines.append(f"{_count(count, 'file')} had no caption and got an empty one")

    notes = [f"{entry['source']}: {entry['note']}" for entry in summary["notes"]]
    skipped = [f"{entry['source']}: {entry['reason']}" for entry in summary["skipped"]]
    for verb, entries in (("Adjusted", notes), ("Skipped", skipped)):
        # With no clips there is no manifest to hold the rest.
        shown = entries[:_LINES_SHOWN] if summary["clips"] else entries
        if entries:
            lines += [f"{verb} {_count(len(entries), 'file')}:", *(f"  {line}" for line in shown)]
        if len(shown) < len(entries):
            lines.append(f"  and {len(entries) - len(shown)} more, listed in {MANIFEST_NAME}")
    return "\n".join(map(printable, lines))


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
