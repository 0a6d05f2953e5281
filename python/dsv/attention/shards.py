"""Which tokens each rank of a context group holds.

Each rank gets a consecutive range of DSV's token order, but stores those tokens in the model's own
order. So a single rank holds the sequence unchanged, and frames stay in order on every rank.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from dsv.attention.sequence import TokenSequence
from dsv.attention.token_order import token_order


class Shard(NamedTuple):
    rank: int
    counts: tuple[int, ...]
    """The number of tokens on each rank."""
    tokens: Tensor
    """The indices of this rank's tokens in the whole sequence, in ascending order."""
    to_attention: Tensor
    """The indices that take this rank's tokens into DSV's order."""
    from_attention: Tensor
    joined: Tensor
    """The `tokens` of all the ranks, concatenated in rank order."""
    unjoined: Tensor
    """The inverse of `joined`."""


@functools.lru_cache(maxsize=64)
def make_shard(
    sequence: TokenSequence,
    counts: tuple[int, ...],
    rank: int,
    in_token_order: bool,
    device: torch.device,
) -> Shard:
    # The cached tensors may be used in training later, so they must not be inference tensors.
    with torch.inference_mode(False):
        places = torch.arange(sum(counts), device="cpu")
        before, video, after = places.split(
            [sequence.before, sequence.video_tokens, sequence.after]
        )
        if not in_token_order:
            video = video[token_order(sequence._replace(before=0, after=0), places.device)[0]]
        runs = [run.sort() for run in torch.cat([video, before, after]).split(list(counts))]
        tokens, from_attention = runs[rank]
        joined = torch.cat([run.values for run in runs])
        indices = (tokens, from_attention.argsort(), from_attention, joined, joined.argsort())
        return Shard(rank, counts, *(index.to(device) for index in indices))
