"""Does `recipe: causal` teach a model to continue a clip, with DSV's default sparsity?

The recipe makes benchmarks/causal_base.py's model causal. The model then continues held-out clips
from their first frames, and is scored beside a baseline that repeats the last of those frames.
docs/guides/train-causal-video.md prepares the data, and gives the rule for winning.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.causal_quality DATA --base FOLDER
"""

import argparse
import dataclasses
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import dsv.job
from benchmarks.causal import say
from benchmarks.causal_base import SHIFT
from benchmarks.quality import check_split
from dsv.recipes import loop, placement, settings
from dsv.recipes.batch import Batch, Draws
from dsv.recipes.causal import Causal, Velocity
from dsv.recipes.data import on_device, read_tensors
from reference.clips import HELD_BACK_CLIPS

GIVEN_FRAMES = 9
SAMPLES = 4
CLIPS_OF_A_VIDEO = 4
KEYS = {
    "recipe": "causal",
    "steps": 300,
    "lora.rank": 0,
    "optimizer.learning_rate": 2e-4,
    "optimizer.final_rate_ratio": 0.01,
    "training.timestep_shift": SHIFT,
    "training.recompute": "none",
    "validation.max_clips": 8,
    "samples.guidance": 1,
    "samples.denoising_steps": 8,
}

Scores = dict[str, float]


def open_run(data: Path, base: Path, keys: dict[str, Any]) -> loop.Run:
    """Sets up the recipe's own run, which saves no checkpoints here."""
    paths = {"data": str(data.absolute()), "model.pretrained": str(base.absolute())}
    device = {"scheduling.device": "gpu" if torch.cuda.is_available() else "cpu"}
    spec = settings.job_spec(KEYS | paths | device | keys)
    with tempfile.TemporaryDirectory() as folder:
        run = loop.Run(spec, dsv.job.connect(output=folder, steps=spec.steps))
    run.data.hold(run.job.output.parent, held=False)
    return run


def train(run: loop.Run) -> None:
    losses, densities, start = [], [], time.perf_counter()
    for step, batches in zip(range(1, run.spec.steps + 1), run.loader.steps(0), strict=False):
        metrics, report = run.trainer.step(step, batches)
        losses.append(metrics["loss"])
        densities += [report.last_density] if report.last_density else []
        if step % 20 == 1 or report.gradient_cosine:
            figures = {"density": report.last_density, "check": report.gradient_cosine}
            loss, seconds = statistics.fmean(losses[-20:]), round(time.perf_counter() - start)
            say(step=step, loss=loss, seconds=seconds, **figures)
        if step == 3 * run.spec.steps // 4 and report.stage == "sparse":
            cosines = held_out_cosines(run)
            say(step=step, cosine=statistics.fmean(cosines), cosines=sorted(cosines))
    say(sparse_steps=len(densities), density=statistics.fmean(densities or [1]))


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


def held_out_clips(run: loop.Run, video: str) -> list[Batch]:
    """A few clips that are spread evenly over the held-out end of one video."""
    folder = Path(run.spec.data)
    clips = [c for c in read_manifest(folder) if (c["source"], c["split"]) == (video, "validation")]
    places = torch.linspace(0, len(clips) - 1, min(len(clips), CLIPS_OF_A_VIDEO)).round().int()
    batches = []
    for number in places.tolist():
        inputs = on_device(read_tensors(folder / clips[number]["file"]), run.spec)
        batches.append(Batch({"video": inputs.pop("video")}, inputs, {}, fps=0, number=number))
    return batches


def score_continuations(name: str, run: loop.Run, videos: Collection[str]) -> None:
    """Prints each forecast's scores on each video, and then their means over the videos."""
    objective = run.trainer.objective
    assert isinstance(objective, Causal)
    means: defaultdict[str, list[Scores]] = defaultdict(list)
    for video in videos:
        with torch.compiler.set_stance("force_eager"), run.trainer.inference():
            clips = [score_clip(objective, batch) for batch in held_out_clips(run, video)]
        for forecast in clips[0]:
            means[forecast].append(mean_of([clip[forecast] for clip in clips]))
            crps = [round(clip[forecast]["crps"], 5) for clip in clips]
            say(run=name, video=video, forecast=forecast, **means[forecast][-1], crps_of_clips=crps)
    for forecast, scores in means.items():
        say(run=name, video="mean", forecast=forecast, **mean_of(scores))


def score_clip(objective: Causal, batch: Batch) -> dict[str, Scores]:
    clip = batch.latents["video"]
    truth, last = clip[:, :, GIVEN_FRAMES:], clip[:, :, GIVEN_FRAMES - 1, None]
    # Mere spread can lower a score, so one baseline adds the best noise for each clip and score.
    noise = torch.randn_like(truth.expand(SAMPLES, -1, -1, -1, -1))
    noised = [errors(last + noise / 1.5**power, truth) for power in range(1, 16)]
    return {
        "model": errors(continuations(objective, batch), truth),
        "last frame": errors(last, truth),
        "last frame with noise": {key: min(each[key] for each in noised) for key in noised[0]},
    }


def continuations(objective: Causal, batch: Batch) -> Tensor:
    """Runs the recipe's own sampler, with real frames in place of its first chunks."""
    clips = batch.latents["video"].expand(SAMPLES, -1, -1, -1, -1)
    given = list(clips[:, :, :GIVEN_FRAMES].split(objective.spec.causal.chunk_frames, 2))

    def denoise(velocity: Velocity, noise: Tensor) -> Tensor:
        return given.pop(0) if given else objective.denoise(velocity, noise).clamp(-1, 1)

    text = batch.inputs["text"].expand(SAMPLES, -1, -1)
    blank = dataclasses.replace(
        batch, latents={"video": torch.zeros_like(clips)}, inputs={"text": text}
    )
    return objective.roll_out(blank, Draws(batch.number), denoise)["video"][:, :, GIVEN_FRAMES:]


def errors(samples: Tensor, truth: Tensor) -> Scores:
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


def mean_of(scores: list[Scores]) -> Scores:
    return {key: round(statistics.fmean(each[key] for each in scores), 6) for key in scores[0]}


def held_out_loss(run: loop.Run) -> float:
    with torch.compiler.set_stance("force_eager"):
        return run.validate()["validation_loss"]


def read_manifest(folder: Path) -> list[dict[str, Any]]:
    clips: list[dict[str, Any]] = json.loads((folder / "manifest.json").read_text())["clips"]
    return clips


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("data", type=Path, help="a folder of clips of one size, prepared without a model")
    add("--base", type=Path, required=True, help="the model from benchmarks.causal_base")
    add("--videos", nargs="+", default=list(HELD_BACK_CLIPS), help="the videos to continue")
    add("--set", type=json.loads, default={}, help="more keys for the recipe, as JSON")
    options = parser.parse_args()
    check_split(read_manifest(options.data))
    placement.join_ranks()
    run = open_run(options.data, options.base, options.set)
    score_continuations("before", run, options.videos)
    train(run)
    say(held_out_loss=held_out_loss(run))
    score_continuations("after", run, options.videos)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
