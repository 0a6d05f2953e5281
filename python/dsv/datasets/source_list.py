"""Gathers a dataset's sources, merging those that it lists more than once."""

import re
import unicodedata

from dsv.datasets.dataset import Dataset, Hints, Source, storable
from dsv.spool import DiskMap

MAX_CAPTION_CHARACTERS = 8000
MAX_CAPTIONS = 100
_TRIGGER_PLACE = "[trigger]"
# A terminal's colour codes, and control characters other than spacing.
_INVISIBLE = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1f\x7f]")


class SourceList:
    def __init__(self, dataset: Dataset, hints: Hints) -> None:
        self._dataset = dataset
        self._hints = hints
        self._sources: DiskMap[Source] = DiskMap()
        self._any_for_training = False
        self.any_captioned = False

    def add(self, source: Source, trigger: str = "") -> None:
        """Adds a source. `trigger` is a trigger word from another trainer's dataset file."""
        if source.repeats == 0:
            self._dataset.skip(source.name, "is to be repeated 0 times")
            return
        captions = self.tidy(source)
        self.any_captioned |= bool(captions)
        source = source._replace(
            name=storable(source.name),
            captions=tuple(with_trigger(caption, trigger) for caption in captions or [""]),
            split=None if self._hints.ignore_splits else source.split,
            mask=None if self._hints.ignore_masks else source.mask,
        )
        key = repr((source.name, source.segment, source.crop))
        earlier = self._sources.get(key)
        if earlier is None:
            self._sources[key] = source
            self._any_for_training |= source.split in (None, "train")
        elif (earlier.split or "train") != (source.split or "train"):
            self._dataset.skip(
                source.name,
                f"listed for {earlier.split or 'train'} and again for {source.split or 'train'}; "
                "the first is used",
            )
        elif set(source.captions) <= {*earlier.captions, ""}:
            self._dataset.skip(source.name, "listed again with the same caption; it is used once")
        else:
            self._sources[key] = earlier._replace(captions=earlier.captions + source.captions)

    def finish(self) -> None:
        """Moves the sources into the dataset."""
        dataset = self._dataset
        if not self._any_for_training and len(self._sources):
            note = "every file is marked for validation or testing, so the marks are ignored"
            dataset.note(".", "split", note)
        for source in self._sources.values():
            split = source.split if self._any_for_training else None
            if split == "test":
                dataset.skip(source.name, "is in the test split; --ignore-splits trains on it")
                continue
            captions = tuple(dict.fromkeys(filter(None, source.captions)))
            if len(captions) > MAX_CAPTIONS:
                note = f"has {len(captions)} captions; the first {MAX_CAPTIONS} are used"
                dataset.note(source.name, "caption", note)
            dataset.sources.append(source._replace(captions=captions[:MAX_CAPTIONS], split=split))

    def tidy(self, source: Source) -> list[str]:
        captions = list(source.captions)
        if self._hints.caption_lines:
            captions = [line for caption in captions for line in caption.split("\n")]
        cleaned = (_INVISIBLE.sub("", storable(text)).replace("\u00a0", " ") for text in captions)
        captions = [unicodedata.normalize("NFC", text.strip()) for text in cleaned if text.strip()]
        if (longest := max(map(len, captions), default=0)) > MAX_CAPTION_CHARACTERS:
            note = f"its caption has {longest} characters, and is cut to {MAX_CAPTION_CHARACTERS}"
            self._dataset.note(source.name, "caption", note)
        return [caption[:MAX_CAPTION_CHARACTERS] for caption in captions]


def with_trigger(caption: str, trigger: str) -> str:
    """Replaces [trigger] with the trigger word, or prepends the word if the caption lacks it."""
    if not trigger:
        return caption
    if _TRIGGER_PLACE in caption:
        return caption.replace(_TRIGGER_PLACE, trigger)
    if re.search(rf"(?<!\w){re.escape(trigger.rstrip(' ,.:'))}(?!\w)", caption):
        return caption
    return f"{trigger} {caption}".strip()
