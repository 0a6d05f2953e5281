"""Finds the videos and images, with their captions, in one folder, table, shard or file."""

import os
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dsv.datasets.companions import Companion, Companions
from dsv.datasets.dataset import MAX_REPEATS, Dataset, Entry, Hints, Source, Split, storable
from dsv.datasets.dataset_files import Subset
from dsv.datasets.file_tree import FileTree, fold, is_media
from dsv.datasets.indexes import CAPTION_MAP, FILE_LISTS, TABLE_SUFFIXES, Index, IndexReader
from dsv.datasets.shards import PACKED_SUFFIXES, read_shard
from dsv.datasets.sidecars import Sidecars
from dsv.datasets.source_list import SourceList
from dsv.datasets.splits import splits_among
from dsv.datasets.text_files import TextReader
from dsv.errors import UnusableSourceError, UsageError
from dsv.media import IMAGE_SUFFIXES, MEDIA_SUFFIXES
from dsv.media.storage import DiskFile, FrameFolder, Media, frame_names
from dsv.spool import DiskSet

_TEXT_SUFFIXES = {
    ".txt",
    ".caption",
    ".cap",
    ".text",
    ".md",
    ".srt",
    ".vtt",
    ".toml",
    ".yaml",
    ".xml",
}
_CACHE_SUFFIXES = {".npy", ".npz", ".pt", ".safetensors"}  # Other trainers' latents.
_NOT_MEDIA_SUFFIXES = TABLE_SUFFIXES | _TEXT_SUFFIXES | _CACHE_SUFFIXES
_MAX_FRAMES_IN_FOLDER = 100_000
_FRAMES_WORTH_A_NOTE = 8
_UNPACK = "is compressed; unpack it first"


class Reading(NamedTuple):
    """What the subsets of one dataset share."""

    tree: FileTree  # The dataset's folder. Files are named relative to it.
    text: TextReader
    hints: Hints
    dataset: Dataset
    sources: SourceList
    seen: DiskSet  # The files and frame folders that have already been added or skipped.


class SubsetReader:
    def __init__(self, subset: Subset, reading: Reading) -> None:
        self._subset = subset
        self._reading = reading
        self._hints = hints = reading.hints
        self._dataset = reading.dataset
        root = subset.path if subset.path.is_dir() else subset.path.parent
        top = reading.tree
        self._tree = top if root == top.root else FileTree(root, top.root)
        self._videos = FileTree(Path(os.path.abspath(hints.videos))) if hints.videos else self._tree
        self._sidecars = Sidecars(self._tree, reading.text, hints, subset.caption_suffix)
        self._indexes = IndexReader(self._tree, reading.text, self._sidecars, hints)
        self._companions: Companions | None = None
        self._listed = DiskSet()
        self._reached: set[Path] = set()  # The folders of the listed files.
        self._splits: dict[Path, Split | None] = {root: None}
        self._sibling_splits: dict[Path, dict[str, Split]] = {}

    def read(self) -> None:
        path = self._subset.path
        if path.is_dir():
            self._add_tree()
        elif is_media(path):
            self._add(path, Entry("", None))
        elif path.suffix.lower() == ".tar":
            self._add_shard(path, None)
        elif fold(path.name).endswith(PACKED_SUFFIXES):
            raise UsageError(f"{path} {_UNPACK}")
        else:
            self._add_index(Index(path))

    def _add_tree(self) -> None:
        indexes = {} if self._hints.sidecars else self._find_indexes()
        self._companions = Companions(self._tree, self._sidecars, self._frame_folders)
        for index in (index for found in indexes.values() for index in found):
            self._add_index(index)
        for folder in self._folders:
            # An index decides which files are used in its own folder, and in any other folder whose
            # files it lists.
            owners = next(filter(None, map(indexes.get, (folder, *folder.parents))), None)
            owners = owners or (next(iter(indexes.values())) if folder in self._reached else None)
            only_captions = owners is None or fold(owners[0].path.name) == CAPTION_MAP
            self._add_unlisted(folder, None if only_captions or not owners else owners[0].path)
        self._report_passed_over(any_index=bool(indexes))

    @cached_property
    def _folders(self) -> list[Path]:
        if self._subset.recursive:
            return self._tree.folders
        root = self._tree.root
        return [root, *sorted(folder for folder in self._frame_folders if folder.parent == root)]

    def _find_indexes(self) -> dict[Path, list[Index]]:
        indexes: dict[Path, list[Index]] = {}
        for folder in self._folders:
            covered = any(parent in indexes for parent in folder.parents)
            if not covered and (found := self._indexes.find(folder)):
                indexes[folder] = found
        return indexes

    @cached_property
    def _frame_folders(self) -> dict[Path, Path | None]:
        """Maps each folder of frames to its caption file, if it has one."""
        found = {}
        for folder in self._tree.folders:
            caption = self._sidecars.of_frames(folder)
            if (caption or self._hints.frame_folders) and self._count_frames(folder):
                found[folder] = caption
        return found

    def _count_frames(self, folder: Path) -> int:
        """Counts a folder's frames. Returns 0 unless all are numbered images without captions."""
        if self._tree.child(folder, *FILE_LISTS):
            return 0
        paths = []
        for path in islice(self._tree.files(folder, media=True), _MAX_FRAMES_IN_FOLDER + 1):
            if not self._hints.frame_folders and self._sidecars.find(path):
                return 0
            paths.append(path.name)
        is_sequence = len(frame_names(paths)) == len(paths) <= _MAX_FRAMES_IN_FOLDER
        return len(paths) if is_sequence else 0

    def _add_index(self, index: Index) -> None:
        self._dataset.layout = storable(index.path.name)
        folder = self._videos.root if self._hints.videos else index.path.parent

        def exists(written: str) -> bool:
            try:
                return bool(self._videos.find(written, folder))
            except UnusableSourceError:
                return False

        @cache
        def advice() -> str:
            name = self._indexes.better_file_column(index.path, exists)
            return f"; another column names files, so try --video-column {name!r}" if name else ""

        for entry in self._indexes.entries(index.path):
            entry = entry._replace(split=entry.split or index.split)
            if entry.media:
                self._add_embedded(index.path, entry, None)
                continue
            try:
                path = self._videos.find(entry.file, folder)
            except UnusableSourceError as error:
                reason = entry.fault or f"listed in {index.path.name}, but {error}{advice()}"
                self._dataset.skip(entry.file, reason)
                continue
            self._listed[str(path)] = None
            self._reached.add(path.parent)
            try:
                mask = self._videos.find(entry.mask, folder) if entry.mask else None
            except UnusableSourceError as error:
                mask = None
                if not self._hints.ignore_masks:
                    entry = entry._replace(fault=f"its mask is {entry.mask}, but {error}")
            self._add(path, entry, mask)

    def _add_unlisted(self, folder: Path, index: Path | None) -> None:
        if str(folder) in self._listed:
            return
        is_one_item = folder in self._frame_folders or self._companion(folder) is not None
        if not is_one_item and index is None and folder not in self._reached:
            self._note_possible_frames(folder)
        for path in [folder] if is_one_item else self._tree.files(folder, media=True):
            is_other_kind = not is_one_item and path.suffix.lower() not in self._subset.suffixes
            if str(path) in self._listed or is_other_kind:
                continue
            if companion := self._companion(path):
                self._skip(path, self._describe(path, companion))
            elif index:
                self._skip(path, f"not listed in {index.name}")
            else:
                self._add(path, Entry("", None))
        for path in self._tree.unpaired_files(folder):
            suffix = path.suffix.lower()
            if suffix == ".tar" and index is None:
                self._add_shard(path, self._split_of(path, by_name=True))
            elif suffix == ".tar":
                self._skip(
                    path, f"{index and index.name} cannot name files in an archive; unpack it"
                )
            elif fold(path.name).endswith(PACKED_SUFFIXES):
                self._skip(path, _UNPACK)
            elif suffix not in _NOT_MEDIA_SUFFIXES and self._is_captioned_but_unlisted(path):
                self._skip(path, "it has a caption, but not the suffix of a video or an image")

    def _is_captioned_but_unlisted(self, path: Path) -> bool:
        return str(path) not in self._listed and self._sidecars.find(path) not in (None, path)

    def _add(self, path: Path, entry: Entry, mask: Path | None = None) -> None:
        if entry.fault:
            self._skip(path, entry.fault)
            return
        is_folder = _is_folder(path)
        if entry.captions is None:
            sidecar = (self._sidecars.of_frames if is_folder else self._sidecars.find)(path)
            try:
                entry = entry._replace(captions=self._sidecars.read(sidecar) if sidecar else [])
            except UsageError as error:
                self._skip(path, f"its caption {error}")
                return
        self._reading.seen[str(path)] = None
        if mask := mask or self._mask_of(path):
            self._reading.seen[str(mask)] = None
            if not self._companion(mask):  # A companion is reported when its folder is read.
                self._listed[str(mask)] = None
        entry = entry._replace(split=entry.split or self._split_of(path))
        name = path.name if path == self._reading.tree.root else self._videos.name(path)
        self._add_source(name, _media(path), entry, _media(mask) if mask else None)

    def _add_shard(self, path: Path, split: Split | None) -> None:
        try:
            for entry, mask in read_shard(path, self._sidecars):
                self._dataset.layout = "WebDataset"
                self._add_embedded(path, entry._replace(split=split), mask)
        except UnusableSourceError as error:
            self._skip(path, str(error))

    def _add_embedded(self, holder: Path, entry: Entry, mask: Media | None) -> None:
        name = f"{self._tree.name(holder)}/{entry.file}"
        if entry.fault or entry.media is None:
            self._dataset.skip(name, entry.fault or "")
        else:
            split = entry.split or self._split_of(holder)
            self._add_source(name, entry.media, entry._replace(split=split), mask)

    def _add_source(self, name: str, media: Media, entry: Entry, mask: Media | None) -> None:
        subset = self._subset
        captions = tuple(filter(str.strip, entry.captions or ())) or (subset.fallback_caption,)
        repeats = min(entry.repeats * subset.repeats, MAX_REPEATS)
        split = subset.split or entry.split
        source = Source(name, media, captions, entry.segment, entry.crop, mask, repeats, split)
        self._reading.sources.add(source, subset.trigger)

    def _skip(self, path: Path, reason: str) -> None:
        self._reading.seen[str(path)] = None
        self._dataset.skip(self._videos.name(path), reason)

    def _companion(self, path: Path) -> Companion | None:
        return self._companions.get(path) if self._companions else None

    def _mask_of(self, path: Path) -> Path | None:
        if self._subset.masks:
            return next(iter(self._tree.media_called(path.stem, self._subset.masks)), None)
        return self._companions.mask_of(path) if self._companions else None

    def _describe(self, path: Path, companion: Companion) -> str:
        owners = " or ".join(map(self._tree.name, companion.owners[:3]))
        kind = "image" if path.suffix.lower() in IMAGE_SUFFIXES else "video"
        role = "mask" if companion.is_mask else f"control {kind}"
        reason = f"is the {role} of {owners}" if owners else f"is a {role}"
        is_used = any(self._mask_of(owner) == path for owner in companion.owners)
        if is_used and not self._hints.ignore_masks:
            return f"{reason}: it weights that file's loss, and is not trained on"
        return f"{reason}, and is not used"

    def _split_of(self, path: Path, by_name: bool = False) -> Split | None:
        """Returns the split that the path's folders name or, if `by_name`, its file name."""
        folder = path.parent
        if not folder.is_relative_to(self._tree.root):
            return None
        if folder not in self._splits:
            own = self._splits_in(folder.parent).get(folder.name)
            self._splits[folder] = self._split_of(folder) or own
        return self._splits[folder] or (self._splits_in(folder).get(path.name) if by_name else None)

    def _splits_in(self, folder: Path) -> dict[str, Split]:
        if folder not in self._sibling_splits:
            files = self._tree.unpaired_files(folder)
            shards = [path.name for path in files if path.suffix.lower() == ".tar"]
            self._sibling_splits[folder] = splits_among([*self._tree.subfolders(folder), *shards])
        return self._sibling_splits[folder]

    def _note_possible_frames(self, folder: Path) -> None:
        if (count := self._count_frames(folder)) >= _FRAMES_WORTH_A_NOTE:
            self._dataset.note(
                "." if folder == self._reading.tree.root else self._tree.name(folder),
                "table",
                f"its {count} numbered images are taken for stills; if they are a video's frames, "
                "put a caption.txt among them, or give --frame-folders",
            )

    def _report_passed_over(self, any_index: bool) -> None:
        hints, doubts = self._hints, self._indexes.doubts
        any_captioned = self._reading.sources.any_captioned
        wants_table = bool(hints.video_column or hints.videos) or (
            hints.caption_column is not None and not self._has_json_sidecars()
        )
        if not any_index and (wants_table or not any_captioned):
            if doubt := next(iter(doubts.values()), None):
                raise UsageError(f"{doubt} (--sidecars ignores tables)")
            if wants_table:
                raise UsageError(f"{self._tree.root} has no table that the options could apply to")
        for path, doubt in doubts.items():
            self._dataset.note(self._tree.name(path), "table", f"not used for captions: {doubt}")
        for path in self._indexes.prompt_files:
            note = (
                "looks like a list of prompts for sampling, so it was not read; "
                "if it lists the clips, prepare it"
            )
            self._dataset.note(self._tree.name(path), "table", f"{note} in place of the folder")

    def _has_json_sidecars(self) -> bool:
        files = (p for folder in self._folders for p in self._tree.files(folder, media=False))
        is_packed = self._dataset.layout == "WebDataset"
        return is_packed or any(
            path.suffix.lower() == ".json" and self._tree.media_called(path.stem, path.parent)
            for path in files
        )


def _is_folder(path: Path) -> bool:
    return path.suffix.lower() not in MEDIA_SUFFIXES and path.is_dir()


def _media(path: Path) -> Media:
    return FrameFolder(str(path)) if _is_folder(path) else DiskFile(str(path))
