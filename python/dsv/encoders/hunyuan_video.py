"""Encodes through the VAE, Qwen2.5-VL, ByT5 and SigLIP of a HunyuanVideo 1.5 pipeline."""

import inspect
import math
import threading

import numpy as np
import torch
from diffusers import AutoencoderKLHunyuanVideo15
from diffusers.pipelines.hunyuan_video1_5 import pipeline_hunyuan_video1_5 as pipeline
from numpy.typing import NDArray
from PIL import Image
from transformers import (
    AutoTokenizer,
    Qwen2_5_VLTextModel,
    SiglipImageProcessorPil,
    SiglipVisionModel,
    T5EncoderModel,
)

from dsv.encoders.encoder import Encoder, Space, Tensors
from dsv.encoders.model_folder import ModelFolder
from dsv.encoders.networks import Networks, to_half
from dsv.encoders.pixel import from_signed, to_signed
from dsv.errors import UsageError
from dsv.media import Pixels, Size

_TEXT_TOKENS = 1000
_TEMPLATE_TOKENS = 108
_GLYPH_TOKENS = 256
_SIZES = {640: Size(848, 480), 960: Size(1280, 720)}  # By the transformer's target_size.
# This VAE takes a whole clip at once and attends over it, so a large one is always cut into tiles.
_MOST_PIXELS_UNTILED = 2**23
# Even its spaces count, so it is taken from the pipeline.
_SYSTEM_MESSAGE = (
    inspect.signature(pipeline.HunyuanVideo15Pipeline._get_mllm_prompt_embeds)
    .parameters["system_message"]
    .default
)


class HunyuanVideoEncoder(Encoder):
    def __init__(self, folder: ModelFolder, device: str | None) -> None:
        self._networks = Networks(folder, device)
        self._tokenizing = threading.Lock()
        transformer = folder.config("transformer") if folder.has("transformer") else {}
        vae = folder.config("vae")
        self._takes_image = folder.has("image_encoder") and transformer.get("task_type") != "t2v"
        self._glyph_dim = folder.config("text_encoder_2")["d_model"]
        self._scale = vae["scaling_factor"]
        frames, side = vae["temporal_compression_ratio"], vae["spatial_compression_ratio"]
        files = folder.fingerprint(
            "vae", "text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2", "image_encoder"
        )
        text = folder.config("text_encoder")
        self.space = Space(
            name="latent",
            model=folder.name,
            fingerprint=f"hunyuan-video-1.5-1 {files} {self._takes_image}",
            channels=vae["latent_channels"],
            stride=(frames, side, side),
            text_dim=text.get("text_config", text)["hidden_size"],
            text_tokens=_TEXT_TOKENS,
            side_multiple=side * transformer.get("patch_size", 1),
            shortest_video=frames + 1,
            frame_step=frames,
            default_frames=121,
            default_size=_SIZES.get(transformer.get("target_size", 0), _SIZES[640]),
            default_fps=24,
            needs_clips=True,  # No recipe supports this model.
        )

    def count_tokens(self, caption: str) -> int:
        return len(self._token_ids(caption)) - _TEMPLATE_TOKENS

    def encode_text(self, caption: str) -> NDArray[np.float16]:
        ids = torch.tensor([self._token_ids(caption)[: _TEMPLATE_TOKENS + _TEXT_TOKENS]])
        with self._networks.running("text_encoder", Qwen2_5_VLTextModel) as network:
            ids = ids.to(self._networks.device)
            states = network(ids, output_hidden_states=True).hidden_states
            return to_half(states[-3][0, _TEMPLATE_TOKENS:])

    def encode_caption(self, caption: str) -> Tensors:
        return {"text": self.encode_text(caption), "glyph_text": self._encode_glyphs(caption)}

    def encode_video(self, frames: Pixels) -> NDArray[np.float16]:
        video = torch.from_numpy(to_signed(frames))[None]
        latents = self._networks.run_vae(
            AutoencoderKLHunyuanVideo15,
            lambda vae: vae.encode(video.to(vae.device)).latent_dist.mode()[0],
            tiled=math.prod(frames.shape[:3]) > _MOST_PIXELS_UNTILED,
        )
        return to_half(latents * self._scale)

    def encode_clip(self, frames: Pixels) -> Tensors:
        images = self.encode_images(frames[0], None, len(frames)) if self._takes_image else {}
        return {"video": self.encode_video(frames)} | images

    def encode_images(self, first: Pixels, last: Pixels | None, frames: int) -> Tensors:
        if last is not None or not self._takes_image:
            raise UsageError(
                f"{self.space.model} takes no {'image' if last is None else 'last frame'}"
            )
        latent = self.encode_video(first[None])
        masked = np.concatenate([latent, np.ones_like(latent[:1])])
        later_frames = (frames - 1) // self.space.stride[0]
        processor = self._networks.processor("feature_extractor", SiglipImageProcessorPil)
        inputs = processor(images=Image.fromarray(first), return_tensors="pt")
        with self._networks.running("image_encoder", SiglipVisionModel) as network:
            tokens = to_half(network(**inputs.to(network.device)).last_hidden_state[0])
        condition = np.pad(masked, ((0, 0), (0, later_frames), (0, 0), (0, 0)))
        return {"condition": condition, "image": tokens}

    def decode_video(self, video: NDArray[np.float32]) -> Pixels:
        latents = torch.from_numpy(video)[None] / self._scale
        decoded = self._networks.run_vae(
            AutoencoderKLHunyuanVideo15,
            lambda vae: vae.decode(latents.to(vae.device)).sample[0],
            tiled=math.prod((*video.shape[1:], *self.space.stride)) > _MOST_PIXELS_UNTILED,
        )
        return from_signed(decoded.numpy())

    def _token_ids(self, caption: str) -> list[int]:
        [chat] = pipeline.format_text_input([caption], _SYSTEM_MESSAGE)
        tokenizer = self._networks.processor("tokenizer", AutoTokenizer)
        with self._tokenizing:
            tokens = tokenizer.apply_chat_template(
                chat, add_generation_prompt=True, return_dict=True
            )
        return list(tokens.input_ids)

    def _encode_glyphs(self, caption: str) -> NDArray[np.float16]:
        """The caption's quoted strings, which the model is to draw as writing. Most have none."""
        quoted = pipeline.extract_glyph_texts(caption)
        if quoted is None:
            return np.zeros((0, self._glyph_dim), np.float16)
        tokenizer = self._networks.processor("tokenizer_2", AutoTokenizer)
        ids = tokenizer(quoted, max_length=_GLYPH_TOKENS, truncation=True, return_tensors="pt")
        with self._networks.running("text_encoder_2", T5EncoderModel) as network:
            return to_half(network(ids.input_ids.to(network.device)).last_hidden_state[0])
