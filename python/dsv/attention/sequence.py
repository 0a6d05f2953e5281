"""Describes a sequence's tokens, and which keys each of its queries may see."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple

import torch
from torch import Tensor

Grid = tuple[int, int, int]
"""A clip's size in tokens: frames, height and width."""


class TokenSequence(NamedTuple):
    """Describes a video's tokens, in row-major order, and any global tokens around them.

    Global tokens are other tokens that every query sees, such as text, audio or a reference image.
    `before` and `after` count them on each side of the video. Their own queries see every key. But
    if the video is causal or packed, global tokens see only one another, since they would otherwise
    leak later frames, or other clips, into the next block.
    """

    grid: Grid
    before: int = 0
    after: int = 0
    chunk_frames: int | Sequence[int] | None = None
    """Makes attention causal between chunks of this number of frames, and full within each.

    A list gives chunks of unequal sizes, and its last number repeats: (1, 4) means 1, 4, 4 and so
    on. A clip's last chunk may be shorter.
    """
    window_frames: int | None = None
    """If set, a chunk sees only itself, this number of earlier frames, and the `sink_frames`."""
    sink_frames: int = 0
    """The number of frames at the start of the clip that stay visible outside the window."""
    teacher_forcing: bool = False
    """Whether the sequence holds two copies of the clip: a clean one, and then a noisy one.

    `grid` is the size of one copy. Each chunk sees itself and the clean copy's earlier frames.
    """
    more_grids: Sequence[Grid] = ()
    """The clips that are packed after the first one; see `packed`."""

    @staticmethod
    def packed(grids: Sequence[Sequence[int]], **options: Any) -> "TokenSequence":  # noqa: ANN401 (the fields above)
        """Packs clips end to end, each seeing only itself. `options` sets the other fields."""
        if len(grids) == 0:
            raise ValueError("grids is empty; a packed sequence needs at least one clip")
        first, *others = [_checked_grid(grid) for grid in grids]
        return as_sequence(TokenSequence(first, more_grids=others, **options))

    @property
    def grids(self) -> list[Grid]:
        return [self.grid, *self.more_grids]

    @property
    def copies(self) -> int:
        return 2 if self.teacher_forcing else 1

    @property
    def video_tokens(self) -> int:
        return self.copies * sum([frames * height * width for frames, height, width in self.grids])

    @property
    def global_tokens(self) -> int:
        return self.before + self.after

    @property
    def is_masked(self) -> bool:
        """Whether the video is causal or packed."""
        return self.chunk_frames is not None or len(self.more_grids) > 0

    def chunks(self, frames: int) -> list[range]:
        """Returns the frame range of each chunk, for a clip of `frames` frames."""
        sizes, begin = _as_tuple(self.chunk_frames) or (frames,), 0
        chunks: list[range] = []
        while begin < frames:
            chunks.append(
                range(begin, min(frames, begin + sizes[min(len(chunks), len(sizes) - 1)]))
            )
            begin = chunks[-1].stop
        return chunks

    def frame_mask(self) -> Tensor:
        """Returns a bool [frames + 1, frames + 1] mask, true where the row sees the column.

        The frames are those of every clip and copy. The last row and column stand for the global
        tokens. Index this mask with `token_frames` to write a FlexAttention mask of any length.
        """
        _check_causality(self)
        blocks = []
        for frames, _, _ in self.grids:
            seen = torch.zeros(self.copies, frames, self.copies, frames, dtype=torch.bool)
            for chunk in self.chunks(frames):
                own = slice(chunk.start, chunk.stop)
                window = chunk.start if self.window_frames is None else self.window_frames
                seen[:, own, 0, : min(self.sink_frames, chunk.start)] = True
                seen[:, own, 0, max(0, chunk.start - window) : chunk.start] = True
                for copy in range(self.copies):
                    seen[copy, own, copy, own] = True
            blocks.append(seen.view(self.copies * frames, -1))
        mask: Tensor = torch.block_diag(*blocks, torch.ones(1, 1, dtype=torch.bool))
        mask[:, -1] = True
        mask[-1, :-1] = not self.is_masked
        return mask

    def token_frames(self) -> Tensor:
        """Returns each token's index in `frame_mask`, as int64 [tokens] in the model's order."""
        sizes = [
            rows * width for count, rows, width in self.grids for _ in range(self.copies * count)
        ]
        frames = torch.tensor([len(sizes), *range(len(sizes)), len(sizes)])
        return frames.repeat_interleave(torch.tensor([self.before, *sizes, self.after]))

    def mask(self, device: torch.device | str | None = None) -> Tensor:
        """Returns the bool [tokens, tokens] mask that `scaled_dot_product_attention` would take.

        It is meant for references and tests. Attention itself never builds it.
        """
        frames = self.token_frames().to(device)
        return self.frame_mask().to(device)[frames[:, None], frames]

    def noise_of_frames(self, levels: Tensor | Sequence[Any] | float, batch: int) -> Tensor:
        """Turns a `noise_level` into levels that broadcast to [batch, frames of all copies]."""
        levels = (
            levels.detach() if isinstance(levels, Tensor) else torch.tensor(levels, device="cpu")
        )
        if levels.dim() > 2 or (levels.dim() > 0 and levels.shape[0] not in (1, batch)):
            raise ValueError(
                f"noise_level is {tuple(levels.shape)}; it must hold one number, or one for each "
                f"of the {batch} clips, or be [batch, packed clips, chunks or frames]"
            )
        levels = levels if levels.dim() == 2 else levels.reshape(-1, 1)
        given, clips = levels.shape[1], [grid[0] for grid in self.grids]
        frames = sum(clips)
        if given == self.copies * frames or (given == 1 and not self.teacher_forcing):
            return levels

        chunks = [len(chunk) for count in clips for chunk in self.chunks(count)]
        choices = [
            sizes for sizes in ([frames], clips, chunks, [1] * frames) if len(sizes) == given
        ]
        if not choices:
            raise ValueError(
                f"noise_level is {tuple(levels.shape)}; a row must have one level, or one for each "
                f"of the {len(clips)} clips, {len(chunks)} chunks or {frames} frames of {self}"
            )
        # Column 0 is the level of teacher forcing's clean copy.
        noisy = [1 + column for column, size in enumerate(choices[0]) for _ in range(size)]
        columns: list[int] = []
        for count in clips:
            columns += [0] * (count * (self.copies - 1)) + noisy[:count]
            noisy = noisy[count:]
        return torch.nn.functional.pad(levels, (1, 0))[:, columns]

    def encode(self) -> list[int]:
        """Returns the sequence as integers, which ToSequence in binding.cc reads."""
        window = -1 if self.window_frames is None else self.window_frames
        chunks = _as_tuple(self.chunk_frames)
        fields = [self.before, self.after, window, self.sink_frames, self.copies - 1, len(chunks)]
        return [*fields, *chunks, *[size for grid in self.grids for size in grid]]

    @staticmethod
    def decode(numbers: Sequence[int]) -> "TokenSequence":
        before, after, window, sink, teacher_forcing, chunks, *rest = numbers
        first, *others = [
            (rest[at], rest[at + 1], rest[at + 2]) for at in range(chunks, len(rest), 3)
        ]
        causal = tuple(rest[:chunks]) or None, None if window < 0 else window, sink
        return TokenSequence(first, before, after, *causal, bool(teacher_forcing), tuple(others))

    def __repr__(self) -> str:
        fields = [
            f"{name}={value!r}"
            for name, value in zip(self._fields, self, strict=True)
            if name == "grid" or value != self._field_defaults[name]
        ]
        return f"TokenSequence({', '.join(fields)})"


def as_sequence(grid: Sequence[int] | TokenSequence) -> TokenSequence:
    """Checks a grid or a sequence, and returns a sequence that can be hashed."""
    if not isinstance(grid, TokenSequence):
        return TokenSequence(_checked_grid(grid))
    if min(grid.before, grid.after) < 0:
        raise ValueError(
            f"global tokens number {grid.before} and {grid.after}; each must be at least 0"
        )
    _check_causality(grid)
    return TokenSequence(
        _checked_grid(grid.grid),
        grid.before,
        grid.after,
        _as_tuple(grid.chunk_frames) or None,
        grid.window_frames,
        grid.sink_frames,
        grid.teacher_forcing,
        tuple([_checked_grid(sizes) for sizes in grid.more_grids]),
    )


def _as_tuple(sizes: int | Sequence[int] | None) -> tuple[int, ...]:
    if sizes is None:
        return ()
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    return tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)


def _checked_grid(sizes: Sequence[int] | Tensor) -> Grid:
    if isinstance(sizes, Tensor) and (sizes.is_floating_point() or sizes.dtype == torch.bool):
        raise ValueError(
            f"grid is a {sizes.dtype} tensor of shape {tuple(sizes.shape)}; attention takes no "
            "mask tensor, so give a dsv.TokenSequence that describes the mask"
        )
    sizes = sizes.tolist() if hasattr(sizes, "tolist") else sizes
    if not isinstance(sizes, Sequence):
        raise TypeError(
            f"grid is a {type(sizes).__name__}; it must be frames, height and width, or a "
            "dsv.TokenSequence that describes the mask"
        )
    if len(sizes) > 0 and isinstance(sizes[0], Sequence):
        raise ValueError(f"grid is {sizes}; give several clips as TokenSequence.packed(grids)")
    if len(sizes) != 3 or any(isinstance(size, float) or size < 1 for size in sizes):
        raise ValueError(
            f"grid is {tuple(sizes)}; it must be positive frames, height and width, as integers"
        )
    return sizes[0], sizes[1], sizes[2]


def _check_causality(sequence: TokenSequence) -> None:
    window, sink = sequence.window_frames, sequence.sink_frames
    if sequence.teacher_forcing not in (True, False, None):
        raise ValueError(f"teacher_forcing is {sequence.teacher_forcing!r}; it must be a bool")
    if sequence.chunk_frames is None:
        if window is not None or sink != 0 or sequence.teacher_forcing:
            raise ValueError(
                f"{sequence} has no chunk_frames, which window_frames, sink_frames and "
                "teacher_forcing need; a window that also looks ahead is not supported"
            )
        return
    chunks = _as_tuple(sequence.chunk_frames)
    if len(chunks) == 0 or not all(_is_count(size, 1) for size in chunks):
        raise ValueError(
            f"chunk_frames is {sequence.chunk_frames!r}; it must be a whole number of at least 1, "
            "or a list of them"
        )
    if window is not None and not _is_count(window, 0):
        raise ValueError(
            f"window_frames is {window!r}; it must be a whole number of at least 0, or None to see "
            "every earlier frame"
        )
    if not _is_count(sink, 0):
        raise ValueError(f"sink_frames is {sink!r}; it must be a whole number of at least 0")


def _is_count(value: object, least: int) -> bool:
    if isinstance(value, bool):
        return False
    return isinstance(value, (int, torch.SymInt, Integral)) and not value < least
