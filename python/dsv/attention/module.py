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
    """The self-attention of all of a model's blocks, which share one density budget.

    Call it in place of `scaled_dot_product_attention`, and call `step` after each optimiser step.
    It has no parameters: its predictors train themselves. Its state dictionary resumes it exactly.

    `max_tokens` is the number of video tokens in the largest clip, or under a mask the most keys
    that any query sees. `steps` is the length of the run, which sets the lengths of the dense
    stage, the ramp and the dense finish. The ranks of `context_group` split each clip's tokens, as
    `shard` says, and must make the same calls.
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
        """None if this rank holds whole clips."""
        return self._engine.context_group

    @property
    def force_dense(self) -> bool:
        """While set, every head runs dense, as it will in the exported model.

        A backward pass always follows the value that its forward pass had.
        """
        return self._engine.force_dense.value

    @force_dense.setter
    def force_dense(self, dense: bool) -> None:
        self._engine.force_dense.set(dense)

    @property
    def stage(self) -> Literal["dense", "sparse"]:
        return "sparse" if self._engine.sparse() else "dense"

    def freeze(self) -> Self:
        """Holds the predictors and budgets as they are. The run's dense finish still comes."""
        self._engine.frozen = True
        return self

    def calibrate(
        self,
        run: Callable[[], object],
        steps: int = 20,
        group: "distributed.ProcessGroup | None" = None,
    ) -> StepReport:
        """Learns predictors and budgets for sparse inference, with no training, and freezes them.

        `run` is called `steps` times, without gradients. Each call should run the model on inputs
        like those to come, at a range of noise levels; a short generation does. What the module
        had learnt before is replaced, unless this fails. `group` is as in `step`.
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
        """Writes the predictors and budgets for sparse inference, to a folder or a file."""
        engine = self._engine
        export.write_export(
            export.file_at(path), engine.sizes, self.sparsity, engine.instances.state()
        )

    def load(self, path: str | os.PathLike[str]) -> Self:
        """Runs sparse and frozen from now on, with what `save` or `dsv export` wrote."""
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
        """Attention in one block. `BlockAttention.__call__` describes the arguments."""
        if block is None and len(self._blocks) > 1 and options.get("cache") is not None:
            raise TypeError(
                f"give block with a cache; otherwise the model's {len(self._blocks)} blocks would "
                "overwrite each other's keys"
            )
        return self.for_block(0 if block is None else block)(query, key, value, grid, **options)

    def observe(
        self, query: Tensor, key: Tensor, value: Tensor, grid: Grid | TokenSequence, block: int = 0
    ) -> None:
        """Learns from and profiles whole clips' recorded tensors, without attending to them."""
        query, key, value = (
            to_token_order(_for_kernels(rows), 2, grid).transpose(1, 2)
            for rows in (query, key, value)
        )
        self._engine.observe(
            block, query, key, value, as_sequence(grid)._replace(before=0, after=0).encode()
        )

    def for_block(self, block: int) -> "BlockAttention":
        """One block's attention. Blocks that each keep theirs can share one compiled graph."""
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
        """Ends a training step, after its backward pass: predictors learn, and budgets move.

        If the model made no training pass in the step, nothing is learnt. Under
        `torch.distributed`, every rank of `group` (by default, all ranks) must call this, and they
        pool what they have seen. The group must hold the whole context group.

        Now and then the step calls `closure` twice, to compare the gradient of `parameters` with
        the one that exact attention gives. The closure runs a forward pass on a training batch, and
        returns the loss, or the loss and the prediction. No update or random number changes.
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
        """This rank's share of a whole sequence's tokens, or of anything given for each token."""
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
        """Undoes `shard`, on every rank.

        If each computes the same loss from the result, the mean of their gradients is the true one.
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
        """A dictionary with none of its keys, such as a dense model's, changes nothing."""
        state = {
            name.removeprefix(prefix): tensor.detach().to("cpu", copy=True)
            for name, tensor in state_dict.items()
            if name.startswith(prefix)
        }
        if state:
            self._engine.load_state(state)

    # state_entries.py explains these two.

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
    """One block's part of a `SparseAttention`."""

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
        """Takes and returns [batch, heads, tokens, head_dim]; queries and keys come after RoPE.

        Keys and values may have fewer heads, as under `enable_gqa`. On a GPU, float16 is computed
        in bfloat16. A `TokenSequence` as `grid` can make attention causal, or pack clips.

        Tokens run through `grid` with the width fastest. A model that calls `to_token_order` once,
        at its input, says so with `in_token_order` and saves four copies a block.

        No query sees a global token that is padding: one that is false in `global_mask`,
        [batch, global tokens], or that lies past its clip's entry in `global_counts`.
        `noise_level` runs from 0 (clean) to 1. It is one number, [batch], or [batch, n] with a
        level for each packed clip, chunk or frame; under teacher forcing these are the noisy
        copy's. Counts and levels are read on the CPU, so tensors on a GPU make the call wait.

        `scale` multiplies the logits, and defaults to 1 / sqrt(head_dim). `training` overrides the
        module's mode. Passes whose clips have equal `fingerprints`, from
        `dsv.attention.fingerprints`, share one selection of keys.

        With `cache`, the current chunk of a `KeyCache`, the tensors and the grid are that chunk's.
        Its queries also see the keys of the earlier chunks.
        """
        # A custom operator with no rule for tangents would give zeros in silence.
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
        """The context group's tensors, of `counts` tokens each, end to end along `dim`."""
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
            tokens = query.shape[2]  # The operators know this rank's share.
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
            raise ValueError(f"query, key and value are {kinds}; they must be alike")
        return inputs


def _for_kernels(rows: Tensor) -> Tensor:
    """The sparse kernels take only bfloat16, which GPUs have from compute capability 8 on."""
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
    # A mask of floats is ambiguous: in one that is added to the logits, 0 means "seen".
    if mask.shape != shape or mask.is_floating_point():
        raise ValueError(
            f"global_mask is {mask.dtype} {tuple(mask.shape)}; it must be bool or integer "
            f"[batch, global tokens] = {shape}"
        )
    return mask.to(query.device, torch.bool) if tokens else None
