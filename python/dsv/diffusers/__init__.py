"""Adds DSV's sparse attention to diffusers' video transformers.

A model's weights and state dictionary are unchanged, so its checkpoints load without DSV.
"""

from dsv.diffusers import families
from dsv.diffusers.enable import at_noise_level, enable_sparse_attention, get_sparse_attention
from dsv.diffusers.family import Family, register_family
from dsv.diffusers.inference import load_sparse_attention, save_sparse_attention

__all__ = [
    "Family",
    "at_noise_level",
    "enable_sparse_attention",
    "families",
    "get_sparse_attention",
    "load_sparse_attention",
    "register_family",
    "save_sparse_attention",
]
