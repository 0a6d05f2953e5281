"""Tells the user what a run did."""

from collections.abc import Iterator
from typing import TypedDict

from dsv.command import printable
from dsv.datasets.dataset import PROMPT_LIST, Dataset
from dsv.prepare.findings import KINDS, group_findings
from dsv.prepare.manifest import Bucket, json_pieces

_BUCKETS_SHOWN = 6
_EXAMPLES_WITHOUT_A_PAGE = 20


class Hold(TypedDict):
    file: str
    run: str


class Summary(TypedDict):
    """What `--json` prints, before `skipped` and `notes`."""

    out: str
    page: str | None
    layout: str
    space: str
    fingerprint: str
    sources: int
    reused_sources: int
    dropped_sources: int
    clips: int
    validation_clips: int
    why_no_validation: str | None
    missing_captions: int
    buckets: list[Bucket]
    mended_files: int
    old_files: int
    old_bytes: int
    pruned_files: int
    holds: list[Hold]
    versions_in_use: int


def as_json(summary: Summary, dataset: Dataset) -> Iterator[str]:
    """The summary as one line of JSON, in pieces."""
    pieces = json_pieces(summary, {"skipped": dataset.skipped, "notes": dataset.notes}, ascii=True)
    yield "{"
    yield from (piece.replace("\n", "") for piece in pieces)
    yield "}\n"


def describe(summary: Summary, dataset: Dataset) -> str:
    lines = [f"Prepared {headline(summary)} ({summary['layout']}) in {summary['out']}"]
    buckets = summary["buckets"]
    lines += [f"  {describe_bucket(bucket, summary)}" for bucket in buckets[:_BUCKETS_SHOWN]]
    if rest := buckets[_BUCKETS_SHOWN:]:
        clips = sum(bucket["clips"] for bucket in rest)
        lines.append(f"  {count(clips, 'clip')} of {count(len(rest), 'other shape')}")
    if held_out := summary["validation_clips"]:
        lines.append(f"Held out {count(held_out, 'clip')} for validation")
    lines += warnings(summary)

    examples = {} if summary["page"] else {"examples": _EXAMPLES_WITHOUT_A_PAGE}
    for group in group_findings(dataset, **examples):
        title, advice = KINDS[group.kind]
        lines.append(f"{title}: {group.size}" + f" ({advice})" * bool(advice))
        lines += [f"  {finding.source}: {finding.text}" for finding in group.examples]
        if group.size > len(group.examples):
            lines.append(f"  and {group.size - len(group.examples)} more")
    lines += _housekeeping(summary)
    if summary["page"]:
        lines.append(f"See what the model will see: {summary['page']}")
    return "\n".join(map(printable, lines))


def headline(summary: Summary) -> str:
    if summary["layout"] == PROMPT_LIST:
        return count(summary["sources"], "prompt")
    return f"{count(summary['clips'], 'clip')} from {count(summary['sources'], 'file')}"


def describe_bucket(bucket: Bucket, summary: Summary) -> str:
    _, frames, height, width = bucket["shape"]
    size = f"{width}x{height} {summary['space']}s"
    return f"{count(bucket['clips'], 'clip')} of {size}, {count(frames, 'frame')}"


def warnings(summary: Summary) -> Iterator[str]:
    """Warnings about the dataset as a whole."""
    if dropped := summary["dropped_sources"]:
        yield f"Dropped {count(dropped, 'file')} that the previous version of the data included"
    if missing := summary["missing_captions"]:
        yield f"{count(missing, 'file')} had no caption and got an empty one"
    if summary["clips"] and (why := summary["why_no_validation"]):
        yield f"No clip is held out, so a job will not validate: {why}"


def _housekeeping(summary: Summary) -> Iterator[str]:
    if reused := summary["reused_sources"]:
        yield f"Reused {count(reused, 'file')} from an earlier run"
    if mended := summary["mended_files"]:
        yield f"Wrote {count(mended, 'damaged or missing tensor file')} again"
    if pruned := summary["pruned_files"]:
        yield f"Deleted {count(pruned, 'tensor file')} of earlier runs"
    if old := summary["old_files"]:
        yield (
            f"Kept {count(old, 'tensor file')} ({summary['old_bytes'] / 1e6:,.1f} MB) for jobs "
            "that began with earlier runs; --prune deletes those that no job still needs"
        )
        for hold in summary["holds"]:
            yield f"  held by {hold['run']}; if that run is over, delete {hold['file']}"
        if in_use := summary["versions_in_use"]:
            yield f"  running jobs are reading {count(in_use, 'older version')}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
