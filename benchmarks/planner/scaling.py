"""Prints the simulated tables of docs/predictions.md.

python -m benchmarks.planner.scaling
"""

from statistics import mean

from reference.plans import PUBLISHED, WAN_14B, plan

THREE_BLOCKS = PUBLISHED["heads_of_three_blocks"]
# Preset, blocks, heads, tokens, GPUs.
SETTINGS = [
    ("wan-14b", 40, 40, 75_600, 32),
    ("dsv-2.7b", 32, 16, 130_000, 32),
    ("dsv-2.7b", 32, 16, 260_000, 32),
    ("dsv-2.7b", 32, 16, 260_000, 64),
    ("dsv-2.7b", 32, 16, 520_000, 64),
    ("dsv-2.7b", 32, 16, 520_000, 128),
    ("dsv-30b", 42, 24, 130_000, 64),
    ("dsv-30b", 42, 24, 260_000, 128),
    ("dsv-30b", 42, 24, 520_000, 128),
    ("dsv-30b", 42, 24, 520_000, 1024),
]


def model_sparsities(blocks: int, heads: int) -> list[list[float]]:
    """Returns head sparsities with each depth's published mean, and three real blocks' spread."""
    by_depth = PUBLISHED["blocks_of_2.7b"]
    model = []
    for block in range(blocks):
        density = 1 - by_depth[block * len(by_depth) // blocks]
        pattern = THREE_BLOCKS[block % len(THREE_BLOCKS)]
        spread = [1 - pattern[head % len(pattern)] for head in range(heads)]
        # If scaling would push a density to 1 or above, all the block's heads get the mean.
        scaled = [density * each / mean(spread) for each in spread]
        model.append([1 - each for each in (scaled if max(scaled) < 1 else [density] * heads)])
    return model


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |")


def print_imbalances() -> None:
    print_row("Heads", "GPUs", "Ulysses", "Whole-head hybrid", "Planned")
    print_row(*["---"] * 5)
    cases = [(f"published block {i + 1}", block, (4, 8)) for i, block in enumerate(THREE_BLOCKS)]
    twelve_heads = ("the first 12 heads of block 1", THREE_BLOCKS[0][:12], (8,))
    for name, heads, counts in [*cases, twelve_heads]:
        for gpus in counts:
            compared = plan([heads], 131072, gpus)["comparison"]
            kinds = ("ulysses", "whole_head_hybrid", "planned")
            print_row(name, gpus, *(f"{compared[kind]['imbalance']:.3f}" for kind in kinds))


def print_projections() -> None:
    print(
        "| Model | Tokens | GPUs | Dense, s | Ulysses, s | Whole-head hybrid, s | Planned, s "
        "| If transfers did not overlap compute, s | Share of step waiting for transfers "
        "| Speed-up over dense | Memory per GPU, GiB |"
    )
    print_row(*["---"] * 11)
    for preset, blocks, heads, tokens, gpus in SETTINGS:
        sparsities = WAN_14B if preset == "wan-14b" else model_sparsities(blocks, heads)
        result = plan(sparsities, tokens, gpus, "--model", preset)
        compared = result["comparison"]
        step = result["step_seconds"]
        print_row(
            preset,
            f"{tokens // 1000}k",
            gpus,
            *(f"{each['step_seconds']:.2f}" for each in compared.values()),
            f"{step + compared['planned']['hidden_link_seconds']:.2f}",
            f"{compared['planned']['communication_seconds'] / step:.0%}",
            f"{compared['dense']['step_seconds'] / step:.2f}x",
            f"{result['memory_bytes'] / 2**30:.0f}",
        )


if __name__ == "__main__":
    print_imbalances()
    print()
    print_projections()
