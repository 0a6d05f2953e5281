"""A real coordinator and real worker daemons, whose ranks are fake_trainer.cc by default."""

import contextlib
import json
import select
import socket
import sqlite3
import tempfile
import threading
import urllib.error
import urllib.request
from pathlib import Path

import grpc
from dsv.v1 import job_service_pb2 as api

from dsv.client import Client
from tests.support.postgres import run_client
from tests.support.programs import BIN, Cluster, read_metrics, wait_until
from tests.support.storage import Storage

FAKE_TRAINER = BIN.parent / "test-bin" / "fake_trainer"
WAIT_SECONDS = 120


def write_fake_data(folder, shape=(3, 16, 64, 64)):
    """A prepared folder whose files are empty: only a real trainer opens them."""
    folder.mkdir(parents=True)
    clip = {"source": "a.mp4", "caption": "", "file": "a", "shape": shape, "split": "train"}
    sizes = {"channels": shape[0], "text_dim": 8, "text_tokens": 8}
    manifest = {"format": "dsv-prepared", "format_version": 1, "space": "pixel", **sizes}
    manifest |= {"empty_text": "empty", "clips": [clip], "skipped": []}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "a").touch()
    (folder / "empty").touch()
    return folder


def fake_losses(steps, seed=0):
    """What the fake trainer reports in an unbroken run."""
    losses, state = [], seed
    for step in range(1, steps + 1):
        state = (state * 6364136223846793005 + step) % 2**64
        losses.append(float(state) / 2**64)
    return losses


def http_get(url, context=None, **headers):
    handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
    request = urllib.request.Request(url, headers=headers)
    with urllib.request.build_opener(*handlers).open(request, timeout=WAIT_SECONDS) as response:
        return response.read().decode()


def trainers_of(worker):
    """The process ids of a worker daemon's ranks."""
    family = worker.family()
    ranks = [pid for pid, name in family.items() if "trainer" in name]
    # A program has a session of its own, and is the child of a guard.
    guards = {pid for pid, name in family.items() if name == "dsv-guard"}
    for stat in Path("/proc").glob("[0-9]*/stat") if guards else []:
        with contextlib.suppress(OSError, IndexError):
            if int(stat.read_text().rsplit(")", 1)[1].split()[1]) in guards:
                ranks.append(int(stat.parent.name))
    return ranks


class Service(Cluster):
    def __init__(self, programs, workers=0, flags=(), worker_flags=(), trainer=FAKE_TRAINER):
        self._trainer = trainer
        self.data = write_fake_data(programs.folder / "data")
        self.storage = Storage(programs)
        super().__init__(programs, workers, flags, worker_flags)
        self.client = Client(self.address)

    def start_worker(self, worker_id, *flags, via=None, device="cpu"):
        process, addresses = self.programs.start_daemon(
            "dsv-worker",
            *("--coordinator", via.address if via else self.address, "--worker-id", worker_id),
            *("--device", device, "--threads", 1, "--http-listen", "127.0.0.1:0"),
            *("--trainer", self._trainer, *flags),
            **self.storage.variables_of(worker_id),
        )
        process.http = addresses["http"]
        return process

    def run(self, script="", ranks=1, steps=20, **keys):
        """Submits a job; `a__b` stands for the key a.b. Returns its id."""
        spec = {"name": script, "data": self.data, "steps": steps, "parallel.ranks": ranks}
        spec |= {key.replace("__", "."): value for key, value in keys.items()}
        return self.client.submit(spec).job_id

    @contextlib.contextmanager
    def second_coordinator(self):
        """Gives a client of another coordinator, which has its own database and no workers."""
        state = tempfile.mkdtemp(dir=self.programs.folder)
        addresses = ("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0")
        process, bound = self.programs.start_daemon(
            "dsv-coordinator", "--state-dir", state, *addresses
        )
        with Client(bound["grpc"]) as client:
            yield client
        process.kill()

    def back_up(self):
        """As docs/operations.md says to."""
        file = self.programs.folder / "backup.db"
        with (
            contextlib.closing(sqlite3.connect(file.with_name("state") / "coordinator.db")) as live,
            contextlib.closing(sqlite3.connect(file)) as copy,
        ):
            live.backup(copy)
        return file

    def restore(self, backup):
        self.coordinator.kill()
        for file in backup.with_name("state").glob("coordinator.db*"):
            file.unlink()
        backup.rename(backup.with_name("state") / "coordinator.db")
        self.start_coordinator()

    def call(self, method, request, reply, seconds=WAIT_SECONDS):
        """For what the Python client does not offer."""
        with grpc.insecure_channel(self.address, [("grpc.enable_http_proxy", 0)]) as channel:
            path = f"/dsv.v1.JobService/{method}"
            send = channel.unary_unary(path, type(request).SerializeToString, reply.FromString)
            return send(request, timeout=seconds)

    def wait_for(self, job_id, condition, what):
        """Returns the job once `condition(job)` holds, which must be before it ends."""

        def check():
            job = self.client.get(job_id)
            met = condition(job)
            assert met or not job.HasField("end_time"), f"it ended before {what}: {job}"
            return job if met else None

        return wait_until(check, what, WAIT_SECONDS)

    def wait_for_state(self, job_id, state):
        value = api.JobState.Value(f"JOB_STATE_{state.upper()}")
        return self.wait_for(job_id, lambda job: job.state == value, state)

    def wait_for_step(self, job_id, step, attempt=1):
        def reached(job):
            running = job.attempt >= attempt and job.state == api.JOB_STATE_RUNNING
            return running and job.last_step.step >= step

        return self.wait_for(job_id, reached, f"step {step} of attempt {attempt}")

    def wait_for_reason(self, job_id, text):
        return self.wait_for(job_id, lambda job: text in job.state_reason, repr(text))

    def worker(self, worker_id):
        return next(each for each in self.client.workers() if each.worker_id == worker_id)

    def output(self, job_id):
        return Path(self.client.get(job_id).spec.output)

    def release(self, job_id):
        """Lets a job go past the step at which its script holds it."""
        output = self.output(job_id)
        output.mkdir(parents=True, exist_ok=True)
        (output / "go").touch()

    def finish(self, job_id):
        """Releases a job, waits for its success, and checks its losses against an unbroken run."""
        self.release(job_id)
        job = self.wait_for_state(job_id, "succeeded")
        lines = read_metrics(job.spec.output)
        assert [line["step"] for line in lines] == list(range(1, job.spec.steps + 1))
        assert [line["loss"] for line in lines] == fake_losses(job.spec.steps, job.spec.seed)
        return job

    def events(self, job_id, kind):
        """Of a job that has ended."""
        return [
            getattr(e, kind) for e in self.client.watch(job_id) if e.WhichOneof("event") == kind
        ]

    def reasons(self, job_id):
        return "\n".join(change.reason for change in self.events(job_id, "state_change"))


class PairedService(Service):
    """Two coordinators on the database that `flags` end with. `coordinator` is the leader."""

    def __init__(self, *arguments, **options):
        self.pair = [None, None]
        self._addresses = [{"grpc": "127.0.0.1:0", "http": "127.0.0.1:0"}] * 2
        super().__init__(*arguments, **options)

    @property
    def address(self):
        return ",".join(each["grpc"] for each in self._addresses)

    @property
    def coordinator(self):
        return wait_until(lambda: [self.pair[i] for i in (0, 1) if self._leads(i)], "a leader")[0]

    def back_up(self):
        return run_client("pg_dump", self._flags[-1], "--clean")

    def restore(self, backup):
        for process in self.pair:
            process.kill()
        run_client("psql", self._flags[-1], "--set=ON_ERROR_STOP=1", stdin=backup)
        self.start_coordinator()

    def _leads(self, index):
        with contextlib.suppress(urllib.error.URLError):
            return http_get(f"http://{self._addresses[index]['http']}/readyz")

    def start_coordinator(self):
        """Starts whichever do not run."""
        for index, process in enumerate(self.pair):
            if process is None or process.popen.poll() is not None:
                known = self._addresses[index]
                self.pair[index], self._addresses[index] = self.programs.start_daemon(
                    "dsv-coordinator",
                    *("--runs-dir", self.programs.folder / "state" / "runs"),
                    *("--listen", known["grpc"], "--http-listen", known["http"], *self._flags),
                )


def checkpoints_in(run):
    """The steps of the complete checkpoints in a run's folder, ascending."""
    return sorted(int(path.name[5:]) for path in run.glob("attempts/*/checkpoints/step-????????"))


class Link:
    """A TCP relay to `target`, which a test can cut."""

    def __init__(self, target):
        host, port = target.rsplit(":", 1)
        self._target = (host, int(port))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._whole = threading.Event()
        self._whole.set()
        self._sockets = []
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        """Carries nothing until it is healed, and tells neither end."""
        self._whole.clear()

    def heal(self):
        self._whole.set()

    def reset(self):
        """Breaks the open connections; new ones work."""
        while self._sockets:
            with contextlib.suppress(OSError):
                self._sockets.pop().shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.reset()
        self.heal()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                threading.Thread(target=self._relay, args=(near,), daemon=True).start()

    def _relay(self, near):
        with near, contextlib.suppress(OSError), socket.create_connection(self._target) as far:
            self._sockets += [near, far]
            while True:
                source = select.select([near, far], [], [])[0][0]
                self._whole.wait()
                if not (data := source.recv(65536)):
                    return
                (far if source is near else near).sendall(data)
