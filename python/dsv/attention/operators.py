"""The operators through which autograd and torch.compile see attention.

Budgets, selections and layouts stay inside the operators, so a compiled graph holds nothing that
changes as training goes on. An operator finds its module and block by a handle, which is a small
CPU tensor. A plain number would be compiled in, and every block would need a graph of its own.
"""

import itertools
import warnings
from collections.abc import Sequence
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, distributed
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils.checkpoint import CheckpointPolicy

from dsv.attention.checkpointing import enclosing_regions, is_recomputing, keeps_nothing
from dsv.attention.engine import Call, Engine
from dsv.attention.sequence import TokenSequence

_numbers = itertools.count()
_handles: "WeakValueDictionary[int, Handle]" = WeakValueDictionary()
# A CUDA graph would replay one step's budgets for ever.
_TAGS = (torch.Tag.cudagraph_unsafe,)


class Handle:
    def __init__(self, engine: Engine, block: int) -> None:
        self.engine = engine
        self.block = block
        number = next(_numbers)
        _handles[number] = self
        with torch.inference_mode(False):
            self.tensor = torch.tensor([number], device="cpu")

    def __reduce__(self) -> tuple[type, tuple[Engine, int]]:
        return Handle, (self.engine, self.block)


def _find(handle: Tensor) -> Handle:
    return _handles[int(handle)]


def _standalone(tensor: Tensor) -> Tensor:
    """An operator's results must be laid out as it declares, and share no memory."""
    if tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@torch.library.custom_op("dsv::local_order", mutates_args=(), tags=_TAGS)
def local_order(
    handle: Tensor, sizes: Sequence[int], in_token_order: bool, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The indices that take this rank's tokens into DSV's order, and those that take them back."""
    sequence = TokenSequence.decode(sizes)
    shard = _find(handle).engine.shard(sequence, in_token_order, device)
    if tokens != len(shard.tokens):
        raise ValueError(
            f"query, key and value have {tokens} tokens, but rank {shard.rank} of the context "
            f"group holds {len(shard.tokens)} of {sequence}; take them with attention.shard"
        )
    return shard.to_attention.clone(), shard.from_attention.clone()


@local_order.register_fake
def _(
    handle: Tensor, sizes: Sequence[int], in_token_order: bool, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    order = torch.empty(tokens, dtype=torch.int64, device=device)
    return order, torch.empty_like(order)


@torch.library.custom_op("dsv::padding_mask", mutates_args=(), tags=_TAGS)
def padding_mask(counts: Tensor, tokens: int) -> Tensor:
    """True for each clip's first tokens. As an operator it can check values in a compiled graph."""
    if not all(0 <= count <= tokens for count in counts.tolist()):
        raise ValueError(
            f"global_counts is {counts.tolist()}; each must be from 0 to {tokens}, the number of "
            "global tokens"
        )
    return torch.arange(tokens, device=counts.device) < counts[:, None]


@padding_mask.register_fake
def _(counts: Tensor, tokens: int) -> Tensor:
    return counts.new_empty(counts.shape[0], tokens, dtype=torch.bool)


def _checked_noise(levels: Tensor | None, sizes: Sequence[int], batch: int) -> Tensor | None:
    """Returns each frame's level. Outside an operator this would compile each pack's sizes in."""
    if levels is None:
        return None
    levels = levels.cpu()
    if not all(0 <= level <= 1 for level in levels.flatten().tolist()):
        raise ValueError(
            f"noise_level is {levels.tolist()}; it must be from 0 (clean) to 1 (pure noise), so "
            "divide a timestep by the largest one"
        )
    return TokenSequence.decode(sizes).noise_of_frames(levels, batch)


def _warn_of_second_run() -> None:
    warnings.warn(
        "sparse attention is being computed a second time in the backward pass. The gradients are "
        "right, but the step is slower. It runs only once under torch.utils.checkpoint, if "
        "checkpoints are not nested",
        stacklevel=1,
    )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    handle: Tensor,
    global_mask: Tensor | None,
    noise_level: Tensor | None,
    fingerprints: Tensor | None,
    cache: Tensor | None,
    sizes: Sequence[int],
    training: bool,
    has_gradients: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and a ticket whose storage owns what the backward pass needs."""
    found = _find(handle)
    regions = enclosing_regions()

    def attend() -> tuple[Tensor, Tensor]:
        if is_recomputing() and not keeps_nothing():
            _warn_of_second_run()
        levels = _checked_noise(noise_level, sizes, len(query))
        call = Call(
            found.block, query, key, value, list(sizes), global_mask, levels, fingerprints, cache
        )
        output, record = found.engine.forward(
            call, training, has_gradients or bool(regions.first_runs)
        )
        ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
        ticket.untyped_storage().dsv_record = record  # type: ignore[attr-defined]
        return _standalone(output), ticket

    return regions.run_once(found, attend)


_forward = torch.library.custom_op(
    "dsv::self_attention_forward", _attend, mutates_args=(), tags=_TAGS
)
_attend_untraced = torch.compiler.disable(_attend)


@_forward.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), torch.empty(1, dtype=torch.uint8, device="cpu")


@torch.library.custom_op("dsv::self_attention_backward", mutates_args=(), tags=_TAGS)
def _backward(
    gradient: Tensor,
    output: Tensor,
    ticket: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    handle: Tensor,
    global_mask: Tensor | None,
    noise_level: Tensor | None,
    fingerprints: Tensor | None,
    cache: Tensor | None,
    sizes: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor]:
    record = getattr(ticket.untyped_storage(), "dsv_record", None)
    if record is None:  # Hooks that offload a compiled graph's activations copy the ticket.
        _warn_of_second_run()
        found = _find(handle)
        call = Call(
            found.block,
            query,
            key,
            value,
            list(sizes),
            global_mask,
            _checked_noise(noise_level, sizes, len(query)),
            fingerprints,
            cache,
        )
        output, record = found.engine.forward(call, training=False, has_gradients=False)
    of_query, of_key, of_value = record.kept.backward(output, query, key, value, gradient)
    return _standalone(of_query), _standalone(of_key), _standalone(of_value)


@_backward.register_fake
def _(gradient: Tensor, output: Tensor, ticket: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    return tuple(gradient.new_empty(rows.shape) for rows in inputs[:3])


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:  # noqa: ANN401 (PyTorch has no public type for it)
    ctx.save_for_backward(*output, *inputs[:8])
    ctx.sizes = inputs[8]
    # Hooks that offload activations give back a copy of the ticket, which owns no record.
    ctx.ticket = output[1]


def _differentiate(ctx: Any, gradient: Tensor, _: object) -> tuple[Tensor | None, ...]:  # noqa: ANN401 (as above)
    output, ticket, *inputs = ctx.saved_tensors
    # The context outlives the backward pass, and the record must not.
    ticket = vars(ctx).pop("ticket", ticket)
    return *_backward(gradient, output, ticket, *inputs, ctx.sizes), *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_save)


def _forward_never_recomputed(*arguments: object) -> Tensor:
    """Tells the compiler, which does its own checkpointing, to keep attention's results."""
    output: Tensor = _forward(*arguments)[0]
    if (tracing := get_proxy_mode()) is not None:
        target = torch.ops.dsv.self_attention_forward.default
        for node in tracing.tracer.graph.find_nodes(op="call_function", target=target):
            for kept in (node, *node.users):
                if "recompute" in kept.meta:
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return output


torch.library.define(
    "dsv::self_attention",
    "(Tensor query, Tensor key, Tensor value, Tensor handle, Tensor? global_mask, "
    "Tensor? noise_level, Tensor? fingerprints, Tensor? cache, SymInt[] sizes, "
    "bool training, bool has_gradients) -> Tensor",
    tags=torch.Tag.pt2_compliant_tag,
)
torch.library.impl("dsv::self_attention", "CompositeImplicitAutograd", _forward_never_recomputed)


def self_attention(query: Tensor, *others: object) -> Tensor:
    """Calls dsv::self_attention, or its implementation if nothing would record the operator.

    The dispatcher's layers of Python take a large share of the time of a short, cached pass.
    """
    output: Tensor
    if (
        torch.compiler.is_compiling()
        or torch.is_grad_enabled()
        or type(query) is not Tensor
        or query.is_meta
        or torch._C._len_torch_dispatch_stack()
    ):
        output = torch.ops.dsv.self_attention(query, *others)
    else:
        output, _ = _attend_untraced(query, *others)
    return output


@torch.library.custom_op("dsv::all_gather", mutates_args=(), tags=_TAGS)
def all_gather(rows: Tensor, handle: Tensor, counts: Sequence[int]) -> Tensor:
    """Every rank's rows, rank after rank. A part's gradient is summed over the ranks."""
    whole = rows.new_empty(sum(counts), *rows.shape[1:])
    sent = torch.cat([rows] * len(counts)).contiguous()
    # Unlike all_gather, all_to_all takes parts of unequal sizes on every back end.
    group = _find(handle).engine.context_group
    distributed.all_to_all_single(whole, sent, list(counts), [len(rows)] * len(counts), group)
    return whole


@all_gather.register_fake
def _(rows: Tensor, handle: Tensor, counts: Sequence[int]) -> Tensor:
    return rows.new_empty(sum(counts), *rows.shape[1:])


@torch.library.custom_op("dsv::reduce_scatter", mutates_args=(), tags=_TAGS)
def _reduce_scatter(whole: Tensor, handle: Tensor, counts: Sequence[int], rows: int) -> Tensor:
    parts = whole.new_empty(len(counts), rows, *whole.shape[1:])
    group = _find(handle).engine.context_group
    distributed.all_to_all_single(
        parts.flatten(0, 1), whole.contiguous(), [rows] * len(counts), list(counts), group
    )
    return parts.sum(0, dtype=whole.dtype)


@_reduce_scatter.register_fake
def _(whole: Tensor, handle: Tensor, counts: Sequence[int], rows: int) -> Tensor:
    return whole.new_empty(rows, *whole.shape[1:])


def _save_counts(ctx: Any, inputs: tuple[Tensor, Tensor, Sequence[int]], output: Tensor) -> None:  # noqa: ANN401 (as above)
    ctx.save_for_backward(inputs[1])
    ctx.sizes = inputs[2], inputs[0].shape[0]


all_gather.register_autograd(
    lambda ctx, gradient: (_reduce_scatter(gradient, *ctx.saved_tensors, *ctx.sizes), None, None),
    setup_context=_save_counts,
)
