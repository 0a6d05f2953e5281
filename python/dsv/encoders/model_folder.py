"""A diffusers pipeline, in a folder or on the Hugging Face hub."""

import hashlib
import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from dsv import hub
from dsv.errors import UsageError
from dsv.media.lfs import LFS_ADVICE, is_lfs_pointer

_SAFE_FILES = ("*.json", "*.safetensors", "*.model", "*.txt", "*.jinja")  # No pickle is fetched.
_VARIANTS = ("fp32", "bf16", "fp16")


class ModelFolder:
    """A hub model's parts are downloaded one at a time, when asked for.

    `name` is an absolute folder or OWNER/NAME@COMMIT, so it always means the same files.
    """

    def __init__(self, model: str) -> None:
        self._on_hub = not Path(model).exists() and bool(hub.HUB_NAME.fullmatch(model))
        if self._on_hub:
            self._path = hub.download(model, ["*/config.json"], _has_configs)
            self.name = hub.pinned(model, self._path)
        elif Path(model).is_dir():
            self._path = Path(model).resolve()
            self.name = str(self._path)
        else:
            raise UsageError(f"--model is {model}; allowed: a folder, or a hub name as OWNER/NAME")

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
        """Calls `kind.from_pretrained` on a part with weights, and refuses missing ones."""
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
        if self._on_hub:
            return self.name
        files = sorted(file for part in parts for file in (self._path / part).glob("*"))
        described = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        return hashlib.sha256(json.dumps(described).encode()).hexdigest()

    def _folder(self, part: str) -> Path:
        if self._on_hub:
            patterns = [f"{part}/{pattern}" for pattern in _SAFE_FILES]
            hub.download(self.name, patterns, lambda snapshot: _is_complete(snapshot / part))
        folder = self._path / part
        if not folder.is_dir():
            raise UsageError(f"--model {self.name} has no {part}/")
        for pattern in _SAFE_FILES:
            if pointer := next(filter(is_lfs_pointer, folder.glob(pattern)), None):
                raise UsageError(f"{pointer} {LFS_ADVICE}")
        return folder


def _has_configs(snapshot: Path) -> bool:
    return (snapshot / "vae/config.json").exists() and hub.has_listed_parts(snapshot)


def _is_complete(part: Path) -> bool:
    if (part / "config.json").exists():
        return hub.has_weights(part)
    return (part / "tokenizer_config.json").exists() or (part / "preprocessor_config.json").exists()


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
