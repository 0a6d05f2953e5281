"""Drives `dsv train` and `dsv sample` for a trial, so that it measures what a real job runs."""

import contextlib
import json
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from typing import Any

from dsv.command import EXIT_WRONG_CALL
from dsv.errors import UsageError
from dsv.trials.figures import MEASURED_STEPS, WARM_UP_STEPS, Step

# These replace the job's own keys, and an empty value clears one. A job must have a learning rate
# above zero, but this one is too small to change any weight.
_FIXED_KEYS = {
    "optimizer.learning_rate": 1e-30,
    "attention": "dsv",
    "sparsity.min_dense_steps": WARM_UP_STEPS,
    "sparsity.max_dense_steps": WARM_UP_STEPS,
    "sparsity.ramp_steps": 0,
    "sparsity.dense_finish_steps": 0,
    "sparsity.check_every_steps": 1,
    "validation.every_steps": 0,
    "samples.every_steps": 0,
    "samples.at_start": "false",
    "checkpoint.keep": 1,
    "wandb.project": "",
    "wandb.entity": "",
}
# An expert that so few steps train is not warmed up, since that would make the trial too long.
_LEAST_EXPERT_SHARE = 0.2


class TrialRun:
    """A training run that is resumed with each of the trial's settings in turn."""

    def __init__(self, program: str, train_arguments: list[str], folder: Path) -> None:
        self._program = program
        self._train_arguments = train_arguments
        self.folder = folder
        self._warm_folder = folder.with_name("warm")
        self._warm_up: list[dict[str, Any]] = []

    def settings(self) -> dict[str, Any]:
        """Returns the user's own job as `dsv train` reads it, without the trial's fixed keys."""
        printed = self._call("train", *self._train_arguments, "--out", self.folder, "--dry-run")
        job: dict[str, Any] = json.loads(printed)
        return job

    def warm_up(self) -> None:
        """Runs the dense warm-up, and keeps a copy of the run for `measure` to start from.

        Wan 2.2 has two transformers, called experts. A step trains only one of them, and each
        needs its own warm-up.
        """
        steps = self.train_until(WARM_UP_STEPS, {})
        counts = Counter(step.get("expert") for step in steps).values()
        rarest = min(count for count in counts if count >= _LEAST_EXPERT_SHARE * WARM_UP_STEPS)
        if rarest < WARM_UP_STEPS:
            # The extra 4 steps allow for chance, since noise levels are random.
            steps = self.train_until(WARM_UP_STEPS * (WARM_UP_STEPS + 4) // rarest, {})
        self._warm_up = steps
        self.folder.rename(self._warm_folder)

    def measure(self, keys: dict[str, object]) -> list[Step]:
        """Resumes the warmed-up run with `keys`. Every call measures the same clips and noise."""
        shutil.rmtree(self.folder, ignore_errors=True)
        shutil.copytree(self._warm_folder, self.folder, symlinks=True, copy_function=_copy)
        kinds = {(step.get("expert"), step["tokens"]) for step in self._warm_up}
        count = MEASURED_STEPS * min(len(kinds), 2)
        # A process's first step is slow, so it is left out.
        first = len(self._warm_up) + 1
        steps = self.train_until(first + count, keys)[first:]
        cold = self.cold_experts()
        return [
            _read_step(step) for step in [s for s in steps if s.get("expert") not in cold] or steps
        ]

    def cold_experts(self) -> list[str]:
        """Returns the experts that did not finish their warm-up, which `measure` leaves out."""
        counts = Counter(step.get("expert") for step in self._warm_up)
        names = sorted({"high", "low"} & {each.get("name") for each in self.state()["experts"]})
        return [name for name in names if counts[name] < WARM_UP_STEPS]

    def train_until(self, steps: int, keys: dict[str, object]) -> list[dict[str, Any]]:
        """Returns the metrics of every step of the run, from its start."""
        assignments = [f"--set={key}={value}" for key, value in (_FIXED_KEYS | keys).items()]
        self._call(
            "train",
            *self._train_arguments,
            *assignments,
            "--out",
            self.folder,
            "--steps",
            steps,
            "--json",
        )
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if "step_seconds" in line]

    def sample(self, out: Path, *options: object) -> None:
        self._call("sample", self.folder, "--out", out, *options)

    def state(self) -> dict[str, Any]:
        state: dict[str, Any] = json.loads((self.folder / "checkpoint/state.json").read_text())
        return state

    def _call(self, *arguments: object) -> str:
        """Returns the command's output. Its errors and notices go straight to the user."""
        command = [self._program, *map(str, arguments)]
        result = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
        if result.returncode != 0:
            kind = UsageError if result.returncode == EXIT_WRONG_CALL else ChildProcessError
            raise kind(f"the trial stopped, because `dsv {arguments[0]}` failed")
        return result.stdout


def _copy(source: str, target: str) -> None:
    """Links tensor files where it can, since they are large and never change."""
    with contextlib.suppress(OSError):
        if source.endswith(".safetensors"):
            return os.link(source, target)
    shutil.copy2(source, target)


def _read_step(step: dict[str, Any]) -> Step:
    check = step.get("gradient_check", {})
    return Step(
        seconds=step["step_seconds"] - check.get("seconds", 0),
        density=step["density"],
        cosine=check.get("cosine"),
        distance=check.get("prediction_distance"),
        target=check.get("target_cosine"),
        tokens=int(step["tokens"]),
    )
