"""Makes a clip's thumbnail, which is stored with its latents because they are slow to decode."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dsv.media import Pixels

TENSOR_NAME = "thumbnail"
_FRAMES = 4
_MAX_SIDE = 160
_MASKED_BRIGHTNESS = 0.3


def make_thumbnail(pixels: Pixels, weights: NDArray[np.float32] | None) -> NDArray[np.uint8]:
    """A JPEG file's bytes: the first, the last and some frames between, side by side."""
    frames, height, width, _ = pixels.shape
    chosen = np.linspace(0, frames - 1, min(frames, _FRAMES)).round().astype(int)
    shown = pixels[chosen]
    if weights is not None:
        brightness = _MASKED_BRIGHTNESS + (1 - _MASKED_BRIGHTNESS) * weights[chosen, ..., None]
        shown = (shown * brightness).astype(np.uint8)
    strip = Image.fromarray(np.concatenate(list(shown), axis=1))
    file = io.BytesIO()
    strip.reduce(-(-max(height, width) // _MAX_SIDE)).save(file, "JPEG", quality=80)
    return np.frombuffer(file.getvalue(), np.uint8)
