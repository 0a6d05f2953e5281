"""Times a whole DMD2 cycle on Wan 1.3B: dense, with only the student sparse, and all sparse.

A cycle is one step of `recipe: distill` with its defaults, so one update of the student's LoRA and
five of the critic's. Its rollouts have the average length. Weights and inputs are random. The three
variants run one program, compiled and checkpointed alike. Each is warmed up, and its time is the
median of a few cycles.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.distill_cycle
"""

import argparse
import functools
import itertools
import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from dsv.v1.checkpoint_pb2 import DataSummary
from torch import nn

import dsv
from benchmarks.recipe_steps import SPARSE_AT_ONCE, Steps, mean_sparse_seconds
from dsv.recipes import settings, setup
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.distill import Distill
from dsv.recipes.models import Model, build_models
from dsv.recipes.placement import Mesh, join_ranks, place
from dsv.recipes.trainer import Trainer

TEXT_TOKENS, TEXT_DIM = 512, 4096
# The numbers of passes in a cycle's six rollouts. Their mean is that of a random stop among four.
ROLLOUTS = (3, 2, 1, 4, 2, 3)
LEARNING = "all sparse, while the predictors learn and attention's error is measured"


class FixedRollouts(Distill):
    lengths: Iterator[int] = itertools.cycle(ROLLOUTS)

    def _student_clip(self, batch: Batch, draws: Draws) -> Streams:
        return self.rollout(batch, draws, self.student_levels()[: next(self.lengths)])


class AlwaysDense(Model):
    @functools.cached_property
    def attention(self) -> dsv.SparseAttention:
        """Finding it walks the whole model, which would slow every pass of this variant."""
        return dsv.get_sparse_attention(self.transformer)

    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        before, self.attention.force_dense = self.attention.force_dense, True
        with super().running() as transformer:
            yield transformer
        self.attention.force_dense = before


def build(options: argparse.Namespace, blocks: int) -> tuple[Steps, int]:
    """Also returns the peak memory that the recipe predicts."""
    on_gpu = torch.cuda.is_available()
    keys = {"recipe": "distill", "lora.rank": 32, "scheduling.device": "gpu" if on_gpu else "cpu"}
    keys |= SPARSE_AT_ONCE | {"sparsity.density": options.density}
    spec = settings.job_spec(keys | options.set)
    with torch.device(settings.device_type(spec)):
        transformer: Any = WanTransformer3DModel(
            num_attention_heads=options.heads,
            ffn_dim=8960 * options.heads // 12,
            num_layers=blocks,
        )
        frames, rows, columns = options.grid
        video = torch.randn(1, 16, frames, 2 * rows, 2 * columns)
        text, negative = ({"text": torch.randn(1, 100, TEXT_DIM)} for _ in range(2))
    config = dict(transformer.config) | {"_class_name": "WanTransformer3DModel"}
    family = setup.open_family(spec, DataSummary(text_tokens=TEXT_TOKENS), config)
    for name, weight in transformer.named_parameters():
        if not set(name.split(".")) & set(transformer._keep_in_fp32_modules):
            weight.data = weight.data.to(settings.compute_dtype(family.spec))

    mesh, tokens = Mesh(family.spec), frames * rows * columns
    setup.enable_attention(transformer, family.spec, mesh, tokens)
    models = build_models(transformer, family, Distill.trained, Distill.frozen)
    plan = place(models, mesh, tokens, training=True)
    trainer = Trainer(FixedRollouts(family.spec, family, models, negative), mesh)
    return Steps(trainer, Batch({"video": video}, text, negative, 16)), plan.peak_bytes


def take_short_cycle(steps: Steps) -> None:
    """Makes every kind of pass, but with one update of the critic and the shortest rollouts."""
    distill, lengths = steps.trainer.spec.distill, FixedRollouts.lengths
    distill.critic_updates, FixedRollouts.lengths = 1, itertools.repeat(1)
    steps.take()
    distill.critic_updates, FixedRollouts.lengths = len(ROLLOUTS) - 1, lengths


def variants(steps: Steps) -> Iterator[str]:
    """Puts the job in each variant in turn, and yields its name."""
    take_short_cycle(steps)  # A job's first step is dense.
    yield LEARNING
    yield "all sparse"
    for name in ("teacher", "critic"):
        steps.trainer.objective.models[name].__class__ = AlwaysDense
    take_short_cycle(steps)
    yield "student sparse"
    steps.trainer.attention.freeze().force_dense = True  # As under `attention: dense`.
    take_short_cycle(steps)
    yield "all dense"


def warm_up(options: argparse.Namespace) -> None:
    """A model of one block compiles every graph and loads every kernel."""
    steps, _ = build(options, blocks=1)
    for _ in variants(steps):
        take_short_cycle(steps)


def measure(options: argparse.Namespace) -> None:
    (steps, predicted_bytes), medians = build(options, options.blocks), {}
    for name in variants(steps):
        seconds = [steps.take() for _ in range(1 if name == LEARNING else options.cycles)]
        medians[name] = statistics.median(seconds)
        line = {"cycle": name, "seconds": seconds, "density": steps.report.last_density}
        print(json.dumps(line | {"loss": steps.metrics["loss"]}), flush=True)
        if options.profile and name == "all sparse":
            steps.profile()
            return
    sparse = mean_sparse_seconds(medians[LEARNING], medians["all sparse"])
    result = {
        "over_dense": medians["all dense"] / sparse,
        "over_student_only": medians["student sparse"] / sparse,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
        "predicted_gib": predicted_bytes / 2**30,
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU",
    }
    print(json.dumps(result), flush=True)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, nargs=3, default=[21, 30, 52])
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--cycles", type=int, default=3, help="the number timed in each variant")
    # The profiler could slow the cycles that follow it, and so flatter the speed-up.
    parser.add_argument("--profile", action="store_true", help="profile a sparse cycle, and stop")
    parser.add_argument("--set", type=json.loads, default={}, help="other job keys, as JSON")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse_options()
    join_ranks()
    warm_up(options)
    with torch.compiler.set_stance("fail_on_recompile"):
        measure(options)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
