"""Storage that is away, full, frozen or not shared, and who may use a run's folder."""

import json
import os
import shutil
import signal
import threading

import grpc
import pytest
from dsv.v1 import job_service_pb2 as api

from dsv.client import ServiceError
from tests.support.programs import read_metrics, wait_until
from tests.support.service import checkpoints_in, fake_losses, http_get, trainers_of

EVERY_FIVE = {"checkpoint__every_steps": 5}
NO_RESTARTS = {"scheduling__max_restarts": 0}


@pytest.mark.parametrize(
    ("kind", "error"),
    [
        ("dead", "Transport endpoint is not connected"),
        ("full", "No space left on device"),
        ("read-only", "Read-only file system"),
        ("empty", "not mounted"),
    ],
)
def test_jobs_wait_for_their_storage_and_lose_no_step(start_service, tmp_path, kind, error):
    service = start_service(3)
    shared = tmp_path / "shared"
    running = service.run("hold=7", 2, output=shared / "a", **EVERY_FIVE, **NO_RESTARTS)
    paused = service.run("hold=7", output=shared / "b", **NO_RESTARTS)
    for job_id in (running, paused):
        service.wait_for_step(job_id, 7)
    service.client.pause(paused)
    service.wait_for_state(paused, "paused")

    with service.storage.fault(kind, shared):
        service.release(running)
        (shared.with_suffix(".empty") / "a" / "go").mkdir(parents=True)
        service.client.resume(paused)
        for job_id in (running, paused) if kind != "dead" else (paused,):
            job = service.wait_for_reason(job_id, "waiting for storage")
            assert error in job.storage_trouble or "no longer holds" in job.storage_trouble
        page = http_get(f"http://{service.addresses['http']}/metrics")
        assert "dsv_jobs_waiting_for_storage 0" not in page
    assert service.finish(running).attempt == 1
    assert service.finish(paused).training.resumed_step == 7
    assert not list(shared.with_suffix(".empty").glob("*/attempts"))


def test_a_frozen_folder_holds_up_only_its_own_job(start_service, tmp_path):
    service = start_service(2)
    stuck = service.run("step_ms=20", steps=100, output=tmp_path / "frozen")
    service.wait_for_step(stuck, 2)
    with service.storage.fault("frozen", tmp_path / "frozen", "coordinator"):
        service.finish(service.run())
        service.wait_for(stuck, lambda job: job.last_step.step == 100, "its last step")
        assert len(read_metrics(tmp_path / "frozen")) < 100
    assert service.finish(stuck).attempt == 1


def test_a_slow_folder_drops_no_line(start_service, tmp_path):
    service = start_service(1)
    with service.storage.fault("slow", tmp_path / "run" / "metrics.jsonl"):
        service.finish(service.run(steps=300, output=tmp_path / "run"))


def test_a_worker_without_the_mount_is_refused_and_set_aside(start_service, tmp_path):
    service = start_service(2)
    run = tmp_path / "shared" / "run"
    job_id = service.run("hold=7", output=run, **NO_RESTARTS)
    service.wait_for_step(job_id, 7)
    service.client.pause(job_id)
    service.wait_for_state(job_id, "paused")
    with service.storage.fault("empty", run.parent, "w0"):
        service.client.resume(job_id)
        job = service.finish(job_id)
    assert (job.placements[0].worker_id, job.training.resumed_step) == ("w1", 7)
    assert not any((tmp_path / "shared.empty").iterdir())
    wait_until(lambda: service.worker("w0").state == api.WORKER_STATE_SET_ASIDE, "w0 set aside")
    assert "not mounted there" in service.programs.dsv("workers").stdout
    assert service.client.undrain("w0").state == api.WORKER_STATE_READY


def test_ranks_that_do_not_share_the_folder_take_no_step(start_service, tmp_path):
    service = start_service(2)
    with service.storage.fault("empty", tmp_path / "shared", "w1"):
        job_id = service.run(ranks=2, output=tmp_path / "shared" / "run", **NO_RESTARTS)
        job = service.wait_for_reason(job_id, "waiting for storage: rank 1 on w1")
        assert not job.HasField("training")
    service.finish(job_id)


def test_a_folder_that_is_deleted_is_not_made_again(start_service, tmp_path):
    service = start_service(1)
    job_id = service.run("step_ms=20", steps=10**6, output=tmp_path / "run", **EVERY_FIVE)
    service.wait_for_step(job_id, 7)
    run = tmp_path / "run"
    with service.storage.fault("frozen", run):
        wait_until(lambda: shutil.rmtree(run, True) or not run.exists(), "the removal")
    service.wait_for_reason(job_id, "deleted or moved")
    refusal = service.programs.dsv("pause", job_id, "--wait", code=1).stderr
    assert "stopped without a checkpoint" in refusal
    assert "deleted or moved" in refusal
    service.client.resume(job_id)
    service.wait_for_reason(job_id, "no longer holds this run")
    assert not run.exists()


def test_a_job_never_starts_again_by_itself_beside_damaged_checkpoints(start_service):
    service = start_service(1)
    job_id = service.run("hold=12", **EVERY_FIVE)
    service.wait_for_step(job_id, 12)
    run = service.output(job_id)
    states = {path: path.read_text() for path in run.glob("attempts/1/checkpoints/*/state")}
    for path in states:
        path.write_text("")
    wait_until(lambda: len(read_metrics(run)) == 12, "the history")
    os.kill(trainers_of(service.workers[0])[0], signal.SIGKILL)
    assert "none of the checkpoints" in service.wait_for_state(job_id, "failed").state_reason
    assert len(read_metrics(run)) == 12

    for path, text in states.items():
        path.write_text(text)
    service.programs.dsv("resume", job_id)
    assert service.finish(job_id).training.resumed_step == 10
    (replaced,) = run.glob("attempts/*/replaced.jsonl")
    assert [json.loads(line)["step"] for line in replaced.read_text().splitlines()] == [11, 12]


def test_a_job_whose_checkpoints_were_removed_starts_again_only_when_told(start_service):
    service = start_service(1)
    job_id = service.run("hold=7")
    service.wait_for_step(job_id, 7)
    service.client.pause(job_id)
    shutil.rmtree(service.wait_for_state(job_id, "paused").checkpoints[0].path)
    service.client.resume(job_id)
    assert "have been removed" in service.wait_for_state(job_id, "failed").state_reason
    service.client.resume(job_id)
    assert service.finish(job_id).training.resumed_step == 0


def test_one_folder_is_not_given_out_under_two_names(start_service, tmp_path):
    service = start_service()
    (tmp_path / "runs").mkdir()
    (tmp_path / "link").symlink_to("runs")
    first = service.run(output=tmp_path / "runs" / "a")
    with pytest.raises(ServiceError, match=f"job {first} is using"):
        service.run(output=tmp_path / "link" / "a")


def test_a_checkpoint_is_held_for_the_job_that_resumes_from_it(start_service):
    service = start_service(1)
    source = service.run("hold=6", steps=30, checkpoint__keep=1, **EVERY_FIVE)
    run = service.output(source)
    wait_until((run / "checkpoint").exists, "a checkpoint")
    branch = service.run(checkpoint__resume_from=run / "checkpoint")
    wait_until(lambda: list(run.glob("attempts/1/checkpoints/*.held-by-*")), "the hold")
    service.finish(source)
    assert checkpoints_in(run) == [5, 30]
    assert service.wait_for_state(branch, "succeeded").training.resumed_step == 5
    assert read_metrics(service.output(branch))[-1]["loss"] == fake_losses(20)[-1]
    wait_until(lambda: not list(run.glob("attempts/1/checkpoints/*.held-by-*")), "the release")


def test_pauses_evict_no_milestone(start_service):
    service = start_service(1)
    keys = {"checkpoint__every_steps": 10, "checkpoint__keep": 2}
    job_id = service.run("hold=21 until=24", steps=100, **keys)
    for attempt in (1, 2, 3):
        service.wait_for_step(job_id, 20 + attempt, attempt)
        service.programs.dsv("pause", job_id, "--wait")
        job = service.client.resume(job_id)
    assert [checkpoint.step for checkpoint in job.checkpoints] == [10, 20, 23]
    assert checkpoints_in(service.output(job_id)) == [10, 20, 23]


def test_a_run_that_is_taken_further_keeps_three_and_never_goes_back(start_service, tmp_path):
    service = start_service(1)
    run = tmp_path / "run"
    service.finish(service.run(output=run, **EVERY_FIVE))
    for steps in (40, 60, 80):
        further = service.run(steps=steps, output=run, checkpoint__resume_from=run, **EVERY_FIVE)
        oldest = service.finish(further).checkpoints[0].path
    assert checkpoints_in(run) == [70, 75, 80]
    with pytest.raises(ServiceError, match=r"step 70 of .*, which has reached step 80"):
        service.run(steps=100, output=run, checkpoint__resume_from=oldest)


def test_bad_starts_and_outputs_are_refused_in_a_dry_run(start_service, tmp_path):
    service = start_service(1)
    done = service.finish(service.run()).spec.output
    for keys, message in [
        ({"checkpoint.resume_from": service.data}, "neither a checkpoint nor"),
        ({"checkpoint.resume_from": done, "steps": 20}, "more than the 20"),
        ({"output": "s3://bucket/run"}, "not a URL"),
        ({"output": "$HOME/run"}, r"\$HOME are not expanded"),
    ]:
        with pytest.raises(ServiceError, match=message):
            service.client.submit({"data": service.data, **keys}, validate_only=True)
    refusal = service.programs.dsv("train", service.data, "--out", "s3://bucket/run", code=2)
    assert "not a URL" in refusal.stderr
    assert not (tmp_path / "s3:").exists()


def test_a_job_is_not_queued_after_its_client_has_given_up(start_service):
    service = start_service()
    request = api.CreateJobRequest(spec={"data": str(service.data)})
    with service.storage.fault("frozen", service.data):
        with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
            service.call("CreateJob", request, api.Job, seconds=0.5)
        patient = threading.Thread(target=service.run, args=("patient",))
        patient.start()
    patient.join()
    service.run("later")
    assert [job.spec.name for job in service.client.jobs()] == ["later", "patient"]
