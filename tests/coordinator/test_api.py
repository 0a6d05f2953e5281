"""The job API's conventions, refusals and limits."""

import contextlib
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from dsv.v1 import job_service_pb2 as api
from grpc import StatusCode

from dsv.client import ServiceError
from tests.support.programs import wait_until
from tests.support.service import write_fake_data


@contextlib.contextmanager
def refused(code, message):
    with pytest.raises(ServiceError, match=message) as caught:
        yield
    assert caught.value.code == code


def test_a_request_id_makes_one_job_however_often_it_is_sent(start_service):
    service = start_service()

    def submit(_):
        return service.client.submit({"data": service.data}, request_id="'; --").job_id

    with ThreadPoolExecutor(8) as pool:
        ids = set(pool.map(submit, range(16)))
    service.coordinator.kill()
    service.start_coordinator()
    (service.data / "manifest.json").unlink()
    assert ids == {submit(0)} == {job.job_id for job in service.client.jobs()}


def test_validate_only_fills_defaults_and_queues_nothing(start_service, tmp_path):
    service = start_service()
    spec = {"data": service.data, "output": tmp_path / "run"}
    assert service.client.submit(spec, validate_only=True).spec.steps == 1000
    assert not list(service.client.jobs())
    assert not (tmp_path / "run").exists()


def test_bad_jobs_are_refused_before_anything_starts(start_service, tmp_path):
    service = start_service(1)
    with refused(StatusCode.INVALID_ARGUMENT, "steps is .*0.*; allowed"):
        service.run(steps=0)
    with refused(StatusCode.INVALID_ARGUMENT, "data is .* has no manifest.json"):
        service.run(data=tmp_path)
    with refused(StatusCode.INVALID_ARGUMENT, "output is .*cannot write in"):
        service.run(output=service.data / "a" / "run")
    with refused(StatusCode.INVALID_ARGUMENT, "checkpoint.resume_from is .*No such file"):
        service.run(checkpoint__resume_from=tmp_path / "missing")
    with refused(StatusCode.INVALID_ARGUMENT, "the spec is .* bytes; allowed: at most 65536"):
        service.run(samples__prompts=["x" * 2000] * 50)
    with refused(StatusCode.FAILED_PRECONDITION, "GiB"):
        huge = write_fake_data(tmp_path / "huge", (3, 4096, 2048, 2048))
        service.run(data=huge, model__preset="dsv-30b")
    with pytest.raises(grpc.RpcError, match="data is 'clips'; allowed: an absolute path"):
        service.call("CreateJob", api.CreateJobRequest(spec={"data": "clips"}), api.Job)
    (service.data / "a").unlink()
    with refused(StatusCode.INVALID_ARGUMENT, "data is .*cannot read .*/a"):
        service.run()
    assert not list(service.client.jobs())


def test_no_job_writes_over_another(start_service, tmp_path):
    service = start_service(1)
    run = tmp_path / "run"
    failed = service.run("fault=fatal at=3", output=run)
    service.wait_for_state(failed, "failed")
    second = service.run("hold=1", output=run)  # The first left no checkpoint to lose.
    with refused(StatusCode.ALREADY_EXISTS, f"which job {second} is using"):
        service.run(output=f"{run}/../run/")
    service.finish(second)
    with refused(StatusCode.ALREADY_EXISTS, "holds an earlier run"):
        service.run(output=run)


def test_verbs_check_the_state(start_service):
    service = start_service()
    client, job_id = service.client, service.run()
    with refused(StatusCode.FAILED_PRECONDITION, "is queued; cancel it first"):
        client.delete(job_id)
    assert client.pause(job_id).state == client.pause(job_id).state == api.JOB_STATE_PAUSED
    assert client.cancel(job_id).state == client.cancel(job_id).state == api.JOB_STATE_CANCELLED
    with refused(StatusCode.FAILED_PRECONDITION, "has ended: cancelled"):
        client.resume(job_id)
    client.delete(job_id)
    for verb in (client.get, client.cancel, client.delete, client.sparsity, client.wait):
        with refused(StatusCode.NOT_FOUND, f"there is no job '{job_id}'"):
            verb(job_id)


def test_pages_hold_still_while_jobs_are_added(start_service):
    service = start_service()
    ids = [service.run() for _ in range(5)]
    request, listed = api.ListJobsRequest(page_size=2), []
    for size in (2, 2, 1):
        page = service.call("ListJobs", request, api.ListJobsResponse)
        assert len(page.jobs) == size
        listed += [job.job_id for job in page.jobs]
        request.page_token = page.next_page_token
        service.run()
    assert (listed, request.page_token) == (ids[::-1], "")
    for bad in (api.ListJobsRequest(page_token="x"), api.ListJobsRequest(page_size=-1)):
        with pytest.raises(grpc.RpcError, match="INVALID_ARGUMENT"):
            service.call("ListJobs", bad, api.ListJobsResponse)


def test_a_watch_resumes_after_any_event(start_service):
    service = start_service(1)
    job_id = service.finish(service.run("step_ms=0", steps=600)).job_id
    events = list(service.client.watch(job_id))
    assert len(events) > 600
    assert list(service.client.watch(job_id, events[300].sequence)) == events[301:]


def test_the_queue_and_the_watchers_are_capped(start_service):
    service = start_service(0, ("--max-open-jobs", 1))
    job_id = service.run()
    with refused(StatusCode.RESOURCE_EXHAUSTED, "the queue is full"):
        service.run()
    watches = [service.client.watch(job_id) for _ in range(256)]
    for watch in watches:
        next(watch)
    with refused(StatusCode.RESOURCE_EXHAUSTED, "256 open watches"):
        next(service.client.watch(job_id))

    def admitted():
        with contextlib.suppress(ServiceError):
            return next(service.client.watch(job_id))

    watches.pop().close()
    wait_until(admitted, "a watcher's place")
    service.coordinator.signal(signal.SIGTERM)
    assert service.coordinator.finish() == 0


def test_health_and_reflection_answer(start_service):
    with grpc.insecure_channel(start_service().address) as channel:
        serving = b"\x08\x01"
        assert channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == serving
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        list_services = b"\x3a\x00"
        assert b"dsv.v1.JobService" in next(reflect(iter([list_services])))
        describe_health = b"\x22\x15grpc.health.v1.Health"
        assert b"HealthCheckResponse" in next(reflect(iter([describe_health])))


def test_a_state_folder_is_for_one_coordinator_that_knows_its_schema(start_service, programs):
    service = start_service()
    flags = ("--state-dir", "state", "--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
    second = programs.start("dsv-coordinator", *flags)
    assert second.finish() == 1
    assert "another coordinator is using state" in second.output

    service.coordinator.kill()
    with contextlib.closing(sqlite3.connect(programs.folder / "state" / "coordinator.db")) as file:
        file.execute("PRAGMA user_version = 99")
    third = programs.start("dsv-coordinator", *flags)
    assert third.finish() == 1
    assert "schema version 99" in third.output
