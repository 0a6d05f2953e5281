"""`recipe: tune` is flow matching: the model learns the velocity from a clip to its noise."""

import dataclasses
import itertools

import torch
from torch import Tensor

import dsv
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.objective import Losses, Objective


class Tune(Objective):
    def loss(self, batch: Batch, draws: Draws) -> Losses:
        family = self.family
        level = flow.training_level(self.spec.training, draws.quantile(), family.shift(batch))
        noise = draws.noise_like(batch.latents)
        noisy = family.add_noise(batch.latents, noise, level)

        def predict_blank() -> Streams:
            blank = dataclasses.replace(
                batch.with_caption(batch.empty_caption), caption_dropped=True
            )
            # The passes are not paired, so that the trained pass selects keys for its own caption.
            with torch.no_grad():
                return self.student.velocity(noisy, level, blank)

        velocity = flow.velocity_between(batch.latents, noise)
        target = family.tuning_target(velocity, level, predict_blank)
        prediction = self.student.velocity(noisy, level, batch)
        weights = family.loss_weights(batch)
        losses = {
            f"{name}_loss": flow.squared_error(prediction[name], target[name], weights[name])
            for name in prediction
        }
        # Guidance in the target multiplies the loss by the square of its scale, but only at some
        # levels. The service would take those jumps for divergence, so the report leaves them out.
        factor = family.target_guidance(level) ** -2
        return {name: _with_value(loss, factor * loss) for name, loss in losses.items()}

    def generate(self, batch: Batch, draws: Draws) -> Streams:
        """Takes Euler steps, with classifier-free guidance."""
        samples = self.spec.samples
        shift = samples.shift or self.family.shift(batch)
        noisy = draws.noise_like(batch.latents)
        levels = self.family.sampling_levels(samples.denoising_steps, shift)
        for level, following in itertools.pairwise([*levels, 0]):
            with dsv.paired():
                velocity = self.student.guided_velocity(
                    noisy, level, batch, self.negative, samples.guidance
                )
            noisy = self.family.advance(noisy, velocity, level, following)
        return noisy


def _with_value(loss: Tensor, value: Tensor) -> Tensor:
    """A tensor that equals `value`, and has the gradient of `loss`."""
    return value.detach() + (loss - loss.detach())
