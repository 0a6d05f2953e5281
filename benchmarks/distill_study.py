"""Does `recipe: distill` learn, and does it learn as well with sparse attention?

`teach` trains a small Wan on random crops of real clips, in pixel space. `distil` makes 4-step
students of that teacher, and saves one frame of each of their samples. `score`
compares each set of frames with the teacher's 40-step samples, as distributions of DINOv2 features.
`teach` and `distil` need a GPU at their default sizes, and `score` downloads DINOv2.

    export PYTHONPATH=build/lib/dsv/python
    python -m benchmarks.distill_study teach DATA --out build/distill
    python -m benchmarks.distill_study distil DATA --out build/distill
    python -m benchmarks.distill_study score --out build/distill
"""

import argparse
import functools
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from diffusers import WanTransformer3DModel
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from transformers import Dinov2Model

import dsv.job
from dsv.recipes import families, loop, objective, placement, settings
from dsv.recipes.batch import Batch, Draws, Streams
from dsv.recipes.distill import Distill
from dsv.recipes.families.wan import Wan
from dsv.recipes.tune import Tune

Keys = dict[str, Any]

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHIFT = 3
_REPORT_EVERY = 50
_SAMPLES_IN_A_PASS = 128
# The sizes of the trainer's `small` preset, by their names in diffusers.
SMALL = {
    "num_layers": 8,
    "num_attention_heads": 4,
    "attention_head_dim": 128,
    "ffn_dim": 2048,
    "patch_size": [2, 4, 4],
}
REFERENCE = "teacher-40-steps"
# The teacher's sets of samples, each with its number of steps and its timestep shift.
TEACHERS = {REFERENCE: (40, SHIFT), f"{REFERENCE}-again": (40, SHIFT)}
TEACHERS |= {f"teacher-4-steps-shift-{shift}": (4, shift) for shift in (1, 2, 3)}
# These settings were the better of two on the seed 100, which no reported student uses.
STUDENT: Keys = {
    "training.timestep_shift": 2,
    "training.ema_decay": 0.9,
    "optimizer.learning_rate": 1e-5,
    "optimizer.warmup_steps": 10,
    "distill.critic_learning_rate": 4e-5,
    "distill.critic_updates": 3,
}
DENSE: Keys = STUDENT | {"attention": "dense"}
# Sparse attention saves no time on clips this small, so by default it would stay dense. These
# students are sparse in every pass after their fifth step.
SPARSE: Keys = STUDENT | {
    "sparsity.density": 0.25,
    "sparsity.dense_above": 1,
    "sparsity.group_size": 32,
    "sparsity.max_dense_steps": 5,
    "sparsity.ramp_steps": 0,
    "sparsity.dense_finish_steps": 0,
    "sparsity.check_every_steps": 10,
}
STUDENTS = {f"dense-{seed}": DENSE | {"seed": seed} for seed in range(3)}
STUDENTS |= {f"sparse-{seed}": SPARSE | {"seed": seed} for seed in range(3)}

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


def stacked(text: Tensor, crop: Sequence[int], number: int = 0) -> Batch:
    """Distillation reads only the clips' captions and their size, which is the teacher's crop."""
    video = text.new_zeros(len(text), 3, *crop)
    return Batch({"video": video}, {"text": text}, {}, fps=0, number=number)


@functools.cache
def read_clips(folder: Path) -> tuple[Tensor, Tensor]:
    """All the clips of a prepared folder, and their padded captions."""
    manifest = json.loads((folder / "manifest.json").read_text())
    clips = [load_file(folder / clip["file"]) for clip in manifest["clips"]]
    length = manifest["text_tokens"]
    text = [nn.functional.pad(c["text"], (0, 0, 0, length - len(c["text"]))) for c in clips]
    return torch.stack([clip["video"] for clip in clips]).float(), torch.stack(text).float()


def teach(options: argparse.Namespace) -> None:
    """Trains by flow matching. Muon updates the blocks' matrices, and AdamW the rest."""
    torch.manual_seed(0)
    clips, captions = (tensor.to(DEVICE) for tensor in read_clips(options.data))
    sizes = SMALL | options.model
    sizes |= {"in_channels": 3, "out_channels": 3, "text_dim": captions.shape[2]}
    model: Any = WanTransformer3DModel(**sizes)
    model.to(DEVICE)
    # Crops make the clips varied enough that four steps are too few for the teacher.
    crops = clips
    for dim, (size, stride) in enumerate(zip(options.crop, sizes["patch_size"], strict=True), 2):
        crops = crops.unfold(dim, size, stride)
    crops = crops.movedim(1, 4)  # [clip, three offsets, channels, frames, rows, columns]

    matrices = {weight: None for weight in model.blocks.parameters() if weight.dim() == 2}
    others = [weight for weight in model.parameters() if weight not in matrices]
    optimizers = [
        torch.optim.Muon(list(matrices), weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]
    average: Any = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.98))
    steps, count, losses = options.steps or 800, options.batch or 96, []
    for step in range(1, steps + 1):
        chosen = [torch.randint(size, (count,), device=DEVICE) for size in crops.shape[:4]]
        clean = crops[tuple(chosen)]
        noise, levels = torch.randn_like(clean), torch.rand(count, device=DEVICE)
        noisy = torch.lerp(clean, noise, levels.view(-1, 1, 1, 1, 1))
        with torch.autocast(DEVICE, torch.bfloat16):
            velocity = model(noisy, 1000 * levels, captions[chosen[0]]).sample
        losses.append((loss := nn.functional.mse_loss(velocity.float(), noise - clean)).detach())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = 2e-3 * min(step / 50, 1, 1.5 * (1 - step / steps))
            optimizer.step()
            optimizer.zero_grad()
        average.update_parameters(model)
        if step % _REPORT_EVERY == 0:
            mean = float(torch.stack(losses[-_REPORT_EVERY:]).mean())
            print(f"teacher, step {step}: loss {mean:.4g}", flush=True)
    average.module.bfloat16().save_pretrained(options.out / "teacher")


def open_run(keys: Keys, options: argparse.Namespace, folder: str) -> loop.Run:
    if not torch.distributed.is_initialized():
        placement.join_ranks()
    families.FAMILIES["WanTransformer3DModel"] = ("benchmarks.distill_study", "StackedWan")
    objective.OBJECTIVES["distill"] = ("benchmarks.distill_study", "StackedDistill")
    common = {
        "recipe": "distill",
        "data": str(options.data.absolute()),
        "model.pretrained": str(options.out.absolute() / "teacher"),
        "scheduling.device": "gpu" if torch.cuda.is_available() else "cpu",
        "steps": options.steps or 40,
        "training.batch_size": options.batch or 16,
        "training.recompute": "none",
        "training.compile": False,
        "validation.every_steps": 0,
        "samples.guidance": 1,
        "distill.guidance": 1,
    }
    spec = settings.job_spec(common | keys | options.set)
    return loop.Run(spec, dsv.job.connect(output=folder, steps=spec.steps))


def write_samples(name: str, run: loop.Run, sampler: Any, options: argparse.Namespace) -> None:  # noqa: ANN401 (any objective)
    """Every set has the same captions, but noise of its own, so that no two sets are paired."""
    frames = []
    captions = read_clips(options.data)[1].to(DEVICE)
    chosen = torch.linspace(0, len(captions) - 1, options.samples).long()
    with run.trainer.inference():
        for index, text in enumerate(captions[chosen].split(_SAMPLES_IN_A_PASS)):
            draws = Draws((name, options.noise_seed, index))
            videos = sampler.generate(stacked(text, options.crop), draws)["video"]
            frames += [video[:, at % video.shape[1]] for at, video in enumerate(videos)]
    pixels = ((torch.stack(frames) + 1) * 127.5).round().clamp(0, 255).byte().cpu()
    save_file({"frames": pixels}, options.out / f"{name}.safetensors")


def sample_teacher(options: argparse.Namespace) -> None:
    """An untrained student is the teacher, with the student's way of sampling."""
    with tempfile.TemporaryDirectory() as folder:
        run = open_run(DENSE | {"training.timestep_shift": SHIFT}, options, folder)
        student = run.trainer.objective
        write_samples("untrained-student", run, student, options)
        teacher = Tune(run.spec, student.family, student.models, student.negative)
        for name, (steps, shift) in TEACHERS.items():
            run.spec.samples.denoising_steps, run.spec.samples.shift = steps, shift
            write_samples(name, run, teacher, options)


def train_student(name: str, run: loop.Run, options: argparse.Namespace) -> None:
    captions = read_clips(options.data)[1].to(DEVICE)
    generator, size = torch.Generator().manual_seed(run.spec.seed), run.spec.training.batch_size
    for step in range(1, run.spec.steps + 1):
        text = captions[torch.randint(len(captions), (size,), generator=generator)]
        metrics, report = run.trainer.step(step, [stacked(text, options.crop, number=step)])
        if step % _REPORT_EVERY == 0 or report.gradient_cosine is not None:
            line = {"cosine": report.gradient_cosine, "density": report.last_density} | metrics
            shown = (f"{key} {value:.4g}" for key, value in line.items() if value is not None)
            print(f"{name}, step {step}: {', '.join(shown)}", flush=True)
    # A run exports the moving average of the student's weights, so that is what is sampled.
    student = run.trainer.objective
    student.student.set_weights(run.trainer.optimizers["student"].state()["ema"])
    write_samples(f"{name}-step-{run.spec.steps}", run, student, options)


def distil(options: argparse.Namespace) -> None:
    sample_teacher(options)
    for name in options.students:
        with tempfile.TemporaryDirectory() as folder:
            train_student(name, open_run(STUDENTS[name], options, folder), options)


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
    network: Any = Dinov2Model.from_pretrained("facebook/dinov2-small")
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]

    def features(name: str) -> Tensor:
        """The frames are enlarged so that eight pixels become one of DINOv2's patches."""
        frames = load_file(options.out / f"{name}.safetensors")["frames"] / 255
        frames = nn.functional.interpolate(frames, scale_factor=14 / 8, mode="bicubic")
        parts = ((frames - mean) / deviation).split(64)
        return torch.cat([network(part).pooler_output for part in parts])

    reference = features(REFERENCE)
    for name in sorted(file.stem for file in options.out.glob("*.safetensors")):
        if name != REFERENCE:
            print(f"{name}: {distance(features(name), reference):.4f}", flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("stage", choices=("teach", "distil", "score"))
    add("data", type=Path, nargs="?", help="a folder that was prepared with no --model")
    add("--out", type=Path, required=True)
    add("--model", type=json.loads, default={}, help="changes to the teacher's config, as JSON")
    add("--crop", type=int, nargs=3, default=[4, 32, 64], help="frames, rows and columns")
    add("--steps", type=int, help="(default: 800 to teach, and 40 to distil)")
    add("--batch", type=int, help="(default: 96 clips to teach, and 16 to distil)")
    add("--students", nargs="*", choices=STUDENTS, default=list(STUDENTS))
    add("--set", type=json.loads, default={}, help="job keys for all the students, as JSON")
    add("--samples", type=int, default=512, help="the number of videos from each model")
    add("--noise-seed", type=int, default=1, help="for the samples")
    options = parser.parse_args()
    if options.stage != "score" and options.data is None:
        parser.error(f"{options.stage} needs DATA")
    return options


def main() -> None:
    options = parse_options()
    options.out.mkdir(parents=True, exist_ok=True)
    {"teach": teach, "distil": distil, "score": score}[options.stage](options)


if __name__ == "__main__":
    main()
