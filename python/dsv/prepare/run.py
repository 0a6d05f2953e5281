"""One run of `dsv prepare`, from a dataset that has been read to the published folder."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from itertools import chain
from typing import Any, NamedTuple

from dsv.datasets.dataset import Dataset
from dsv.encoders.encoder import Encoder
from dsv.errors import UsageError
from dsv.hub import split_commit
from dsv.prepare import manifest, pruning, versions
from dsv.prepare.encoding import key_of
from dsv.prepare.folder import Part, PreparedFolder, needed_files
from dsv.prepare.gathering import Dropped, Gathered, find_dropped, gather
from dsv.prepare.manifest import FORMAT, FORMAT_VERSION, MANIFEST_NAME, Clip, ClipSummary
from dsv.prepare.options import ClipOptions
from dsv.prepare.page import PAGE_NAME, write_page
from dsv.prepare.pipeline import Preparation
from dsv.prepare.report import Summary
from dsv.prepare.split import SplitRequest, split_clips
from dsv.prepare.split_history import SplitHistory
from dsv.spool import DiskList, DiskSet


class Changes(NamedTuple):
    changed_sources: int  # Sources that are new, changed or gone since the last run.
    damaged_files: int  # Listed tensor files that are damaged or missing.


class PartOutcome(NamedTuple):
    sources: int
    finished_parts: int
    is_to_join: bool


@dataclass
class Run:
    dataset: Dataset
    encoder: Encoder
    variants: Sequence[ClipOptions]
    folder: PreparedFolder
    trigger: str
    split: SplitRequest
    jobs: int
    allow_drop: bool
    prune: bool

    def prepare_part(self, part: Part) -> PartOutcome:
        """Encodes the part's sources, and publishes nothing."""
        preparation = Preparation(self.encoder, self.variants, self.folder)
        # Parts that were given other flags or another dataset must not count as this run's.
        signature = hashlib.sha256(key_of(preparation.encoder.variant_keys, self.trigger).encode())
        for source in self.dataset.sources:
            signature.update(key_of(source.name, source.captions).encode())
        with self.folder.opened(part):
            own = (source for source in self.dataset.sources if part.takes(source.name))
            preparation.plan(own, self.trigger)
            preparation.run(self.jobs)
            finished, is_to_join = self.folder.finish_part(part, signature.hexdigest()[:16])
        return PartOutcome(len(preparation.planned), finished, is_to_join)

    def check(self, *, mend: bool) -> Changes:
        """Checks the folder. With `mend`, it rewrites damaged files whose sources are unchanged."""
        folder, head = self.folder, self.folder.head
        with folder.opened():
            preparation, dropped = self._plan(only_mends=True)
            has_empty_caption = folder.journal.get(preparation.encoder.empty_caption_key)
            if mend:
                preparation.run(self.jobs)
                if has_empty_caption:
                    preparation.encoder.empty_caption()
            damaged = 0
            if clips := self._indexed_clips():
                if mend:
                    versions.add_version(folder, head, clips)
                damaged += not versions.is_stored(folder, head, clips)
                if has_empty_caption:  # Otherwise the files may not be named by their content.
                    names = _files_of(clips, head["empty_text"]).items()
                    damaged += sum(not folder.is_sound(name) for name, _ in names)
            return Changes(preparation.changed + dropped.files, damaged)

    def prepare_all(self, *, joins_parts: bool = False) -> Summary:
        """Prepares every source and writes a new manifest, unless there is no clip for training."""
        folder = self.folder
        with folder.opened(joins_parts=joins_parts):
            preparation, dropped = self._plan()
            self._refuse_to_drop(dropped)
            pruned = 0
            if published := self._indexed_clips():
                pruned = self._make_room(preparation, published) if self.prune else 0
                versions.add_version(folder, folder.head, published)  # Repairs its index.
            history = SplitHistory(folder.path)
            while True:
                preparation.run(self.jobs)
                if len(preparation.failures):
                    dropped = find_dropped(folder.path / MANIFEST_NAME, preparation)
                    self._refuse_to_drop(dropped)
                gathered = gather(preparation)
                split = split_clips(gathered.clips, gathered.digests, history, self.split)
                if not self._forget_incomplete(preparation, split.clips):
                    break
                preparation, _ = self._plan()

            self.dataset.skipped.extend(gathered.findings.skipped)
            self.dataset.notes.extend(gathered.findings.notes)
            for name, note in split.notes:
                self.dataset.note(name, "split", note)
            of_clips = manifest.summarise_clips(split.clips)
            summary = self._summary(gathered, of_clips, dropped, split.why_no_validation)
            summary["pruned_files"] = pruned
            if not of_clips["training_draws"]:
                return summary

            head = self._head(preparation, gathered, of_clips)
            summary["mended_files"] = folder.mended
            history.save(split.clips, gathered.digests)
            versions.publish(folder, head, split.clips, self.dataset)
            self._tidy(preparation, _files_of(split.clips, head["empty_text"]), summary)
            summary["page"] = str(folder.path.absolute() / PAGE_NAME)
            write_page(folder.path, summary, split.clips, self.dataset)
            return summary

    def _plan(self, *, only_mends: bool = False) -> tuple[Preparation, Dropped]:
        preparation = Preparation(self.encoder, self.variants, self.folder, only_mends=only_mends)
        preparation.plan(iter(self.dataset.sources), self.trigger)
        return preparation, find_dropped(self.folder.path / MANIFEST_NAME, preparation)

    def _indexed_clips(self) -> DiskList[Clip] | None:
        """The manifest's clips, if it is just as `dsv prepare` wrote it."""
        path = self.folder.path / MANIFEST_NAME
        if not path.exists() or not manifest.is_as_written(path):
            return None
        clips = DiskList(manifest.read_clips(path))
        fingerprint = manifest.summarise_clips(clips)["fingerprint"]
        return clips if fingerprint == self.folder.head["summary"]["fingerprint"] else None

    def _make_room(self, preparation: Preparation, published: DiskList[Clip]) -> int:
        """Deletes old files before encoding, except for the newest version's and reusable ones."""
        wanted = _files_of(published, self.folder.head["empty_text"])
        for record in preparation.records():
            wanted.update(needed_files(record))
        if empty := self.folder.journal.get(preparation.encoder.empty_caption_key):
            wanted[empty["clips"][0]["file"]] = None
        return pruning.prune(self.folder, self.folder.head["summary"]["fingerprint"], wanted)

    def _forget_incomplete(self, preparation: Preparation, clips: DiskList[Clip]) -> bool:
        """Marks sources for encoding again if the new split needs clips that the last one deleted.

        Returns whether there are any such sources.
        """
        records = DiskList(r for r in preparation.records() if r["unused"] and r["clips"])
        listed = _files_of(clips if len(records) else ())
        keys = [r["key"] for r in records if any(name in listed for name in r["unused"])]
        for key in keys:
            self.folder.journal.forget(key)
        return bool(keys)

    def _tidy(self, preparation: Preparation, listed: DiskSet, summary: Summary) -> None:
        """Deletes what the published version does not need, and says in `summary` what is left."""
        folder, fingerprint = self.folder, summary["fingerprint"]
        unused = DiskSet()
        for record in preparation.records():
            written = dict.fromkeys([*record["unused"], *(c["file"] for c in record["clips"])])
            names = [name for name in written if name not in listed]
            if names != record["unused"]:
                record["unused"] = names
                folder.journal.add(record)
            unused.update(names)
        pruning.discard(folder, fingerprint, unused)
        if self.prune:
            summary["pruned_files"] += pruning.prune(folder, fingerprint, listed)
            summary["versions_in_use"] = pruning.count_versions_in_use(folder, fingerprint)
        folder.journal.compact(folder.has_files if self.prune else bool)
        folder.forget_parts()
        pruning.count_leftovers(folder, listed, summary)

    def _refuse_to_drop(self, dropped: Dropped) -> None:
        if dropped.are_many and not self.allow_drop:
            raise UsageError(
                f"{dropped.files} of the {dropped.of} files in {self.folder.path} would be "
                f"dropped, such as {dropped.example}: the source no longer offers them, or they "
                "cannot be reached. If that is meant, give --allow-drop"
            )

    def _head(
        self, preparation: Preparation, gathered: Gathered, of_clips: ClipSummary
    ) -> dict[str, Any]:
        space, empty = self.encoder.space, preparation.encoder.empty_caption()
        model, commit = split_commit(space.model)
        options = asdict(self.variants[0])
        if len(self.variants) > 1:
            options["variants"] = [[*other.size, other.frames] for other in self.variants]
        return {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "space": space.name,
            "model": model,
            "model_commit": commit,
            "channels": space.channels,
            "stride": list(space.stride),
            "text_dim": space.text_dim,
            "text_tokens": space.text_tokens,
            **({"text_encoder": space.text_encoder} if space.text_encoder else {}),
            "empty_text": empty["clips"][0]["file"],
            "clip_tensors": [name for name in gathered.tensors if name != "video"],
            "caption_tensors": [name for name in empty["tensors"] if name != "text"],
            "trigger": self.trigger,
            "layout": self.dataset.layout,
            "options": options | {"validation": self.split.share, "split_by": self.split.by},
            "missing_captions": gathered.missing_captions,
            "summary": of_clips,
        }

    def _summary(
        self, gathered: Gathered, of_clips: ClipSummary, dropped: Dropped, why_none: str | None
    ) -> Summary:
        return Summary(
            out=str(self.folder.path.absolute()),
            page=None,
            layout=self.dataset.layout,
            space=self.encoder.space.name,
            fingerprint=of_clips["fingerprint"],
            sources=gathered.sources,
            reused_sources=gathered.reused_sources,
            dropped_sources=dropped.files,
            clips=sum(bucket["clips"] for bucket in of_clips["buckets"]),
            validation_clips=of_clips["validation_clips"],
            why_no_validation=why_none,
            missing_captions=gathered.missing_captions,
            buckets=of_clips["buckets"],
            mended_files=0,
            old_files=0,
            old_bytes=0,
            pruned_files=0,
            holds=[],
            versions_in_use=0,
        )


def _files_of(clips: Iterable[Clip], *others: str) -> DiskSet:
    return DiskSet(chain(others, (clip["file"] for clip in clips)))
