"""Compares and draws the samples of a folder that quality.py wrote.

The perceptual distance between two videos is one minus the cosine of their DINOv2 features, patch
by patch, averaged over patches and frames.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoImageProcessor, AutoModel

JUDGE = "facebook/dinov2-small"
LABELS = {
    "dense": "dense",
    "trained_with_dsv": "trained with DSV,\nrun dense",
    "default": "DSV's defaults",
    "dsv": "DSV, 12.5%",
    "by_position": "by position, 12.5%",
    "window": "window, 12.5%",
}


def as_pictures(frames: Tensor) -> Tensor:
    if frames.shape[1] != 3:
        raise SystemExit("the samples are latents; this report needs a model in pixel space")
    return (frames.float().clamp(-1, 1) + 1) / 2


@torch.no_grad()
def perceptual_distances(seeds: list[dict[str, Tensor]]) -> dict[str, list[float]]:
    """Each variant's distance from the dense sample, by seed."""
    judge: Any = AutoModel.from_pretrained(JUDGE)
    prepare: Any = AutoImageProcessor.from_pretrained(JUDGE, do_rescale=False, do_center_crop=False)

    def features(frames: Tensor) -> Tensor:
        tokens: Tensor = judge(
            **prepare(list(as_pictures(frames)), return_tensors="pt")
        ).last_hidden_state
        return tokens[:, 1:]

    distances = defaultdict(list)
    for samples in seeds:
        dense = features(samples["dense"])
        for name in sorted(samples.keys() - {"dense"}):
            distances[name].append(
                1 - float(torch.cosine_similarity(features(samples[name]), dense, 2).mean())
            )
    return distances


def draw_samples(samples: dict[str, Tensor], file: Path) -> None:
    figure = Figure(figsize=(10, 1.25 * len(LABELS)), layout="constrained")
    for axes, (name, label) in zip(figure.subplots(len(LABELS)), LABELS.items(), strict=True):
        axes.imshow(torch.cat(as_pictures(samples[name]).unbind(), 2).permute(1, 2, 0))
        axes.set(xticks=[], yticks=[])
        axes.set_ylabel(label, fontsize=8)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", type=Path)
    parser.add_argument("--picture", type=Path, help="where to draw the first seed's samples")
    options = parser.parse_args()
    seeds = [load_file(file) for file in sorted(options.study.glob("samples-*.safetensors"))]
    for name, distances in perceptual_distances(seeds).items():
        print(
            f"{name:18} mean {statistics.fmean(distances):.4f}, by seed",
            *(f"{each:.4f}" for each in distances),
        )
    if options.picture:
        draw_samples(seeds[0], options.picture)


if __name__ == "__main__":
    main()
