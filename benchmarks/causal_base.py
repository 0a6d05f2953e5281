"""Pretrains the model that benchmarks/causal_quality.py makes causal.

The model has the `small` preset's sizes and works on pixels. It is not causal: every token attends
to every other. It learns to generate small crops of a prepared folder's training clips, given none
or some of their first frames.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.causal_base DATA --out FOLDER
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file
from torch import Tensor, nn

from benchmarks.causal import say
from dsv.recipes import flow

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHIFT = 2
PATCH = 4
SMALL = {"num_layers": 8, "num_attention_heads": 4, "attention_head_dim": 128, "ffn_dim": 2048}
# The crops' frames, rows and columns, in tokens. Each axis is sometimes as long as in a whole clip,
# so the model meets every rotary distance. All have 1,536 tokens, so the blocks compile only once.
GRIDS = [(6, 16, 16), (12, 8, 16), (6, 4, 64), (8, 12, 16), (6, 32, 8), (16, 8, 12)]
_WARMUP_STEPS = 50
_REPORT_EVERY = 100


def read_training_clips(folder: Path) -> tuple[Tensor, Tensor]:
    """Returns the clips, as [clip, frames, channels, rows, columns], and their padded captions."""
    manifest = json.loads((folder / "manifest.json").read_text())
    clips = [load_file(folder / c["file"]) for c in manifest["clips"] if c["split"] == "train"]
    length = manifest["text_tokens"]
    text = [nn.functional.pad(c["text"], (0, 0, 0, length - len(c["text"]))) for c in clips]
    videos = torch.stack([clip["video"].transpose(0, 1) for clip in clips])
    return videos.to(DEVICE), torch.stack(text).float().to(DEVICE)


def random_crops(clips: Tensor, grid: tuple[int, int, int]) -> Tensor:
    """Cuts one crop from each clip, and returns [clip, channels, frames, rows, columns].

    A model can memorise a few videos, and then ignores the frames that it is given. To prevent
    that, the crops are zoomed, mirrored, panned, played backwards and recoloured at random.
    """
    count, length, _, height, width = clips.shape
    frames, rows, columns = grid[0], PATCH * grid[1], PATCH * grid[2]

    def uniform(*shape: int) -> Tensor:
        return 2 * torch.rand(count, *shape, device=DEVICE) - 1

    times = torch.arange(frames, device=DEVICE)
    chosen = times + torch.randint(length - frames + 1, (count, 1), device=DEVICE)
    chosen = torch.where(uniform(1) > 0, chosen, chosen.flip(1))
    video = clips[torch.arange(count, device=DEVICE)[:, None], chosen].float()

    # grid_sample's coordinates run from -1 to 1 across the frame. Half of the crops do not pan.
    zoom, pans = (0.3 * uniform(1, 1, 1)).exp(), uniform(1, 1, 1) > 0
    coordinates = []
    for size, whole, shape in ((columns, width, (1, -1)), (rows, height, (-1, 1))):
        offsets = (torch.arange(size, device=DEVICE) - size / 2).view(shape)
        drift = 2 * pans * uniform(1, 1, 1) * (times - frames / 2).view(-1, 1, 1)
        pixels = uniform(1, 1, 1).sign() * zoom * offsets + drift
        coordinates.append(uniform(1, 1, 1) * (1 - size / whole / 2) + 2 * pixels / whole)
    points = torch.stack(torch.broadcast_tensors(*coordinates), -1).flatten(0, 1)
    video = nn.functional.grid_sample(
        video.flatten(0, 1), points, "bicubic", "reflection", align_corners=False
    )
    video = video.unflatten(0, (count, frames)).transpose(1, 2)

    video = video.take_along_dim(uniform(3, 1, 1, 1).argsort(1), 1)
    gain = uniform(1, 1, 1, 1).sign() * (1 + 0.3 * uniform(1, 1, 1, 1))
    return torch.clamp(gain * video + 0.2 * uniform(1, 1, 1, 1) + 0.1 * uniform(3, 1, 1, 1), -1, 1)


def flow_loss(model: nn.Module, clean: Tensor, text: Tensor) -> Tensor:
    """Up to two thirds of a crop's frames are given: they have no noise, and no loss."""
    count, _, frames, rows, columns = clean.shape
    given = torch.randint(2 * frames // 3 + 1, (count, 1), device=DEVICE)
    is_noisy = (torch.arange(frames, device=DEVICE) >= given).view(count, 1, frames, 1, 1)
    quantiles: Any = (
        torch.randperm(count, device=DEVICE) + torch.rand(count, device=DEVICE)
    ) / count
    levels: Any = flow.shifted(quantiles, SHIFT)
    levels = levels.view(-1, 1, 1, 1, 1) * is_noisy
    noise = torch.randn_like(clean)
    timesteps = 1000 * levels.flatten(1).repeat_interleave(rows * columns // PATCH**2, 1)
    with torch.autocast(DEVICE, torch.bfloat16):
        velocity = model(torch.lerp(clean, noise, levels), timesteps, text).sample
    return flow.squared_error(velocity.float(), noise - clean, is_noisy / is_noisy.float().mean())


def build_model(text_dim: int, changes: dict[str, Any]) -> Any:  # noqa: ANN401 (diffusers has no types)
    torch.manual_seed(0)
    sizes: dict[str, Any] = SMALL | {"patch_size": [1, PATCH, PATCH]} | changes
    model: Any = WanTransformer3DModel(in_channels=3, out_channels=3, text_dim=text_dim, **sizes)
    if DEVICE == "cuda":
        for block in model.blocks:
            block.compile(dynamic=False)
    return model.to(DEVICE)


def pretrain(model: nn.Module, clips: Tensor, captions: Tensor, steps: int, batch: int) -> None:
    """Muon updates the matrices of self-attention and the MLPs, and AdamW the other weights."""
    matrices: list[Tensor] = []
    others: list[Tensor] = []
    for name, weight in model.named_parameters():
        is_matrix = weight.dim() == 2 and (".attn1." in name or ".ffn." in name)
        (matrices if is_matrix else others).append(weight)
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]
    losses, start = [], time.perf_counter()
    for step in range(1, steps + 1):
        chosen = torch.randint(len(clips), (batch,), device=DEVICE)
        crops = random_crops(clips[chosen], GRIDS[step % len(GRIDS)])
        loss = flow_loss(model, crops, captions[chosen])
        loss.backward()
        losses.append(loss.detach())
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        rate = 2e-3 * min(step / _WARMUP_STEPS, 1, 1.5 * (1 - step / steps))
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        if step % _REPORT_EVERY == 0:
            mean = float(torch.stack(losses[-_REPORT_EVERY:]).mean())
            say(run="base", step=step, loss=mean, seconds=round(time.perf_counter() - start))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path, help="a folder of 16-frame clips, prepared without a model")
    add("--out", type=Path, required=True)
    add("--model", type=json.loads, default={}, help="changes to the model's config, as JSON")
    add("--steps", type=int, default=1200)
    add("--batch", type=int, default=32, help="the number of crops in a step")
    options = parser.parse_args()
    clips, captions = read_training_clips(options.data)
    model = build_model(captions.shape[2], options.model)
    pretrain(model, clips, captions, options.steps, options.batch)
    model.bfloat16().save_pretrained(options.out)


if __name__ == "__main__":
    main()
