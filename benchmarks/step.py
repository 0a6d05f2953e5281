"""Times a whole Wan-1.3B training step in dsv-trainer, beside the same step in PyTorch.

It first checks a small model's gradients against fp64. Every variant then gets the same random
clip, bf16 compute with fp32 weights, clipping and fused AdamW. Each keeps attention's output
and recomputes the rest of every block:

  torch_dense      torch.compile and cuDNN (the baseline)
  torch_PEER       the same with an installed peer. That is fa4_dense, or one that attends to fixed
                   random blocks and selects nothing: fa4, cudnn_blocks or flex
  dsv_dense        dsv-trainer
  dsv_sparse       the same with DSV: selection, predictors, profiler and tail are all counted
  dsv_sparse_fp8   dsv_sparse with FP8 products
  dsv_calibrated   dsv_sparse, in which heads run dense if the kernels' timings say that is faster

    python -m benchmarks.step --json [--tokens 32768 131072] [--blocks 30] [--variants ...]
"""

import argparse
import gc
import json
import os
import statistics
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config

from benchmarks.contenders import PEERS, Shape, installed_peers
from reference.comparison import GRADIENT_IN_MOMENT, worst_error
from reference.flow import Samples
from reference.torch_wan import Attend, Block, Wan, WanConfig, gradients, random_wan
from reference.trainer import Attempt, Message, read_slot, train, write_random_data

PEER_VARIANTS = {f"torch_{peer}": peer for peer in PEERS}
# These are each trainer variant's changes to the sparse job.
TRAINER_VARIANTS: dict[str, Message] = {
    "dsv_dense": {"attention": "ATTENTION_DENSE", "sparsity": {}},
    "dsv_sparse": {},
    "dsv_sparse_fp8": {"training": {"precision": "PRECISION_FP8", "recompute": "RECOMPUTE_ALL"}},
    "dsv_calibrated": {},
}
VARIANTS = ("torch_dense", *PEER_VARIANTS, *TRAINER_VARIANTS)
TEXT_TOKENS = 512
FRAME = (32, 32)  # In tokens.
# The first step compiles or is DSV's dense stage, and the second still allocates new memory.
WARM_UP_STEPS = 2

Result = dict[str, Any]


def log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def trainer_options(device: str) -> Message:
    return {"device": device, "threads": os.cpu_count() or 1}


def check_gradients(folder: Path, device: str) -> Result:
    """Checks that dsv-trainer's error against fp64 is at most twice PyTorch's error in bf16."""
    model = random_wan(WanConfig(2, 2, ffn_dim=512, text_dim=64))
    data = write_random_data(folder / "data", [(3, 30, 34)], channels=16, text_dim=64)
    job = {
        "data": str(data),
        "steps": 1,
        "attention": "ATTENTION_DENSE",
        "model": {"pretrained": str(model.save_pretrained(folder / "model"))},
        "training": {"precision": "PRECISION_BF16", "recompute": "RECOMPUTE_ALL"},
        "optimizer": GRADIENT_IN_MOMENT,
    }
    ours = read_slot(
        train(job, folder / "run", **trainer_options(device)).checkpoints()[0], "moment1"
    )

    samples = Samples(data).of_step(1)
    exact = gradients(model, samples, device, mixed=False)
    errors = {
        "dsv": worst_error(ours, exact)[0],
        "torch": worst_error(gradients(model, samples, device, mixed=True), exact)[0],
    }
    if errors["dsv"] > 2 * errors["torch"]:
        raise SystemExit(f"dsv-trainer's gradients are wrong; errors against fp64: {errors}")
    return errors


def time_torch(
    config: WanConfig, data: Path, tokens: int, variant: str, options: argparse.Namespace
) -> Result:
    device = options.device
    attend: Attend = torch.nn.functional.scaled_dot_product_attention
    if variant in PEER_VARIANTS:
        shape = Shape(tokens, (options.density,) * config.num_attention_heads)
        attend = PEERS[PEER_VARIANTS[variant]](shape).attend
    with torch.device(device):
        model = Wan(config, attend)
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        torch.compiler.reset()
        # With this fusion, PyTorch 2.11 gets the modulation's gradient wrong, sometimes as NaN.
        torch._inductor.config.triton.mix_order_reduction = False
        for block in model.modules():
            if isinstance(block, Block):
                block.compile_halves()
    adamw = torch.optim.AdamW(model.parameters(), lr=1e-5, betas=(0.9, 0.95), fused=True)
    # On the device beforehand, so that the baseline never waits for data.
    [sample] = Samples(data).of_step(1)
    sample = replace(
        sample, **{name: getattr(sample, name).to(device) for name in ("video", "noise", "text")}
    )

    seconds = []
    for _ in range(WARM_UP_STEPS + options.steps):
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, cache_enabled=False):
            loss = sample.loss(model, torch.float32, device)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adamw.step()
        adamw.zero_grad()
        if not loss.isfinite():  # This waits for the device.
            raise SystemExit(f"the loss of {variant} is {loss.item()}")
        seconds.append(time.perf_counter() - start)
    peak = torch.cuda.max_memory_allocated() if device == "cuda" else 0
    timed = seconds[WARM_UP_STEPS:]
    return {"seconds": statistics.fmean(timed), "steps": timed, "peak_bytes": peak}


def token_count(text: str) -> int:
    if int(text) <= 0 or int(text) % (FRAME[0] * FRAME[1]):
        raise argparse.ArgumentTypeError(f"it is {text}; allowed: multiples of 1024")
    return int(text)


def write_clip(folder: Path, tokens: int) -> Path:
    shape = (tokens // (FRAME[0] * FRAME[1]), 2 * FRAME[0], 2 * FRAME[1])
    return write_random_data(
        folder, [shape], channels=16, text_dim=WanConfig().text_dim, text_tokens=TEXT_TOKENS
    )


def wan_job(data: Path, blocks: int, density: float, variant: str = "dsv_sparse") -> Message:
    # Gradient checks are too rare to time here. They count in a whole run's time.
    sparsity = {"density": density, "max_dense_steps": 1, "ramp_steps": 0, "check_every_steps": 0}
    return {
        "data": str(data),
        "steps": 100_000,
        "attention": "ATTENTION_DSV",
        "model": {"preset": "wan-1.3b", "blocks": blocks},
        "training": {"precision": "PRECISION_BF16", "recompute": "RECOMPUTE_ALL"},
        "sparsity": sparsity | ({} if variant == "dsv_calibrated" else {"dense_above": 1}),
    } | TRAINER_VARIANTS[variant]


def time_trainer(job: Message, folder: Path, device: str, timed_steps: int) -> Result:
    with Attempt(job, folder, **trainer_options(device)) as attempt:
        attempt.wait_for_step(WARM_UP_STEPS)
        start = time.perf_counter()
        attempt.wait_for_step(WARM_UP_STEPS + timed_steps)
        elapsed = time.perf_counter() - start
    steps = attempt.all("step")[WARM_UP_STEPS:]
    if any(step["skipped"] for step in steps):
        raise SystemExit(f"{folder.name} skipped a step:\n{attempt.logs()}")
    mean = statistics.fmean
    return {
        # This is a mean, since some of DSV's work happens only every few steps. It uses our own
        # clock, which also counts the trainer's work between steps.
        "seconds": elapsed / timed_steps,
        "steps": [step["step_seconds"] for step in steps],
        "peak_bytes": int(steps[-1]["peak_memory_bytes"]),
        "density": mean(step["density"] for step in steps),
        "attention_seconds": steps[-1]["rank_attention_seconds"][0],
        **{part: mean(step["times"][part] for step in steps) for part in steps[0]["times"]},
        "paths": [line for line in attempt.logs().splitlines() if "attention" in line],
    }


def time_variants(tokens: int, folder: Path, options: argparse.Namespace) -> dict[str, Result]:
    config = WanConfig(num_layers=options.blocks)
    data = write_clip(folder / "data", tokens)
    results = {}
    for variant in options.variants:
        if variant.startswith("torch"):
            result = time_torch(config, data, tokens, variant, options)
            gc.collect()
            torch.cuda.empty_cache()
        else:
            job = wan_job(data, options.blocks, options.density, variant)
            steps = options.steps if variant == "dsv_dense" else options.sparse_steps
            result = time_trainer(job, folder / variant, options.device, steps)
        results[variant] = result
        log(f"{tokens} tokens, {variant}: {results[variant]}")
    if baseline := results.get("torch_dense"):
        for result in results.values():
            result["speedup"] = baseline["seconds"] / result["seconds"]
            if baseline["peak_bytes"]:
                result["memory_ratio"] = result["peak_bytes"] / baseline["peak_bytes"]
    return results


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument(
        "--tokens", type=token_count, nargs="+", default=[32768], help="multiples of 1024"
    )
    parser.add_argument("--blocks", type=int, default=WanConfig().num_layers)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, help="default: all that can run")
    parser.add_argument("--steps", type=int, default=5, help="timed steps of the other variants")
    parser.add_argument(
        "--sparse-steps", type=int, default=64, help="timed steps with DSV, which profiles 1 in 64"
    )
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--skip-check", action="store_true", help="do not compare with fp64 first")
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out"
    )
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU")
    if options.variants is None:
        peers = installed_peers() if options.device == "cuda" else []
        absent = {variant for variant, peer in PEER_VARIANTS.items() if peer not in peers}
        options.variants = [variant for variant in VARIANTS if variant not in absent]
    return options


def main() -> None:
    options = parse_options()
    with tempfile.TemporaryDirectory() as scratch:
        errors = None
        if not options.skip_check:
            errors = check_gradients(Path(scratch) / "check", options.device)
            log(f"largest gradient errors against fp64: {errors}")
        sizes = {
            tokens: time_variants(tokens, Path(scratch) / str(tokens), options)
            for tokens in options.tokens
        }
    device = torch.cuda.get_device_name() if options.device == "cuda" else "cpu"
    if options.json:
        setting = {"device": device, "torch": torch.__version__, "blocks": options.blocks}
        print(json.dumps(setting | {"gradient_errors": errors, "tokens": sizes}, indent=2))
        return
    print(f"{device}, {options.blocks} blocks")
    print(f"{'tokens':>8} {'variant':<16} {'s/step':>8} {'peak GiB':>9} {'speedup':>8}")
    for tokens, results in sizes.items():
        for variant, result in results.items():
            speedup = f"{result['speedup']:.2f}" if "speedup" in result else "-"
            peak = result["peak_bytes"] / 2**30
            print(f"{tokens:>8} {variant:<16} {result['seconds']:>8.3f} {peak:>9.1f} {speedup:>8}")


if __name__ == "__main__":
    main()
