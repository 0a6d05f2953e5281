"""Writes the page that shows what the model will see. It is one file, and runs no script."""

import base64
from collections.abc import Iterator
from html import escape
from pathlib import Path

import safetensors

from dsv.datasets.dataset import Dataset
from dsv.files import atomic_file
from dsv.prepare import thumbnails
from dsv.prepare.findings import KINDS, findings, group_findings
from dsv.prepare.manifest import Clip
from dsv.prepare.report import Summary, describe_bucket, headline, warnings
from dsv.spool import DiskList

PAGE_NAME = "report.html"
_CLIPS_SHOWN = 600
_NOTED_SOURCES_SHOWN = 200
_MOST_FINDINGS_UNFOLDED = 5
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --line: light-dark(#d8dce2, #3a4048); }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 90rem; margin: 0 auto;
       padding: 1rem 1.5rem 3rem; overflow-wrap: anywhere; }
h1 { font-size: 1.5rem; margin-bottom: 0; }
h2 { font-size: 1.15rem; margin: 2rem 0 .5rem; }
h3 { font-size: 1rem; margin: 1.5rem 0 .5rem; }
p, ul { margin: .3rem 0; }
summary { cursor: pointer; padding: .2rem 0; }
figure { margin: 0; padding: .6rem; border: 1px solid var(--line); border-radius: 6px; }
img { display: block; width: 100%; max-height: 9rem; object-fit: contain; object-position: left; }
.clips { display: grid; gap: .8rem;
         grid-template-columns: repeat(auto-fill, minmax(min(100%, 24rem), 1fr)); }
.caption { white-space: pre-wrap; max-height: 7.5rem; overflow-y: auto; }
.dim, .details { color: light-dark(#5b6470, #a0a8b4); }
.warning, .note { color: light-dark(#9a4a00, #f0b060); }
.details, .note { font-size: .85rem; }
</style>
"""


def write_page(folder: Path, summary: Summary, clips: DiskList[Clip], dataset: Dataset) -> None:
    with atomic_file(folder / PAGE_NAME) as file:
        for section in (
            _opening(summary),
            _findings(dataset),
            _buckets(folder, summary, clips, dataset),
        ):
            file.writelines(piece.encode(errors="replace") for piece in section)


def _text(tag: str, text: str, style: str = "") -> str:
    """Returns an element with escaped text. All user text must enter the page through here."""
    return f"<{tag}{f' class={style}' if style else ''}>{escape(text)}</{tag}>"


def _opening(summary: Summary) -> Iterator[str]:
    yield _HEAD + _text("title", f"Prepared data: {summary['out']}")
    yield _text("h1", headline(summary))
    held_out = f"{summary['validation_clips']} held out for validation"
    yield _text("p", f"{summary['out']} · read as {summary['layout']} · {held_out}", "dim")
    yield from (_text("p", warning, "warning") for warning in warnings(summary))


def _findings(dataset: Dataset) -> Iterator[str]:
    groups = group_findings(dataset)
    if groups:
        yield _text("h2", "Findings, worst first")
    for group in groups:
        title, advice = KINDS[group.kind]
        state = " open" * (group.size <= _MOST_FINDINGS_UNFOLDED)
        heading = f"{_text('b', f'{title}: {group.size}')} {_text('span', advice, 'dim')}"
        yield f"<details class=findings{state}><summary>{heading}</summary><ul>\n"
        for finding in findings(dataset):
            if finding.kind == group.kind:
                yield f"<li>{_text('b', finding.source)}: {_text('span', finding.text)}\n"
        yield "</ul></details>\n"


def _buckets(
    folder: Path, summary: Summary, clips: DiskList[Clip], dataset: Dataset
) -> Iterator[str]:
    shown = list(_choose_clips(clips, dataset))
    yield _text("h2", "Clips, as cropped")
    if len(shown) < len(clips):
        yield _text("p", f"A sample of {len(shown)}. manifest.json lists them all.", "dim")
    for bucket in summary["buckets"]:
        yield _text("h3", describe_bucket(bucket, summary)) + "<div class=clips>\n"
        yield from (_card(folder, c, notes) for c, notes in shown if c["shape"] == bucket["shape"])
        yield "</div>\n"


def _choose_clips(clips: DiskList[Clip], dataset: Dataset) -> Iterator[tuple[Clip, list[str]]]:
    """Yields all clips or, if there are many, a sample with every shape and some warnings."""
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
            yield clip, notes.get(clip["source"], [])


def _card(folder: Path, clip: Clip, notes: list[str]) -> str:
    start, end = clip["source_frames"]
    details = [clip["source"]]
    details += [f"frames {start} to {end - 1}", f"{clip['fps']:.3g} a second"] * (
        end > 1 and clip["fps"] > 0
    )
    details += ["held out for validation"] * (clip["split"] == "validation")
    details += [f"{clip.get('repeats')} repeats"] * ("repeats" in clip)
    details += ["masked where dark"] * ("masked" in clip)
    lines = [
        _text("p", caption, "caption") if caption else _text("p", "No caption", "warning")
        for caption in clip.get("captions", [clip["caption"]])
    ]
    lines += [_text("p", " · ".join(details), "details"), *(_text("p", n, "note") for n in notes)]
    jpeg = _thumbnail(folder / clip["file"])
    image = f'<img alt="Some frames" src="data:image/jpeg;base64,{jpeg}">' if jpeg else ""
    return f"<figure>{image}<figcaption>{''.join(lines)}</figcaption></figure>\n"


def _thumbnail(path: Path) -> str:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return base64.b64encode(file.get_tensor(thumbnails.TENSOR_NAME).tobytes()).decode()
    except safetensors.SafetensorError:
        return ""
