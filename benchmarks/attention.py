"""Times DSV's attention, forward and backward, beside dense cuDNN and block-sparse peers.

Every contender is first checked against fp32 attention over its own keys. Their timings then
alternate, in bursts long enough for the GPU to settle at its power limit.
"""

import argparse
import dataclasses
import importlib.util
import itertools
import json
import math
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, flex_attention

LIBRARY = Path(__file__).resolve().parents[1] / "build/lib/dsv/libdsv_kernels.so"
KEY_RUN = 64
QUERY_RUN = 16
RANK = 16
FLEX_BLOCK = 128
FASTVIDEO_BLOCK = 64
# About four times bf16's own rounding error.
TOLERANCE = 1e-2

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclasses.dataclass(frozen=True)
class Shape:
    tokens: int
    density: float
    heads: int
    dim: int
    group_size: int


@dataclasses.dataclass
class Contender:
    attend: Attend
    # Which keys the first head's first `queries` attend to, bool [keys].
    first_keys: Tensor
    queries: int
    tail: bool = False
    # It gets its inputs head-major, as it would otherwise copy them.
    head_major: bool = False
    select: Callable[[], Tensor] | None = None


def dense(shape: Shape) -> Contender:
    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    return Contender(attend, torch.ones(shape.tokens, dtype=torch.bool, device="cuda"), 128)


def key_counts(shape: Shape) -> list[int]:
    # The tail's pseudo-keys count towards the density.
    count = int(shape.tokens * shape.density) - math.ceil(shape.tokens / KEY_RUN)
    return [max(count, 0)] * shape.heads


def dsv(shape: Shape) -> Contender:
    counts = key_counts(shape)
    means = torch.randn(1, shape.heads, math.ceil(shape.tokens / QUERY_RUN), RANK, device="cuda")
    keys = torch.randn(1, shape.heads, shape.tokens, RANK, device="cuda")
    # Keys of one length make every key as likely as any other: the selection is uniformly random.
    means, keys = means.bfloat16(), (keys / keys.norm(dim=-1, keepdim=True)).bfloat16()

    def select() -> Tensor:
        selection: Tensor = torch.ops.dsv.select_keys(means, keys, counts, shape.group_size, 0, 1.0)
        return selection

    return selecting(shape, counts, select)


def selecting(shape: Shape, counts: list[int], select: Callable[[], Tensor]) -> Contender:
    selection = select()

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output: Tensor = torch.ops.dsv.sparse_attention(
            query, key, value, selection, counts, shape.group_size
        )[0]
        return output

    first_keys = torch.ops.dsv.unpack_selection(selection[0, 0, 0], shape.tokens)
    return Contender(attend, first_keys, shape.group_size, tail=True, select=select)


def random_blocks(shape: Shape, size: int) -> Tensor:
    """For each head and block of queries, its blocks of keys in ascending order."""
    blocks = shape.tokens // size
    draws = torch.rand(1, shape.heads, blocks, blocks, device="cuda")
    return draws.topk(round(blocks * shape.density)).indices.sort().values.int()


def as_table(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """The square table of indices, and the counts, that both peers take."""
    counts = torch.full(chosen.shape[:3], chosen.shape[3], dtype=torch.int32, device="cuda")
    return torch.nn.functional.pad(chosen, (0, chosen.shape[2] - chosen.shape[3])), counts


def keys_of_blocks(shape: Shape, blocks: Tensor, size: int) -> Tensor:
    return torch.isin(torch.arange(shape.tokens, device="cuda") // size, blocks)


def flex(shape: Shape) -> Contender:
    chosen = random_blocks(shape, FLEX_BLOCK)
    indices, counts = as_table(chosen)
    # Declared as full blocks, which FlexAttention does not mask.
    mask = BlockMask.from_kv_blocks(
        torch.zeros_like(counts), torch.zeros_like(indices), counts, indices, FLEX_BLOCK
    )
    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return Contender(
        lambda query, key, value: compiled(query, key, value, block_mask=mask),
        keys_of_blocks(shape, chosen[0, 0, 0], FLEX_BLOCK),
        FLEX_BLOCK,
    )


def fastvideo(shape: Shape) -> Contender:
    package = importlib.import_module("fastvideo_kernel")
    chosen = random_blocks(shape, FASTVIDEO_BLOCK)
    indices, counts = as_table(chosen)
    sizes = torch.full(chosen.shape[2:3], FASTVIDEO_BLOCK, dtype=torch.int32, device="cuda")
    return Contender(
        lambda *inputs: package.block_sparse_attn_from_indices(*inputs, indices, counts, sizes)[0],
        keys_of_blocks(shape, chosen[0, 0, 0], FASTVIDEO_BLOCK),
        FASTVIDEO_BLOCK,
        head_major=True,
    )


PEERS = {"flex": flex, "fastvideo": fastvideo}
CONTENDERS = {"dense": dense, "dsv": dsv, **PEERS}


def installed_peers() -> list[str]:
    return list(PEERS) if importlib.util.find_spec("fastvideo_kernel") else ["flex"]


def check(name: str, contender: Contender, tensors: list[Tensor]) -> float:
    """The largest relative error of the output and the gradients, over the first queries."""
    *inputs, upstream = tensors
    rows = slice(contender.queries)
    partial = torch.zeros_like(upstream)
    partial[0, 0, rows] = upstream.detach()[0, 0, rows]
    output = contender.attend(*inputs)
    gradients = [x[0, 0] for x in torch.autograd.grad(output, inputs, partial)]

    wide = [x[0, 0].detach().float().requires_grad_() for x in inputs]
    query, key, value = wide
    weights = contender.first_keys.float()
    if contender.tail:
        left_out = [(1 - run).sum() for run in weights.split(KEY_RUN)]
        weights = torch.cat([weights, torch.stack(left_out)])
        key, value = (
            torch.cat([x, torch.ops.dsv.run_means(x[None, None], KEY_RUN)[0, 0]])
            for x in (key, value)
        )
    logits = query[rows] @ key.T / math.sqrt(key.shape[1]) + weights.log()
    expected = logits.softmax(-1) @ value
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
        if contender.select:
            contender.select()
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
    # Token-major, as a model's projections leave them.
    size = (1, shape.tokens, shape.heads, shape.dim)
    drawn = [torch.randn(size, device="cuda").bfloat16().transpose(1, 2) for _ in range(4)]
    contenders = {name: CONTENDERS[name](shape) for name in names}
    tensors = {
        name: [(x.contiguous() if one.head_major else x).detach().requires_grad_() for x in drawn]
        for name, one in contenders.items()
    }
    errors = {name: check(name, one, tensors[name]) for name, one in contenders.items()}

    bursts: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    repeats = dict.fromkeys(names, 1)
    # The first round only finds how many repeats fill a burst.
    for _, name in itertools.product(range(rounds + 1), names):
        bursts[name].append(burst(contenders[name], tensors[name], repeats[name]))
        repeats[name] = math.ceil(burst_ms / bursts[name][-1]["total_ms"])

    results = {
        name: {part: statistics.median(one[part] for one in timed[1:]) for part in timed[0]}
        for name, timed in bursts.items()
    }
    for name, result in results.items():
        result["error"] = errors[name]
        result["speedup"] = results["dense"]["total_ms"] / result["total_ms"]
    path = torch.ops.dsv.sparse_attention_path(drawn[0], shape.group_size)
    return {**dataclasses.asdict(shape), "path": path, "results": results}


def describe(row: dict[str, Any]) -> str:
    lines = [", ".join(f"{key} {value}" for key, value in row.items() if key != "results")]
    lines += [
        f"  {name:9} {r['selection_ms']:8.2f} select + {r['forward_ms']:8.2f} forward"
        f" + {r['backward_ms']:8.2f} backward = {r['total_ms']:8.2f} ms, {r['speedup']:5.2f}x dense"
        for name, r in row["results"].items()
    ]
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768])
    parser.add_argument("--density", type=float, nargs="+", default=[0.1])
    parser.add_argument("--heads", type=int, nargs="+", default=[12])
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
    for values in itertools.product(*(getattr(options, f.name) for f in dataclasses.fields(Shape))):
        names = ["dense", "dsv", *options.peers]
        rows.append(measure(Shape(*values), names, options.rounds, options.burst_ms))
        print(describe(rows[-1]), file=sys.stderr if options.json else sys.stdout, flush=True)
    if options.json:
        card = torch.cuda.get_device_name()
        print(json.dumps({"card": card, "torch": torch.__version__, "shapes": rows}, indent=2))


if __name__ == "__main__":
    main()
