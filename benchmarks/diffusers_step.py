"""Times a compiled step of diffusers' Wan 1.3B, with and without `enable_sparse_attention`.

Both sides checkpoint every block and keep attention's output, so neither runs attention's forward
kernel twice. A step is forward, backward and AdamW, in bf16. Weights and inputs are random.

    python -m benchmarks.diffusers_step [--density 0.1] [--blocks 30]
"""

import argparse
import copy
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor
from torch.utils import checkpoint

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT / "python"), str(ROOT / "build/lib/dsv/python")]

import dsv.attention  # noqa: E402 (the path must come first)

ATTENTION_KERNELS = [
    torch.ops.aten._scaled_dot_product_cudnn_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention.default,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default,
    torch.ops.dsv.self_attention_forward.default,
]
KEEP_ATTENTION = functools.partial(
    checkpoint.create_selective_checkpoint_contexts, ATTENTION_KERNELS
)


def run_block(block: torch.nn.Module, *arguments: object) -> object:
    return checkpoint.checkpoint(block, *arguments, use_reentrant=False, context_fn=KEEP_ATTENTION)


class Loop:
    """Trains one model on one clip."""

    def __init__(self, model: Any, inputs: tuple[Tensor, ...], options: argparse.Namespace) -> None:  # noqa: ANN401 (diffusers' models have no types)

        model.enable_gradient_checkpointing(
            torch.compile(run_block, fullgraph=True, backend=options.backend)
        )
        self.model, self.inputs = model, inputs
        self.optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
        self.attention: dsv.SparseAttention | None = None
        self.density: float | None = None

    def step(self) -> None:
        self.optimizer.zero_grad()
        (self.model(*self.inputs).sample - self.inputs[0]).float().square().mean().backward()
        self.optimizer.step()
        if self.attention is not None:
            self.density = self.attention.step().density

    def gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self.model.blocks.parameters() if weight.dim() == 2]

    def seconds(self, steps: int) -> float:
        """The mean time of a step. Each ends with a wait for the GPU, as reading its loss would."""
        synchronize = torch.get_device_module(self.inputs[0].device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
            synchronize()
        return (time.perf_counter() - start) / steps


def make_loops(options: argparse.Namespace) -> tuple[Loop, Loop]:
    """Returns the plain loop and DSV's, which start from the same weights."""
    frames, height, width = options.grid
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    torch.manual_seed(0)
    with torch.device(options.device):
        model: Any = WanTransformer3DModel(
            num_attention_heads=options.heads,
            ffn_dim=8960 * options.heads // 12,
            num_layers=options.blocks,
        )
        video = torch.randn(1, 16, frames, 2 * height, 2 * width, dtype=dtype)
        inputs = video, torch.tensor([500.0]), torch.randn(1, 512, 4096, dtype=dtype)
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    plain, ours = (Loop(one, inputs, options) for one in (copy.deepcopy(model), model))
    ours.attention = dsv.enable_sparse_attention(
        model,
        max_tokens=frames * height * width,
        steps=10**6,
        sparsity=dsv.Sparsity(
            density=options.density, max_dense_steps=1, ramp_steps=0, check_every_steps=0
        ),
    )
    return plain, ours


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, nargs=3, default=[21, 30, 52])
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=16, help="sparse ones: a cycle of learning")
    parser.add_argument("--dense-steps", type=int, default=2, help="timed steps without DSV")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backend", default="inductor")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    plain, ours = make_loops(options)
    # The first step compiles, and DSV's attention is still dense in it.
    plain.step()
    ours.step()
    pairs = zip(ours.gradients(), plain.gradients(), strict=True)
    error = max(float((one - exact).float().norm() / exact.float().norm()) for one, exact in pairs)

    with torch.compiler.set_stance("fail_on_recompile"):
        dense = plain.seconds(options.dense_steps)
        ours.step()
        sparse = ours.seconds(options.steps)
    figures = {
        "device": torch.cuda.get_device_name() if options.device == "cuda" else "CPU",
        "grid": options.grid,
        "blocks": options.blocks,
        "worst_gradient_error_while_dense": error,
        "density": ours.density,
        "plain_seconds": dense,
        "dsv_seconds": sparse,
        "speed_up": dense / sparse,
    }
    print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
