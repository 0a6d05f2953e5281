"""Times a MiniMax-H3 LoRA step with sparse and with dense attention, and measures its memory.

A step is that of `dsv train`: the pass under a blank caption, the forward and backward passes with
checkpointed and compiled blocks, and AdamW, in bf16. The dense side is the same program as
`attention: dense` runs it. The model has the released width and random weights. Gradient checks
are off, and the noise level is always one that needs the blank pass. With no options, it only fills
torch.compile's cache.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.h3_lora --speed 124:4 345:2 --memory 80 32
"""

import argparse
import gc
import json
import resource
import statistics
from typing import Any
from unittest import mock

import torch
from diffusers import MiniMaxH3Transformer3DModel
from dsv.v1.checkpoint_pb2 import DataSummary

from benchmarks.recipe_steps import SPARSE_AT_ONCE, Steps, mean_sparse_seconds
from dsv.recipes import placement, settings, setup
from dsv.recipes.batch import Batch
from dsv.recipes.data import on_device
from dsv.recipes.families.minimax_h3_layers import keep_float32_layers
from dsv.recipes.models import build_models
from dsv.recipes.trainer import Trainer
from dsv.recipes.tune import Tune

TEXT_TOKENS = 200
# Without a GPU, the script tries itself out on this narrow model.
SMALL_MODEL = {
    **{"num_attention_heads": 2, "hidden_size": 64, "ffn_dim": 64, "text_dim": 32},
    **{"time_embed_hidden_dim": 64, "time_embed_dim": 64},
}


def random_model(blocks: int) -> Any:  # noqa: ANN401 (diffusers' mixins have no types)
    torch.manual_seed(0)
    if not torch.cuda.is_available():
        return MiniMaxH3Transformer3DModel(num_layers=blocks, **SMALL_MODEL)
    # In float32, the whole model would not fit on any card.
    torch.set_default_dtype(torch.bfloat16)
    with torch.device("cuda"):
        model: Any = MiniMaxH3Transformer3DModel(num_layers=blocks)
    torch.set_default_dtype(torch.float32)
    for name in model._keep_in_fp32_modules:
        model.get_submodule(name).float()
    keep_float32_layers(model)
    return model


class Job(Steps):
    """A LoRA job on one random clip of 1344x768."""

    def __init__(self, frames: int, blocks: int, keys: dict[str, object]) -> None:
        on_gpu, transformer = torch.cuda.is_available(), random_model(blocks)
        usual = {"recipe": "tune", "lora.rank": 16, "scheduling.device": "gpu" if on_gpu else "cpu"}
        usual |= SPARSE_AT_ONCE | {"sparsity.density": 0.1, "training.min_timestep": 0.7}
        config = dict(transformer.config) | {"_class_name": type(transformer).__name__}
        family = setup.open_family(settings.job_spec(usual | keys), DataSummary(), config)
        spec, mesh = family.spec, placement.Mesh(family.spec)
        shape = (family.latent_frames(frames), *((48, 84) if on_gpu else (8, 12)))
        tokens = setup.count_tokens(transformer, shape)
        setup.enable_attention(transformer, spec, mesh, tokens)
        models = build_models(transformer, family, Tune.trained)
        # Our weights start on the GPU, so the job's limit must wait until they have been placed.
        with mock.patch("torch.cuda.set_per_process_memory_fraction") as set_limit:
            plan = placement.place(models, mesh, tokens + family.other_tokens(shape), training=True)
        if set_limit.called:
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(*set_limit.call_args.args)

        clip = {name: torch.randn_like(t) for name, t in family.blank_clip(shape, 24).items()}
        inputs = {
            "text": torch.randn(1, TEXT_TOKENS, transformer.config.text_dim),
            "audio_mask": torch.ones(1, clip["audio"].shape[2]),
        }
        blank = {"text": torch.randn(1, 1, transformer.config.text_dim)}
        batch = Batch(on_device(clip, spec), on_device(inputs, spec), on_device(blank, spec), 24)
        super().__init__(Trainer(Tune(spec, family, models, {}), mesh), batch)
        self.facts = {"video_tokens": tokens, "blocks": blocks} | vars(plan)


def compile_for_any_size(keys: dict[str, object]) -> None:
    """A real job's captions differ in length, so it runs graphs whose sizes are not fixed.

    Steps on two short clips compile those graphs in little memory, and later jobs share them.
    """
    for frames in (22, 39):
        Job(frames, 1, keys).take()
        free_memory()


def free_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.reset_peak_memory_stats()


def report(job: Job, **figures: object) -> None:
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    figures |= {
        "loss": job.metrics["loss"],
        "allocated_gb": torch.cuda.max_memory_allocated() / 1e9,
        "reserved_gb": torch.cuda.max_memory_reserved() / 1e9,
        "host_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }
    print(json.dumps({"device": device} | job.facts | figures), flush=True)


def measure_speed(job: Job, sparse_steps: int) -> None:
    job.take()  # This step is the dense warm-up, and it plans the kernels.
    with torch.compiler.set_stance("fail_on_recompile"):
        learning = job.take()
        others = [job.take() for _ in range(sparse_steps)]
        density = job.report.last_density
        job.profile()
        job.trainer.attention.freeze().force_dense = True
        dense = job.take()
    speed_up = dense / mean_sparse_seconds(learning, statistics.fmean(others))
    seconds = {"learning": learning, "sparse": others, "dense": dense}
    report(job, density=density, seconds=seconds, speed_up=speed_up)


def measure_memory(job: Job) -> None:
    """The allocator is held to the job's limit, so a plan that is too hopeful fails."""
    for stage in ("dense", "sparse"):
        assert job.trainer.attention.stage == stage
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        limit_gb = job.trainer.spec.training.memory_limit_gib * 2**30 / 1e9
        report(job, limit_gb=limit_gb, stage=stage, seconds=job.take())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--speed", nargs="*", default=[], metavar="FRAMES:BLOCKS", help="124 frames are 5 s")
    add("--sparse-steps", type=int, default=2, help="the number that are timed")
    add("--memory", nargs="*", default=[], type=float, metavar="GB", help="limits to try")
    add("--blocks", type=int, default=50, help="the number of blocks for --memory")
    add("--set", type=json.loads, default={}, help="other job keys, as JSON")
    options = parser.parse_args()
    placement.join_ranks()
    compile_for_any_size(options.set)
    for case in options.speed:
        frames, blocks = map(int, case.split(":"))
        measure_speed(Job(frames, blocks, options.set), options.sparse_steps)
        free_memory()
    for gigabytes in options.memory:
        limit = {"training.memory_limit_gib": gigabytes * 1e9 / 2**30}
        measure_memory(Job(124, options.blocks, limit | options.set))
        free_memory()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
