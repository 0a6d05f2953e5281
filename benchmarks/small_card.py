"""Trains LoRAs of released models' sizes, on random weights, with and without a cap on the GPU.

  wan          Wan 14B at 480p and 81 frames, with all of the GPU
  wan_capped   the same under --cap-gib
  wan_products all of the GPU, and FP8 products
  two_experts  both experts of Wan 2.2 A14B in one job, under the cap
  hunyuan      HunyuanVideo 1.5 at 480p and 121 frames, under the cap

It needs 45 GB of disk and, for two experts, 80 GB of host memory. Each gives a line of JSON.

    python -m benchmarks.small_card [--variants ...] [--blocks N]
"""

import argparse
import json
import os
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import diffusers
import torch
from safetensors.torch import save_file

from dsv.trials.diffusers_flow import Transformer
from reference.diffusers_models import write_data_for
from reference.trainer import Attempt, Message

GIB = 2**30
VARIANTS = ("wan", "wan_capped", "wan_products", "two_experts", "hunyuan")
# An expert's first step is dense, and its second still allocates new memory, so neither is timed.
WARM_UP_STEPS = 2


def write_random_model(model: Transformer, folder: Path, device: str) -> Path:
    """`model` is on the meta device. Each block gets a file, so little is in memory at once."""
    model.save_config(folder)
    files: dict[str, dict[str, torch.Size]] = {}
    for name, tensor in model.state_dict().items():
        block = re.match(r"(transformer_)?blocks\.(\d+)", name)
        files.setdefault(f"{block[2] if block else 'rest'}.safetensors", {})[name] = tensor.shape
    for file, shapes in files.items():
        tensors = {}
        for name, shape in shapes.items():
            values = torch.randn(shape, device=device, dtype=torch.bfloat16)
            gain = len(shape) == 1 and name.endswith("weight")
            scale = (shape.numel() / shape[0]) ** -0.5 if len(shape) > 1 else 0.02
            tensors[name] = (values * scale + gain).cpu()
        save_file(tensors, folder / file)
    index = {"weight_map": {name: file for file, shapes in files.items() for name in shapes}}
    (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps(index))
    return folder


def base_job(family: str, folder: Path, arguments: argparse.Namespace) -> Message:
    """Writes the family's weights and one clip, unless they are there."""
    heads = arguments.heads
    model: Transformer
    with torch.device("meta"):
        if family == "wan":
            model = diffusers.WanTransformer3DModel(
                num_layers=arguments.blocks or 40,
                num_attention_heads=heads or 40,
                ffn_dim=13824 * (heads or 40) // 40,
            )
        else:
            model = diffusers.HunyuanVideo15Transformer3DModel(
                num_layers=arguments.blocks or 54, num_attention_heads=heads or 16, task_type="t2v"
            )
    frames, height, width = (21, 60, 104) if family == "wan" else (31, 30, 53)
    if not folder.exists():
        write_random_model(model, folder / "model", arguments.device)
        cells = (arguments.latent_frames or frames, height, width)
        write_data_for(model, folder / "data", [cells], text_tokens=512 if family == "wan" else 256)
    return {
        "data": str(folder / "data"),
        "steps": 1000,
        "model": {"pretrained": str(folder / "model")},
        "lora": {"rank": 32},
        "training": {"timestep_shift": 5},
        "sparsity": {
            "density": 0.125,
            "max_dense_steps": 1,
            "ramp_steps": 0,
            "dense_above": 1,
            "check_every_steps": 0,
        },
    }


def used_gpu_bytes(device: str) -> int:
    if device == "cpu":
        return 0
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def measure(job: Message, folder: Path, device: str, timed_steps: int) -> dict[str, Any]:
    experts = ("high", "low") if "pretrained_low_noise" in job["model"] else ("",)
    start, used_before, most_used = time.monotonic(), used_gpu_bytes(device), 0
    with Attempt(job, folder, device=device, threads=os.cpu_count() or 1) as run:
        timed: list[list[Message]] = [[]]
        while min(map(len, timed)) < timed_steps:
            run.wait_for_step(len(run.all("step")) + 1)
            most_used = max(most_used, used_gpu_bytes(device) - used_before)
            timed = [
                [step for step in run.all("step") if step["expert"] == name][WARM_UP_STEPS:]
                for name in experts
            ]
        status = Path(f"/proc/{run.processes[0].pid}/status").read_text()
    host_kib = max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))
    steps = [step for each in timed for step in each]
    [started] = run.all("started")
    return {
        "tokens": int(started["max_tokens"]),
        "step_seconds": statistics.median(step["step_seconds"] for step in steps),
        "density": steps[-1]["density"],
        "losses": run.figures("loss"),
        "tensor_peak_gib": run.figures("peak_memory_bytes")[-1] / GIB,
        "predicted_peak_gib": int(started["predicted_peak_bytes"]) / GIB,
        "process_gpu_gib": most_used / GIB,
        "host_gib": host_kib / 2**20,
        "memory_savings": started["memory_savings"],
        "seconds_in_all": time.monotonic() - start,
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--cap-gib", type=float, default=22)
    parser.add_argument("--steps", type=int, default=1, help="timed steps, of each expert")
    parser.add_argument("--device", default="cuda:0")
    for size in ("--blocks", "--heads", "--latent-frames"):
        parser.add_argument(size, type=int, help="in place of the released size")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as work:
        for variant in arguments.variants:
            family = "hunyuan" if variant == "hunyuan" else "wan"
            job = base_job(family, Path(work, family), arguments)
            if variant == "wan_products":
                job["training"]["precision"] = "PRECISION_FP8"
            elif variant != "wan":
                job["training"]["memory_limit_gib"] = arguments.cap_gib
            if variant == "two_experts":
                job["model"]["pretrained_low_noise"] = job["model"]["pretrained"]
            try:
                result = measure(
                    job, Path(work, "runs", variant), arguments.device, arguments.steps
                )
            except RuntimeError as error:
                result = {"error": str(error)[-1500:]}
            print(json.dumps({"variant": variant} | result), flush=True)


if __name__ == "__main__":
    main()
