"""The order in which DSV takes a sequence's tokens: the video's cell by cell, then the others."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsv.libraries import load_libraries

load_libraries()

Grid = tuple[int, int, int]
"""A clip's size in tokens: frames, height and width."""


class TokenSequence(NamedTuple):
    """A video's tokens, width fastest, with global tokens before or after them.

    Global tokens, such as text, audio or a reference, see every key and are seen by every query.
    """

    grid: Grid
    before: int = 0
    after: int = 0

    @property
    def video_tokens(self) -> int:
        return self.grid[0] * self.grid[1] * self.grid[2]

    @property
    def global_tokens(self) -> int:
        return self.before + self.after


def as_sequence(grid: Sequence[int] | TokenSequence) -> TokenSequence:
    sizes, before, after = grid if isinstance(grid, TokenSequence) else (grid, 0, 0)
    if len(sizes) != 3 or min(sizes) < 1:
        raise ValueError(f"grid is {tuple(sizes)}; it must be positive frames, height and width")
    if min(before, after) < 0:
        raise ValueError(f"global tokens number {before} and {after}; each must be at least 0")
    return TokenSequence((sizes[0], sizes[1], sizes[2]), before, after)


@functools.lru_cache(maxsize=64)
def token_order(grid: Grid, device: torch.device) -> tuple[Tensor, Tensor]:
    """The indices that take row-major tokens into DSV's order, and those that take them back."""
    # The cache outlives the caller's modes.
    with torch.inference_mode(False):
        order: Tensor = torch.classes.dsv.SelfAttention.token_order(list(grid)).to(device)
        return order, order.argsort()


@torch.library.custom_op("dsv::token_order", mutates_args=())
def _token_order(grid: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    # A compiled graph may write over what an operator returns.
    order, inverse = token_order(as_sequence(grid).grid, device)
    return order.clone(), inverse.clone()


@_token_order.register_fake
def _(grid: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    order = torch.empty(grid[0] * grid[1] * grid[2], dtype=torch.int64, device=device)
    return order, torch.empty_like(order)


class _Permute(torch.autograd.Function):
    """A permutation's gradient is the inverse permutation, which needs no atomic additions."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, dim: int, order: Tensor, inverse: Tensor) -> Tensor:  # noqa: ANN401 (PyTorch has no public type for it)
        context.dim = dim
        context.save_for_backward(inverse)
        return tensor.index_select(dim, order)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # noqa: ANN401 (as above)
        return gradient.index_select(context.dim, *context.saved_tensors), None, None, None


def permute(tensor: Tensor, dim: int, order: Tensor, inverse: Tensor) -> Tensor:
    if tensor.shape[dim] != order.shape[0]:
        raise ValueError(
            f"the tensor has {tensor.shape[dim]} tokens along dimension {dim}; "
            f"it must have {order.shape[0]}"
        )
    result: Tensor = _Permute.apply(tensor, dim, order, inverse)
    return result


def to_token_order(tensor: Tensor, dim: int, grid: Grid) -> Tensor:
    """Reorders the row-major tokens along `dim` so that neighbours in the video lie together."""
    order, inverse = _token_order(list(grid), tensor.device)
    return permute(tensor, dim, order, inverse)


def from_token_order(tensor: Tensor, dim: int, grid: Grid) -> Tensor:
    """Undoes `to_token_order`."""
    order, inverse = _token_order(list(grid), tensor.device)
    return permute(tensor, dim, inverse, order)
