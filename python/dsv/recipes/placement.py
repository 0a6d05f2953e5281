"""Puts the models on this rank's device: FSDP2, offloading and torch.compile."""

import math
import os
from collections.abc import Mapping

import torch
from torch import Tensor, distributed, nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from dsv.diffusers.enable import find_model
from dsv.recipes import settings
from dsv.recipes.memory import MemoryPlan, Workload, plan_memory
from dsv.recipes.models import Model, transformers_of
from dsv.v1.job_spec_pb2 import JobSpec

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


def place(models: Mapping[str, Model], mesh: Mesh, tokens: int, training: bool) -> MemoryPlan:
    """`tokens` is the number of tokens in the largest pass."""
    plan = plan_memory(models, Workload(tokens, mesh.ranks, mesh.context_ranks), training)
    for model in models.values():
        model.offload(plan.offloaded_blocks)
    for transformer in transformers_of(models):
        if models["student"].family.spec.training.compile:
            _compile_blocks(transformer)
        if mesh.ranks > 1 or plan.streamed_blocks:
            _shard(transformer, mesh, plan.streamed_blocks)
        else:
            transformer.to(mesh.device)
    return plan


def _compile_blocks(transformer: nn.Module) -> None:
    torch._dynamo.config.recompile_limit = _MOST_GRAPHS
    # A graph that is compiled for a new size may also fit the earlier sizes. This keeps the older
    # graph first in line, since a checkpoint must be recomputed by the graph that first ran it.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    for block in find_model(transformer).blocks:
        block.compile()


def _shard(transformer: nn.Module, mesh: Mesh, streamed_blocks: int) -> None:
    """Applies FSDP2. LoRAs are small, so every rank keeps them whole and on its device."""
    loras = {weight for name, weight in transformer.named_parameters() if ".lora_" in name}
    for weight in loras:
        weight.data = weight.data.to(mesh.device)
    everyone = init_device_mesh(mesh.device.type, (mesh.ranks,))
    on_host = CPUOffloadPolicy(pin_memory=mesh.device.type == "cuda")
    for index, module in enumerate([*find_model(transformer).blocks, transformer]):
        fully_shard(
            module,
            mesh=everyone,
            reshard_after_forward=True,
            offload_policy=on_host if index < streamed_blocks else OffloadPolicy(),
            ignored_params=loras,
        )
