"""Finds and reads a folder's index: the table or pair of lists that names its files."""

from dataclasses import dataclass
from pathlib import Path

from dsv.datasets.dataset import Entry, Hints, Note
from dsv.datasets.file_tree import FileTree, fold, is_media
from dsv.datasets.tables import BINARY_SUFFIXES, TABLE_SUFFIXES, NotATableError, read_table
from dsv.datasets.text_files import read_text
from dsv.errors import UsageError

_VIDEO_LISTS = ("videos.txt", "video.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
_MERGE_LIST = "merge.txt"
CAPTION_MAP = "captions.json"
# Where a folder has several, they describe the same files; the first is taken.
_KNOWN_NAMES = (
    *("videos2caption.json", _MERGE_LIST),
    *("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.json"),
    *(CAPTION_MAP, *_VIDEO_LISTS),
)


@dataclass
class Index:
    path: Path
    entries: list[Entry]


class IndexReader:
    """Gathers `notes` on what it reads, and `doubts` about files that might be indexes."""

    def __init__(self, tree: FileTree, hints: Hints) -> None:
        self._tree = tree
        self._hints = hints
        self.notes: list[Note] = []
        self.doubts: dict[Path, UsageError] = {}

    def find(self, files: list[Path]) -> Index | None:
        """The index among one folder's files, if there is one."""
        stems = {fold(path.stem) for path in files if is_media(path)}
        # video.txt beside video.mp4 is its caption, and clip.json beside clip.mp4 its details.
        others = {fold(path.name): path for path in files if fold(path.stem) not in stems}
        for name in _KNOWN_NAMES:
            if known := others.pop(name, None):
                try:
                    return self.read(known)
                except NotATableError as error:
                    self.doubts[known] = error

        indexes = []
        for path in others.values():
            if path.suffix.lower() in TABLE_SUFFIXES:
                try:
                    indexes.append(self.read(path))
                except NotATableError:
                    continue
                except UsageError as error:
                    self.doubts[path] = error
        if len(indexes) > 1:
            names = " and ".join(self._tree.name(index.path) for index in indexes[:3])
            raise UsageError(f"{names} each list clips; give one of them in place of the folder")
        return indexes[0] if indexes else None

    def read(self, path: Path) -> Index:
        if fold(path.name) in _VIDEO_LISTS:
            return Index(path, self._parallel_lists(path))
        if fold(path.name) == _MERGE_LIST:
            return Index(path, self._merged_tables(path))
        return Index(path, self._table(path))

    def text(self, path: Path) -> str:
        content, note = read_text(path, self._hints.encoding)
        if note:
            self.notes.append(Note(source=self._tree.name(path), note=note))
        return content

    def _table(self, path: Path) -> list[Entry]:
        if path.suffix.lower() in BINARY_SUFFIXES:
            raise UsageError(f"{path} is not a text table; save it as CSV or JSON Lines")
        return read_table(path, self.text(path), self._hints)

    def _lines(self, path: Path) -> list[str]:
        return [line.strip() for line in self.text(path).removesuffix("\n").split("\n")]

    def _parallel_lists(self, path: Path) -> list[Entry]:
        # Explorer's "Copy as path" adds the quotation marks.
        files = [line.strip('"') for line in self._lines(path)]
        named = list(filter(None, files))
        partners = (self._tree.child(path.parent, name) for name in _CAPTION_LISTS)
        partner = next(filter(None, partners), None)
        if partner is None:
            return [Entry(file, None) for file in named]

        captions = self._lines(partner)
        written = list(filter(None, captions))
        if len(written) == len(named):
            return [Entry(file, [text]) for file, text in zip(named, written, strict=True)]
        # Blank lines now stand for missing captions, so lines must match one for one.
        pairs = [(file, text) for file, text in zip(files, captions, strict=False) if file]
        if len(pairs) != len(named) or sum(bool(text) for _, text in pairs) != len(written):
            raise UsageError(
                f"{path} names {len(named)} files but {partner.name} has {len(written)} captions; "
                "they must match line by line, with a blank line for a missing caption"
            )
        return [Entry(file, [text]) for file, text in pairs]

    def _merged_tables(self, path: Path) -> list[Entry]:
        entries = []
        for line in filter(None, self._lines(path)):
            folder, _, table = (part.strip().replace("\\", "/") for part in line.rpartition(","))
            # The paths are often those of the machine that wrote the list.
            places = (self._tree.child(path.parent, name) for name in (table, Path(table).name))
            found = next(filter(None, places), None)
            if not folder or found is None:
                raise UsageError(f"{path} has the line {line!r}; expected FOLDER,EXISTING_JSON")
            prefix = f"{folder}/" if (path.parent / folder).is_dir() else ""
            entries += [entry._replace(file=prefix + entry.file) for entry in self._table(found)]
        return entries
