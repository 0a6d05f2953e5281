"""What earlier releases stored opens, whole, and resumes."""

import json
from contextlib import closing

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

from dsv import SparseAttention, Sparsity
from tests.release.stored import ATTENTION, GRID, SPARSITY, attention_inputs
from tests.support.postgres import POSTGRES, Postgres, run_client
from tests.support.programs import read_metrics, wait_until
from tests.support.service import checkpoints_in


# The dense run's arithmetic is fixed, but a sparse one may now choose other keys.
@pytest.mark.parametrize(("name", "tolerance"), [("lora", 1e-4), ("run", 1e-2)])
def test_a_run_resumes_as_it_would_have(name, tolerance, stored, programs, expected):
    history = read_metrics(stored / name)
    data = json.loads((stored / f"{name}.yaml").read_text())["data"]
    done = programs.dsv("train", data, "--out", name, "--steps", len(history) + 3)
    changes = [line for line in done.stdout.splitlines() if line.startswith("Changed")]
    assert changes == [f"Changed steps: {len(history)} -> {len(history) + 3}"]
    lines = read_metrics(stored / name)
    assert lines[: len(history)] == history
    assert [line["step"] for line in lines] == list(range(1, len(history) + 4))
    assert lines[len(history)]["stage"] == history[-1]["stage"]
    # Later losses follow the learning rate, which need not rise as it did in the release.
    loss = expected["next_losses"][name][0]
    assert lines[len(history)]["loss"] == pytest.approx(loss, rel=tolerance)


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_run_keeps_the_settings_that_a_rerun_leaves_out(stored, programs):
    programs.dsv("train", "clips", "--out", "lora", "--steps", 9)
    job = json.loads((stored / "lora/checkpoint/state.json").read_text())["job"]
    assert (job["lora"]["rank"], job["training"]["timestep_shift"]) == (2, 1)
    assert job["optimizer"]["learning_rate"] == 0.01
    assert checkpoints_in(stored / "lora") == [3, 6, 9]


def test_a_run_resumes_under_another_mesh(stored, programs, expected):
    mesh = [
        "--workers",
        4,
        "--set",
        "parallel.tensor_parallel=2",
        "--set",
        "parallel.weight_shards=2",
    ]
    programs.dsv("train", "lora.yaml", "--out", "lora", "--steps", 7, *mesh)
    loss = expected["next_losses"]["lora"][0]
    assert read_metrics(stored / "lora")[-1]["loss"] == pytest.approx(loss, rel=1e-4)


def test_a_run_exports_the_same_weights(stored, programs):
    programs.dsv("export", "run", "--out", "again")
    file = "diffusion_pytorch_model.safetensors"
    exports = [load_file(stored / folder / file) for folder in ("again", "base")]
    torch.testing.assert_close(*exports, rtol=0, atol=0)


def test_sqlite_keeps_its_jobs_and_they_resume(stored, start_cluster, expected):
    assert_jobs_resume(start_cluster(0), stored, expected)


@pytest.mark.skipif(POSTGRES is None, reason="needs `scripts/setup test`")
@pytest.mark.parametrize("release", ["0.2.0"])
def test_postgresql_keeps_its_jobs_and_they_resume(stored, start_cluster, expected):
    (stored / "state/coordinator.db").unlink()
    with closing(Postgres()) as postgres:
        url = postgres.new_database()
        run_client("psql", url, "--set=ON_ERROR_STOP=1", stdin=(stored / "state.sql").read_text())
        assert_jobs_resume(
            start_cluster(0, coordinator_flags=("--database", url)), stored, expected
        )


def assert_jobs_resume(cluster, stored, expected):
    programs = cluster.programs
    jobs = {job["spec"]["name"]: job["job_id"] for job in expected["jobs"]}
    assert {job["job_id"] for job in programs.query("list")["jobs"]} == set(jobs.values())
    for before in expected["jobs"]:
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


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_module_s_state_resumes(release, stored, expected, in_place, tmp_path):
    state = load_file(stored / "attention.safetensors")
    rule = {"tolerance": 0.1} if release == "0.2.0" else {}  # That release's default.
    attention = SparseAttention(**ATTENTION, sparsity=Sparsity(**SPARSITY[release], **rule))
    if in_place:
        dcp.save({"attention": state}, checkpoint_id=tmp_path)
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load({"attention": attention}, checkpoint_id=tmp_path, planner=planner)
    else:
        attention.load_state_dict(state)
    attention(*attention_inputs(4), GRID)
    assert attention.state_dict()["predictor.weight"].equal(state["predictor.weight"])
    report = attention.step()
    assert report.stage == "sparse"
    assert report.density == pytest.approx(expected["attention"]["density"], abs=0.02)
    assert attention.state_dict()["steps_done"] == 5


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_state_from_before_the_default_changed_says_so_once(release, stored, recwarn):
    attention = SparseAttention(**ATTENTION, sparsity=Sparsity(**SPARSITY[release]))
    attention.load_state_dict(load_file(stored / "attention.safetensors"))
    for step in (4, 5):
        attention(*attention_inputs(step), GRID)
        attention.step()
    assert sum("earlier default" in str(warning.message) for warning in recwarn) == 1


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_module_s_state_resumes_under_today_s_default_rule(release, stored):
    state = load_file(stored / "attention.safetensors")
    # The changelog says to name the tolerance that used to be the default.
    attention = SparseAttention(**ATTENTION, sparsity=Sparsity(tolerance=0.1, **SPARSITY[release]))
    attention.load_state_dict(state)
    assert attention.state_dict()["predictor.weight"].equal(state["predictor.weight"])
    attention(*attention_inputs(4), GRID)
    assert attention.step().stage == "sparse"
