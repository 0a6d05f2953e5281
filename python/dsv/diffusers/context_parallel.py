"""Context parallelism: splits a model's tokens over ranks for its blocks, then rejoins them."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, distributed, nn

from dsv.attention import SparseAttention, TokenSequence
from dsv.attention.shards import make_shard
from dsv.attention.token_order import permute
from dsv.diffusers.clip import Split, Tagged, argument_names, running
from dsv.diffusers.family import Family, Inputs

_SAMPLES = 64
# Ranks that encode the same clip may differ by rounding. Different clips or noise differ far more.
_TOLERANCE = 0.05


@torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
def split_sequence(
    attention: SparseAttention,
    family: Family,
    sequence: TokenSequence,
    inputs: Inputs,
    in_token_order: bool,
) -> Split:
    device = inputs["hidden_states"].device
    _check_same_inputs(inputs, sequence, attention.context_group, device)
    shard = attention.find_shard(sequence, device, in_token_order)
    rank, counts, second_counts = shard.rank, shard.counts, (0,) * len(shard.counts)
    if family.two_streams:
        ends = [min(sum(counts[:end]), sequence.video_tokens) for end in range(len(counts) + 1)]
        of_video = tuple(end - begin for begin, end in pairwise(ends))
        second_counts = tuple(whole - video for whole, video in zip(counts, of_video, strict=True))
        counts, sequence = of_video, TokenSequence(sequence.grid)
        shard = make_shard(sequence, counts, rank, in_token_order, device)
    tokens = shard.tokens if counts[rank] else shard.tokens.new_zeros(1)
    frames, height, width = sequence.grid
    by_frame = (tokens // (height * width)).bincount(minlength=frames).tolist()
    return Split(rank, counts, tokens, shard.joined, shard.unjoined, tuple(by_frame), second_counts)


def _check_same_inputs(
    inputs: Inputs,
    sequence: TokenSequence,
    group: "distributed.ProcessGroup | None",
    device: torch.device,
) -> None:
    """Raises an error if the ranks' inputs differ, since training would silently mix them."""
    names = ("hidden_states", "timestep", "encoder_hidden_states")
    generator = torch.Generator().manual_seed(0)
    places = torch.randint(2**40, (_SAMPLES,), generator=generator, device="cpu").to(device)
    # Cosmos may give its text and an image as a pair.
    given = [inputs[name][0] if isinstance(inputs[name], tuple) else inputs[name] for name in names]
    tensors = [torch.as_tensor(value, device=device).detach() for value in given]
    rows = [tensor.take(places % tensor.numel()).double() for tensor in tensors]
    sizes = [len(tensors[0]), *sequence.grid, sequence.before, sequence.after]
    mine = torch.cat([*rows, torch.tensor(sizes, dtype=torch.float64, device=device)])
    of_ranks = [torch.empty_like(mine) for _ in range(distributed.get_world_size(group))]
    distributed.all_gather(of_ranks, mine, group)
    *samples, all_sizes = torch.stack(of_ranks).cpu().split(_SAMPLES, 1)
    differing = ["sizes"] if (all_sizes != all_sizes[0]).any() else []
    for name, values in zip(names, samples, strict=True):
        if (values - values[0]).norm(dim=1).max() > _TOLERANCE * values[0].norm():
            differing.append(name)
    if differing:
        raise ValueError(
            f"the ranks of the context group passed different {' and '.join(differing)}; each "
            "must pass the same whole inputs, so give them one batch and one seed for the noise"
        )


class SplitBlockInputs:
    """A forward pre-hook that reduces a block's inputs to this rank's tokens."""

    def __init__(self, block: nn.Module, family: Family) -> None:
        self._family = family
        self._names = argument_names(block)

    def __call__(
        self, _block: nn.Module, args: tuple[Any, ...], kwargs: Inputs
    ) -> tuple[tuple[Any, ...], Inputs] | None:
        names = self._names[: len(args)]
        inputs = {**dict(zip(names, args, strict=False)), **kwargs}
        clips = [value.clip for value in inputs.values() if isinstance(value, Tagged)]
        if not clips or clips[0].split is None:
            return None
        self._family.split_block_inputs(inputs, clips[0], clips[0].split)
        by_place = [inputs.pop(name) for name in names]
        return (*by_place, *args[len(names) :]), inputs


def join_tokens(_norm: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A forward pre-hook for the model's last norm, which gathers the tokens from all ranks."""
    if running.clip is None or (split := running.clip.split) is None:
        return None
    own: Tensor = split.without_stand_in(args[0], 1)
    joined = running.model.attention.for_block(0).join_ranks(own, 1, split.counts)
    return permute(joined, 1, split.unjoined, split.joined), *args[1:]
