"""Runs the ranks of dsv-trainer over its JSON channel, with no coordinator or daemon."""

import fcntl
import json
import os
import socket
import subprocess
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file

_BUILT = Path(__file__).resolve().parents[1] / "build" / "bin"
TRAINER = Path(os.environ.get("DSV_TEST_BIN") or _BUILT) / "dsv-trainer"

Message = dict[str, Any]


class Attempt:
    """Runs a job's trainer processes, as a context manager. `job` is a JobSpec in protobuf's JSON.

    On the device "cuda" each rank has its own GPU if there are enough; otherwise they share one.
    """

    def __init__(
        self,
        job: Message,
        folder: Path,
        ranks: int = 1,
        *,
        device: str = "cpu",
        threads: int = 1,
        checkpoints: Sequence[Path] = (),
        nodes: Sequence[int] = (),
        timeout_seconds: float = 600,
        env: dict[str, str] | None = None,
    ) -> None:
        folder.mkdir(parents=True)
        self._env = os.environ | (env or {})
        self.folder = folder
        self.events: list[Message] = []
        self.processes: list[subprocess.Popen[bytes]] = []
        self._cleanup = ExitStack()
        own_gpus = device == "cuda" and torch.cuda.device_count() >= ranks
        with socket.create_server(("127.0.0.1", 0)) as store:
            for rank in range(ranks):
                index = f":{rank if own_gpus else 0}" if device == "cuda" else ""
                flags = [f"--device={device}{index}", f"--threads={threads}"]
                self._spawn(rank, store, flags, shares_gpu=not own_gpus)
                assignment = {
                    "spec": job,
                    "rank": rank,
                    "ranks": ranks,
                    "nodes": list(nodes),
                    "store_host": "127.0.0.1",
                    "store_port": store.getsockname()[1],
                    "attempt_folder": str(folder),
                    "checkpoints": [str(path) for path in checkpoints],
                }
                self.send({"start": assignment}, rank)
        self._deadline = threading.Timer(timeout_seconds, self._kill)
        self._deadline.start()

    def _spawn(self, rank: int, store: socket.socket, flags: list[str], shares_gpu: bool) -> None:
        log = self._cleanup.enter_context((self.folder / f"rank-{rank}.log").open("wb"))
        nccl = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_LAUNCH_ORDER_IMPLICIT": "1"}
        if shares_gpu:
            nccl |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}
        if rank == 0:
            flags = [*flags, f"--store-fd={store.fileno()}"]
        process = subprocess.Popen(
            [TRAINER, "--json-channel", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE if rank == 0 else log,
            stderr=log,
            pass_fds=[store.fileno()] if rank == 0 else [],
            env=self._env | nccl,
            bufsize=0,
        )
        if process.stdout:
            # A full pipe blocks the trainer, so a small one keeps it within about ten steps of us.
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, 4096)
        self.processes.append(self._cleanup.enter_context(process))

    def _kill(self) -> None:
        for process in self.processes:
            process.kill()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._deadline.cancel()
        self._kill()
        self._cleanup.close()

    def send(self, command: Message, rank: int = 0) -> None:
        channel = self.processes[rank].stdin
        assert channel
        channel.write(json.dumps(command).encode() + b"\n")

    def _read(self) -> Iterator[Message]:
        channel = self.processes[0].stdout
        assert channel
        for line in channel:
            self.events.append(json.loads(line))
            yield self.events[-1]

    def wait_for_start(self) -> None:
        if not any("started" in event for event in self._read()):
            raise RuntimeError(f"the job ended before it started:\n{self.logs()}")

    def wait_for_step(self, step: int) -> None:
        if not any(int(event.get("step", {}).get("step", 0)) >= step for event in self._read()):
            raise RuntimeError(f"the job ended before step {step}:\n{self.logs()}")

    def wait(self) -> Message:
        """Returns rank 0's last event once every rank has exited."""
        list(self._read())
        for process in self.processes:
            process.wait()
        return self.events[-1] if self.events else {}

    def finish(self) -> Self:
        if "finished" not in self.wait() or any(process.returncode for process in self.processes):
            raise RuntimeError(f"the job failed:\n{self.logs()}")
        return self

    def logs(self) -> str:
        texts = [path.read_text() for path in sorted(self.folder.glob("*.log"))]
        lines = "".join(texts).splitlines()
        return "\n".join(line for line in lines if not line.startswith('{"progress"'))

    def all(self, kind: str) -> list[Any]:
        return [event[kind] for event in self.events if kind in event]

    def figures(self, name: str) -> list[float]:
        return [float(step[name]) for step in self.all("step")]

    def checkpoints(self) -> list[Path]:
        """Returns the saved checkpoints, oldest first."""
        return [Path(checkpoint["path"]) for checkpoint in self.all("checkpoint")]


def train(job: Message, folder: Path, ranks: int = 1, **options: Any) -> Attempt:  # noqa: ANN401 (they are Attempt's)
    with Attempt(job, folder, ranks, **options) as attempt:
        return attempt.finish()


def run_tool(*arguments: object) -> subprocess.CompletedProcess[str]:
    command = [str(argument) for argument in (TRAINER, *arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)


def read_slot(checkpoint: Path, slot: str) -> dict[str, torch.Tensor]:
    """Each parameter's flat `weight`, `moment1`, `moment2` or `ema`, joined from the shards."""
    pieces: dict[str, dict[int, torch.Tensor]] = {}
    for path in checkpoint.glob("shard-*.safetensors"):
        with safe_open(path, "pt") as shard:
            for key in shard.keys():  # noqa: SIM118 (it is not a dict)
                kind, name = key.split("/")
                if kind == slot:
                    begin = int(shard.metadata()[f"begin/{key}"])
                    pieces.setdefault(name, {})[begin] = shard.get_tensor(key)
    return {name: torch.cat([parts[at] for at in sorted(parts)]) for name, parts in pieces.items()}


def write_random_data(
    folder: Path,
    shapes: Sequence[tuple[int, int, int]],
    *,
    held_out: int = 0,
    channels: int = 4,
    text_dim: int = 24,
    text_tokens: int = 7,
) -> Path:
    """Writes a prepared folder with a clip of each shape. The last `held_out` are validation."""
    generator = torch.Generator().manual_seed(0)
    folder.mkdir(parents=True)
    clips = []
    for index, shape in enumerate(shapes):
        video = torch.randn(channels, *shape, generator=generator)
        text = torch.randn(max(1, text_tokens - index), text_dim, generator=generator)
        save_file({"video": video.half(), "text": text.half()}, folder / f"{index}.safetensors")
        clips.append(
            {
                "source": f"{index}.mp4",
                "caption": f"clip {index}",
                "file": f"{index}.safetensors",
                "shape": [channels, *shape],
                "fps": 16,
                "split": "train" if index < len(shapes) - held_out else "validation",
            }
        )
    save_file({"text": torch.randn(1, text_dim, generator=generator)}, folder / "empty.safetensors")
    manifest = {
        "format": "dsv-prepared",
        "format_version": 1,
        "space": "latent",
        "channels": channels,
        "text_dim": text_dim,
        "text_tokens": text_tokens,
        "empty_text": "empty.safetensors",
        "clips": clips,
    }
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
