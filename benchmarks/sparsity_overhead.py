"""Times what DSV adds to its attention kernels: selection, the predictors and the profiler.

It runs whole cycles of each stage's schedule on random inputs, every head at the same density, and
gives each part as a share of that stage's attention, forward and backward.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.sparsity_overhead --json
"""

import argparse
import json
import time
from collections.abc import Callable

import torch

from dsv.attention import SparseAttention, Sparsity

# Whole cycles of learning and profiling.
CYCLE_STEPS = {"dense": 5, "sparse": 64}


def seconds_of(work: Callable[[], object], device: str, repeats: int = 1) -> float:
    def run() -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / repeats

    run()
    return min(run(), run())


def measure(stage: str, arguments: argparse.Namespace) -> dict[str, float]:
    device, blocks, tokens = arguments.device, arguments.blocks, arguments.tokens
    dense_steps = 0 if stage == "sparse" else 10**6
    attention = SparseAttention(
        blocks=blocks,
        heads=arguments.heads,
        head_dim=arguments.head_dim,
        max_tokens=tokens,
        steps=0,
        sparsity=Sparsity(
            density=arguments.density,
            dense_above=1,
            min_dense_steps=dense_steps,
            max_dense_steps=dense_steps,
        ),
    )
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shape = (4, 1, tokens, arguments.heads, arguments.head_dim)
    *inputs, gradient = torch.randn(shape, device=device, dtype=dtype).transpose(2, 3)
    query, key, _ = (rows.requires_grad_() for rows in inputs)
    grid = (1, 1, tokens)
    controller = attention._bind(query)
    counts = controller.key_counts(0, tokens)

    def select() -> object:
        return controller.select(0, 0, query, key, grid)

    selection = select() if stage == "sparse" else None

    def attend() -> object:
        if selection is None:
            output = torch.nn.functional.scaled_dot_product_attention(*inputs[:3])
        else:
            output, _ = torch.ops.dsv.sparse_attention(
                *inputs, selection, counts, controller.group_size()
            )
        return torch.autograd.grad(output, inputs, gradient)

    def observe_one_cycle() -> None:
        for step in range(CYCLE_STEPS[stage]):
            controller.begin_step(step)
            for block in range(blocks):
                controller.observe(block, query, key, grid)
            controller.end_step()

    # These two come first, since observing moves the budgets.
    attending = seconds_of(attend, device, blocks)
    selecting = 0 if selection is None else seconds_of(select, device, blocks)
    observing = seconds_of(observe_one_cycle, device) / (CYCLE_STEPS[stage] * blocks)
    return {
        "attention_ms": 1e3 * attending,
        "selection_share": selecting / attending,
        "predictor_and_profiler_share": observing / attending,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    stages = {stage: measure(stage, arguments) for stage in CYCLE_STEPS}
    if arguments.json:
        print(json.dumps({"device": device, "tokens": arguments.tokens, **stages}))
        return
    print(f"{device}, {arguments.tokens} tokens")
    for stage, figures in stages.items():
        print(
            f"{stage} stage: attention {figures['attention_ms']:.2f} ms a block, "
            f"selection {figures['selection_share']:.1%}, "
            f"predictor and profiler {figures['predictor_and_profiler_share']:.1%}"
        )


if __name__ == "__main__":
    main()
