"""Reads a dataset in any layout that docs/data.md lists."""

import os
from pathlib import Path

from dsv.datasets.dataset import Dataset, Entry, Hints, Note, Skipped, Source
from dsv.datasets.file_tree import FileTree, fold, is_media
from dsv.datasets.indexes import CAPTION_MAP, Index, IndexReader
from dsv.datasets.tables import TABLE_SUFFIXES
from dsv.errors import UnusableSourceError, UsageError

_TEXT_SUFFIXES = TABLE_SUFFIXES | {".txt", ".md", ".srt", ".vtt", ".toml", ".yaml", ".xml"}
_CACHE_SUFFIXES = frozenset({".npy", ".npz", ".pt", ".safetensors"})  # Other trainers' latents.


def read_dataset(source: Path, hints: Hints) -> Dataset:
    """Reads a folder, an index or one video. Raises UsageError rather than guess at captions."""
    source = Path(os.path.abspath(source))
    if not source.exists():
        raise UsageError(f"{source} does not exist")
    if hints.videos and not hints.videos.is_dir():
        raise UsageError(f"--videos is {hints.videos}, which is not a folder")

    builder = _Builder(source if source.is_dir() else source.parent, hints)
    if source.is_dir():
        builder.add_folder()
    elif is_media(source):
        builder.add_file(source, None)
    else:
        builder.add_index(builder.indexes.read(source))

    dataset = builder.dataset
    dataset.notes += builder.indexes.notes
    if not dataset.sources and not dataset.skipped:
        prepared = (source / "manifest.json").is_file()
        raise UsageError(
            f"{source} holds no videos or images" + ("; it is prepared already" * prepared)
        )
    return dataset


class _Builder:
    def __init__(self, root: Path, hints: Hints) -> None:
        self._hints = hints
        self._tree = FileTree(root)
        self._videos = FileTree(Path(os.path.abspath(hints.videos))) if hints.videos else self._tree
        self._added: set[Source] = set()
        self._listed: set[Path] = set()
        self.indexes = IndexReader(self._tree, hints)
        self.dataset = Dataset("sidecars")

    def add_folder(self) -> None:
        indexes = {} if self._hints.sidecars else self._find_indexes()
        for index in indexes.values():
            self.add_index(index)
        # An index answers for its own folder, and for any other that it reaches into.
        reached = {path.parent for path in self._listed}
        for folder, files in self._tree.folders.items():
            owner = next(filter(None, map(indexes.get, (folder, *folder.parents))), None)
            owner = owner or (next(iter(indexes.values())) if folder in reached else None)
            for path in files:
                if path not in self._listed:
                    self._add_unlisted(path, owner)

        hints = self._hints
        wants_table = hints.video_column or hints.caption_column or hints.videos
        if not indexes and (wants_table or not any(s.caption for s in self.dataset.sources)):
            if doubt := next(iter(self.indexes.doubts.values()), None):
                raise UsageError(f"{doubt} (--sidecars ignores tables)")
            if wants_table:
                raise UsageError(f"{self._tree.root} has no table that the options could apply to")
        for path, doubt in self.indexes.doubts.items():
            note = _storable(f"not used for captions: {doubt}")
            self.dataset.notes.append(Note(source=self._tree.name(path), note=note))

    def add_index(self, index: Index) -> None:
        self.dataset.layout = _storable(index.path.name)
        folder = self._videos.root if self._hints.videos else index.path.parent
        for entry in index.entries:
            self._add_entry(entry, folder, index)

    def add_file(self, path: Path, captions: list[str] | None) -> None:
        """With None for `captions`, looks for a sidecar."""
        name = self._videos.name(path)
        if captions is None:
            sidecar = self._tree.sidecar(path)
            try:
                captions = [self.indexes.text(sidecar)] if sidecar else []
            except UsageError as error:
                self._skip(name, f"its caption {error}")
                return
        captions = [_storable(caption).strip() for caption in captions if caption.strip()]
        source = Source(name, path, captions[0] if captions else "")
        if source in self._added:
            self._skip(name, "listed again with the same caption; it is used once")
            return
        if len(captions) > 1:
            note = f"has {len(captions)} captions; the first is used"
            self.dataset.notes.append(Note(source=name, note=note))
        self._added.add(source)
        self.dataset.sources.append(source)

    def _find_indexes(self) -> dict[Path, Index]:
        indexes: dict[Path, Index] = {}
        for folder, files in self._tree.folders.items():
            covered = any(parent in indexes for parent in folder.parents)
            if not covered and (index := self.indexes.find(files)):
                indexes[folder] = index
        return indexes

    def _add_entry(self, entry: Entry, folder: Path, index: Index) -> None:
        try:
            path = self._videos.find(entry.file, folder)
        except UnusableSourceError as error:
            self._skip(entry.file, entry.fault or f"listed in {index.path.name}, but {error}")
            return
        self._listed.add(path)
        if entry.fault:
            self._skip(self._videos.name(path), entry.fault)
        else:
            self.add_file(path, entry.captions)

    def _add_unlisted(self, path: Path, owner: Index | None) -> None:
        name = self._tree.name(path)
        if not is_media(path):
            known = path.suffix.lower() in _TEXT_SUFFIXES | _CACHE_SUFFIXES
            if not known and self._tree.sidecar(path):
                self._skip(name, "it has a caption, but not the suffix of a video or an image")
        elif owner is None or fold(owner.path.name) == CAPTION_MAP:  # That one only adds captions.
            self.add_file(path, None)
        else:
            self._skip(name, f"not listed in {owner.path.name}")

    def _skip(self, name: str, reason: str) -> None:
        self.dataset.skipped.append(Skipped(source=_storable(name), reason=_storable(reason)))


def _storable(text: str) -> str:
    """Replaces the lone surrogates that JSON and file names admit and UTF-8 does not."""
    return text.encode(errors="replace").decode()
