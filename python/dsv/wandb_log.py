"""`python -m dsv.wandb_log`: sends a job's events to Weights & Biases.

Rank 0 writes its RankAssignment and then its TrainerEvents to stdin, one JSON object a line.
"""

import hashlib
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any

from dsv import command
from dsv.errors import UsageError

Message = dict[str, Any]

_STEP_FIGURES = (
    "loss",
    "validation_loss",
    "sparse_validation_loss",
    "learning_rate",
    "gradient_norm",
    "density",
    "attention_error",
    "predictor_loss",
    "step_seconds",
    "peak_memory_bytes",
)


def figures_of(event: Message) -> Message:
    """Returns the values to log for an event, if any. Protobuf's JSON omits fields that are 0."""
    import wandb

    if step := event.get("step"):
        figures = {name: float(step[name]) for name in _STEP_FIGURES if name in step}
        for name, value in step.get("gradient_check", {}).items():
            figures[f"gradient_check/{name}"] = float(value)
        if "expert" in step and "loss" in figures:
            figures[f"loss_{step['expert']}_noise"] = figures["loss"]
        return figures | {"step": int(step["step"])}
    if snapshot := event.get("sparsity"):
        heads = [head for block in snapshot["blocks"] for head in block["heads"]]
        means = {
            name: statistics.fmean(float(head.get(name, 0)) for head in heads)
            for name in ("sparsity", "kept_mass")
        }
        return means | {"step": int(snapshot.get("step", 0))}
    if sample := event.get("sample"):
        number = sample["path"].removesuffix(".mp4").rpartition("-")[2]
        video = wandb.Video(sample["path"], caption=sample.get("prompt", ""), format="mp4")
        return {f"samples/{number}": video, "step": int(sample.get("step", 0))}
    return {}


def log_job(assignment: Message, events: Iterable[Message], scratch: str) -> None:
    import wandb

    spec = assignment["spec"]
    # A job that restarts continues the same W&B run.
    identity = json.dumps([spec.get("output"), assignment.get("job_id")])
    # wandb's own logs may contain the API key, so they go to a temporary folder. An offline run
    # never contacts the server, and its files must be kept for `wandb sync`.
    offline = wandb.setup().settings.mode in ("offline", "dryrun")
    with wandb.init(
        project=spec["wandb"]["project"],
        entity=spec["wandb"].get("entity"),
        name=spec.get("name"),
        id=hashlib.sha256(identity.encode()).hexdigest()[:16],
        resume="allow",
        config=spec,
        dir=assignment["attempt_folder"] if offline else scratch,
        settings=wandb.Settings(silent=True, console="off", save_code=False, disable_git=True),
    ) as run:
        # A restart repeats some steps, which wandb's built-in step counter would refuse.
        run.define_metric("*", step_metric="step")
        for event in events:
            if (loss := event.get("step", {}).get("initial_validation_loss")) is not None:
                run.log({"validation_loss": float(loss), "step": 0})
            if figures := figures_of(event):
                run.log(figures)


def without_keys(text: str) -> str:
    """Removes the API key, and anything that looks like one, since the key may come from a file."""
    if key := os.environ.get("WANDB_API_KEY", "").strip():
        text = text.replace(key, "[key]")
    return re.sub(r"[\w-]{40,}", "[key]", text)


def main() -> int:
    if find_spec("wandb") is None:
        raise UsageError("wandb.project is set, but the package wandb is not installed")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    messages = map(json.loads, sys.stdin.buffer)
    # Only what has passed through without_keys reaches the job's log.
    with os.fdopen(os.dup(sys.stderr.fileno()), "w") as job_log, open(os.devnull, "w") as nowhere:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(nowhere.fileno(), stream.fileno())
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
                log_job(next(messages), messages, scratch)
        except Exception as error:
            cause = command.printable(without_keys(str(error)))
            print(f"error: Weights & Biases: {cause}", file=job_log)
            return command.EXIT_FAILED
    return 0


if __name__ == "__main__":
    command.run(main)
