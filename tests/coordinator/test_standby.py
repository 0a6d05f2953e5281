"""Two coordinators on a real PostgreSQL. DSV_FAILOVERS=50 runs the long form."""

import os
import signal
import statistics
import threading
import time

import pytest

from dsv.client import ServiceError
from tests.support.programs import read_metrics, wait_until
from tests.support.service import fake_losses, trainers_of


def test_the_standby_takes_over_from_a_leader_that_is_killed_or_frozen(start_service, postgres):
    service = start_service(0, database=postgres.new_database())
    workers = [service.start_worker(f"w{i}", "--address", f"127.0.0.{i + 1}") for i in range(4)]
    keys = {"scheduling__priority": 1, "checkpoint__every_steps": 50}
    long = service.run("step_ms=20 exclusive=1", ranks=2, steps=10**6, **keys)
    service.wait_for_step(long, 1)
    ranks = [trainers_of(worker) for worker in workers[:2]]
    watcher = service.programs.start("dsv", "watch", long)
    acknowledged, stop = [], threading.Event()

    def keep_submitting():
        while not stop.wait(0.5):
            acknowledged.append(service.run("exclusive=1", steps=5))

    submitter = threading.Thread(target=keep_submitting)
    submitter.start()
    seconds = {"killed": [], "frozen": []}
    try:
        for turn in range(int(os.environ.get("DSV_FAILOVERS", "2"))):
            kind = "frozen" if turn % 2 else "killed"
            leader, start = service.coordinator, time.monotonic()
            leader.signal(signal.SIGSTOP) if kind == "frozen" else leader.kill()
            acknowledged.append(service.run("exclusive=1", steps=5))
            seconds[kind].append(time.monotonic() - start)
            assert service.programs.query("get", acknowledged[0])["job_id"] == acknowledged[0]
            service.wait_for_step(long, service.client.get(long).last_step.step + 5)
            if kind == "frozen":
                leader.signal(signal.SIGCONT)
            service.start_coordinator()
            wait_until(lambda old=leader: service.coordinator is not old, "it to stand by")
        assert submitter.is_alive()
    finally:
        stop.set()
        submitter.join()

    assert [trainers_of(worker) for worker in workers[:2]] == ranks
    assert watcher.popen.poll() is None, watcher.output
    service.programs.dsv("pause", long, "--wait")
    job = service.client.get(long)
    losses = [line["loss"] for line in read_metrics(job.spec.output)]
    assert (job.attempt, losses) == (1, fake_losses(job.checkpoints[-1].step))
    service.client.cancel(long)
    assert watcher.finish() == 1
    for job_id in acknowledged:
        service.finish(job_id)
    assert len(list(service.client.jobs())) == len(set(acknowledged)) + 1
    assert not (service.data / "overlaps").exists(), "two ranks shared a slot"
    for kind, taken in seconds.items():
        print(f"{kind}: median {statistics.median(taken):.1f} s, slowest {max(taken):.1f} s")
    print(f"{len(acknowledged)} jobs; {len(losses)} steps in one attempt")


def test_both_outlast_a_restart_of_the_database(start_service, postgres):
    service = start_service(1, database=postgres.new_database())
    job_id = service.run("hold=7")
    service.wait_for_step(job_id, 7)
    postgres.stop()
    for process in service.pair:
        process.wait_for_output("waiting for the database")
    postgres.start()
    assert service.finish(job_id).attempt == 1
    with pytest.raises(ServiceError, match="NOT_FOUND"):
        service.client.cancel("a\0'; DROP TABLE jobs")
    assert [line.text for line in service.client.logs(job_id)] == ["rank 0 of 1 on cpu"]


def test_an_sqlite_state_moves_over_while_a_job_runs(start_service, postgres, tmp_path):
    flags = []
    service = start_service(1, flags)
    done = service.finish(service.run()).job_id
    running = service.run("hold=7")
    service.wait_for_step(running, 7)
    before = list(service.client.jobs()), list(service.client.watch(done))
    sparsity = service.client.sparsity(done)

    url = postgres.new_database()
    move = ("dsv-coordinator", "--state-dir", "state", "--database", url, "--move-state")
    assert service.programs.start(*move).finish() == 1, "its coordinator still runs"
    service.coordinator.kill()
    assert service.programs.start(*move).finish() == 0
    assert (tmp_path / "state" / "coordinator.db.moved").exists()
    flags += ("--database", url)
    service.start_coordinator()
    assert (list(service.client.jobs()), list(service.client.watch(done))) == before
    assert service.client.sparsity(done) == sparsity
    assert service.finish(running).attempt == 1


def test_a_bad_url_is_refused_without_showing_its_password(programs):
    url = "postgresql://dsv:hunter2%zz@/dsv"
    process = programs.start("dsv-coordinator", "--database", url, "--runs-dir", "runs")
    assert process.finish() == 2
    assert "hunter2" not in process.output
