"""The module that a model calls in place of `scaled_dot_product_attention`."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor, distributed, nn
from torch.autograd import forward_ad

from dsv.attention import export, operators
from dsv.attention.engine import Engine
from dsv.attention.gradient_check import Check, Closure
from dsv.attention.instances import State
from dsv.attention.key_cache import Chunk, checked_chunk
from dsv.attention.options import Sparsity, as_settings
from dsv.attention.report import StepReport
from dsv.attention.sequence import Grid, TokenSequence, as_sequence
from dsv.attention.shards import Shard
from dsv.attention.state_entries import StateEntries, StateFolder
from dsv.attention.token_order import permute, to_token_order


class SparseAttention(nn.Module):
    """Sparse self-attention for all of a model's blocks. Use one instance for the whole model.

    Call it in place of `scaled_dot_product_attention`, and call `step` after each optimiser step.
    Small predictors choose the keys that each query attends to, and each head has its own density
    (the fraction of the keys that it attends to). The predictors train themselves, so the module
    has no parameters. Loading its state dictionary resumes training exactly.

    `max_tokens` is the number of video tokens in the largest clip or, under a mask, the most keys
    that any query sees. `steps` is the number of training steps in the run. It sets the lengths of
    the initial dense stage, the ramp to full sparsity and the final dense steps. For context
    parallelism, pass `context_group`: its ranks split each clip's tokens with `shard`, and must all
    make the same calls.
    """

    def __init__(
        self,
        *,
        heads: int,
        head_dim: int,
        max_tokens: int,
        steps: int,
        blocks: int = 1,
        sparsity: Sparsity | None = None,
        seed: int = 0,
        context_group: "distributed.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        if context_group is not None and not isinstance(context_group, distributed.ProcessGroup):
            raise TypeError(
                f"context_group is {context_group!r}; it must be a process group that this rank "
                "belongs to, such as mesh.get_group('context')"
            )
        self.heads = heads
        self.head_dim = head_dim
        self.sparsity = sparsity or Sparsity()
        sizes = {"blocks": blocks, "heads": heads, "head_dim": head_dim, "max_tokens": max_tokens}
        sizes |= {"steps": steps, "seed": seed}
        for name, size in sizes.items():
            if size != int(size):
                raise ValueError(f"{name} is {size}; it must be a whole number")
        self._engine = Engine(
            {name: int(size) for name, size in sizes.items()},
            as_settings(self.sparsity),
            context_group if context_group is not None and context_group.size() > 1 else None,
        )
        self._blocks = [BlockAttention(self, block) for block in range(int(blocks))]
        vars(self)["_buffers"] = StateEntries(self._engine)

    @property
    def context_group(self) -> "distributed.ProcessGroup | None":
        """The context-parallel process group, or None if this rank holds whole clips."""
        return self._engine.context_group

    @property
    def force_dense(self) -> bool:
        """While this is true, every head uses dense attention.

        A backward pass always uses the value that its forward pass used.
        """
        return self._engine.force_dense.value

    @force_dense.setter
    def force_dense(self, dense: bool) -> None:
        self._engine.force_dense.set(dense)

    @property
    def stage(self) -> Literal["dense", "sparse"]:
        return "sparse" if self._engine.sparse() else "dense"

    def freeze(self) -> Self:
        """Stops the predictors and densities from changing. Final dense steps still happen."""
        self._engine.frozen = True
        return self

    def calibrate(
        self,
        run: Callable[[], object],
        steps: int = 20,
        group: "distributed.ProcessGroup | None" = None,
    ) -> StepReport:
        """Learns predictors and densities for sparse inference, and freezes them.

        `run` is your function that runs the model. It is called `steps` times, without gradients,
        and the model's weights do not change. Each call should use realistic inputs at a range of
        noise levels, as a short generation does. On success, the result replaces whatever the
        module had learnt before. `group` has the same meaning as in `step`.
        """
        if steps < 1:
            raise ValueError(f"steps is {steps}; it must be at least 1")
        engine = self._engine
        before = self.sparsity, engine.instances.state(), engine.frozen
        try:
            self._restart(export.for_inference(self.sparsity, steps), {}, frozen=False)
            engine.calibrating = True
            for _ in range(steps):
                with torch.no_grad():
                    run()
                report = self.step(group)
            if report.stage == "dense":
                raise ValueError("each call to calibrate's function must run this model")
        except BaseException:
            self._restart(*before)
            raise
        finally:
            engine.calibrating = False
        self.freeze()
        return report

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the predictors and densities for sparse inference, to a folder or a file."""
        engine = self._engine
        export.write_export(
            export.file_at(path), engine.sizes, self.sparsity, engine.instances.state()
        )

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Loads a file from `save` or `dsv export`. The module is then sparse and frozen."""
        stored = export.read_export(export.file_at(path), self._engine.sizes)
        self._engine.sizes = self._engine.sizes | {"max_tokens": stored.max_tokens}
        self._restart(stored.sparsity, stored.state, frozen=True)
        return self

    def _restart(self, sparsity: Sparsity, state: State, frozen: bool) -> None:
        self.sparsity = sparsity
        self._engine.settings, self._engine.frozen = as_settings(sparsity), frozen
        self._engine.load_state(state)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        grid: Grid | TokenSequence,
        block: int | None = None,
        **options: Any,  # noqa: ANN401 (BlockAttention declares them)
    ) -> Tensor:
        """Computes one block's attention. `BlockAttention.__call__` describes the arguments."""
        if block is None and len(self._blocks) > 1 and options.get("cache") is not None:
            raise TypeError(
                f"give block with a cache; otherwise the model's {len(self._blocks)} blocks would "
                "overwrite each other's keys"
            )
        return self.for_block(0 if block is None else block)(query, key, value, grid, **options)

    def observe(
        self, query: Tensor, key: Tensor, value: Tensor, grid: Grid | TokenSequence, block: int = 0
    ) -> None:
        """Learns from the recorded tensors of whole clips, without computing an output."""
        query, key, value = (
            to_token_order(_for_kernels(rows), 2, grid).transpose(1, 2)
            for rows in (query, key, value)
        )
        self._engine.observe(
            block, query, key, value, as_sequence(grid)._replace(before=0, after=0).encode()
        )

    def for_block(self, block: int) -> "BlockAttention":
        """Returns one block's attention. Blocks that each store theirs can share compiled code."""
        if not 0 <= block < len(self._blocks):
            raise IndexError(f"block is {block}; the model has {len(self._blocks)}")
        return self._blocks[block]

    @property
    def check_is_due(self) -> bool:
        """Whether the next call to `step` will compare the gradient with the dense one."""
        return self._engine.check_is_due()

    def step(
        self,
        group: "distributed.ProcessGroup | None" = None,
        *,
        closure: Closure | None = None,
        parameters: Iterable[Tensor] | None = None,
    ) -> StepReport:
        """Updates the predictors and densities. Call it after each training step's backward pass.

        If the model made no training pass in the step, nothing is learnt. Under
        `torch.distributed`, every rank of `group` (by default, all ranks) must call this, because
        the ranks pool their statistics. `group` must include every rank of `context_group`.

        When `check_is_due` is true, this calls `closure` twice, to compare the gradients of
        `parameters` under sparse and exact attention. The closure must run a forward pass on a
        training batch, and return the loss, or the loss and the prediction. The comparison leaves
        your gradients and the global random number generators unchanged.
        """
        if (closure is None) != (parameters is None):
            raise TypeError(
                "give closure and parameters together, as in parameters=model.parameters()"
            )
        check = None
        if closure is not None and parameters is not None and self.check_is_due:
            check = Check(closure, [weight for weight in parameters if weight.requires_grad])
        if group is not None and self.context_group is not None:
            members = distributed.get_process_group_ranks
            if missing := sorted(set(members(self.context_group)) - set(members(group))):
                raise ValueError(f"step's group lacks the ranks {missing} of the context group")
        return self._engine.step(group, check)

    def shard(
        self, tensor: Tensor, dim: int, grid: Grid | TokenSequence, *, in_token_order: bool = False
    ) -> Tensor:
        """Returns this rank's share of a tensor that has an entry for each token along `dim`."""
        shard = self.find_shard(grid, tensor.device, in_token_order)
        if tensor.shape[dim] != sum(shard.counts):
            raise ValueError(
                f"the tensor has {tensor.shape[dim]} tokens along dimension {dim}; "
                f"{grid} has {sum(shard.counts)}"
            )
        return tensor if self.context_group is None else tensor.index_select(dim, shard.tokens)

    def gather(
        self, tensor: Tensor, dim: int, grid: Grid | TokenSequence, *, in_token_order: bool = False
    ) -> Tensor:
        """Undoes `shard`, and returns the whole tensor on every rank.

        If all ranks compute the same loss from it, the mean of their gradients is correct.
        """
        shard = self.find_shard(grid, tensor.device, in_token_order)
        if tensor.shape[dim] != len(shard.tokens):
            raise ValueError(
                f"the tensor has {tensor.shape[dim]} tokens along dimension {dim}; "
                f"this rank holds {len(shard.tokens)} of {grid}"
            )
        if self.context_group is None:
            return tensor
        joined = self._blocks[0].join_ranks(tensor, dim, shard.counts)
        return permute(joined, dim, shard.unjoined, shard.joined)

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # PyTorch leaves it unannotated.
    def find_shard(
        self, grid: Grid | TokenSequence, device: torch.device, in_token_order: bool = False
    ) -> Shard:
        return self._engine.shard(as_sequence(grid), in_token_order, device)

    def _save_to_state_dict(
        self, destination: dict[str, Tensor], prefix: str, keep_vars: bool
    ) -> None:
        state = self._engine.instances.state()
        destination.update({prefix + name: tensor for name, tensor in state.items()})

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *_: object) -> None:
        """Loads the state, or does nothing if it is absent, as in a dense model's checkpoint."""
        state = {
            name.removeprefix(prefix): tensor.detach().to("cpu", copy=True)
            for name, tensor in state_dict.items()
            if name.startswith(prefix)
        }
        if state:
            self._engine.load_state(state)

    # The next two methods expose the state as attributes; state_entries.py explains why.

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._engine.instances.state().items():
            yield f"{prefix}.{name}" if prefix else name, tensor

    def __getattr__(self, name: str) -> Any:  # noqa: ANN401 (as nn.Module's)
        engine = vars(self).get("_engine")
        if engine and any(known.startswith(f"{name}.") for known in engine.instances.state_names):
            return StateFolder(engine, name)
        return super().__getattr__(name)


class BlockAttention:
    """The attention of one transformer block. `SparseAttention.for_block` returns it."""

    def __init__(self, attention: SparseAttention, block: int) -> None:
        self._attention = attention
        self._handle = operators.Handle(attention._engine, block)
        self._whole_clips = attention.context_group is None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        grid: Grid | TokenSequence,
        *,
        global_mask: Tensor | None = None,
        global_counts: Tensor | Sequence[int] | None = None,
        noise_level: Tensor | Sequence[float] | Sequence[Sequence[float]] | float | None = None,
        fingerprints: Tensor | None = None,
        cache: Chunk | None = None,
        scale: float | None = None,
        in_token_order: bool = False,
        training: bool | None = None,
    ) -> Tensor:
        """Takes and returns [batch, heads, tokens, head_dim]. Apply RoPE before the call.

        Keys and values may have fewer heads, as with `enable_gqa`. On a GPU, float16 inputs are
        computed in bfloat16. `grid` is the clip's frames, height and width in tokens. Pass a
        `TokenSequence` instead for causal attention, packed clips or global (non-video) tokens.

        Tokens are in row-major order: frame, then row, then column. If the model calls
        `to_token_order` once on its input, set `in_token_order`, which saves four copies a block.

        To hide global tokens that are padding, pass either `global_mask`, [batch, global tokens],
        which is false for padding, or `global_counts`, each clip's number of real global tokens.
        `noise_level` ranges from 0 (clean) to 1. It is one number, [batch], or [batch, n] with a
        level for each packed clip, chunk or frame. Under teacher forcing, give the noisy copy's
        levels. Counts and levels are read on the CPU, so GPU tensors cause a synchronisation.

        `scale` multiplies the logits, and defaults to 1 / sqrt(head_dim). `training` overrides the
        module's mode. Passes whose clips have equal `fingerprints`, from
        `dsv.attention.fingerprints`, share one selection of keys.

        `cache` is the current chunk of a `KeyCache`. The tensors and the grid then cover only that
        chunk, and its queries also see the cached keys of earlier chunks.
        """
        # Forward-mode autograd would silently return zeros for this custom operator.
        if forward_ad._current_level >= 0:
            raise NotImplementedError(
                "sparse attention has no forward-mode derivative, which torch.func.jvp and "
                "torch.autograd.forward_ad need; use dense attention in that pass"
            )
        if scale is not None:
            query = query * (scale * self._attention.head_dim**0.5)
        if cache is None:
            sequence = as_sequence(grid)
        else:
            sequence = checked_chunk(cache).checked_sequence(grid, in_token_order)
        inputs = self._checked([query, key, value], sequence)
        dtype = inputs[0].dtype
        inputs = [_for_kernels(rows).transpose(1, 2) for rows in inputs]
        mask = _padding_mask(global_mask, global_counts, query, sequence.global_tokens)
        if isinstance(noise_level, Tensor):
            noise_level = noise_level.detach()
        elif noise_level is not None:
            noise_level = torch.tensor(noise_level, device="cpu")

        sizes = sequence.encode()
        reordered = not in_token_order or sequence.before > 0
        if reordered:
            order, inverse = (
                operators.local_order(
                    self._handle.tensor, sizes, in_token_order, query.shape[2], query.device
                )
                if cache is None
                else torch.ops.dsv.token_order(sizes, query.device)
            )
            inputs = [permute(rows, 1, order, inverse) for rows in inputs]
        output = operators.self_attention(
            *inputs,
            self._handle.tensor,
            mask,
            noise_level,
            fingerprints,
            None if cache is None else cache.handle,
            sizes,
            self._attention.training if training is None else training,
            torch.is_grad_enabled(),
        )
        return (
            (permute(output, 1, inverse, order) if reordered else output).transpose(1, 2).to(dtype)
        )

    def join_ranks(self, tensor: Tensor, dim: int, counts: Sequence[int]) -> Tensor:
        """Concatenates all the context ranks' tensors along `dim`. `counts` has their lengths."""
        rows, ranks = tensor.movedim(dim, 0), len(counts)
        # Unlike all_gather, all_to_all takes parts of unequal sizes on every back end.
        sent = rows.expand(ranks, *rows.shape).flatten(0, 1)
        joined: Tensor = operators.all_to_all(
            sent, self._handle.tensor, [*counts], [rows.shape[0]] * ranks
        )
        return joined.movedim(0, dim)

    def _checked(self, inputs: list[Tensor], sequence: TokenSequence) -> list[Tensor]:
        query, attention = inputs[0], self._attention
        tokens = sequence.video_tokens + sequence.global_tokens
        if not self._whole_clips and query.dim() == 4:
            tokens = query.shape[2]  # The operators check this rank's number of tokens.
        shape = (*query.shape[:1], attention.heads, tokens, attention.head_dim)
        key_heads = inputs[1].shape[1] if inputs[1].dim() == 4 else attention.heads
        of_keys = (*shape[:-3], key_heads, *shape[-2:])
        shapes = [tuple(tensor.shape) for tensor in inputs]
        if shapes != [shape, of_keys, of_keys] or key_heads == 0 or attention.heads % key_heads:
            raise ValueError(
                f"query, key and value are {shapes}; for {sequence} each must be "
                f"[batch, heads, tokens, head_dim] = {shape}, except that key and value may have "
                f"a number of heads that divides {attention.heads}. The keys of earlier frames "
                "belong in a dsv.KeyCache"
            )
        if torch.is_autocast_enabled(query.device.type) and query.dtype != torch.float64:
            inputs = [tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in inputs]
        if any(rows.dtype != inputs[0].dtype or rows.device != query.device for rows in inputs):
            kinds = [f"{tensor.dtype} on {tensor.device}" for tensor in inputs]
            raise ValueError(
                f"query, key and value are {kinds}; they must have the same dtype and device"
            )
        return inputs


def _for_kernels(rows: Tensor) -> Tensor:
    """Casts float16 to bfloat16 for the sparse kernels, on compute capability 8 or later."""
    if rows.dtype != torch.float16 or not rows.is_cuda:
        return rows
    return rows.bfloat16() if torch.cuda.get_device_properties(rows.device).major >= 8 else rows


def _padding_mask(
    mask: Tensor | None, counts: Tensor | Sequence[int] | None, query: Tensor, tokens: int
) -> Tensor | None:
    shape = (query.shape[0], tokens)
    if counts is not None:
        if mask is not None:
            raise ValueError("give global_mask or global_counts, not both")
        counts = counts if isinstance(counts, Tensor) else torch.tensor(counts, device="cpu")
        if counts.shape != shape[:1]:
            raise ValueError(f"global_counts is {tuple(counts.shape)}; it must be {shape[:1]}")
        mask = operators.padding_mask(counts, tokens)
    if mask is None:
        return None
    # A float mask is ambiguous, because 0 means "visible" in an additive mask.
    if mask.shape != shape or mask.is_floating_point():
        raise ValueError(
            f"global_mask is {mask.dtype} {tuple(mask.shape)}; it must be bool or integer "
            f"[batch, global tokens] = {shape}"
        )
    return mask.to(query.device, torch.bool) if tokens else None
