"""Times the detection of faults and the recovery from them, and the daemons' CPU cost to a job.

It runs the demo's job on two ranks, in a cluster of three CPU workers. Every setting has its
default, except for the checkpoint interval.

    PYTHONPATH=build/lib/dsv/python python benchmarks/service/recovery.py [--repeats N]
"""

import argparse
import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from dsv.v1 import job_service_pb2 as api

from dsv.client import Client

BIN = Path(__file__).resolve().parents[2] / "build" / "bin"
FAULTS = {
    "killed trainer": (True, signal.SIGKILL),
    "killed worker": (False, signal.SIGKILL),
    "silent trainer": (True, signal.SIGSTOP),
    "silent worker": (False, signal.SIGSTOP),
}
STEPS_BETWEEN_FAULTS = 10
COST_STEPS = 100


def start_daemon(
    folder: Path, stack: contextlib.ExitStack, program: str, *flags: str
) -> tuple[subprocess.Popen[bytes], dict[str, str]]:
    """Returns the process and its addresses. Closing `stack` kills it."""
    file = folder / "address.json"
    file.unlink(missing_ok=True)
    argv = [str(BIN / program), *flags, "--http-listen", "127.0.0.1:0"]
    process = subprocess.Popen([*argv, "--address-file", file], stderr=subprocess.DEVNULL)
    stack.enter_context(process)
    stack.callback(process.kill)
    while not file.exists():
        if process.poll() is not None:
            raise RuntimeError(f"{' '.join(argv)} exited with code {process.returncode}")
        time.sleep(0.01)
    return process, json.loads(file.read_text())


class Cluster:
    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._start = functools.partial(start_daemon, folder, stack)
        self.coordinator, addresses = self._start(
            "dsv-coordinator", "--state-dir", str(folder / "state"), "--listen", "127.0.0.1:0"
        )
        self.address = addresses["grpc"]
        self.workers: dict[str, subprocess.Popen[bytes]] = {}
        for name in "abc":
            self.start_worker(name)

    def start_worker(self, name: str) -> None:
        flags = ("--coordinator", self.address, "--device", "cpu", "--threads", "1")
        self.workers[name], _ = self._start("dsv-worker", "--worker-id", name, *flags)


def trainer_of(worker: int) -> int:
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rsplit(")", 1)[1].split()[1]) == worker:
                return int(stat.parent.name)
    raise RuntimeError(f"process {worker} has no trainer")


def cpu_seconds(pids: list[int]) -> float:
    fields = [Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split() for pid in pids]
    return sum(int(row[11]) + int(row[12]) for row in fields) / os.sysconf("SC_CLK_TCK")


def await_steps(events: Iterator[api.JobEvent], count: int, attempt: int = 0) -> None:
    for _ in range(count):
        next(event for event in events if event.HasField("step") and event.attempt >= attempt)


def measure_cost(
    cluster: Cluster, job: api.Job, events: Iterator[api.JobEvent]
) -> dict[str, float]:
    """Measures the CPU time per step of the coordinator and the job's worker daemons."""
    pids = [cluster.coordinator.pid, *(cluster.workers[p.worker_id].pid for p in job.placements)]
    used, start = cpu_seconds(pids), time.monotonic()
    await_steps(events, COST_STEPS)
    used, elapsed = cpu_seconds(pids) - used, time.monotonic() - start
    return {
        "step_ms": 1000 * elapsed / COST_STEPS,
        "cpu_ms_per_step": 1000 * used / COST_STEPS,
        "share_of_ranks_time": used / (elapsed * len(job.placements)),
    }


def measure_fault(
    cluster: Cluster, job: api.Job, events: Iterator[api.JobEvent], fault: str
) -> dict[str, float]:
    strikes_trainer, number = FAULTS[fault]
    name = job.placements[-1].worker_id
    worker = cluster.workers[name]
    target = trainer_of(worker.pid) if strikes_trainer else worker.pid
    struck = time.monotonic()
    os.kill(target, number)
    # Another rank may report an error first. The fault counts as detected once its worker is named.
    next(event for event in events if f" on {name} " in event.state_change.reason)
    noticed = time.monotonic()
    await_steps(events, 1, job.attempt + 1)
    resumed = time.monotonic()
    if not strikes_trainer:
        worker.kill()
        worker.wait()
        cluster.start_worker(name)
    return {"noticed_s": noticed - struck, "training_again_s": resumed - noticed}


def run(folder: Path, repeats: int) -> dict[str, dict[str, float]]:
    clips, data = str(folder / "clips"), str(folder / "data")
    for command in (["dsv.demo_clips", clips], ["dsv.prepare", clips, "--out", data]):
        subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
    with contextlib.ExitStack() as stack:
        cluster = Cluster(folder, stack)
        client = stack.enter_context(Client(cluster.address))
        keys = {"data": data, "parallel.ranks": 2, "checkpoint.every_steps": 10}
        job_id = client.submit(keys).job_id
        events = client.watch(job_id)
        await_steps(events, STEPS_BETWEEN_FAULTS)
        results = {"control": measure_cost(cluster, client.get(job_id), events)}
        for fault in FAULTS:
            trials = []
            for _ in range(repeats):
                await_steps(events, STEPS_BETWEEN_FAULTS)
                trials.append(measure_fault(cluster, client.get(job_id), events, fault))
            results[fault] = {key: max(trial[key] for trial in trials) for key in trials[0]}
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3, help="the slowest is reported")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(run(Path(folder), arguments.repeats), indent=2))


if __name__ == "__main__":
    main()
