"""Submits, follows and controls jobs."""

import os
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from dsv import hub
from dsv.client.channel import PathName, open_channels, token_metadata
from dsv.client.spec import as_job_file, read_job_file, resolve_paths
from dsv.errors import UsageError
from dsv.v1 import job_service_pb2 as api
from dsv.v1.job_service_pb2 import Job, JobEvent, JobSparsity, LogLine, Worker
from dsv.v1.job_spec_pb2 import JobSpec

Reply = TypeVar("Reply", bound=Message)
Numbered = TypeVar("Numbered", JobEvent, LogLine)

_SERVICE = "/dsv.v1.JobService/"
_RETRY_PAUSE_SECONDS = 0.2
_CALL_SECONDS = 60
# CreateJob checks the job's storage, which can be slow, and queues nothing after this deadline.
_CREATE_SECONDS = 600


class ServiceError(Exception):
    """The coordinator refused a call, or could not be reached. `code` is gRPC's status."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.message} ({self.code.name})"


class InvalidKeyError(ServiceError, ValueError):
    """A job has an unknown key or a value that is not allowed."""


class JobFailedError(Exception):
    """`job` failed or was cancelled."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        state = api.JobState.Name(self.job.state).removeprefix("JOB_STATE_").lower()
        return f"job {self.job.job_id} {state}: {self.job.state_reason}"


class Client:
    """A connection to a coordinator, which threads may share. Calls raise ServiceError.

    An omitted argument is read from the same environment variable as the `dsv` command uses.
    While the coordinator is unreachable, calls and streams retry for `retry_seconds`. If there
    is a standby coordinator, list both addresses, as in "a:7470,b:7470". The client then uses
    whichever is the leader.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        token: str | None = None,
        token_file: PathName | None = None,
        tls_ca: PathName | None = None,
        tls_cert: PathName | None = None,
        tls_key: PathName | None = None,
        insecure: bool | None = None,
        retry_seconds: float = 60,
    ) -> None:
        self._metadata = token_metadata(token, token_file)
        self._channels = open_channels(address, tls_ca, tls_cert, tls_key, insecure)
        self._turn = 0
        self._closed = threading.Event()
        self._retry_seconds = retry_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the client and ends its streams on all threads. The jobs keep running."""
        self._closed.set()
        for channel in self._channels:
            channel.close()

    def submit(
        self,
        spec: JobSpec | Mapping[str, object] | PathName,
        *,
        request_id: str | None = None,
        validate_only: bool = False,
    ) -> Job:
        """Queues a job, given as a JobSpec, a mapping of job keys, or the path of a job file.

        Repeating a `request_id` returns the job that the first call created. With `validate_only`,
        the spec is checked and returned with its defaults, and nothing is queued. If the spec names
        a Hugging Face model, that model is downloaded first.
        """
        if isinstance(spec, str | os.PathLike):
            file = Path(spec).expanduser()
            spec = self._parse(read_job_file(file), file)
        elif not isinstance(spec, JobSpec):
            spec = self._parse(as_job_file(spec))
        request = api.CreateJobRequest(
            spec=spec, request_id=request_id or str(uuid.uuid4()), validate_only=validate_only
        )
        model = request.spec.model
        if hub.HUB_NAME.fullmatch(model.pretrained) and not self._is_pinned(request.spec):
            try:
                model.pretrained = str(hub.fetch_transformers(model.pretrained))
            except UsageError as error:
                raise ValueError(f"model.pretrained: {error}") from error
        return self._call("CreateJob", request, Job, _CREATE_SECONDS)

    def get(self, job_id: str) -> Job:
        return self._call("GetJob", api.GetJobRequest(job_id=job_id), Job)

    def cancel(self, job_id: str, *, checkpoint: bool = True) -> Job:
        """Checkpoints a job and ends it. Its ranks may still be stopping when this returns."""
        request = api.CancelJobRequest(job_id=job_id, no_checkpoint=not checkpoint)
        return self._call("CancelJob", request, Job)

    def pause(self, job_id: str) -> Job:
        """Checkpoints a job and frees its devices."""
        return self._call("PauseJob", api.PauseJobRequest(job_id=job_id), Job)

    def resume(self, job_id: str) -> Job:
        """Queues a paused or failed job again."""
        return self._call("ResumeJob", api.ResumeJobRequest(job_id=job_id), Job)

    def delete(self, job_id: str) -> None:
        """Removes an ended job from the coordinator's database, and keeps its files."""
        self._call("DeleteJob", api.DeleteJobRequest(job_id=job_id), Empty)

    def sparsity(self, job_id: str, step: int = 0) -> JobSparsity:
        """Returns each attention head's latest statistics, up to `step` if that is not 0."""
        request = api.GetSparsityRequest(job_id=job_id, step=step)
        return self._call("GetSparsity", request, JobSparsity)

    def jobs(self) -> Iterator[Job]:
        """Yields every job, newest first."""
        for page in self._pages("ListJobs", api.ListJobsRequest(), api.ListJobsResponse):
            yield from page.jobs

    def workers(self) -> Iterator[Worker]:
        for page in self._pages("ListWorkers", api.ListWorkersRequest(), api.ListWorkersResponse):
            yield from page.workers

    def drain(self, worker_id: str) -> Worker:
        """Checkpoints and requeues a worker's jobs, and places no more jobs on that worker."""
        return self._call("DrainWorker", api.DrainWorkerRequest(worker_id=worker_id), Worker)

    def undrain(self, worker_id: str) -> Worker:
        return self._call("UndrainWorker", api.UndrainWorkerRequest(worker_id=worker_id), Worker)

    def watch(self, job_id: str, after_sequence: int = 0) -> Iterator[JobEvent]:
        """Yields a job's events until the job ends. Reconnecting loses and repeats no events."""
        request = api.WatchJobRequest(job_id=job_id, after_sequence=after_sequence)
        return self._stream("WatchJob", request, JobEvent)

    def logs(self, job_id: str, *, follow: bool = False) -> Iterator[LogLine]:
        """Yields the lines that a job has printed. With `follow`, continues until the job ends."""
        request = api.StreamLogsRequest(job_id=job_id, follow=follow)
        return self._stream("StreamLogs", request, LogLine)

    def wait(self, job_id: str) -> Job:
        """Returns the job once it has succeeded; raises JobFailedError if it ends otherwise."""
        for _ in self.watch(job_id):
            pass
        job = self.get(job_id)
        if job.state != api.JOB_STATE_SUCCEEDED:
            raise JobFailedError(job)
        return job

    def _parse(self, text: bytes, file: Path | None = None) -> JobSpec:
        try:
            spec = self._call("ParseJobFile", api.ParseJobFileRequest(text=text), JobSpec)
        except ServiceError as error:
            if error.code != grpc.StatusCode.INVALID_ARGUMENT:
                raise
            message = f"{file}: {error.message}" if file else error.message.removeprefix("line 1: ")
            raise InvalidKeyError(error.code, message) from None
        if spec.program.command and not spec.program.folder:
            spec.program.folder = "."
        resolve_paths(spec, file.parent if file else Path())
        return spec

    def _is_pinned(self, spec: JobSpec) -> bool:
        """Whether the resumed run already has the Hugging Face model, so no download is needed."""
        if not spec.checkpoint.resume_from:
            return False
        try:
            request = api.CreateJobRequest(spec=spec, validate_only=True)
            self._call("CreateJob", request, Job, _CREATE_SECONDS)
        except ServiceError as error:
            return not error.message.startswith("model.pretrained")
        return True

    def _call(
        self, method: str, request: Message, reply: type[Reply], seconds: float = _CALL_SECONDS
    ) -> Reply:
        give_up = None
        while True:
            turn = self._turn
            try:
                send = self._channels[turn].unary_unary(
                    _SERVICE + method, type(request).SerializeToString, reply.FromString
                )
                answer: Reply = send(request, timeout=seconds, metadata=self._metadata)
                return answer
            except (grpc.RpcError, ValueError) as error:
                give_up = give_up or time.monotonic() + self._retry_seconds
                self._pause_or_raise(error, turn, give_up)

    def _pages(
        self, method: str, request: api.ListJobsRequest | api.ListWorkersRequest, reply: type[Reply]
    ) -> Iterator[Reply]:
        while True:
            page: Any = self._call(method, request, reply)
            yield page
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token

    def _stream(
        self,
        method: str,
        request: api.WatchJobRequest | api.StreamLogsRequest,
        reply: type[Numbered],
    ) -> Iterator[Numbered]:
        while True:
            turn, call = self._turn, None
            try:
                call = self._channels[turn].unary_stream(
                    _SERVICE + method, type(request).SerializeToString, reply.FromString
                )(request, metadata=self._metadata)
                for item in call:
                    request.after_sequence = item.sequence
                    yield item
                return
            except (grpc.RpcError, ValueError) as error:
                if self._closed.is_set():
                    return
                self._pause_or_raise(error, turn, float("inf") if self._retry_seconds else 0)
            finally:
                if call is not None:
                    call.cancel()
            # Wait for the coordinator with a unary call, which gives up after `retry_seconds`. A
            # stream with no new items would not show whether the coordinator is back.
            try:
                self.get(request.job_id)
            except ServiceError:
                if not self._closed.is_set():
                    raise

    def _pause_or_raise(self, error: Exception, turn: int, give_up: float) -> None:
        """Waits if the call should be retried. `error` is a ValueError if the channel closed."""
        if self._closed.is_set():
            raise ServiceError(grpc.StatusCode.CANCELLED, "the client was closed") from None
        if not isinstance(error, grpc.RpcError):
            raise error
        # A coordinator that shuts down cancels its calls.
        away = error.code() in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
        if away and turn == self._turn:
            self._turn = (turn + 1) % len(self._channels)
        if not away or time.monotonic() >= give_up:
            raise ServiceError(error.code(), error.details() or "") from None
        self._closed.wait(_RETRY_PAUSE_SECONDS)
