"""A diffusers pipeline, in a folder or on the Hugging Face hub."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dsv.errors import UsageError

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SAFE_FILES = ("*.json", "*.safetensors", "*.model", "*.txt")  # No pickle is even fetched.


class ModelFolder:
    """A hub model's parts are downloaded one at a time, when asked for."""

    def __init__(self, model: str) -> None:
        self._on_hub = not Path(model).is_dir()
        if self._on_hub and not _HUB_NAME.fullmatch(model):
            raise UsageError(f"--model is {model}; allowed: a folder, or a hub name as OWNER/NAME")
        self.name = model if self._on_hub else str(Path(model).resolve())
        self._revision: str | None = None
        self._path = self._download(["*/config.json"]) if self._on_hub else Path(self.name)
        if self._on_hub:
            self._revision = self._path.name  # The commit, so that later parts match these.

    def config(self, part: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self._path / part / "config.json").read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise UsageError(
                f"--model {self.name} has no readable {part}/config.json; it must be a whole Wan "
                "pipeline in diffusers' format, with vae/, text_encoder/ and tokenizer/"
            ) from error

    def load(self, part: str, kind: Any, **options: object) -> Any:  # noqa: ANN401 (untyped models)
        """Calls `kind.from_pretrained` on one part, such as "vae"."""
        if self._on_hub:
            self._download([f"{part}/{pattern}" for pattern in _SAFE_FILES])
        folder = self._path / part
        if not folder.is_dir():
            raise UsageError(f"--model {self.name} has no {part}/")
        if part != "tokenizer":
            options["use_safetensors"] = True
            if not any(folder.glob("*.safetensors")):
                raise UsageError(f"{folder} has no safetensors, and pickles are never loaded")
        try:
            return kind.from_pretrained(folder, **options)
        except (OSError, ValueError, SafetensorError) as error:
            raise UsageError(f"{folder} cannot be loaded: {error}") from error

    def fingerprint(self, *parts: str) -> str:
        """Changes when any file of those parts does."""
        if self._revision:
            return f"{self.name}@{self._revision}"
        files = sorted(file for part in parts for file in (self._path / part).glob("*"))
        described = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def _download(self, patterns: list[str]) -> Path:
        from huggingface_hub import snapshot_download

        try:
            return Path(
                snapshot_download(self.name, revision=self._revision, allow_patterns=patterns)
            )
        except (OSError, ValueError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise UsageError(
                f"--model {self.name} is not a folder, and the hub did not supply it: {cause}"
            ) from error
