"""Wan in plain PyTorch with diffusers' tensor names, for machines that have no diffusers.

It is the step benchmark's baseline and the GPU tests' reference. A test compares it with diffusers.
"""

import copy
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from reference.flow import Sample

# An attention function of query, key and value, each [batch, heads, tokens, dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

EPSILON = 1e-6


@dataclass(frozen=True)
class WanConfig:
    """Wan 2.1 1.3B by default, under the keys of diffusers' config.json."""

    num_layers: int = 30
    num_attention_heads: int = 12
    attention_head_dim: int = 128
    ffn_dim: int = 8960
    in_channels: int = 16
    text_dim: int = 4096
    freq_dim: int = 256
    patch_size: tuple[int, int, int] = (1, 2, 2)

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _modulated_norm(x: Tensor, gain: Tensor, shift: Tensor) -> Tensor:
    return (functional.layer_norm(_precise(x), x.shape[-1:], eps=EPSILON) * gain + shift).type_as(x)


def _angles(values: Tensor, count: int) -> Tensor:
    exponents = torch.arange(count, dtype=torch.float64, device=values.device) / count
    return values.double()[:, None] * 10000**-exponents


class Attention(nn.Module):
    def __init__(self, config: WanConfig, attend: Attend) -> None:
        super().__init__()
        width = config.width
        self.heads = config.num_attention_heads
        self.attend = attend
        self.to_q, self.to_k, self.to_v = (nn.Linear(width, width) for _ in range(3))
        self.to_out = nn.Sequential(nn.Linear(width, width))
        self.norm_q, self.norm_k = (nn.RMSNorm(width, eps=EPSILON) for _ in range(2))

    def _heads(self, x: Tensor, norm: nn.RMSNorm, angles: Tensor | None) -> Tensor:
        normed = norm(_precise(x)).unflatten(2, (self.heads, -1))
        if angles is not None:
            even, odd = normed.unflatten(3, (-1, 2)).unbind(4)
            cos, sin = angles
            normed = torch.stack([even * cos - odd * sin, even * sin + odd * cos], 4).flatten(3)
        heads: Tensor = normed.type_as(x).transpose(1, 2)
        return heads

    def project(
        self, x: Tensor, source: Tensor, rotation: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        query = self._heads(self.to_q(x), self.norm_q, rotation)
        key = self._heads(self.to_k(source), self.norm_k, rotation)
        return query, key, self.to_v(source).unflatten(2, (self.heads, -1)).transpose(1, 2)

    def merge(self, attended: Tensor) -> Tensor:
        output: Tensor = self.to_out(attended.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, config: WanConfig, attend: Attend) -> None:
        super().__init__()
        width = config.width
        self.scale_shift_table = nn.Parameter(torch.randn(1, 6, width) / width**0.5)
        self.attn1 = Attention(config, attend)
        self.norm2 = nn.LayerNorm(width)
        self.attn2 = Attention(config, functional.scaled_dot_product_attention)
        self.up = nn.Linear(width, config.ffn_dim)
        self.down = nn.Linear(config.ffn_dim, width)

    def forward(self, x: Tensor, text: Tensor, modulation: Tensor, rotation: Tensor) -> Tensor:
        """Keeps attention's output and recomputes the rest of the block, as dsv-trainer does."""
        inputs = checkpoint(self.before_attention, x, modulation, rotation, use_reentrant=False)
        attended = self.attn1.attend(*inputs)
        output: Tensor = checkpoint(
            self.after_attention, x, attended, text, modulation, use_reentrant=False
        )
        return output

    def compile_halves(self) -> None:
        for half in ("before_attention", "after_attention"):
            setattr(self, half, torch.compile(getattr(self, half), dynamic=False))

    def before_attention(
        self, x: Tensor, modulation: Tensor, rotation: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        shift, scale, *_ = (self.scale_shift_table + modulation).chunk(6, 1)
        normed = _modulated_norm(x, 1 + scale, shift)
        return self.attn1.project(normed, normed, rotation)

    def after_attention(
        self, x: Tensor, attended: Tensor, text: Tensor, modulation: Tensor
    ) -> Tensor:
        *_, gate, mlp_shift, mlp_scale, mlp_gate = (self.scale_shift_table + modulation).chunk(6, 1)
        x = (x + gate * self.attn1.merge(attended)).type_as(x)
        normed = _modulated_norm(x, self.norm2.weight, self.norm2.bias)
        x = x + self.attn2.merge(self.attn2.attend(*self.attn2.project(normed, text)))
        hidden = self.up(_modulated_norm(x, 1 + mlp_scale, mlp_shift))
        output: Tensor = x + mlp_gate * self.down(functional.gelu(hidden, approximate="tanh"))
        return output.type_as(x)


class Wan(nn.Module):
    _DIFFUSERS_NAMES = (
        (".up.", ".ffn.net.0.proj."),
        (".down.", ".ffn.net.2."),
        ("time_mlp.0.", "condition_embedder.time_embedder.linear_1."),
        ("time_mlp.2.", "condition_embedder.time_embedder.linear_2."),
        ("time_proj.", "condition_embedder.time_proj."),
        ("text_mlp.0.", "condition_embedder.text_embedder.linear_1."),
        ("text_mlp.2.", "condition_embedder.text_embedder.linear_2."),
    )

    def __init__(
        self, config: WanConfig, attend: Attend = functional.scaled_dot_product_attention
    ) -> None:
        super().__init__()
        self.config = config
        width, patch = config.width, config.patch_size
        self.patch_embedding = nn.Conv3d(config.in_channels, width, patch, stride=patch)
        self.time_mlp = nn.Sequential(
            nn.Linear(config.freq_dim, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.time_proj = nn.Linear(width, 6 * width)
        self.text_mlp = nn.Sequential(
            nn.Linear(config.text_dim, width), nn.GELU("tanh"), nn.Linear(width, width)
        )
        self.blocks = nn.ModuleList(Block(config, attend) for _ in range(config.num_layers))
        self.scale_shift_table = nn.Parameter(torch.randn(1, 2, width) / width**0.5)
        self.proj_out = nn.Linear(width, config.in_channels * patch[0] * patch[1] * patch[2])

    def _rotation(self, grid: torch.Size, like: Tensor) -> Tensor:
        positions = torch.cartesian_prod(*(torch.arange(n, device=like.device) for n in grid))
        side = self.config.attention_head_dim // 6
        pairs = (self.config.attention_head_dim // 2 - 2 * side, side, side)
        angles = torch.cat([_angles(positions[:, axis], pairs[axis]) for axis in range(3)], 1)
        return torch.stack([angles.cos(), angles.sin()])[:, :, None].type_as(like)

    def forward(self, video: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        x = self.patch_embedding(video)
        grid = x.shape[2:]
        x = x.flatten(2).transpose(1, 2).contiguous()
        with torch.autocast(video.device.type, enabled=False):
            angles = _angles(timestep, self.config.freq_dim // 2)
            time = self.time_mlp(torch.cat([angles.cos(), angles.sin()], 1).type_as(timestep))
            modulation = self.time_proj(functional.silu(time)).unflatten(1, (6, -1))
        text = self.text_mlp(text)
        rotation = self._rotation(grid, time)
        for block in self.blocks:
            x = block(x, text, modulation, rotation)
        shift, scale = (self.scale_shift_table + time[:, None]).chunk(2, 1)
        patches: Tensor = self.proj_out(_modulated_norm(x, 1 + scale, shift))
        patches = patches.reshape(len(video), *grid, *self.config.patch_size, -1)
        return patches.permute(0, 7, 1, 4, 2, 5, 3, 6).reshape(video.shape)

    def diffusers_parameters(self) -> dict[str, nn.Parameter]:
        renamed = {}
        for name, parameter in self.named_parameters():
            for ours, theirs in self._DIFFUSERS_NAMES:
                name = name.replace(ours, theirs)
            renamed[name] = parameter
        return renamed

    def save_pretrained(self, folder: Path) -> Path:
        folder.mkdir(parents=True)
        config = asdict(self.config) | {
            "_class_name": "WanTransformer3DModel",
            "out_channels": self.config.in_channels,
            "eps": EPSILON,
        }
        (folder / "config.json").write_text(json.dumps(config))
        tensors = {name: value.detach() for name, value in self.diffusers_parameters().items()}
        save_file(tensors, folder / "diffusion_pytorch_model.safetensors", {"format": "pt"})
        return folder


def random_wan(config: WanConfig) -> Wan:
    """Returns a random model. No parameter is left at 0 or 1, which could hide a bug."""
    torch.manual_seed(0)
    model = Wan(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name or "table" in name:
                parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def gradients(model: Wan, samples: list[Sample], device: str, *, mixed: bool) -> dict[str, Tensor]:
    """Returns the mean loss's gradients, in fp64, or with bf16 compute if `mixed` is set."""
    dtype = torch.float32 if mixed else torch.float64
    model = copy.deepcopy(model).to(device, dtype)
    with torch.autocast(device, torch.bfloat16, enabled=mixed):
        loss = torch.stack([sample.loss(model, dtype, device) for sample in samples]).mean()
    parameters = model.diffusers_parameters()
    return dict(zip(parameters, torch.autograd.grad(loss, [*parameters.values()]), strict=True))
