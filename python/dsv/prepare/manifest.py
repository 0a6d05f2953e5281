"""manifest.json, which lists a prepared folder. docs/data.md describes each field.

The long lists come last, with one entry a line, so that they can be written and read as streams.
The `bytes` field holds the file's own size, which reveals whether the file has been edited.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict

from dsv.errors import UsageError
from dsv.files import atomic_file
from dsv.prepare.journal import StoredClip

MANIFEST_NAME = "manifest.json"
FORMAT = "dsv-prepared"
FORMAT_VERSION = 2
DIGEST_DIGITS = 24
# A prompt's file has this tensor in place of `video`. common/data/job_data.cc knows the name too.
VIDEO_SHAPE = "video_shape"

_OPENING = '{\n "bytes": %-15d,\n'
_CLIPS_LINE = b' "clips": [\n'


class Clip(StoredClip):
    source: str
    caption: str
    captions: NotRequired[list[str]]  # All of them, if there are several.
    split: Literal["train", "validation"]
    repeats: NotRequired[int]
    masked: NotRequired[bool]


class Bucket(TypedDict):
    shape: list[int]
    clips: int


class ClipSummary(TypedDict):
    """What the coordinator needs to accept a job. It must match common/data/manifest.cc."""

    fingerprint: str
    training_draws: int
    validation_clips: int
    buckets: list[Bucket]
    example: Clip | None


def summarise_clips(clips: Iterable[Clip]) -> ClipSummary:
    digest = hashlib.sha256()
    shapes: Counter[tuple[int, ...]] = Counter()
    training: Counter[tuple[int, ...]] = Counter()
    first: dict[tuple[int, ...], Clip] = {}
    draws = 0
    for clip in clips:
        repeats, shape = clip.get("repeats", 1), tuple(clip["shape"])
        digest.update(f"{clip['file']} {clip['split']} {repeats}\n".encode())
        shapes[shape] += 1
        if clip["split"] == "train":
            draws += repeats
            training[shape] += 1
            first.setdefault(shape, clip)
    typical = max(first, key=lambda shape: (shape[1] > 1, training[shape], shape), default=None)
    return ClipSummary(
        fingerprint=digest.hexdigest()[:DIGEST_DIGITS],
        training_draws=draws,
        validation_clips=shapes.total() - training.total(),
        buckets=[Bucket(shape=list(shape), clips=count) for shape, count in shapes.most_common()],
        example=first[typical] if typical else None,
    )


def json_pieces(
    head: Mapping[str, object], lists: Mapping[str, Iterable[object]], *, ascii: bool = False
) -> Iterator[str]:
    """Yields a JSON object's text without its braces, with a line for each key or list entry."""
    dump = json.JSONEncoder(ensure_ascii=ascii).encode
    yield ",\n".join(f" {dump(key)}: {dump(value)}" for key, value in head.items())
    for key, entries in lists.items():
        yield f",\n {dump(key)}: [\n"
        for number, entry in enumerate(entries):
            yield ",\n" * (number > 0) + f"  {dump(entry)}"
        yield "\n ]"


def write_manifest(
    path: Path, head: Mapping[str, object], lists: Mapping[str, Iterable[object]]
) -> None:
    with atomic_file(path) as file:
        file.write((_OPENING % 0).encode())
        file.writelines(piece.encode(errors="replace") for piece in json_pieces(head, lists))
        file.write(b"\n}\n")
        size = file.tell()
        file.seek(0)
        file.write((_OPENING % size).encode())


def is_as_written(path: Path) -> bool:
    opening = (_OPENING % path.stat().st_size).encode()
    with path.open("rb") as file:
        return file.read(len(opening)) == opening


def read_head(path: Path) -> dict[str, Any] | None:
    """Returns the top-level fields, or None if there is no file. Raises UsageError if invalid."""
    try:
        with path.open("rb") as file:
            if is_as_written(path):
                lines = takewhile(lambda line: line != _CLIPS_LINE, file)
                text = b"".join(lines)
                head = json.loads(text[:-2] + b"}" if text.endswith(b",\n") else text)
            else:
                head = json.load(file)
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        head = None
    if not isinstance(head, dict) or head.get("format") != FORMAT:
        raise _unusable(path)
    if (version := head.get("format_version")) not in range(1, FORMAT_VERSION + 1):
        raise UsageError(
            f"{path} has format version {version}, and this DSV writes {FORMAT_VERSION}; "
            "upgrade DSV or change --out"
        )
    return head


def read_clips(path: Path) -> Iterator[Clip]:
    """The clips of a manifest that `read_head` has accepted. Raises UsageError if it is damaged."""
    with path.open("rb") as file:
        if not is_as_written(path):
            yield from json.load(file).get("clips", [])
        elif _CLIPS_LINE in file:
            try:
                lines = takewhile(lambda line: not line.startswith(b" ]"), file)
                yield from (json.loads(line.rstrip(b",\n")) for line in lines)
            except ValueError:
                raise _unusable(path) from None


def _unusable(path: Path) -> UsageError:
    return UsageError(f"{path} is damaged or another program's; remove it or change --out")
