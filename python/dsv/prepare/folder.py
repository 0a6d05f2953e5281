"""A prepared folder's tensor files, and the locks of the runs that write them.

A file is named by its content. A run therefore never changes what a job is reading, and equal data
gets equal names wherever it is prepared.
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
from dsv.files import PARTIAL_SUFFIX, atomic_file
from dsv.prepare import thumbnails
from dsv.prepare.journal import Journal, Record
from dsv.prepare.manifest import DIGEST_DIGITS, MANIFEST_NAME, read_head

_TENSORS = "tensors"
_OUR_FILE = re.compile(
    rf"[0-9a-f]{{{DIGEST_DIGITS}}}-\d+\.safetensors(\.[0-9a-f]+)?({re.escape(PARTIAL_SUFFIX)})?"
)


class Part(NamedTuple):
    """One of the runs that share a dataset out."""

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
        read_head(path / MANIFEST_NAME)
        self.path = path
        self._tensors = path / _TENSORS

    @contextmanager
    def opened(self, part: Part | None = None, *, wait: bool = False) -> Iterator[Self]:
        """Keeps other runs out, but for the other parts if this is one."""
        self._tensors.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            mode = (fcntl.LOCK_SH if part else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
            stack.enter_context(self._locked("lock", mode))
            if part:
                stack.enter_context(
                    self._locked(f"lock-{part.name}", fcntl.LOCK_EX | fcntl.LOCK_NB)
                )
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
        """What an earlier run made for `key`, if its files are all still there."""
        record = self.journal.get(key)
        return record if record and self.is_intact(record) else None

    def is_intact(self, record: Record) -> bool:
        try:
            sizes = ((os.path.join(self.path, c["file"]), c["bytes"]) for c in record["clips"])
            return all(os.path.getsize(file) == size for file, size in sizes)
        except FileNotFoundError:
            return False

    def store(self, tensors: Mapping[str, NDArray[Any]], index: int) -> tuple[str, int]:
        """Writes a source's clip of that index. Returns the file's name and size. Thread-safe."""
        arrays = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        digest = hashlib.sha256()
        for name in sorted(arrays.keys() - {thumbnails.TENSOR_NAME}):
            digest.update(f"{name} {arrays[name].dtype} {arrays[name].shape}".encode())
            digest.update(arrays[name].reshape(-1).data)
        name = f"{_TENSORS}/{digest.hexdigest()[:DIGEST_DIGITS]}-{index}.safetensors"
        data = safetensors.numpy.save(arrays, metadata={"dsv_format_version": "1"})
        path = self.path / name
        with suppress(FileNotFoundError):
            if path.read_bytes() == data:
                return name, len(data)
        # Copies of a video are written under one name, perhaps at once.
        with atomic_file(path, contended=True) as file:
            file.write(data)
        return name, len(data)

    def tensor_files(self) -> Iterator[str]:
        """Every file that some run wrote, by its name in the folder."""
        with os.scandir(self._tensors) as entries:
            yield from (f"{_TENSORS}/{e.name}" for e in entries if _OUR_FILE.fullmatch(e.name))

    def sync_tensors(self) -> None:
        sync_folder(self._tensors)

    def finish_part(self, part: Part, signature: str) -> tuple[int, bool]:
        """How many parts with that signature have finished, and whether this is to join them."""
        self.sync_tensors()
        (self._tensors / f"done-{signature}-{part.name}").touch()
        names = (Part(number, part.parts).name for number in range(part.parts))
        finished = sum((self._tensors / f"done-{signature}-{name}").exists() for name in names)
        if finished < part.parts:
            return finished, False
        # Two may finish at once, and the file system may have no locks.
        joiner = self._tensors / f"done-{signature}-joiner-of-{part.parts}"
        with suppress(FileExistsError), joiner.open("x") as file:
            file.write(part.name)
        return finished, joiner.read_text() == part.name

    def forget_parts(self) -> None:
        with os.scandir(self._tensors) as entries:
            for entry in entries:
                if entry.name.startswith(("done-", "lock-")):
                    os.unlink(entry)


def sync_folder(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
