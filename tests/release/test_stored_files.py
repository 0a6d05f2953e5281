"""What the release stored opens, whole, and goes on."""

import json

import pytest
import torch
from safetensors.torch import load_file

from dsv import SparseAttention, Sparsity
from tests.release.stored import ATTENTION, FILES, GRID, SPARSITY, attention_inputs
from tests.support.programs import read_metrics, wait_until

EXPECTED = json.loads((FILES / "expected.json").read_text())


# The dense run's arithmetic is fixed, but a sparse one may now choose other keys.
@pytest.mark.parametrize(("name", "tolerance"), [("lora", 1e-4), ("run", 1e-2)])
def test_a_run_goes_on_as_it_would_have(name, tolerance, stored, programs):
    history = read_metrics(stored / name)
    programs.dsv("train", f"{name}.yaml", "--out", name, "--steps", len(history) + 3)
    lines = read_metrics(stored / name)
    assert lines[: len(history)] == history
    assert [line["step"] for line in lines] == list(range(1, len(history) + 4))
    assert lines[len(history)]["stage"] == history[-1]["stage"]
    # Later losses follow the learning rate, which need not rise as it did in the release.
    expected = EXPECTED["next_losses"][name][0]
    assert lines[len(history)]["loss"] == pytest.approx(expected, rel=tolerance)


def test_a_run_goes_on_under_another_mesh(stored, programs):
    mesh = [
        "--workers",
        4,
        "--set",
        "parallel.tensor_parallel=2",
        "--set",
        "parallel.weight_shards=2",
    ]
    programs.dsv("train", "lora.yaml", "--out", "lora", "--steps", 7, *mesh)
    expected = EXPECTED["next_losses"]["lora"][0]
    assert read_metrics(stored / "lora")[-1]["loss"] == pytest.approx(expected, rel=1e-4)


def test_a_run_exports_the_same_weights(stored, programs):
    programs.dsv("export", "run", "--out", "again")
    file = "diffusion_pytorch_model.safetensors"
    exports = [load_file(stored / folder / file) for folder in ("again", "base")]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_a_database_keeps_its_jobs_and_they_go_on(stored, programs, start_cluster):
    cluster = start_cluster(0)
    jobs = {job["spec"]["name"]: job["job_id"] for job in EXPECTED["jobs"]}
    assert {job["job_id"] for job in programs.query("list")["jobs"]} == set(jobs.values())
    for before in EXPECTED["jobs"]:
        now = cluster.job(before["job_id"])
        assert now["state"] == before["state"]
        assert now.get("last_step", {}).get("loss") == before.get("last_step", {}).get("loss")
        assert len(now.get("checkpoints", [])) == len(before.get("checkpoints", []))
    assert "step 2/2" in programs.dsv("watch", jobs["succeeded"]).stdout

    cluster.start_worker("new")
    programs.dsv("watch", jobs["queued"])
    folder = stored / "state/runs" / jobs["paused"]
    history = read_metrics(folder)
    programs.dsv("resume", jobs["paused"])
    wait_until(lambda: len(read_metrics(folder)) > len(history), "the paused job's next step")
    programs.dsv("cancel", jobs["paused"], "--wait")
    lines = read_metrics(folder)
    assert lines[: len(history)] == history
    assert lines[len(history)]["step"] == len(history) + 1


def test_a_module_s_state_goes_on():
    state = load_file(FILES / "attention.safetensors")
    attention = SparseAttention(**ATTENTION, sparsity=Sparsity(**SPARSITY))
    attention.load_state_dict(state)
    attention(*attention_inputs(4), GRID)
    assert attention.state_dict()["predictor.weight"].equal(state["predictor.weight"])
    report = attention.step()
    assert report.stage == "sparse"
    assert report.density == pytest.approx(EXPECTED["attention"]["density"], abs=0.02)
    assert attention.state_dict()["steps_done"] == 5
