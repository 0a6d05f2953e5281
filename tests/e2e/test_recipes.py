"""Recipes run on the service as any job does."""

import json
import re
import shlex

import pytest

from dsv.prepare.__main__ import main as prepare
from tests.support.programs import ROOT, read_metrics, wait_until
from tests.support.tiny_models import tiny_pipeline
from tests.support.videos import read_video, sliding_frames, write_video

MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
SMALLER = {
    "--frames 81 --size 832x480 --steps 1000 --set training.batch_size=8": (
        "--frames 5 --size 32x32 --steps 2 --device cpu --set distill.critic_updates=1"
    ),
    "num_frames=81": "num_frames=5, height=32, width=32",
    '"cuda"': '"cpu"',
}


@pytest.fixture
def clips_and_model(tmp_path):
    # A folder comes before the hub's model of the same name.
    tiny_pipeline("wan-t2v").save_pretrained(tmp_path / MODEL)
    for index in range(3):
        name = f"clips/{'train' if index else 'validation'}/{index}"
        write_video(tmp_path / f"{name}.mp4", sliding_frames(5, seed=index), 16)
        (tmp_path / f"{name}.txt").write_text(f"A grey cat, take {'abc'[index]}.")
    (tmp_path / "prompts.txt").write_text("".join(f"A grey cat, take {c}.\n" for c in "abcd"))


@pytest.mark.usefixtures("clips_and_model")
def test_the_guide_leads_from_prompts_to_a_student_in_diffusers(programs, tmp_path, monkeypatch):
    guide = (ROOT / "docs/guides/distil-a-model.md").read_text().replace("\\\n", "")
    for written, smaller in SMALLER.items():
        assert guide.count(written) == 1
        guide = guide.replace(written, smaller)
    lines = "".join(re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)).splitlines()
    printed = "".join(programs.dsv(*shlex.split(line)[1:]).stdout for line in lines)

    assert "LoRA of rank 32; recipe distill" in printed
    assert "warning: every head stays dense" in printed
    first, last = read_metrics(tmp_path / "run")
    assert {"student_loss", "critic_loss", "held_out_loss"} <= last["metrics"].keys()
    assert last["loss"] == last["metrics"]["critic_loss"]
    assert (first["stage"], last["step"]) == ("dense", 2)
    samples = sorted(path.name for path in tmp_path.glob("run/attempts/*/samples/*.mp4"))
    assert samples == ["step-00000000-0.mp4", "step-00000002-0.mp4"]
    assert all(name in printed for name in samples)
    assert len(read_video(tmp_path / "bird.mp4")) == 5
    monkeypatch.chdir(tmp_path)
    exec(re.search(r"```python\n(.*?)```", guide, re.DOTALL)[1], names := {})
    assert names["video"].shape == (5, 32, 32, 3)

    again = ["train", "prompts.txt", "--out", "run", "--steps", 3]
    refusal = programs.dsv(*again, "--recipe", "tune", code=2).stderr
    assert "recipe is 'distill', not 'tune'" in refusal
    refusal = programs.dsv(*again, "--set", "samples.guidance=3", code=2).stderr
    assert "the recipe distill cannot honour samples.guidance" in refusal
    flags = ["--model", MODEL, "--recipe=distill", "--set=distill.student=run"]
    refusal = programs.dsv("train", "clips", *flags, "--set=causal.window_frames=2", code=2).stderr
    assert "causal is given, but distill.student is not a causal run" in refusal
    refusal = programs.dsv("sample", "run", "--out=a.mp4", "--low-noise-guidance=2", code=2).stderr
    assert "does not take --low-noise-guidance=2 for a run of a recipe" in refusal

    for arguments, message in (
        (["prompts.txt"], "is a list of prompts, but this job needs clips"),
        (["run/data"], "holds only prompts, but this job needs clips"),
        (["run/data", "--recipe=causal"], "holds only prompts, but this job needs clips"),
        (["clips", "--recipe=distill", "--set=lora.layers=[mpl]"], "lora.layers has 'mpl'"),
    ):
        flags = ["--model", MODEL, "--out=refused", "--device=cpu"]
        assert message in programs.dsv("train", *arguments, *flags, code=2).stderr
    assert not (tmp_path / "refused/data").exists()


@pytest.mark.usefixtures("clips_and_model")
def test_a_cluster_that_allows_no_programs_runs_pauses_and_refuses_a_recipe(
    programs, start_cluster, tmp_path
):
    flags = ["--model", str(tmp_path / MODEL), "--frames", "5", "--size", "64x64"]
    assert prepare([str(tmp_path / "clips"), "--out", str(tmp_path / "data"), *flags]) == 0
    job = {"recipe": "tune", "data": "data", "model.pretrained": MODEL, "output": "run"}
    job |= {"steps": 100000, "parallel.ranks": 2, "validation.every_steps": 2}
    job["sparsity"] = {"max_dense_steps": 2, "dense_above": 1, "density": 0.5}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    cluster = start_cluster(2)
    first = cluster.submit("job.yaml")
    wait_until(lambda: cluster.step(first) >= 4 or "end_time" in cluster.job(first), "four steps")
    assert programs.query("sparsity", first)["snapshot"]["stage"] == "STAGE_SPARSE"
    programs.dsv("cancel", first, "--wait")
    reached = int(cluster.job(first)["checkpoints"][-1]["step"])
    assert "initial_validation_loss" in read_metrics(tmp_path / "run")[0]
    assert (tmp_path / "run/best/pytorch_lora_weights.safetensors").exists()

    # The run passes over its newest checkpoint, which is damaged, for the one before it.
    (tmp_path / "run/checkpoint/attention.safetensors").write_bytes(b"")
    resume = ["job.yaml", "--set=checkpoint.resume_from=run", "--set=parallel.ranks=1"]
    printed = programs.dsv("submit", *resume, "--steps", reached + 1, "--watch").stdout
    assert "attention.safetensors is missing or has changed; the run resumes from step" in printed
    assert f"Changed steps: 100000 -> {reached + 1}" in printed
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [*range(1, reached + 2)]

    refused = cluster.submit(*resume, "--set=training.stream_blocks=3")
    wait_until(lambda: "end_time" in cluster.job(refused), "the job's end")
    ended = cluster.job(refused)
    assert (ended["state"], ended["attempt"]) == ("JOB_STATE_FAILED", 1)
    assert "training.stream_blocks is 3; allowed: at most the 2" in ended["state_reason"]


@pytest.mark.usefixtures("clips_and_model")
def test_a_trial_measures_a_students_gradient_while_the_critic_is_the_teacher(programs):
    command = f"trial prompts.txt --model {MODEL} --recipe distill --device cpu --frames 5"
    command += " --size 160x160 --set distill.critic_updates=1 --set distill.student_steps=1"
    figures = programs.query(*command.split(), "--set", "sparsity.dense_above=1")
    assert figures["density"] < 1
    assert 0.9 < figures["gradient_cosine"] < 1
    assert figures["forward_difference"] is None
