"""Builds a JobSpec from keys spelled as in a job file. The coordinator checks their values."""

import os
from collections.abc import Iterator, Mapping, MutableSequence
from pathlib import Path
from typing import Any

import yaml
from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from dsv.hub import is_hub_name
from dsv.v1 import key_rule_pb2
from dsv.v1.job_spec_pb2 import JobSpec

_MAX_FILE_BYTES = 256 << 10
_MAX_NODES = 10_000  # Aliases can make a small file hold very many.
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def job_spec(keys: Mapping[str, object]) -> JobSpec:
    """Sections nest, or are joined by dots: {"sparsity.density": 0.1}. Raises ValueError.

    Relative paths are taken from the current folder, and None leaves a key absent.
    """
    spec = JobSpec()
    for key, value in keys.items():
        _set(spec, key, value, "", os.curdir)
    return spec


def read_job_file(path: str | os.PathLike[str]) -> JobSpec:
    """Relative paths are taken from the file's folder. Raises OSError or ValueError."""
    file = Path(path).expanduser()
    spec = JobSpec()
    try:
        if file.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is too large; allowed: at most {_MAX_FILE_BYTES} bytes")
        keys = _plain(yaml.compose(file.read_bytes(), yaml.SafeLoader), iter(range(_MAX_NODES)))
        if not isinstance(keys, dict):
            raise ValueError("a job file is a mapping of keys to values")
        for key, value in keys.items():
            _set(spec, key, value, "", file.parent)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{file}: {error}") from None
    return spec


def _plain(node: yaml.Node | None, allowance: Iterator[int]) -> object:
    """Scalars stay text, since only its key says whether `010` or `no` is more than that."""
    if next(allowance, None) is None:
        raise ValueError(f"it has more than {_MAX_NODES} values")
    if node is None or node.tag.endswith(":null"):
        return None
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, allowance) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return node.value
    keys = {}
    for key, value in node.value:
        if str(key.value) in keys:
            raise ValueError(f"line {key.start_mark.line + 1}: {key.value} is given twice")
        keys[str(key.value)] = _plain(value, allowance)
    return keys


def _set(message: Message, key: str, value: object, prefix: str, base: str | Path) -> None:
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
                _set(item, *inner, f"{prefix}{name}.", base)
        return
    if field.message_type:
        if not isinstance(value, Mapping):
            raise ValueError(f"{prefix}{name} is {value!r}; allowed: a mapping of its keys")
        for inner_key, inner_value in value.items():
            _set(getattr(message, name), inner_key, inner_value, f"{prefix}{name}.", base)
        return

    key = prefix + name
    if isinstance(value, list | tuple):
        value = [_scalar(field, item, key, base) for item in value]
    else:
        value = _scalar(field, value, key, base)
        value = [value] if isinstance(getattr(message, name), MutableSequence) else value
    try:
        json_format.ParseDict({name: value}, message)
    except json_format.ParseError as error:
        raise ValueError(f"{key} is {value!r}: {error}") from error


def _scalar(field: FieldDescriptor, value: object, key: str, base: str | Path) -> object:
    """Takes the spellings that `dsv` does."""
    if field.enum_type:
        return _enum_name([choice.name for choice in field.enum_type.values], value, key)
    if not isinstance(value, str | os.PathLike):
        return value
    if field.type == field.TYPE_BOOL:
        return _TRUTHS.get(str(value).lower(), value)
    if field.type != field.TYPE_STRING:
        if field.type != field.TYPE_DOUBLE and str(value).endswith(".000"):  # A thousand, or one?
            raise ValueError(f"{key} is {value!r}; allowed: a whole number")
        return str(value).replace("_", "")
    options: Any = field.GetOptions()
    rule = options.Extensions[key_rule_pb2.rule]
    on_hub = rule.hub_name and isinstance(value, str) and is_hub_name(value, base)
    if value and rule.path and not on_hub:
        return os.path.abspath(os.path.join(base, os.path.expanduser(value)))
    return str(value).lower() if rule.one_of else str(value)


def _enum_name(names: list[str], value: object, key: str) -> str:
    prefix = names[0].removesuffix("UNSPECIFIED")
    spellings = {name.removeprefix(prefix).lower(): name for name in names[1:]}
    word = str(value).lower().replace("-", "_")
    if word not in spellings:
        raise ValueError(f"{key} is {value!r}; allowed: {', '.join(spellings)}")
    return spellings[word]
