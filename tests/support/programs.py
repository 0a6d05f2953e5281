"""Runs the built programs for tests, and checks that they leave no process behind."""

import contextlib
import itertools
import json
import os
import signal
import subprocess
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BIN = Path(os.environ.get("DSV_TEST_BIN") or ROOT / "build" / "bin")
DEADLINE_SECONDS = 600


def wait_until(condition, what, seconds=DEADLINE_SECONDS):
    """Returns the first true value of `condition()`."""
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def read_metrics(run):
    """The whole lines of a run's metrics.jsonl, which may be in the middle of being written."""
    path = Path(run) / "metrics.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [json.loads(line) for line in lines]


class Process:
    """A program in a session of its own, which all its descendants share."""

    def __init__(self, argv, log, **options):
        self.log = log
        # It dies with a test run that is killed. The kernel ties that to the starting thread.
        if threading.current_thread() is threading.main_thread():
            argv = ["setpriv", "--pdeathsig", "KILL", *argv]
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self.popen = subprocess.Popen(
                [str(word) for word in argv], start_new_session=True, **(streams | options)
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def family(self):
        """{pid: program name} of it and its descendants that still run."""
        members = {}
        for stat in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError, ValueError):
                head, tail = stat.read_text().rsplit(")", 1)
                state, _, _, session = tail.split()[:4]
                if int(session) == self.popen.pid and state != "Z":
                    members[int(stat.parent.name)] = head.split("(", 1)[1]
        return members

    def wait_until(self, condition, what):
        """As the module's wait_until, but fails as soon as the program has ended."""

        def check():
            running = self.popen.poll() is None
            value = condition()
            assert value or running, f"it ended before {what}:\n{self.output}"
            return value

        return wait_until(check, what)

    def wait_for_output(self, text):
        self.wait_until(lambda: text in self.output, repr(text))

    def signal(self, number):
        self.popen.send_signal(number)

    def finish(self):
        """Waits for its end and its descendants', and returns its exit code."""
        code = self.popen.wait(DEADLINE_SECONDS)
        wait_until(lambda: not self.family(), f"the end of {self.family()}", seconds=60)
        return code

    def kill(self):
        for pid in self.family():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.popen.wait()


class Programs:
    """Starts programs in `folder`, with none of the user's DSV settings."""

    def __init__(self, folder, bin_folder=BIN):
        self.folder = folder
        self.bin = bin_folder
        self.environment = {
            name: value for name, value in os.environ.items() if not name.startswith("DSV_")
        }
        # With either, a job's `python` would be that environment's and not the build's.
        for name in ("VIRTUAL_ENV", "CONDA_PREFIX"):
            self.environment.pop(name, None)
        # Threads that spin while they wait make a step ten times as long on a busy machine.
        self.environment["OMP_WAIT_POLICY"] = "passive"
        self.enter = []  # Put before `dsv`, to run it on another host.
        self._started = []
        self._numbers = itertools.count()

    def start(self, program, *arguments, **options):
        log = self.folder / f"{next(self._numbers)}-{Path(program).name}.log"
        defaults = {"cwd": self.folder, "env": self.environment}
        self._started.append(Process([self.bin / program, *arguments], log, **(defaults | options)))
        return self._started[-1]

    def dsv(self, *arguments, code=0, **variables):
        """Runs dsv to its end and checks its exit code. Keywords set environment variables."""
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [*self.enter, self.bin / "dsv", *arguments]
        process = self.start(*command, env=self.environment | variables, **streams)
        out, err = process.popen.communicate(timeout=DEADLINE_SECONDS)
        assert process.finish() == code, f"exit code {process.popen.returncode}:\n{out}\n{err}"
        return subprocess.CompletedProcess(arguments, code, out, err)

    def query(self, *arguments, **variables):
        return json.loads(self.dsv(*arguments, "--json", **variables).stdout)

    def start_daemon(self, program, *arguments, **variables):
        """Returns the process and the contents of its address file, once it is ready."""
        file = self.folder / f"{next(self._numbers)}-address.json"
        process = self.start(
            program, *arguments, "--address-file", file, env=self.environment | variables
        )
        process.wait_until(file.exists, f"{program} was ready")
        return process, json.loads(file.read_text())

    def close(self):
        for process in self._started:
            process.kill()


class Cluster:
    """A coordinator and CPU workers of one slot each. `programs.dsv` talks to it from now on."""

    def __init__(self, programs, workers, coordinator_flags=(), worker_flags=()):
        self.programs = programs
        self._flags = coordinator_flags
        self.addresses = {"grpc": "127.0.0.1:0", "http": "127.0.0.1:0"}
        self.start_coordinator()
        programs.environment["DSV_COORDINATOR"] = self.address
        self.workers = [self.start_worker(f"w{index}", *worker_flags) for index in range(workers)]

    @property
    def address(self):
        return self.addresses["grpc"]

    def start_coordinator(self):
        """Called again after its end, this restarts it with the same state and addresses."""
        self.coordinator, self.addresses = self.programs.start_daemon(
            "dsv-coordinator",
            *("--state-dir", self.programs.folder / "state"),
            *("--listen", self.address, "--http-listen", self.addresses["http"]),
            *self._flags,
        )

    def start_worker(self, worker_id, *flags):
        process, _ = self.programs.start_daemon(
            "dsv-worker",
            *("--coordinator", self.address, "--worker-id", worker_id),
            *("--device", "cpu", "--threads", 1, "--http-listen", "127.0.0.1:0"),
            *flags,
        )
        return process

    def submit(self, job_file, *flags):
        return self.programs.query("submit", job_file, *flags)["job_id"]

    def job(self, job_id):
        return self.programs.query("get", job_id)

    def step(self, job_id):
        return int(self.job(job_id).get("last_step", {}).get("step", 0))
