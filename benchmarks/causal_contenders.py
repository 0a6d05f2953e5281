"""The dense ways to compute teacher forcing's attention, which the causal benchmarks compare."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import one_hot, scaled_dot_product_attention

from benchmarks.contenders import PEER_BLOCK, _through_fa4
from reference.torch_wan import Attend


def cudnn(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if query.is_cuda else SDPBackend.FLASH_ATTENTION):
        return scaled_dot_product_attention(query, key, value)


def chunk_by_chunk(attend: Attend, chunks: int) -> Attend:
    """Avoids a mask by making one dense call for each chunk, on a copy of the keys that it sees."""

    def teacher_forced(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        queries, keys, values = (
            rows.transpose(1, 2).chunk(2 * chunks, 1) for rows in (query, key, value)
        )
        outputs = []
        for own in range(2 * chunks):
            seen = [torch.cat([*parts[: own % chunks], parts[own]], 1) for parts in (keys, values)]
            inputs = [rows.transpose(1, 2) for rows in (queries[own], *seen)]
            outputs.append(attend(*inputs).transpose(1, 2))
        return torch.cat(outputs, 1).transpose(1, 2)

    return teacher_forced


def block_mask(chunks: int, chunk_tokens: int, device: str) -> BlockMask:
    """Marks the tiles that are fully visible, so that the kernels need not apply the mask there."""

    def sees(query_chunk: Tensor, key_chunk: Tensor) -> Tensor:
        return (key_chunk == query_chunk) | (key_chunk < query_chunk % chunks)

    tokens, every = 2 * chunks * chunk_tokens, torch.arange(2 * chunks, device=device)
    visible = sees(every[:, None], every).float()
    starts = torch.arange(0, tokens, PEER_BLOCK, device=device)[:, None]
    rows = (starts + torch.arange(PEER_BLOCK, device=device)).clamp_max(tokens - 1)
    holds = one_hot(rows // chunk_tokens).amax(1).float()
    some, full = holds @ visible @ holds.T > 0, holds @ (1 - visible) @ holds.T == 0
    if tokens % PEER_BLOCK:
        full[-1] = full[:, -1] = False

    def listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
        order = blocks.byte().argsort(descending=True, stable=True)
        return blocks.sum(1, dtype=torch.int32)[None, None], order.int()[None, None]

    mask: BlockMask = BlockMask.from_kv_blocks(
        *listed(some & ~full),
        *listed(full),
        PEER_BLOCK,
        lambda _batch, _head, query, key: sees(query // chunk_tokens, key // chunk_tokens),
        seq_lengths=(tokens, tokens),
    )
    return mask


def dense_contenders(chunks: int, chunk_tokens: int, device: str) -> dict[str, Attend]:
    """Returns the baselines. `flex_fa4` is FlexAttention with FlashAttention-4 as its back end."""
    contenders = {"cudnn_by_chunk": chunk_by_chunk(cudnn, chunks)}
    if device == "cpu":  # FlexAttention has no backward pass on a CPU.
        return contenders
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    flex = functools.partial(compiled, block_mask=block_mask(chunks, chunk_tokens, device))
    contenders["flex"] = flex
    if importlib.util.find_spec("flash_attn"):
        contenders["flex_fa4"] = functools.partial(flex, kernel_options={"BACKEND": "FLASH"})
        contenders["fa4_by_chunk"] = chunk_by_chunk(_through_fa4(), chunks)
    return contenders
