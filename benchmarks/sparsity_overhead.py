"""Times what DSV adds to its attention kernels: selection, the predictors and the profiler.

It runs whole cycles of each stage's schedule on random inputs, every head at the same density, and
gives each part as a share of that stage's attention, forward and backward.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.sparsity_overhead --json
"""

import argparse
import itertools
import json
import time
from collections import defaultdict
from typing import Any

import torch

from dsv.attention import SparseAttention, Sparsity

# Whole cycles of learning and profiling.
CYCLE_STEPS = {"dense": 10, "sparse": 64}


class Timeline:
    """Charges the device's time to parts. The host runs ahead of a GPU, as it does in training."""

    def __init__(self, device: str) -> None:
        self._on_gpu = device == "cuda"
        self._marks: list[tuple[str, Any]] = []
        self.charge("")

    def charge(self, part: str) -> None:
        """The work since the last call was `part`'s."""
        if self._on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((part, event))
        else:
            self._marks.append((part, 1e3 * time.perf_counter()))

    def milliseconds(self) -> dict[str, float]:
        if self._on_gpu:
            torch.cuda.synchronize()
        totals: dict[str, float] = defaultdict(float)
        for (_, start), (part, end) in itertools.pairwise(self._marks):
            totals[part] += start.elapsed_time(end) if self._on_gpu else end - start
        return totals


def make_controller(stage: str, arguments: argparse.Namespace, like: torch.Tensor) -> Any:  # noqa: ANN401 (a TorchScript class has no Python type)
    dense_steps = 0 if stage == "sparse" else 10**6
    return SparseAttention(
        blocks=arguments.blocks,
        heads=arguments.heads,
        head_dim=arguments.head_dim,
        max_tokens=arguments.tokens,
        steps=0,
        sparsity=Sparsity(
            density=arguments.density,
            dense_above=1,
            min_dense_steps=dense_steps,
            max_dense_steps=dense_steps,
        ),
    )._bind(like)


def measure(stage: str, arguments: argparse.Namespace) -> dict[str, float]:
    device, blocks, tokens = arguments.device, arguments.blocks, arguments.tokens
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    shape = (4, 1, tokens, arguments.heads, arguments.head_dim)
    *inputs, gradient = torch.randn(shape, device=device, dtype=dtype).transpose(2, 3)
    query, key, _ = (rows.requires_grad_() for rows in inputs)
    grid = (1, 1, tokens)
    # Observing moves the budgets, so another controller selects.
    observer, selector = (make_controller(stage, arguments, query) for _ in range(2))
    counts = selector.key_counts(0, tokens)

    def run_step(step: int, timeline: Timeline) -> None:
        observer.begin_step(step)
        for block in range(blocks):
            observer.observe(block, query, key, grid)
            timeline.charge("observing")
            if stage == "dense":
                output = torch.nn.functional.scaled_dot_product_attention(*inputs[:3])
            else:
                selection = selector.select(block, 0, query, key, grid)
                timeline.charge("selecting")
                output, _ = torch.ops.dsv.sparse_attention(
                    *inputs, selection, counts, selector.group_size()
                )
            torch.autograd.grad(output, inputs, gradient)
            timeline.charge("attending")
        observer.end_step()
        timeline.charge("observing")

    run_step(0, Timeline(device))
    timeline = Timeline(device)
    for step in range(1, CYCLE_STEPS[stage] + 1):
        run_step(step, timeline)
    spent = timeline.milliseconds()
    return {
        "attention_ms": spent["attending"] / (CYCLE_STEPS[stage] * blocks),
        "selection_share": spent["selecting"] / spent["attending"],
        "predictor_and_profiler_share": spent["observing"] / spent["attending"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=32768)
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--head-dim", type=int, default=128)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--stages", nargs="+", choices=CYCLE_STEPS, default=list(CYCLE_STEPS))
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)

    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    stages = {stage: measure(stage, arguments) for stage in arguments.stages}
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
