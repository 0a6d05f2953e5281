"""Does `recipe: causal` learn, and does it learn as well with DSV's defaults as it does dense?

The `small` preset first learns to continue a first frame, on short clips and in pixel space. That
model stands for a pretrained one. The recipe then makes it causal on long clips, twice and on the
same clips and noise: once dense, and once with DSV's defaults. Both results are scored with dense
attention on held-out clips. docs/guides/train-causal-video.md prepares the two folders.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.causal_quality SHORT LONG --base FOLDER
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dsv.job
from benchmarks.causal import say
from benchmarks.quality import check_split, nest
from dsv.recipes import loop, placement, settings
from dsv.recipes.batch import Batch, Draws
from dsv.recipes.causal import Causal, Velocity
from reference import trainer

SHIFT = 5
SAMPLES = 4


def train_base(options: argparse.Namespace) -> None:
    """A token covers one frame, as in Wan, since the trainer can leave only such a frame clean."""
    keys = {f"model.{key}": value for key, value in options.model.items()}
    keys |= {"model.patch_size": [1, 4, 4], "training.image_share": 1}
    keys |= {"data": str(options.short.absolute()), "attention": "ATTENTION_DENSE"}
    keys |= {"steps": options.base_steps, "checkpoint.every_steps": options.base_steps}
    keys |= {"training.timestep_shift": SHIFT, "validation.every_steps": 0}
    device, start = "cuda:0" if torch.cuda.is_available() else "cpu", time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as scratch,
        trainer.Attempt(nest(keys), Path(scratch, "run"), device=device) as run,
    ):
        for step in range(250, options.base_steps + 1, 250):
            run.wait_for_step(step)
            loss = statistics.fmean(run.figures("loss")[-250:])
            say(run="base", step=step, loss=loss, seconds=round(time.perf_counter() - start))
        export = ["export", run.finish().checkpoints()[-1], "--out", options.base]
        trainer.run_tool(*export, "--dtype", "bf16").check_returncode()


def tune(name: str, keys: dict[str, Any]) -> float:
    """Runs the recipe without its checkpoints, and returns the held-out loss."""
    placement.join_ranks()
    spec, start = settings.job_spec(keys), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        run = loop.Run(spec, dsv.job.connect(output=folder, steps=spec.steps))
        losses, densities = [], []
        for step, batches in zip(range(1, spec.steps + 1), run.loader.steps(0), strict=False):
            metrics, report = run.trainer.step(step, batches)
            losses.append(metrics["loss"])
            densities += [report.last_density] if report.last_density else []
            if step % 20 == 1 or report.gradient_cosine:
                figures = {"density": report.last_density, "check": report.gradient_cosine}
                loss, seconds = statistics.fmean(losses[-20:]), round(time.perf_counter() - start)
                say(run=name, step=step, loss=loss, seconds=seconds, **figures)
            if step == 3 * spec.steps // 4 and report.stage == "sparse":
                cosines = held_out_cosines(run)
                say(run=name, step=step, cosine=statistics.fmean(cosines), cosines=sorted(cosines))
        run.data.hold(run.job.output.parent, held=False)

    with torch.compiler.set_stance("force_eager"), run.trainer.inference():
        loss = run.validate()["validation_loss"]
        density = statistics.fmean(densities or [1])
        say(run=name, held_out_loss=loss, sparse_steps=len(densities), density=density)
        score_continuations(name, run)
    torch.distributed.destroy_process_group()
    return loss


def held_out_cosines(run: loop.Run) -> list[float]:
    """Compares whole gradients, apart from DSV's own checks and without disturbing the run."""
    objective, attention = run.trainer.objective, run.trainer.attention
    weights, state = [*objective.student.weights().values()], attention.state_dict()
    cosines = []
    for batch in run.loader.validation():
        gradients = []
        for attention.force_dense in (True, False):
            loss = objective.loss(batch, Draws(("cosine", batch.number)))["video_loss"]
            found = torch.autograd.grad(loss, weights)
            gradients.append(torch.cat([each.flatten() for each in found]).double())
        cosines.append(round(float(torch.cosine_similarity(gradients[0], gradients[1], 0)), 4))
    attention.load_state_dict(state)  # The predictors must not learn from held-out clips.
    return cosines


def score_continuations(name: str, run: loop.Run) -> None:
    """Continues each held-out clip from its first half, and prints how far off each forecast is."""
    objective = run.trainer.objective
    assert isinstance(objective, Causal)
    scores: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    for batch in run.loader.validation():
        clip = batch.latents["video"]
        chunks = objective.sequence(clip).chunks(clip.shape[2])
        given = [clip[:, :, frames] for frames in chunks[: len(chunks) // 2]]
        start = sum(chunk.shape[2] for chunk in given)
        truth, last = clip[:, :, start:], clip[:, :, start - 1, None]
        samples = [continued(objective, batch, given, seed) for seed in range(SAMPLES)]
        scores["the model"].append(errors(torch.cat(samples)[:, :, start:], truth))
        scores["the last frame"].append(errors(last, truth))
        # Mere spread can lower a score, so this baseline adds the best noise for each clip.
        noise = torch.randn_like(truth.expand(SAMPLES, -1, -1, -1, -1))
        noised = [errors(last + noise / 1.5**power, truth) for power in range(1, 14)]
        best = {key: min(each[key] for each in noised) for key in noised[0]}
        scores["the last frame with noise"].append(best)
    for forecast, clips in scores.items():
        for key in clips[0]:
            values = [round(clip[key], 4) for clip in clips]
            say(run=name, forecast=forecast, score=key, mean=statistics.fmean(values), clips=values)


def continued(objective: Causal, batch: Batch, given: list[Tensor], seed: int) -> Tensor:
    """Runs the recipe's own sampler, with real frames in place of its first chunks."""
    remaining = list(given)

    def denoise(velocity: Velocity, noise: Tensor) -> Tensor:
        return remaining.pop(0) if remaining else objective.denoise(velocity, noise).clamp(-1, 1)

    return objective.roll_out(batch, Draws((batch.number, seed)), denoise)["video"]


def errors(samples: Tensor, truth: Tensor) -> dict[str, float]:
    """Scores the samples of one forecast. A forecast without randomness has one sample.

    Squared error rewards blur: a perfect model's sample has twice the error of its mean. The other
    two scores are lowest for the true distribution. Each is the samples' mean distance from the
    truth, less half their mean distance from each other. The energy score's distance is the root
    mean square, and the continuous ranked probability score's (CRPS) is the mean absolute value.
    """

    def score(power: int) -> float:
        def distance(first: Tensor, second: Tensor) -> float:
            return float((first - second).abs().pow(power).mean() ** (1 / power))

        spread = [distance(*pair) for pair in itertools.combinations(samples, 2)] or [0]
        return statistics.fmean(distance(s, truth) for s in samples) - statistics.fmean(spread) / 2

    return {
        "energy_score": score(2),
        "crps": score(1),
        "squared_error_of_mean": float((samples.mean(0) - truth).square().mean()),
        "squared_error_of_sample": float((samples - truth).square().mean()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("short", type=Path, help="a folder of short clips, prepared without a model")
    add("long", type=Path, help="a folder of long clips, all of one size")
    add("--base", type=Path, required=True, help="the first model; it is trained if it is missing")
    add("--model", type=json.loads, default={"preset": "small"}, help="the job's `model`, as JSON")
    add("--base-steps", type=int, default=2000)
    add("--steps", type=int, default=160, help="of the recipe")
    add("--set", type=json.loads, default={}, help="more keys for the recipe, as JSON")
    options = parser.parse_args()
    short, long = (
        json.loads((folder / "manifest.json").read_text())["clips"]
        for folder in (options.short, options.long)
    )
    check_split([*long, *(clip for clip in short if clip["split"] == "train")])

    keys: dict[str, Any] = {"recipe": "causal", "steps": options.steps, "lora.rank": 0}
    keys |= {"data": str(options.long.absolute()), "model.pretrained": str(options.base.absolute())}
    keys |= {"scheduling.device": "gpu" if torch.cuda.is_available() else "cpu"}
    keys |= {"optimizer.learning_rate": 2e-4, "training.timestep_shift": SHIFT}
    keys |= {"samples.guidance": 1, "samples.denoising_steps": 8}
    keys |= {"training.recompute": "none", "validation.max_clips": 10} | options.set
    # Nothing here is timed, so the two runs share the GPU and hide each other's work on the host.
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for _ in range(2):  # The processes import their libraries while the base trains.
            pool.submit(time.sleep, 1)
        if not options.base.exists():
            train_base(options)
        dense, sparse = pool.map(tune, ["dense", "dsv"], [keys | {"attention": "dense"}, keys])
    say(held_out_loss_over_dense=sparse / dense - 1)


if __name__ == "__main__":
    main()
