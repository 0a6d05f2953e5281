"""Finds a dataset's files, even if their paths have the wrong case or come from another machine."""

import os
import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path, PurePosixPath

from dsv.errors import UnusableSourceError, UsageError
from dsv.media import MEDIA_SUFFIXES
from dsv.media.storage import frame_names
from dsv.spool import as_bytes, scratch_database

_ROOTED = re.compile(r"/|~|\.\./|[A-Za-z]:/")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")
_SCHEMA = """
CREATE TABLE files (folder, name, folded, stem, is_media, PRIMARY KEY (folder, name)) WITHOUT ROWID;
CREATE INDEX by_name ON files (folded, folder);
CREATE INDEX by_stem ON files (stem, folder) WHERE is_media;
"""


def fold(name: str) -> str:
    """Returns a form of `name` that ignores letter case and Unicode normalisation."""
    return unicodedata.normalize("NFKC", name).casefold()


def is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


class FileTree:
    """Lists each folder when it is first needed, and keeps the listings on disk to save memory."""

    def __init__(self, root: Path, names_from: Path | None = None) -> None:
        self.root = root
        self._prefix = os.path.join(names_from or root, "")
        self._database = scratch_database(self)
        self._database.executescript(_SCHEMA)
        self._numbers: dict[Path, int] = {}
        self._listed: list[tuple[Path, list[str]]] = []  # Each folder, with its subfolders' names.

    @cached_property
    def folders(self) -> list[Path]:
        """Every folder of the tree, sorted, with parents before their children."""
        seen: set[str] = set()
        found, waiting = [], [self.root]
        while waiting:
            folder = waiting.pop()
            real = os.path.realpath(folder)
            if real not in seen and not (seen and _is_our_output(folder)):
                seen.add(real)
                found.append(folder)
                waiting += [folder / name for name in reversed(self.subfolders(folder))]
        return found

    def subfolders(self, folder: Path) -> list[str]:
        return self._listed[self._number(folder)][1]

    def files(self, folder: Path, *, media: bool) -> Iterator[Path]:
        """Returns a folder's videos and images if `media` is true, or else its other files."""
        query = "SELECT name FROM files WHERE folder = ? AND is_media = ? ORDER BY name"
        rows = self._database.execute(query, (self._number(folder), media))
        return (folder / os.fsdecode(name) for (name,) in rows)

    def unpaired_files(self, folder: Path) -> Iterator[Path]:
        """Returns the files that are not videos or images, and are not named after one."""
        query = """SELECT name FROM files AS other WHERE folder = ? AND NOT is_media
            AND NOT EXISTS (SELECT 1 FROM files INDEXED BY by_stem
                WHERE is_media AND stem = other.stem AND folder = other.folder)
            AND NOT EXISTS (SELECT 1 FROM files INDEXED BY by_name
                WHERE is_media AND folded = other.stem AND folder = other.folder)
            ORDER BY name"""
        rows = self._database.execute(query, (self._number(folder),))
        return (folder / os.fsdecode(name) for (name,) in rows)

    def name(self, path: Path) -> str:
        """Returns the name that the manifest uses for a file."""
        return os.fsencode(str(path).removeprefix(self._prefix)).decode(errors="backslashreplace")

    def child(self, folder: Path, *names: str) -> Path | None:
        """Returns the first of `names` that is a file in `folder`, ignoring letter case."""
        folded = [as_bytes(fold(name)) for name in names]
        query = f"""SELECT folded, name FROM files INDEXED BY by_name
            WHERE folded IN ({",".join("?" * len(names))}) AND folder = ?"""
        rows = self._database.execute(query, (*folded, self._number(folder)))
        found = [(folded.index(key), os.fsdecode(name)) for key, name in rows]
        best = min(found, key=lambda row: (row[0], row[1] not in names, row[1]), default=None)
        return folder / best[1] if best else None

    def media_called(self, name: str, folder: Path | None = None) -> list[Path]:
        """The videos and images of that name or stem, in `folder` or else anywhere."""
        place = "" if folder is None else f"AND folder = {self._number(folder)}"
        within = self._folder_set if folder is None else {folder}
        query = f"""SELECT folder, name FROM files INDEXED BY by_stem
                WHERE is_media AND stem = ?1 {place}
            UNION SELECT folder, name FROM files INDEXED BY by_name
                WHERE is_media AND folded = ?1 {place}"""
        rows = self._database.execute(query, (as_bytes(fold(name)),))
        found = ((self._listed[number][0], os.fsdecode(name)) for number, name in rows)
        return sorted(parent / name for parent, name in found if parent in within)

    def find(self, written: str, folder: Path) -> Path:
        """Returns the file, or folder of frames, for a path written in a table in `folder`.

        Raises UnusableSourceError if there is no match, or more than one.
        """
        if _URL.match(written):
            raise UnusableSourceError("it is a URL; download it and give its path")
        slashed = written.replace("\\", "/")
        bases = [str(folder), os.path.join(folder, "videos"), str(self.root)]
        exact = [os.path.join(base, name) for base in bases for name in (written, slashed)]
        if found := next(filter(os.path.isfile, exact), None):
            return Path(os.path.abspath(found))

        parts = PurePosixPath(fold(slashed)).parts
        rooted = bool(_ROOTED.match(slashed))
        named = self.media_called(parts[-1]) if parts else []
        fits = {path: self._fit(parts, rooted, path) for path in named}
        most = max(fits.values(), default=0)
        best = [path for path, fit in fits.items() if fit and fit == most]
        best = [path for path in best if path.is_relative_to(folder)] or best
        if len(best) > 1:
            raise UnusableSourceError(f"it could be {' or '.join(map(self.name, best[:3]))}")
        if best:
            return best[0]
        for found in filter(os.path.isdir, exact):
            if frame_names(os.listdir(found)):
                return Path(os.path.abspath(found))
        raise UnusableSourceError("no such file")

    def _fit(self, written: Sequence[str], rooted: bool, path: Path) -> int:
        """Counts the trailing path parts that match, or returns 0 if the two paths conflict."""
        wanted = written[:-1]
        actual = PurePosixPath(fold(str(path.parent.relative_to(self.root)))).parts
        shared = min(len(wanted), len(actual))
        if wanted[len(wanted) - shared :] != actual[len(actual) - shared :]:
            return 0
        above_root = wanted[: len(wanted) - shared]
        if above_root and not rooted and above_root[-1] != fold(self.root.name):
            return 0
        return shared + 1

    @cached_property
    def _folder_set(self) -> set[Path]:
        return set(self.folders)

    def _number(self, folder: Path) -> int:
        """Returns the folder's number in the database, and lists the folder if that is new."""
        if (known := self._numbers.get(folder)) is not None:
            return known
        number = len(self._listed)
        subfolders: list[str] = []

        def rows() -> Iterator[tuple[int, bytes, bytes, bytes, bool]]:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if not _is_visible(entry.name) or _is_trial_sample(folder, entry.name):
                        continue
                    if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                        subfolders.append(entry.name)
                        continue
                    stem, suffix = os.path.splitext(folded := fold(entry.name))
                    names = os.fsencode(entry.name), as_bytes(folded), as_bytes(stem)
                    yield number, *names, suffix in MEDIA_SUFFIXES

        try:
            self._database.executemany("INSERT OR IGNORE INTO files VALUES (?,?,?,?,?)", rows())
        except OSError as error:
            raise UsageError(f"{folder} cannot be listed: {error.strerror}") from error
        self._listed.append((folder, sorted(subfolders)))
        self._numbers[folder] = number
        return number


def _is_visible(name: str) -> bool:
    system_folders = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found")
    return not name.startswith((".", "~$")) and name not in system_folders


def _is_trial_sample(folder: Path, name: str) -> bool:
    """Whether `dsv trial` generated this video. Its folder may also hold the user's own videos."""
    # A later trial renames an earlier one's samples, to names such as dense.1.mp4.
    is_named_so = re.fullmatch(r"(dense|sparse)(\.\d+)?\.mp4", name) is not None
    return is_named_so and os.path.exists(folder / "trial.html")


def _is_our_output(folder: Path) -> bool:
    """Whether DSV wrote this folder. A run's samples must not be taken for training data."""

    def has(name: str) -> bool:
        return os.path.exists(os.path.join(folder, name))

    if folder.name in ("tensors", "versions", "holds"):
        return has("../tensors/journal.jsonl")
    return has("attempts") and has("metrics.jsonl")
