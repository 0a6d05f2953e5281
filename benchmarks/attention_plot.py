"""Draws the speed-up over dense attention from the JSON of `attention.py`."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    results = json.loads(options.results.read_text())

    curves: dict[float, dict[int, float]] = defaultdict(dict)
    for shape in results["shapes"]:
        curves[shape["density"]][shape["tokens"]] = shape["results"]["dsv"]["speedup"]

    figure, axes = plt.subplots(figsize=(7, 4), layout="constrained")
    for density, curve in sorted(curves.items()):
        axes.plot(list(curve), list(curve.values()), marker="o", label=f"{density:.0%}")
    tokens = sorted({count for curve in curves.values() for count in curve})
    axes.axhline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_xscale("log", base=2)
    axes.set_xticks(tokens, [f"{count:,}" for count in tokens])
    axes.set_ylim(bottom=0)
    axes.set_xlabel("Tokens")
    axes.set_ylabel("Speed-up over dense cuDNN")
    axes.set_title(f"Selection, forward and backward on an {results['card']}")
    axes.grid(alpha=0.3)
    axes.legend(title="Density")
    figure.savefig(options.out, dpi=110)


if __name__ == "__main__":
    main()
