"""DSV: dynamic sparse attention for training video diffusion transformers."""

from importlib import import_module
from pkgutil import extend_path
from typing import TYPE_CHECKING

# In a checkout, the generated modules of `dsv.v1` lie in the build folder's copy of the package.
__path__ = extend_path(__path__, __name__)

if TYPE_CHECKING:
    from dsv.attention import (
        KeyCache,
        SparseAttention,
        Sparsity,
        TokenSequence,
        padded_attention,
        paired,
    )
    from dsv.client import Client, JobFailedError, ServiceError
    from dsv.diffusers import (
        enable_sparse_attention,
        get_sparse_attention,
        load_sparse_attention,
        save_sparse_attention,
    )
    from dsv.trials.in_loop import trial

__all__ = [
    "Client",
    "JobFailedError",
    "KeyCache",
    "ServiceError",
    "SparseAttention",
    "Sparsity",
    "TokenSequence",
    "enable_sparse_attention",
    "get_sparse_attention",
    "load_sparse_attention",
    "padded_attention",
    "paired",
    "save_sparse_attention",
    "trial",
]

# These are imported on first use, as gRPC and PyTorch load slowly and few programs need both.
_HOMES = {
    **dict.fromkeys(("Client", "JobFailedError", "ServiceError"), "dsv.client"),
    **dict.fromkeys(
        ("KeyCache", "SparseAttention", "Sparsity", "TokenSequence", "padded_attention", "paired"),
        "dsv.attention",
    ),
    **dict.fromkeys(("enable_sparse_attention", "get_sparse_attention"), "dsv.diffusers"),
    **dict.fromkeys(("load_sparse_attention", "save_sparse_attention"), "dsv.diffusers"),
    "trial": "dsv.trials.in_loop",
}


def __getattr__(name: str) -> object:
    if name == "job":
        return import_module("dsv.job")
    if name not in _HOMES:
        raise AttributeError(f"module 'dsv' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
