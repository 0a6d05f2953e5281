"""Puts the models on this rank's device: FSDP2, offloading and torch.compile."""

import itertools
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, distributed, nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from dsv.diffusers.enable import find_model
from dsv.errors import UsageError
from dsv.recipes import settings
from dsv.recipes.models import Model
from dsv.v1.job_spec_pb2 import JobSpec
from dsv.v1.training_spec_pb2 import RECOMPUTE_NONE

_GIB = 2**30
# CUDA's context, the libraries' workspaces and the allocator's slack take about this much.
_RESERVED_GPU_BYTES = 2 * _GIB
# A block needs a graph for each LoRA, with and without gradients, and more for other clip sizes.
_MOST_GRAPHS = 64


def join_ranks() -> None:
    """Joins the ranks that torchrun's variables name. Without those, this is the only rank."""
    backend = "gloo"
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count())
        backend = "cpu:gloo,cuda:nccl"
        # Clips of many sizes would otherwise fragment the memory that the plan counts on.
        if not os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        distributed.init_process_group(backend)
    else:
        distributed.init_process_group(backend, store=HashStore(), rank=0, world_size=1)


class Mesh:
    """The ranks form data-parallel groups. Each takes its own clips, and splits their tokens."""

    def __init__(self, spec: JobSpec) -> None:
        self.rank, self.ranks = distributed.get_rank(), distributed.get_world_size()
        self.groups = spec.parallel.data_parallel or math.gcd(self.ranks, spec.training.batch_size)
        self.context_ranks = self.ranks // self.groups
        self.group = self.rank // self.context_ranks
        self.context_group = None
        if self.context_ranks > 1:
            self.context_group, _ = distributed.new_subgroups(self.context_ranks)
        self.device = torch.empty(0, device=settings.device_type(spec)).device

    def mean(self, values: Mapping[str, Tensor]) -> dict[str, float]:
        """Each value's mean over the ranks."""
        stacked = torch.stack(list(values.values())) / self.ranks
        distributed.all_reduce(stacked)
        return dict(zip(values, stacked.tolist(), strict=True))


@dataclass(frozen=True)
class MemoryPlan:
    streamed_blocks: int
    """The number of blocks whose frozen weights stay in host memory until they run."""
    offloaded_blocks: int
    """The number of blocks that keep no activations on the device for the backward pass."""
    peak_bytes: int
    """An estimate of the memory that tensors take on one rank."""

    def describe_savings(self, blocks: int) -> str:
        counts = {"frozen weights": self.streamed_blocks, "activations": self.offloaded_blocks}
        parts = [f"{what} of {count}" for what, count in counts.items() if count]
        if not parts:
            return ""
        return f"The {' and the '.join(parts)} of the {blocks} blocks stay in host memory"


def place(models: Mapping[str, Model], mesh: Mesh, tokens: int, training: bool) -> MemoryPlan:
    """`tokens` counts those of the largest pass. LoRAs are small, so they are not sharded."""
    spec = models["student"].family.spec
    plan = _plan_memory(models, mesh, tokens, training)
    for model in models.values():
        model.offload(plan.offloaded_blocks)
    for transformer in _transformers(models):
        blocks = find_model(transformer).blocks
        if spec.training.compile:
            torch._dynamo.config.recompile_limit = _MOST_GRAPHS
            # A rollout with a short last chunk compiles a second graph that also fits the earlier
            # chunks. Their checkpoints must be recomputed by the graph that first ran them.
            torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
            for block in blocks:
                block.compile()
        if mesh.ranks == 1 and not plan.streamed_blocks:
            transformer.to(mesh.device)
            continue
        loras = {weight for name, weight in transformer.named_parameters() if ".lora_" in name}
        for weight in loras:
            weight.data = weight.data.to(mesh.device)
        everyone = init_device_mesh(mesh.device.type, (mesh.ranks,))
        on_host = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
        for index, module in enumerate([*blocks, transformer]):
            fully_shard(
                module,
                mesh=everyone,
                reshard_after_forward=True,
                offload_policy=on_host if index < plan.streamed_blocks else OffloadPolicy(),
                ignored_params=loras,
            )
    return plan


def _plan_memory(
    models: Mapping[str, Model], mesh: Mesh, tokens: int, training: bool
) -> MemoryPlan:
    """Streams and offloads as few blocks as will make the job fit, or refuses it."""
    student = models["student"]
    spec, blocks = student.family.spec, find_model(student.transformer).blocks
    most_streamed = len(blocks) if spec.lora.rank else 0
    if spec.training.stream_blocks > most_streamed:
        raise UsageError(
            f"training.stream_blocks is {spec.training.stream_blocks}; allowed: at most the "
            f"{most_streamed} blocks that a LoRA leaves frozen"
        )
    most_offloaded = len(blocks) if training and spec.training.recompute != RECOMPUTE_NONE else 0
    if training and spec.training.offload_blocks > most_offloaded:
        raise UsageError(
            f"training.offload_blocks is {spec.training.offload_blocks}; allowed: at most the "
            f"{most_offloaded} blocks that are recomputed"
        )
    weights = [each for model in _transformers(models) for each in model.parameters()]
    trained = _bytes(weight for weight in weights if weight.requires_grad)
    frozen = _bytes(weights) - trained
    if training:  # A trained weight also has a gradient, two moments and perhaps an average.
        trained *= 5 if spec.training.ema_decay else 4
    block = _bytes(each for name, each in blocks[0].named_parameters() if ".lora_" not in name)
    running, kept = _activation_bytes_per_token(student)

    def token_bytes(offloaded: int) -> int:
        return running + ((len(blocks) - offloaded) * kept if training else 0)

    def peak(streamed: int, offloaded: int, tokens: int, ranks: int, context_ranks: int) -> int:
        sharded = frozen - streamed * block + (0 if spec.lora.rank else trained)
        # FSDP holds the block that runs, the next one, and a buffer for each.
        gathered = 4 * block if ranks > 1 or streamed else 0
        whole = gathered + (trained if spec.lora.rank else 0)
        return sharded // ranks + whole + tokens * token_bytes(offloaded) // context_ranks

    given = settings.named_keys(spec.training)
    streaming, offloading = (
        [given[key]] if key in given else range(most + 1)
        for key, most in (("stream_blocks", most_streamed), ("offload_blocks", most_offloaded))
    )
    limit = _memory_limit(spec, mesh.device)
    # Over several ranks, FSDP copies a streamed block while the one before it runs, so streaming is
    # the cheaper remedy. A single rank waits for each copy, so there offloading is.
    choices = sorted(
        itertools.product(streaming, offloading),
        key=lambda choice: choice if mesh.ranks == 1 else choice[::-1],
    )
    for streamed, offloaded in choices:
        if (needed := peak(streamed, offloaded, tokens, mesh.ranks, mesh.context_ranks)) <= limit:
            return MemoryPlan(streamed, offloaded, needed)

    remedies = []
    room = limit - peak(streamed, offloaded, 0, mesh.ranks, mesh.context_ranks)
    if (fewer := int(room) * mesh.context_ranks // token_bytes(offloaded)) > 0:
        remedies.append(f"clips of at most {fewer} tokens")
    for factor in (2, 4, 8, 16, 32):
        ranks = factor * mesh.ranks
        if peak(streamed, offloaded, tokens, ranks, factor * mesh.context_ranks) <= limit:
            remedies.append(f"parallel.ranks {ranks} with parallel.data_parallel {mesh.groups}")
            break
    remedies.append(f"{(needed - limit) / _GIB:.3g} GiB more memory on each rank")
    raise UsageError(
        f"the job needs about {needed / _GIB:.3g} GiB on each rank for passes of {tokens} tokens, "
        f"with {streamed} blocks in host memory, and has {limit / _GIB:.3g} GiB; it would fit with "
        + ", or with ".join(remedies)
    )


def _activation_bytes_per_token(model: Model) -> tuple[int, int]:
    """What a block takes while it runs, and what it keeps for the backward pass."""
    spec, found = model.family.spec, find_model(model.transformer)
    names = {name for group in model.family.lora_layers.values() for name in group}
    layers = [layer for name, layer in found.blocks[0].named_modules() if name in names]
    # A block holds the inputs and outputs of its linear layers, and as much again between them.
    one_block = 2 * sum(layer.in_features + layer.out_features for layer in layers)
    width = min(layer.in_features for layer in layers)
    # A checkpointed block keeps its input, attention's output, and lists of keys of half that size.
    kept = width + 3 * found.sizes["heads"] * found.sizes["head_dim"] // 2
    if spec.training.recompute == RECOMPUTE_NONE:
        kept = one_block
    size = settings.compute_dtype(spec).itemsize
    return one_block * size, kept * size


def _memory_limit(spec: JobSpec, device: torch.device) -> float:
    limit = spec.training.memory_limit_gib * _GIB or math.inf
    if device.type != "cuda":
        return limit
    free, total = torch.cuda.mem_get_info(device)
    if limit < total:  # The limit includes CUDA's context, which the allocator does not count.
        torch.cuda.set_per_process_memory_fraction(max(limit - _GIB, 0) / total, device)
    return max(min(limit, free + torch.cuda.memory_reserved(device)) - _RESERVED_GPU_BYTES, 0)


def _transformers(models: Mapping[str, Model]) -> list[nn.Module]:
    return list(dict.fromkeys(model.transformer for model in models.values()))


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
