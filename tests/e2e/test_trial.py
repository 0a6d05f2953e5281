"""`dsv trial`, and the commands of the guides that explain its figures."""

import json
import re
import shlex

import pytest

from dsv.datasets.dataset import Hints
from dsv.datasets.layouts import read_dataset
from dsv.errors import UsageError
from dsv.trials import __main__ as trial
from dsv.trials import forward_check
from dsv.trials.figures import Step, run_seconds, summarise
from dsv.trials.jobs import TrialRun
from reference.trainer import write_random_data
from tests.python.attention import local_wan
from tests.support.programs import BIN, ROOT
from tests.support.tiny_models import tiny_pipeline
from tests.support.videos import read_video, sliding_frames, write_video

MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
# On clips this small, sparse attention does not pay unless it is forced.
SMALL = "--device cpu --set samples.denoising_steps=2 --set sparsity.dense_above=1"


def commands_of(guide):
    text = (ROOT / "docs/guides" / guide).read_text()
    return "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()


@pytest.fixture
def clips(tmp_path):
    for index in range(3):
        write_video(tmp_path / f"clips/{index}.mp4", sliding_frames(17 + index), 16)
        (tmp_path / f"clips/{index}.txt").write_text(f"A grey cat, take {index}.")


@pytest.mark.usefixtures("clips")
def test_the_guides_trial_measures_three_targets_and_trains_nothing(programs, tmp_path):
    tiny_pipeline("wan-t2v").save_pretrained(tmp_path / MODEL)
    [command] = commands_of("try-it.md")
    arguments = shlex.split(f"{command} {SMALL} --frames 17 --size 128x128 --json")[1:]
    figures = json.loads(programs.dsv(*arguments).stdout)

    default = figures["settings"][0]
    assert figures["steps"] == 2000
    assert figures["speedup"] == figures["dense_step_seconds"] / default["step_seconds"]
    assert [row["target_cosine"] for row in figures["settings"]] == [0.97, 0.99, 0.9]
    assert figures["density"] < 1
    assert 0.97 < figures["gradient_cosine"] <= 1
    assert figures["forward_difference"] < 1e-3
    folder = tmp_path / "trial"
    assert {path.name for path in folder.iterdir()} == {"trial.html", "dense.mp4", "sparse.mp4"}
    assert len(read_video(folder / "sparse.mp4")) == 17
    assert (folder / "trial.html").read_text().count("<video") == 2


@pytest.mark.usefixtures("clips")
@pytest.mark.parametrize("kind", ["wan-a14b-i2v", "hunyuan-i2v"])
def test_the_forward_check_passes_and_can_fail(kind, tmp_path, monkeypatch):
    tiny_pipeline(kind).save_pretrained(tmp_path / "model")
    arguments = [str(tmp_path / "clips"), "--model", str(tmp_path / "model")]
    arguments += shlex.split(f"{SMALL} --frames 5 --size 32x32 --set wandb.project=cats")
    monkeypatch.setenv("WANDB_MODE", "offline")
    run = TrialRun(str(BIN / "dsv"), arguments, tmp_path / "run")
    assert len(run.train_until(1, {})) == 1
    assert not run.state()["job"].get("wandb"), "a trial is not a run to be logged"
    assert forward_check.check_forward_pass(run, "cpu").passed is True
    monkeypatch.setattr(forward_check, "SIGMAS", (1, 0.45, 0))
    assert forward_check.check_forward_pass(run, "cpu").passed is False


def test_a_trial_measures_two_sizes_of_clip_even_if_it_cannot_sample(programs, tmp_path):
    local_wan.make_model().save_pretrained(tmp_path / "model")
    write_random_data(tmp_path / "data", [(4, 8, 8), (1, 4, 4)], text_dim=8)
    arguments = f"trial data --set model.pretrained=model {SMALL} --set sparsity.density=0.3"
    figures = programs.query(*arguments.split())
    assert figures["sample_psnr"] is None
    assert 0.5 < figures["density"] < 0.8, "half of the clips are too small to be sparse"
    assert figures["forward_difference"] < 1e-3
    assert "There are no samples" in (tmp_path / "trial/trial.html").read_text()


@pytest.mark.parametrize(("period", "warm_up", "cold"), [(2, 48, []), (10, 26, ["high"])])
def test_each_expert_is_measured_after_its_own_warm_up(period, warm_up, cold, tmp_path):
    experts = ["low" if step % period else "high" for step in range(1, 100)]

    class ScriptedRun(TrialRun):
        def state(self):
            return {"experts": [{"name": "high"}, {"name": "low"}]}

        def train_until(self, steps, _keys):
            self.folder.mkdir(exist_ok=True)
            return [
                {"expert": expert, "step_seconds": step, "tokens": 9}
                | {"density": 0.1 if experts[:step].count(expert) > 20 else 1}
                for step, expert in enumerate(experts[:steps], 1)
            ]

    run = ScriptedRun("dsv", [], tmp_path / "run")
    run.warm_up()
    measured = run.measure({})
    assert len(measured) >= 6
    assert {step.density for step in measured} == {0.1}
    assert (measured[0].seconds, run.cold_experts()) == (warm_up + 2, cold)


@pytest.mark.usefixtures("clips")
def test_an_interrupted_trials_sample_is_not_taken_for_training_data(tmp_path):
    class InterruptedRun(TrialRun):
        def sample(self, out, *_options):
            write_video(out, sliding_frames(5), 16)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        trial._samples(InterruptedRun("dsv", [], tmp_path / "run"), tmp_path / "clips", "cpu")
    sources = read_dataset(tmp_path / "clips", Hints()).sources
    assert [source.name for source in sources] == ["0.mp4", "1.mp4", "2.mp4"]


def test_a_wrong_call_is_refused_with_its_cause(programs):
    result = programs.dsv("trial", "missing", "--device", "cpu", code=2)
    assert "missing" in result.stderr
    assert "Traceback" not in result.stderr
    with pytest.raises(SystemExit):
        trial.main(["--program=dsv", "clips", "--attention", "dense"])


@pytest.mark.parametrize(
    ("text", "options", "steps"),
    [
        ("steps: 300", "", 300),
        ("steps: 300", "--set steps=2e3", 2000),
        ("steps: 300", "--set=steps=", 1000),
        ("steps: 300", "--set epochs=2", None),
        ("epochs: 2", "", None),
    ],
)
def test_the_estimate_is_for_the_jobs_own_length(text, options, steps, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    arguments = [str(tmp_path / "job.yaml"), "--set", f"data={tmp_path}", *options.split()]
    job = trial._planned_job(str(BIN / "dsv"), arguments, tmp_path / "trial")
    assert job.get("steps") == (steps and str(steps))
    assert [path.name for path in tmp_path.iterdir()] == ["job.yaml"]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("data: .\ncheckpoint: {resume_from: run}", "", "cannot resume"),
        ("data: .", "--set checkpoint.resume_from=run", "cannot resume"),
        ("program: {command: [python, train.py]}", "", "call dsv.trial"),
        ("", "--out job.yaml", "must be a folder"),
    ],
)
def test_what_cannot_be_tried_is_refused_at_once(text, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        trial.main([f"--program={BIN}/dsv", "job.yaml", *options.split()])
    assert not (tmp_path / "trial").exists()


def test_every_size_of_clip_counts_and_a_run_counts_its_dense_stages():
    # Half of the steps are images, which gain nothing. One timing of each kind is an outlier.
    images = [Step(seconds, 1, tokens=10) for seconds in (0.5, 0.5, 9)]
    dense = [Step(seconds, 1, tokens=100) for seconds in (7.5, 30, 7.5)] + images
    sparse = [Step(1.5, 0.1, 0.98, target=0.97, tokens=100)] * 3 + images
    report = summarise(100, dense, {"default": sparse}, {})
    assert (report.speedup, report.gradient_cosine) == pytest.approx((4, 0.99))
    # It has 12 dense steps and 88 sparse ones, of which the last 10 have a dense forward pass.
    # There are two checks in the warm-up, and one after it.
    assert report.settings[0].run_seconds == pytest.approx(12 * 4 + 88 + 10 * 4 * 2 / 7 + 2 + 4)
    lucky = summarise(100, dense, {"default": [Step(3, 1, tokens=100)]}, {})
    assert lucky.speedup == 1, "steps that ran dense gain nothing, whatever their timings"


@pytest.mark.parametrize(
    ("sparsity", "extra_seconds"),
    [
        ({"inference": "INFERENCE_SPARSE"}, -10 * 2),
        ({"exact_forward": True}, -10 * 2),
        ({"dense_finish_steps": "10"}, 10 * 4),
        ({"min_dense_steps": "32"}, 20 * 6),
        ({"ramp_steps": 20}, 10 * 6),
        ({"check_every_steps": "8"}, 10 * 7),
        ({"check_every_steps": 0}, -7 - 2),
    ],
)
def test_the_estimate_follows_the_jobs_own_schedule(sparsity, extra_seconds):
    usual, changed = (run_seconds(100, 7, 1, keys, holds_cosine=True) for keys in ({}, sparsity))
    assert changed - usual == pytest.approx(extra_seconds)


@pytest.mark.usefixtures("clips")
def test_the_guide_to_a_runs_figures(programs):
    sizes = "--steps 12 --frames 16 --size 32x32 --set model.blocks=1"
    printed = ""
    for command in commands_of("read-the-figures.md"):
        program, *arguments = shlex.split(command.replace("--steps 200", f"{sizes} {SMALL}"))
        if program == "grep":
            printed += (programs.folder / arguments[1]).read_text()
            assert arguments[0] in printed
        else:
            printed += programs.dsv(*arguments).stdout
    for figure in ("loss", "density", "error", "cosine"):
        assert re.search(rf"^step .* {figure} \d", printed, re.MULTILINE)
    assert re.search(r"^Gradient +cosine .* least", printed, re.MULTILINE)
