"""Estimates a job's memory, and decides what it must keep on the host in order to fit its GPUs.

There are two remedies. A *streamed* block keeps its frozen weights in host memory until it runs.
An *offloaded* block keeps its saved input there, and recomputes its attention.
"""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, distributed

from dsv.diffusers.enable import find_model
from dsv.errors import UsageError
from dsv.recipes import settings
from dsv.recipes.models import Model, transformers_of
from dsv.v1.job_spec_pb2 import JobSpec
from dsv.v1.training_spec_pb2 import RECOMPUTE_NONE

_GIB = 2**30
# CUDA's context, the libraries' workspaces and the allocator's slack take about this much.
_RESERVED_GPU_BYTES = 2 * _GIB


@dataclass(frozen=True)
class MemoryPlan:
    streamed_blocks: int
    offloaded_blocks: int
    peak_bytes: int
    """An estimate of the device memory that tensors take on one rank."""

    def describe_savings(self, blocks: int) -> str:
        counts = {"frozen weights": self.streamed_blocks, "activations": self.offloaded_blocks}
        parts = [f"{what} of {count}" for what, count in counts.items() if count]
        if not parts:
            return ""
        return f"The {' and the '.join(parts)} of the {blocks} blocks stay in host memory"


@dataclass(frozen=True)
class Workload:
    tokens: int
    """The number of tokens in the largest pass."""
    ranks: int
    context_ranks: int
    """The number of ranks that split each clip."""


class _Estimate:
    """The bytes that one rank needs, for any workload and any use of the two remedies."""

    def __init__(self, models: Mapping[str, Model], training: bool) -> None:
        student = models["student"]
        spec, found = student.family.spec, find_model(student.transformer)
        self.blocks, block = len(found.blocks), found.blocks[0]
        self._block_weights = [w for name, w in block.named_parameters() if ".lora_" not in name]

        weights = [weight for model in transformers_of(models) for weight in model.parameters()]
        trained = _bytes(weight for weight in weights if weight.requires_grad)
        frozen = _bytes(weights) - trained
        if training:  # A trained weight also has a gradient, two moments and perhaps an average.
            trained *= 5 if spec.training.ema_decay else 4
        self._sharded, self._unsharded = (
            (frozen, trained) if spec.lora.rank else (frozen + trained, 0)
        )

        # The rest are bytes for each token.
        size = settings.compute_dtype(spec).itemsize
        names = {name for group in student.family.lora_layers.values() for name in group}
        layers = [layer for name, layer in block.named_modules() if name in names]
        # A running block holds its linear layers' inputs and outputs, and as much again between.
        widths: int = sum(layer.in_features + layer.out_features for layer in layers)
        self._running: int = 2 * size * widths
        attention: Any = block.get_submodule(found.family.layer)
        self._input: int = size * attention.to_q.in_features
        # A checkpointed block keeps its input and attention's output. We allow half as much again
        # as that output for its selection of keys.
        output: int = size * found.sizes["heads"] * found.sizes["head_dim"]
        self._kept: int = self._input + 3 * output // 2
        if spec.training.recompute == RECOMPUTE_NONE:
            self._kept = self._running
        if not training:
            self._kept = 0

    def token_bytes(self, offloaded: int) -> int:
        return self._running + (self.blocks - offloaded) * self._kept

    def on_device(self, work: Workload, streamed: int, offloaded: int) -> int:
        block = _bytes(self._block_weights)
        # FSDP holds the block that runs, the next one, and a buffer for each.
        gathered = 4 * block if work.ranks > 1 or streamed else 0
        weights = (self._sharded - streamed * block) // work.ranks + self._unsharded + gathered
        return weights + work.tokens * self.token_bytes(offloaded) // work.context_ranks

    def on_host(self, work: Workload, streamed: int, offloaded: int) -> int:
        block = sum(_pinned(weight.nbytes // work.ranks) for weight in self._block_weights)
        saved_input = _pinned(work.tokens * self._input // work.context_ranks)
        return streamed * block + offloaded * saved_input


def plan_memory(models: Mapping[str, Model], work: Workload, training: bool) -> MemoryPlan:
    """Streams and offloads as few blocks as will make the job fit, or refuses it."""
    spec, estimate = models["student"].family.spec, _Estimate(models, training)
    limit = _device_limit(spec)
    choices = _allowed_choices(spec, estimate.blocks, training)
    # Over several ranks, FSDP copies a streamed block while the one before it runs, so streaming is
    # the cheaper remedy. A single rank waits for each copy, so there offloading is.
    choices.sort(key=lambda choice: choice if work.ranks == 1 else choice[::-1])
    for choice in choices:
        if (needed := estimate.on_device(work, *choice)) <= limit:
            _check_host_memory(estimate.on_host(work, *choice))
            return MemoryPlan(*choice, needed)
    raise UsageError(_explain_misfit(estimate, work, limit, *choices[-1]))


def _allowed_choices(spec: JobSpec, blocks: int, training: bool) -> list[tuple[int, int]]:
    """The numbers of streamed and of offloaded blocks that the job's keys leave open."""

    def counts(key: str, most: int, which: str) -> Iterable[int]:
        given = settings.named_keys(spec.training).get(key)
        if given is not None and given > most:
            raise UsageError(
                f"training.{key} is {given}; allowed: at most the {most} blocks {which}"
            )
        return range(most + 1) if given is None else [given]

    frozen = blocks if spec.lora.rank else 0
    recomputed = 0 if spec.training.recompute == RECOMPUTE_NONE else blocks
    streamed = counts("stream_blocks", frozen, "that a LoRA leaves frozen")
    offloaded = counts("offload_blocks", recomputed, "that are recomputed") if training else [0]
    return list(itertools.product(streamed, offloaded))


def _explain_misfit(
    estimate: _Estimate, work: Workload, limit: float, streamed: int, offloaded: int
) -> str:
    remedies = []
    excess = estimate.on_device(work, streamed, offloaded) - limit
    fewer = work.tokens - math.ceil(excess * work.context_ranks / estimate.token_bytes(offloaded))
    if fewer > 0:
        remedies.append(f"clips of at most {fewer} tokens")
    for factor in (2, 4, 8, 16, 32):
        spread = Workload(work.tokens, factor * work.ranks, factor * work.context_ranks)
        if estimate.on_device(spread, streamed, offloaded) <= limit:
            groups = work.ranks // work.context_ranks
            remedies.append(f"parallel.ranks {spread.ranks} with parallel.data_parallel {groups}")
            break
    remedies.append(f"{excess / _GIB:.3g} GiB more memory on each rank")
    return (
        f"the job needs about {(limit + excess) / _GIB:.3g} GiB on each rank for passes of "
        f"{work.tokens} tokens, with {streamed} blocks in host memory, and has "
        f"{limit / _GIB:.3g} GiB; it would fit with {', or with '.join(remedies)}"
    )


def _device_limit(spec: JobSpec) -> float:
    """The bytes that tensors may take on the rank that has the least room.

    All ranks must make the same plan, since an offloaded block's attention communicates twice.
    """
    limit = spec.training.memory_limit_gib * _GIB or math.inf
    if settings.device_type(spec) == "cuda":
        free, total = torch.cuda.mem_get_info()
        if limit < total:  # The limit includes CUDA's context, which the allocator does not count.
            torch.cuda.set_per_process_memory_fraction(max(limit - _GIB, 0) / total)
        limit = max(min(limit, free + torch.cuda.memory_reserved()) - _RESERVED_GPU_BYTES, 0)
    least = torch.tensor(limit, dtype=torch.float64)
    distributed.all_reduce(least, distributed.ReduceOp.MIN)
    return float(least)


def _check_host_memory(of_one_rank: int) -> None:
    """Pinned memory cannot be swapped, so the system would kill a job that took too much."""
    needed = of_one_rank * int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if needed > (total := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise UsageError(
            f"to fit its GPUs, the job must keep {needed / _GIB:.3g} GiB in host memory, and this "
            f"machine has {total / _GIB:.3g} GiB; it would fit with that much host memory, or "
            "needs less with shorter clips or more GPU memory"
        )


def _pinned(size: int) -> int:
    """PyTorch rounds an allocation of pinned memory up to a power of two."""
    return 1 << (size - 1).bit_length()


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
