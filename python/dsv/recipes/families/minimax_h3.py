"""MiniMax-H3, which generates video with stereo sound, from text or from an image.

The model attends over one sequence: the text, the given image, the audio and the video. Its time
runs from noise at 0 to the clean clip at 1, so it is 1 - level, and its velocity is minus ours.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import MiniMaxH3Scheduler, MiniMaxH3Transformer3DModel
from diffusers.modular_pipelines.minimax_h3 import before_denoise as packing
from diffusers.modular_pipelines.minimax_h3 import modular_pipeline as h3
from torch import Tensor, distributed, nn

from dsv.errors import UsageError
from dsv.prepare.manifest import VIDEO_SHAPE
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Streams, Tensors
from dsv.recipes.families.minimax_h3_layers import keep_float32_layers, tabulate_modulation
from dsv.recipes.family import Family

# One uniform draw is shifted by these to give the video's and the audio's noise levels.
VIDEO_SHIFT, AUDIO_SHIFT = 12, 3
# The model was trained on given images that have this little noise, and never on clean ones.
IMAGE_LEVEL = 0.001
# Guidance changes next to nothing below this level, so we save the pass that it needs.
LEAST_GUIDED_LEVEL = flow.shifted(0.15, VIDEO_SHIFT)
# The VAE turns 17n + 5 frames into 5n + 2 latent frames.
CHUNK_FRAMES, CHUNK_LATENTS = 17, 5
LONG_CAPTION_TOKENS = 500


class MiniMaxH3(Family):
    transformer_class = MiniMaxH3Transformer3DModel
    lora_layers: ClassVar = {
        "self_attention": ("attn.to_q", "attn.to_k", "attn.to_v", "attn.to_out.0"),
        "mlp": ("ff.net.0.proj", "ff.net.2"),
    }

    def defaults(self) -> dict[str, object]:
        return {
            "training.timestep_shift": VIDEO_SHIFT,
            "training.distilled_guidance": 4,
            "training.audio_weight": 1,
            "training.image_share": 0,
            "training.caption_dropout": 0,  # Sampling never uses an empty caption.
        }

    def noise_levels(self, level: float) -> dict[str, float]:
        # Shifts multiply, so this undoes the video's shift and applies the audio's.
        return {"video": level, "audio": flow.shifted(level, AUDIO_SHIFT / VIDEO_SHIFT)}

    def predict(
        self, transformer: nn.Module, noisy: Streams, level: float, batch: Batch
    ) -> Streams:
        video, audio = noisy["video"], noisy["audio"]
        frames, height, width = video.shape[2:]
        patch = self.config["patch_size"]
        text, text_tags = self._text(batch)
        images = [self._noisy_image(batch)] if self._is_given_image(batch) else []

        *layout, image_tokens, _ = packing.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
            text_token_tags=text_tags,
            num_latent_frames=frames,
            latent_height=height,
            latent_width=width,
            num_audio_latents=audio.shape[2],
            patch_size=patch,
            audio_channels=h3.MINIMAX_H3_AUDIO_CHANNELS,
            audio_tag=h3.MINIMAX_H3_AUDIO_TAG,
            video_tag=h3.MINIMAX_H3_VIDEO_TAG,
            keyframe_anchors=("first",) * len(images),
        )
        positions, tags, video_rows, audio_rows, text_rows = (t.to(video.device) for t in layout)

        # Each row picks one of three levels. The text's rows take the video's.
        levels = [level, self.noise_levels(level)["audio"], min(level, IMAGE_LEVEL)]
        level_of_row = torch.zeros_like(tags)
        level_of_row[audio_rows] = 1
        level_of_row[video_rows[:image_tokens]] = 2

        patches = packing.patchify_video_latents(torch.cat([*images, video], 2), patch)
        output = transformer(
            hidden_states=patches[None],
            audio_hidden_states=audio.flatten(1, 2),
            encoder_hidden_states=text,
            timestep=1 - video.new_tensor(levels),
            timestep_indices=level_of_row,
            token_tags=tags,
            position_ids=positions,
            video_indices=video_rows,
            audio_indices=audio_rows,
            text_indices=text_rows,
        )
        # We drop the image's rows, and spread each patch's values over its 2x2 latents again.
        grid = output.sample[0, image_tokens:].unflatten(0, (frames, height // patch[1], -1))
        planes = nn.functional.pixel_shuffle(grid.permute(0, 3, 1, 2), patch[1])
        return {
            "video": -planes.transpose(0, 1)[None].to(video.dtype),
            "audio": -output.audio_sample.view_as(audio).to(audio.dtype),
        }

    def tuning_target(
        self, velocity: Streams, level: float, predict_blank: Callable[[], Streams]
    ) -> Streams:
        """The weights have guidance distilled in, and the true velocity would train it out again.

        So the target is the true velocity, guided away from the prediction for a blank caption.
        """
        if (scale := self.target_guidance(level)) != 1:
            return flow.guided(predict_blank(), velocity, scale)
        if self.spec.training.distilled_guidance != 1 and distributed.get_world_size() > 1:
            predict_blank()  # Other ranks may have drawn a guided level, and all must keep in step.
        return velocity

    def target_guidance(self, level: float) -> float:
        return self.spec.training.distilled_guidance if level >= LEAST_GUIDED_LEVEL else 1

    def loss_weights(self, batch: Batch) -> Mapping[str, Tensor | float]:
        # `audio_mask` is 0 where the clip has no sound. Those rows are run, but have no loss.
        heard = batch.inputs["audio_mask"][:, None, :, None]
        return {
            "video": batch.inputs.get("mask", 1),
            "audio": self.spec.training.audio_weight * heard,
        }

    def student_schedulers(self, steps: int, shift: float) -> dict[str, Any]:
        shifts = {"scheduler": shift, "audio_scheduler": shift * AUDIO_SHIFT / VIDEO_SHIFT}
        return {name: MiniMaxH3Scheduler(shifts[name], stochastic_sampling=True) for name in shifts}

    def _is_given_image(self, batch: Batch) -> bool:
        return batch.from_image and batch.latents["video"].shape[2] > 1

    def _noisy_image(self, batch: Batch) -> Tensor:
        """Its noise is the same in every pass over a clip, as it is in every step of sampling."""
        image = batch.inputs["first_frame"]
        noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(batch.number))
        return torch.lerp(image, noise.to(image), IMAGE_LEVEL)

    def _text(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The text encoder's rows and their modalities. That encoder also reads a given image."""
        inputs = batch.inputs
        if not self._is_given_image(batch):
            return inputs["text"], torch.full(inputs["text"].shape[1:2], h3.MINIMAX_H3_TEXT_TAG)
        caption = inputs["picture_blank" if batch.caption_dropped else "picture_text"]
        tags = nn.functional.pad(
            inputs["picture_tags"][0].cpu(), (0, caption.shape[1]), value=h3.MINIMAX_H3_TEXT_TAG
        )
        return torch.cat([inputs["picture"], caption], 1), tags

    # The rest tells the loop about the model's data and its weights.

    def latents(self, clip: Tensors) -> Streams:
        return {"video": clip["video"], "audio": clip["audio"]}

    def latent_frames(self, frames: int) -> int:
        return 1 if frames == 1 else h3.video_latent_num_frames(frames, CHUNK_FRAMES, CHUNK_LATENTS)

    def blank_clip(self, shape: tuple[int, int, int], fps: float) -> Tensors:
        audio = torch.zeros(1, 2, _audio_latents(shape[0]), self.config["audio_in_channels"])
        return super().blank_clip(shape, fps) | {"audio": audio}

    def other_tokens(self, shape: Sequence[int]) -> int:
        # A given image has a row for each patch twice: once as latents, and once among the text.
        image = 2 * (shape[1] // 2) * (shape[2] // 2) if self.spec.training.image_share else 0
        return LONG_CAPTION_TOKENS + 2 * _audio_latents(shape[0]) + image

    def check_job(self) -> None:
        samples, reason = self.spec.samples, "since MiniMax-H3's weights have guidance distilled in"
        for scale in (samples.guidance, self.spec.distill.guidance):
            if scale != 1:
                raise UsageError(f"the guidance is {scale:g}; allowed: 1, {reason}")
        if samples.negative_prompt:
            raise UsageError(f"a negative prompt is given; allowed: none, {reason}")

    def check_data(self, manifest: Mapping[str, Any]) -> None:
        tensors = manifest.get("clip_tensors", [])
        has_sound = "audio" in tensors or VIDEO_SHAPE in tensors  # Prompts need none.
        found = manifest["channels"], manifest["text_dim"], has_sound
        if found != (self.config["in_channels"], self.config["text_dim"], True):
            raise UsageError("the data was not encoded for MiniMax-H3; prepare it with this model")
        if self.spec.training.image_share and "picture" not in tensors:
            raise UsageError(
                f"training.image_share is {self.spec.training.image_share:g}, but the data has no "
                "first frames; repeat its `dsv prepare` with --first-frames, and to resume a run "
                "on the new data, set checkpoint.allow_changed_inputs"
            )

    def load(self, folder: Path, dtype: torch.dtype) -> nn.Module:
        transformer = super().load(folder, dtype)
        keep_float32_layers(transformer)
        return transformer

    def shrink_frozen(self, transformer: nn.Module) -> None:
        tabulate_modulation(transformer)


def _audio_latents(latent_frames: int) -> int:
    """The length of each audio channel that goes with a video."""
    chunks = latent_frames // CHUNK_LATENTS
    frames = 1 if latent_frames == 1 else chunks * CHUNK_FRAMES + CHUNK_LATENTS
    return h3.audio_latent_num_frames(frames)
