"""What the loop must know about a kind of model. Each file in `families/` describes one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch import Tensor, nn

from dsv.encoders.model_folder import ModelFolder
from dsv.errors import UsageError
from dsv.recipes import flow
from dsv.recipes.batch import Batch, Streams, Tensors
from dsv.v1.checkpoint_pb2 import DataSummary
from dsv.v1.job_spec_pb2 import JobSpec


class Family(ABC):
    """A subclass must give the two class attributes and `predict`. The rest suits most models.

    A `level` is always the video's noise level. `noise_levels` gives the other streams' from it.
    """

    transformer_class: ClassVar[Any]
    lora_layers: ClassVar[Mapping[str, tuple[str, ...]]]
    """The groups that `lora.layers` may name, each with its linear layers' names in a block."""

    def __init__(self, spec: JobSpec, config: Mapping[str, Any], data: DataSummary) -> None:
        """`config` is the transformer's. `spec` gets its defaults only after this call."""
        self.spec = spec
        self.config = config
        self.data = data

    def defaults(self) -> dict[str, object]:
        """This model's values for the job keys that a job leaves out, by their full names.

        A job may set `training.image_share`, `training.audio_weight` or
        `training.distilled_guidance` only if that key is among them.
        """
        return {}

    def check_job(self) -> None:  # noqa: B027 (it is optional)
        """Raises UsageError if `spec`, with its defaults, asks for what the model cannot do."""

    def check_data(self, manifest: Mapping[str, Any]) -> None:  # noqa: B027 (it is optional)
        """Raises UsageError if the prepared folder with this manifest does not suit the model."""

    def chosen_layers(self) -> list[str]:
        """The layers that `lora.layers` names, each by its group or by the end of its name."""
        known = [layer for group in self.lora_layers.values() for layer in group]
        chosen: list[str] = []
        for item in self.spec.lora.layers or self.lora_layers:
            named = [layer for layer in known if f".{layer}".endswith(f".{item}")]
            if item not in self.lora_layers and not named:
                allowed = ", ".join([*self.lora_layers, *known])
                raise UsageError(f"lora.layers has {item!r}; allowed for this model: {allowed}")
            chosen += self.lora_layers.get(item, named)
        return chosen

    def load(self, folder: Path, dtype: torch.dtype) -> nn.Module:
        """Reads the transformer as diffusers stores it, on the CPU."""
        transformer: nn.Module = ModelFolder(str(folder.parent)).load_network(
            folder.name, self.transformer_class, torch_dtype=dtype
        )
        return transformer

    def shrink_frozen(self, transformer: nn.Module) -> None:  # noqa: B027 (it is optional)
        """Makes a transformer smaller, in any way that relies on its weights staying frozen."""

    @property
    def needs_image(self) -> bool:
        """Whether the model cannot generate a video from text alone."""
        return False

    def latents(self, clip: Tensors) -> Streams:
        """Picks the streams to denoise from the tensors of a prepared clip."""
        return {"video": clip["video"]}

    def latent_frames(self, frames: int) -> int:
        """The number of latent frames in a video of `frames` frames."""
        return (frames - 1) // self.data.stride[0] + 1

    def blank_clip(self, shape: tuple[int, int, int], fps: float) -> Tensors:
        """Stands in for a prepared clip of these latent frames, rows and columns, to sample."""
        channels = self.config.get("out_channels") or self.config["in_channels"]
        return {"video": torch.zeros(1, channels, *shape)}

    def other_tokens(self, shape: Sequence[int]) -> int:
        """About how many tokens pass through the blocks beside the video's, for planning memory."""
        return 0

    def shift(self, batch: Batch) -> float:
        """The timestep shift with which this clip is trained."""
        return self.spec.training.timestep_shift

    def noise_levels(self, level: float) -> dict[str, float]:
        """The level of each stream while the video is at `level`."""
        return {"video": level}

    @abstractmethod
    def predict(
        self, transformer: nn.Module, noisy: Streams, level: float, batch: Batch
    ) -> Streams:
        """Runs the transformer, and returns each stream's velocity, in the dtype of `noisy`.

        For frames that the model is given, return (noisy - given) / level. That velocity leads
        every sampler to those frames, so no objective needs to know of them.
        """

    def tuning_target(
        self, velocity: Streams, level: float, predict_blank: Callable[[], Streams]
    ) -> Streams:
        """What tuning teaches the model to predict, given the true velocity.

        `predict_blank` runs the model under the empty caption, without gradients. All ranks must
        make the same passes, so call it for every clip or for none if there are several ranks.
        """
        return velocity

    def target_guidance(self, level: float) -> float:
        """The scale of the guidance that `tuning_target` applies at this level."""
        return 1

    def loss_weights(self, batch: Batch) -> Mapping[str, Tensor | float]:
        """The factor on each stream's squared errors in tuning."""
        return {"video": batch.inputs.get("mask", 1)}

    def sampling_levels(self, steps: int, shift: float) -> list[float]:
        """The levels at which the sampler runs the model, from pure noise downwards."""
        return flow.even_levels(steps, shift)

    def student_schedulers(self, steps: int, shift: float) -> dict[str, Any]:
        """The schedulers with which diffusers takes a distilled student's steps.

        The keys are their names in the model's pipeline.
        """
        return {"scheduler": FlowMatchEulerDiscreteScheduler(shift=shift, stochastic_sampling=True)}

    def guided(self, unconditional: Streams, conditional: Streams, scale: float) -> Streams:
        """Applies classifier-free guidance, given the video's scale."""
        return flow.guided(unconditional, conditional, scale)

    def add_noise(self, clean: Streams, noise: Streams, level: float) -> Streams:
        levels = self.noise_levels(level)
        return {name: torch.lerp(clean[name], noise[name], levels[name]) for name in clean}

    def advance(self, noisy: Streams, velocity: Streams, level: float, to: float = 0) -> Streams:
        """Takes an Euler step from `level`. A step to 0 gives the estimate of the clean clip."""
        start, end = self.noise_levels(level), self.noise_levels(to)
        return {name: noisy[name] + (end[name] - start[name]) * velocity[name] for name in noisy}
