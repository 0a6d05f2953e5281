"""Times a compiled step of diffusers' Wan 1.3B, with and without `enable_sparse_attention`.

Both sides checkpoint every block and keep attention's output, so neither runs attention's forward
kernel twice. A step is forward, backward and AdamW, in bf16. Weights and inputs are random.
"""

import argparse
import copy
import functools
import json
import statistics
import sys
import time
from collections.abc import Callable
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


def compile_blocks(model: Any, backend: str) -> None:  # noqa: ANN401 (diffusers' layers have no types)
    keep = functools.partial(checkpoint.create_selective_checkpoint_contexts, ATTENTION_KERNELS)

    def run_block(block: torch.nn.Module, *inputs: object) -> object:
        return checkpoint.checkpoint(block, *inputs, use_reentrant=False, context_fn=keep)

    model.enable_gradient_checkpointing(torch.compile(run_block, fullgraph=True, backend=backend))


def seconds(work: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    work()
    synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, nargs=3, default=[21, 30, 52])
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--steps", type=int, default=16, help="sparse ones: a cycle of learning")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--backend", default="inductor")
    parser.add_argument(
        "--reorder-in-blocks",
        action="store_true",
        help="reorder the tokens in every block, as DSV does for a model with a user's hook",
    )
    options = parser.parse_args()
    device, (frames, height, width) = options.device, options.grid
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    torch.manual_seed(0)
    with torch.device(device):
        plain: Any = WanTransformer3DModel(
            num_attention_heads=options.heads,
            ffn_dim=8960 * options.heads // 12,
            num_layers=options.blocks,
        )
        video = torch.randn(1, 16, frames, 2 * height, 2 * width, dtype=dtype)
        inputs = video, torch.tensor([500.0]), torch.randn(1, 512, 4096, dtype=dtype)
    for weight in plain.parameters():
        weight.data = weight.data.to(dtype)
    sparse = copy.deepcopy(plain)
    attention = dsv.enable_sparse_attention(
        sparse,
        max_tokens=frames * height * width,
        steps=10**6,
        sparsity=dsv.Sparsity(
            density=options.density, max_dense_steps=1, ramp_steps=0, check_every_steps=0
        ),
    )
    if options.reorder_in_blocks:
        sparse.patch_embedding.register_forward_hook(lambda *_: None)

    def backward(model: Any) -> None:  # noqa: ANN401 (as above)
        model.zero_grad()
        (model(*inputs).sample - video).float().square().mean().backward()

    def gradients(model: Any) -> list[Tensor]:  # noqa: ANN401 (as above)
        compile_blocks(model, options.backend)
        backward(model)
        return [weight.grad for weight in model.blocks.parameters() if weight.dim() == 2]

    pairs = zip(gradients(sparse), gradients(plain), strict=True)
    error = max(
        float((ours - exact).float().norm() / exact.float().norm()) for ours, exact in pairs
    )
    attention.step()

    def time_steps(model: Any, count: int, end: Callable[[], object]) -> float:  # noqa: ANN401 (as above)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

        def step() -> None:
            backward(model)
            optimizer.step()
            end()

        step()
        return statistics.fmean(seconds(step, device) for _ in range(count))

    reports: list[Any] = []
    with torch.compiler.set_stance("fail_on_recompile"):
        dense = time_steps(plain, 3, lambda: None)
        ours = time_steps(sparse, options.steps, lambda: reports.append(attention.step()))
    figures = {
        "device": torch.cuda.get_device_name() if device == "cuda" else "CPU",
        "tokens": frames * height * width,
        "worst_gradient_error_while_dense": error,
        "density": reports[-1].density,
        "plain_seconds": dense,
        "dsv_seconds": ours,
        "speed_up": dense / ours,
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
