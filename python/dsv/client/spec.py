"""Builds a JobSpec from keys spelled as in a job file. The coordinator checks their values."""

import os
from collections.abc import Mapping
from typing import Any

from google.protobuf import json_format
from google.protobuf.message import Message

from dsv.v1 import key_rule_pb2
from dsv.v1.job_spec_pb2 import JobSpec


def job_spec(keys: Mapping[str, object]) -> JobSpec:
    """Sections nest, or are joined by dots: {"sparsity.density": 0.1}. Raises ValueError.

    Relative paths are taken from the current folder, and None leaves a key absent.
    """
    spec = JobSpec()
    for key, value in keys.items():
        _set(spec, key, value, prefix="")
    return spec


def _set(message: Message, key: str, value: object, prefix: str) -> None:
    name, _, rest = key.partition(".")
    fields: Any = message.DESCRIPTOR.fields_by_name
    if name not in fields:
        raise ValueError(f"{prefix}{name} is not a job key; allowed: {', '.join(fields)}")
    field, value = fields[name], {rest: value} if rest else value
    if value is None:
        return
    if field.message_type and not isinstance(items := getattr(message, name), Message):
        if not isinstance(value, list | tuple):
            raise ValueError(f"{prefix}{name} is {value!r}; allowed: a list")
        first_key = field.message_type.fields[0].name
        for keys in value:
            item = items.add()
            for inner in (keys if isinstance(keys, Mapping) else {first_key: keys}).items():
                _set(item, *inner, f"{prefix}{name}.")
        return
    if field.message_type:
        if not isinstance(value, Mapping):
            raise ValueError(f"{prefix}{name} is {value!r}; allowed: a mapping of its keys")
        for inner_key, inner_value in value.items():
            _set(getattr(message, name), inner_key, inner_value, f"{prefix}{name}.")
        return

    if field.enum_type:
        value = _enum_name([choice.name for choice in field.enum_type.values], value, prefix + name)
    elif isinstance(value, tuple):
        value = list(value)
    elif isinstance(value, str | os.PathLike):
        is_path = field.GetOptions().Extensions[key_rule_pb2.rule].path
        value = os.path.abspath(os.path.expanduser(value)) if is_path and value else str(value)
    try:
        json_format.ParseDict({name: value}, message)
    except json_format.ParseError as error:
        raise ValueError(f"{prefix}{name} is {value!r}: {error}") from error


def _enum_name(names: list[str], value: object, key: str) -> str:
    prefix = names[0].removesuffix("UNSPECIFIED")
    spellings = {name.removeprefix(prefix).lower(): name for name in names[1:]}
    if str(value) not in spellings:
        raise ValueError(f"{key} is {value!r}; allowed: {', '.join(spellings)}")
    return spellings[str(value)]
