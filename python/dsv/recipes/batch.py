"""What a loss is computed from: one clip, and the random numbers that go with it."""

import dataclasses
import random
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

Tensors = dict[str, Tensor]
Streams = dict[str, Tensor]
"""What a model denoises: "video", [1, channels, frames, height, width], and perhaps "audio"."""


@dataclass(frozen=True)
class Batch:
    """One clip. Every tensor is on the model's device, and has a first dimension of 1.

    A step's clips pass through the model one at a time, so they may differ in any size.
    """

    latents: Streams
    """The clean clip. Where a clip is to be generated, these only give its shapes."""
    inputs: Tensors
    """The clip's other tensors and its caption's, by the names that `dsv prepare` gives them.

    `text` is always there, and is not padded. Of several captions, one has been chosen.
    """
    empty_caption: Tensors
    fps: float
    from_image: bool = False
    """Whether the model is given the clip's first frame, as `training.image_share` asks."""
    caption_dropped: bool = False
    """Whether `training.caption_dropout` has put the empty caption in `inputs`."""
    number: int = 0
    """How many clips the run had drawn before this one. It seeds the clip's noise."""

    def with_caption(self, caption: Tensors) -> Self:
        return dataclasses.replace(self, inputs=self.inputs | caption)


class Draws:
    """The random numbers of one loss on one clip.

    They follow from the seeds alone, so neither the number of ranks nor a restart changes them.
    """

    def __init__(
        self, clip_seed: object, step_seed: object = 0, quantile: float | None = None
    ) -> None:
        self._own = random.Random(repr(clip_seed))
        self._shared = random.Random(repr(step_seed))
        self._quantile = quantile

    def quantile(self) -> float:
        """A uniform number from 0 to 1 that chooses a noise level. Validation fixes it."""
        return self._own.random() if self._quantile is None else self._quantile

    def noise_like(self, streams: Streams) -> Streams:
        """The noise is drawn on the CPU, so that it is the same on every kind of device.

        It is copied from pinned memory, so the host need not wait for the GPU's queued work.
        """
        generator = torch.Generator().manual_seed(self._own.getrandbits(63))
        noise = {}
        for name, tensor in streams.items():
            on_host = torch.randn(tensor.shape, generator=generator, pin_memory=tensor.is_cuda)
            noise[name] = on_host.to(tensor, non_blocking=True)
        return noise

    def shared_choice(self, count: int) -> int:
        """A number below `count` that is the same for all of a step's clips.

        Use it for whatever decides how many passes a loss makes. FSDP gathers weights in every
        pass, so all ranks must make the same number of them.
        """
        return self._shared.randrange(count)
