"""Settles what a job leaves open about its model, as `dsv submit` does."""

import json

from dsv import hub
from dsv.errors import UsageError
from dsv.v1.job_spec_pb2 import JobSpec

_MAX_HEADER_BYTES = 100 << 20  # The format's own limit.


def settle_model(spec: JobSpec) -> None:
    """Downloads a model that is named on the hub, and takes the rank of a LoRA to start from."""
    if hub.HUB_NAME.fullmatch(spec.model.pretrained):
        try:
            spec.model.pretrained = str(hub.fetch_transformers(spec.model.pretrained))
        except UsageError as error:
            raise ValueError(f"model.pretrained: {error}") from error
    files = list(filter(None, (spec.lora.start_from, spec.lora.start_from_low_noise)))
    if files and not spec.lora.HasField("rank"):
        spec.lora.rank = max(map(_rank_of, files))


def _rank_of(lora_file: str) -> int:
    with open(lora_file, "rb") as file:
        length = int.from_bytes(file.read(8), "little")
        header = file.read(min(length, _MAX_HEADER_BYTES))
    try:
        return max(
            int(entry["shape"][0])
            for key, entry in json.loads(header).items()
            if ".lora_A." in key or key.endswith("down.weight")
        )
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ValueError(f"lora.start_from: {lora_file} holds no LoRA") from None
