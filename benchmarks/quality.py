"""Does DSV learn as well as dense attention? Trains both, and two cheaper rivals, from one trunk.

For each seed a trunk trains dense while its predictors learn. Each branch resumes it, and so sees
the same clips, noise and learning rates. Progress is kept in OUT/results.json: with --minutes, run
the same command until it stops exiting with 3. quality_report.py draws the results.

    python reference/clips.py clips && rm clips/movie-hello.{avi,mpeg,ogg}  # copies of the mp4
    dsv prepare clips --out data --frames 32 --size 256x128 --exact-size --clip-stride 8 \\
        --validation 0.1 --split-by time
    python benchmarks/quality.py data --out build/quality
"""

import argparse
import hashlib
import json
import math
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

Json = dict[str, Any]

EXIT_UNFINISHED = 3
MAX_DENSITY = 0.125
MAX_LOSS_GAP = 0.02
BRANCHES: dict[str, Json] = {
    "dense": {"attention": "ATTENTION_DENSE"},
    "dsv": {},
    # With DSV's budgets, ramp and tail, so that only the choice of keys differs.
    "window": {"sparsity.selector": "SELECTOR_WINDOW"},
    # A group always keeps its own tokens, however small the budget.
    "own_tokens": {"sparsity.density": 1e-6, "sparsity.tail": False, "sparsity.dense_above": 1},
}


class OutOfTimeError(Exception):
    """This piece's minutes are spent, and its progress is stored."""


def nest(keys: Json) -> Json:
    spec: Json = {}
    for key, value in keys.items():
        section, _, name = key.rpartition(".")
        (spec.setdefault(section, {}) if section else spec)[name] = value
    return spec


def check_split(clips: list[Json]) -> None:
    """Exits if a held-out frame could be trained on."""
    held_out = [clip for clip in clips if clip["split"] == "validation"]
    if not held_out:
        sys.exit("the data has no validation clips; raise --validation")
    for held in held_out:
        for clip in (clip for clip in clips if clip["split"] == "train"):
            starts, ends = zip(held["source_frames"], clip["source_frames"], strict=True)
            if held["source"] == clip["source"]:
                if max(starts) < min(ends):
                    sys.exit(f"held-out frames of {held['source']} are trained on")
            elif Path(held["source"]).with_suffix("") == Path(clip["source"]).with_suffix(""):
                sys.exit(f"{held['source']} and {clip['source']} look like copies; keep one")


class Study:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._out: Path = arguments.out.absolute()
        self._deadline = time.monotonic() + 60 * arguments.minutes
        manifest = (arguments.data / "manifest.json").read_bytes()
        check_split(json.loads(manifest)["clips"])
        names = ("dense_steps", "branch_steps", "validate_every", "device", "set")
        settings = {name: getattr(arguments, name) for name in names}
        settings["manifest_sha256"] = hashlib.sha256(manifest).hexdigest()
        self.results: Json = {"format_version": 1, "settings": settings, "seeds": {}}
        if (stored := self._out / "results.json").exists():
            self.results = json.loads(stored.read_text())
            if self.results["settings"] != settings:
                sys.exit(f"{stored} has other settings: {self.results['settings']}")
        if (
            self.results.setdefault("set_branches", arguments.set_branches)
            != arguments.set_branches
        ):
            self._forget_branches()

    def run_seed(self, seed: int) -> None:
        arguments = self._arguments
        fork, end = arguments.dense_steps, arguments.dense_steps + arguments.branch_steps
        common = {
            "data": str(arguments.data.absolute()),
            "seed": seed,
            "steps": end,
            "model.preset": "small",
            "checkpoint.every_steps": 10**9,
            "validation.every_steps": arguments.validate_every,
            "sparsity.min_dense_steps": fork,
            "sparsity.max_dense_steps": fork,
        } | arguments.set
        # The trunk's schedule is that of the whole run, so it is stopped rather than shortened.
        rarely = {"validation.every_steps": math.gcd(fork, 5 * arguments.validate_every)}
        trunk = self._train(seed, "trunk", common | rarely | {"checkpoint.every_steps": fork}, fork)

        common |= {"checkpoint.resume_from": trunk["checkpoint"]} | arguments.set_branches
        runs = {name: self._train(seed, name, common | keys) for name, keys in BRANCHES.items()}
        # Dense again, for as long as DSV took, with a schedule that ends there.
        affordable = math.ceil(seconds(runs["dsv"]) / seconds(runs["dense"]) * (end - fork))
        dense = common | BRANCHES["dense"]
        self._train(seed, "dense_equal_time", dense | {"steps": fork + affordable})
        # One step that cannot move a weight, for the validation that follows it.
        frozen = {"steps": end + 1, "optimizer.learning_rate": 1e-30}
        resume = {"checkpoint.resume_from": runs["dsv"]["checkpoint"]}
        self._train(seed, "dsv_run_dense", dense | frozen | resume)

        if seed == arguments.seeds[0]:
            for name, run in runs.items():
                self._sample(name, run)

    def _train(self, seed: int, name: str, keys: Json, last_step: int | None = None) -> Json:
        last_step = last_step or keys["steps"]
        run: Json = self.results["seeds"].setdefault(str(seed), {}).setdefault(name, {"steps": []})
        if run["steps"] and run["steps"][-1]["step"] == last_step:
            return run
        self._check_time()
        print(f"seed {seed}, {name}: training to step {last_step}", file=sys.stderr)
        start = {"job_id": name, "attempt": 1, "ranks": 1, "spec": nest(keys)}
        start["attempt_folder"] = str(self._out / f"seed{seed}" / name)
        if "checkpoint" in run:
            start["checkpoints"] = [run["checkpoint"]]
        if "started" in self.results:
            start["calibration"] = self.results["started"]["calibration"]

        steps, checkpoint = self._attempt(start, last_step)
        if checkpoint:
            if "checkpoint" in run:
                shutil.rmtree(run["checkpoint"])
            run["checkpoint"] = checkpoint["path"]
            run["steps"] += [step for step in steps if step["step"] <= int(checkpoint["step"])]
            self.save()
        if not run["steps"] or run["steps"][-1]["step"] < last_step:
            raise OutOfTimeError
        return run

    def _attempt(self, start: Json, last_step: int) -> tuple[list[Json], Json | None]:
        """Runs a trainer until `last_step` or the deadline; returns its steps and checkpoint."""
        Path(start["attempt_folder"]).mkdir(parents=True, exist_ok=True)
        log = Path(start["attempt_folder"]) / "trainer.log"
        command = [self._arguments.trainer, "--json-channel", "--device", self._arguments.device]
        steps: list[Json] = []
        checkpoint = None
        pipes: Json = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with log.open("a") as errors, subprocess.Popen(command, stderr=errors, **pipes) as trainer:
            assert trainer.stdin is not None
            assert trainer.stdout is not None
            print(json.dumps({"start": start}), file=trainer.stdin, flush=True)
            stopping = False
            for event in map(json.loads, trainer.stdout):
                if "started" in event:
                    self.results.setdefault("started", event["started"])
                elif "checkpoint" in event and int(event["checkpoint"]["step"]) <= last_step:
                    checkpoint = event["checkpoint"]
                elif "step" in event:
                    kept = ("loss", "validation_loss", "density", "step_seconds")
                    step = {key: float(event["step"][key]) for key in kept if key in event["step"]}
                    steps.append(step | {"step": int(event["step"]["step"])})
                    arrived = steps[-1]["step"] == last_step
                    if not stopping and (arrived or time.monotonic() > self._deadline):
                        stopping = True
                        trainer.terminate()  # It stops between steps, with a checkpoint.
        if trainer.returncode != 0:
            sys.exit(f"the trainer failed; {log} ends:\n{log.read_text()[-2000:]}")
        return steps, checkpoint

    def _sample(self, name: str, run: Json) -> None:
        file = self._out / "samples" / f"{name}.safetensors"
        if file.exists():
            return
        self._check_time()
        attention = "dense" if name == "dense" else "dsv"
        flags = ["--attention", attention, "--guidance", "1", "--device", self._arguments.device]
        command = [self._arguments.trainer, "sample", run["checkpoint"], "--out", file, *flags]
        subprocess.run(command, check=True, stdout=sys.stderr)

    def _forget_branches(self) -> None:
        """Trunks are costly and stay, so that trying other keys on the branches is cheap."""
        self.results |= {"set_branches": self._arguments.set_branches, "verdicts": {}}
        shutil.rmtree(self._out / "samples", ignore_errors=True)
        for seed, runs in self.results["seeds"].items():
            for name in runs.keys() - {"trunk"}:
                shutil.rmtree(self._out / f"seed{seed}" / name)
                del runs[name]
        self.save()

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise OutOfTimeError

    def save(self) -> None:
        partial = self._out / "results.json.partial"
        partial.write_text(json.dumps(self.results))
        partial.replace(self._out / "results.json")


def seconds(run: Json) -> float:
    return float(sum(step["step_seconds"] for step in run["steps"]))


def summarise(runs: Json) -> Json:
    """One seed's figures. At equal time, dense gets the better of its two runs."""
    loss = {name: run["steps"][-1]["validation_loss"] for name, run in runs.items()}
    dense = runs["dense"]["steps"]
    clock = np.cumsum([step["step_seconds"] for step in dense])
    curve = [(0, loss["trunk"])] + [
        (elapsed, step["validation_loss"])
        for elapsed, step in zip(clock, dense, strict=True)
        if "validation_loss" in step
    ]
    cut_short = float(np.interp(seconds(runs["dsv"]), *np.transpose(curve)))
    loss["dense_equal_time"] = min(loss["dense_equal_time"], cut_short)
    return {
        name: {
            "steps": len(run["steps"]),
            "seconds": seconds(run),
            "held_out_loss": loss[name],
            "over_dense": loss[name] / loss["dense"] - 1,
            "final_density": run["steps"][-1]["density"],
            "mean_density": statistics.fmean(step["density"] for step in run["steps"]),
        }
        for name, run in runs.items()
    }


def judge(summary: Json) -> dict[str, bool]:
    dsv = summary["dsv"]
    return {
        f"density at most {MAX_DENSITY}": dsv["final_density"] <= MAX_DENSITY,
        f"within {MAX_LOSS_GAP:.0%} of dense": dsv["over_dense"] <= MAX_LOSS_GAP,
    } | {
        f"lower than {rival}": dsv["held_out_loss"] < summary[rival]["held_out_loss"]
        for rival in ("dense_equal_time", "window", "own_tokens")
    }


def print_table(verdicts: Json) -> None:
    for seed, verdict in verdicts.items():
        print(f"seed {seed:<13} steps  seconds  held-out loss  over dense  density (mean)")
        for name, row in verdict["runs"].items():
            print(
                f"{name:<18}{row['steps']:>6}{row['seconds']:>9.1f}{row['held_out_loss']:>15.5f}"
                f"{row['over_dense']:>+12.2%}{row['final_density']:>9.3f}"
                f" ({row['mean_density']:.3f})"
            )
        for target, met in verdict["targets"].items():
            print(f"  DSV {target}: {'yes' if met else 'NO'}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("data", type=Path, help="a prepared folder")
    add("--out", type=Path, required=True)
    add("--seeds", type=int, nargs="+", default=[0, 1])
    add("--dense-steps", type=int, default=800, help="the trunk's length")
    add("--branch-steps", type=int, default=400)
    add("--validate-every", type=int, default=100)
    add("--minutes", type=float, default=math.inf, help="checkpoint and exit with 3 after this")
    add("--device", default="cuda:0")
    add("--trainer", default=Path(__file__).resolve().parents[1] / "build/bin/dsv-trainer")
    add("--set", type=json.loads, default={}, help="job keys as JSON: '{\"model.blocks\": 4}'")
    add(
        "--set-branches",
        type=json.loads,
        default={},
        help="the same; a change redoes only branches",
    )
    add("--json", action="store_true")
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    study = Study(arguments)
    verdicts = study.results.setdefault("verdicts", {})
    status = 0
    try:
        for seed in arguments.seeds:
            study.run_seed(seed)
            summary = summarise(study.results["seeds"][str(seed)])
            verdicts[str(seed)] = {"runs": summary, "targets": judge(summary)}
            study.save()
    except OutOfTimeError:
        print("out of time; run the same command to go on", file=sys.stderr)
        status = EXIT_UNFINISHED
    if arguments.json:
        print(
            json.dumps(
                {
                    key: study.results.get(key)
                    for key in ("settings", "set_branches", "started", "verdicts")
                }
            )
        )
    else:
        print_table(verdicts)
    return status


if __name__ == "__main__":
    sys.exit(main())
