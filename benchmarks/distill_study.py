"""Does `recipe: distill` learn, and does it learn as well with sparse attention?

`teach` trains a small model on a prepared folder of real clips, in pixel space. `distil` makes
4-step students of it, side by side, and writes a frame of each of their samples. `score` compares
each set of frames with that of the teacher's 40-step samples, as distributions of DINOv2 features.
Only `score` needs the network, and only the other two need a GPU.

    export PYTHONPATH=build/lib/dsv/python
    python -m benchmarks.distill_study teach DATA --out build/distill
    python -m benchmarks.distill_study distil DATA --out build/distill
    python -m benchmarks.distill_study score --out build/distill
"""

import argparse
import dataclasses
import json
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import dsv.job
from benchmarks.quality import nest
from dsv.recipes import families, loop, objective, placement, settings
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.distill import Distill
from dsv.recipes.families.wan import Wan
from dsv.recipes.tune import Tune
from reference import trainer

Keys = dict[str, Any]

SHIFT = 3
_REPORT_EVERY = 20
REFERENCE = "teacher-40-steps"
DENSE = {"attention": "dense"}
# Sparse attention saves no time on clips this small, so by default it would stay dense. These
# students are sparse in every pass after their tenth step.
SPARSE = {
    "sparsity.density": 0.25,
    "sparsity.dense_above": 1,
    "sparsity.group_size": 128,
    "sparsity.max_dense_steps": 10,
    "sparsity.ramp_steps": 0,
    "sparsity.dense_finish_steps": 0,
    "sparsity.check_every_steps": 20,
}
STUDENTS = {f"dense-{seed}": DENSE | {"seed": seed} for seed in range(3)}
STUDENTS |= {f"sparse-{seed}": SPARSE | {"seed": seed} for seed in range(2)}

# A recipe takes a step's clips one at a time, which would leave a GPU idle on clips this small.
# The next three definitions put them all through one pass, each with its own noise level.


class StackedWan(Wan):
    def predict(
        self, transformer: nn.Module, noisy: Streams, level: float, batch: Batch
    ) -> Streams:
        video = noisy["video"]
        timesteps = 1000 * level * video.new_ones(len(video), 1, 1, 1, 1)
        return {"video": self._run(transformer, video, timesteps.flatten(), batch)}


class StackedDistill(Distill):
    def _random_level(self, batch: Batch, draws: Draws) -> Any:  # noqa: ANN401 (a tensor in place of a float)
        video = batch.latents["video"]
        levels = [Distill._random_level(self, batch, draws) for _ in range(len(video))]
        return video.new_tensor(levels).view(-1, 1, 1, 1, 1)


def stack(batches: Sequence[Batch], family: Any) -> Batch:  # noqa: ANN401 (it is a Wan)
    return dataclasses.replace(
        batches[0],
        latents={"video": torch.cat([batch.latents["video"] for batch in batches])},
        inputs={"text": torch.cat([family.text(batch) for batch in batches])},
    )


def teach(options: argparse.Namespace) -> None:
    keys = {f"model.{key}": value for key, value in options.model.items()}
    keys |= {"data": str(options.data.absolute()), "attention": "ATTENTION_DENSE"}
    keys |= {"steps": options.steps or 1500, "training.ema_decay": 0.99}
    keys |= {"training.batch_size": options.batch or 32}
    keys |= {"training.micro_batch_size": keys["training.batch_size"]}
    keys |= {"training.timestep_shift": SHIFT, "validation.every_steps": 0}
    keys |= {"checkpoint.every_steps": keys["steps"]}
    device, began = "cuda:0" if torch.cuda.is_available() else "cpu", time.time()
    with (
        tempfile.TemporaryDirectory() as scratch,
        trainer.Attempt(
            nest(keys), Path(scratch, "run"), device=device, timeout_seconds=1e6
        ) as run,
    ):
        for step in range(_REPORT_EVERY, keys["steps"], _REPORT_EVERY):
            run.wait_for_step(step)
            loss, seconds = (
                statistics.fmean(run.figures("loss")[-_REPORT_EVERY:]),
                time.time() - began,
            )
            print(f"teacher, step {step}: seconds {seconds:.4g}, loss {loss:.4g}", flush=True)
            if seconds > options.seconds:
                run.send({"stop": {"checkpoint": True}})
                break
        run.finish()
        flags = "--out", options.out / "teacher", "--dtype", "bf16"
        trainer.run_tool("export", run.checkpoints()[-1], *flags).check_returncode()


def open_run(keys: Keys, options: argparse.Namespace, folder: str) -> loop.Run:
    torch.set_num_threads(1)
    if not torch.distributed.is_initialized():
        placement.join_ranks()
    families.FAMILIES["WanTransformer3DModel"] = ("benchmarks.distill_study", "StackedWan")
    objective.OBJECTIVES["distill"] = ("benchmarks.distill_study", "StackedDistill")
    common = {
        "recipe": "distill",
        "data": str(options.data.absolute()),
        "model.pretrained": str(options.out.absolute() / "teacher"),
        "scheduling.device": "gpu" if torch.cuda.is_available() else "cpu",
        "steps": options.steps or 200,
        "training.batch_size": options.batch or 8,
        "training.timestep_shift": SHIFT,
        "training.recompute": "none",
        "training.ema_decay": 0.9,
        "validation.every_steps": 0,
        "samples.guidance": 1,
        "distill.guidance": 1,
    }
    spec = settings.job_spec(common | options.set | keys)
    return loop.Run(spec, dsv.job.connect(output=folder, steps=spec.steps))


def write_samples(name: str, run: loop.Run, sampler: Any, options: argparse.Namespace) -> None:  # noqa: ANN401 (any objective)
    """Every set has the same captions, but noise of its own, so that no two sets are paired."""
    numbers, frames = range(options.samples), []
    clips = (batch for batches in run.loader.steps(0) for batch in batches)
    with run.trainer.inference(), torch.compiler.set_stance("force_eager"):
        for first in numbers[::32]:
            batch = stack([next(clips) for _ in numbers[first : first + 32]], sampler.family)
            videos = sampler.generate(batch, Draws((name, options.noise_seed, first)))["video"]
            frames += [video[:, at % video.shape[1]] for at, video in enumerate(videos)]
    pixels = ((torch.stack(frames) + 1) * 127.5).round().clamp(0, 255).byte().cpu()
    save_file({"frames": pixels}, options.out / f"{name}.safetensors")


def sample_teacher(options: argparse.Namespace) -> None:
    """An untrained student is the teacher, with the student's way of sampling."""
    with tempfile.TemporaryDirectory() as folder:
        run = open_run(DENSE, options, folder)
        student = run.trainer.objective
        write_samples("untrained-student", run, student, options)
        teacher = Tune(run.spec, student.family, student.models, student.negative)
        for name, steps in ((REFERENCE, 40), ("teacher-4-steps", 4), (f"{REFERENCE}-again", 40)):
            run.spec.samples.denoising_steps = steps
            write_samples(name, run, teacher, options)


def train_student(name: str, keys: Keys, options: argparse.Namespace, deadline: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run = open_run(keys, options, folder)
        student, slots = run.trainer.objective, run.trainer.optimizers["student"].state()
        began, densities = time.time(), []
        for step, batches in zip(range(1, run.spec.steps + 1), run.loader.steps(0), strict=False):
            metrics, report = run.trainer.step(step, [stack(batches, student.family)])
            densities.append(report.last_density or 1)
            is_last = step == run.spec.steps or time.time() > deadline
            if (
                step == 1
                or step % _REPORT_EVERY == 0
                or is_last
                or report.gradient_cosine is not None
            ):
                line: Keys = {"seconds": time.time() - began, "cosine": report.gradient_cosine}
                line |= {"density": statistics.fmean(densities)} | metrics
                shown = (f"{key} {value:.4g}" for key, value in line.items() if value is not None)
                print(f"{name}, step {step}: {', '.join(shown)}", flush=True)
                densities.clear()
            if step in options.sample_at or is_last:
                write_samples(f"{name}-step-{step}", run, student, options)
            if is_last:
                break
        if slots["ema"]:
            student.student.set_weights(slots["ema"])
            write_samples(f"{name}-average", run, student, options)


def distil(options: argparse.Namespace) -> None:
    """Each model has a process of its own, since one process cannot keep the GPU busy."""
    deadline = time.time() + options.seconds
    context = multiprocessing.get_context("spawn")
    processes = [
        context.Process(target=train_student, args=(name, keys, options, deadline))
        for name, keys in options.students.items()
    ]
    if not (options.out / f"{REFERENCE}.safetensors").exists():
        processes.append(context.Process(target=sample_teacher, args=(options,)))
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        raise SystemExit("a run failed")


def distance(first: Tensor, second: Tensor) -> float:
    """The unbiased estimate of the squared maximum mean discrepancy, with a Gaussian kernel.

    The kernel's width is the median distance within `second`, which is the reference.
    """
    width = torch.pdist(second).median()

    def mean_kernel(rows: Tensor, columns: Tensor) -> float:
        distances = torch.pdist(rows) if rows is columns else torch.cdist(rows, columns)
        return float((-((distances / width) ** 2) / 2).exp().mean())

    return mean_kernel(first, first) + mean_kernel(second, second) - 2 * mean_kernel(first, second)


@torch.no_grad()
def score(options: argparse.Namespace) -> None:
    from transformers import Dinov2Model

    network = Dinov2Model.from_pretrained("facebook/dinov2-small").eval()
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def features(file: Path) -> Tensor:
        """The frames are enlarged so that eight pixels become one of DINOv2's patches."""
        frames = load_file(file)["frames"] / 255
        frames = nn.functional.interpolate(frames, scale_factor=14 / 8, mode="bicubic")
        parts = ((frames - mean) / deviation).split(32)
        return torch.cat([network(part).pooler_output for part in parts])

    reference = features(options.out / f"{REFERENCE}.safetensors")
    for file in sorted(options.out.glob("*.safetensors")):
        if file.stem != REFERENCE:
            print(f"{file.stem}: {distance(features(file), reference):.4f}", flush=True)


def parse_options(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stage", choices=("teach", "distil", "score"))
    add("data", type=Path, nargs="?", help="a folder that was prepared with no --model")
    add("--out", type=Path, required=True)
    add("--model", type=json.loads, default={"preset": "small"}, help="the teacher's, as JSON")
    add("--steps", type=int, help="(default: 1500 to teach, and 200 to distil)")
    add("--batch", type=int, help="(default: 32 clips to teach, and 8 to distil)")
    add("--students", type=json.loads, default=STUDENTS, help="each one's job keys, by its name")
    add("--set", type=json.loads, default={}, help="job keys for all the students, as JSON")
    add("--seconds", type=float, default=3600, help="training stops after this long")
    add("--sample-at", type=int, nargs="*", default=[], help="steps, besides the last")
    add("--samples", type=int, default=256, help="the number of videos from each model")
    add("--noise-seed", type=int, default=0, help="for the samples")
    options = parser.parse_args(arguments)
    if options.stage != "score" and options.data is None:
        parser.error(f"{options.stage} needs DATA")
    return options


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    {"teach": teach, "distil": distil, "score": score}[options.stage](options)


if __name__ == "__main__":
    main()
