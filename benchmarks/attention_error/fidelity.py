"""Measures sparse attention's output error at several densities, in a trained video transformer.

The transformer is V-JEPA 2. Sparse attention is calibrated on one set of real clips, and its error
is measured on a held-back set. Each result is printed as a line of JSON, which fidelity_report.py
summarises.

    export PYTHONPATH=build/lib/dsv/python
    python -m benchmarks.attention_error.fidelity > build/fidelity.jsonl
"""

import argparse
import dataclasses
import itertools
import json
import math
import statistics
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from benchmarks.deep_denoiser import HEAD_DIM, HEADS, Denoiser, Footage, Grid
from dsv.attention import SparseAttention, Sparsity, from_token_order
from reference.clips import real_clips

LEARNING_STEPS = 41
BASE = Sparsity(
    group_size=256,
    dense_above=1,
    ramp_steps=0,
    min_dense_steps=LEARNING_STEPS,
    max_dense_steps=LEARNING_STEPS,
)
# Each method's settings, and the densities at which it is measured.
METHODS = {
    "dsv": (BASE, (0.03, 0.05, 0.07, 0.1, 0.2)),
    "no_gains": (BASE, (0.05, 0.1, 0.2)),
    "full_rank": (dataclasses.replace(BASE, selector="full_rank"), (0.1,)),
    "by_position": (dataclasses.replace(BASE, grouping="position"), (0.1,)),
    "window": (dataclasses.replace(BASE, selector="window"), (0.1, 0.4)),
}
CUBE = 64
# The pooled baseline is slow at high densities, so only every n-th cube of queries is measured.
CUBE_STRIDE = 7
POOLED_DENSITIES = (0.05, 0.1, 0.25, 0.4, 0.55, 0.7)


class Layer(NamedTuple):
    """One layer's tensors, each [1, heads, tokens, dim], in DSV's token order."""

    query: Tensor
    key: Tensor
    value: Tensor
    exact: Tensor


def record(options: argparse.Namespace, model: Denoiser, *, held_back: bool) -> list[list[Layer]]:
    """Returns every second layer of some clips' dense passes."""
    layers: list[Layer] = []

    def attend(query: Tensor, key: Tensor, value: Tensor, *_: object, **__: object) -> Tensor:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value)
        if next(calls) % 2:
            layers.append(Layer(query, key, value, output))
        return output

    footage = Footage(real_clips(held_back=held_back), torch.device(options.device), mature=True)
    recorder: Any = attend
    calls = itertools.count()
    for seed in range(options.clips):
        clip = footage.draw(seed, tuple(options.grid))
        model(dataclasses.replace(clip, noisy=clip.clean, level=0), recorder)
    blocks = len(layers) // options.clips
    return [layers[first : first + blocks] for first in range(0, len(layers), blocks)]


def learn(sparsity: Sparsity, clips: list[list[Layer]], grid: Grid, gains: bool) -> SparseAttention:
    attention = SparseAttention(
        blocks=len(clips[0]),
        heads=HEADS,
        head_dim=HEAD_DIM,
        max_tokens=math.prod(grid),
        steps=0,
        sparsity=sparsity,
    )
    for step in range(LEARNING_STEPS):
        # Heads are measured every eighth step, so the offset varies those steps' clips.
        for block, layer in enumerate(clips[(step + step // 8) % len(clips)]):
            query, key, value = (from_token_order(rows, 2, grid) for rows in layer[:3])
            attention.observe(query, key, value, grid, block)
        attention.step()
        if not gains:
            state = attention.state_dict()
            state["tail_gains"].zero_()
            attention.load_state_dict(state)
    return attention.eval()


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return float((actual.float() - exact).norm() / exact.float().norm())


def pooled_error(layer: Layer, density: float, *, tail: bool) -> float:
    """Returns the error of VSA's method: each cube of 64 queries picks key cubes by their means.

    With `tail`, mean keys stand in for the unselected ones, as in DSV. Each head then gets the best
    of several correction gains, chosen on this same clip.
    """
    ops = torch.ops.dsv
    query, exact = (
        rows.unflatten(2, (-1, CUBE))[:, :, ::CUBE_STRIDE].flatten(2, 3)
        for rows in (layer.query, layer.exact)
    )
    scores = ops.run_means(query, CUBE) @ ops.run_means(layer.key, CUBE).mT
    cubes = round(scores.shape[3] * (density - tail / CUBE))
    # Each 64-bit word of the selection's bitmask covers one cube.
    selection = torch.zeros_like(scores, dtype=torch.long).scatter(
        3, scores.topk(cubes).indices, -1
    )

    def squared_errors(lift: float, slope: float) -> Tensor:
        gains = (
            torch.tensor([[[[lift, 0.0, slope]] * HEADS]], device=query.device) if tail else None
        )
        output: Tensor = ops.sparse_attention(
            query, *layer[1:3], selection, [cubes * CUBE] * HEADS, CUBE, tail, tail_gains=gains
        )[0]
        return output.float().sub(exact).square().sum((0, 2, 3))

    choices = itertools.product((0, 0.5, 1, 2), (0, 0.25, 0.5)) if tail else [(0, 0)]
    best = torch.stack([squared_errors(*gains) for gains in choices]).amin(0)
    return float(best.sum().sqrt() / exact.float().norm())


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--weights", default="facebook/vjepa2-vitl-fpc64-256")
    add("--device", default="cuda:0")
    add("--grid", type=int, nargs=3, default=[32, 32, 32])
    add("--layers", type=int, default=24, help="an even number")
    add("--clips", type=int, default=4, help="in each set")
    options = parser.parse_args()
    grid: Grid = tuple(options.grid)
    model = Denoiser(options.weights, options.layers).to(options.device)
    learning, measured = (record(options, model, held_back=held) for held in (False, True))

    def report(method: str, density: float, error_of: Callable[[int, Layer], float]) -> None:
        errors = [[error_of(*each) for each in enumerate(clip)] for clip in measured]
        by_layer = [statistics.fmean(each) for each in zip(*errors, strict=True)]
        figures = {"error": statistics.fmean(by_layer), "worst_layer": max(by_layer)}
        print(json.dumps({"method": method, "density": density, **figures}), flush=True)

    def measure(method: str, sparsity: Sparsity) -> None:
        attention = learn(sparsity, learning, grid, gains=method != "no_gains")

        def error_of(block: int, layer: Layer) -> float:
            output = attention(*layer[:3], grid, block, in_token_order=True)
            return relative_error(output, layer.exact)

        report(method, sparsity.density or 1, error_of)

    def measure_pooled(density: float, tail: bool) -> None:
        method = "pooled_with_tail" if tail else "pooled"
        report(method, density, lambda _, layer: pooled_error(layer, density, tail=tail))

    for method, (sparsity, densities) in METHODS.items():
        for density in densities:
            measure(method, dataclasses.replace(sparsity, density=density))
    for tail, density in itertools.product((False, True), POOLED_DENSITIES):
        measure_pooled(density, tail)


if __name__ == "__main__":
    main()
