"""manifest.json, the index of a prepared folder. docs/data.md describes each field."""

from typing import Any, Literal, TypedDict

from dsv.datasets.dataset import Note, Skipped

MANIFEST_NAME = "manifest.json"
FORMAT = "dsv-prepared"
FORMAT_VERSION = 1


class Clip(TypedDict):
    source: str
    caption: str
    file: str
    bytes: int
    shape: list[int]
    fps: float
    source_frames: list[int]
    split: Literal["train", "validation"]


class Manifest(TypedDict):
    format: str
    format_version: int
    space: Literal["pixel", "latent"]
    model: str | None
    channels: int
    stride: list[int]
    text_dim: int
    text_tokens: int
    empty_text: str
    layout: str
    options: dict[str, Any]
    missing_captions: int
    clips: list[Clip]
    skipped: list[Skipped]
    notes: list[Note]
