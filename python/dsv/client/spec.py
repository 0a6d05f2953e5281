"""Reads job files and resolves their paths on this machine. The coordinator parses their text."""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import Message

from dsv.hub import is_hub_name
from dsv.v1 import key_rule_pb2

# The coordinator's own limit is far lower, so it rejects a truncated file with a clear message.
_MOST_BYTES_SENT = 1 << 20


def read_job_file(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(_MOST_BYTES_SENT)


def as_job_file(keys: Mapping[str, object]) -> bytes:
    """Writes the keys as JSON, which is also YAML. A repeated key takes its last value."""
    flat = {key: value for key, value in _flatten(keys, "") if value is not None}
    return json.dumps(flat, ensure_ascii=False, default=_spell).encode(errors="surrogateescape")


def resolve_paths(section: Message, base: Path) -> None:
    """Makes the section's paths absolute, starting from `base`."""
    for field, value in section.ListFields():
        options: Any = field.GetOptions()
        rule = options.Extensions[key_rule_pb2.rule]
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                resolve_paths(inner, base)
        elif rule.path and not isinstance(value, str):
            value[:] = [_absolute(path, base) for path in value]
        elif rule.path and not (rule.hub_name and is_hub_name(value, base)):
            setattr(section, field.name, _absolute(value, base))


def _flatten(keys: Mapping[str, object], prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in keys.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _spell(value: object) -> object:
    """Converts what JSON cannot hold. A Path is never treated as a Hugging Face name."""
    if isinstance(value, os.PathLike):
        path = os.fsdecode(value)
        return os.path.abspath(path) if is_hub_name(path) else path
    return dict(value) if isinstance(value, Mapping) else str(value)


def _absolute(path: str, base: Path) -> str:
    return os.path.abspath(base / os.path.expanduser(path))
