"""Times a compiled teacher-forcing step of diffusers' Wan 1.3B, with DSV and with a dense kernel.

A step is forward, backward and AdamW, in bf16, and each chunk has its own timestep. Where blocks
are recomputed for the backward pass, both sides keep attention's output. All values are random.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.causal_step --recompute all none
"""

import argparse
import copy
import functools
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from diffusers import WanTransformer3DModel
from diffusers.models.transformers import transformer_wan
from torch import Tensor
from torch.utils import checkpoint

import dsv
from benchmarks.causal import Work, print_profile, say
from benchmarks.causal_contenders import dense_contenders
from benchmarks.diffusers_step import ATTENTION_KERNELS
from reference.torch_wan import Attend


def with_self_attention(attend: Attend) -> Callable[..., Tensor]:
    """Replaces diffusers' attention where there are as many keys as queries."""
    original = vars(transformer_wan)["dispatch_attention_fn"]

    def dispatch(query: Tensor, key: Tensor, value: Tensor, **options: object) -> Tensor:
        if key.shape[1] != query.shape[1]:
            output: Tensor = original(query, key, value, **options)
            return output
        return attend(*(rows.transpose(1, 2) for rows in (query, key, value))).transpose(1, 2)

    return dispatch


def compile_blocks(model: Any, recompute: str, backend: str) -> None:  # noqa: ANN401 (diffusers' layers have no types)
    kept = [*ATTENTION_KERNELS, torch.ops.higher_order.flex_attention]
    keep = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def run_block(block: torch.nn.Module, *inputs: object) -> object:
        if recompute == "none":
            return block(*inputs)
        return checkpoint.checkpoint(block, *inputs, use_reentrant=False, context_fn=keep)

    torch.compiler.reset()
    model.enable_gradient_checkpointing(torch.compile(run_block, fullgraph=True, backend=backend))


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        frames, height, width = options.grid
        self.sequence = dsv.TokenSequence(
            (frames, height, width), chunk_frames=options.chunk_frames, teacher_forcing=True
        )
        chunks = frames // options.chunk_frames
        chunk_tokens = self.sequence.video_tokens // (2 * chunks)
        self.contenders = dense_contenders(chunks, chunk_tokens, options.device)
        dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
        torch.manual_seed(0)
        with torch.device(options.device):
            self.model: Any = WanTransformer3DModel(
                num_attention_heads=options.heads,
                ffn_dim=8960 * options.heads // 12,
                num_layers=options.blocks,
            )
            self.video = torch.randn(1, 16, 2 * frames, 2 * height, 2 * width, dtype=dtype)
            self.text = torch.randn(1, 512, 4096, dtype=dtype)
            of_chunks = torch.cat([torch.zeros(chunks), 1000 * torch.rand(chunks)])[None]
        self.timesteps = of_chunks.repeat_interleave(chunk_tokens, 1)
        for weight in self.model.parameters():
            weight.data = weight.data.to(dtype)

    def with_dsv(self, recompute: str) -> tuple[list[Tensor], float]:
        model, reports = copy.deepcopy(self.model), []
        attention = dsv.enable_sparse_attention(
            model,
            max_tokens=self.sequence.video_tokens // 2,
            steps=10**6,
            sparsity=dsv.Sparsity(
                density=self.options.density, max_dense_steps=1, ramp_steps=0, check_every_steps=0
            ),
        )
        forward = functools.partial(model, sequence=self.sequence)
        compile_blocks(model, recompute, self.options.backend)
        gradients, seconds = self.run(
            model, forward, self.options.steps, lambda: reports.append(attention.step())
        )
        say(recompute=recompute, density=reports[-1].last_density, dsv_seconds=seconds)
        return gradients, seconds

    def with_baseline(self, name: str, recompute: str) -> tuple[list[Tensor], float]:
        model = copy.deepcopy(self.model)
        model.rope.register_forward_hook(  # The two copies of the clip share their positions.
            lambda _rope, _inputs, tables: tuple(
                t.chunk(2, 1)[0].repeat(1, 2, 1, 1) for t in tables
            )
        )
        compile_blocks(model, recompute, self.options.backend)
        dispatch = with_self_attention(self.contenders[name])
        with mock.patch.object(transformer_wan, "dispatch_attention_fn", dispatch):
            return self.run(model, model, 3, lambda: None)

    def run(
        self,
        model: Any,  # noqa: ANN401 (as above)
        forward: Callable[..., Any],
        count: int,
        end: Work,
    ) -> tuple[list[Tensor], float]:
        """Returns the first step's gradients, and the mean seconds of `count` later steps."""
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

        def step() -> None:
            model.zero_grad()
            errors = forward(self.video, self.timesteps, self.text).sample - self.video
            errors.chunk(2, 2)[1].float().square().mean().backward()
            optimizer.step()
            end()
            torch.get_device_module(self.options.device).synchronize()

        step()
        first = [weight.grad.float() for weight in model.blocks.parameters() if weight.dim() == 2]
        with torch.compiler.set_stance("fail_on_recompile"):
            step()
            start = time.perf_counter()
            for _ in range(count):
                step()
            seconds = (time.perf_counter() - start) / count
        if self.options.profile:
            with torch.profiler.profile() as profile:
                step()
            print_profile(profile, "self_device_time_total", self.options.blocks)
        return first, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--grid", type=int, nargs=3, default=[21, 30, 52])
    add("--chunk-frames", type=int, default=3)
    add("--blocks", type=int, default=6)
    add("--heads", type=int, default=12)
    add("--density", type=float, default=0.1)
    add("--steps", type=int, default=8, help="sparse ones")
    add("--recompute", nargs="+", choices=["all", "none"], default=["all"])
    baselines = ["flex_fa4", "flex", "cudnn_by_chunk"]
    add("--baselines", nargs="*", choices=baselines, default=baselines[:1])
    add("--profile", action="store_true", help="list the kernels' times for one block")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--backend", default="inductor")
    comparison = Comparison(options := parser.parse_args())
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    say(device=device, tokens=comparison.sequence.video_tokens, blocks=options.blocks)
    for recompute in options.recompute:
        ours, seconds = comparison.with_dsv(recompute)
        for name in options.baselines:
            exact, plain_seconds = comparison.with_baseline(name, recompute)
            errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, exact, strict=True)]
            say(
                recompute=recompute,
                baseline=name,
                worst_gradient_error_while_dense=max(errors),
                plain_seconds=plain_seconds,
                speed_up=plain_seconds / seconds,
            )


if __name__ == "__main__":
    main()
