"""Writes a trial's page. It is one file, and runs no script."""

import base64
import math
from html import escape
from pathlib import Path

import av
import numpy as np

from dsv.files import atomic_file
from dsv.trials.figures import TrialReport

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; media-src data:; style-src 'unsafe-inline'">
<title>DSV trial</title>
<style>
:root { color-scheme: light dark; }
body { font: 15px/1.45 system-ui, sans-serif; max-width: 70rem; margin: auto; padding: 1rem; }
table { border-collapse: collapse; }
td, th { padding: .3rem .9rem; text-align: right; border-bottom: 1px solid #8886; }
td:first-child, th:first-child { text-align: left; padding-left: 0; }
.samples { display: grid; grid-template-columns: 1fr 1fr; gap: 1rem; }
figure { margin: 0; }
video { width: 100%; }
</style>
<h1>What sparse attention does on this model</h1>
"""


def peak_signal_to_noise(first: Path, second: Path) -> float:
    """Compares two videos of one size. The result is in decibels, and is 100 for equal videos."""
    with av.open(first) as one, av.open(second) as other:
        errors = [
            np.square(
                a.to_ndarray(format="rgb24") / 255 - b.to_ndarray(format="rgb24") / 255
            ).mean()
            for a, b in zip(one.decode(video=0), other.decode(video=0), strict=True)
        ]
    return -10 * math.log10(max(float(np.mean(errors)), 1e-10))


def write_page(file: Path, report: TrialReport, notes: list[str], videos: dict[str, Path]) -> None:
    heading, *rows = report.table()
    parts = [_HEAD, "<table>", _row("th", heading), *(_row("td", row) for row in rows), "</table>"]
    parts += [f"<p>{escape(note)}</p>" for note in notes]
    parts.append("<div class=samples>")
    for name, video in videos.items():
        source = f"data:video/mp4;base64,{base64.b64encode(video.read_bytes()).decode()}"
        parts.append(
            f'<figure><video src="{source}" controls autoplay loop muted></video>'
            f"<figcaption>{escape(name)}</figcaption></figure>"
        )
    with atomic_file(file) as page:
        page.write("\n".join([*parts, "</div>"]).encode(errors="replace"))


def _row(tag: str, cells: tuple[str, ...]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"
