"""One run of `dsv prepare`, from a dataset that has been read to the published folder."""

import hashlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from dsv.datasets.dataset import Dataset
from dsv.encoders.encoder import Encoder
from dsv.errors import UsageError
from dsv.hub import split_commit
from dsv.prepare import versions
from dsv.prepare.encoding import key_of
from dsv.prepare.folder import Part, PreparedFolder
from dsv.prepare.gathering import Dropped, Gathered, find_dropped, gather
from dsv.prepare.manifest import FORMAT, FORMAT_VERSION, MANIFEST_NAME, ClipSummary, summarise_clips
from dsv.prepare.options import ClipOptions
from dsv.prepare.page import PAGE_NAME, write_page
from dsv.prepare.pipeline import Preparation
from dsv.prepare.report import Hold, Summary
from dsv.prepare.split import SplitBy, split_clips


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
    validation: float
    split_by: SplitBy
    jobs: int
    allow_drop: bool
    prune: bool

    def prepare_part(self, part: Part) -> PartOutcome:
        """Publishes nothing."""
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

    def count_changes(self) -> int:
        """The files that are new, changed or gone since the folder was last prepared."""
        with self.folder.opened():
            preparation, dropped = self._plan()
            return preparation.pending + dropped.files

    def prepare_all(self, *, wait: bool = False) -> Summary:
        """Publishes a new version, unless there is no clip for training."""
        with self.folder.opened(wait=wait):
            preparation, dropped = self._plan()
            self._refuse_to_drop(dropped)
            preparation.run(self.jobs)
            if len(preparation.failures):
                dropped = find_dropped(self.folder.path / MANIFEST_NAME, preparation)
                self._refuse_to_drop(dropped)

            gathered = gather(preparation, self.dataset)
            clips, why_none = split_clips(gathered.clips, self.validation, self.split_by)
            of_clips = summarise_clips(clips)
            summary = self._summary(gathered, of_clips, dropped, why_none)
            if not of_clips["training_draws"]:
                return summary

            versions.publish(
                self.folder, self._head(preparation, gathered, of_clips), clips, self.dataset
            )
            left = versions.tidy(self.folder, of_clips["fingerprint"], prune=self.prune)
            self.folder.journal.compact(self.folder.is_intact if self.prune else bool)
            self.folder.forget_parts()
            summary["old_files"], summary["old_bytes"] = left.kept, left.kept_bytes
            summary["pruned_files"], summary["versions_in_use"] = left.deleted, left.versions_in_use
            summary["holds"] = [Hold(file=file, run=run) for file, run in left.holds]
            summary["page"] = str(self.folder.path.absolute() / PAGE_NAME)
            write_page(self.folder.path, summary, clips, self.dataset)
            return summary

    def _plan(self) -> tuple[Preparation, Dropped]:
        preparation = Preparation(self.encoder, self.variants, self.folder)
        preparation.plan(iter(self.dataset.sources), self.trigger)
        return preparation, find_dropped(self.folder.path / MANIFEST_NAME, preparation)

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
            "empty_text": empty["clips"][0]["file"],
            "clip_tensors": [name for name in gathered.tensors if name != "video"],
            "caption_tensors": [name for name in empty["tensors"] if name != "text"],
            "trigger": self.trigger,
            "layout": self.dataset.layout,
            "options": options | {"validation": self.validation, "split_by": self.split_by},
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
            old_files=0,
            old_bytes=0,
            pruned_files=0,
            holds=[],
            versions_in_use=0,
        )
