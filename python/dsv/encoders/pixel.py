"""The encoder that needs no model: pixels as they are, and hashed words for text."""

import hashlib
import re
import unicodedata

import numpy as np
from numpy.typing import NDArray

from dsv.encoders.encoder import Encoder, Space
from dsv.media import Pixels, Size

# Chinese and Japanese are written without spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(f"[{_UNSPACED}]|[^\\W{_UNSPACED}]+")
_END_OF_TEXT = "</s>"


def to_signed(frames: Pixels) -> NDArray[np.float32]:
    """[T, H, W, 3] from 0 to 255, to [3, T, H, W] from -1 to 1."""
    return frames.transpose(3, 0, 1, 2).astype(np.float32) / np.float32(127.5) - np.float32(1)


# Looking a level up is several times faster than converting it.
_HALF_OF_LEVEL = to_signed(np.arange(256, dtype=np.uint8).reshape(-1, 1, 1, 1)).astype("f2").ravel()


def from_signed(video: NDArray[np.float32]) -> Pixels:
    """The inverse of `to_signed`; values out of range are clamped."""
    levels = (video.clip(-1, 1) + 1) * 127.5
    return np.asarray(levels.round(), dtype=np.uint8).transpose(1, 2, 3, 0)


def _words(caption: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", caption).casefold())


class PixelEncoder(Encoder):
    """Trained weights depend on the text embedding, so its values must never change."""

    space = Space(
        name="pixel",
        model=None,
        fingerprint="pixel-1",
        channels=3,
        stride=(1, 1, 1),
        text_dim=64,
        text_tokens=32,
        side_multiple=8,
        shortest_video=2,
        frame_step=2,
        default_frames=16,
        default_size=Size(64, 64),
    )

    def count_tokens(self, caption: str) -> int:
        return len(_words(caption)) + 1

    def encode_text(self, caption: str) -> NDArray[np.float16]:
        words = [*_words(caption)[: self.space.text_tokens - 1], _END_OF_TEXT]
        # Cross-attention ignores order, so each word carries a trace of the one before it.
        rows = [
            0.96 * self._signs(word) + 0.28 * self._signs(f"{previous} {word}")
            for previous, word in zip(["", *words], words, strict=False)
        ]
        return np.stack(rows).astype(np.float16)

    def encode_video(self, frames: Pixels) -> NDArray[np.float16]:
        return np.asarray(_HALF_OF_LEVEL[frames.transpose(3, 0, 1, 2)], np.float16)

    def decode_video(self, video: NDArray[np.float32]) -> Pixels:
        return from_signed(video)

    def _signs(self, text: str) -> NDArray[np.float64]:
        digest = hashlib.shake_128(text.encode()).digest(self.space.text_dim // 8)
        return np.unpackbits(np.frombuffer(digest, np.uint8)).astype(np.float64) * 2 - 1
