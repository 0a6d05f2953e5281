"""DSV's token order, in which tokens that are close in the video are close in the sequence."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dsv.attention.sequence import Grid, TokenSequence, as_sequence
from dsv.libraries import load_libraries

load_libraries()


@functools.lru_cache(maxsize=64)
def token_order(sequence: TokenSequence, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the indices that put the video's tokens in DSV's order, and the inverse indices."""
    # The cached tensors may be used in training later, so they must not be inference tensors.
    with torch.inference_mode(False):
        order: Tensor = torch.classes.dsv.SelfAttention.token_order(sequence.encode()).to(device)
        return order, order.argsort()


@torch.library.custom_op("dsv::token_order", mutates_args=())
def _token_order(sizes: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    # The cached tensors are copied, since a compiled graph may overwrite an operator's results.
    order, inverse = token_order(TokenSequence.decode(sizes), device)
    return order.clone(), inverse.clone()


@_token_order.register_fake
def _(sizes: Sequence[int], device: torch.device) -> tuple[Tensor, Tensor]:
    order = torch.empty(TokenSequence.decode(sizes).video_tokens, dtype=torch.int64, device=device)
    return order, torch.empty_like(order)


class _Permute(torch.autograd.Function):
    """Permutes tokens. The backward pass applies the inverse, and so avoids atomic additions."""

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


def to_token_order(tensor: Tensor, dim: int, grid: Grid | TokenSequence) -> Tensor:
    """Reorders the row-major tokens along `dim` so that neighbours in the video lie together.

    The tensor must hold only the video's tokens. Each token stays within its chunk and its clip.
    """
    order, inverse = _token_order(as_sequence(grid).encode(), tensor.device)
    return permute(tensor, dim, order, inverse)


def from_token_order(tensor: Tensor, dim: int, grid: Grid | TokenSequence) -> Tensor:
    """Undoes `to_token_order`."""
    order, inverse = _token_order(as_sequence(grid).encode(), tensor.device)
    return permute(tensor, dim, inverse, order)
