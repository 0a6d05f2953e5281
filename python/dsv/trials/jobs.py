"""Drives `dsv train` and `dsv sample` for a trial, so that it measures what a real job runs."""

import json
import math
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
        self._steps = 0
        self._steps_of_experts: Counter[str] = Counter()

    def settings(self) -> dict[str, Any]:
        """Returns the user's own job as `dsv train` reads it, without the trial's fixed keys."""
        printed = self._call("train", *self._train_arguments, "--out", self.folder, "--dry-run")
        job: dict[str, Any] = json.loads(printed)
        return job

    def warm_up(self) -> list[Step]:
        """Runs the dense warm-up and a few more steps, and returns those later steps.

        Wan 2.2 has two transformers, called experts. A step trains only one of them, and each
        needs its own warm-up.
        """
        needed = WARM_UP_STEPS + MEASURED_STEPS
        measured = self.take_steps(needed, {})
        shares = [count / needed for count in self._steps_of_experts.values()]
        more = math.ceil(needed / min(s for s in shares if s >= _LEAST_EXPERT_SHARE)) - needed
        return measured + self.take_steps(more, {}) if more else measured

    def measure(self, keys: dict[str, object]) -> list[Step]:
        # The few steps may all have trained an expert that is still warming up.
        return self.take_steps(MEASURED_STEPS, keys) or self.measure(keys)

    def unmeasured_experts(self) -> list[str]:
        names = sorted({"high", "low"} & {each.get("name") for each in self.state()["experts"]})
        return [name for name in names if self._steps_of_experts[name] <= WARM_UP_STEPS]

    def take_steps(self, count: int, keys: dict[str, object]) -> list[Step]:
        """Takes `count` more steps, and returns those that are past their expert's warm-up."""
        first, self._steps = self._steps, self._steps + count
        assignments = [f"--set={key}={value}" for key, value in (_FIXED_KEYS | keys).items()]
        events = self._call(
            "train",
            *self._train_arguments,
            *assignments,
            *("--out", self.folder, "--steps", self._steps, "--json"),
        )
        metrics = (json.loads(line).get("step") for line in events.splitlines())
        # A restarted job repeats steps, so the last report of each step is kept.
        by_step = {int(step["step"]): step for step in metrics if step}
        measured = []
        for step in (step for number, step in by_step.items() if number > first):
            self._steps_of_experts[step["expert"]] += 1
            if self._steps_of_experts[step["expert"]] > WARM_UP_STEPS:
                measured.append(_read_step(step))
        return measured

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
