"""What every encoder offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from dsv.errors import UsageError
from dsv.media import Pixels, Size, Sound

Tensors = dict[str, NDArray[np.floating]]


def of_caption(name: str, number: int) -> str:
    """The name under which a clip's file holds a tensor of its caption `number`."""
    return f"{name}.{number}" if number else name


@dataclass(frozen=True)
class SoundSpace:
    """The sound that an encoder accepts."""

    rate: int  # Samples in a second.
    hop: int  # Samples in an audio latent.
    # The frame rate at which the model lines sound up with frames, unless it is told each clip's.
    fixed_fps: float | None = None

    def count_latents(self, frames: int, fps: float) -> int:
        return max(1, round(frames / fps * (self.rate / self.hop)))


@dataclass(frozen=True)
class Space:
    """The shape of an encoder's output, and the clips that it accepts."""

    name: Literal["pixel", "latent"]
    model: str | None
    fingerprint: str  # Changes whenever the same input would encode differently.
    channels: int
    stride: tuple[int, int, int]  # Frames, rows and columns of pixels to one cell.
    text_dim: int
    text_tokens: int
    side_multiple: int
    shortest_video: int  # A video has shortest_video + k * frame_step frames; a still has 1.
    frame_step: int
    default_frames: int
    default_size: Size
    default_fps: float | None = None  # The rate that the model was trained at.
    chunk_frames: int | None = None  # The VAE starts afresh after this number of frames.
    captions_see_first_frame: bool = False  # Whether clips need `encode_captions_after`.
    needs_clips: bool = False  # Whether the model cannot be distilled from prompts alone.
    sound: SoundSpace | None = None
    text_encoder: str | None = None  # Its type, where versions of one model differ in that alone.

    def cell_starts(self, frames: int) -> list[int]:
        """The frames at which the cells of a clip begin. A first frame has a cell of its own."""
        chunk, stride = self.chunk_frames or frames, self.stride[0]
        return [n for n in range(frames) if n % chunk == 0 or (n % chunk - 1) % stride == 0]

    def fit_frames(self, frames: int) -> int:
        """The longest clip that can be made of `frames` frames."""
        if frames < self.shortest_video:
            return min(frames, 1)
        return frames - (frames - self.shortest_video) % self.frame_step


class Encoder(Protocol):
    """Safe to call from several threads."""

    space: Space

    def encode_caption(self, caption: str) -> Tensors:
        """What a clip's file holds of a caption: `text`, and whatever else the model takes."""
        return {"text": self.encode_text(caption)}

    def encode_captions_after(self, first: Pixels, captions: Sequence[str]) -> Tensors:
        """The captions' tensors for a video that starts from an image, if they depend on it."""
        return {}

    def encode_clip(self, frames: Pixels) -> Tensors:
        """What a clip's file holds of its frames: `video`, and whatever else the model takes."""
        return {"video": self.encode_video(frames)}

    def encode_images(self, first: Pixels, last: Pixels | None, frames: int) -> Tensors:
        """What the model takes to make a video of `frames` from one or two [height, width, 3]."""
        if last is not None:
            raise UsageError("the model takes no last frame")
        return {"first_frame": self.encode_video(first[None])}

    def count_tokens(self, caption: str) -> int:
        """The length that `encode_text` would give, were there no limit."""

    def encode_text(self, caption: str) -> NDArray[np.floating]:
        """Returns [length, text_dim], with 1 <= length <= text_tokens."""

    def encode_video(self, frames: Pixels) -> NDArray[np.float16]:
        """[frames, height, width, 3] to [channels, T, H, W]."""

    def decode_video(self, video: NDArray[np.float32]) -> Pixels:
        """The inverse of `encode_video`."""

    def encode_audio(self, samples: NDArray[np.float32]) -> NDArray[np.float16]:
        """[2, latents * hop] to [tracks, latents, features], as the transformer takes them."""
        raise UsageError(f"{self.space.model or 'pixel space'} has no sound")

    def decode_audio(self, audio: NDArray[np.float32]) -> Sound:
        """The inverse of `encode_audio`."""
        raise UsageError(f"{self.space.model or 'pixel space'} has no sound")
