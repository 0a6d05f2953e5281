"""Downloads from the Hugging Face hub, with errors that say what to do."""

import re
from pathlib import Path

from dsv.errors import UsageError

HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def download(name: str, patterns: list[str], revision: str | None = None) -> Path:
    """The snapshot's folder, whose name is its commit. Files already there are kept."""
    from huggingface_hub import errors, snapshot_download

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
