"""Breaks a running cluster at seeded random moments, then checks its history.

DSV_FAULTS=300 runs the long form, and DSV_FAULT_SEED picks another sequence.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import signal
import time
import types
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from dsv.v1 import job_service_pb2 as api

from tests.support.programs import BIN, read_metrics, wait_until
from tests.support.service import FAKE_TRAINER, PairedService, trainers_of

LEASE_SECONDS = 2
WORKERS = 3


class Saboteur:
    """Owns the workers, each behind a link of its own. Every fault mends what it broke."""

    def __init__(self, service, new_link, chance):
        self.service = service
        self.chance = chance
        self.paired = isinstance(service, PairedService)
        addresses = service.address.split(",")
        self.links = [[new_link(address) for address in addresses] for _ in range(WORKERS)]
        self.runs = service.programs.folder / "state" / "runs"
        self.submissions = []
        self.started = []
        self.workers = [self._start(index) for index in range(WORKERS)]
        self.faults = [getattr(self, name) for name in dir(self) if name.startswith("fault_")]
        if not self.paired:
            self.faults.remove(self.fault_freeze_leader)

    def _start(self, index):
        flags = ("--address", f"127.0.0.{index + 1}", "--silence-seconds", LEASE_SECONDS)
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

    def busy_worker(self):
        busy = [index for index, worker in enumerate(self.workers) if trainers_of(worker)]
        return [self.chance.choice(busy)] if busy else None

    def fault_kill_trainer(self, index):
        self._signal_trainer(index, signal.SIGKILL)

    def fault_stop_trainer(self, index):
        self._signal_trainer(index, signal.SIGSTOP)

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
        for submission in self.submissions:
            submission.result()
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


def newest_checkpoints(runs):
    """By job, the newest complete step in its newest attempt's folder, or else its link's."""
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


@pytest.fixture(params=["fake", "postgres", "real"])
def workload(request, tmp_path):
    """The trainer, a job's keys, a database's URL, and how many faults the short form has."""
    keys = {"name": "step_ms=10 exclusive=1", "data": tmp_path / "data", "steps": 150}
    if request.param == "fake":
        return FAKE_TRAINER, keys, None, 15
    if request.param == "postgres":
        return FAKE_TRAINER, keys, request.getfixturevalue("postgres").new_database(), 4
    keys = json.loads(request.getfixturevalue("small_job").read_text())
    return BIN / "dsv-trainer", keys | {"steps": 100, "parallel.layout": "ulysses"}, None, 3


def test_jobs_survive_random_faults(start_service, new_link, workload):
    trainer, keys, database, short_form = workload
    chance = random.Random(int(os.environ.get("DSV_FAULT_SEED", "1")))
    flags = ("--lease-seconds", LEASE_SECONDS, "--set-aside-seconds", 0.5)
    service = start_service(0, flags, trainer=trainer, database=database)
    saboteur = Saboteur(service, new_link, chance)
    keys |= {"checkpoint.every_steps": 10, "scheduling.max_restarts": 1000}

    def submit(ranks, priority=0):
        spec = keys | {"parallel.ranks": ranks, "scheduling.priority": priority}
        return service.client.submit(spec, request_id=str(uuid.uuid4())).job_id

    def losses(job_id):
        return [(line["step"], line["loss"]) for line in read_metrics(service.output(job_id))]

    unbroken = {ranks: submit(ranks) for ranks in (1, 2)}
    unbroken = {ranks: losses(service.client.wait(job).job_id) for ranks, job in unbroken.items()}

    faults, submissions, struck = [], saboteur.submissions, collections.Counter()
    sightings = collections.defaultdict(list)
    with ThreadPoolExecutor() as pool:

        def target():
            # Submissions run beside the faults, so some meet a coordinator that is dying.
            waiting = sum(not job.HasField("end_time") for job in service.client.jobs())
            if waiting < 3 and all(submission.done() for submission in submissions):
                submissions.append(pool.submit(submit, chance.choice((1, 2)), chance.randrange(2)))
            return saboteur.busy_worker()

        for _ in range(int(os.environ.get("DSV_FAULTS", short_form))):
            # Every kind comes once before any comes twice.
            faults = faults or chance.sample(saboteur.faults, len(saboteur.faults))
            time.sleep(chance.uniform(0, 1 if trainer == FAKE_TRAINER else 8))
            fault = faults.pop()
            fault(*wait_until(target, "a running rank"))
            struck[fault.__name__] += 1
            for job_id, step in newest_checkpoints(saboteur.runs).items():
                sightings[job_id].append((time.time_ns(), step))
    acknowledged = [submission.result() for submission in submissions]

    jobs = [service.wait_for_state(job_id, "succeeded") for job_id in acknowledged]
    assert len(list(service.client.jobs())) == len(set(acknowledged)) + len(unbroken)
    for job in jobs:
        assert losses(job.job_id) == unbroken[job.spec.parallel.ranks]
        assert len(losses(job.job_id)) == job.spec.steps
        assert all(Path(checkpoint.path).is_dir() for checkpoint in job.checkpoints)
        assert [checkpoint.step for checkpoint in job.checkpoints][-1:] == [job.spec.steps]
        events = list(service.client.watch(job.job_id))
        check_history(events, sightings[job.job_id], struck["fault_restore_backup"] > 0)
    assert not (service.data / "overlaps").exists(), "two ranks shared a slot"
    wait_until(lambda: not any(map(trainers_of, saboteur.started)), "the last ranks' end", 60)

    def all_free():
        workers = [w for w in service.client.workers() if w.state == api.WORKER_STATE_READY]
        slots = itertools.chain.from_iterable(worker.slots for worker in workers)
        return [slot.job_id for slot in slots] == [""] * WORKERS

    wait_until(all_free, "every slot to be free", 60)
    print(f"{dict(struck)}: {len(jobs)} jobs in {sum(job.attempt for job in jobs)} attempts")
