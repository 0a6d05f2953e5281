"""Finds companions: masks and control images that accompany a picture, and are not trained on."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from dsv.datasets.file_tree import FileTree, fold
from dsv.datasets.sidecars import Sidecars
from dsv.errors import UsageError
from dsv.spool import DiskMap

_MASK = r"masklabel|masks?|matte|alpha"
_CONTROL = (
    r"condlabel|controls?|conditioning|depths?|depthmap|canny|edges|(?:open|dw)?pose|normals?|seg"
    r"|references?|ref|cond|conditions?|edge|softedge|hed|lineart|scribble|skeleton|hint"
)
_ENDING = re.compile(
    rf"(.+?)[-_. ](?:({_MASK})|{_CONTROL})(?:[-_](?:video|image|map))?(?:[-_.]?\d+)?"
)
_FOLDER = re.compile(
    rf"(?!normal$)_?(?:(?:train|loss|video|image)s?_)?(?:({_MASK}|annotations)|{_CONTROL})"
    r"(?:_(?:images?|videos?|maps?|data))?"
)
_CERTAIN = re.compile(r"(?:^|/)_controls/|-(?:mask|cond)label\.")


class Companion(NamedTuple):
    is_mask: bool
    owners: list[Path]  # The pictures that it may belong to, usually just one.


def by_ending(stem: str) -> tuple[str, bool] | None:
    """For a stem such as `cat_mask`, returns "cat" and whether the ending marks a mask."""
    match = _ENDING.fullmatch(fold(stem))
    return (match[1], bool(match[2])) if match else None


class Companions:
    """Finds the masks and control files in a dataset's folders."""

    def __init__(self, tree: FileTree, sidecars: Sidecars, frame_folders: Collection[Path]) -> None:
        self._tree = tree
        self._sidecars = sidecars
        self._frame_folders: dict[str, list[Path]] = {}
        for folder in sorted(frame_folders):
            self._frame_folders.setdefault(fold(folder.name), []).append(folder)
        self._found: DiskMap[Companion] = DiskMap()
        self._masks: DiskMap[Path] = DiskMap()
        for folder in tree.folders:
            role = self._role(folder)
            if folder in frame_folders or self._add(folder, folder.name, self._role(folder.parent)):
                continue
            for path in tree.files(folder, media=True):
                self._add(path, path.stem, role)

    def get(self, path: Path) -> Companion | None:
        return self._found.get(str(path))

    def mask_of(self, path: Path) -> Path | None:
        return self._masks.get(str(path))

    def _role(self, folder: Path) -> bool | None:
        """True in a folder of masks, False in one of control images, and otherwise None."""
        if not folder.is_relative_to(self._tree.root):
            return None
        matches = (
            _FOLDER.fullmatch(fold(name)) for name in folder.relative_to(self._tree.root).parts
        )
        return next((bool(match[1]) for match in matches if match), None)

    def _add(self, path: Path, stem: str, role: bool | None) -> bool:
        ending = by_ending(stem)
        if ending is None and role is None:
            return False
        owners = self._owners(path, stem, role is not None) if role is not None else []
        if ending and not owners:
            owners = self._owners(path, ending[0], role is not None)
        is_certain = bool(_CERTAIN.search(fold(self._tree.name(path))))
        if not is_certain and (not owners or self._has_own_caption(path, owners[0])):
            return False
        is_mask = ending[1] if ending else bool(role)
        self._found[str(path)] = Companion(is_mask, owners)
        # cat.jpg and cat.mp4 in one folder may share a mask.
        if is_mask and len({owner.parent for owner in owners}) == 1:
            for owner in owners:
                if str(owner) not in self._masks:
                    self._masks[str(owner)] = path
        return True

    def _owners(self, path: Path, stem: str, anywhere: bool) -> list[Path]:
        """Returns the files with that stem whose folders are most like the companion's own."""
        found = self._frame_folders.get(fold(stem), [])
        if not os.path.isdir(path):
            found = found + self._tree.media_called(stem, None if anywhere else path.parent)
        found = [owner for owner in found if owner != path and self._role(owner.parent) is None]
        shared = {owner: len(set(owner.parent.parts) & set(path.parent.parts)) for owner in found}
        most = max(shared.values(), default=0)
        return [owner for owner in found if shared[owner] == most]

    def _has_own_caption(self, path: Path, owner: Path) -> bool:
        """Whether `path` has its own caption, which makes even face_mask.jpg a training image."""
        own, owners = self._sidecars.find(path), self._sidecars.find(owner)
        try:
            return own is not None and (
                owners is None or self._sidecars.read(own) != self._sidecars.read(owners)
            )
        except UsageError:
            return True
