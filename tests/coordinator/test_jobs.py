"""A job's way through the coordinator and its workers when nothing breaks."""

import itertools
import json
import shutil
import subprocess

import pytest
from dsv.v1 import job_service_pb2 as api

from tests.support.programs import read_metrics
from tests.support.service import fake_losses, http_get, trainers_of


def test_a_job_trains_on_two_workers_and_is_rebalanced(start_service):
    service = start_service(2)
    job_id = service.run("hold=30", ranks=2, steps=40, model__heads=4)
    service.wait_for(job_id, lambda _: service.client.sparsity(job_id).layout.version, "a layout")
    job = service.finish(job_id)

    assert sorted(place.worker_id for place in job.placements) == ["w0", "w1"]
    states = [change.state for change in service.events(job_id, "state_change")]
    names = [api.JobState.Name(state) for state, _ in itertools.groupby(states)]
    assert names == [f"JOB_STATE_{name}" for name in ("QUEUED", "STARTING", "RUNNING", "SUCCEEDED")]
    change = service.events(job_id, "layout_change")[0]
    assert change.imbalance_after < 1.1 < 1.5 < change.imbalance_before

    first, *_, last = read_metrics(job.spec.output)
    assert (first["stage"], first["density"], first["layout_version"]) == ("dense", 1, 0)
    assert (last["stage"], last["density"], last["tokens"]) == ("sparse", 0.25, 8192)
    assert last["layout_version"] >= 1
    assert service.client.sparsity(job_id).snapshot.step == 32
    assert service.client.sparsity(job_id, step=21).snapshot.step == 12
    lines = {(line.rank, line.text) for line in service.client.logs(job_id)}
    assert lines == {(0, "rank 0 of 2 on cpu"), (1, "rank 1 of 2 on cpu")}
    assert not any(trainers_of(worker) for worker in service.workers)


def test_layouts_are_planned_for_the_links_that_the_operator_names(start_service):
    flags = []
    service = start_service(2, flags)

    def predicted_seconds():
        job_id = service.run("hold=30", ranks=2, steps=40, model__heads=4)
        service.wait_for(job_id, lambda _: service.client.sparsity(job_id).layout.version, "a plan")
        service.finish(job_id)
        return service.events(job_id, "layout_change")[0].attention_seconds_before

    fast = predicted_seconds()
    service.coordinator.kill()
    flags += ("--intra-node-gbps", 0.2)
    service.start_coordinator()
    assert predicted_seconds() > 1.1 * fast


def test_a_job_submitted_before_any_worker_says_why_it_waits(start_service):
    service = start_service()
    job_id = service.run(ranks=2)
    assert "none is registered" in service.client.get(job_id).state_reason
    service.start_worker("a")
    expected = "needs 2 CPU slots; ready workers offer 1 that suit it"
    service.wait_for(job_id, lambda job: job.state_reason == expected, "the reason")
    service.start_worker("b")
    service.finish(job_id)


def test_only_the_newest_checkpoints_stay(start_service):
    service = start_service(1)
    job_id = service.run(steps=22, checkpoint__every_steps=5, checkpoint__keep=2)
    job = service.finish(job_id)
    assert [checkpoint.step for checkpoint in job.checkpoints] == [20, 22]
    run = service.output(job_id)
    folder = run / "attempts" / "1" / "checkpoints"
    service.coordinator.wait_until(lambda: len(list(folder.iterdir())) == 2, "the removal")
    assert str((run / "checkpoint").readlink()) == "attempts/1/checkpoints/step-00000022"


def test_pause_resume_and_cancel(start_service):
    service = start_service(2)
    job_id = service.run("hold=7", ranks=2)
    service.wait_for_step(job_id, 7)
    service.client.pause(job_id)
    assert service.wait_for_state(job_id, "paused").checkpoints[-1].step == 7

    other = service.run("hold=1", ranks=2)
    service.wait_for_step(other, 1)
    assert "jobs that go before it" in service.client.resume(job_id).state_reason
    service.client.cancel(other)
    service.wait_for_state(other, "cancelled")
    job = service.finish(job_id)
    assert (job.attempt, job.training.resumed_step) == (2, 7)
    assert job.training.calibration.device_name == "measured in attempt 1"


def test_a_backfilled_job_gives_way_to_the_large_one_before_it(start_service):
    service = start_service(1, worker_flags=("--cpu-slots", 2))
    first = service.run("hold=3")
    large = service.run(ranks=2)
    small = service.run("hold=4")
    service.wait_for_step(small, 4)
    service.finish(first)
    service.finish(large)
    assert service.finish(small).training.resumed_step == 4
    assert f"preempted by job {large}" in service.reasons(small)


def test_draining_moves_an_elastic_job_onto_fewer_ranks(start_service):
    service = start_service(2)
    job_id = service.run("hold=5", ranks=2, scheduling__min_ranks=1)
    service.wait_for_step(job_id, 5)
    assert service.client.drain("w0").state == api.WORKER_STATE_DRAINING
    assert [place.worker_id for place in service.finish(job_id).placements] == ["w1"]

    waiting = service.run(ranks=2)
    assert service.client.get(waiting).state == api.JOB_STATE_QUEUED
    service.client.undrain("w0")
    service.finish(waiting)


def test_an_elastic_job_gets_a_new_mesh_with_its_new_ranks(start_service):
    service = start_service(3)
    job_id = service.run("hold=5", ranks=3, scheduling__min_ranks=2, training__batch_size=6)
    service.wait_for_step(job_id, 5)
    before = service.client.get(job_id)
    service.client.drain("w0")
    after = service.finish(job_id)
    assert (before.plan.ranks, before.plan.data_parallel) == (3, 3)
    assert after.plan.ranks == after.plan.data_parallel * after.training.attention.ranks == 2
    assert after.spec == before.spec
    assert not after.spec.parallel.HasField("data_parallel")


def test_a_new_job_can_go_on_in_an_earlier_run(start_service, tmp_path):
    service = start_service(1)
    run = tmp_path / "run"
    service.finish(service.run(steps=5, output=run))
    job_id = service.run(steps=9, output=run, checkpoint__resume_from=run / "checkpoint")
    assert (
        service.finish(job_id).checkpoints[-1].path == f"{run}/attempts/2/checkpoints/step-00000009"
    )


def test_metrics_show_running_jobs_and_forget_ended_ones(start_service):
    service = start_service(1)
    job_id = service.run("hold=5")
    service.wait_for_step(job_id, 5)
    url = f"http://{service.addresses['http']}"
    page = http_get(f"{url}/metrics")
    assert f'dsv_job_step{{job_id="{job_id}"}} 5\n' in page
    assert 'dsv_slots{device="cpu",state="held"} 1\n' in page
    assert "dsv_worker_ranks 1\n" in http_get(f"http://{service.workers[0].http}/metrics")
    assert http_get(f"{url}/readyz") == http_get(f"http://{service.workers[0].http}/readyz")
    service.finish(job_id)
    page = http_get(f"{url}/metrics")
    assert job_id not in page
    assert 'dsv_jobs{state="succeeded"} 1\n' in page


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_both_daemons_metrics(start_service):
    service = start_service(1)
    service.wait_for_step(service.run("hold=5"), 5)
    for address in (service.addresses["http"], service.workers[0].http):
        page = http_get(f"http://{address}/metrics")
        subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)


def test_tensorboard_reads_a_run_that_repeated_steps(start_service):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    service = start_service(1)
    job_id = service.run("fault=exit at=9", steps=12, checkpoint__every_steps=5)
    service.finish(job_id)
    events = EventAccumulator(str(service.output(job_id) / "tensorboard")).Reload()
    losses = events.Scalars("loss/train")
    assert [loss.step for loss in losses] == list(range(1, 13))
    assert [loss.value for loss in losses] == pytest.approx(fake_losses(12), rel=1e-6)


def test_logs_can_be_json(start_service):
    service = start_service(1, ("--log-format", "json"), ("--log-format", "json"))
    service.finish(service.run())
    for process in (service.coordinator, *service.workers):
        assert all(json.loads(line)["message"] for line in process.output.splitlines())
