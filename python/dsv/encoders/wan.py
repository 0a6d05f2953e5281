"""Encodes through the VAE, the text encoder and CLIP of a Wan pipeline in diffusers' format."""

import threading

import numpy as np
import torch
from diffusers import AutoencoderKLWan
from numpy.typing import NDArray
from PIL import Image

from dsv.encoders.encoder import Encoder, Space, Tensors
from dsv.encoders.model_folder import ModelFolder
from dsv.encoders.networks import Networks, to_half
from dsv.encoders.pixel import from_signed, to_signed
from dsv.encoders.umt5_tokenizer import Umt5Tokenizer
from dsv.errors import UsageError
from dsv.media import Pixels, Size

_TEXT_TOKENS = 512
_PATCH_SIDE = 2
_DEFAULT_FRAMES = 81
# By the VAE's spatial stride: the size and the frame rate that the models were trained at.
_TRAINED_AT = {8: (Size(832, 480), 16), 16: (Size(1280, 704), 24)}


class WanEncoder(Encoder):
    def __init__(self, folder: ModelFolder, device: str | None) -> None:
        self._networks = Networks(folder, device)
        self._tokenizing = threading.Lock()
        transformer = folder.config("transformer") if folder.has("transformer") else {}
        vae = folder.config("vae")
        self._takes_condition = transformer.get("in_channels", vae["z_dim"]) != vae["z_dim"]
        self._takes_clip = bool(transformer.get("image_dim"))
        self._takes_last_frame = bool(transformer.get("pos_embed_seq_len"))

        # Wan 2.1's configuration predates these two keys.
        frames, side = vae.get("scale_factor_temporal") or 4, vae.get("scale_factor_spatial") or 8
        size, fps = _TRAINED_AT.get(side, _TRAINED_AT[8])
        files = folder.fingerprint("vae", "text_encoder", "tokenizer", "image_encoder")
        task = self._takes_condition, self._takes_clip, self._takes_last_frame
        self.space = Space(
            name="latent",
            model=folder.name,
            fingerprint=f"wan-2 {files} {task}",
            channels=vae["z_dim"],
            stride=(frames, side, side),
            text_dim=folder.config("text_encoder")["d_model"],
            text_tokens=_TEXT_TOKENS,
            side_multiple=side * _PATCH_SIDE,
            shortest_video=frames + 1,
            frame_step=frames,
            default_frames=_DEFAULT_FRAMES,
            default_size=size,
            default_fps=fps,
            needs_clips=self._takes_condition,
        )
        self._mean, self._deviation = (
            torch.tensor(vae[key]).view(-1, 1, 1, 1) for key in ("latents_mean", "latents_std")
        )

    def count_tokens(self, caption: str) -> int:
        return len(self._token_ids(caption))

    def encode_text(self, caption: str) -> NDArray[np.float16]:
        from transformers import UMT5EncoderModel

        ids = torch.tensor([self._token_ids(caption, _TEXT_TOKENS)])
        with self._networks.running("text_encoder", UMT5EncoderModel) as network:
            return to_half(network(ids.to(self._networks.device)).last_hidden_state[0])

    def encode_video(self, frames: Pixels) -> NDArray[np.float16]:
        return self._encode_signed(to_signed(frames))

    def encode_clip(self, frames: Pixels) -> Tensors:
        tensors = {"video": self.encode_video(frames)}
        if self._takes_condition:
            last = frames[-1] if self._takes_last_frame else None
            tensors |= self.encode_images(frames[0], last, len(frames))
        return tensors

    def encode_images(self, first: Pixels, last: Pixels | None, frames: int) -> Tensors:
        if last is None and self._takes_last_frame:
            raise UsageError(f"{self.space.model} takes a last frame as well as a first")
        without_clip = self._takes_condition and not self._takes_clip
        if last is not None and not (self._takes_last_frame or without_clip):
            raise UsageError(f"{self.space.model} takes no last frame")
        if not self._takes_condition:
            return {"first_frame": self.encode_video(first[None])}
        tensors = {"condition": self._condition(first, last, frames)}
        if self._takes_clip:
            tensors["image"] = self._clip_tokens([first] if last is None else [first, last])
        return tensors

    def decode_video(self, video: NDArray[np.float32]) -> Pixels:
        latents = (torch.from_numpy(video) * self._deviation + self._mean)[None]
        decoded = self._networks.run_vae(
            AutoencoderKLWan, lambda vae: vae.decode(latents.to(vae.device)).sample[0]
        )
        return from_signed(decoded.numpy())

    def _token_ids(self, caption: str, limit: int | None = None) -> list[int]:
        from transformers import AutoTokenizer

        tokenizer = Umt5Tokenizer(self._networks.processor("tokenizer", AutoTokenizer))
        with self._tokenizing:
            return tokenizer.ids(caption, limit)

    def _encode_signed(self, signed: NDArray[np.float32]) -> NDArray[np.float16]:
        video = torch.from_numpy(signed)[None]
        latents = self._networks.run_vae(
            AutoencoderKLWan, lambda vae: vae.encode(video.to(vae.device)).latent_dist.mode()[0]
        )
        return to_half((latents - self._mean) / self._deviation)

    def _condition(self, first: Pixels, last: Pixels | None, frames: int) -> NDArray[np.float16]:
        """A mask channel for each of a latent's frames, then a video, grey where not given."""
        given = np.zeros((3, frames, *first.shape[:2]), np.float32)
        if last is not None:
            given[:, -1:] = to_signed(last[None])
        given[:, :1] = to_signed(first[None])
        latents = self._encode_signed(given)
        mask = np.zeros((self.space.stride[0], *latents.shape[1:]), np.float16)
        mask[-1, -1] = last is not None
        mask[:, 0] = 1
        return np.concatenate([mask, latents])

    def _clip_tokens(self, images: list[Pixels]) -> NDArray[np.float16]:
        from transformers import CLIPImageProcessorPil, CLIPVisionModel

        processor = self._networks.processor("image_processor", CLIPImageProcessorPil)
        inputs = processor(images=[Image.fromarray(each) for each in images], return_tensors="pt")
        with self._networks.running("image_encoder", CLIPVisionModel) as network:
            states = network(**inputs.to(network.device), output_hidden_states=True).hidden_states
            return to_half(states[-2].flatten(0, 1))
