"""Where a sparse step's time goes: each kernel of one step, as Nsight Compute times it alone.

It needs `ncu`. The jobs are step.py's for the 1.3B model, and small_card.py's for the 14B.

    python -m benchmarks.step_breakdown wan-1.3b wan-14b [--blocks 4] [--precision fp8]
"""

import argparse
import csv
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks import small_card
from benchmarks.step import forced_sparsity, wan_job, write_clip
from reference.trainer import train

# The last of them neither learns nor profiles.
STEPS = 3
OPTIMISER = "FusedAdam"
# The first pattern that a kernel's name has decides.
PARTS = {
    "cross-attention": "sdpa|flash|fmha",
    "sparse attention": "hopper::|portable::|PrepareKernel|FinishKernel",
    "grouping and selection": "GroupKernel|SelectKernel|QueryMeans",
    "matrix products": "nvjet|gemm|cutlass|splitK",
    "norms and RoPE": "Norm(Forward|Backward)Kernel",
    "GELU": "Gelu|QuantizeKernel<(1|true)",
    "quantising": "QuantizeKernel",
    "residuals and other sums": "GateForward|CUDAFunctor_add",
    "sums over rows": "reduce_kernel",
    "optimiser": "multi_tensor",
    "copies and casts": "copy",
    "the rest": "",
}


def last_step(report: Path) -> list[tuple[str, float]]:
    """The kernels, and their milliseconds, between the last two updates of the weights."""
    rows = csv.DictReader(line for line in report.read_text().splitlines() if line.startswith('"'))
    steps: list[list[tuple[str, float]]] = [[]]
    updating = False
    for row in rows:
        name = row["Kernel Name"]
        if updating and OPTIMISER not in name:
            steps.append([])
        updating = OPTIMISER in name
        steps[-1].append((name, float(row["Metric Value"].replace(",", "")) / 1e6))
    return [step for step in steps if step and OPTIMISER in step[-1][0]][-1]


def profile(preset: str, options: argparse.Namespace, folder: Path) -> list[tuple[str, float]]:
    if preset == "wan-14b":
        sizes = argparse.Namespace(
            blocks=options.blocks, heads=None, latent_frames=None, device="cuda"
        )
        job = small_card.base_job("wan", folder / "wan", sizes)
    else:
        job = wan_job(
            write_clip(folder / "data", 32768), options.blocks, forced_sparsity(0.1, None)
        )
    job["steps"] = STEPS
    job["training"] |= {
        "precision": f"PRECISION_{options.precision.upper()}",
        "recompute": "RECOMPUTE_ALL",
    }
    ncu = ["ncu", "--metrics=gpu__time_duration.sum", "--clock-control=none"]
    ncu += ["--cache-control=none", "--csv", "--print-units=base", f"--log-file={folder}/report"]
    inner = [sys.executable, "-m", __spec__.name, "--train", json.dumps(job), str(folder / "run")]
    subprocess.run([*ncu, *inner], check=True)
    return last_step(folder / "report")


def main() -> None:
    if sys.argv[1:2] == ["--train"]:
        train(json.loads(sys.argv[2]), Path(sys.argv[3]), device="cuda:0", threads=8)
        return
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("presets", nargs="+", choices=["wan-1.3b", "wan-14b"])
    parser.add_argument("--blocks", type=int, default=4)
    parser.add_argument("--precision", choices=["bf16", "fp8"], default="bf16")
    parser.add_argument("--kernels", type=int, default=0, help="also list so many of the slowest")
    options = parser.parse_args()
    for preset in options.presets:
        with tempfile.TemporaryDirectory() as folder:
            kernels = profile(preset, options, Path(folder))
        parts: Counter[str] = Counter()
        by_name: Counter[str] = Counter()
        for name, time in kernels:
            part = next(part for part, pattern in PARTS.items() if re.search(pattern, name))
            parts[part] += round(1000 * time)
            by_name[name] += round(1000 * time)
        print(f"{preset}: {len(kernels)} kernels, {parts.total() / 1000:.1f} ms")
        for name, microseconds in parts.most_common() + by_name.most_common(options.kernels):
            print(
                f"{microseconds / 1000:9.2f} ms {microseconds / parts.total():6.1%}  {name[:150]}"
            )


if __name__ == "__main__":
    main()
