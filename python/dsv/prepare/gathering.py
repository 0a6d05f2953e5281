"""Collects the prepared clips into one list, and finds the sources dropped since the last run."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dsv.datasets.dataset import Dataset
from dsv.prepare.journal import Record
from dsv.prepare.manifest import Clip, read_clips
from dsv.prepare.pipeline import Planned, Preparation
from dsv.spool import DiskList, DiskMap, DiskSet

_MOST_DROPPED_UNASKED = 0.1


@dataclass
class Gathered:
    clips: DiskList[Clip] = field(default_factory=DiskList)
    digests: DiskMap[list[str]] = field(default_factory=DiskMap)  # By the source's name.
    findings: Dataset = field(default_factory=lambda: Dataset(""))  # Notes and skipped files.
    tensors: list[str] = field(default_factory=list)  # The names of the encoded tensors.
    sources: int = 0
    reused_sources: int = 0
    missing_captions: int = 0


def gather(preparation: Preparation) -> Gathered:
    gathered = Gathered()
    findings = gathered.findings
    for place, planned in enumerate(preparation.planned):
        name = planned.source.name
        if failure := preparation.failures.get(str(place)):
            findings.skip(name, failure)
            continue
        records = [r for r in map(preparation.folder.journal.get, planned.keys) if r is not None]
        usable = [record for record in records if record["clips"]]
        reasons = [record["reason"] or "" for record in records if not record["clips"]]
        if not usable:
            findings.skip(name, reasons[0])
            continue
        notes = [tuple(note) for r in usable for note in (*r["notes"], *r["caption_notes"])]
        notes += [("short", f"is left out at one size or length: {why}") for why in reasons]
        for kind, note in dict.fromkeys(notes):
            findings.note(name, kind, note)
        gathered.clips.extend(_clips(planned, usable))
        gathered.tensors = usable[0]["tensors"]
        digests = gathered.digests.get(name) or []
        if not digests:
            gathered.sources += 1
            gathered.reused_sources += planned.is_done
            gathered.missing_captions += not planned.source.captions
        digests += [digest for record in usable for digest in record["digests"]]
        gathered.digests[name] = list(dict.fromkeys(digests))
    return gathered


def _clips(planned: Planned, records: list[Record]) -> list[Clip]:
    source = planned.source
    # A still, or a short video, comes out the same at every length.
    distinct = {
        (*stored["shape"], *stored["source_frames"]): stored
        for record in records
        for stored in record["clips"]
    }
    clips = []
    for stored in distinct.values():
        clip = Clip(
            source=source.name,
            caption=planned.captions[0],
            file=stored["file"],
            bytes=stored["bytes"],
            shape=stored["shape"],
            fps=stored["fps"],
            source_frames=stored["source_frames"],
            split="validation" if source.split == "validation" else "train",
        )
        if len(planned.captions) > 1:
            clip["captions"] = planned.captions
        if source.repeats > 1:
            clip["repeats"] = source.repeats
        if source.mask:
            clip["masked"] = True
        clips.append(clip)
    return clips


class Dropped(NamedTuple):
    """The files of a folder's manifest that a run does not find, or cannot reach."""

    files: int = 0
    of: int = 0
    example: str = ""

    @property
    def are_many(self) -> bool:
        return self.files > max(1, _MOST_DROPPED_UNASKED * self.of)


def find_dropped(manifest: Path, preparation: Preparation) -> Dropped:
    if not manifest.exists():
        return Dropped()
    planned = enumerate(preparation.planned)
    present = DiskSet(one.source.name for at, one in planned if str(at) not in preparation.failures)
    earlier: DiskMap[bool] = DiskMap()
    for clip in read_clips(manifest):
        name = str(clip.get("source"))
        earlier[name] = name not in present
    example = next((name for name, is_gone in earlier.items() if is_gone), "")
    return Dropped(sum(earlier.values()), len(earlier), example)
