"""DSV's self-attention as a PyTorch module, for a training loop of your own.

This package wraps the C++ attention library, which DSV's own trainer also uses, so that it works
with autograd, activation checkpointing and torch.compile.
"""

from dsv.attention.key_cache import Chunk, KeyCache
from dsv.attention.module import BlockAttention, SparseAttention
from dsv.attention.options import Sparsity
from dsv.attention.padded import padded_attention
from dsv.attention.pairing import fingerprints, paired
from dsv.attention.report import HeadReport, StepReport
from dsv.attention.sequence import Grid, TokenSequence
from dsv.attention.token_order import from_token_order, to_token_order

__all__ = [
    "BlockAttention",
    "Chunk",
    "Grid",
    "HeadReport",
    "KeyCache",
    "SparseAttention",
    "Sparsity",
    "StepReport",
    "TokenSequence",
    "fingerprints",
    "from_token_order",
    "padded_attention",
    "paired",
    "to_token_order",
]
