"""Makes diffusers' Wan embed one timestep per frame instead of one per token.

A Wan block takes six modulation vectors for each timestep, which shift, scale and gate its tokens.
With a timestep per token, these vectors and their gradients are six times the size of the block's
input, even under context parallelism. We keep one set per frame until the block uses them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dsv.diffusers.clip import Clip, Split, running


def by_frame(timestep: Tensor, clip: Clip) -> Tensor:
    """Reduces a causal pass's per-token timesteps to one per frame, where that is possible.

    DSV's token order interleaves a chunk's frames, so those frames must share one timestep.
    """
    sequence = clip.sequence
    # `in_token_order` implies that the blocks run no user code, which might read the timesteps.
    is_ours = sequence.is_masked and clip.in_token_order and not timestep.requires_grad
    if not is_ours or timestep.shape[1:] != (sequence.video_tokens,):
        return timestep
    runs = torch.unflatten(timestep, 1, (-1, sequence.grid[1] * sequence.grid[2]))
    return runs[:, :, 0] if runs.eq(runs[:, :, :1]).all() else timestep


def for_each_token(of_frames: Tensor, tokens: int) -> Tensor:
    """Repeats each frame's values for its tokens. Under torch.compile, this makes no copy."""
    batch, frames, *others = of_frames.shape
    return of_frames.unsqueeze(2).expand(batch, frames, tokens // frames, *others).flatten(1, 2)


def share_of_rank(modulation: Tensor, split: Split) -> Tensor:
    """Takes the vectors of each frame or of each token, and returns those of this rank's tokens."""
    repeats = len(split.joined) // modulation.shape[1]
    if repeats == 1:
        return split.take(modulation, 1)
    # A frame's gradient is a sum over its tokens, which would lose too much in 16 bits.
    return modulation.float().index_select(1, split.tokens // repeats)


def after_embedding(_embedder: nn.Module, _args: object, output: tuple[Any, ...]) -> object:
    """A forward hook that expands the timestep embedding per token, for the model's last layer."""
    if running.clip is None or not running.clip.sequence.is_masked or output[0].dim() < 3:
        return None
    return for_each_token(output[0], running.clip.sequence.video_tokens), *output[1:]


def before_block(_block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A forward pre-hook that wraps a block's per-frame modulation, args[2], in `_Modulation`."""
    if len(args) < 3 or args[2].dim() < 4 or args[2].shape[1] in (1, args[0].shape[1]):
        return None
    return *args[:2], _Modulation(args[2], args[0].shape[1]), *args[3:]


class _Modulation:
    """A lazy [batch, tokens, 6, width] tensor. It supports what a block does: add, then chunk."""

    ndim = 4

    def __init__(self, of_frames: Tensor, tokens: int) -> None:
        self.of_frames = of_frames
        self.tokens = tokens

    def float(self) -> "_Modulation":
        return _Modulation(self.of_frames.float(), self.tokens)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[Any, ...],
        kwargs: object = None,
    ) -> "_Modulation":
        table, own = args
        return _Modulation(func(table, own.of_frames.to(table.device)), own.tokens)

    def chunk(self, chunks: int, dim: int) -> list[Tensor]:
        return [for_each_token(part, self.tokens) for part in self.of_frames.chunk(chunks, dim)]
