"""`dsv trial`: measures what sparse attention gains and costs on a model, and trains nothing."""

import argparse
import dataclasses
import json
import sys
import tempfile
from pathlib import Path
from typing import Any

from dsv import command
from dsv.errors import UsageError
from dsv.trials.figures import OTHER_TARGETS, summarise
from dsv.trials.forward_check import check_forward_pass
from dsv.trials.jobs import TrialRun
from dsv.trials.page import peak_signal_to_noise, write_page

_PAGE_NAME = "trial.html"
_USUAL_STEPS = 1000


def _parse(argv: list[str] | None) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(
        prog="dsv trial",
        usage="dsv trial SOURCE [OPTIONS]",
        description="Measures what sparse attention gains and costs on a model, and trains "
        "nothing. SOURCE and all other options are those of `dsv train`.",
        epilog="Example: dsv trial ./clips --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--program", required=True, help=argparse.SUPPRESS)
    add(
        "--out",
        type=Path,
        default=Path("trial"),
        metavar="DIR",
        help="the folder for the report and the sample videos (default: trial)",
    )
    add(
        "--steps",
        type=command.between(int, 1, 10**9),
        metavar="N",
        help="the number of steps in your planned run, whose time the trial estimates (default: "
        "the job key `steps`)",
    )
    add("--json", action="store_true", help="print the figures as one line of JSON")
    options, train_arguments = parser.parse_known_args(argv)
    if not train_arguments:
        parser.error("SOURCE is required")
    if any(word.startswith(("--attention", "--dry-run")) for word in train_arguments):
        parser.error(
            "--attention and --dry-run cannot be given, since a trial runs both kinds of attention"
        )
    return options, train_arguments


def _planned_job(program: str, train_arguments: list[str], out: Path) -> dict[str, Any]:
    """Returns the settings of the job that the user plans, if a trial can measure that job."""
    is_remote = "://" in str(out) or str(out).partition("/")[0].endswith(":")
    if is_remote or out.is_file():
        raise UsageError(f"--out is {out}; it must be a folder on this machine")
    job = TrialRun(program, train_arguments, out / "unused").settings()
    if job["checkpoint"]["resume_from"]:
        raise UsageError(
            "a trial cannot resume a run. To try a run's weights, write them with `dsv export` "
            "(and --merge-lora for a LoRA), and name that folder with --model"
        )
    if job["program"]["command"]:
        raise UsageError("a trial cannot run a program; call dsv.trial in the program instead")
    return job


def _samples(run: TrialRun, out: Path, device: str) -> dict[str, Path]:
    """Generates a dense and a sparse video, or returns nothing if that fails.

    A prepared folder can be trained on without its VAE and text encoder, but cannot be sampled.
    """
    dense, sparse = out / "dense.mp4", out / "sparse.mp4"
    # The page tells `dsv prepare` that these videos are not training data, so it must exist even
    # if the trial is interrupted.
    if not (page := out / _PAGE_NAME).exists():
        page.write_text("This trial has not finished.\n")
    try:
        run.sample(dense, "--attention=dense", "--device", device)
        run.sample(sparse, "--attention=dsv", "--device", device)
    except (UsageError, ChildProcessError):
        return {}
    return {"dense attention": dense, "sparse attention": sparse}


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    options, train_arguments = _parse(argv)
    page = options.out / _PAGE_NAME
    job = _planned_job(options.program, train_arguments, options.out)
    options.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="work-", dir=options.out) as work:
        run = TrialRun(options.program, train_arguments, Path(work).absolute() / "run")
        _say("Warming up")
        run.warm_up()
        _say("Measuring sparse attention with the default settings")
        sparse = {"default": run.measure({})}
        unmeasured = run.cold_experts()
        device = "cpu" if job["scheduling"]["device"].lower().endswith("cpu") else "cuda:0"

        _say("Generating a dense and a sparse sample")
        videos = _samples(run, options.out, device)
        _say("Comparing the forward pass with diffusers'")
        forward = check_forward_pass(run, device)

        for target in OTHER_TARGETS:
            _say(f"Measuring sparse attention with a target gradient cosine of {target}")
            keys: dict[str, object] = {
                "sparsity.rule": "gradient",
                "sparsity.gradient_cosine": target,
            }
            sparse[f"cosine {target}"] = run.measure(keys)
        _say("Measuring dense attention")
        dense = run.measure({"attention": "dense"})

    steps = options.steps or int(job.get("steps", 0))
    try:
        report = summarise(steps or _USUAL_STEPS, dense, sparse, job["sparsity"])
    except ValueError as error:
        raise UsageError(str(error)) from error
    decibels = peak_signal_to_noise(*videos.values()) if videos else None
    notes = [
        forward.message,
        "The two samples start from the same noise. Their peak signal-to-noise ratio is "
        f"{decibels:.1f} dB, where more is closer and 100 means equal."
        if videos
        else "There are no samples, because `dsv sample` failed with the error that it printed.",
        "Step times are measured. A run's time is an estimate that includes its dense first and "
        "last steps and its gradient checks.",
    ]
    notes += [
        f"Few steps train the {name}-noise expert, so it did not go sparse, and the figures leave "
        f"it out. To measure it, add --set model.experts={name}."
        for name in unmeasured
    ]
    if not job["model"].get("pretrained"):
        notes.append(
            "The model is untrained, so its attention barely affects its gradient. The densities "
            "and cosines will change as it learns."
        )
    if not steps:
        notes.append(
            f"The job's length is in epochs, so the estimate is for {_USUAL_STEPS} steps. Give "
            "--steps for another length."
        )
    if report.settings[0].run_speedup < 1.1:
        notes.append(
            "Sparse attention gains little here, so you could as well use --attention dense."
        )
    write_page(page, report, notes, videos)

    if options.json:
        headline = {
            name: getattr(report, name) for name in ("speedup", "density", "gradient_cosine")
        }
        more = {
            "forward_difference": forward.difference,
            "sample_psnr": decibels,
            "page": str(page),
        }
        print(json.dumps(headline | dataclasses.asdict(report) | more))
    else:
        print(report, "", *notes, f"The page is {command.printable(str(page))}", sep="\n")
    if forward.passed is False:
        _say(f"error: {forward.message}")
        return command.EXIT_FAILED
    return 0


if __name__ == "__main__":
    command.run(main)
