"""Speed and kept mass by group size, on the queries and keys of a trained model.

One held-out clip runs through an exported model. The heads of all its blocks then select by
full-rank scores, each at the same density, and attention is timed beside random selections.

    dsv export RUN --out model
    PYTHONPATH=build/lib/dsv/python python -m benchmarks.trained_selection model data --json
"""

import argparse
import dataclasses
import json
import statistics
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from benchmarks import attention
from dsv.attention import to_token_order
from reference.flow import Samples
from reference.torch_wan import Attend, Wan, WanConfig

SAMPLED_QUERIES = 512


def load_model(folder: Path, attend: Attend) -> Wan:
    stored = json.loads((folder / "config.json").read_text())
    model = Wan(WanConfig(*(stored[field.name] for field in dataclasses.fields(WanConfig))), attend)
    parameters = model.diffusers_parameters()
    for file in folder.glob("*.safetensors"):
        for name, tensor in load_file(file).items():
            parameters.pop(name).data.copy_(tensor)
    if parameters:
        raise SystemExit(f"{folder} lacks {sorted(parameters)}")
    return model.cuda()


@torch.no_grad()
def attention_inputs(folder: Path, data: Path) -> list[Tensor]:
    """Queries, keys and values of all blocks, at a middling noise level, in token order."""
    seen = []

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        seen.append((query, key, value))
        return torch.nn.functional.scaled_dot_product_attention(query, key, value)

    model = load_model(folder, attend)
    sample = dataclasses.replace(Samples(data).of_validation()[0], sigma=0.5)
    with torch.autocast("cuda", torch.bfloat16):
        sample.loss(model, torch.float32, "cuda")
    sides = zip(sample.video.shape[1:], model.config.patch_size, strict=True)
    frames, height, width = (side // patch for side, patch in sides)
    grid = (frames, height, width)
    return [to_token_order(torch.cat(blocks, 1), 2, grid) for blocks in zip(*seen, strict=True)]


@torch.no_grad()
def kept_mass(query: Tensor, key: Tensor, selection: Tensor, group_size: int) -> float:
    tokens, dim = key.shape[2:]
    rows = torch.randperm(tokens, generator=torch.Generator().manual_seed(0))[:SAMPLED_QUERIES]
    masses = []
    for head in range(key.shape[1]):
        weights = (query[0, head, rows].float() @ key[0, head].float().T / dim**0.5).softmax(1)
        selected = torch.ops.dsv.unpack_selection(selection[0, head, rows // group_size], tokens)
        masses.append((weights * selected).sum(1).mean().item())
    return statistics.fmean(masses)


def measure(tensors: list[Tensor], density: float, group_size: int) -> dict[str, float]:
    query, key = tensors[:2]
    _, heads, tokens, dim = key.shape
    shape = attention.Shape(tokens, density, heads, dim, group_size)
    counts = attention.key_counts(shape)
    means = torch.ops.dsv.query_means(query)
    selection = torch.ops.dsv.select_keys(means, key, counts, group_size, 0, dim**-0.5)
    contenders = {
        "trained_ms": attention.selecting(shape, counts, lambda: selection),
        "random_ms": attention.dsv(shape),
    }
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in 3 * list(contenders):
        parts = attention.burst(contenders[name], tensors, repeats=10)
        times[name].append(parts["forward_ms"] + parts["backward_ms"])
    return {
        "group_size": group_size,
        "kept_mass": kept_mass(query, key, selection, group_size),
        **{name: statistics.median(each) for name, each in times.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="an exported folder")
    parser.add_argument("data", type=Path, help="a prepared folder with held-out clips")
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--group-size", type=int, nargs="+", default=[256, 128, 64, 32])
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU")

    torch.manual_seed(0)
    inputs = [rows.requires_grad_() for rows in attention_inputs(options.model, options.data)]
    tensors = [*inputs, torch.randn_like(inputs[0])]
    rows = [measure(tensors, options.density, size) for size in options.group_size]
    card, (_, heads, tokens, _) = torch.cuda.get_device_name(), inputs[0].shape
    if options.json:
        print(json.dumps({"card": card, "heads": heads, "tokens": tokens, "groups": rows}))
        return
    print(f"{card}, {heads} heads, {tokens} tokens")
    for row in rows:
        print(
            f"groups of {row['group_size']}: kept mass {row['kept_mass']:.3f}, "
            f"{row['trained_ms']:.1f} ms, and {row['random_ms']:.1f} ms on random selections"
        )


if __name__ == "__main__":
    main()
