"""DSV: dynamic sparse attention for training video diffusion transformers."""
