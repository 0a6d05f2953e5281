"""A job's link for commands and reports: to a worker daemon, or else to a local folder."""

import contextlib
import io
import json
import os
import re
import select
import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, Protocol, cast

from google.protobuf import proto
from google.protobuf.message import Message

from dsv.job import checkpoints, settings
from dsv.job.ranks import Ranks
from dsv.v1 import statistics_pb2, trainer_pb2
from dsv.v1.job_spec_pb2 import JobSpec
from dsv.v1.layout_pb2 import Layout

_MINUTES_BETWEEN_CHECKPOINTS = 15


class Link(Protocol):
    spec: JobSpec
    attempt: Path
    """The folder that this launch of the script writes to."""
    checkpoint: Path | None
    """The folder to resume from."""
    older_checkpoints: Sequence[str]
    stop_requested: bool

    def send(self, event: trainer_pb2.TrainerEvent) -> None: ...

    def poll(self) -> Layout | None:
        """Reads pending commands without blocking. Returns the latest attention layout in them."""

    def prepare_checkpoint(self) -> None:
        """Writes what must be on disk before a checkpoint is, such as the metrics so far."""


def _delimited(message: Message) -> bytes:
    proto.serialize_length_prefixed(message, output := io.BytesIO())
    return output.getvalue()


def _append_durably(path: Path, contents: bytes) -> None:
    with path.open("ab") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


class DaemonLink:
    """Exchanges trainer.proto's messages with the worker daemon, over an inherited socket."""

    def __init__(self, descriptor: int) -> None:
        if not Path(f"/proc/self/fd/{descriptor}").is_socket():
            raise RuntimeError(
                "this process does not have its rank's channel to the worker; call "
                "dsv.job.connect once, in a script that the job starts directly or through a shell"
            )
        os.environ["DSV_CHANNEL_FD"] = "-1"  # A second reader would wait for an assignment forever.
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._socket.setblocking(True)
        self._readable = select.poll()
        self._readable.register(self._socket, select.POLLIN)
        self._unsynced = bytearray()
        self.stop_requested = False
        assignment = self._receive().start
        self.spec, self.attempt = assignment.spec, Path(assignment.attempt_folder)
        start = next(iter(assignment.checkpoints), self.spec.checkpoint.resume_from)
        self.checkpoint = Path(start) if start else None
        self.older_checkpoints: Sequence[str] = assignment.checkpoints[1:]

    def send(self, event: trainer_pb2.TrainerEvent) -> None:
        if event.HasField("step"):
            self._unsynced += _delimited(event.step)
        self._socket.sendall(_delimited(event))

    def poll(self) -> Layout | None:
        layout = None
        while self._readable.poll(0):
            command = self._receive()
            self.stop_requested |= command.HasField("stop")
            if command.HasField("layout"):
                layout = command.layout
        return layout

    def prepare_checkpoint(self) -> None:
        settings.store(self.attempt, self.spec)
        # The coordinator completes the run's history from this file if it has missed reports.
        _append_durably(self.attempt / "steps.binpb", bytes(self._unsynced))
        self._unsynced.clear()

    def _receive(self) -> trainer_pb2.TrainerCommand:
        command = proto.parse_length_prefixed(trainer_pb2.TrainerCommand, cast(io.BytesIO, self))
        assert command is not None  # `read` raises at the end of the stream.
        return command

    def read(self, count: int) -> bytes:
        """Reads exactly `count` bytes. Buffering more would hide the next command from `poll`."""
        data = b""
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data))):
                raise ConnectionError("the worker daemon closed this rank's channel")
            data += more
        return data


class FolderLink:
    """Maintains metrics.jsonl and the `checkpoint` link, as a coordinator would."""

    stop_requested = False
    older_checkpoints: Sequence[str] = ()

    def __init__(self, run: Path, steps: int, save_every: int, ranks: Ranks) -> None:
        self._run = run
        self._metrics = run / "metrics.jsonl"
        self.spec = JobSpec(output=str(run), steps=steps)
        self.spec.checkpoint.every_steps = save_every
        self.spec.checkpoint.every_minutes = _MINUTES_BETWEEN_CHECKPOINTS
        self._claim: BinaryIO | None = None
        attempt, checkpoint = run, None
        if ranks.rank == 0:
            attempt, checkpoint, self._claim = checkpoints.open_run(run)
            (run / "files").mkdir(exist_ok=True)
            if checkpoint:
                print(f"Resuming from {checkpoint}", file=sys.stderr)
        self.attempt, self.checkpoint = ranks.from_first((attempt, checkpoint))

    def send(self, event: trainer_pb2.TrainerEvent) -> None:
        if event.HasField("started"):
            self._rewind(event.started.resumed_step)
        elif event.HasField("step"):
            with self._metrics.open("a") as file:
                file.write(json.dumps(_as_line(event.step), separators=(",", ":")) + "\n")
        elif event.HasField("finished") and self._claim:
            self._claim.close()
        elif event.HasField("checkpoint"):
            draft = self._run / ".checkpoint.new"
            draft.unlink(missing_ok=True)
            # Some mounts of object stores have no symbolic links. Resuming works without one.
            with contextlib.suppress(OSError):
                draft.symlink_to(Path(event.checkpoint.path).relative_to(self._run))
                draft.replace(self._run / "checkpoint")

    def poll(self) -> None:
        return None

    def prepare_checkpoint(self) -> None:
        _append_durably(self._metrics, b"")

    def _rewind(self, step: int) -> None:
        """Moves the steps after `step`, which will be taken again, to replaced.jsonl."""
        with self._metrics.open("a+b") as file:
            file.seek(0)
            kept = 0
            for line in file:
                number = re.match(rb'\{"step":(\d+),.*\n', line)
                if not number or int(number[1]) > step:
                    break
                kept += len(line)
            file.seek(kept)
            if later := file.read():
                _append_durably(self._run / "replaced.jsonl", later)
                file.truncate(kept)


def _as_line(step: statistics_pb2.StepMetrics) -> dict[str, object]:
    line: dict[str, object] = {"step": step.step, "loss": step.loss}
    line |= {field.name: value for field, value in step.ListFields()}
    line["loss"] = None if step.skipped else step.loss
    line["stage"] = "sparse" if step.stage == statistics_pb2.STAGE_SPARSE else "dense"
    if step.HasField("gradient_check"):
        figures = step.gradient_check.ListFields()
        line["gradient_check"] = {field.name: value for field, value in figures}
    line["rank_attention_seconds"] = list(step.rank_attention_seconds)
    if step.metrics:
        line["metrics"] = dict(sorted(step.metrics.items()))
    return line
