"""The operators through which autograd and torch.compile see attention.

Densities, selected keys and the split over ranks stay inside the operators, so a compiled graph
holds nothing that changes during training. An operator finds its module and block by a handle,
which is a small CPU tensor. A plain number would be compiled in as a constant, and every block
would then need its own graph.
"""

import functools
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
# The operators are kept out of CUDA graphs, which would replay one step's densities for ever.
_operator = functools.partial(
    torch.library.custom_op, mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,)
)
# All three attention operators take these inputs. `Call` describes them.
_INPUTS = (
    "Tensor query, Tensor key, Tensor value, Tensor handle, Tensor? global_mask, "
    "Tensor? noise_level, Tensor? fingerprints, Tensor? cache, SymInt[] sizes"
)
_FORWARD_INPUTS = f"({_INPUTS}, bool training, bool has_gradients)"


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
    """Copies `tensor` if it is a view or is not contiguous, as custom operators require."""
    if tensor.is_contiguous() and 0 < tensor.nbytes == tensor.untyped_storage().nbytes():
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@_operator("dsv::local_order")
def local_order(
    handle: Tensor, sizes: Sequence[int], in_token_order: bool, tokens: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Returns the indices that put this rank's tokens in DSV's order, and the inverse indices."""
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


@_operator("dsv::padding_mask")
def padding_mask(counts: Tensor, tokens: int) -> Tensor:
    """Marks each clip's real tokens. Being an operator lets it check counts when compiled."""
    if not all(0 <= count <= tokens for count in counts.tolist()):
        raise ValueError(
            f"global_counts is {counts.tolist()}; each must be from 0 to {tokens}, the number of "
            "global tokens"
        )
    return torch.arange(tokens, device=counts.device) < counts[:, None]


@padding_mask.register_fake
def _(counts: Tensor, tokens: int) -> Tensor:
    return counts.new_empty(counts.shape[0], tokens, dtype=torch.bool)


def _prepare(inputs: Sequence[Any]) -> tuple[Engine, Call]:
    """Builds the call. Noise levels are checked here, so that no clip sizes are compiled in."""
    *rows, handle, mask, levels, fingerprints, cache, sizes = inputs
    if levels is not None:
        levels = levels.cpu()
        if not all(0 <= level <= 1 for level in levels.flatten().tolist()):
            raise ValueError(
                f"noise_level is {levels.tolist()}; it must be from 0 (clean) to 1 (pure noise), "
                "so divide a timestep by the largest one"
            )
        levels = TokenSequence.decode(sizes).noise_of_frames(levels, len(rows[0]))
    found = _find(handle)
    call = Call._make([found.block, *rows, list(sizes), mask, levels, fingerprints, cache])
    return found.engine, call


def _warn_of_second_run() -> None:
    warnings.warn(
        "sparse attention is being computed a second time in the backward pass. The gradients are "
        "right, but the step is slower. It runs only once under torch.utils.checkpoint, if "
        "checkpoints are not nested",
        stacklevel=1,
    )


def _attend(*arguments: Any) -> tuple[Tensor, Tensor]:  # noqa: ANN401 (_FORWARD_INPUTS has the types)
    """Returns the output, and a "ticket" tensor whose storage owns the backward pass's record."""
    *inputs, training, has_gradients = arguments
    regions = enclosing_regions()

    def attend() -> tuple[Tensor, Tensor]:
        if is_recomputing() and not keeps_nothing():
            _warn_of_second_run()
        engine, call = _prepare(inputs)
        output, record = engine.forward(call, training, has_gradients or bool(regions.first_runs))
        ticket = torch.zeros(1, dtype=torch.uint8, device="cpu")
        ticket.untyped_storage().dsv_record = record  # type: ignore[attr-defined]
        return _standalone(output), ticket

    return regions.run_once(_find(inputs[3]), attend)


_forward = _operator(
    "dsv::self_attention_forward", schema=f"{_FORWARD_INPUTS} -> (Tensor, Tensor)"
)(_attend)
_attend_untraced = torch.compiler.disable(_attend)


@_forward.register_fake
def _(query: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), torch.empty(1, dtype=torch.uint8, device="cpu")


@_operator(
    "dsv::self_attention_backward",
    schema=f"(Tensor gradient, Tensor output, Tensor ticket, {_INPUTS})"
    " -> (Tensor, Tensor, Tensor)",
)
def _backward(
    gradient: Tensor, output: Tensor, ticket: Tensor, *inputs: object
) -> tuple[Tensor, ...]:
    record = getattr(ticket.untyped_storage(), "dsv_record", None)
    if record is None:  # Hooks that offload a compiled graph's activations copy the ticket.
        _warn_of_second_run()
        engine, call = _prepare(inputs)
        output, record = engine.forward(call, training=False, has_gradients=False)
    return tuple(map(_standalone, record.kept.backward(output, *inputs[:3], gradient)))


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
    # `ctx` outlives the backward pass, so the ticket is removed from it to free the record.
    ticket = vars(ctx).pop("ticket", ticket)
    return *_backward(gradient, output, ticket, *inputs, ctx.sizes), *[None] * 8


_forward.register_autograd(_differentiate, setup_context=_save)


def _forward_never_recomputed(*arguments: object) -> Tensor:
    """Runs attention, and stops torch.compile's checkpointing from recomputing the results."""
    output: Tensor = _forward(*arguments)[0]
    if (tracing := get_proxy_mode()) is not None:
        target = torch.ops.dsv.self_attention_forward.default
        for node in tracing.tracer.graph.find_nodes(op="call_function", target=target):
            for kept in (node, *node.users):
                if "recompute" in kept.meta:
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    return output


torch.library.define(
    "dsv::self_attention", f"{_FORWARD_INPUTS} -> Tensor", tags=torch.Tag.pt2_compliant_tag
)
torch.library.impl("dsv::self_attention", "CompositeImplicitAutograd", _forward_never_recomputed)


def self_attention(query: Tensor, *others: object) -> Tensor:
    """Calls dsv::self_attention, or its implementation if nothing would record the operator.

    The dispatcher's Python overhead is a large share of a short pass that uses a key cache.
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


@_operator("dsv::all_to_all")
def all_to_all(
    rows: Tensor, handle: Tensor, received: Sequence[int], sent: Sequence[int]
) -> Tensor:
    """Sends `sent[r]` rows to each context rank r, and receives `received[r]` rows from it."""
    result = rows.new_empty(sum(received), *rows.shape[1:])
    group = _find(handle).engine.context_group
    distributed.all_to_all_single(result, rows.contiguous(), list(received), list(sent), group)
    return result


@all_to_all.register_fake
def _(rows: Tensor, handle: Tensor, received: Sequence[int], sent: Sequence[int]) -> Tensor:
    return rows.new_empty(sum(received), *rows.shape[1:])


def _save_counts(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:  # noqa: ANN401 (as above)
    ctx.save_for_backward(inputs[1])
    ctx.swapped = inputs[3], inputs[2]


all_to_all.register_autograd(
    lambda ctx, gradient: (all_to_all(gradient, *ctx.saved_tensors, *ctx.swapped), *[None] * 3),
    setup_context=_save_counts,
)
