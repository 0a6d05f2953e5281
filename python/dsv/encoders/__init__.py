"""Between what people see (frames, captions) and what a transformer is trained on."""

from importlib.util import find_spec

from dsv.encoders.encoder import Encoder
from dsv.encoders.pixel import PixelEncoder
from dsv.errors import UsageError

_WAN_PACKAGES = ("diffusers", "transformers")


def open_encoder(model: str | None, device: str | None = None) -> Encoder:
    """The encoder of a Wan model, by hub name or folder; with None, the built-in one."""
    if model is None:
        return PixelEncoder()
    if missing := [name for name in _WAN_PACKAGES if find_spec(name) is None]:
        raise UsageError(f"--model needs {' and '.join(missing)}; install dsv with its `wan` extra")
    # PyTorch and diffusers take seconds to import, and pixel space needs neither.
    from dsv.encoders.wan import WanEncoder

    return WanEncoder(model, device)
