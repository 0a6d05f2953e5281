"""`recipe: causal` is teacher forcing: a model learns to denoise a chunk given the earlier ones.

One pass trains every chunk. It takes the clean clip and then a noisy copy, in which each chunk has
its own noise level and sees only itself and the clean chunks before it. The model can then generate
one chunk after another, keeping the finished chunks' keys in a cache.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

import dsv
from dsv.attention import Chunk
from dsv.errors import UsageError
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.families.wan import Wan
from dsv.recipes.objective import Losses, Objective
from dsv.v1.job_spec_pb2 import JobSpec

Velocity = Callable[[Tensor, float], Tensor]
"""The model's velocity for the current chunk of a rollout, given that chunk at a noise level."""


class CausalStudent(Objective):
    """What the objectives that train a causal Wan have in common."""

    # Teacher forcing passes the clip twice, and a rollout keeps a cache of about the same size.
    clip_copies = 2

    def __init__(self, *arguments: object) -> None:
        super().__init__(*arguments)  # type: ignore[arg-type]
        if not isinstance(self.family, Wan) or self.family.needs_image:
            raise UsageError(
                f"model.pretrained is {self.spec.model.pretrained}; allowed for a causal model: "
                "a Wan that generates video from text"
            )
        if self.spec.training.image_share or self.spec.samples.images:
            raise UsageError(
                "a causal model generates from text alone; leave out training.image_share and "
                "samples.images"
            )
        self.wan = self.family
        self.patch: Sequence[int] = self.wan.config["patch_size"]

    def sequence(self, video: Tensor, teacher_forcing: bool = False) -> dsv.TokenSequence:
        frames, rows, columns = (
            side // size for side, size in zip(video.shape[2:], self.patch, strict=True)
        )
        causal = self.spec.causal
        return dsv.TokenSequence(
            (frames, rows, columns),
            chunk_frames=causal.chunk_frames,
            window_frames=causal.window_frames or None,
            sink_frames=causal.sink_frames,
            teacher_forcing=teacher_forcing,
        )

    def predict(self, video: Tensor, levels: Tensor, text: Tensor, **causal: object) -> Tensor:
        with self.student.running() as transformer:
            velocity: Tensor = transformer(video, 1000 * levels, text, **causal).sample
        return velocity.to(video.dtype)

    def roll_out(
        self,
        batch: Batch,
        draws: Draws,
        denoise: Callable[[Velocity, Tensor], Tensor],
        guidance: float = 1,
    ) -> Streams:
        """Generates chunk after chunk. `denoise` turns one chunk's noise into a finished chunk."""
        # With guidance, both prompts go through the model as one batch, and share one cache.
        prompts = [batch] if guidance == 1 else [batch.with_caption(self.negative), batch]
        text = torch.cat([self.wan.text(prompt) for prompt in prompts])

        def velocity_of(chunk: Chunk) -> Velocity:
            def velocity(noisy: Tensor, level: float) -> Tensor:
                video = torch.cat([noisy] * len(prompts))
                both = self.predict(video, video.new_full([len(video)], level), text, cache=chunk)
                unwanted, wanted = both[: len(noisy)], both[-len(noisy) :]
                return wanted if guidance == 1 else torch.lerp(unwanted, wanted, guidance)

            return velocity

        noise, finished = draws.noise_like(batch.latents)["video"], []
        for chunk in dsv.KeyCache(self.sequence(noise)):
            first, end = (
                self.patch[0] * frame for frame in (chunk.frames.start, chunk.frames.stop)
            )
            finished.append(denoise(velocity_of(chunk), noise[:, :, first:end]))
            if not chunk.is_last:
                # Later chunks see the keys of a chunk's last pass, which must be a clean one.
                with torch.no_grad():
                    velocity_of(chunk)(finished[-1], 0)
        return {"video": torch.cat(finished, 2)}


class Causal(CausalStudent):
    @classmethod
    def defaults(cls, spec: JobSpec) -> dict[str, object]:
        return {"causal.chunk_frames": 3}

    def loss(self, batch: Batch, draws: Draws) -> Losses:
        clean, shift = batch.latents["video"], self.wan.shift(batch)
        sequence = self.sequence(clean, teacher_forcing=True)
        of_frames = []
        for frames in sequence.chunks(sequence.grid[0]):
            level = flow.training_level(self.spec.training, draws.quantile(), shift)
            of_frames += [level] * len(frames)
        noise = draws.noise_like(batch.latents)["video"]
        levels = clean.new_tensor([of_frames])
        noisy = torch.lerp(clean, noise, levels.repeat_interleave(self.patch[0]).view(-1, 1, 1))

        both = torch.cat([clean, noisy], 2)
        output = self.predict(both, levels, self.wan.text(batch), sequence=sequence)
        # The clean copy has no loss of its own, but gradients pass through its keys and values.
        prediction = output[:, :, clean.shape[2] :]
        weights = self.wan.loss_weights(batch)["video"]
        return {"video_loss": flow.squared_error(prediction, noise - clean, weights)}

    def generate(self, batch: Batch, draws: Draws) -> Streams:
        return self.roll_out(batch, draws, self.denoise, self.spec.samples.guidance)

    def denoise(self, velocity: Velocity, noisy: Tensor) -> Tensor:
        """Takes Euler steps from one chunk's noise to the finished chunk."""
        shift = self.spec.samples.shift or self.spec.training.timestep_shift
        levels = flow.even_levels(self.spec.samples.denoising_steps, shift)
        for level, following in itertools.pairwise([*levels, 0]):
            noisy = noisy + (following - level) * velocity(noisy, level)
        return noisy
