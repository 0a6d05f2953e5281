"""Summarises a trial's measured steps, and estimates a whole run's time from them."""

import dataclasses
import datetime
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# The warm-up is long enough for every sparsity rule. Each setting then runs a few steps that
# compare the sparse and dense gradients.
WARM_UP_STEPS = 20
MEASURED_STEPS = 6
OTHER_TARGETS = (0.99, 0.9)


class Step(NamedTuple):
    seconds: float
    """The step's time, not counting the gradient check."""
    density: float
    cosine: float | None = None
    distance: float | None = None
    target: float | None = None
    tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    step_seconds: float
    speedup: float
    """The time of a dense step, divided by the time of a step with this setting."""
    density: float
    gradient_cosine: float
    """The mean cosine with the dense gradient. A step that ran dense counts as 1."""
    target_cosine: float | None
    prediction_distance: float | None
    run_seconds: float
    """The estimated time of a whole run, including its dense steps and gradient checks."""
    run_speedup: float


@dataclasses.dataclass(frozen=True)
class TrialReport:
    steps: int
    dense_step_seconds: float
    settings: list[Setting]
    """The results of each setting that was tried. The default setting comes first."""

    @property
    def speedup(self) -> float:
        return self.settings[0].speedup

    @property
    def density(self) -> float:
        return self.settings[0].density

    @property
    def gradient_cosine(self) -> float:
        return self.settings[0].gradient_cosine

    def table(self) -> list[tuple[str, ...]]:
        dense_run = self.steps * self.dense_step_seconds
        dense = Setting("dense", self.dense_step_seconds, 1, 1, 1, None, 0, dense_run, 1)
        heading = ("Setting", "Step", "Speed-up", "Density", "Gradient cosine")
        rows: list[tuple[str, ...]] = [(*heading, f"Run of {self.steps} steps", "Its speed-up")]
        return rows + [
            (
                row.name,
                f"{row.step_seconds:.3f} s",
                f"{row.speedup:.2f}x",
                f"{row.density:.3f}",
                f"{row.gradient_cosine:.4f}",
                str(datetime.timedelta(seconds=round(row.run_seconds))),
                f"{row.run_speedup:.2f}x",
            )
            for row in (dense, *self.settings)
        ]

    def __str__(self) -> str:
        rows = self.table()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def summarise(
    steps: int, dense: Sequence[Step], sparse: dict[str, list[Step]], sparsity: Mapping[str, Any]
) -> TrialReport:
    """`steps` and `sparsity` are the length and the `sparsity` keys of the planned run.

    Every setting must have been measured on the same batches.
    """
    dense_seconds = _step_seconds(dense)
    settings = []
    for name, phase in sparse.items():
        seconds = _step_seconds(phase)
        if all(step.density == 1 for step in phase):
            seconds = max(seconds, dense_seconds)  # Any gain would be noise in the timings.
        target = next((step.target for step in phase if step.target), None)
        whole = run_seconds(
            steps, dense_seconds, seconds, sparsity, holds_cosine=target is not None
        )
        distances = [step.distance for step in phase if step.distance is not None]
        cosines = [1 if step.density == 1 else step.cosine for step in phase]
        checked = [cosine for cosine in cosines if cosine is not None]
        if not checked:
            raise ValueError("no step could be checked: the gradient was zero or not finite")
        settings.append(
            Setting(
                name=name,
                step_seconds=seconds,
                speedup=dense_seconds / seconds,
                density=statistics.fmean(step.density for step in phase),
                gradient_cosine=statistics.fmean(checked),
                target_cosine=target,
                prediction_distance=statistics.fmean(distances) if distances else None,
                run_seconds=whole,
                run_speedup=steps * dense_seconds / whole,
            )
        )
    return TrialReport(steps, dense_seconds, settings)


def _step_seconds(phase: Sequence[Step]) -> float:
    """Returns the mean time of a step. To ignore outliers, each size of clip gets its median."""
    return statistics.fmean(
        statistics.median(other.seconds for other in phase if other.tokens == step.tokens)
        for step in phase
    )


def run_seconds(
    steps: int, dense: float, sparse: float, sparsity: Mapping[str, Any], *, holds_cosine: bool
) -> float:
    """Estimates a run's time from its stages and gradient checks, which docs/method.md describes.

    `dense` and `sparse` are the times of a step, `sparsity` has the keys that the run sets, and
    `holds_cosine` says whether the run follows the default rule.
    """

    def setting(key: str, default: int) -> int:
        return int(sparsity.get(key, default))

    least = setting("min_dense_steps", 12 if holds_cosine else WARM_UP_STEPS)
    most = setting("max_dense_steps", max(1, steps // 5, setting("min_dense_steps", 0)))
    warm_up = min(least, most, steps)
    ends_sparse = sparsity.get("inference") in ("sparse", "INFERENCE_SPARSE")
    finish = min(setting("dense_finish_steps", 0 if ends_sparse else steps // 10), steps - warm_up)
    sparse_steps = steps - warm_up - finish
    # Density falls gradually in the ramp, so about half of the ramp counts as dense.
    ramp = min(setting("ramp_steps", 0 if holds_cosine else min(steps // 10, 200)), sparse_steps)

    # By default, the final steps have a dense forward pass, which adds at most 2/7 of a dense step.
    finish_step = dense
    if (
        holds_cosine
        and "dense_finish_steps" not in sparsity
        and sparsity.get("exact_forward", True)
    ):
        finish_step = sparse if "exact_forward" in sparsity else min(dense, sparse + 2 / 7 * dense)

    checks = max(1, round(0.015 * steps / (1 + dense / sparse)))
    first_checks = min(max(2, steps // 500), 4)
    if "check_every_steps" in sparsity:
        every = setting("check_every_steps", 0)
        checks, first_checks = ((steps - warm_up) // every, first_checks) if every else (0, 0)
    return (
        (warm_up + ramp / 2 + checks) * dense
        + (sparse_steps - ramp / 2 + first_checks) * sparse
        + finish * finish_step
    )
