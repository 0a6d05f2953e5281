"""Reads a WebDataset shard: a tar file in which a sample's members share a name."""

import os
from collections.abc import Iterator
from pathlib import Path

from dsv.datasets.companions import by_ending
from dsv.datasets.dataset import Entry
from dsv.datasets.file_tree import fold
from dsv.datasets.sidecars import Sidecars, without_media_field
from dsv.errors import UnusableSourceError, UsageError
from dsv.media import MEDIA_SUFFIXES
from dsv.media.lfs import LFS_ADVICE, is_lfs_pointer
from dsv.media.storage import DiskFile, TarMember

PACKED_SUFFIXES = (".zip", ".7z", ".rar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")


def read_shard(path: Path, sidecars: Sidecars) -> Iterator[tuple[Entry, TarMember | None]]:
    """Yields each video or image with its mask. A bad shard raises before anything is yielded."""
    import tarfile  # Slow to import, and seldom needed.

    try:
        with tarfile.open(path, "r:") as archive:
            members = {
                fold(member.name): member
                for member in archive
                if member.isfile() and not os.path.basename(member.name).startswith(".")
            }
    except tarfile.TarError as error:
        raise UnusableSourceError(
            LFS_ADVICE if is_lfs_pointer(path) else f"is damaged, or not a plain tar file: {error}"
        ) from error
    except OSError as error:
        raise UnusableSourceError(f"cannot be read: {error.strerror}") from error

    def stored(name: str) -> TarMember:
        member = members[name]
        suffix = os.path.splitext(name)[1]
        return TarMember(DiskFile(str(path)), suffix, member.offset_data, member.size)

    stems = {n: parts[0] for n in members if (parts := os.path.splitext(n))[1] in MEDIA_SUFFIXES}
    if not stems:
        raise UnusableSourceError("holds no videos or images")
    endings = {name: ending for name, stem in stems.items() if (ending := by_ending(stem))}
    known = {*stems.values(), *map(without_media_field, stems.values())}
    companions = {name: ending for name, ending in endings.items() if ending[0] in known}
    masks = {owner: name for name, (owner, is_mask) in companions.items() if is_mask}

    for name, stem in stems.items():
        entry = Entry(members[name].name.removeprefix("./"), [], media=stored(name))
        if name in companions:
            role = "a mask" if companions[name][1] else "a control image"
            yield entry._replace(fault=f"is {role}, not a picture to train on"), None
            continue
        folder, base = os.path.split(name)
        key = os.path.join(folder, base.partition(".")[0])  # The key ends at the first dot.
        details = (f"{key}.{field}.json" for field in ("metadata", "meta", "info"))
        names = (*sidecars.names(name), *sidecars.names(key, key), *details)
        if sidecar := next(filter(members.__contains__, names), None):
            try:
                captions = sidecars.read(path / sidecar, stored(sidecar).open().read())
                entry = entry._replace(captions=captions)
            except UsageError as error:
                entry = entry._replace(fault=f"its caption {error}")
        mask = masks.get(stem) or masks.get(without_media_field(stem))
        yield entry, stored(mask) if mask else None
