"""Breaks down a sparse step's time, from a trace of the GPU kernels that dsv-trainer runs.

The jobs are step.py's for the 1.3B model, and small_card.py's for the 14B.

    python -m benchmarks.step_breakdown wan-1.3b wan-14b [--blocks 8]
"""

import argparse
import itertools
import os
import re
import statistics
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from benchmarks import small_card
from benchmarks.step import wan_job, write_clip
from reference.trainer import TRAINER, Attempt, Message

TRACER = TRAINER.parents[1] / "test-bin" / "libkernel_trace.so"
STEPS = 12
OPTIMISER = "FusedAdam"
# A kernel belongs to the first part whose pattern matches the kernel's mangled name.
PARTS = {
    "cross-attention": "sdpa|flash|fmha|cudnn",
    "sparse attention": "hopper|portable|PrepareKernel|FinishKernel",
    "grouping and selection": "GroupKernel|SelectKernel|QueryMeans",
    "matrix products": "nvjet|gemm|cutlass|splitK|LowRank",
    "norms and RoPE": "Norm(Forward|Backward)Kernel",
    "GELU": "Gelu",
    "residuals and other sums": "GateForward|CUDAFunctor_add",
    "sums over rows": "reduce_kernel|ColumnSums",
    "optimiser": "multi_tensor",
    "gating weights": "GatedWeight",
    "copies, casts and zeroing": "copy|Transpose|[Ff]ill",
    "the rest": "",
}


class Span(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


def steps_of(trace: Path) -> list[list[Span]]:
    """Splits a trace into steps, each from one optimiser update to the next."""
    lines = (line.split(" ", 2) for line in trace.read_text().split("\n")[:-1])
    spans = sorted(Span(int(start), int(end), name) for start, end, name in lines)
    # An update is several kernels in a row.
    updates = [at for at, span in enumerate(spans) if OPTIMISER in span.name]
    ends = [at for at, later in itertools.pairwise(updates) if later - at > 100]
    return [spans[first + 1 : last + 1] for first, last in itertools.pairwise(ends)]


def job_for(preset: str, options: argparse.Namespace, folder: Path) -> Message:
    if preset == "wan-1.3b":
        data = write_clip(folder / "data", options.tokens)
        return wan_job(data, options.blocks, options.density)
    sizes = argparse.Namespace(blocks=options.blocks, heads=None, latent_frames=None, device="cuda")
    return small_card.base_job("wan", folder / "wan", sizes)


def profile(job: Message, folder: Path) -> list[list[Span]]:
    job["training"] |= {"precision": "PRECISION_BF16", "recompute": "RECOMPUTE_ALL"}
    trace = folder.with_suffix(".trace")
    tracing = {"CUDA_INJECTION64_PATH": str(TRACER), "DSV_KERNEL_TRACE": str(trace)}
    with Attempt(job, folder, device="cuda", threads=os.cpu_count() or 1, env=tracing) as attempt:
        attempt.wait_for_step(STEPS)
    return steps_of(trace)


def nanoseconds_by_part(step: list[Span]) -> Counter[str]:
    parts: Counter[str] = Counter()
    busy_until = step[0].start_ns
    for start, end, name in step:
        parts["idle"] += max(0, start - busy_until)
        part = next(part for part, pattern in PARTS.items() if re.search(pattern, name))
        parts[part] += max(0, end - max(start, busy_until))
        busy_until = max(busy_until, end)
    return parts


def describe(steps: list[list[Span]]) -> str:
    """Each part's median over the steps."""
    each = [nanoseconds_by_part(step) for step in steps]
    parts = Counter({part: statistics.median_low(one[part] for one in each) for part in each[-1]})
    lines = [f"{len(steps[-1])} kernels, {parts.total() / 1e6:.1f} ms"]
    lines += [
        f"{time / 1e6:9.2f} ms {time / parts.total():6.1%}  {part}"
        for part, time in parts.most_common()
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="+", choices=["wan-1.3b", "wan-14b"])
    parser.add_argument("--blocks", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=32768, help="of wan-1.3b")
    parser.add_argument("--density", type=float, default=0.1, help="of wan-1.3b")
    options = parser.parse_args()
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as folder:
            job = job_for(preset, options, Path(folder))
            steps = profile(job, Path(folder, "run"))
            print(f"{preset}: {describe(steps)}", flush=True)


if __name__ == "__main__":
    main()
