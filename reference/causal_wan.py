"""A causal Wan written plainly: diffusers' model, with a boolean mask over all pairs of tokens."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Chunks(NamedTuple):
    """A chunk sees itself, the `window` frames before it, and the first `sink` frames."""

    size: int
    window: int = 10**6
    sink: int = 0

    def sees(self, frame: int, clean: bool, other: int, other_clean: bool) -> bool:
        start = frame - frame % self.size
        if other >= start:
            return other < start + self.size and other_clean == clean
        return other_clean and (other >= start - self.window or other < self.sink)


def causal_pass(
    model: nn.Module, video: Tensor, timesteps: Tensor, text: Tensor, chunks: Chunks
) -> Tensor:
    """A block-causal pass over one copy of the clip. `timesteps` is [batch, frames]."""
    frames = [(frame, True) for frame in range(video.shape[2])]
    return _masked_pass(model, video, timesteps, text, frames, chunks)


def teacher_forced_pass(
    model: nn.Module, clean: Tensor, noisy: Tensor, timesteps: Tensor, text: Tensor, chunks: Chunks
) -> Tensor:
    """The prediction for each noisy chunk, given the clean chunks before it."""
    count = clean.shape[2]
    frames = [(frame, is_clean) for is_clean in (True, False) for frame in range(count)]
    video, timesteps = torch.cat([clean, noisy], 2), torch.cat([0 * timesteps, timesteps], 1)
    return _masked_pass(model, video, timesteps, text, frames, chunks)[:, :, count:]


def next_chunk_pass(
    model: nn.Module, earlier: Tensor, noisy: Tensor, timestep: float, text: Tensor, chunks: Chunks
) -> Tensor:
    """Predicts the next chunk. It recomputes the earlier frames' keys, without their gradients."""
    known, video = earlier.shape[2], torch.cat([earlier, noisy], 2)
    timesteps = video.new_full((len(video), video.shape[2]), timestep)
    timesteps[:, :known] = 0

    def detach_earlier(_layer: nn.Module, _inputs: object, rows: Tensor) -> Tensor:
        tokens = rows.shape[1] // video.shape[2] * known
        return torch.cat([rows[:, :tokens].detach(), rows[:, tokens:]], 1)

    with contextlib.ExitStack() as hooks:
        for name, layer in model.named_modules():
            if name.endswith(("attn1.norm_k", "attn1.to_v")):
                hooks.enter_context(layer.register_forward_hook(detach_earlier))
        return causal_pass(model, video, timesteps, text, chunks)[:, :, known:]


def _masked_pass(
    model: Any,  # noqa: ANN401 (diffusers' layers have no types)
    video: Tensor,
    timesteps: Tensor,
    text: Tensor,
    frames: Sequence[tuple[int, bool]],
    chunks: Chunks,
) -> Tensor:
    """`frames` gives each frame's position in time, and whether later chunks may see it."""
    _, rows, columns = model.config.patch_size
    tokens = (video.shape[3] // rows) * (video.shape[4] // columns)
    mask = torch.tensor([[chunks.sees(*query, *key) for key in frames] for query in frames])
    mask = mask.repeat_interleave(tokens, 0).repeat_interleave(tokens, 1).to(video.device)
    positions = [position for position, _ in frames]

    def place(_rope: nn.Module, _inputs: object, tables: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(each.unflatten(1, (-1, tokens))[:, positions].flatten(1, 2) for each in tables)

    def give_mask(_layer: nn.Module, inputs: tuple[object, ...]) -> tuple[object, ...]:
        return inputs[0], None, mask, inputs[3]

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.rope.register_forward_hook(place))
        for block in model.blocks:
            hooks.enter_context(block.attn1.register_forward_pre_hook(give_mask))
        output: Tensor = model(video, timesteps.repeat_interleave(tokens, 1), text).sample
    return output
