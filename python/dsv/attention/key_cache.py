"""A cache of keys and values, for generating a causal video one chunk after another."""

import itertools
from collections.abc import Iterator
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dsv.attention.checkpointing import is_recomputing
from dsv.attention.sequence import Grid, TokenSequence, as_sequence

_numbers = itertools.count()
_chunks: "WeakValueDictionary[int, Chunk]" = WeakValueDictionary()


class KeyCache(Iterator["Chunk"]):
    """Yields the chunks of a block-causal sequence, and keeps the keys that later chunks will see.

    Pass the current chunk to attention as `cache`, with only that chunk's tokens. You may run any
    number of passes on a chunk. Later chunks see the keys and values from the last pass that you
    run before the next chunk's first pass, so run that one on the finished, clean chunk. Gradients
    reach only the current chunk's tokens.

    A cache holds the keys of one model for one batch. For classifier-free guidance, use a cache for
    each prompt, or put both prompts in one batch.
    """

    def __init__(self, sequence: TokenSequence) -> None:
        self.sequence = sequence = as_sequence(sequence)
        if sequence.chunk_frames is None:
            raise ValueError(f"{sequence} has no chunk_frames, which a key cache needs")
        if sequence.teacher_forcing or sequence.more_grids or sequence.global_tokens:
            raise ValueError(
                f"the sequence is {sequence}; a key cache takes one clip, without teacher_forcing "
                "or global tokens"
            )
        self._frames = iter(sequence.chunks(sequence.grid[0]))
        self._latest: Chunk | None = None
        self._has_ended = False

    def __iter__(self) -> "KeyCache":
        if self._has_ended:
            raise RuntimeError("this key cache has finished its rollout; make a new one for each")
        return self

    def __next__(self) -> "Chunk":
        frames = next(self._frames, None)
        self._has_ended = frames is None
        previous, self._latest = self._latest, None
        if frames is None:
            raise StopIteration
        self._latest = Chunk(self.sequence, frames, previous)
        return self._latest


class Chunk:
    """One chunk of a `KeyCache`, together with the earlier keys that it sees.

    The earlier keys do not change when the cache moves on to later chunks, so this chunk's backward
    passes may run at any time.
    """

    frames: range
    """The chunk's frames, counted from the start of the video."""
    grid: Grid
    """The chunk's frames, height and width, in tokens."""
    sequence: TokenSequence
    """The sequence to give to `to_token_order`, if you reorder this chunk's tokens yourself."""

    def __init__(self, video: TokenSequence, frames: range, previous: "Chunk | None") -> None:
        self.frames = frames
        self.grid = (len(frames), *video.grid[1:])
        self.is_last = frames.stop == video.grid[0]
        self.place = (video, frames.start)
        """Two passes can share their selected keys only if their chunks have the same place."""
        # All the chunks of a cache share this list, which holds the engine that has used the cache.
        self._users: list[object] = [] if previous is None else previous._users
        self._stored: Any = torch.classes.dsv.CachedChunk(
            video.encode(), frames.start, frames.stop, previous and previous._stored
        )
        # If a later chunk sees only some of this chunk's frames, those are ordered separately.
        parts = tuple(self._stored.segment_frames())
        self.sequence = TokenSequence(self.grid, chunk_frames=parts if len(parts) > 1 else None)
        # Attention's operators look the chunk up by the number in this tensor. A plain number would
        # be compiled into the graph, and each chunk would then need its own graph.
        number = next(_numbers)
        _chunks[number] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([number], device="cpu")

    def checked_sequence(
        self, grid: Grid | TokenSequence, in_token_order: bool = False
    ) -> TokenSequence:
        """Checks the grid that a call gave with this chunk, and returns the chunk's sequence."""
        is_usual = isinstance(grid, tuple) and grid == self.grid
        if is_usual and not self.sequence.is_masked:
            return self.sequence
        given = as_sequence(grid)
        if given.grid != self.grid or given.global_tokens or given.more_grids:
            raise ValueError(
                f"the call is for {given}, but the cache's current chunk has the grid {self.grid}"
            )
        is_cut = given.is_masked and given != self.sequence and len(given.chunks(self.grid[0])) > 1
        if is_cut or given.teacher_forcing:
            raise ValueError(
                f"the call is for {given}, but a cached chunk sees all of itself; give chunk.grid"
            )
        if in_token_order and self.sequence.is_masked and given != self.sequence:
            raise ValueError(
                f"in_token_order is set for {given}, but this chunk's tokens must be in the order "
                f"of {self.sequence}; give chunk.sequence both here and to to_token_order"
            )
        return self.sequence

    def forward(self, user: object, instance: object, *arguments: object) -> tuple[Tensor, object]:
        """Replaces `instance.forward` for a cached pass. `user` is the calling model's engine."""
        if not self._users:
            self._users.append(user)
        if self._users[0] is not user:
            raise ValueError("this key cache holds another model's keys; give each model its own")
        # When activation checkpointing repeats a pass, that must not replace a later pass's keys.
        result: tuple[Tensor, object] = self._stored.forward(
            instance, not is_recomputing(), *arguments
        )
        return result


def checked_chunk(cache: object) -> Chunk:
    if not isinstance(cache, Chunk):
        raise TypeError(
            f"cache is a {type(cache).__name__}; it must be a chunk that a dsv.KeyCache yields"
        )
    return cache


def find_chunk(handle: Tensor) -> Chunk:
    return _chunks[int(handle)]
