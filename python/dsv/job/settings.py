"""Stores a script's job settings beside its checkpoints, so that a resumed job inherits them."""

import json
from pathlib import Path

from google.protobuf.json_format import MessageToDict

from dsv.files import atomic_file
from dsv.v1.job_spec_pb2 import JobSpec
from dsv.v1.trainer_pb2 import SettingChange

_FILE_NAME = "program.json"
_KEYS = {
    "program": ("command", "folder", "environment"),
    "checkpoint": ("every_steps", "every_minutes", "keep"),
}


def store(attempt: Path, spec: JobSpec) -> None:
    file = attempt / "checkpoints" / _FILE_NAME
    if spec.program.command and not file.exists():
        with atomic_file(file) as draft:
            draft.write(json.dumps({"job": _kept_keys(spec)}, indent=2).encode() + b"\n")


def changes_since(checkpoint: Path | None, spec: JobSpec) -> list[SettingChange]:
    """Returns the settings that have changed since `checkpoint` was written."""
    file = checkpoint and checkpoint.with_name(_FILE_NAME)
    if not (spec.program.command and file and file.exists()):
        return []
    before, now = _spell(json.loads(file.read_text())["job"]), _spell(_kept_keys(spec))
    return [
        SettingChange(key=key, before=before.get(key), now=now.get(key))
        for key in sorted(before | now)
        if before.get(key) != now.get(key)
    ]


def _kept_keys(spec: JobSpec) -> dict[str, object]:
    job = MessageToDict(spec, preserving_proto_field_name=True)
    return {"steps": job["steps"]} | {
        section: {key: value for key, value in job.get(section, {}).items() if key in keys}
        for section, keys in _KEYS.items()
    }


def _spell(section: dict[str, object], prefix: str = "") -> dict[str, str]:
    spelled: dict[str, str] = {}
    for key, value in section.items():
        if isinstance(value, dict):
            spelled |= _spell(value, f"{key}.")
        else:
            spelled[prefix + key] = (
                f"[{', '.join(value)}]" if isinstance(value, list) else str(value)
            )
    return spelled
