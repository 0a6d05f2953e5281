"""The files of a dataset, found despite letter case, Windows paths and a change of machine."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path, PurePosixPath

from dsv.errors import UnusableSourceError, UsageError
from dsv.media import MEDIA_SUFFIXES

_ROOTED = re.compile(r"/|~|\.\./|[A-Za-z]:/")
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+://")


def fold(name: str) -> str:
    """Equal for names that differ only in case, or in how Unicode spells them."""
    return unicodedata.normalize("NFKC", name).casefold()


def is_media(path: Path) -> bool:
    return path.suffix.lower() in MEDIA_SUFFIXES


class FileTree:
    """Nothing is listed until it is needed: a table's exact paths need no listing."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._listings: dict[Path, dict[str, Path]] = {}

    @cached_property
    def folders(self) -> dict[Path, list[Path]]:
        """Each folder's files, sorted, with parents before their children."""
        return dict(self._walk())

    def name(self, path: Path) -> str:
        """What the manifest calls a file."""
        shown = path.relative_to(self.root) if path.is_relative_to(self.root) else path
        return os.fsencode(shown).decode(errors="backslashreplace")

    def child(self, folder: Path, name: str) -> Path | None:
        """The file of that name in `folder`, in any letter case."""
        if os.path.isfile(folder / name):
            return folder / name
        if folder not in self._listings:
            self._listings[folder] = {fold(path.name): path for path in sorted(folder.iterdir())}
        path = self._listings[folder].get(fold(name))
        return path if path and path.is_file() else None

    def sidecar(self, media: Path) -> Path | None:
        # The first tells apart files of one stem; the last comes of Windows hiding suffixes.
        names = (f"{media.name}.txt", f"{media.stem}.txt", f"{media.stem}.txt.txt")
        return next(filter(None, (self.child(media.parent, name) for name in names)), None)

    def find(self, written: str, folder: Path) -> Path:
        """The file that a table in `folder` means. Raises UnusableSourceError if unsure."""
        if _URL.match(written):
            raise UnusableSourceError("it is a URL; download it and give its path")
        slashed = written.replace("\\", "/")
        for base in (folder, folder / "videos", self.root):
            for path in (base / written, base / slashed):
                if os.path.isfile(path):
                    return Path(os.path.abspath(path))

        parts = PurePosixPath(fold(slashed)).parts
        named = self._by_name.get(parts[-1], []) if parts else []
        rooted = bool(_ROOTED.match(slashed))
        fits = {path: self._fit(parts, rooted, path) for path in named}
        best = [path for path, fit in fits.items() if fit and fit == max(fits.values())]
        best = [path for path in best if path.is_relative_to(folder)] or best
        if len(best) > 1:
            raise UnusableSourceError(f"it could be {' or '.join(map(self.name, best[:3]))}")
        if not best:
            raise UnusableSourceError("no such file")
        return best[0]

    def _fit(self, written: tuple[str, ...], rooted: bool, path: Path) -> int:
        """How many trailing parts agree; 0 if `written` may well mean some other file."""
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
    def _by_name(self) -> dict[str, list[Path]]:
        found = defaultdict(list)
        for files in self.folders.values():
            for path in filter(is_media, files):
                found[fold(path.name)].append(path)
                found[fold(path.stem)].append(path)
        return found

    def _walk(self) -> Iterator[tuple[Path, list[Path]]]:
        def refuse(error: OSError) -> None:
            raise UsageError(f"{error.filename} cannot be listed: {error.strerror}")

        seen: set[str] = set()
        for folder, subfolders, names in os.walk(self.root, onerror=refuse, followlinks=True):
            real = os.path.realpath(folder)
            if real in seen or (seen and _is_our_output(Path(folder), subfolders, names)):
                subfolders.clear()
                continue
            seen.add(real)
            subfolders[:] = sorted(filter(_is_visible, subfolders))
            yield Path(folder), [Path(folder, name) for name in sorted(filter(_is_visible, names))]


def _is_visible(name: str) -> bool:
    system_folders = ("__MACOSX", "$RECYCLE.BIN", "System Volume Information", "lost+found")
    return not name.startswith((".", "~$")) and name not in system_folders


def _is_our_output(folder: Path, subfolders: list[str], names: list[str]) -> bool:
    """Prepared tensors, or a run, whose samples are not training data."""
    return (folder.name == "tensors" and "journal.jsonl" in names) or (
        "attempts" in subfolders and "metrics.jsonl" in names
    )
