"""Trains HunyuanVideo 1.5 in FP8 on captions of many lengths, and times what new shapes cost.

The job makes two passes over its clips. A step's loss to new shapes is its time in the first pass
less the time of the same caption in the second. The command prints one line of JSON, and exits
with 1 if more than 5% of the run's time was lost. The first two steps, which pay for the start
and for the first shape, are left out. The weights are random.

    python -m benchmarks.caption_lengths [--blocks N] [--lengths ...] [--attention dense]
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from reference.flow import Samples
from reference.trainer import Attempt, Message, write_random_data

ALLOWED_SHARE = 0.05
# The first step is dense, and the second is the first sparse one. Both set up the device.
WARM_UP_STEPS = 2
TEXT_DIM = 3584


def write_clips(folder: Path, lengths: list[int], cells: tuple[int, int, int]) -> Path:
    shapes = [cells] * len(lengths)
    write_random_data(folder, shapes, channels=32, text_dim=TEXT_DIM, text_tokens=max(lengths))
    for index, length in enumerate(lengths):
        file = folder / f"{index}.safetensors"
        video = load_file(file)["video"].clone()
        save_file({"video": video, "text": torch.randn(length, TEXT_DIM).half()}, file)
    return folder


def make_job(data: Path, arguments: argparse.Namespace) -> Message:
    return {
        "data": str(data),
        "steps": 1000,
        "attention": f"ATTENTION_{arguments.attention.upper()}",
        "model": {
            "preset": "hunyuan-video-1.5",
            "blocks": arguments.blocks,
            "heads": arguments.heads,
            "ffn_dim": 512 * arguments.heads,
        },
        "training": {"precision": "PRECISION_FP8", "caption_dropout": 0},
        # A window has no predictors to train, so that every step does the same work.
        "sparsity": {
            "selector": "SELECTOR_WINDOW",
            "density": 0.125,
            "max_dense_steps": 1,
            "check_every_steps": 0,
            "ramp_steps": 0,
            "dense_above": 1,
        },
    }


def measure(arguments: argparse.Namespace, work: Path) -> Message:
    data = write_clips(work / "data", arguments.lengths, tuple(arguments.cells))
    steps = 2 * len(arguments.lengths)
    job, threads = make_job(data, arguments), os.cpu_count() or 1
    with Attempt(job, work / "run", device=arguments.device, threads=threads) as run:
        run.wait_for_step(steps)

    samples = Samples(data, caption_dropout=0)
    seconds: dict[int, list[float]] = {length: [] for length in sorted(arguments.lengths)}
    for step in range(WARM_UP_STEPS + 1, steps + 1):
        [sample] = samples.of_step(step)
        seconds[len(sample.inputs["text"])].append(run.figures("step_seconds")[step - 1])
    lost = sum(times[0] - times[-1] for times in seconds.values() if times)
    total = sum(map(sum, seconds.values()))
    return {
        "lost_share": lost / total,
        "lost_seconds": lost,
        "total_seconds": total,
        "seconds_by_length": {
            length: [round(time, 3) for time in times] for length, times in seconds.items()
        },
        "density": run.figures("density")[-1],
        "last_loss": run.figures("loss")[-1],
        "skipped_steps": sum(step["skipped"] for step in run.all("step")),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    lengths = [round(5 + index * 295 / 15) for index in range(16)]
    parser.add_argument("--lengths", type=int, nargs="+", default=lengths, help="in tokens")
    parser.add_argument("--attention", choices=("dsv", "dense"), default="dsv")
    parser.add_argument("--blocks", type=int, default=8, help="the released model has 54")
    parser.add_argument("--heads", type=int, default=16)
    parser.add_argument("--cells", type=int, nargs=3, default=(31, 30, 53), help="of a clip")
    parser.add_argument("--device", default="cuda:0")
    with tempfile.TemporaryDirectory() as work:
        result = measure(parser.parse_args(), Path(work))
    print(json.dumps(result))
    sys.exit(result["lost_share"] > ALLOWED_SHARE or result["skipped_steps"] > 0)


if __name__ == "__main__":
    main()
