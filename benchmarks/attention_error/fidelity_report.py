"""Summarises and plots the output of fidelity.py.

python -m benchmarks.attention_error.fidelity_report build/fidelity.jsonl docs/images/fidelity.png
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

# For each method, its error at each density.
Curves = dict[str, dict[float, float]]

LINES = {
    "pooled": ("Pooled blocks", "#cc79a7"),
    "pooled_with_tail": ("Pooled blocks, with DSV's tail", "#999999"),
    "window": ("Window", "#e69f00"),
    "no_gains": ("DSV, without the tail's gains", "#56b4e9"),
    "dsv": ("DSV", "#0072b2"),
}


def density_for(curve: dict[float, float], error: float) -> str:
    """Interpolates between the measured densities, on logarithmic axes."""
    densities, errors = np.log(sorted(curve.items())).T
    found = np.exp(np.interp(-np.log(error), -errors, densities, right=np.inf))
    return f"{found:.1%}" if np.isfinite(found) else f"over {max(curve):.0%}"


def draw(curves: Curves, file: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for method, (label, colour) in LINES.items():
        axes.plot(list(curves[method]), list(curves[method].values()), "o-", c=colour, label=label)
    axes.set(
        xlabel="Density", ylabel="Relative error of attention's output", title="Inside V-JEPA 2"
    )
    axes.set_xlim(left=0)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("plot", type=Path)
    options = parser.parse_args()
    curves: Curves = defaultdict(dict)
    for row in map(json.loads, options.results.read_text().splitlines()):
        curves[row["method"]][row["density"]] = row["error"]
    error = curves["no_gains"][0.1]
    for method in ("dsv", "pooled", "pooled_with_tail"):
        print(f"{method} reaches an error of {error:.4f} at {density_for(curves[method], error)}")
    draw(curves, options.plot)


if __name__ == "__main__":
    main()
