"""Runs each rank's share of a planned block, one after another on one device.

It measures the compute that `dsv plan` predicts (selection, forward and backward) for the planned
layout and for even Ulysses. Nothing is sent anywhere, and the inputs are random.

    python -m benchmarks.planner.replay_layout
"""

import argparse
import json
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from reference.plans import BUILD, PUBLISHED, plan

PREDICTOR_RANK = 16
QUERIES_PER_MEAN = 16
TAIL_RUN = 64


@dataclass
class Call:
    """The heads that a rank runs together: all dense or all sparse, over the same queries."""

    queries: range
    densities: list[float]
    dense: bool


def calls_of_rank(
    items: list[dict[str, Any]], heads: list[dict[str, Any]], tokens: int, group_size: int
) -> list[Call]:
    def token_at(fraction: float) -> int:
        group = math.floor(fraction * math.ceil(tokens / group_size) + 0.5)
        return min(tokens, group * group_size)

    densities = defaultdict(list)
    for item in items:
        queries = range(token_at(item["query_begin"]), token_at(item["query_end"]))
        head = heads[item["head"]]
        densities[queries, head["dense"]].append(head["density"])
    return [Call(queries, each, dense) for (queries, dense), each in densities.items() if queries]


def prepare(call: Call, sizes: dict[str, Any], device: str) -> Callable[[], object]:
    tokens, group_size, dim = sizes["tokens"], sizes["group_size"], sizes["model"]["head_dim"]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def rows(count: int, channels: int = dim) -> torch.Tensor:
        return torch.randn(1, len(call.densities), count, channels, device=device, dtype=dtype)

    query, key, value = (rows(n).requires_grad_() for n in (len(call.queries), tokens, tokens))
    inputs = (query, key, value)
    gradient = rows(len(call.queries))
    means = rows(math.ceil(len(call.queries) / QUERIES_PER_MEAN), PREDICTOR_RANK)
    keys = rows(tokens, PREDICTOR_RANK)
    counts = [max(group_size, round(tokens * (each - 1 / TAIL_RUN))) for each in call.densities]

    def run() -> object:
        if call.dense:
            output = torch.nn.functional.scaled_dot_product_attention(*inputs)
        else:
            selection = torch.ops.dsv.select_keys(
                means, keys, counts, group_size, call.queries.start, PREDICTOR_RANK**-0.5
            )
            output, _ = torch.ops.dsv.sparse_attention(*inputs, selection, counts, group_size)
        return torch.autograd.grad(output, inputs, gradient)

    return run


def median_seconds(runs: list[Callable[[], object]], device: str, repeats: int) -> float:
    seconds = []
    for _ in range(1 + repeats):
        start = time.perf_counter()
        for run in runs:
            run()
        if device == "cuda":
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])


def replay(sparsities: list[float], arguments: argparse.Namespace) -> dict[str, Any]:
    planned = plan([sparsities], arguments.tokens, arguments.ranks)
    block = planned["blocks"][0]
    heads = len(sparsities)
    ulysses = [
        {"head": head, "query_begin": 0, "query_end": 1, "rank": head * arguments.ranks // heads}
        for head in range(heads)
    ]

    def rank_seconds(items: list[dict[str, Any]], rank: int) -> float:
        own = [item for item in items if item["rank"] == rank]
        calls = calls_of_rank(own, block["heads"], arguments.tokens, planned["group_size"])
        runs = [prepare(call, planned, arguments.device) for call in calls]
        return median_seconds(runs, arguments.device, arguments.repeats)

    measured = [rank_seconds(block["items"], rank) for rank in range(arguments.ranks)]
    even = [rank_seconds(ulysses, rank) for rank in range(arguments.ranks)]
    return {
        "layout": block["layout"],
        "rank_seconds": measured,
        "predicted_rank_seconds": block["rank_seconds"],
        "ulysses_rank_seconds": even,
        "slowest_over_mean": max(measured) / statistics.mean(measured),
        "slowest_over_prediction": max(measured) / block["compute_seconds"],
        "gain_over_ulysses": max(even) / max(measured),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    arguments = parser.parse_args()
    torch.ops.load_library(BUILD / "lib/dsv/libdsv_kernels.so")
    torch.manual_seed(0)

    device = torch.cuda.get_device_name() if arguments.device == "cuda" else "CPU"
    blocks = [replay(block, arguments) for block in PUBLISHED["heads_of_three_blocks"]]
    print(json.dumps({"device": device, "tokens": arguments.tokens, "blocks": blocks}, indent=2))


if __name__ == "__main__":
    main()
