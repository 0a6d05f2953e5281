"""Do weights trained with DSV, and then run dense, match weights trained dense?

A base model trains dense on one set of clips. On another set, each seed then trains from scratch,
tunes every weight of the base, and tunes a LoRA: once dense, and once with DSV's defaults, on the
same clips, noise and learning rates. paired.py then compares the two kinds of attention on equal
weights. `--set` names other settings to run beside the defaults, such as a fully dense finish.
Results are kept in OUT/results.json after each run, so the same command goes on after a
stop. docs/quality.md prepares the data.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.quality BASE_DATA DATA --out build/quality
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import paired
from reference.trainer import run_tool, train

Json = dict[str, Any]

DENSE = {"attention": "ATTENTION_DENSE"}
TUNINGS: dict[str, Json] = {
    "full": {"optimizer.learning_rate": 1e-4},
    "lora": {"optimizer.learning_rate": 5e-4, "lora.rank": 32},
}
KINDS = ("scratch", *TUNINGS)
KEPT_FIGURES = ("loss", "validation_loss", "density", "attention_error", "step_seconds")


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
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self._model = {f"model.{key}": value for key, value in options.model.items()}
        self._out: Path = options.out.absolute()
        self._out.mkdir(parents=True, exist_ok=True)
        for data in (options.base_data, options.data):
            check_split(json.loads((data / "manifest.json").read_text())["clips"])
        names = ("base_data", "data", "base_steps", "steps", "tuning_steps", "device", "model")
        settings = {name: str(getattr(options, name)) for name in names}
        self._file = self._out / "results.json"
        self.results: Json = {"settings": settings, "runs": {}, "paired": {}}
        if self._file.exists():
            self.results = json.loads(self._file.read_text())
        if self.results["settings"] != settings:
            sys.exit(f"{self._file} has other settings: {self.results['settings']}")

    def base(self) -> Path:
        options = self._options
        keys = {"data": str(options.base_data.absolute()), "steps": options.base_steps}
        return self._train("base", self._model | DENSE | keys)

    def run_pairs(self, kind: str, seed: int) -> None:
        options = self._options
        keys = {"data": str(options.data.absolute()), "seed": seed}
        if kind == "scratch":
            keys |= self._model | {"steps": options.steps}
        else:
            keys |= {"model.pretrained": str(self.base()), "steps": options.tuning_steps}
            keys |= TUNINGS[kind]
        runs, names = self.results["runs"], [f"{kind}-{seed}-dense"]
        dense = self._train(names[0], keys | DENSE)
        for settings in options.set:
            names.append(
                ",".join([f"{kind}-{seed}-dsv", *(f"{k}={v}" for k, v in settings.items())])
            )
            self._train(names[-1], keys | settings)
            report(names[-1], summarise(runs[names[0]], runs[names[-1]]))
        if kind != "full" or seed not in options.paired_seeds:
            return
        if str(seed) not in self.results["paired"]:
            compared = paired.compare(dense, options.data, options.device, seed)
            self.results["paired"][str(seed)] = compared
            self._save()
        for variant, figures in self.results["paired"][str(seed)].items():
            report(f"equal weights, seed {seed}, {variant}", figures)

    def _train(self, name: str, keys: Json) -> Path:
        """Returns the folder of the export."""
        export = self._out / "models" / name
        if name in self.results["runs"]:
            return export
        print(f"training {name}", file=sys.stderr, flush=True)
        only_at_the_end = {"checkpoint.every_steps": 10**9, "validation.every_steps": 10**9}
        with tempfile.TemporaryDirectory(dir=self._out) as scratch:
            run = train(
                nest(only_at_the_end | keys),
                Path(scratch) / "run",
                device=self._options.device,
                threads=self._options.threads,
            )
            if name == "base" or name.startswith("full"):
                run_tool("export", run.checkpoints()[-1], "--out", export).check_returncode()
        steps = [
            {key: float(step[key]) for key in KEPT_FIGURES if key in step}
            | {f"check_{key}": value for key, value in step.get("gradient_check", {}).items()}
            for step in run.all("step")
        ]
        self.results["runs"][name] = steps
        self.results["device"] = run.all("started")[0]["calibration"]["device_name"]
        self._save()
        return export

    def _save(self) -> None:
        partial = self._file.with_suffix(".partial")
        partial.write_text(json.dumps(self.results))
        partial.replace(self._file)


def summarise(dense: list[Json], sparse: list[Json]) -> dict[str, float]:
    """A job validates with dense attention, so its last validation loss is its export's."""

    def seconds(steps: list[Json]) -> float:
        return float(sum(step["step_seconds"] for step in steps))

    checked = [step for step in sparse if "attention_error" in step]
    settled = checked[len(checked) // 2 :] or [{"density": 1, "attention_error": 0}]
    cosines = [
        step["check_cosine"] for step in sparse if "check_cosine" in step and step["density"] < 1
    ]
    return {
        "cosine": statistics.fmean(cosines or [1]),
        "least_cosine": min(cosines or [1]),
        "checking": sum(step.get("check_seconds", 0) for step in sparse) / seconds(sparse),
        "dense_loss": dense[-1]["validation_loss"],
        "over_dense": sparse[-1]["validation_loss"] / dense[-1]["validation_loss"] - 1,
        "speedup": seconds(dense) / seconds(sparse),
        "density": statistics.fmean(step["density"] for step in settled),
        "error": statistics.fmean(step["attention_error"] for step in settled),
    }


def report(name: str, figures: dict[str, float]) -> None:
    print(f"{name}:", *(f"{key} {value:.5f}" for key, value in figures.items()), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("base_data", type=Path, help="a prepared folder")
    add("data", type=Path, help="a prepared folder of other clips")
    add("--out", type=Path, required=True)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--kinds", choices=KINDS, nargs="*", default=list(KINDS), help="none trains only the base")
    add(
        "--paired-seeds", type=int, nargs="*", default=[0], help="those to compare on equal weights"
    )
    add("--base-steps", type=int, default=1500)
    add("--steps", type=int, default=800, help="from scratch")
    add("--tuning-steps", type=int, default=250)
    add("--device", default="cuda:0")
    add("--threads", type=int, default=4)
    add("--model", type=json.loads, default={"preset": "small"}, help="the job's `model`, as JSON")
    add(
        "--set",
        type=json.loads,
        nargs="+",
        default=[{}],
        help="keys for each DSV run: '{}' '{\"sparsity.dense_finish_steps\": 25}'",
    )
    options = parser.parse_args()
    study = Study(options)
    if not options.kinds:
        study.base()
    for seed in options.seeds:
        for kind in options.kinds:
            study.run_pairs(kind, seed)


if __name__ == "__main__":
    main()
