"""Where a job's orders come from and its reports go: a worker daemon, or else a local folder."""

import contextlib
import json
import os
import re
import select
import socket
from pathlib import Path
from typing import Protocol

from google.protobuf.message import Message

from dsv.v1 import statistics_pb2, trainer_pb2
from dsv.v1.layout_pb2 import Layout


class Link(Protocol):
    stop_requested: bool

    def send(self, event: trainer_pb2.TrainerEvent) -> None: ...

    def poll(self) -> Layout | None:
        """Reads the orders that have arrived, without waiting. Returns the newest layout."""

    def sync_steps(self) -> None:
        """Makes the steps sent so far durable. It is called before a checkpoint appears."""


def _delimited(message: Message) -> bytes:
    body = message.SerializeToString()
    length, prefix = len(body), bytearray()
    while length > 0x7F:
        prefix.append(length & 0x7F | 0x80)
        length >>= 7
    return bytes([*prefix, length]) + body


def _append_durably(path: Path, contents: bytes) -> None:
    with path.open("ab") as file:
        file.write(contents)
        file.flush()
        os.fsync(file.fileno())


class DaemonLink:
    """Speaks trainer.proto with the daemon, which holds reports while the coordinator is away."""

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
        self.assignment = self._receive().start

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

    def sync_steps(self) -> None:
        # The coordinator completes the run's history from this file if it has missed reports.
        _append_durably(Path(self.assignment.attempt_folder, "steps.binpb"), bytes(self._unsynced))
        self._unsynced.clear()

    def _receive(self) -> trainer_pb2.TrainerCommand:
        length = shift = 0
        while (byte := self._read(1)[0]) & 0x80:
            length |= (byte & 0x7F) << shift
            shift += 7
        return trainer_pb2.TrainerCommand.FromString(self._read(length | byte << shift))

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data))):
                raise ConnectionError("the worker daemon closed this rank's channel")
            data += more
        return data


class FolderLink:
    """Keeps metrics.jsonl and the `checkpoint` link, as a coordinator would."""

    stop_requested = False

    def __init__(self, run: Path) -> None:
        self._run = run
        self._metrics = run / "metrics.jsonl"

    def send(self, event: trainer_pb2.TrainerEvent) -> None:
        if event.HasField("started"):
            self._rewind(event.started.resumed_step)
        elif event.HasField("step"):
            with self._metrics.open("a") as file:
                file.write(json.dumps(_as_line(event.step), separators=(",", ":")) + "\n")
        elif event.HasField("checkpoint"):
            draft = self._run / ".checkpoint.new"
            draft.unlink(missing_ok=True)
            # Some mounts of object stores have no links, and resuming does not need one.
            with contextlib.suppress(OSError):
                draft.symlink_to(Path(event.checkpoint.path).relative_to(self._run))
                draft.replace(self._run / "checkpoint")

    def poll(self) -> None:
        return None

    def sync_steps(self) -> None:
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
