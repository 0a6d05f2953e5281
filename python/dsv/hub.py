"""Downloads from the Hugging Face hub, with errors that say what to do."""

import os
import re
from pathlib import Path

from dsv.errors import UsageError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Where diffusers' pipelines and the makers' own releases keep their transformers.
_TRANSFORMER_FOLDERS = (
    "transformer/",
    "transformer_2/",
    "high_noise_model/",
    "low_noise_model/",
    "",
)


def is_hub_name(text: str, base: str | Path = os.curdir) -> bool:
    """Whether a job means a model on the hub by it, rather than a path from `base`."""
    is_path = text.endswith(".safetensors") or os.path.exists(Path(base, text.partition("/")[0]))
    return bool(HUB_NAME.fullmatch(text)) and not is_path


def fetch_transformers(name: str) -> Path:
    """What `model.pretrained` needs. The encoders are left until `dsv prepare` asks for them."""
    snapshot = download(name, ["*.json"])
    weights = [f"{folder}diffusion_pytorch_model*.safetensors" for folder in _TRANSFORMER_FOLDERS]
    return download(name, weights, revision=snapshot.name)


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The snapshot's folder, whose name is its commit. Files already there are kept."""
    try:
        from huggingface_hub import errors, snapshot_download
    except ImportError:
        raise UsageError(
            f"{name} is not a folder, and the hub needs `pip install huggingface_hub`"
        ) from None

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))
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
    # The hub's client passes on whatever its HTTP and storage libraries raise.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise UsageError(
            f"{name} is not a folder, and the hub did not supply it: {cause}. "
            "The same command goes on with a download that was cut short"
        ) from error
