"""Times attention under teacher forcing, with a key cache and on packed clips.

DSV runs through its public module with 12 heads of 128, at 10% of the visible pairs, so its time
includes grouping, selection and the host's work. Every contender is first checked against fp32
attention under the same mask; DSV is checked with every head dense. Inputs are random.

On random inputs no head has more to gain from extra keys than another, and DSV gives most of the
keys to one head. Teacher forcing and the cache are therefore timed twice: with 10% in every head,
and with those unequal densities.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.causal forcing long cache packed
"""

import argparse
import functools
import json
import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

import dsv
from benchmarks.causal_contenders import cudnn, dense_contenders
from dsv.attention import Chunk
from reference.torch_wan import Attend

Grid = tuple[int, int, int]
Work = Callable[[], object]

HEAD_DIM = 128
TOLERANCE = 2e-2
# Wan at 480p in chunks of 3 frames, and Wan 2.2 5B's 16 seconds in chunks of 8.
CLIPS = {"forcing": ((21, 30, 52), 3), "long": ((96, 22, 40), 8)}
PACKED = [(21, 30, 52), (13, 30, 52), (21, 22, 40), (9, 30, 52)]
PACKED += [(13, 22, 40), (5, 45, 80), (21, 16, 28), (1, 64, 64)]
# A chunk of a distilled model takes this number of noisy passes, and then a clean one.
DENOISING_STEPS = 4


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.device: str = options.device
        self.dtype = torch.bfloat16 if self.device == "cuda" else torch.float32
        # Capping each head just above the mean density makes all the heads' densities equal.
        self.equal_heads = {"dense_above": 1.002 * options.density}

    def grid(self, grid: Grid) -> Grid:
        return (
            grid[0],
            max(grid[1] // self.options.shrink, 1),
            max(grid[2] // self.options.shrink, 1),
        )

    def rows(self, tokens: int) -> list[Tensor]:
        """Returns queries, keys, values and an output gradient, with a model's memory layout."""
        size = (1, tokens, self.options.heads, HEAD_DIM)
        drawn = [torch.randn(size, device=self.device, dtype=self.dtype) for _ in range(4)]
        return [rows.transpose(1, 2) for rows in drawn]

    def sparse_module(
        self, sequence: dsv.TokenSequence, rows: list[Tensor], **given: object
    ) -> dsv.SparseAttention:
        """Returns a module that has finished its dense warm-up, and whose densities are fixed."""
        settings: dict[str, Any] = {"density": self.options.density, "dense_above": 1}
        settings |= {"max_dense_steps": 1, "ramp_steps": 0, "min_kept_mass": 0} | given
        attention = dsv.SparseAttention(
            heads=self.options.heads,
            head_dim=HEAD_DIM,
            max_tokens=max(map(math.prod, sequence.grids)),
            steps=10**6,
            sparsity=dsv.Sparsity(**settings),
        )
        for _ in range(2):
            attention(*rows[:3], sequence, in_token_order=True)
            report = attention.step()
        heads = [round(head.density, 3) for head in report.heads[0]]
        say(tokens=sequence.video_tokens, density=report.last_density, heads=heads)
        return attention.freeze()

    def milliseconds(self, works: Mapping[str, Work]) -> dict[str, float]:
        """Runs the functions in turn, in three bursts each, and returns their median wall times."""
        synchronize = torch.get_device_module(self.device).synchronize
        times: dict[str, list[float]] = {name: [] for name in works}
        for _ in range(4):  # The first round only finds how many repeats fill a burst.
            for name, work in works.items():
                repeats = math.ceil(self.options.burst_ms / times[name][-1]) if times[name] else 1
                synchronize()
                start = time.perf_counter()
                for _ in range(repeats):
                    work()
                synchronize()
                times[name].append(1000 * (time.perf_counter() - start) / repeats)
        return {name: round(statistics.median(each[1:]), 4) for name, each in times.items()}

    def teacher_forcing(self, case: str) -> None:
        grid, chunk_frames = self.grid(CLIPS[case][0]), CLIPS[case][1]
        sequence = dsv.TokenSequence(grid, chunk_frames=chunk_frames, teacher_forcing=True)
        rows = self.rows(sequence.video_tokens)

        def ours(settings: Mapping[str, object], dense: bool = False) -> Attend:
            attention = self.sparse_module(sequence, rows, **settings)
            attention.force_dense = dense
            return functools.partial(attention, grid=sequence, in_token_order=True)

        chunks, chunk_tokens = grid[0] // chunk_frames, chunk_frames * grid[1] * grid[2]
        contenders = dense_contenders(chunks, chunk_tokens, self.device)
        contenders["dsv_dense"] = ours({}, dense=True)
        works = {"dsv": both_passes(ours(self.equal_heads), rows)}
        works["dsv_unequal_heads"] = both_passes(ours({}), rows)
        for name, attend in contenders.items():
            if name in self.options.skip:
                continue
            try:
                check(attend, rows, sequence)
            except Exception as error:  # A baseline may not support this mask or this card.
                say(case=case, contender=name, failed=repr(error)[:300])
                continue
            works[name] = both_passes(attend, rows)
        times = self.milliseconds(works)
        speedups = {name: round(each / times["dsv"], 2) for name, each in times.items()}
        say(case=case, ms=times, speedup_over=speedups)

    def cache(self) -> None:
        self.cached_call("equal heads", self.equal_heads)
        self.cached_call("unequal heads", {})

    @torch.no_grad()
    def cached_call(self, name: str, settings: Mapping[str, object]) -> None:
        grid, chunk_frames = self.grid(CLIPS["forcing"][0]), CLIPS["forcing"][1]
        whole = dsv.TokenSequence(grid, chunk_frames=chunk_frames)
        query, key, value, _ = rows = self.rows(whole.video_tokens)
        attention = self.sparse_module(whole, rows, **settings)
        block = attention.for_block(0)
        parts = list(
            zip(*(each.chunk(grid[0] // chunk_frames, 2) for each in rows[:3]), strict=True)
        )

        def attend(chunk: Chunk, part: int = -1) -> Tensor:
            own = parts[part]
            return block(own[0], own[1], own[2], chunk.grid, cache=chunk, in_token_order=True)

        # The window keeps the number of keys as it is, so each new chunk pushes an old one out.
        endless = whole._replace(grid=(10**4, *grid[1:]), window_frames=grid[0] - chunk_frames)
        cache = dsv.KeyCache(endless)
        for part in range(len(parts)):
            attend(chunk := next(cache), part)
        query = parts[-1][0]
        attention.force_dense = True
        assert_close(attend(chunk), cudnn(query, key, value))
        attention.force_dense = False

        def dense() -> Tensor:
            return cudnn(query, key, value)

        def whole_chunk() -> None:
            following = next(cache)
            for _ in range(DENOISING_STEPS + 1):
                attend(following)

        times = self.milliseconds({"dsv": lambda: attend(chunk), "cudnn": dense})
        shares = self.host_and_device(lambda: attend(chunk), dense)
        rolling = self.milliseconds({"dsv": whole_chunk})["dsv"] / (DENOISING_STEPS + 1)
        times["dsv_while_rolling"] = round(rolling, 4)
        speedups = {name: round(times["cudnn"] / each, 2) for name, each in times.items()}
        say(case=f"cache, {name}", keys=key.shape[2], ms=times, speedup=speedups, **shares)
        if self.options.profile:
            with torch.profiler.profile() as profile:
                whole_chunk()
                torch.get_device_module(self.device).synchronize()
            for figure in ("self_device_time_total", "self_cpu_time_total"):
                print(profile.key_averages().table(sort_by=figure, row_limit=30))

    def host_and_device(self, work: Work, slow: Work) -> dict[str, float]:
        """Separates the CPU's time from the GPU's, by queueing `work` while the GPU runs `slow`."""
        if self.device != "cuda":
            return {}
        repeats = 20
        first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(repeats):
            slow()
        first.record()
        start = time.perf_counter()
        for _ in range(repeats):
            work()
        host = 1000 * (time.perf_counter() - start)
        last.record()
        last.synchronize()
        return {"host_ms": host / repeats, "gpu_ms": first.elapsed_time(last) / repeats}

    def packed(self) -> None:
        pack = dsv.TokenSequence.packed([self.grid(grid) for grid in PACKED])
        pairs = sum(math.prod(grid) ** 2 for grid in pack.grids)
        _, height, width = pack.grid
        single = dsv.TokenSequence((round(pairs**0.5 / (height * width)), height, width))
        works = {}
        for name, sequence in {"packed": pack, "single": single}.items():
            rows = self.rows(sequence.video_tokens)
            attention = self.sparse_module(sequence, rows)
            attend = functools.partial(attention, grid=sequence, in_token_order=True)
            works[name] = both_passes(attend, rows)
        times = self.milliseconds(works)
        # The single clip has whole frames, so its time is scaled to exactly the pack's pairs.
        scaled = times["single"] * pairs / single.video_tokens**2
        say(case="packed", ms=times, time_over_single=round(times["packed"] / scaled, 3))


def both_passes(attend: Attend, rows: list[Tensor]) -> Work:
    inputs = [each.detach().requires_grad_() for each in rows[:3]]
    return lambda: torch.autograd.grad(attend(*inputs), inputs, rows[3])


def check(attend: Attend, rows: list[Tensor], sequence: dsv.TokenSequence) -> None:
    """Compares the first head's output and gradients, for a few queries of every chunk."""
    tokens, device = sequence.video_tokens, rows[0].device
    chosen = torch.linspace(0, tokens - 1, min(256, tokens), device=device).long()
    frames = sequence.token_frames().to(device)
    mask = sequence.frame_mask().to(device)[frames[chosen, None], frames]
    upstream = torch.zeros_like(rows[3])
    upstream[0, 0, chosen] = rows[3][0, 0, chosen]
    inputs = [each.detach().requires_grad_() for each in rows[:3]]
    output = attend(*inputs)
    gradients = torch.autograd.grad(output, inputs, upstream)

    query, key, value = wide = [each[0, 0].detach().float().requires_grad_() for each in inputs]
    logits = query[chosen] @ key.T / math.sqrt(HEAD_DIM)
    expected = logits.masked_fill(~mask, -math.inf).softmax(1) @ value
    assert_close(output[0, 0, chosen], expected)
    exact = torch.autograd.grad(expected, wide, upstream[0, 0, chosen].float())
    for gradient, wanted in zip(gradients, exact, strict=True):
        assert_close(gradient[0, 0], wanted)


def assert_close(found: Tensor, expected: Tensor) -> None:
    error = float(((found.float() - expected).norm() / expected.float().norm()).detach())
    if not error <= TOLERANCE:
        raise ArithmeticError(f"the result is wrong: its relative error is {error:.3g}")


def say(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="+", choices=[*CLIPS, "cache", "packed"])
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--skip", nargs="*", default=[], help="contenders to leave out")
    parser.add_argument("--burst-ms", type=float, default=200)
    parser.add_argument("--profile", action="store_true", help="list the cache's kernels")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--shrink", type=int, default=1, help="divides each frame's sides")
    bench = Bench(options := parser.parse_args())
    torch.manual_seed(0)
    say(device=torch.cuda.get_device_name() if options.device == "cuda" else "CPU")
    for case in options.cases:
        if case in CLIPS:
            bench.teacher_forcing(case)
        else:
            getattr(bench, case)()


if __name__ == "__main__":
    main()
