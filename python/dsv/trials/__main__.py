"""`dsv trial`: measures what sparse attention gains and costs on a model, and trains nothing."""

import argparse
import contextlib
import dataclasses
import json
import sys
import tempfile
from pathlib import Path

import yaml

from dsv import command
from dsv.errors import UsageError
from dsv.trials.figures import MEASURED_STEPS, OTHER_TARGETS, WARM_UP_STEPS, summarise
from dsv.trials.forward_check import check_forward_pass
from dsv.trials.jobs import TrialRun
from dsv.trials.page import peak_signal_to_noise, write_page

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
    if any(word.startswith("--attention") for word in train_arguments):
        parser.error("--attention cannot be given, since a trial runs both kinds")
    return options, train_arguments


def _named_keys(train_arguments: list[str]) -> dict[str, object]:
    """Returns the job keys set by the job file and `--set`, in the order they were last set."""
    named: list[tuple[str, object]] = []
    for word in train_arguments:
        if not word.lower().endswith((".yaml", ".yml")):
            continue
        # `dsv train` explains what is wrong with a file that cannot be read.
        with contextlib.suppress(OSError, yaml.YAMLError, AttributeError):
            for key, value in yaml.safe_load(Path(word).read_bytes()).items():
                inner = value.items() if isinstance(value, dict) else []
                named += [(key, value), *((f"{key}.{name}", each) for name, each in inner)]
    named += [word.removeprefix("--set=").partition("=")[::2] for word in train_arguments]
    keys: dict[str, object] = {}
    for key, value in named:
        keys.pop(key, None)
        keys[key] = value
    return keys


def _planned_steps(keys: dict[str, object]) -> int | None:
    """Returns the job's steps, or None if its length is in epochs."""
    key = next((key for key in reversed(keys) if key in ("steps", "epochs")), "steps")
    if not keys.get(key):
        return _USUAL_STEPS
    return int(float(str(keys[key]))) if key == "steps" else None


def _check_call(out: Path, keys: dict[str, object]) -> None:
    is_remote = "://" in str(out) or str(out).partition("/")[0].endswith(":")
    if is_remote or out.is_file():
        raise UsageError(f"--out is {out}; it must be a folder on this machine")
    if keys.get("checkpoint.resume_from"):
        raise UsageError(
            "a trial cannot resume a run. To try a run's weights, write them with `dsv export` "
            "(and --merge-lora for a LoRA), and name that folder with --model"
        )
    if keys.get("program.command"):
        raise UsageError("a trial cannot run a program; call dsv.trial in the program instead")


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def main(argv: list[str] | None = None) -> int:
    options, train_arguments = _parse(argv)
    page = options.out / "trial.html"
    videos = {f"{kind} attention": options.out / f"{kind}.mp4" for kind in ("dense", "sparse")}
    named = _named_keys(train_arguments)
    _check_call(options.out, named)
    options.out.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory(prefix="work-", dir=options.out) as work:
        run = TrialRun(options.program, train_arguments, Path(work).absolute() / "run")
        _say("Warming up, and measuring sparse attention with the default settings")
        sparse = {"default": run.take_steps(WARM_UP_STEPS + MEASURED_STEPS, {})[WARM_UP_STEPS:]}
        job = run.state()["job"]
        device = "cpu" if job["scheduling"]["device"].lower().endswith("cpu") else "cuda:0"

        _say("Generating a dense and a sparse sample")
        for video, attention in zip(videos.values(), ("dense", "dsv"), strict=True):
            run.sample(video, "--attention", attention, "--device", device)
        _say("Comparing the forward pass with diffusers'")
        forward = check_forward_pass(run, device)

        for target in OTHER_TARGETS:
            _say(f"Measuring sparse attention with a target gradient cosine of {target}")
            keys: dict[str, object] = {
                "sparsity.rule": "gradient",
                "sparsity.gradient_cosine": target,
            }
            sparse[f"cosine {target}"] = run.take_steps(MEASURED_STEPS, keys)
        _say("Measuring dense attention")
        dense = run.take_steps(MEASURED_STEPS, {"attention": "dense"})

    steps = options.steps or _planned_steps(named)
    try:
        report = summarise(steps or _USUAL_STEPS, dense, sparse)
    except ValueError as error:
        raise UsageError(str(error)) from error
    decibels = peak_signal_to_noise(*videos.values())
    notes = [
        forward.message,
        "The two samples start from the same noise. Their peak signal-to-noise ratio is "
        f"{decibels:.1f} dB, where more is closer and 100 means equal.",
        "Step times are measured. A run's time is an estimate that includes its dense first and "
        "last steps and its gradient checks.",
    ]
    if not job["model"].get("pretrained"):
        notes.append(
            "The model is untrained, so its attention barely affects its gradient. The densities "
            "and cosines will change as it learns."
        )
    if steps is None:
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
