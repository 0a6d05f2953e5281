"""LTX-2, with 2.3 and 2.5, which generate video with sound from text or from an image.

The model has one stream of tokens for the video and one for the audio, which attend to each other
in every block. Both are at the same noise level.
"""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import LTX2VideoTransformer3DModel
from diffusers.pipelines.ltx2.utils import DEFAULT_NEGATIVE_PROMPT
from torch import Tensor, nn

from dsv.encoders.model_folder import ModelFolder
from dsv.errors import UsageError
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Streams, Tensors
from dsv.recipes.family import Family
from dsv.v1.checkpoint_pb2 import DataSummary
from dsv.v1.job_spec_pb2 import JobSpec

# The makers sample with these scales of guidance, and take their last step from this level.
VIDEO_GUIDANCE, AUDIO_GUIDANCE = 3, 7
LAST_LEVEL = 0.1


def _shift_for(tokens: int) -> float:
    """The shift's logarithm rises from 0.95 at 1,024 tokens to 2.05 at 4,096, and no further."""
    return math.exp(0.95 + (2.05 - 0.95) * (min(tokens, 4096) - 1024) / (4096 - 1024))


def _attention(*layers: str) -> tuple[str, ...]:
    return tuple(
        f"{layer}.{name}" for layer in layers for name in ("to_q", "to_k", "to_v", "to_out.0")
    )


class Ltx2(Family):
    transformer_class = LTX2VideoTransformer3DModel
    lora_layers: ClassVar = {
        "self_attention": _attention("attn1"),
        "cross_attention": _attention("attn2"),
        "mlp": ("ff.net.0.proj", "ff.net.2"),
        "audio_attention": _attention("audio_attn1", "audio_attn2"),
        "audio_mlp": ("audio_ff.net.0.proj", "audio_ff.net.2"),
        "audio_video_attention": _attention("audio_to_video_attn", "video_to_audio_attn"),
    }

    def __init__(self, spec: JobSpec, config: Mapping[str, Any], data: DataSummary) -> None:
        super().__init__(spec, config, data)
        named = spec.training.HasField("timestep_shift")
        self._shifts_by_size = spec.recipe == "tune" and not named

    def defaults(self) -> dict[str, object]:
        return {
            "training.timestep_sampling": "logit_normal",
            "training.timestep_shift": _shift_for(4096),
            "training.audio_weight": 1,
            "training.image_share": 0.1,
            "samples.guidance": VIDEO_GUIDANCE,
            "samples.negative_prompt": DEFAULT_NEGATIVE_PROMPT,
        }

    def shift(self, batch: Batch) -> float:
        tokens = math.prod(batch.latents["video"].shape[2:])
        return _shift_for(tokens) if self._shifts_by_size else super().shift(batch)

    def noise_levels(self, level: float) -> dict[str, float]:
        return {"video": level, "audio": level}

    def predict(
        self, transformer: nn.Module, noisy: Streams, level: float, batch: Batch
    ) -> Streams:
        video, audio = noisy["video"], noisy["audio"]
        frames, height, width = video.shape[2:]
        timestep = video_timestep = video.new_full((1,), 1000 * level)
        if self._is_given_image(batch):
            # The image takes the first frame's place, and its tokens have the timestep 0.
            image = batch.inputs.get("first_frame", batch.latents["video"][:, :, :1])
            video = torch.cat([image, video[:, :, 1:]], 2)
            video_timestep = timestep.repeat(1, frames * height * width)
            video_timestep[:, : height * width] = 0

        output = transformer(
            hidden_states=video.flatten(2).transpose(1, 2),  # Each latent is a token.
            audio_hidden_states=audio[:, 0],
            encoder_hidden_states=batch.inputs["text"],
            audio_encoder_hidden_states=batch.inputs["audio_text"],
            timestep=video_timestep,
            audio_timestep=timestep,
            sigma=timestep,
            use_cross_timestep=True,
            num_frames=frames,
            height=height,
            width=width,
            # Positions are in seconds, which is what keeps the two streams in step.
            fps=batch.inputs["fps"].item(),
            audio_num_frames=audio.shape[2],
        )
        velocity = output.sample.transpose(1, 2).reshape_as(video).to(video.dtype)
        if self._is_given_image(batch):
            towards_image = (noisy["video"][:, :, :1] - video[:, :, :1]) / level
            velocity = torch.cat([towards_image, velocity[:, :, 1:]], 2)
        return {"video": velocity, "audio": output.audio_sample[:, None].to(audio.dtype)}

    def loss_weights(self, batch: Batch) -> Mapping[str, Tensor | float]:
        video = torch.ones_like(batch.latents["video"][:, :1])
        if self._is_given_image(batch):  # The loss is the mean over the other frames.
            video[:, :, 0] = 0
            video /= video.mean()
        # `audio_mask` is 0 where the clip has no sound. Those tokens are run, but have no loss.
        heard = batch.inputs["audio_mask"][:, None, :, None]
        return {
            "video": video * batch.inputs.get("mask", 1),
            "audio": self.spec.training.audio_weight * heard,
        }

    def sampling_levels(self, steps: int, shift: float) -> list[float]:
        """Stretches the usual levels, so that they still start at 1 but end at LAST_LEVEL."""
        levels = flow.even_levels(steps, shift)
        stretch = (1 - LAST_LEVEL) / (1 - levels[-1]) if steps > 1 else 1
        return [1 - stretch * (1 - level) for level in levels]

    def guided(self, unconditional: Streams, conditional: Streams, scale: float) -> Streams:
        """The audio is guided more strongly than the video, in the makers' proportion."""
        audio_scale = 1 + (scale - 1) * (AUDIO_GUIDANCE - 1) / (VIDEO_GUIDANCE - 1)
        scales = {"video": scale, "audio": audio_scale}
        return {
            name: torch.lerp(unconditional[name], conditional[name], scales[name])
            for name in scales
        }

    def _is_given_image(self, batch: Batch) -> bool:
        return batch.from_image and batch.latents["video"].shape[2] > 1

    # The rest tells the loop about the model's data and its weights.

    def latents(self, clip: Tensors) -> Streams:
        return {"video": clip["video"], "audio": clip["audio"]}

    def blank_clip(self, shape: tuple[int, int, int], fps: float) -> Tensors:
        config = self.config
        seconds = (1 + (shape[0] - 1) * self.data.stride[0]) / fps
        rate = (
            config["audio_sampling_rate"]
            / config["audio_hop_length"]
            / config["audio_scale_factor"]
        )
        return super().blank_clip(shape, fps) | {
            "audio": torch.zeros(1, 1, max(1, round(seconds * rate)), config["audio_in_channels"]),
            "fps": torch.tensor([[fps]]),
        }

    def check_data(self, manifest: Mapping[str, Any]) -> None:
        # From 2.3 on, the text connectors give the blocks' own width.
        projects_text = self.config.get("use_prompt_embeddings", True)
        text_dim = self.config["caption_channels" if projects_text else "cross_attention_dim"]
        has_audio = "audio_text" in manifest.get("caption_tensors", [])
        sizes = manifest["channels"], manifest["text_dim"]
        fits = has_audio and sizes == (self.config["in_channels"], text_dim)
        # 2.3 and 2.5 have the same sizes, but different text encoders.
        text_encoders = {manifest.get("text_encoder"), self._text_encoder()} - {None}
        if not fits or len(text_encoders) > 1:
            raise UsageError(
                "the data was not encoded for this version of LTX-2; prepare it with this model"
            )

    def _text_encoder(self) -> str | None:
        """The type of the pipeline's text encoder, or None if the transformer is in no pipeline."""
        model = Path(self.spec.model.pretrained)
        is_part = model.name in ("transformer", "transformer_full")
        pipeline = ModelFolder(str(model.parent if is_part else model))
        config = pipeline.config("text_encoder") if pipeline.has("text_encoder") else {}
        return config.get("model_type")

    def check_job(self) -> None:
        # Only a pipeline whose transformer is distilled to a few steps does not shift its levels.
        model = Path(self.spec.model.pretrained)
        scheduler = model / "scheduler/scheduler_config.json"
        is_default = scheduler.is_file() and not (model / "transformer_full").is_dir()
        if is_default and not json.loads(scheduler.read_bytes()).get("use_dynamic_shifting"):
            raise UsageError(
                f"{model / 'transformer'} is distilled to a few steps, which training would undo; "
                "use a pipeline that is not, or that has transformer_full/, or else set "
                "model.pretrained to that folder itself"
            )
