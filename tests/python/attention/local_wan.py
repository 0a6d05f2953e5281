"""A small Wan whose heads mostly attend nearby, so that DSV's defaults go sparse even on a CPU."""

import torch
from diffusers import WanTransformer3DModel

GRID = (8, 16, 16)
TOKENS = 8 * 16 * 16


def make_model(blocks=1):
    torch.manual_seed(0)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "ffn_dim": 32, "freq_dim": 16}
    model = WanTransformer3DModel(
        (1, 1, 1), in_channels=4, out_channels=4, text_dim=8, num_layers=blocks, **sizes
    )
    with torch.no_grad():
        for block in model.blocks:
            # RoPE turns a bias that queries and keys share into attention to their neighbours.
            for name in ("q", "k"):
                getattr(block.attn1, f"to_{name}").bias.fill_(2)
                getattr(block.attn1, f"norm_{name}").weight.fill_(4)
            block.attn1.to_out[0].weight.mul_(4)
    return model.train()


def draw(seed, grid=GRID):
    """The model's inputs for a smooth clip at some noise level, and the flow to predict."""
    generator = torch.Generator().manual_seed(seed)
    coarse = torch.randn(1, 4, 2, 4, 4, generator=generator)
    clean = torch.nn.functional.interpolate(coarse, grid, mode="trilinear")
    noise = torch.randn(clean.shape, generator=generator)
    level = torch.rand(1, generator=generator)
    text = torch.randn(1, 3, 8, generator=generator)
    return (clean.lerp(noise, level), 1000 * level, text), noise - clean


def loss_of(model, seed, grid=GRID):
    inputs, flow = draw(seed, grid)
    return (model(*inputs).sample - flow).square().mean()


def true_cosine(model, attention, seed, grid=GRID):
    """From whole gradients, with none of DSV's own checking."""
    gradients = []
    for attention.force_dense in (True, False):
        found = torch.autograd.grad(loss_of(model, seed, grid), list(model.parameters()))
        gradients.append(torch.cat([gradient.flatten() for gradient in found]).double())
    return float(torch.cosine_similarity(*gradients, 0))
