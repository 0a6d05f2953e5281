"""How near the dense gradient DSV's defaults stay in a deep model, and where harm begins.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.gradient_fidelity mature defaults harm

The subject, which deep_denoiser.py describes, is made on one set of videos and kept in OUT. The
studies print lines of JSON, and leave the subject's weights as they are.

  defaults  A default run takes its first steps on a second set of videos. Its budgets are then
            compared with dense attention on fresh clips, by whole gradients and with none of DSV's
            own checking. The first few clips also go through DSV's check, which should agree.
  curve     Each clip's cosine is measured at several tolerances, and with every key selected, which
            shows what rounding alone does. The controller's constants are chosen on these clips.
  harm      LoRAs are tuned on the frozen subject under several settings, and their held-out losses
            are taken with dense attention.
"""

import argparse
import copy
import functools
import json
import math
import random
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks.deep_denoiser import HEAD_DIM, HEADS, Clip, Denoiser, Footage, Grid
from benchmarks.variants import copy_under, tail_variants
from dsv.attention import SparseAttention, Sparsity, StepReport
from reference.clips import real_clips

# Every clip is forced sparse, so that a setting's harm is not hidden by a fallback to dense.
HARM_SETTINGS = {
    "default": Sparsity(dense_above=1),
    "cosine 0.9": Sparsity(dense_above=1, gradient_cosine=0.9),
    "density 0.1": Sparsity(dense_above=1, density=0.1, check_every_steps=20),
    "density 0.05": Sparsity(dense_above=1, density=0.05, check_every_steps=20),
    "window 0.05, no tail": Sparsity(
        dense_above=1, density=0.05, selector="window", tail=False, check_every_steps=20
    ),
}
TOLERANCES = (0.1, 0.05, 0.025)
EVERY_KEY = Sparsity(density=1, dense_above=1, tail=False, ramp_steps=0)
# The budgets are those of a run of this length, although only its first steps are taken.
RUN_STEPS = 500
STARTED = time.monotonic()


def report(**figures: object) -> None:
    print(json.dumps(figures | {"elapsed": round(time.monotonic() - STARTED)}), flush=True)


def now(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def train(
    model: Denoiser,
    clips: Iterator[Clip],
    steps: int,
    rate: float,
    attention: SparseAttention | None,
) -> list[StepReport]:
    """The layers that the encoder lacked learn ten times as fast."""
    new = [*model.shifts.parameters(), *model.head.parameters()]
    groups: list[dict[str, Any]] = [
        {"params": model.encoder_parameters()},
        {"params": new, "lr": 10 * rate},
    ]
    optimizer = torch.optim.AdamW(groups, rate, betas=(0.9, 0.95), weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 20, 1.05 - step / steps)
    )
    reports = []
    for _, clip in zip(range(steps), clips, strict=False):
        model(clip, attention)[0].backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if attention is not None:
            closure = functools.partial(model, clip, attention)
            reports.append(attention.step(closure=closure, parameters=model.encoder_parameters()))
    return reports


class Comparison:
    """Holds a clip's dense prediction and gradient, to compare any number of sparse ones with."""

    def __init__(self, model: Denoiser, clip: Clip) -> None:
        self._model, self._clip = model, clip
        self._prediction, self._gradient, self._seconds = self._run(None)
        self.gradient_norm = float(self._gradient.norm())

    def _run(self, attention: SparseAttention | None) -> tuple[Tensor, Tensor, float]:
        start = now(self._clip.clean.device)
        loss, prediction = self._model(self._clip, attention)
        gradients = torch.autograd.grad(loss, self._model.encoder_parameters())
        seconds = now(self._clip.clean.device) - start
        return prediction.detach(), torch.cat([*map(torch.flatten, gradients)]).double(), seconds

    def against(self, attention: SparseAttention) -> dict[str, float]:
        prediction, gradient, seconds = self._run(attention)
        norm = float(gradient.norm())
        return {
            "cosine": float(gradient @ self._gradient) / (norm * self.gradient_norm),
            "distance": float((prediction - self._prediction).norm() / self._prediction.norm()),
            "norm_ratio": norm / self.gradient_norm,
            "speedup": self._seconds / seconds,
        }


class Study:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._device = torch.device(options.device)
        self._long: Grid = tuple(options.grid)
        self._short: Grid = (self._long[0], self._long[1] // 2, self._long[2] // 2)
        self._mature = options.subject == "mature"
        torch.manual_seed(0)
        self._model = Denoiser(options.weights, options.layers).to(self._device)
        stored = options.out / f"{options.subject}.pt"
        if stored.exists():
            self._model.load_state_dict(self._model.state_dict() | torch.load(stored))
        else:
            options.out.mkdir(parents=True, exist_ok=True)
            torch.save(self._make_subject(), stored)
        self._footage = Footage(real_clips(held_back=True), self._device, self._mature)
        report(subject=options.subject)

    @functools.cached_property
    def _first_footage(self) -> Footage:
        return Footage(real_clips(), self._device, self._mature)

    def _count(self, usual: int) -> int:
        return math.ceil(usual * float(self._options.scale))

    def _make_subject(self) -> dict[str, Tensor]:
        """Returns the weights that were trained."""
        model = self._model
        grids = [self._short] * self._count(400 if self._mature else 1000)
        if self._mature:
            model.requires_grad_(False).head.requires_grad_()
        else:
            grids += [self._short, self._short, self._long] * self._count(40)
        clips = (self._first_footage.draw(seed, grid) for seed, grid in enumerate(grids))
        train(model, clips, len(grids), 2e-4 if self._mature else 1e-4, None)
        trained = {name: each.data for name, each in model.named_parameters() if each.requires_grad}
        model.requires_grad_()
        return trained

    def _attention(self, grid: Grid, steps: int, sparsity: Sparsity) -> SparseAttention:
        return SparseAttention(
            blocks=len(self._model.blocks),
            heads=HEADS,
            head_dim=HEAD_DIM,
            max_tokens=math.prod(grid),
            steps=steps,
            sparsity=sparsity,
        )

    def _long_attention(self, sparsity: Sparsity) -> SparseAttention:
        return self._attention(self._long, RUN_STEPS, sparsity)

    def _step(self, attention: SparseAttention, clip: Clip) -> StepReport:
        """Takes a step that changes no weight, and so needs a backward pass only for a check."""
        closure = functools.partial(self._model, clip, attention)
        with torch.no_grad():
            closure()
        return attention.step(closure=closure, parameters=self._model.encoder_parameters())

    def _first_steps(self, sparsity: Sparsity) -> SparseAttention:
        attention, step = self._long_attention(sparsity), 0
        while step < self._options.steps or attention.stage == "dense":
            step += 1
            clip = self._footage.draw(1000 * self._options.seed + step, self._long)
            was_dense, result = attention.stage == "dense", self._step(attention, clip)
            if result.gradient_cosine is not None or (was_dense and result.stage == "sparse"):
                report(
                    step=step,
                    level=clip.level,
                    own_cosine=result.gradient_cosine,
                    target=result.target_cosine,
                    next_density=result.density,
                )
        return attention.freeze()

    def _seeds(self, first: int) -> Iterator[int]:
        """Counts out the clips to measure, until there are enough or the time is up."""
        for seed in range(first, first + self._options.clips):
            yield seed
            if time.monotonic() - STARTED > self._options.seconds:
                return

    def defaults(self) -> None:
        options = self._options
        attention = self._first_steps(Sparsity(**options.sparsity))
        variants = {"default": attention}
        if options.tail_density:
            variants |= tail_variants(options.tail_density, attention, self._long_attention)
        rows: list[dict[str, Any]] = []
        for seed in self._seeds(10**6):
            clip = self._footage.draw(seed, self._long)
            comparison = Comparison(self._model, clip)
            rows.append({name: comparison.against(each) for name, each in variants.items()})
            own = {}
            if len(rows) <= options.own_checks:
                checking = Sparsity(**options.sparsity | {"check_every_steps": 1})
                result = self._step(copy_under(checking, attention, self._long_attention), clip)
                own = {"own_cosine": result.gradient_cosine, "density": result.last_density}
            report(video=clip.video, level=clip.level, **rows[-1], **own)
        for name, variant in variants.items():
            figures = {key: [row[name][key] for row in rows] for key in rows[0][name]}
            report(
                study=name,
                clips=len(rows),
                density=variant.step().density,
                cosine=statistics.fmean(figures["cosine"]),
                least_cosine=min(figures["cosine"]),
                distance=statistics.fmean(figures["distance"]),
                speedup=statistics.median(figures["speedup"]),
            )

    def curve(self) -> None:
        learnt = self._first_steps(Sparsity(check_every_steps=0))
        settings = {str(each): Sparsity(tolerance=each, ramp_steps=0) for each in TOLERANCES}
        variants = {
            name: copy_under(sparsity, learnt, self._long_attention).freeze()
            for name, sparsity in (settings | {"every_key": EVERY_KEY}).items()
        }
        footages = (self._footage, self._footage, self._first_footage)
        for seed in self._seeds(2 * 10**6):
            clip = footages[seed % len(footages)].draw(seed, self._long)
            comparison = Comparison(self._model, clip)
            row: dict[str, Any] = {name: comparison.against(variants[name]) for name in settings}
            # Selecting every key is slow, so only a third of the clips do it, and any odd one.
            if random.Random(seed).random() < 1 / 3 or row["0.025"]["cosine"] < 0.965:
                row["every_key"] = comparison.against(variants["every_key"])
                if self._device.type == "cuda" and row["every_key"]["cosine"] < 0.995:
                    torch.ops.dsv._allow_half_sums(False)
                    row["every_key_fp32_sums"] = comparison.against(variants["every_key"])
                    torch.ops.dsv._allow_half_sums(True)
            report(video=clip.video, level=clip.level, norm=comparison.gradient_norm, **row)
            if seed == 2 * 10**6:
                report(densities={name: each.step().density for name, each in variants.items()})

    def harm(self) -> None:
        # This import takes many seconds, and only this study needs it.
        from peft import LoraConfig, inject_adapter_in_model

        held_out = [self._footage.draw(10**6 + i, self._short) for i in range(self._count(32))]
        steps = self._count(160)
        for seed in self._options.harm_seeds:
            for name, sparsity in {"dense": None, **HARM_SETTINGS}.items():
                torch.manual_seed(seed)
                model = copy.deepcopy(self._model).requires_grad_(False)
                layers = ["query", "key", "value", "output"]
                inject_adapter_in_model(
                    LoraConfig(r=16, lora_alpha=16, target_modules=layers), model
                )
                attention = self._attention(self._short, steps, sparsity) if sparsity else None
                clips = (self._footage.draw(1000 * seed + i, self._short) for i in range(steps))
                reports = train(model, clips, steps, 2e-4, attention)
                sparse = [step for step in reports if step.stage == "sparse"]
                with torch.no_grad():
                    losses = [
                        statistics.fmean(float(each(clip, None)[0]) for clip in held_out)
                        for each in (model, self._model)[: 1 if attention else 2]
                    ]
                report(
                    study="harm",
                    seed=seed,
                    setting=name,
                    loss=losses[0],
                    loss_before=losses[1:],
                    density=statistics.fmean([step.density for step in sparse] or [1]),
                    cosines=[round(s.gradient_cosine, 3) for s in sparse if s.gradient_cosine],
                )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("subject", choices=("young", "mature"))
    add("studies", choices=("defaults", "curve", "harm"), nargs="+")
    add("--out", type=Path, default=Path("build/subjects"))
    add("--weights", default="facebook/vjepa2-vitl-fpc64-256")
    add("--device", default="cuda:0")
    add("--sparsity", type=json.loads, default={}, help='for defaults: {"tolerance": 0.1}')
    add("--seed", type=int, default=0, help="of the clips that the default run sees")
    add("--steps", type=int, default=80, help="of that run; it always finishes its warm-up")
    add("--clips", type=int, default=24, help="the number of fresh clips to measure")
    add("--seconds", type=float, default=math.inf, help="no further clip begins after this time")
    add("--own-checks", type=int, default=3, help="the number of them that DSV checks too")
    add("--tail-density", type=float, help="also compare the tail with and without its terms")
    add("--harm-seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--grid", type=int, nargs=3, default=[32, 32, 32], help="harm takes half of each side")
    add("--layers", type=int, default=24)
    add("--scale", type=float, default=1, help="shortens the subject's training, and harm")
    options = parser.parse_args()
    study = Study(options)
    for name in options.studies:
        getattr(study, name)()


if __name__ == "__main__":
    main()
