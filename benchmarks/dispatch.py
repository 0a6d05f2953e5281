"""Is a step with DSV on ever slower than a dense one?

It times dsv-trainer on a few Wan-1.3B blocks: dense, in DSV's dense stage, and in the sparse stage
at several densities, where the calibration decides which heads run dense. Dense is timed before and
after the rest, and the two differ by the noise.

    python -m benchmarks.dispatch --json
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.step import log, time_trainer, token_count, wan_job, write_clip
from reference.trainer import Message

# Whole cycles of learning and profiling.
DENSE_STAGE_STEPS = 30
SPARSE_STAGE_STEPS = 64


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=token_count, default=32768, help="a multiple of 1024")
    parser.add_argument("--blocks", type=int, default=2)
    parser.add_argument("--density", type=float, nargs="+", default=[0.5, 0.8, 0.9, 1])
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()

    settings: dict[str, tuple[Message | None, int]] = {
        "dense": (None, DENSE_STAGE_STEPS),
        "dense stage": ({"min_dense_steps": 10**6, "max_dense_steps": 10**6}, DENSE_STAGE_STEPS),
    }
    for density in options.density:
        sparsity = {
            "density": density,
            "max_dense_steps": 1,
            "ramp_steps": 0,
            "check_every_steps": 0,
        }
        settings[f"density {density}"] = (sparsity, SPARSE_STAGE_STEPS)
    settings["dense again"] = settings["dense"]

    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        data = write_clip(Path(scratch) / "data", options.tokens)
        for name, (keys, steps) in settings.items():
            job = wan_job(data, options.blocks, keys)
            runs[name] = time_trainer(job, Path(scratch) / name, options.device, steps)
            log(f"{name}: {runs[name]['paths']}")
    dense = statistics.fmean(runs["dense"]["steps"] + runs["dense again"]["steps"])
    rows = {
        name: {
            "density": run["density"],
            "mean_over_dense": statistics.fmean(run["steps"]) / dense,
            "slowest_over_dense": max(run["steps"]) / dense,
        }
        for name, run in runs.items()
    }

    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    if options.json:
        print(json.dumps({"device": device, "dense_seconds": dense, "runs": rows}))
        return
    print(f"{device}, {options.tokens} tokens; a dense step takes {1e3 * dense:.1f} ms")
    for name, row in rows.items():
        print(
            f"{name:<13} ran at {row['density']:.3f}: mean step {row['mean_over_dense']:.3f}, "
            f"slowest {row['slowest_over_dense']:.3f} of dense"
        )


if __name__ == "__main__":
    main()
