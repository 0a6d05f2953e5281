"""Between what people see (frames, captions) and what a transformer is trained on."""

from dsv.encoders.encoder import Encoder
from dsv.encoders.pixel import PixelEncoder


def open_encoder(model: str | None, device: str | None = None) -> Encoder:
    """The encoder of a Wan model, by hub name or folder; with None, the built-in one."""
    if model is None:
        return PixelEncoder()
    # PyTorch and diffusers take seconds to import, and pixel space needs neither.
    from dsv.encoders.wan import WanEncoder

    return WanEncoder(model, device)
