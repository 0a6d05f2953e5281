"""Wan 2.1 and Wan 2.2 5B, from text or from an image."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanTransformer3DModel
from torch import Tensor, nn

from dsv.errors import UsageError
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Streams, Tensors
from dsv.recipes.family import Family

# Wan's makers sample with this prompt as the negative one.
_NEGATIVE_PROMPT = (
    "色调艳丽，过曝，静态，细节模糊不清，字幕，风格，作品，画作，画面，静止，整体发灰，最差质量，"  # noqa: RUF001
    "低质量，JPEG压缩残留，丑陋的，残缺的，多余的手指，画得不好的手部，画得不好的脸部，畸形的，"  # noqa: RUF001
    "毁容的，形态畸形的肢体，手指融合，静止不动的画面，杂乱的背景，三条腿，背景人很多，倒着走"  # noqa: RUF001
)
_PROJECTIONS = ("to_q", "to_k", "to_v", "to_out.0")
_CHANNELS_OF_5B = 48


class Wan(Family):
    transformer_class = WanTransformer3DModel
    lora_layers: ClassVar = {
        "self_attention": tuple(f"attn1.{name}" for name in _PROJECTIONS),
        "cross_attention": tuple(f"attn2.{name}" for name in _PROJECTIONS),
        "image_attention": ("attn2.add_k_proj", "attn2.add_v_proj"),
        "mlp": ("ffn.net.0.proj", "ffn.net.2"),
    }

    def defaults(self) -> dict[str, object]:
        defaults: dict[str, object] = {
            "training.timestep_shift": 5,
            "samples.guidance": 5,
            "distill.guidance": 4,
        }
        if self.data.model:  # Data in pixel space has no text encoder that could read it.
            defaults["samples.negative_prompt"] = _NEGATIVE_PROMPT
        if self.config["in_channels"] == _CHANNELS_OF_5B:
            defaults["training.image_share"] = 0
        return defaults

    def check_job(self) -> None:
        takes_image = self.needs_image or self.config["in_channels"] == _CHANNELS_OF_5B
        if self.spec.samples.images and not takes_image:
            raise UsageError(
                "a first frame is given, but this Wan generates from text alone; leave out "
                "samples.images and --image"
            )

    def check_data(self, manifest: Mapping[str, Any]) -> None:
        found = (
            manifest["channels"],
            manifest["text_dim"],
            "condition" in manifest.get("clip_tensors", []),
        )
        wanted = (self.config["out_channels"], self.config["text_dim"], self.needs_image)
        if found != wanted:
            words = "{} channels, text of width {} and images: {}"
            raise UsageError(
                f"the data has {words.format(*found)}, but the model takes "
                f"{words.format(*wanted)}; prepare the data with this model"
            )

    @property
    def needs_image(self) -> bool:
        return bool(self.config["in_channels"] > self.config["out_channels"])

    def latents(self, clip: Tensors) -> Streams:
        return {"video": self._whole_patches(clip["video"])}

    def predict(
        self, transformer: nn.Module, noisy: Streams, level: float, batch: Batch
    ) -> Streams:
        video = noisy["video"]
        timestep = video.new_full((1,), 1000 * level)
        if not self._is_given_first_frame(batch):
            return {"video": self._run(transformer, video, timestep, batch)}

        # Wan 5B takes an image as a first frame with no noise, whose tokens have the timestep 0.
        first = batch.inputs.get("first_frame", batch.latents["video"][:, :, :1])
        rest = video[:, :, 1:]
        _, rows, columns = self.config["patch_size"]
        frame_tokens = (video.shape[3] // rows) * (video.shape[4] // columns)
        timestep = timestep.repeat(1, video.shape[2] * frame_tokens)
        timestep[:, :frame_tokens] = 0
        velocity = self._run(transformer, torch.cat([first, rest], 2), timestep, batch)
        return {"video": torch.cat([(video[:, :, :1] - first) / level, velocity[:, :, 1:]], 2)}

    def loss_weights(self, batch: Batch) -> Mapping[str, Tensor | float]:
        weights = torch.ones_like(batch.latents["video"][:, :1])
        if self._is_given_first_frame(batch):
            weights[:, :, 0] = 0
            weights /= weights.mean()
        if "mask" in batch.inputs:
            weights *= self._whole_patches(batch.inputs["mask"])
        return {"video": weights}

    def student_schedulers(self, steps: int, shift: float) -> dict[str, Any]:
        """Wan's pipelines let the scheduler space the levels, and it does so differently from us.

        Before its shift, it spaces them evenly from 1 down to its own lowest level, and not down
        to 1 / steps. It then stretches them to end at `shift_terminal`. The two schedules agree if
        its shift is a little smaller than ours, and a few rounds of iteration find that shift.
        """
        theirs = shift
        for _ in range(20):
            lowest = flow.shifted(1 / 1000, theirs)
            theirs = 1 / (1 - (1 - 1 / shift) * (1 - 1 / steps) / (1 - lowest))
        last = flow.even_levels(steps, shift)[-1] if steps > 1 else None
        scheduler = FlowMatchEulerDiscreteScheduler(
            shift=theirs, shift_terminal=last, stochastic_sampling=True
        )
        return {"scheduler": scheduler}

    def text(self, batch: Batch) -> Tensor:
        """Wan was trained on captions that are padded with zeros, and it masks none of them."""
        text = batch.inputs["text"]
        return nn.functional.pad(text, (0, 0, 0, self.data.text_tokens - text.shape[1]))

    def _run(self, transformer: nn.Module, video: Tensor, timestep: Tensor, batch: Batch) -> Tensor:
        if self.needs_image:
            video = torch.cat([video, self._whole_patches(batch.inputs["condition"])], 1)
        image = batch.inputs.get("image")
        if image is not None and self.config.get("pos_embed_seq_len"):
            # diffusers takes the first and the last frame's tokens as a batch of two.
            image = image.view(2, -1, image.shape[-1])
        velocity: Tensor = transformer(video, timestep, self.text(batch), image).sample
        return velocity.to(video.dtype)

    def _is_given_first_frame(self, batch: Batch) -> bool:
        return batch.from_image and not self.needs_image and batch.latents["video"].shape[2] > 1

    def _whole_patches(self, video: Tensor) -> Tensor:
        """Crops a side that the patch does not divide, or repeats the end of one that is short."""
        for dim, patch in enumerate(self.config["patch_size"], start=2):
            if (size := video.shape[dim]) % patch:
                kept = torch.arange(max(size - size % patch, patch), device=video.device)
                video = video.index_select(dim, kept.clamp(max=size - 1))
        return video
