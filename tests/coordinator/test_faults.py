"""Breaks a running cluster at seeded random moments, then checks its history.

DSV_FAULTS=300 runs the long form, and DSV_FAULT_SEED picks another sequence.
"""

import collections
import contextlib
import fcntl
import itertools
import json
import os
import random
import re
import shutil
import signal
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from dsv.v1 import job_service_pb2 as api

from dsv.client import ServiceError
from tests.support.program_jobs import ALLOW_PROGRAMS, COUNTING_PROGRAM
from tests.support.programs import BIN, read_metrics, wait_until
from tests.support.service import FAKE_TRAINER, PairedService, trainers_of

LEASE_SECONDS = 2
WORKERS = 3


class Saboteur:
    """Owns the workers, each behind a link of its own. Every fault mends what it broke."""

    def __init__(self, service, new_link, chance, workload):
        self.workload = workload
        self.service = service
        self.chance = chance
        self.paired = isinstance(service, PairedService)
        addresses = service.address.split(",")
        self.links = [[new_link(address) for address in addresses] for _ in range(WORKERS)]
        self.runs = service.programs.folder / "state" / "runs"
        self.pool = ThreadPoolExecutor()
        self.submissions = []
        self.diverging = set()
        self.started = []
        self.workers = [self._start(index) for index in range(WORKERS)]
        self.faults = [getattr(self, name) for name in dir(self) if name.startswith("fault_")]
        if not self.paired:
            self.faults.remove(self.fault_freeze_leader)
        if workload.is_program:  # These three depend on what DSV's trainer reads and writes.
            for fault in (self.fault_diverging_loss, self.fault_reader, self.fault_damaged_data):
                self.faults.remove(fault)

    def _start(self, index):
        flags = ("--address", f"127.0.0.{index + 1}", "--silence-seconds", LEASE_SECONDS)
        flags += ALLOW_PROGRAMS
        via = types.SimpleNamespace(address=",".join(link.address for link in self.links[index]))
        self.started.append(self.service.start_worker(f"w{index}", *flags, via=via))
        return self.started[-1]

    def _pause(self):
        """As likely to be shorter than a lease as longer."""
        time.sleep(self.chance.uniform(0, 2 * LEASE_SECONDS))

    def _signal_trainer(self, index, number):
        for pid in trainers_of(self.workers[index]):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def _replace_worker(self, index, number):
        self.workers[index].signal(number)
        self.workers[index].finish()
        self.workers[index] = self._start(index)

    def submit(self, ranks, keys=()):
        spec = self.workload.keys | {"parallel.ranks": ranks, **dict(keys)}
        return self.service.client.submit(spec, request_id=str(uuid.uuid4())).job_id

    def submit_meanwhile(self, ranks, keys):
        self.submissions.append(self.pool.submit(self.submit, ranks, keys))
        return self.submissions[-1]

    def acknowledged(self):
        return [submission.result() for submission in self.submissions]

    def open_jobs(self):
        """Damaged data is the one fault that needs a user, who resumes the jobs that it failed."""
        for job in list(self.service.client.jobs()):
            if (
                job.state == api.JOB_STATE_FAILED
                and not self.workload.is_program
                and str(self.workload.keys["data"]) in job.state_reason
            ):
                yield self.service.client.resume(job.job_id)
            elif not job.HasField("end_time"):
                yield job

    def _running_job(self):
        """One whose losses are those of an unbroken run, or None."""
        running = [job for job in self.open_jobs() if job.state == api.JOB_STATE_RUNNING]
        ordinary = [job for job in running if job.job_id not in self.diverging]
        return self.chance.choice(ordinary) if ordinary else None

    def _await_running_job(self):
        return wait_until(lambda: self.busy_worker() and self._running_job(), "a running job")

    def busy_worker(self):
        # Submissions run beside the faults, so some meet a coordinator that is dying.
        if len(list(self.open_jobs())) < 3 and all(each.done() for each in self.submissions):
            priority = {"scheduling.priority": self.chance.randrange(2)}
            self.submit_meanwhile(self.chance.choice((1, 2)), priority)
        busy = [index for index, worker in enumerate(self.workers) if trainers_of(worker)]
        return [self.chance.choice(busy)] if busy else None

    def fault_kill_trainer(self, index):
        self._signal_trainer(index, signal.SIGKILL)

    def fault_stop_trainer(self, index):
        self._signal_trainer(index, signal.SIGSTOP)
        if self.workload.is_program:  # Before its loop, a program's silence is not a hang.
            self._pause()
            self._signal_trainer(index, signal.SIGCONT)

    def fault_kill_worker(self, index):
        self._replace_worker(index, signal.SIGKILL)

    def fault_evict_worker(self, index):
        self._replace_worker(index, signal.SIGTERM)

    def fault_freeze_worker(self, index):
        self.workers[index].signal(signal.SIGSTOP)
        self._pause()
        self.workers[index].signal(signal.SIGCONT)

    def fault_kill_coordinator(self, _):
        self.service.coordinator.kill()
        time.sleep(self.chance.uniform(0, 1))
        self.service.start_coordinator()

    def fault_freeze_leader(self, _):
        leader = self.service.coordinator
        leader.signal(signal.SIGSTOP)
        time.sleep(self.chance.uniform(4, 8))  # The leader's lease is 5 s.
        leader.signal(signal.SIGCONT)

    def fault_restore_backup(self, index):
        # No backup can hold a job that was submitted after it.
        self.acknowledged()
        backup = self.service.back_up()
        self._pause()
        if self.chance.random() < 0.5:
            self.fault_kill_trainer(index)
            self._pause()
        self.service.restore(backup)

    def fault_signal_everything(self, _):
        coordinators = self.service.pair if self.paired else [self.service.coordinator]
        processes = [*coordinators, *self.workers]
        for pid in [pid for process in processes for pid in process.family()]:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)
        for process in processes:
            process.finish()
        self.service.start_coordinator()
        self.workers = [self._start(index) for index in range(WORKERS)]

    def fault_cut_link(self, index):
        for link in self.links[index]:
            link.cut()
        self._pause()
        for link in self.links[index]:
            link.heal()

    def fault_reset_link(self, index):
        for link in self.links[index]:
            link.reset()

    def fault_bad_node(self, index):
        end = time.monotonic() + 2 * LEASE_SECONDS
        while time.monotonic() < end:
            self.fault_kill_trainer(index)
            time.sleep(0.1)

    def _break_storage(self, kind, node="all"):
        with self.service.storage.fault(kind, self.runs, node):
            self._pause()

    def fault_storage_outage(self, _):
        self._break_storage(self.chance.choice(("dead", "read-only")))

    def fault_full_disk(self, _):
        self._break_storage("full")

    def fault_frozen_disk(self, index):
        self._break_storage("frozen", self.chance.choice(("all", "coordinator", f"w{index}")))

    def fault_empty_mount(self, index):
        with self.service.storage.fault("empty", self.runs, f"w{index}"):
            self.fault_kill_trainer(index)
            self._pause()

    def fault_diverging_loss(self, _):
        self.diverging.add(self.submit_meanwhile(1, self.workload.diverging).result())

    def fault_copied_folder(self, _):
        job = self._await_running_job()
        with contextlib.suppress(ServiceError):  # It may have just ended.
            self.service.client.pause(job.job_id)
        still = (api.JOB_STATE_PAUSED, api.JOB_STATE_SUCCEEDED, api.JOB_STATE_FAILED)
        job = self.service.wait_for(job.job_id, lambda job: job.state in still, "its pause")
        copy = shutil.copytree(job.spec.output, self.runs / uuid.uuid4().hex, symlinks=False)
        if job.state == api.JOB_STATE_PAUSED:
            self.service.client.resume(job.job_id)
        has_checkpoint = any(copy.glob("attempts/*/checkpoints/step-????????"))
        start = {"checkpoint.resume_from": copy} if has_checkpoint else {}
        self.submit_meanwhile(job.spec.parallel.ranks, {"output": copy, **start}).result()

    def fault_second_coordinator(self, _):
        with self.service.second_coordinator() as second:
            job = self._await_running_job()
            spec = self.workload.keys | {"output": job.spec.output}
            if job.checkpoints and self.chance.random() < 0.5:
                spec["checkpoint.resume_from"] = job.spec.output
            with pytest.raises(ServiceError) as refusal:
                second.submit(spec)
        ended = self.service.client.get(job.job_id).HasField("end_time")
        assert ended or "of another coordinator" in str(refusal.value)

    def fault_reader(self, _):
        def lock_a_checkpoint():
            link = Path(self._await_running_job().spec.output) / "checkpoint"
            with contextlib.suppress(FileNotFoundError):
                path = link.resolve(strict=True) / "state.json"
                file = stack.enter_context(path.open())
                fcntl.lockf(file, fcntl.LOCK_SH)
                return path.exists() and path

        with contextlib.ExitStack() as stack:
            path = wait_until(lock_a_checkpoint, "a checkpoint")
            if self.workload.trainer != FAKE_TRAINER:
                self.service.programs.dsv("export", path.parents[4], "--out", uuid.uuid4().hex)
            self._pause()
            assert path.exists(), "a checkpoint was removed under its reader"

    def fault_damaged_data(self, index):
        self.acknowledged()
        data = Path(self.workload.keys["data"])
        file = self.chance.choice([data / "manifest.json", *sorted(data.glob("tensors/*-0.*"))])
        intact = shutil.copy(file, data.with_name("intact"))
        data.with_name("cut").write_bytes(file.read_bytes()[:40])
        data.with_name("cut").rename(file)
        self.fault_kill_trainer(index)
        self._pause()
        intact.rename(file)


def newest_checkpoints(runs):
    """For each run, the newest complete step of its newest attempt, or else that of its link."""
    steps = {}
    for run in runs.iterdir():
        with contextlib.suppress(OSError, ValueError):
            steps[run.name] = int((run / "checkpoint").readlink().name[5:])
        with contextlib.suppress(OSError, ValueError):
            attempt = max((run / "attempts").iterdir(), key=lambda folder: int(folder.name))
            complete = attempt.glob("checkpoints/step-????????")
            steps[run.name] = max(int(folder.name[5:]) for folder in complete)
    return steps


def check_history(events, sightings, restored):
    """Attempts never overlap, and none goes on from less than a checkpoint that was there before.

    `sightings` are (time, step) of checkpoints on disk. A restored database misses some events.
    """
    assert [event.sequence for event in events] == list(range(1, len(events) + 1))
    assert [event.attempt for event in events] == sorted(event.attempt for event in events)
    adopted, step, launched = {0}, None, 0
    for event in events:
        if event.state_change.state == api.JOB_STATE_STARTING:
            launched = event.time.ToNanoseconds()
        elif event.HasField("started"):
            step = event.started.resumed_step
            assert step >= max(adopted | {seen for when, seen in sightings if when < launched})
        elif event.HasField("step"):
            assert restored or event.step.step == step + 1
            step = event.step.step
        elif event.HasField("checkpoint"):
            adopted.add(event.checkpoint.step)
        assert restored or "is not free" not in event.state_change.reason
        assert not re.search("was ignored|could not be used", event.warning)


@pytest.fixture(params=["fake", "postgres", "real", "program"])
def workload(request, tmp_path):
    """`keys` are every job's, and `diverging` are laid over them to make a job diverge."""
    common = {"checkpoint.every_steps": 10, "scheduling.max_restarts": 1000}
    script = "step_ms=10 exclusive=1 reads=1"
    workload = types.SimpleNamespace(
        trainer=FAKE_TRAINER,
        keys=common | {"name": script, "data": tmp_path / "data", "steps": 150},
        diverging={"name": f"{script} diverge=55"},
        database=None,
        is_program=request.param == "program",
        short_form_faults=20,
    )
    if request.param == "postgres":
        workload.database = request.getfixturevalue("postgres").new_database()
        workload.short_form_faults = 4
    elif workload.is_program:
        program = {"command": ["python", str(COUNTING_PROGRAM), "step_ms=30"], "folder": tmp_path}
        program["environment"] = {"GLOO_SOCKET_IFNAME": "lo"}
        workload.keys = common | {"program": program, "steps": 150}
        workload.short_form_faults = 4
    elif request.param == "real":
        keys = json.loads(request.getfixturevalue("small_job").read_text())
        data = shutil.copytree(keys["data"], tmp_path / "prepared")
        workload.trainer = BIN / "dsv-trainer"
        workload.keys = keys | common | {"data": data, "steps": 100, "parallel.layout": "ulysses"}
        workload.diverging = {
            "optimizer": {"learning_rate": 1, "warmup_steps": 100, "beta1": 0.99, "beta2": 0},
            "checkpoint.every_steps": 1,
        }
        workload.short_form_faults = 3
    return workload


def check_diverged(job):
    assert job.state == api.JOB_STATE_FAILED
    assert re.search("has diverged|not finite", job.state_reason)
    sound = [checkpoint for checkpoint in job.checkpoints if not checkpoint.unsound]
    assert sound
    losses = [line["loss"] for line in read_metrics(job.spec.output)]
    # The next step's loss is that of a checkpoint's weights.
    assert losses[sound[-1].step] < 10 * max(losses[0], 1) < max(filter(None, losses))


def test_jobs_survive_random_faults(start_service, new_link, workload):
    chance = random.Random(int(os.environ.get("DSV_FAULT_SEED", "1")))
    flags = ("--lease-seconds", LEASE_SECONDS, "--set-aside-seconds", 0.5)
    service = start_service(0, flags, trainer=workload.trainer, database=workload.database)
    saboteur = Saboteur(service, new_link, chance, workload)

    def losses(job_id):
        return [(line["step"], line["loss"]) for line in read_metrics(service.output(job_id))]

    unbroken = {ranks: saboteur.submit(ranks) for ranks in (1, 2)}
    unbroken = {ranks: losses(service.client.wait(job).job_id) for ranks, job in unbroken.items()}

    faults, struck = [], collections.Counter()
    sightings = collections.defaultdict(list)
    with saboteur.pool:
        for _ in range(int(os.environ.get("DSV_FAULTS", workload.short_form_faults))):
            # Every kind comes once before any comes twice.
            faults = faults or chance.sample(saboteur.faults, len(saboteur.faults))
            time.sleep(chance.uniform(0, 1 if workload.trainer == FAKE_TRAINER else 8))
            fault = faults.pop()
            fault(*wait_until(saboteur.busy_worker, "a running rank"))
            struck[fault.__name__] += 1
            for folder, step in newest_checkpoints(saboteur.runs).items():
                sightings[folder].append((time.time_ns(), step))

    wait_until(lambda: not list(saboteur.open_jobs()), "every job's end")
    jobs = [service.client.get(job_id) for job_id in saboteur.acknowledged()]
    assert len(list(service.client.jobs())) == len({job.job_id for job in jobs}) + len(unbroken)
    for job in jobs:
        if job.job_id in saboteur.diverging:
            check_diverged(job)
        else:
            assert job.state == api.JOB_STATE_SUCCEEDED, job.state_reason
            assert losses(job.job_id) == unbroken[job.spec.parallel.ranks]
            assert len(losses(job.job_id)) == job.spec.steps
            assert [checkpoint.step for checkpoint in job.checkpoints][-1:] == [job.spec.steps]
        assert all(Path(checkpoint.path).is_dir() for checkpoint in job.checkpoints)
        events = list(service.client.watch(job.job_id))
        seen = sightings[Path(job.spec.output).name]
        check_history(events, seen, struck["fault_restore_backup"] > 0)
    assert not (service.data / "overlaps").exists(), "two ranks shared a slot"
    wait_until(lambda: not any(map(trainers_of, saboteur.started)), "the last ranks' end", 60)

    def all_free():
        workers = [w for w in service.client.workers() if w.state == api.WORKER_STATE_READY]
        slots = itertools.chain.from_iterable(worker.slots for worker in workers)
        return [slot.job_id for slot in slots] == [""] * WORKERS

    wait_until(all_free, "every slot to be free", 60)
    print(f"{dict(struck)}: {len(jobs)} jobs in {sum(job.attempt for job in jobs)} attempts")
