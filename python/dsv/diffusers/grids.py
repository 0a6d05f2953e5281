"""Finds the video's tokens within a packed sequence, using only the tokens' positions."""

import torch
from torch import Tensor

from dsv.attention import Grid, TokenSequence


@torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
def find_video(positions: Tensor) -> TokenSequence:
    """Finds the larger regular grid at either end of `positions`, which is [tokens, (t, h, w)]."""
    positions, tokens = positions.cpu(), len(positions)
    first, last = (TokenSequence(_leading_grid(rows)) for rows in (positions, positions.flip(0)))
    if first.video_tokens > last.video_tokens:
        found = first._replace(after=tokens - first.video_tokens)
    else:
        found = last._replace(before=tokens - last.video_tokens)
    # If the grid is small, treat all tokens as one row. Tokens outside the grid would run dense.
    return found if 8 * found.video_tokens >= tokens else TokenSequence((1, 1, tokens))


@torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
def find_last_video(positions: Tensor, video_rows: Tensor) -> TokenSequence:
    """Finds the video to generate, which is in the last consecutive range of `video_rows`."""
    rows = video_rows.cpu().sort().values
    rows = rows[rows - torch.arange(len(rows), device="cpu") == rows[-1] + 1 - len(rows)]
    begin, end = int(rows[0]), int(rows[-1]) + 1
    found = find_video(positions[begin:end])
    return TokenSequence(found.grid, begin + found.before, len(positions) - end + found.after)


def _leading_grid(positions: Tensor) -> Grid:
    width = _count_leading((positions[:, :2] == positions[0, :2]).all(1))
    height = _count_leading(positions[:, 0] == positions[0, 0]) // width
    frames = positions[: len(positions) // (height * width) * height * width]
    frames = frames.unflatten(0, (-1, height * width))
    times = frames[:, :, 0]
    alike = (frames[:, :, 1:] == frames[0, :, 1:]).flatten(1).all(1) & (times == times[:, :1]).all(
        1
    )
    # Require monotonic time, so that a reference video of the same size is not counted as frames.
    moves = times[:, 0].diff().sign()
    return 1 + _count_leading(alike[1:] & (moves == moves[:1]) & (moves != 0)), height, width


def _count_leading(flags: Tensor) -> int:
    return int(flags.to(torch.int64).cumprod(0).sum())
