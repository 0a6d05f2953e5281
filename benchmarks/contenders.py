"""The attention implementations that the benchmarks compare: dense, DSV's and block-sparse."""

import dataclasses
import functools
import importlib.util
import math
from collections.abc import Callable
from types import ModuleType
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from reference.torch_wan import Attend

KEY_RUN = 64
RANK = 16
# The "tail" is the mean keys that stand in for unselected ones. These are its lift, power and slope
# gain (see kernels/sparse_attention.h), close to the mean values fitted on V-JEPA 2.
TAIL_GAINS = (0.5, 0.8, 0.55)
PEER_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Shape:
    tokens: int
    densities: tuple[float, ...]
    """One density for each head."""
    dim: int = 128
    group_size: int = 256

    @property
    def heads(self) -> int:
        return len(self.densities)


@dataclasses.dataclass
class Contender:
    attend: Attend
    first_queries: Tensor
    """The indices of some queries of the first head that attend to the same keys."""
    first_keys: Tensor
    """The keys that `first_queries` attend to, as bool [keys]."""
    tail_order: Tensor | None = None
    """The order in which the first head's keys are averaged for the tail, if there is one."""
    choose: Callable[[], object] | None = None
    """Selects the keys. It is timed before each call to `attend`."""


def _dense(attend: Attend, shape: Shape) -> Contender:
    every_key = torch.ones(shape.tokens, dtype=torch.bool, device="cuda")
    return Contender(attend, torch.arange(PEER_BLOCK, device="cuda"), every_key)


def _pytorch_dense(backend: SDPBackend, shape: Shape) -> Contender:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    return _dense(attend, shape)


def dsv(shape: Shape, query: Tensor, key: Tensor, *, by_content: bool = True) -> Contender:
    """Returns DSV's key selection and attention, with untrained predictors and no learning."""
    ops = torch.ops.dsv
    # The tail's mean keys count towards the density.
    runs = math.ceil(shape.tokens / KEY_RUN)
    counts = [max(int(shape.tokens * share) - runs, shape.group_size) for share in shape.densities]
    projection = torch.linalg.qr(torch.randn(shape.heads, shape.dim, RANK)).Q.to(query)
    query, key = query.detach(), key.detach()

    def choose() -> tuple[Tensor, dict[str, Tensor]]:
        keys, orders = key @ projection, {}
        hints: tuple[Tensor, ...] = ()
        if by_content:
            queries = query @ projection
            order, places, key_order, key_places, distances = ops.group_by_content(queries, keys)
            means, hints = ops.query_means(queries, order), (places, distances)
            orders = {"query_order": order, "key_order": key_order, "key_places": key_places}
        else:
            means = ops.query_means(query) @ projection
        scale = shape.dim**-0.5
        return ops.select_keys(means, keys, counts, shape.group_size, 0, scale, *hints), orders

    selection, orders = choose()
    gains = torch.tensor(TAIL_GAINS, device=query.device).repeat(1, 1, shape.heads, 1)

    def attend(*inputs: Tensor) -> Tensor:
        output: Tensor = ops.sparse_attention(
            *inputs, selection, counts, shape.group_size, tail_gains=gains, **orders
        )[0]
        return output

    in_place = torch.arange(shape.tokens, device="cuda").view(1, 1, -1)
    return Contender(
        attend,
        orders.get("query_order", in_place)[0, 0, : shape.group_size].long(),
        ops.unpack_selection(selection[0, 0, 0], shape.tokens),
        tail_order=orders.get("key_order", in_place)[0, 0].long(),
        choose=choose,
    )


class _RandomBlocks:
    """Random key blocks for each head and query block, in the block-sparse kernels' format."""

    def __init__(self, shape: Shape) -> None:
        blocks = shape.tokens // PEER_BLOCK
        wanted = torch.tensor([max(1, round(blocks * share)) for share in shape.densities])
        ranks = torch.rand(1, shape.heads, blocks, blocks, device="cuda").argsort()
        chosen = ranks < wanted.cuda().view(-1, 1, 1)
        self.counts = chosen.sum(3, dtype=torch.int32)
        self.indices = chosen.byte().argsort(descending=True, stable=True).int()
        self._first_keys = chosen[0, 0, 0].repeat_interleave(PEER_BLOCK)

    def mask(self) -> BlockMask:
        # The blocks are declared as full, so the kernels apply no mask within them.
        none = torch.zeros_like(self.counts), torch.zeros_like(self.indices)
        mask: BlockMask = BlockMask.from_kv_blocks(*none, self.counts, self.indices, PEER_BLOCK)
        return mask

    def contender(self, attend: Attend) -> Contender:
        return Contender(attend, torch.arange(PEER_BLOCK, device="cuda"), self._first_keys)


def _flex(shape: Shape) -> Contender:
    blocks = _RandomBlocks(shape)
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return blocks.contender(functools.partial(compiled, block_mask=blocks.mask()))


def _through_fa4(**options: object) -> Attend:
    kernel = importlib.import_module("flash_attn.cute.interface").flash_attn_func

    def attend(*inputs: Tensor) -> Tensor:
        output: Tensor = kernel(*(rows.transpose(1, 2) for rows in inputs), **options)[0]
        return output.transpose(1, 2)

    return attend


def _fa4(shape: Shape) -> Contender:
    tables = importlib.import_module("flash_attn.cute.block_sparsity").BlockSparseTensorsTorch
    blocks = _RandomBlocks(shape)
    mask = blocks.mask()

    def listing(side: str) -> object:
        names = ("{}_num_blocks", "{}_indices", "full_{}_num_blocks", "full_{}_indices")
        lists = (getattr(mask, name.format(side)) for name in names)
        return tables(*lists, block_size=(PEER_BLOCK, PEER_BLOCK))

    return blocks.contender(
        _through_fa4(block_sparse_tensors=listing("kv"), block_sparse_tensors_bwd=listing("q"))
    )


class _CudnnBlocks(torch.autograd.Function):
    """Connects cuDNN's block-sparse kernels to autograd."""

    @staticmethod
    def forward(
        context: Any,  # noqa: ANN401 (PyTorch has no public type for it)
        kernels: ModuleType,
        lists: dict[str, object],
        *inputs: Tensor,
    ) -> Tensor:
        output, log_sums = kernels.block_sparse_attention_forward(
            *(rows.detach() for rows in inputs), **lists
        )
        context.save_for_backward(*inputs, output, log_sums)
        context.run = functools.partial(kernels.block_sparse_attention_backward, **lists)
        return cast(Tensor, output)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # noqa: ANN401 (as above)
        return None, None, *context.run(*(x.detach() for x in (upstream, *context.saved_tensors)))


def _cudnn_blocks(shape: Shape) -> Contender:
    kernels = importlib.import_module("cudnn.block_sparse_attention")
    blocks = _RandomBlocks(shape)
    lists = {
        "q2k_block_index": blocks.indices[..., : int(blocks.counts.max())].contiguous(),
        # cuDNN takes a faster path if all the lists have the same length.
        "q2k_block_nums": blocks.counts if len(set(shape.densities)) > 1 else None,
        "sparse_block_size": PEER_BLOCK,
        "layout": "bshd",
    }

    def attend(*inputs: Tensor) -> Tensor:
        output: Tensor = _CudnnBlocks.apply(kernels, lists, *(x.transpose(1, 2) for x in inputs))
        return output.transpose(1, 2)

    return blocks.contender(attend)


BASELINES: dict[str, Callable[[Shape], Contender]] = {
    "cudnn": functools.partial(_pytorch_dense, SDPBackend.CUDNN_ATTENTION),
    "fa2": functools.partial(_pytorch_dense, SDPBackend.FLASH_ATTENTION),
}
PEERS: dict[str, Callable[[Shape], Contender]] = {
    "fa4_dense": lambda shape: _dense(_through_fa4(), shape),
    "fa4": _fa4,
    "cudnn_blocks": _cudnn_blocks,
    "flex": _flex,
}
_PACKAGES = {
    "fa4_dense": "flash_attn",
    "fa4": "flash_attn",
    "cudnn_blocks": "cudnn",
    "flex": "torch",
}


def installed_peers() -> list[str]:
    return [peer for peer in PEERS if importlib.util.find_spec(_PACKAGES[peer])]
