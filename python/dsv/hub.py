"""Fetches models from the Hugging Face hub, without using the network if they are cached.

A hub name is OWNER/NAME, optionally followed by @REVISION:

- `OWNER/NAME` uses the cached commit if its files are complete, or else the hub's newest commit.
- `OWNER/NAME@COMMIT`, with all 40 digits, uses exactly that commit.
- `OWNER/NAME@main`, or any other branch or tag, asks the hub for its current commit.
"""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from dsv.errors import UsageError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(?:@\w[\w.-]*)?")
_COMMIT = re.compile(r"[0-9a-f]{40}")
# Diffusers pipelines and the model authors' releases keep their transformers in these folders.
_TRANSFORMER_FOLDERS = (
    "transformer/",
    "transformer_2/",
    "transformer_full/",
    "high_noise_model/",
    "low_noise_model/",
    "",
)


def is_hub_name(text: str, base: str | Path = os.curdir) -> bool:
    """Whether `text` names a model on the hub, and not a path relative to `base`."""
    is_path = text.endswith(".safetensors") or os.path.exists(Path(base, text.partition("/")[0]))
    return bool(HUB_NAME.fullmatch(text)) and not is_path


def pinned(name: str, snapshot: Path) -> str:
    """Returns OWNER/NAME@COMMIT for `snapshot`, a folder that `download` returned for `name`."""
    return f"{name.partition('@')[0]}@{snapshot.name}"


def split_commit(model: str | None) -> tuple[str | None, str | None]:
    """Splits OWNER/NAME@COMMIT into repository and commit. Other names give (model, None)."""
    repository, _, commit = (model or "").partition("@")
    return (repository, commit) if commit and HUB_NAME.fullmatch(repository) else (model, None)


def fetch_transformers(name: str) -> Path:
    """Fetches what `model.pretrained` needs. `dsv prepare` fetches the encoders by itself."""

    def has_transformers(snapshot: Path) -> bool:
        folders = [snapshot / folder for folder in _TRANSFORMER_FOLDERS]
        described = [folder for folder in folders if (folder / "config.json").exists()]
        # The model authors' releases may have a top-level config.json that has no weights.
        needed = [folder for folder in described if folder != snapshot] or [snapshot]
        return has_listed_parts(snapshot) and all(map(has_weights, needed))

    weights = [f"{folder}diffusion_pytorch_model*.safetensors" for folder in _TRANSFORMER_FOLDERS]
    return download(name, ["*.json", *weights], has_transformers)


def has_listed_parts(snapshot: Path) -> bool:
    """Whether each network that a pipeline's model_index.json lists has its config.json."""
    index = snapshot / "model_index.json"
    parts = json.loads(index.read_bytes()) if index.exists() else {}
    return all(
        (snapshot / part / "config.json").exists()
        for part, kind in parts.items()
        if isinstance(kind, list) and all(kind) and re.search("vae|encoder|transformer", part)
    )


def has_weights(folder: Path) -> bool:
    """Whether the folder has a network's safetensors file, or all of its shards."""
    indexes = [json.loads(file.read_bytes()) for file in folder.glob("*.safetensors.index*.json")]
    if not indexes:
        return any(folder.glob("*.safetensors"))
    shards = (set(index.get("weight_map", {}).values()) for index in indexes)
    return any(all((folder / name).exists() for name in names) for names in shards)


def download(name: str, patterns: list[str], is_complete: Callable[[Path], bool]) -> Path:
    """Returns the snapshot's folder, whose name is its commit.

    huggingface_hub notices missing files in its cache only if it has stored the commit's file list,
    and other download tools do not store that list. So `is_complete` checks a cached snapshot too.
    """
    try:
        from huggingface_hub import HfApi, constants, errors, snapshot_download
    except ImportError:
        raise UsageError(
            f"{name} is not a folder, and the hub needs `pip install huggingface_hub`"
        ) from None

    repository, _, given = name.partition("@")
    revision = given or None

    def snapshot(*, offline: bool) -> Path:
        return Path(
            snapshot_download(
                repository, revision=revision, allow_patterns=patterns, local_files_only=offline
            )
        )

    try:
        if revision is None or _COMMIT.fullmatch(revision) or constants.HF_HUB_OFFLINE:
            with suppress(errors.LocalEntryNotFoundError, errors.IncompleteSnapshotError):
                if is_complete(cached := snapshot(offline=True)) or constants.HF_HUB_OFFLINE:
                    return cached
        # This call has a timeout. The download has none, and would hang on an unresponsive hub.
        HfApi().model_info(repository, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        return snapshot(offline=False)
    except errors.GatedRepoError as error:
        raise UsageError(
            f"{name} is gated: accept its terms on its page on the hub, then log in with "
            "`hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UsageError(
            f"{name} is neither a folder nor a model on the hub: check its spelling or, if it is "
            "private, log in with `hf auth login` or set HF_TOKEN"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise UsageError(f"{repository} has no commit, branch or tag {revision}") from error
    # The hub's client passes on whatever its HTTP and storage libraries raise.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"{name} is not a folder, and the hub did not supply it: {cause}. "
            "Run the same command again to resume the download"
        ) from error
