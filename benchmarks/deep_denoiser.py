"""A deep denoiser made from V-JEPA 2's encoder, which stands in for a released generator.

The encoder has 24 layers, each with 16 heads of dimension 64. We add a shift for the noise level to
each layer, and an output layer that predicts the clean patches. There are two variants. In the
"young" one, every weight is tuned briefly, which leaves attention easy to approximate. In the
"mature" one, only the output layer learns, at low noise, so attention stays V-JEPA's own and
amplifies any error.
"""

import dataclasses
import math
import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import av
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from dsv.attention import SparseAttention, to_token_order

Grid = tuple[int, int, int]
HEADS, HEAD_DIM = 16, 64
WIDTH = HEADS * HEAD_DIM
PATCH = (2, 16, 16)
PATCH_VALUES = 3 * math.prod(PATCH)
# Maps parts of V-JEPA's parameter names to ours.
STORED_NAMES = {
    "attention.proj": "output",
    "attention.": "",
    "mlp.fc1": "expand",
    "mlp.fc2": "contract",
    "encoder.layer.": "blocks.",
    "encoder.layernorm": "norm",
    "encoder.embeddings.patch_embeddings.proj": "embed",
}


@dataclasses.dataclass(frozen=True)
class Clip:
    """Patches are [tokens, values], in DSV's token order."""

    clean: Tensor
    noisy: Tensor
    level: float
    grid: Grid
    video: str


def decode(file: Path) -> Tensor:
    with av.open(file) as video:
        frames = [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]
    return torch.stack([*map(torch.from_numpy, frames)])


class Footage:
    """Draws random square crops of some videos."""

    def __init__(self, folder: Path, device: torch.device, mature: bool) -> None:
        self._device, self._mature = device, mature
        files = sorted((path for path in folder.iterdir() if path.suffix != ".txt"), reverse=True)
        # Files that differ only in their suffix hold the same video.
        by_name = {path.stem: path for path in files}
        with ThreadPoolExecutor() as pool:
            videos = zip(by_name, pool.map(decode, by_name.values()), strict=True)
        self._videos = [(name, video.to(device)) for name, video in videos if len(video) >= 64]

    def draw(self, seed: int, grid: Grid) -> Clip:
        choose = random.Random(seed)
        name, video = choose.choice(self._videos)
        frames, height, width = (cells * patch for cells, patch in zip(grid, PATCH, strict=True))
        side = round(choose.uniform(0.6, 1) * min(video.shape[1:3]))
        for dim, size in enumerate((frames, side, side)):
            video = video.narrow(dim, choose.randint(0, video.shape[dim] - size), size)
        pixels = (video.movedim(3, 1) / 255 - 0.45) / 0.25
        pixels = functional.interpolate(pixels, (height, width), mode="bilinear", antialias=True)
        for dim, patch in zip((0, 2, 3), PATCH, strict=True):
            pixels = pixels.unfold(dim, patch, patch)
        clean = to_token_order(pixels.movedim(1, 3).reshape(-1, PATCH_VALUES), 0, grid)
        if self._mature:
            level = choose.choice((0.02, 0.05, 0.1))
        else:
            level = 1 / (1 + math.exp(-choose.gauss(1.5, 1.2)))
        noise = torch.empty_like(clean).normal_(
            generator=torch.Generator(self._device).manual_seed(seed)
        )
        return Clip(clean, clean.lerp(noise, level), level, grid, name)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH, 1e-6)
        self.query, self.key, self.value, self.output = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.expand, self.contract = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(
        self, tokens: Tensor, shift: Tensor, angles: Tensor, attend: Callable[..., Tensor]
    ) -> Tensor:
        normed = self.norm1(tokens) + shift
        query, key, value = (
            layer(normed).unflatten(1, (HEADS, HEAD_DIM)).transpose(0, 1)[None]
            for layer in (self.query, self.key, self.value)
        )
        attended = attend(rotate(query, angles), rotate(key, angles), value)
        tokens = tokens + self.output(attended[0].transpose(0, 1).flatten(1))
        hidden = functional.gelu(self.expand(self.norm2(tokens) + shift))
        result: Tensor = tokens + self.contract(hidden)
        return result


def rotate(rows: Tensor, angles: Tensor) -> Tensor:
    """`angles` holds the cosines and then the sines."""
    even, odd = rows.unflatten(3, (-1, 2)).unbind(4)
    cosines, sines = angles.to(rows.dtype)
    rotated: Tensor = rows * cosines + torch.stack([-odd, even], 4).flatten(3) * sines
    return rotated


def rope_angles(grid: Grid, device: torch.device) -> Tensor:
    """Returns V-JEPA 2's RoPE: 20 channels for each axis, holding ten frequencies twice."""
    frequencies = torch.logspace(0, -0.9, 10, base=10_000, device=device).repeat(2)
    positions = torch.ones(grid, device=device).nonzero()
    angles = (to_token_order(positions, 0, grid)[:, :, None] * frequencies).flatten(1)
    angles = functional.pad(angles, (0, HEAD_DIM - angles.shape[1]))
    return torch.stack([angles.cos(), angles.sin()])


class Denoiser(nn.Module):
    def __init__(self, weights: str, layers: int) -> None:
        """`weights` is V-JEPA 2's folder, or its name on the hub."""
        super().__init__()
        self.embed = nn.Linear(PATCH_VALUES, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(layers))
        self.norm = nn.LayerNorm(WIDTH, 1e-6)
        if not Path(weights).is_dir():
            weights = snapshot_download(weights, allow_patterns="model.safetensors")
        stored = {}
        for name, tensor in load_file(Path(weights) / "model.safetensors").items():
            ours = name
            for old, new in STORED_NAMES.items():
                ours = ours.replace(old, new)
            stored[ours] = tensor.flatten(1) if tensor.dim() > 2 else tensor
        self.load_state_dict({name: stored[name] for name in self.state_dict()})

        self.shifts = nn.Sequential(nn.Linear(64, 256), nn.SiLU(), nn.Linear(256, layers * WIDTH))
        self.head = nn.Linear(WIDTH, PATCH_VALUES)
        for parameter in (*self.shifts[-1].parameters(), *self.head.parameters()):
            nn.init.zeros_(parameter)

    def encoder_parameters(self) -> list[nn.Parameter]:
        """Returns the weights to compare gradients on. The output layer's would dominate them."""
        parts = (self.embed, self.blocks, self.norm)
        return [weight for part in parts for weight in part.parameters() if weight.requires_grad]

    def forward(self, clip: Clip, attention: SparseAttention | None) -> tuple[Tensor, Tensor]:
        """Returns the loss and the prediction."""
        device = clip.noisy.device
        angles = rope_angles(clip.grid, device)
        phases = clip.level * torch.logspace(0, 2, 32, device=device)

        def attend_in(block: int) -> Callable[..., Tensor]:
            if attention is None:
                return functional.scaled_dot_product_attention
            return lambda *rows: attention(
                *rows, clip.grid, block, noise_level=clip.level, in_token_order=True
            )

        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            shifts = self.shifts(torch.cat([phases.sin(), phases.cos()])).view(-1, WIDTH)
            tokens = self.embed(clip.noisy / math.hypot(clip.level, 1 - clip.level)).float()
            for index, block in enumerate(self.blocks):
                tokens = block(tokens, shifts[index], angles, attend_in(index))
            prediction = self.head(self.norm(tokens)).float()
        return functional.mse_loss(prediction, clip.clean) / max(clip.level, 0.3) ** 2, prediction
