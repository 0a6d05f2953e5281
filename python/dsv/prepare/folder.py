"""A prepared folder's tensor files, and the locks that `dsv prepare` takes to write them.

Each file is named by a hash of its tensors. So preparing again never changes a file that a job is
reading, equal data gets equal names on any machine, and a damaged file fails to match its name.
"""

import errno
import fcntl
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dsv.errors import UsageError
from dsv.files import PARTIAL_SUFFIX, atomic_file, sync
from dsv.prepare import thumbnails
from dsv.prepare.journal import Journal, Record
from dsv.prepare.manifest import DIGEST_DIGITS, MANIFEST_NAME, read_head
from dsv.spool import DiskMap

_TENSORS = "tensors"
# Version 2 or later means that the file's name is its hash. worker/data/clip_check.cc reads this.
_METADATA = {"dsv_format_version": "2"}
_OUR_FILE = re.compile(
    rf"[0-9a-f]{{{DIGEST_DIGITS}}}-\d+\.safetensors(\.[0-9a-f]+)?({re.escape(PARTIAL_SUFFIX)})?"
)


class Part(NamedTuple):
    """One of several processes that prepare a dataset in parallel, as given by `--part K/N`."""

    number: int  # From 0.
    parts: int

    def takes(self, name: str) -> bool:
        return (
            int.from_bytes(hashlib.md5(name.encode(), usedforsecurity=False).digest()) % self.parts
            == self.number
        )

    @property
    def name(self) -> str:
        return f"{self.number}-of-{self.parts}"


class PreparedFolder:
    def __init__(self, path: Path) -> None:
        if path.exists() and not path.is_dir():
            raise UsageError(f"--out is {path}, which is a file; give a folder")
        self.path = path
        self.head = self._read_head()  # The manifest's top-level fields, from before this run.
        self._tensors = path / _TENSORS
        self._soundness: DiskMap[bool] = DiskMap()  # Caches `is_sound`, so each file is read once.
        self.mended = 0  # The number of damaged or missing files that this run has written again.

    def _read_head(self) -> dict[str, Any]:
        head = read_head(self.path / MANIFEST_NAME) or {}
        return {key: head[key] for key in head if key not in ("bytes", "clips", "skipped", "notes")}

    @contextmanager
    def opened(self, part: Part | None = None, *, joins_parts: bool = False) -> Iterator[Self]:
        """Locks the folder against other runs. The parts of one run share the lock."""
        self._joins_parts = joins_parts
        self._tensors.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            mode = (fcntl.LOCK_SH if part else fcntl.LOCK_EX) | (
                0 if joins_parts else fcntl.LOCK_NB
            )
            stack.enter_context(self._locked("lock", mode))
            if part:
                stack.enter_context(
                    self._locked(f"lock-{part.name}", fcntl.LOCK_EX | fcntl.LOCK_NB)
                )
            # Another run may have published while this one waited.
            self.head = self._read_head()
            self.journal = Journal(self._tensors, part.name if part else None)
            stack.callback(self.journal.close)
            yield self

    @contextmanager
    def _locked(self, name: str, mode: int) -> Iterator[None]:
        with (self._tensors / name).open("a+b") as file:
            try:
                fcntl.flock(file, mode)
            except BlockingIOError:
                raise UsageError(f"another dsv prepare is writing to {self.path}") from None
            except OSError as error:  # Lustre has no locks unless it is mounted with them.
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            yield

    def find(self, key: str) -> Record | None:
        """Returns an earlier run's record for `key`, if all its files are undamaged."""
        record = self.journal.get(key)
        # The list stops `all` from ending early, so that every damaged file is counted.
        return record if record and all([*map(self.is_sound, needed_files(record))]) else None

    def is_sound(self, name: str) -> bool:
        """Returns whether the file exists and its tensors match the hash in its name."""
        if self._joins_parts:  # The parts have just read or written their files.
            return (self.path / name).exists()
        if (is_sound := self._soundness.get(name)) is None:
            try:
                digest = _digest(safetensors.numpy.load((self.path / name).read_bytes()))
                is_sound = name.startswith(f"{_TENSORS}/{digest}-")
            except (FileNotFoundError, safetensors.SafetensorError, KeyError):
                is_sound = False  # NumPy lacks some types, and their names raise KeyError.
            self._soundness[name] = is_sound
        return is_sound

    def keep(self, record: Record) -> None:
        """Adds a record whose files have just been stored."""
        self.journal.add(record)
        for name in needed_files(record):
            self.mended += self._soundness.get(name) is False
            self._soundness[name] = True

    def has_files(self, record: Record) -> bool:
        return all((self.path / name).exists() for name in needed_files(record))

    def store(self, tensors: Mapping[str, NDArray[Any]], index: int) -> tuple[str, int]:
        """Writes a source's clip of that index. Returns the file's name and size. Thread-safe."""
        arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        name = f"{_TENSORS}/{_digest(arrays)}-{index}.safetensors"
        data = safetensors.numpy.save(arrays, metadata=_METADATA)
        path = self.path / name
        with suppress(FileNotFoundError):
            if path.read_bytes() == data:
                return name, len(data)
        # Duplicate videos get the same file name, and may be written at the same time.
        with atomic_file(path, contended=True) as file:
            file.write(data)
        return name, len(data)

    def tensor_files(self) -> Iterator[str]:
        """Yields the path, relative to the folder, of every tensor file that any run wrote."""
        with os.scandir(self._tensors) as entries:
            yield from (f"{_TENSORS}/{e.name}" for e in entries if _OUR_FILE.fullmatch(e.name))

    def sync_tensors(self) -> None:
        sync(self._tensors)

    def finish_part(self, part: Part, signature: str) -> tuple[int, bool]:
        """Marks a part as done. Returns the number done, and whether this one must join them."""
        self.sync_tensors()
        (self._tensors / f"done-{signature}-{part.name}").touch()
        names = (Part(number, part.parts).name for number in range(part.parts))
        finished = sum((self._tensors / f"done-{signature}-{name}").exists() for name in names)
        if finished < part.parts:
            return finished, False
        # Two parts may finish at once, so the one that creates this file does the joining.
        joiner = self._tensors / f"done-{signature}-joiner-of-{part.parts}"
        with suppress(FileExistsError), joiner.open("x") as file:
            file.write(part.name)
        return finished, joiner.read_text() == part.name

    def forget_parts(self) -> None:
        with os.scandir(self._tensors) as entries:
            for entry in entries:
                if entry.name.startswith(("done-", "lock-")):
                    os.unlink(entry)


def needed_files(record: Record) -> list[str]:
    unused = set(record["unused"])
    return [clip["file"] for clip in record["clips"] if clip["file"] not in unused]


def _digest(arrays: Mapping[str, NDArray[Any]]) -> str:
    """Hashes a clip's tensors. worker/data/clip_check.cc must compute the same hash."""
    digest = hashlib.sha256()
    for name in sorted(arrays.keys() - {thumbnails.TENSOR_NAME}):
        digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
        digest.update(arrays[name].reshape(-1).data)
    return digest.hexdigest()[:DIGEST_DIGITS]
