"""Fine-tunes a LoRA on Wan with sparse attention, FSDP2 and context parallelism.

    dsv prepare ./clips --out data --model Wan2.1-T2V-1.3B-Diffusers
    torchrun --nproc-per-node 8 examples/fine_tune.py --context-ranks 4 --batch 2 \
        --model Wan2.1-T2V-1.3B-Diffusers/transformer --data data --out run

If you run it again, on any number of ranks, it resumes from its newest checkpoint. It also runs as
a job on a cluster; see docs/programs.md. The LoRA is written to the run's folder `files`.
"""

import argparse
import json
import math
import os
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from diffusers.loaders.lora_pipeline import WanLoraLoaderMixin
from peft import LoraConfig
from safetensors.torch import load_file
from torch import distributed
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import dsv
import dsv.job

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
for name in ("--model", "--data"):
    parser.add_argument(name, type=Path, required=True)
parser.add_argument("--out", type=Path, help="under a cluster, the job sets this and the next two")
parser.add_argument("--steps", type=int, help="1,000 by default")
parser.add_argument("--save-every", type=int, default=500)
parser.add_argument("--batch", type=int, default=1, help="clips in a step, over all ranks")
parser.add_argument("--context-ranks", type=int, default=1, help="ranks that split each clip")
parser.add_argument("--sparsity", type=json.loads, default={}, help="dsv.Sparsity's keys, as JSON")
parser.add_argument("--fp64", action="store_true", help="on the CPU, to compare runs exactly")
args = parser.parse_args()

full = torch.float64 if args.fp64 else torch.float32
on_gpu = torch.cuda.is_available() and not args.fp64
device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", full)
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
distributed.init_process_group("nccl" if on_gpu else "gloo")
ranks = distributed.get_world_size()
context_ranks = min(args.context_ranks, ranks)
groups = ranks // context_ranks
if ranks % context_ranks or args.batch % groups:
    parser.error("--context-ranks must divide the ranks, and their quotient must divide --batch")
mesh = init_device_mesh(device, (groups, context_ranks), mesh_dim_names=("data", "context"))
job = dsv.job.connect(output=args.out, steps=args.steps, save_every=args.save_every)

torch.manual_seed(0)
model = WanTransformer3DModel.from_pretrained(args.model).type(full).train()
model.add_adapter(
    LoraConfig(r=32, lora_alpha=32, target_modules=["to_q", "to_k", "to_v", "to_out.0"])
)
model.enable_gradient_checkpointing()
manifest = json.loads((args.data / "manifest.json").read_text())
clips = [clip for clip in manifest["clips"] if clip["split"] == "train"]
attention = dsv.enable_sparse_attention(
    model,
    max_tokens=max(math.prod(c["shape"][1:]) for c in clips) // math.prod(model.config.patch_size),
    steps=job.total_steps,
    sparsity=dsv.Sparsity(**args.sparsity),
    context_group=mesh.get_group("context"),
)
job.attach(attention)
# FSDP averages gradients over all the ranks, which context parallelism needs too. The blocks'
# inputs are not cast, so that RoPE and the timestep keep their precision.
precision = MixedPrecisionPolicy(dtype, full, cast_forward_inputs=False)
everyone = init_device_mesh(device, (ranks,))
for module in [*model.blocks, model]:
    fully_shard(module, mesh=everyone, mp_policy=precision)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4)

lora_only = states.StateDictOptions(ignore_frozen_params=True, strict=False)
if job.checkpoint:
    weights, moments = states.get_state_dict(model, optimizer, options=lora_only)
    state = {"model": weights, "optimizer": moments, "attention": attention}
    load(state, checkpoint_id=job.checkpoint)
    states.set_model_state_dict(model, weights, options=lora_only)
    states.set_optimizer_state_dict(model, optimizer, moments, options=lora_only)

for step in job.steps():
    total = torch.zeros((), dtype=full, device=device)
    for index in range(mesh.get_local_rank("data"), args.batch, groups):
        # The ranks of a context group draw the same clip, noise and timestep.
        generator = torch.Generator().manual_seed(step * args.batch + index)
        clip = clips[int(torch.randint(len(clips), (), generator=generator))]
        tensors = load_file(args.data / clip["file"])
        video, text = (tensors[name][None].to(device, full) for name in ("video", "text"))
        text = torch.nn.functional.pad(text, (0, 0, 0, manifest["text_tokens"] - text.shape[1]))
        noise = torch.randn(video.shape, generator=generator).to(device, full)
        level = torch.randn(1, generator=generator).sigmoid().to(device, full)

        velocity = model(video.lerp(noise, level).to(dtype), 1000 * level, text.to(dtype)).sample
        loss = (velocity.to(full) - (noise - video)).square().mean() * groups / args.batch
        loss.backward()
        total += loss.detach() / ranks
    optimizer.step()
    optimizer.zero_grad()
    report = attention.step()

    distributed.all_reduce(total)
    job.report(report, loss=total)
    if distributed.get_rank() == 0:
        line = {"step": step, "loss": total.item(), "density": report.density}
        print(json.dumps(line | {"rebalanced": report.rebalanced}), flush=True)
    if job.should_save:
        weights, moments = states.get_state_dict(model, optimizer, options=lora_only)
        state = {"model": weights, "optimizer": moments, "attention": attention}
        with job.saving() as folder:
            save(state, checkpoint_id=folder)

# Save the LoRA in the format that a diffusers pipeline's load_lora_weights reads.
whole = states.StateDictOptions(ignore_frozen_params=True, full_state_dict=True, cpu_offload=True)
if job.finished and (weights := states.get_model_state_dict(model, options=whole)):
    lora: dict[str, Any] = {
        name.replace(".default", ""): tensor for name, tensor in weights.items()
    }
    WanLoraLoaderMixin.save_lora_weights(job.output, transformer_lora_layers=lora)
distributed.barrier()  # A rank that exits straight after a collective can abort in Gloo's thread.
distributed.destroy_process_group()
