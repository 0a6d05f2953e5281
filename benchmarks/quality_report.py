"""Draws the curves and the sample frames of a folder that quality.py wrote."""

import argparse
import json
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from safetensors.torch import load_file

LABELS = {"dense": "dense", "dsv": "DSV", "window": "window", "own_tokens": "own tokens only"}
COLOURS = {"dense": "#222222", "dsv": "#0072b2", "window": "#e69f00", "own_tokens": "#cc79a7"}
FRAMES_SHOWN = 3


def draw_curves(results: dict[str, Any], file: Path) -> None:
    """A row for each seed: held-out loss by step, and by training time since the trunk."""
    seeds = list(results["verdicts"])
    figure = Figure(figsize=(10, 3.2 * len(seeds)), layout="constrained")
    rows = figure.subplots(len(seeds), 2, sharey="row", squeeze=False)
    for seed, (by_step, by_time) in zip(seeds, rows, strict=True):
        runs = results["seeds"][seed]
        for name, label in LABELS.items():
            steps = [runs["trunk"]["steps"][-1], *runs[name]["steps"]]
            clock = accumulate((step["step_seconds"] for step in steps[1:]), initial=0)
            numbers, seconds, losses = zip(
                *[
                    (step["step"], elapsed, step["validation_loss"])
                    for step, elapsed in zip(steps, clock, strict=True)
                    if "validation_loss" in step
                ],
                strict=True,
            )
            for axes, across in ((by_step, numbers), (by_time, seconds)):
                axes.plot(across, losses, ".-", color=COLOURS[name], label=label)
                axes.grid(alpha=0.3)
        by_step.set(xlabel="step", ylabel=f"held-out loss, seed {seed}")
        by_time.set(xlabel="seconds of training since the dense stage")
    rows[0][1].legend(frameon=False)
    figure.savefig(file, dpi=110)


def draw_samples(folder: Path, file: Path) -> None:
    """A row of frames for each branch, all from one prompt and one noise."""
    figure = Figure(figsize=(9, 1.5 * len(LABELS)), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(len(LABELS)), LABELS.items(), strict=True):
        video = load_file(folder / f"{name}.safetensors")["video"].float().permute(1, 2, 3, 0)
        if video.shape[-1] != 3:
            raise SystemExit("the samples are latents; decode them with dsv.decode_video")
        shown = np.linspace(0, len(video) - 1, FRAMES_SHOWN).round().astype(int)
        axes.imshow((np.hstack(list(video.numpy()[shown])).clip(-1, 1) + 1) / 2)
        axes.set(ylabel=label, xticks=[], yticks=[])
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path, help="holds results.json and samples/")
    parser.add_argument("--out", type=Path, required=True, help="the folder for the pictures")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    results = json.loads((arguments.study / "results.json").read_text())
    draw_curves(results, arguments.out / "quality-curves.png")
    draw_samples(arguments.study / "samples", arguments.out / "quality-samples.jpg")


if __name__ == "__main__":
    main()
