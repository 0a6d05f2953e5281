"""Attention for code that calls FlashAttention on a padded batch, such as the official Wan code."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from dsv.attention.key_cache import Chunk
from dsv.attention.module import BlockAttention
from dsv.attention.sequence import TokenSequence, as_sequence

Levels = Tensor | Sequence[float] | Sequence[Sequence[float]] | float


@torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
def padded_attention(
    attention: BlockAttention,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid_sizes: Tensor | Sequence[Sequence[int]],
    *,
    k_lens: Tensor | Sequence[int] | None = None,
    sequence: TokenSequence | None = None,
    cache: Chunk | None = None,
    window_size: Sequence[int] = (-1, -1),
    causal: bool = False,
    softmax_scale: float | None = None,
    noise_level: Levels | None = None,
    training: bool | None = None,
) -> Tensor:
    """Takes and returns [batch, tokens, heads, head_dim], with padding after each clip's video.

    `grid_sizes` gives each clip's frames, height and width in tokens, and `k_lens` gives each
    clip's number of tokens without padding. Clips may differ in size. No query attends to padding,
    and the output there is zero. If `noise_level` has a level for each chunk or frame, pad it to
    the longest clip. The other arguments are the same as in `BlockAttention`.

    For causal attention, pass `sequence`. Its mask is applied to each clip at that clip's own size.
    Under teacher forcing, the padding follows both the clean and the noisy copy, and `k_lens`
    counts both. To generate chunk by chunk, pass a `KeyCache`'s current chunk as `cache`. Every
    clip must then have that chunk's grid.
    """
    if causal:
        raise ValueError(
            "causal is True, which masks token by token; give a sequence with chunk_frames instead"
        )
    if tuple(window_size) != (-1, -1):
        raise ValueError(f"window_size is {tuple(window_size)}; sparse attention allows (-1, -1)")
    if q.dim() != 4 or k.shape != v.shape or k.shape[:2] != q.shape[:2]:
        raise ValueError(
            f"q, k and v are {[tuple(rows.shape) for rows in (q, k, v)]}; each must be "
            "[batch, tokens, heads, head_dim], with the same tokens. A key cache must be a "
            "dsv.KeyCache"
        )
    clips, tokens = q.shape[:2]
    # Wan's code leaves q and k in float32 after RoPE, and casts them to v's dtype for attention.
    dtype = torch.bfloat16 if v.is_cuda and v.dtype == torch.float32 else v.dtype
    if cache is not None and sequence is not None:
        raise ValueError("give sequence or cache, not both; the cache has its own sequence")
    sequences = _sequences_of_clips(sequence, grid_sizes, clips)
    _check_lengths(sequences, k_lens, tokens)
    if cache is not None and len(set(sequences)) > 1:
        raise ValueError(f"grid_sizes is {grid_sizes}; with a cache each must be {cache.grid}")

    levels = None if noise_level is None else _levels_of_frames(noise_level, sequences)
    outputs, first = [], 0
    for own, alike in itertools.groupby(sequences):
        run, length = slice(first, first := first + len(list(alike))), _length(own)
        query, key, value = (rows[run, :length].to(dtype).transpose(1, 2) for rows in (q, k, v))
        output = attention(
            query,
            key,
            value,
            own,
            cache=cache,
            scale=softmax_scale,
            noise_level=None if levels is None else levels[run, :, : own.grid[0]].flatten(1),
            training=training,
        ).transpose(1, 2)
        outputs.append(pad(output, (0, 0, 0, 0, 0, tokens - length)) if tokens > length else output)
    return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).to(q.dtype)


def _levels_of_frames(given: Levels, sequences: list[TokenSequence]) -> Tensor:
    """Returns noise levels as [batch, copies of the clip, frames of the longest clip]."""
    levels, clips = torch.as_tensor(given), len(sequences)
    if levels.dim() > 0 and len(levels) not in (1, clips):
        raise ValueError(f"noise_level is {tuple(levels.shape)}; the batch has {clips} clips")
    longest = max(sequences, key=lambda sequence: sequence.grid[0])
    shape = longest.copies, longest.grid[0]
    levels = longest.noise_of_frames(levels, clips).expand(clips, math.prod(shape))
    return torch.unflatten(levels, 1, shape)


def _length(sequence: TokenSequence) -> int:
    return sequence.video_tokens + sequence.global_tokens


def _sequences_of_clips(
    sequence: TokenSequence | None, grid_sizes: Tensor | Sequence[Sequence[int]], clips: int
) -> list[TokenSequence]:
    sizes = torch.as_tensor(grid_sizes)
    if sizes.shape != (clips, 3):
        raise ValueError(
            f"grid_sizes is {tuple(sizes.shape)}; it must be [batch, (frames, height, width)] = "
            f"{(clips, 3)}"
        )
    grids = sizes.tolist()
    if sequence is None:
        return [as_sequence(grid) for grid in grids]
    if not isinstance(sequence, TokenSequence):
        raise TypeError(
            f"sequence is a {type(sequence).__name__}; it must be a dsv.TokenSequence that "
            "describes the mask"
        )
    if len(sequence.more_grids) > 0:
        raise ValueError(
            f"sequence is {sequence}, but a padded batch has one clip in each row; for packed "
            "clips, call the block's attention directly"
        )
    return [as_sequence(sequence._replace(grid=grid)) for grid in grids]


def _check_lengths(
    sequences: list[TokenSequence], k_lens: Tensor | Sequence[int] | None, tokens: int
) -> None:
    video = [_length(sequence) for sequence in sequences]
    if max(video) > tokens:
        both = ", with teacher forcing's two copies" if sequences[0].teacher_forcing else ""
        raise ValueError(f"grid_sizes gives clips of {video} tokens{both}, but q has only {tokens}")
    lengths = [tokens] * len(video) if k_lens is None else torch.as_tensor(k_lens).tolist()
    # Under teacher forcing, some code counts only one copy of the clip in k_lens. That is accepted
    # only without padding, since the padding might otherwise lie between the two copies.
    counts_one_copy = lengths == [math.prod(sequence.grid) for sequence in sequences]
    if lengths != video and not (counts_one_copy and min(video) == tokens):
        raise ValueError(
            f"k_lens is {None if k_lens is None else lengths}, but the videos have {video} of the "
            f"{tokens} tokens; k_lens must hide the padding after each video and nothing else. For "
            "other tokens beside the video, call the block's attention with a dsv.TokenSequence"
        )
