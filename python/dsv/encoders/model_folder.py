"""A diffusers pipeline, in a folder or on the Hugging Face hub."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dsv.errors import UsageError
from dsv.hub import HUB_NAME, download
from dsv.media.lfs import LFS_ADVICE, is_lfs_pointer

_SAFE_FILES = ("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja")  # No pickle is fetched.
_VARIANTS = ("fp32", "bf16", "fp16")


class ModelFolder:
    """A hub model's parts are downloaded one at a time, when asked for."""

    def __init__(self, model: str) -> None:
        self._on_hub = not Path(model).exists() and bool(HUB_NAME.fullmatch(model))
        if not self._on_hub and not Path(model).is_dir():
            raise UsageError(f"--model is {model}; allowed: a folder, or a hub name as OWNER/NAME")
        self.name = model if self._on_hub else str(Path(model).resolve())
        self._path = download(model, ["*/config.json"]) if self._on_hub else Path(self.name)
        # The commit, so that later parts match these.
        self._revision = self._path.name if self._on_hub else None

    def has(self, part: str) -> bool:
        return (self._path / part / "config.json").exists()

    def config(self, part: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._path / part / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"--model {self.name} has no readable {part}/config.json; it must be a whole "
                "pipeline in diffusers' format, with vae/, text_encoder/ and tokenizer/. A "
                "transformer in another form goes in model.pretrained"
            ) from error

    def load_processor(self, part: str, kind: Any) -> Any:  # noqa: ANN401 (untyped classes)
        """Calls `kind.from_pretrained` on a part without weights, such as "tokenizer"."""
        return _from_pretrained(kind, self._folder(part))

    def load_network(self, part: str, kind: Any, **options: object) -> Any:  # noqa: ANN401
        """The same for one with weights, of which none may be missing."""
        folder = self._folder(part)
        network, report = _from_pretrained(
            kind,
            folder,
            variant=_variant(folder),
            use_safetensors=True,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"], key=len):
            raise UsageError(
                f"{folder} lacks {len(missing)} of its tensors, which would be left random: "
                + ", ".join(missing[:5])
            )
        return network

    def fingerprint(self, *parts: str) -> str:
        """Changes when any file of those parts does."""
        if self._revision:
            return f"{self.name}@{self._revision}"
        files = sorted(file for part in parts for file in (self._path / part).glob("*"))
        described = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def _folder(self, part: str) -> Path:
        if self._on_hub:
            download(self.name, [f"{part}/{pattern}" for pattern in _SAFE_FILES], self._revision)
        folder = self._path / part
        if not folder.is_dir():
            raise UsageError(f"--model {self.name} has no {part}/")
        for pattern in _SAFE_FILES:
            if pointer := next(filter(is_lfs_pointer, folder.glob(pattern)), None):
                raise UsageError(f"{pointer} {LFS_ADVICE}")
        return folder


def _variant(folder: Path) -> str | None:
    """None for the plain weights, or else the most exact variant that there is."""
    names = [file.stem for file in folder.glob("*.safetensors")]
    if not names:
        raise UsageError(f"{folder} has no safetensors, and pickles are never loaded")
    if any("." not in name for name in names):
        return None
    return next((each for each in _VARIANTS if any(f".{each}" in name for name in names)), None)


def _from_pretrained(kind: Any, folder: Path, **options: object) -> Any:  # noqa: ANN401
    try:
        return kind.from_pretrained(folder, **options)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UsageError(f"{folder} cannot be loaded: {error}") from error
