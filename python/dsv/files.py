"""Tensor files, and writing files so that they appear whole or not at all."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dsv.errors import UsageError

PARTIAL_SUFFIX = ".partial"
_FLOAT_TYPES = {"F16": np.float16, "F32": np.float32, "F64": np.float64}


@contextmanager
def atomic_file(path: Path, *, contended: bool = False) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once the block ends without an error.

    If it is `contended`, others may be writing it at the same time, and the last to finish wins.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    own = f".{os.urandom(8).hex()}" if contended else ""
    partial = path.with_name(path.name + own + PARTIAL_SUFFIX)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_tensors(path: Path, tensors: Mapping[str, NDArray[Any]]) -> int:
    """Writes a safetensors file, and returns its size in bytes."""
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    with atomic_file(path) as file:
        return file.write(safetensors.numpy.save(contiguous, metadata={"dsv_format_version": "1"}))


def read_tensor(path: Path, name: str) -> NDArray[np.float32]:
    """Reads one floating-point tensor of a small safetensors file."""
    try:
        tensor = dict(safetensors.deserialize(path.read_bytes()))[name]
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{path} cannot be read as safetensors: {error}") from error
    except KeyError:
        raise UsageError(f"{path} has no tensor called {name!r}") from None
    if tensor["dtype"] == "BF16":  # NumPy lacks the type, which is a float32's upper half.
        halves = np.frombuffer(tensor["data"], np.uint16).astype(np.uint32)
        return (halves << 16).view(np.float32).reshape(tensor["shape"])
    if tensor["dtype"] not in _FLOAT_TYPES:
        raise UsageError(f"{name} in {path} is {tensor['dtype']}; allowed: BF16, F16, F32, F64")
    values = np.frombuffer(tensor["data"], _FLOAT_TYPES[tensor["dtype"]])
    return values.astype(np.float32).reshape(tensor["shape"])
