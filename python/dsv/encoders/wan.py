"""Encodes through the VAE and the text encoder of a Wan model in diffusers' format."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from dsv.encoders.encoder import Encoder, Space
from dsv.encoders.model_folder import ModelFolder
from dsv.encoders.pixel import from_signed, to_signed
from dsv.encoders.umt5_tokenizer import Umt5Tokenizer
from dsv.errors import UnusableSourceError, UsageError
from dsv.media import Pixels, Size

_TEXT_TOKENS = 512
_PATCH_SIDE = 2
_DEFAULT_FRAMES = 81
_DEFAULT_SIZES = {8: Size(832, 480), 16: Size(1280, 704)}  # By the VAE's spatial stride.


class WanEncoder(Encoder):
    """Each network is loaded on first use: decoding a video needs no text encoder."""

    def __init__(self, model: str, device: str | None) -> None:
        self._folder = ModelFolder(model)
        self._device = _choose_device(device)
        self._lock = threading.Lock()  # The VAE keeps its causal state in itself.

        vae = self._folder.config("vae")
        if vae.get("_class_name") != "AutoencoderKLWan":
            raise UsageError(
                f"--model {model} has the VAE {vae.get('_class_name')}; allowed: AutoencoderKLWan"
            )
        # Wan 2.1's configuration predates these two keys.
        frames, side = vae.get("scale_factor_temporal") or 4, vae.get("scale_factor_spatial") or 8
        self.space = Space(
            name="latent",
            model=self._folder.name,
            fingerprint=f"wan-2 {self._folder.fingerprint('vae', 'text_encoder', 'tokenizer')}",
            channels=vae["z_dim"],
            stride=(frames, side, side),
            text_dim=self._folder.config("text_encoder")["d_model"],
            text_tokens=_TEXT_TOKENS,
            side_multiple=side * _PATCH_SIDE,
            shortest_video=frames + 1,
            frame_step=frames,
            default_frames=_DEFAULT_FRAMES,
            default_size=_DEFAULT_SIZES.get(side, _DEFAULT_SIZES[8]),
        )
        self._mean, self._deviation = (
            torch.tensor(vae[key], device=self._device).view(-1, 1, 1, 1)
            for key in ("latents_mean", "latents_std")
        )

    def count_tokens(self, caption: str) -> int:
        with self._lock:
            return len(self._tokenizer.ids(caption))

    def encode_text(self, caption: str) -> NDArray[np.float16]:
        with self._running():
            ids = torch.tensor([self._tokenizer.ids(caption, _TEXT_TOKENS)], device=self._device)
            return _to_half(self._text_model(ids).last_hidden_state[0])

    def encode_video(self, frames: Pixels) -> NDArray[np.float16]:
        with self._running():
            video = torch.from_numpy(to_signed(frames))
            latents = self._vae.encode(video.to(self._device)[None]).latent_dist.mode()[0]
            return _to_half((latents - self._mean) / self._deviation)

    def decode_video(self, video: NDArray[np.float32]) -> Pixels:
        with self._running():
            latents = torch.from_numpy(video).to(self._device) * self._deviation + self._mean
            return from_signed(self._vae.decode(latents[None]).sample[0].cpu().numpy())

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self._lock, torch.no_grad():
            try:
                yield
            except torch.OutOfMemoryError as error:
                raise UsageError(
                    f"{self._device} ran out of memory; lower --size or --frames, "
                    "or give --device cpu"
                ) from error

    @cached_property
    def _vae(self) -> Any:  # noqa: ANN401 (diffusers' models are untyped)
        from diffusers import AutoencoderKLWan

        network = self._folder.load("vae", AutoencoderKLWan, torch_dtype=torch.float32)
        return network.to(self._device)

    @cached_property
    def _tokenizer(self) -> Umt5Tokenizer:
        from transformers import AutoTokenizer

        return Umt5Tokenizer(self._folder.load("tokenizer", AutoTokenizer))

    @cached_property
    def _text_model(self) -> Any:  # noqa: ANN401 (transformers' models are untyped)
        from transformers import UMT5EncoderModel
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        dtype = torch.float32 if self._device.type == "cpu" else torch.bfloat16
        network = self._folder.load("text_encoder", UMT5EncoderModel, dtype=dtype)
        return network.to(self._device)


def _choose_device(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    allowed = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if name is not None and name not in allowed:
        raise UsageError(f"--device is {name}; allowed here: {', '.join(allowed)}")
    return torch.device(name or ("cuda" if gpus else "cpu"))


def _to_half(tensor: torch.Tensor) -> NDArray[np.float16]:
    half = tensor.to(torch.float16)
    if not half.isfinite().all():
        raise UnusableSourceError("the model encodes it to values that are not finite")
    return half.cpu().numpy()
