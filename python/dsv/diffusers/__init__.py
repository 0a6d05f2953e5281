"""DSV for diffusers' video transformers.

A model's weights and state dictionary stay as they are, so what it saves loads without DSV.
"""

from dsv.diffusers.enable import enable_sparse_attention
from dsv.diffusers.inference import load_sparse_attention

__all__ = ["enable_sparse_attention", "load_sparse_attention"]
