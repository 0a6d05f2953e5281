"""Do weights trained with DSV, and then run dense, match weights trained dense?

A base model trains dense on one set of clips. On another set, each seed then trains from scratch,
tunes every weight of the base, and tunes a LoRA: once dense, and once with DSV's defaults, on the
same clips, noise and learning rates. paired.py then compares the two kinds of attention on equal
weights. Results are kept in OUT/results.json after each run, so the same command goes on after a
stop. docs/quality.md prepares the data, and quality_report.py draws the results.

    PYTHONPATH=build/lib/dsv/python python -m benchmarks.quality BASE_DATA DATA --out build/quality
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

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
        self._out: Path = options.out.absolute()
        self._out.mkdir(parents=True, exist_ok=True)
        for data in (options.base_data, options.data):
            check_split(json.loads((data / "manifest.json").read_text())["clips"])
        names = (
            "base_data",
            "data",
            "base_steps",
            "steps",
            "tuning_steps",
            "device",
            "model",
            "set",
        )
        settings = {name: str(getattr(options, name)) for name in names}
        self._file = self._out / "results.json"
        self.results: Json = {"settings": settings, "runs": {}, "paired": {}}
        if self._file.exists():
            self.results = json.loads(self._file.read_text())
        if self.results["settings"] != settings:
            sys.exit(f"{self._file} has other settings: {self.results['settings']}")

    def run_seed(self, seed: int) -> None:
        options = self._options
        model = {f"model.{key}": value for key, value in options.model.items()}
        common = {"data": str(options.data.absolute()), "seed": seed}
        for kind in options.kinds:
            if kind == "scratch":
                keys = common | model | {"steps": options.steps}
            else:
                base = {"data": str(options.base_data.absolute()), "steps": options.base_steps}
                weights = self._train("base", model | DENSE | base)
                tuning = {"model.pretrained": str(weights), "steps": options.tuning_steps}
                keys = common | tuning | TUNINGS[kind]
            dense = self._train(f"{kind}-{seed}-dense", keys | DENSE)
            sparse = self._train(f"{kind}-{seed}-dsv", keys | options.set)
            if kind == "full" and str(seed) not in self.results["paired"]:
                figures, frames = paired.compare(dense, sparse, options.data, options.device, seed)
                save_file(frames, self._out / f"samples-{seed}.safetensors")
                self.results["paired"][str(seed)] = figures
                self._save()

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
    """A job that ends dense also validates dense, so its last validation is its export's."""

    def seconds(steps: list[Json]) -> float:
        return float(sum(step["step_seconds"] for step in steps))

    checked = [step for step in sparse if "attention_error" in step]
    settled = checked[len(checked) // 2 :] or [{"density": 1, "attention_error": 0}]
    cosines = [
        step["check_cosine"] for step in sparse if "check_cosine" in step and step["density"] < 1
    ]
    return {
        "cosine": statistics.fmean(cosines or [1]),
        "checking": sum(step.get("check_seconds", 0) for step in sparse) / seconds(sparse),
        "dense_loss": dense[-1]["validation_loss"],
        "over_dense": sparse[-1]["validation_loss"] / dense[-1]["validation_loss"] - 1,
        "speedup": seconds(dense) / seconds(sparse),
        "density": statistics.fmean(step["density"] for step in settled),
        "error": statistics.fmean(step["attention_error"] for step in settled),
    }


def print_tables(results: Json, kinds: list[str], seeds: list[int]) -> None:
    print("kind    seed  dense loss  DSV over it  speed-up  density  error  cosine  checking")
    for kind in kinds:
        runs = results["runs"]
        rows = {
            str(seed): summarise(runs[f"{kind}-{seed}-dense"], runs[f"{kind}-{seed}-dsv"])
            for seed in seeds
        }
        rows["mean"] = {
            name: statistics.fmean(row[name] for row in rows.values())
            for name in rows[str(seeds[0])]
        }
        for seed, row in rows.items():
            print(
                f"{kind:8}{seed:>4}{row['dense_loss']:>12.5f}{row['over_dense']:>+13.2%}"
                f"{row['speedup']:>10.2f}{row['density']:>9.3f}{row['error']:>7.3f}"
                f"{row['cosine']:>8.4f}{row['checking']:>10.1%}"
            )
    for seed, variants in results["paired"].items():
        for variant, figures in variants.items():
            print(
                f"seed {seed} {variant:12}",
                *(f"{name} {value:.4f}" for name, value in figures.items()),
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("base_data", type=Path, help="a prepared folder")
    add("data", type=Path, help="a prepared folder of other clips")
    add("--out", type=Path, required=True)
    add("--seeds", type=int, nargs="+", default=[0, 1, 2])
    add("--kinds", choices=KINDS, nargs="+", default=list(KINDS))
    add("--base-steps", type=int, default=1500)
    add("--steps", type=int, default=800, help="from scratch")
    add("--tuning-steps", type=int, default=250)
    add("--device", default="cuda:0")
    add("--threads", type=int, default=4)
    add("--model", type=json.loads, default={"preset": "small"}, help="the job's `model`, as JSON")
    add("--set", type=json.loads, default={}, help='keys for DSV: {"sparsity.tolerance": 0.05}')
    options = parser.parse_args()
    study = Study(options)
    for seed in options.seeds:
        study.run_seed(seed)
    print_tables(study.results, options.kinds, options.seeds)


if __name__ == "__main__":
    main()
