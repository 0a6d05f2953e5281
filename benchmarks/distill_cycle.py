"""Times a whole DMD2 cycle on Wan 1.3B: dense, with only the student sparse, and all sparse.

A cycle is one step of `recipe: distill` with its defaults, so one update of the student's LoRA and
five of the critic's. Its rollouts have the average length. Weights and inputs are random. The three
variants run one program, compiled and checkpointed alike. Each is warmed up, and its time is the
median of a few cycles. A run with `--blocks 1` fills torch.compile's cache for a longer one.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.distill_cycle
"""

import argparse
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
from benchmarks.recipe_steps import LEARNING_PERIOD, SPARSE_AT_ONCE, Steps, mean_sparse_seconds
from dsv.recipes import settings, setup
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.distill import Distill
from dsv.recipes.models import Model, build_models
from dsv.recipes.placement import Mesh, join_ranks, place
from dsv.recipes.trainer import Trainer

TEXT_TOKENS, TEXT_DIM = 512, 4096
# The numbers of passes in a cycle's six rollouts. Their mean is that of a random stop among four.
ROLLOUTS = (3, 2, 1, 4, 2, 3)


class FixedRollouts(Distill):
    lengths: Iterator[int] = itertools.cycle(ROLLOUTS)

    def _student_clip(self, batch: Batch, draws: Draws) -> Streams:
        return self.rollout(batch, draws, self.student_levels()[: next(self.lengths)])


class AlwaysDense(Model):
    @contextmanager
    def running(self) -> Iterator[nn.Module]:
        attention = dsv.get_sparse_attention(self.transformer)
        before, attention.force_dense = attention.force_dense, True
        with super().running() as transformer:
            yield transformer
        attention.force_dense = before


def build(options: argparse.Namespace) -> tuple[Steps, int]:
    """Also returns the peak memory that the recipe predicts."""
    on_gpu = torch.cuda.is_available()
    keys = {"recipe": "distill", "lora.rank": 32, "scheduling.device": "gpu" if on_gpu else "cpu"}
    keys |= SPARSE_AT_ONCE | {"sparsity.density": options.density}
    spec = settings.job_spec(keys | options.set)
    with torch.device(settings.device_type(spec)):
        transformer: Any = WanTransformer3DModel(
            num_attention_heads=options.heads,
            ffn_dim=8960 * options.heads // 12,
            num_layers=options.blocks,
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


def warm_up(steps: Steps) -> None:
    """Takes the dense cycle and the first period of sparse ones, so the next is a learning cycle.

    These compile every graph and load every kernel. All but the last are cut short to save time.
    """
    settings = steps.trainer.spec.distill
    settings.critic_updates, FixedRollouts.lengths = 1, itertools.repeat(1)
    for _ in range(LEARNING_PERIOD):
        steps.take()
    settings.critic_updates, FixedRollouts.lengths = len(ROLLOUTS) - 1, itertools.cycle(ROLLOUTS)
    steps.take()


def measure(steps: Steps, predicted_bytes: int, cycles: int) -> None:
    def median(name: str, count: int = cycles) -> float:
        seconds = [steps.take() for _ in range(count)]
        line = {"cycle": name, "seconds": seconds, "density": steps.report.last_density}
        print(json.dumps(line | {"loss": steps.metrics["loss"]}), flush=True)
        return statistics.median(seconds)

    learning, sparse = median("all sparse, while the predictors learn", 1), median("all sparse")
    peak_bytes = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    for name in ("teacher", "critic"):
        steps.trainer.objective.models[name].__class__ = AlwaysDense
    steps.take()  # Each variant's first cycle is a warm-up.
    student_only = median("student sparse")
    steps.trainer.attention.freeze().force_dense = True  # As under `attention: dense`.
    steps.take()
    dense = median("dense")
    sparse = mean_sparse_seconds(learning, sparse)
    result = {"over_dense": dense / sparse, "over_student_only": student_only / sparse}
    result |= {"peak_gib": peak_bytes / 2**30, "predicted_gib": predicted_bytes / 2**30}
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(json.dumps(result | {"device": card}), flush=True)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--grid", type=int, nargs=3, default=[21, 30, 52])
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--heads", type=int, default=12)
    parser.add_argument("--density", type=float, default=0.1)
    parser.add_argument("--cycles", type=int, default=3, help="the number timed in each variant")
    # The profiler could slow the cycles that follow it, and so flatter the speed-up.
    parser.add_argument("--profile", action="store_true", help="only profile a sparse cycle")
    parser.add_argument("--set", type=json.loads, default={}, help="other job keys, as JSON")
    return parser.parse_args(arguments)


def main() -> None:
    options = parse_options()
    join_ranks()
    steps, predicted_bytes = build(options)
    warm_up(steps)
    if options.profile:
        steps.take()  # This is the learning cycle.
        steps.profile()
    else:
        measure(steps, predicted_bytes, options.cycles)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
