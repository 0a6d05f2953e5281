"""The description of a clip that a model's forward pass hands to its attention layers.

DSV's order is an order of the video's tokens in which neighbours in space and time are adjacent.
"""

import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dsv.attention import Chunk, Grid, TokenSequence


class Split(NamedTuple):
    """How a context-parallel group divides a model's main stream of tokens among its ranks.

    Some models keep text or other global tokens in a second stream. Every rank computes all of it.
    """

    rank: int
    counts: tuple[int, ...]
    tokens: Tensor
    """The indices of this rank's tokens. A rank with none gets one dummy token, a stand-in."""
    joined: Tensor
    unjoined: Tensor
    by_frame: tuple[int, ...]
    """How many of `tokens` lie in each frame, if the stream is the video alone."""
    second_counts: tuple[int, ...]
    """How many tokens of the second stream each rank passes to attention."""

    def take(self, tensor: Tensor, dim: int) -> Tensor:
        """Returns this rank's tokens. A tensor that is already split or broadcast is unchanged."""
        if tensor.shape[dim] != self.joined.shape[0]:
            return tensor
        return tensor.index_select(dim, self.tokens)

    def without_stand_in(self, tensor: Tensor, dim: int) -> Tensor:
        return tensor.narrow(dim, 0, self.counts[self.rank])


class Clip(NamedTuple):
    sequence: TokenSequence
    noise_level: Tensor
    fingerprints: Tensor | None
    split: Split | None
    in_token_order: bool
    """Whether the video's tokens were put in DSV's order before the first block."""
    cache: Chunk | None


class Tagged(NamedTuple):
    """An argument of a block, with the clip that it belongs to.

    Activation checkpointing reruns a block after other clips' passes, so a global would not do.
    """

    value: Any
    clip: Clip


class _Running(threading.local):
    """The current forward pass. Layers outside the blocks read this, as they get no `Tagged`."""

    def __init__(self) -> None:
        self.clip: Clip | None = None
        self.model: Any = None
        self.declared_level: Tensor | None = None


running = _Running()


def stacked_grid(sequence: TokenSequence) -> Grid:
    """The grid of the model's input, which under teacher forcing holds both copies of the clip."""
    frames, height, width = sequence.grid
    return sequence.copies * frames, height, width


def highest_noise_level(timestep: Tensor) -> Tensor:
    """Returns each clip's largest timestep, which ignores its cleaner conditioning frames."""
    levels = torch.as_tensor(timestep).float()
    return levels.flatten(1).amax(1) if levels.dim() > 1 else levels


def argument_names(module: nn.Module) -> list[str]:
    """The names of the arguments that `forward` takes by position."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [entry.name for entry in parameters if entry.kind is entry.POSITIONAL_OR_KEYWORD]
