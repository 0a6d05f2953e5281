"""A coordinator whose database is old, empty or another cluster's."""

import contextlib
import shutil
import signal
import sqlite3

import pytest
from dsv.v1 import job_service_pb2 as api

from tests.support.programs import read_metrics, wait_until
from tests.support.service import checkpoints_in, trainers_of

EVERY_FIVE = {"checkpoint__every_steps": 5}


def kill_all(service):
    for process in (service.coordinator, *service.workers):
        process.kill()


def test_a_restored_job_goes_on_from_its_folders_newest_checkpoint(start_service):
    service = start_service(1)
    job_id = service.run("step_ms=10", steps=150, **EVERY_FIVE)
    service.wait_for_step(job_id, 7)
    run, backup = service.output(job_id), service.back_up()
    wait_until(lambda: len(read_metrics(run)) > 60, "the backup's checkpoints to be removed")
    kill_all(service)
    newest = checkpoints_in(run)[-1]
    service.restore(backup)
    service.start_worker("w0")
    assert service.finish(job_id).training.resumed_step == newest
    assert checkpoints_in(run) == [140, 145, 150]


@pytest.mark.parametrize("state", ["queued", "running"])
def test_a_restored_job_that_has_since_finished_is_left_alone(start_service, state):
    service = start_service(state == "running")
    job_id = service.run("hold=7", **EVERY_FIVE)
    service.wait_for_state(job_id, state)
    run, backup = service.output(job_id), service.back_up()
    service.workers = service.workers or [service.start_worker("w0")]
    service.finish(job_id)

    def files():
        return {path: path.stat().st_mtime_ns for path in run.rglob("*") if path.is_file()}

    before = files()
    service.restore(backup)
    service.wait_for_state(job_id, "succeeded")
    assert files() == before


def test_an_attempt_that_a_backup_never_knew_saves_its_steps(start_service):
    service = start_service(1)
    job_id = service.run("hold=7 until=8")
    service.wait_for_step(job_id, 7)
    backup = service.back_up()
    service.programs.dsv("pause", job_id, "--wait")
    service.client.resume(job_id)
    service.wait_for_step(job_id, 8, attempt=2)
    service.restore(backup)
    service.wait_for(job_id, lambda job: job.attempt == 3, "the next attempt")
    assert service.finish(job_id).training.resumed_step == 8


def test_a_checkpoint_written_during_a_reboot_is_adopted_with_its_history(start_service):
    service = start_service(2)
    job_id = service.run("step_ms=10", ranks=2, steps=150)
    service.wait_for_step(job_id, 5)
    run = service.output(job_id)
    service.coordinator.signal(signal.SIGTERM)
    service.coordinator.finish()
    for worker in service.workers:
        worker.signal(signal.SIGTERM)
    assert [worker.finish() for worker in service.workers] == [0, 0]
    (saved,) = checkpoints_in(run)
    assert len(read_metrics(run)) < saved
    service.start_coordinator()
    service.workers = [service.start_worker(name) for name in ("w0", "w1")]
    assert service.finish(job_id).training.resumed_step == saved


def test_workers_keep_their_ranks_from_a_coordinator_with_the_wrong_database(start_service):
    service = start_service(1)
    job_id = service.run("hold=7")
    service.wait_for_step(job_id, 7)
    ranks = trainers_of(service.workers[0])
    service.coordinator.kill()
    stranger, _ = service.programs.start_daemon(
        *("dsv-coordinator", "--state-dir", "mistyped"),
        *("--listen", service.address, "--http-listen", "127.0.0.1:0"),
    )
    stranger.wait_for_output("belongs to cluster")
    service.workers[0].wait_for_output("--adopt-workers")
    stranger.kill()
    assert trainers_of(service.workers[0]) == ranks
    service.start_coordinator()
    assert service.finish(job_id).attempt == 1


def test_a_run_outlives_the_loss_of_its_database(start_service, tmp_path):
    flags = []
    service = start_service(1, flags)
    run = tmp_path / "run"
    service.wait_for_step(service.run("hold=7", output=run), 7)
    service.coordinator.kill()
    shutil.rmtree(tmp_path / "state")
    flags.append("--adopt-workers")
    service.start_coordinator()
    wait_until(lambda: checkpoints_in(run) == [7], "the rank's checkpoint")
    again = service.run(output=run, checkpoint__resume_from=run)
    assert service.finish(again).training.resumed_step == 7


def test_a_worker_that_said_goodbye_is_gone_not_lost(start_service):
    service = start_service(1)
    service.client.drain("w0")
    service.workers[0].signal(signal.SIGTERM)
    wait_until(lambda: service.worker("w0").state != api.WORKER_STATE_DRAINING, "its end")
    assert service.worker("w0").state == api.WORKER_STATE_GONE
    service.coordinator.kill()
    service.start_coordinator()
    assert service.worker("w0").state == api.WORKER_STATE_GONE


def test_ended_jobs_expire(start_service, tmp_path):
    service = start_service(1, ("--keep-ended-days", 2 / 86400))
    job_id = service.run(output=tmp_path / "run")
    wait_until(lambda: not list(service.client.jobs()), "the job to expire")
    assert len(read_metrics(tmp_path / "run")) == 20
    assert checkpoints_in(tmp_path / "run") == [20]
    with contextlib.closing(sqlite3.connect(tmp_path / "state" / "coordinator.db")) as database:
        query = "SELECT count(*) FROM events WHERE job_id = ?"
        assert database.execute(query, [job_id]).fetchone() == (0,)


def test_a_database_on_a_network_file_system_uses_no_shared_memory(start_service, tmp_path):
    service = start_service(1)
    shared_memory = tmp_path / "state" / "coordinator.db-shm"
    job_id = service.run("hold=7")
    service.wait_for_step(job_id, 7)
    with service.storage.fault("nfs", tmp_path / "state", "coordinator"):
        for _ in range(2):
            service.coordinator.kill()
            shared_memory.unlink(missing_ok=True)
            service.start_coordinator()
            service.finish(job_id)
            assert not shared_memory.exists()
            job_id = service.run("hold=7")
    service.coordinator.kill()
    service.start_coordinator()
    service.finish(job_id)
    assert shared_memory.exists()
