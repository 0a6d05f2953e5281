"""Times a compiled teacher-forcing step of diffusers' Wan 1.3B, with DSV and with a dense kernel.

A step is forward, backward and AdamW, in bf16, and each chunk has its own timestep. Where blocks
are recomputed for the backward pass, both sides keep attention's output. All values are random.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.causal_step --recompute all none
"""

import argparse
import copy
import functools
import itertools
import math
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
from benchmarks.causal import Work, say
from benchmarks.causal_contenders import dense_contenders
from benchmarks.diffusers_step import ATTENTION_KERNELS
from dsv.diffusers import frame_timesteps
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


@functools.cache
def block_runner(recompute: str, backend: str) -> Callable[..., object]:
    kept = [*ATTENTION_KERNELS, torch.ops.higher_order.flex_attention]
    keep = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def run_block(block: torch.nn.Module, *inputs: object) -> object:
        if recompute == "none":
            return block(*inputs)
        return checkpoint.checkpoint(block, *inputs, use_reentrant=False, context_fn=keep)

    return torch.compile(run_block, fullgraph=True, backend=backend, dynamic=False)


class Comparison:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        frames, height, width = options.grid
        self.sequence = dsv.TokenSequence(
            (frames, height, width), chunk_frames=options.chunk_frames, teacher_forcing=True
        )
        chunks = frames // options.chunk_frames
        chunk_tokens = self.sequence.video_tokens // (2 * chunks)
        contenders = dense_contenders(chunks, chunk_tokens, options.device)
        self.dispatch = {name: with_self_attention(each) for name, each in contenders.items()}
        dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
        torch.manual_seed(0)
        with torch.device(options.device):
            model: Any = WanTransformer3DModel(
                num_attention_heads=options.heads,
                ffn_dim=8960 * options.heads // 12,
                num_layers=options.blocks,
            )
            self.video = torch.randn(1, 16, 2 * frames, 2 * height, 2 * width, dtype=dtype)
            self.text = torch.randn(1, 512, 4096, dtype=dtype)
            of_chunks = torch.cat([torch.zeros(chunks), 1000 * torch.rand(chunks)])[None]
        self.timesteps = of_chunks.repeat_interleave(chunk_tokens, 1)
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        self.model = model

    def with_dsv(self, recompute: str) -> tuple[list[Tensor], float]:
        model, reports = copy.deepcopy(self.model), []
        attention = dsv.enable_sparse_attention(
            model,
            max_tokens=self.sequence.video_tokens // 2,
            steps=10**6,
            sparsity=dsv.Sparsity(
                density=self.options.density,
                dense_above=1,
                max_dense_steps=1,
                ramp_steps=0,
                check_every_steps=0,
            ),
        )
        forward = functools.partial(model, sequence=self.sequence)
        model.enable_gradient_checkpointing(block_runner(recompute, self.options.backend))
        gradients, seconds = self.run(
            model, forward, self.options.steps, lambda: reports.append(attention.step())
        )
        say(recompute=recompute, density=reports[-1].last_density, dsv_seconds=seconds)
        return gradients, seconds

    def with_baseline(
        self, name: str, recompute: str, by_frame: bool
    ) -> tuple[list[Tensor], float]:
        """Runs plain diffusers with the dense kernel `name`.

        With `by_frame`, the model embeds one timestep for each frame, as it does under DSV, so that
        only attention differs. Otherwise it embeds one for each token, as diffusers does.
        """
        model = copy.deepcopy(self.model)
        model.rope.register_forward_hook(  # The two copies of the clip share their positions.
            lambda _rope, _inputs, tables: tuple(
                t.chunk(2, 1)[0].repeat(1, 2, 1, 1) for t in tables
            )
        )
        model.enable_gradient_checkpointing(block_runner(recompute, self.options.backend))
        frame_tokens = math.prod(self.sequence.grid[1:]) if by_frame else 1
        if by_frame:
            model.condition_embedder.register_forward_hook(
                lambda _embedder, _inputs, found: (
                    frame_timesteps.for_each_token(found[0], self.sequence.video_tokens),
                    *found[1:],
                )
            )
            for block in model.blocks:
                block.register_forward_pre_hook(frame_timesteps.before_block)

        def forward(video: Tensor, timesteps: Tensor, text: Tensor) -> object:
            return model(video, timesteps[:, ::frame_tokens], text)

        with mock.patch.object(transformer_wan, "dispatch_attention_fn", self.dispatch[name]):
            return self.run(model, forward, 3, lambda: None)

    def run(
        self,
        model: Any,  # noqa: ANN401 (diffusers' models have no types)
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
            print(profile.key_averages().table(sort_by="self_device_time_total", row_limit=30))
        return first, seconds


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--grid", type=int, nargs=3, default=[21, 30, 52])
    add("--chunk-frames", type=int, default=3)
    add("--blocks", type=int, default=6)
    add("--heads", type=int, default=12)
    add("--density", type=float, default=0.1)
    add("--steps", type=int, default=8, help="the number of sparse steps to time")
    add("--recompute", nargs="+", choices=["all", "none"], default=["all"])
    baselines = ["flex_fa4", "flex", "cudnn_by_chunk"]
    add("--baselines", nargs="*", choices=baselines, default=baselines[:1])
    add("--profile", action="store_true", help="list the kernels' times for one step")
    add("--device", choices=["cuda", "cpu"], default="cuda")
    add("--backend", default="inductor")
    return parser.parse_args()


def compare(comparison: Comparison) -> None:
    options = comparison.options
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    say(device=device, tokens=comparison.sequence.video_tokens, blocks=options.blocks)
    for recompute in options.recompute:
        ours, seconds = comparison.with_dsv(recompute)
        for name, by_frame in itertools.product(options.baselines, (True, False)):
            exact, plain_seconds = comparison.with_baseline(name, recompute, by_frame)
            errors = [float((a - b).norm() / b.norm()) for a, b in zip(ours, exact, strict=True)]
            say(
                recompute=recompute,
                baseline=name,
                timesteps="by frame" if by_frame else "by token",
                worst_gradient_error_while_dense=max(errors),
                plain_seconds=plain_seconds,
                speed_up=plain_seconds / seconds,
            )


if __name__ == "__main__":
    compare(Comparison(parse_options()))
