"""`recipe: distill` is DMD2: a student learns to do in a few steps what a teacher does in many.

A critic learns to denoise the student's clips, as the frozen teacher denoises real ones. Where the
two disagree about a noisy copy of a student's clip, that clip is moved towards the teacher's view.
The method is from Yin et al., "Improved Distribution Matching Distillation for Fast Image
Synthesis" (2024), without its adversarial loss. It uses a clip's caption and size, and its first
frame if the model takes one.
"""

import itertools

import torch

import dsv
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.objective import Losses, Objective, Update
from dsv.v1.job_spec_pb2 import JobSpec


class Distill(Objective):
    trained = ("student", "critic")
    frozen = ("teacher",)
    # The loss is measured against a critic that is itself learning, so it may rise in a good run.
    lower_is_better = False
    watched_term = "critic_loss"
    needs_clips = False

    @classmethod
    def defaults(cls, spec: JobSpec) -> dict[str, object]:
        return {
            "distill.student_steps": 4,
            "distill.critic_updates": 5,
            "training.caption_dropout": 0,
            "training.min_timestep": 0.02,
            "training.max_timestep": 0.98,
            "optimizer.learning_rate": 2e-5 if spec.lora.rank else 2e-6,
            "optimizer.final_rate_ratio": 1,
            "optimizer.beta1": 0,
            "optimizer.beta2": 0.999,
        }

    @classmethod
    def trains_with_negative_prompt(cls, spec: JobSpec) -> bool:
        return spec.distill.guidance != 1

    def updates(self) -> list[Update]:
        rate, settings = self.spec.optimizer.learning_rate, self.spec.distill
        student = Update(self.student, self.loss, rate)
        critic = Update(
            self.models["critic"], self.critic_loss, settings.critic_learning_rate or rate
        )
        return [student] + [critic] * settings.critic_updates

    def loss(self, batch: Batch, draws: Draws) -> Losses:
        clip = self._student_clip(batch, draws)
        with torch.no_grad():
            level = self._random_level(batch, draws)
            noisy = self.family.add_noise(clip, draws.noise_like(clip), level)
            real, fake = self.estimates(noisy, level, batch)
        terms = []
        for name, generated in clip.items():
            within_clip = tuple(range(1, generated.dim()))
            scale = (generated.detach() - real[name]).abs().mean(within_clip, keepdim=True)
            gradient = (fake[name] - real[name]) / scale
            # This term's derivative with respect to the clip is `gradient`, over the clip's size.
            terms.append(flow.squared_error(generated, generated.detach() - gradient) / 2)
        return {"student_loss": torch.stack(terms).sum()}

    def estimates(self, noisy: Streams, level: float, batch: Batch) -> tuple[Streams, Streams]:
        """The clean clip as the teacher estimates it, and as the critic does."""
        teacher, critic = self.models["teacher"], self.models["critic"]
        # The student learns from the small difference between these passes. If each selected its
        # own keys, the difference between the selections would drown it.
        with dsv.paired():
            guidance = self.spec.distill.guidance
            real = teacher.guided_velocity(noisy, level, batch, self.negative, guidance)
            fake = critic.velocity(noisy, level, batch)
        return self.family.advance(noisy, real, level), self.family.advance(noisy, fake, level)

    def critic_loss(self, batch: Batch, draws: Draws) -> Losses:
        """Flow matching on a new clip of the student's."""
        with torch.no_grad():
            clip = self._student_clip(batch, draws)
        level, noise = self._random_level(batch, draws), draws.noise_like(clip)
        noisy = self.family.add_noise(clip, noise, level)
        prediction = self.models["critic"].velocity(noisy, level, batch)
        target = flow.velocity_between(clip, noise)
        terms = [flow.squared_error(prediction[name], target[name]) for name in clip]
        return {"critic_loss": torch.stack(terms).sum()}

    def generate(self, batch: Batch, draws: Draws) -> Streams:
        return self.rollout(batch, draws, self.student_levels())

    def rollout(self, batch: Batch, draws: Draws, levels: list[float]) -> Streams:
        """Runs the student from noise through `levels`. Only its last pass has gradients."""
        noisy = draws.noise_like(batch.latents)
        with torch.no_grad():
            for level, following in itertools.pairwise(levels):
                clean = self.student.clean_estimate(noisy, level, batch)
                noisy = self.family.add_noise(clean, draws.noise_like(clean), following)
        return self.student.clean_estimate(noisy, levels[-1], batch)

    def student_levels(self) -> list[float]:
        return flow.even_levels(self.spec.distill.student_steps, self.spec.training.timestep_shift)

    def _student_clip(self, batch: Batch, draws: Draws) -> Streams:
        """The rollout stops at a random step, so that each of the student's steps is trained."""
        levels = self.student_levels()
        return self.rollout(batch, draws, levels[: 1 + draws.shared_choice(len(levels))])

    def _random_level(self, batch: Batch, draws: Draws) -> float:
        return flow.training_level(self.spec.training, draws.quantile(), self.family.shift(batch))
