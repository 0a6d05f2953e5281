"""Times DSV's attention, forward and backward, against dense cuDNN and block-sparse kernels.

Each implementation is first checked against fp32 attention over the keys that it selects. They are
then timed in turn, in bursts long enough for the GPU to settle at its power limit.

    python -m benchmarks.attention --tokens 32768 75776 131072 --json
"""

import argparse
import itertools
import json
import math
import statistics
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.contenders import (
    BASELINES,
    KEY_RUN,
    PEERS,
    TAIL_GAINS,
    Contender,
    Shape,
    dsv,
    installed_peers,
)

LIBRARY = Path(__file__).resolve().parents[1] / "build/lib/dsv/libdsv_kernels.so"
# About four times bf16's own rounding error.
TOLERANCE = 1e-2
# A head's density must at least cover each query group's own keys and the "tail": the mean keys
# that stand in for the unselected ones.
LEAST_DENSITY = 0.025


def attend_with_tail(
    scaled: Tensor, key: Tensor, value: Tensor, selected: Tensor, order: Tensor
) -> Tensor:
    """Computes one query group's attention, as kernels/sparse_attention.h defines it."""
    lift, power, slope_gain = TAIL_GAINS
    left, lengths = (
        torch.stack([run.sum() for run in keys[order].split(KEY_RUN)])
        for keys in (~selected, torch.ones_like(selected))
    )
    run_keys, run_values = (
        torch.ops.dsv.run_means(x[None, None, order], KEY_RUN)[0, 0] for x in (key, value)
    )
    sample = slice(0, None, len(key) // max(min(len(key) // 8, 1024), len(key) // 32) | 1)
    runs = order.argsort()[sample] // KEY_RUN
    slope = (key[sample] - run_keys[runs]).T @ (value[sample] - run_values[runs]) / len(runs)
    bias = torch.cat([selected.log(), left.log() + lift + power * (left.clamp(1) / lengths).log()])
    weights = (scaled @ torch.cat([key, run_keys]).T + bias).softmax(-1)
    tail_share = weights[:, len(key) :].sum(1, keepdim=True)
    output: Tensor = weights @ torch.cat([value, run_values])
    return output.addcmul(slope_gain * tail_share, scaled @ slope)


def check(name: str, contender: Contender, tensors: list[Tensor]) -> float:
    """The largest relative error of the output and the gradients, over the first queries."""
    *inputs, upstream = tensors
    rows = contender.first_queries
    partial = torch.zeros_like(upstream)
    partial[0, 0, rows] = upstream.detach()[0, 0, rows]
    output = contender.attend(*inputs)
    gradients = [x[0, 0] for x in torch.autograd.grad(output, inputs, partial)]

    wide = [x[0, 0].detach().float().requires_grad_() for x in inputs]
    query, key, value = wide
    scaled = query[rows] / math.sqrt(key.shape[1])
    if contender.tail_order is None:
        expected = (scaled @ key.T + contender.first_keys.log()).softmax(-1) @ value
    else:
        expected = attend_with_tail(scaled, key, value, contender.first_keys, contender.tail_order)
    expected_gradients = torch.autograd.grad(expected, wide, upstream[0, 0, rows].float())

    pairs = zip([output[0, 0, rows], *gradients], [expected, *expected_gradients], strict=True)
    error = torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max().item()
    if not error <= TOLERANCE:
        sys.exit(f"error: {name} is wrong: its relative error is {error:.3g}")
    return float(error)


def burst(contender: Contender, tensors: list[Tensor], repeats: int) -> dict[str, float]:
    """Mean milliseconds of each part, over back-to-back repeats."""
    *inputs, upstream = tensors
    marks = [[torch.cuda.Event(enable_timing=True) for _ in range(4)] for _ in range(repeats)]
    for start, selected, attended, end in marks:
        start.record()
        if contender.choose:
            contender.choose()
        selected.record()
        output = contender.attend(*inputs)
        attended.record()
        torch.autograd.grad(output, inputs, upstream)
        end.record()
    torch.cuda.synchronize()
    spans = {
        "selection_ms": (0, 1),
        "forward_ms": (1, 2),
        "backward_ms": (2, 3),
        "total_ms": (0, 3),
    }
    return {
        part: statistics.mean(events[a].elapsed_time(events[b]) for events in marks)
        for part, (a, b) in spans.items()
    }


def measure(shape: Shape, names: list[str], rounds: int, burst_ms: float) -> dict[str, Any]:
    """Checks and times each implementation in `names`. The first one is the baseline."""
    # Token-major, as a model's projections leave them.
    size = (1, shape.tokens, shape.heads, shape.dim)
    drawn = [torch.randn(size, device="cuda").bfloat16().transpose(1, 2) for _ in range(4)]
    contenders = {
        name: dsv(shape, *drawn[:2], by_content=name == "dsv")
        if name.startswith("dsv")
        else (BASELINES | PEERS)[name](shape)
        for name in names
    }
    tensors = [x.detach().requires_grad_() for x in drawn]
    errors = {name: check(name, one, tensors) for name, one in contenders.items()}

    bursts: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    repeats = dict.fromkeys(names, 1)
    # The first round only finds how many repeats fill a burst.
    for _, name in itertools.product(range(rounds + 1), names):
        bursts[name].append(burst(contenders[name], tensors, repeats[name]))
        repeats[name] = math.ceil(burst_ms / bursts[name][-1]["total_ms"])

    results = {
        name: {part: statistics.median(one[part] for one in timed[1:]) for part in timed[0]}
        for name, timed in bursts.items()
    }
    for name, result in results.items():
        result["error"] = errors[name]
        result["speedup"] = results[names[0]]["total_ms"] / result["total_ms"]
    path = torch.ops.dsv.sparse_attention_path(drawn[0], shape.group_size)
    sizes = {
        "tokens": shape.tokens,
        "heads": shape.heads,
        "dim": shape.dim,
        "group_size": shape.group_size,
    }
    return {
        **sizes,
        "density": round(statistics.fmean(shape.densities), 4),
        "path": path,
        "results": results,
    }


def describe(row: dict[str, Any]) -> str:
    lines = [", ".join(f"{key} {value}" for key, value in row.items() if key != "results")]
    lines += [
        f"  {name:12} {r['selection_ms']:8.2f} select + {r['forward_ms']:8.2f} forward"
        f" + {r['backward_ms']:8.2f} backward = {r['total_ms']:8.2f} ms, {r['speedup']:5.2f}x dense"
        for name, r in row["results"].items()
    ]
    return "\n".join(lines)


def spread(profile: Path, block: int, mean: float) -> tuple[float, ...]:
    """Returns densities with this mean, in proportion to 1 - sparsity for a block's heads."""
    needs = 1 - torch.tensor(json.loads(profile.read_text())[block])
    scaled = needs * torch.logspace(-2, 2, 10_000)[:, None]
    densities = scaled.clamp(LEAST_DENSITY, 1)
    return tuple(densities[(densities.mean(1) - mean).abs().argmin()].tolist())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768])
    parser.add_argument("--density", type=float, nargs="+", default=[0.1])
    parser.add_argument("--heads", type=int, nargs="+", default=[12])
    parser.add_argument(
        "--sparsity", type=Path, help="uneven heads, from a file that `dsv plan` reads"
    )
    parser.add_argument("--block", type=int, nargs="+", default=[0], help="of that file")
    parser.add_argument("--baseline", choices=BASELINES, default="cudnn")
    parser.add_argument("--by-position", action="store_true", help="also time DSV without grouping")
    parser.add_argument("--dim", type=int, nargs="+", default=[128])
    parser.add_argument("--group-size", type=int, nargs="+", default=[256])
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="default: those installed")
    parser.add_argument("--portable", action="store_true", help="do not use the Hopper kernels")
    parser.add_argument("--rounds", type=int, default=3, help="bursts to take the median of")
    parser.add_argument("--burst-ms", type=float, default=400)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("error: this benchmark needs a GPU")

    torch.ops.load_library(LIBRARY)
    torch.ops.dsv._allow_hopper_kernels(not options.portable)
    torch.manual_seed(0)
    if options.peers is None:
        options.peers = installed_peers()
    rows = []
    names = [options.baseline, "dsv", *["dsv_position"] * options.by_position, *options.peers]
    if options.sparsity:
        blocks = itertools.product(options.density, options.block)
        densities = [spread(options.sparsity, block, mean) for mean, block in blocks]
    else:
        densities = [(mean,) * heads for mean in options.density for heads in options.heads]
    for values in itertools.product(options.tokens, densities, options.dim, options.group_size):
        rows.append(measure(Shape(*values), names, options.rounds, options.burst_ms))
        print(describe(rows[-1]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        card = torch.cuda.get_device_name()
        print(json.dumps({"card": card, "torch": torch.__version__, "shapes": rows}, indent=2))


if __name__ == "__main__":
    main()
