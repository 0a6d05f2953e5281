"""The job as a training script sees it."""

import math
import os
import re
import shutil
import signal
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, SupportsFloat

from dsv.files import sync
from dsv.job import checkpoints, settings
from dsv.job.attention import AttachedAttention
from dsv.job.link import DaemonLink, FolderLink, Link
from dsv.job.ranks import Ranks
from dsv.v1 import trainer_pb2
from dsv.v1.job_spec_pb2 import JobSpec
from dsv.v1.statistics_pb2 import STAGE_DENSE, StepMetrics
from dsv.v1.trainer_pb2 import TrainerEvent

if TYPE_CHECKING:
    from dsv.attention import SparseAttention, StepReport

# These metrics have their own fields in StepMetrics, because DSV itself interprets them.
_KNOWN_METRICS = (
    "validation_loss",
    "initial_validation_loss",
    "learning_rate",
    "gradient_norm",
    "tokens",
)
_METRIC_NAME = re.compile(r"[\w./-]{1,64}", re.ASCII)
_MAX_METRICS = 64
_TIMED_CHECKPOINTS_KEPT = 3
_DEFAULT_STEPS = 1000  # A job file has the same default.


class _Agreement(NamedTuple):
    """What the ranks have told each other about a step."""

    is_best: bool
    """The step has the lowest validation loss since the ranks started."""
    is_overdue: bool
    """A checkpoint is due under `checkpoint.every_minutes`."""
    has_layout: bool
    """Rank 0 has a new layout (an assignment of attention heads to ranks) from the coordinator."""
    attention_seconds: list[float]


class Job:
    """Every rank must call the same methods in the same order, unless a method says otherwise."""

    output: Path
    """A folder for the script's own results. It stays the same across restarts."""
    checkpoint: Path | None
    """The folder to resume from, with the files written in `saving`, or None on a fresh start."""
    step: int
    """The current step. Outside the loop, it is the last completed step."""
    total_steps: int
    finished = False
    """Whether the loop has taken its last step. It stays false if the job was told to stop."""
    spec: JobSpec
    """The job's settings. Without a cluster, only `output`, `steps` and `checkpoint` are set."""
    started: trainer_pb2.TrainingStarted
    """The model's description, which is sent with the first step. A script may add to it."""
    validation_set = ""
    """A name for the validation data. Validation losses are compared only within one name."""

    def __init__(self, output: Path, steps: int | None, save_every: int) -> None:
        self._ranks = Ranks()
        self._link: Link
        if descriptor := os.environ.get("DSV_CHANNEL_FD"):
            self._link = DaemonLink(int(descriptor))
            _check_steps(steps, self._link.spec.steps)
        else:
            self._link = FolderLink(output, steps or _DEFAULT_STEPS, save_every, self._ranks)
        self.spec, self.started = self._link.spec, trainer_pb2.TrainingStarted()
        self.checkpoint, self.output = self._link.checkpoint, Path(self.spec.output, "files")
        self.step = (self.checkpoint and checkpoints.step_of(self.checkpoint)) or 0
        self.total_steps = self._last_step = self.spec.steps
        self._resumed_step = self._saved_step = self.step
        self._saved_at = time.perf_counter()
        self._attention = AttachedAttention(self._ranks, isinstance(self._link, DaemonLink))
        self._announced = self._looping = self._terminated = self._stopping = False
        self._agreement: _Agreement | None = None
        self._lowest_validation_loss = math.inf
        self._timed_checkpoints: list[Path] = []
        self._began = time.perf_counter()
        self._metrics: StepMetrics | None = None
        self._names: set[str] = set()
        self._warned: set[str] = set()
        self._samples = 0

    def attach(self, *attention: "SparseAttention") -> None:
        """Adds attention modules that did not exist yet at `connect`. Call it before the loop."""
        if self._looping or self._announced:
            raise RuntimeError("job.attach must come before job.steps")
        self._attention.add(attention)

    def fall_back(self) -> bool:
        """Switches from a damaged `checkpoint` to the previous one, or else returns False."""
        for older in map(Path, self._link.older_checkpoints):
            if (step := checkpoints.step_of(older) or 0) < self.step:
                self.checkpoint = older
                self.step = self._resumed_step = self._saved_step = step
                return True
        return False

    def steps(self) -> Iterator[int]:
        """Yields the steps after the checkpoint, counted from 1, until the job ends or stops.

        A job that is told to stop leaves the loop after a step in which `should_save` was true.
        """
        with self._in_loop():
            while True:
                was_asked_to_save = self._stopping
                self._end_step()
                self.finished = self.step >= self._last_step
                saved = self.step == self._saved_step
                if self.finished or was_asked_to_save or (self._stopping and saved):
                    break
                self.step, self._samples, self._agreement = self.step + 1, 0, None
                self._began = time.perf_counter()
                yield self.step
        if self.step != self._saved_step:
            self._warn(f"the script wrote no checkpoint at its last step, {self.step}")
        self._announce()
        done = self.total_steps if self.finished else self.step
        self._link.send(TrainerEvent(finished=trainer_pb2.TrainingFinished(step=done)))

    def report(
        self, *attention: "StepReport", loss: SupportsFloat, **metrics: SupportsFloat
    ) -> None:
        """Records this step. Only rank 0's loss and metrics are kept.

        `attention` is what each module's `step` returned. A second call in a step adds metrics.
        """
        if not self._looping:
            raise RuntimeError("job.report must be called inside the loop over job.steps()")
        for name in metrics.keys() - self._names:
            if not _METRIC_NAME.fullmatch(name) or len(self._names) == _MAX_METRICS:
                raise ValueError(
                    f"a metric is called {name!r}; allowed: {_MAX_METRICS} names in all, each of "
                    "1 to 64 ASCII letters, digits and the characters _ . / -"
                )
            self._names.add(name)
        first = self._metrics is None
        step = self._metrics = self._metrics or StepMetrics(
            step=self.step, stage=STAGE_DENSE, density=1
        )
        self._attention.record(attention, step)
        if self._ranks.rank != 0:
            return
        step.loss = _number(loss)
        step.skipped = not math.isfinite(step.loss)
        for name, value in ({"loss": step.loss} | metrics).items():
            if not math.isfinite(number := _number(value)):
                self._warn(f"{name} is {number} at step {self.step}", once_for=name)
            elif name in _KNOWN_METRICS:
                setattr(step, name, int(number) if name == "tokens" else number)
            elif name != "loss":
                step.metrics[name] = number
        if self.validation_set and metrics.keys() & {"validation_loss", "initial_validation_loss"}:
            step.validation_set = self.validation_set
        if first:
            step.step_seconds = time.perf_counter() - self._began

    @property
    def should_save(self) -> bool:
        """Whether to write a checkpoint now. Every rank must read this, after calling `report`."""
        if self.step == self._saved_step:
            return False
        if not self._looping:
            return self._is_scheduled()
        agreed = self._agree()
        return agreed.is_best or agreed.is_overdue or self._stopping or self._is_scheduled()

    @contextmanager
    def saving(self) -> Iterator[Path]:
        """Yields an empty folder, which becomes a checkpoint once every rank has left the block."""
        if self.step == self._saved_step:
            raise RuntimeError(f"nothing has been trained since step {self.step} was saved")
        final = checkpoints.checkpoint_path(self._link.attempt, self.step)
        partial = final.with_suffix(".partial")
        if self._ranks.rank == 0:
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
        self._send_step()
        self._ranks.wait()
        yield partial
        self.keep_alive()
        self._ranks.wait()
        if not any(partial.iterdir()):
            raise RuntimeError(f"no rank wrote anything in {partial}")
        if self._ranks.first_on_node:
            checkpoints.sync_tree(partial)
        self._ranks.wait()
        if self._ranks.rank == 0:
            self._announce()
            self._link.prepare_checkpoint()
            partial.rename(final)
            sync(final.parent)
            sync(self._link.attempt)
            saved = trainer_pb2.Checkpoint(step=self.step, path=str(final))
            self._link.send(TrainerEvent(checkpoint=saved))
            self._prune_timed_checkpoints(final)
        # Reset the agreement, so that a stop requested during the save takes effect at once.
        self._saved_step, self._saved_at, self._agreement = self.step, time.perf_counter(), None

    def add_sample(self, video: str | os.PathLike[str], prompt: str = "") -> None:
        """Copies an mp4 file into the run's folder, for the dashboard. Only rank 0 calls this."""
        if self._ranks.rank != 0:
            raise RuntimeError(f"rank {self._ranks.rank} called job.add_sample; allowed: rank 0")
        if Path(video).suffix.lower() != ".mp4":
            raise ValueError(f"the sample is {video}; allowed: an .mp4 file")
        path = self._link.attempt / "samples" / f"step-{self.step:08d}-{self._samples}.mp4"
        self._samples += 1
        path.parent.mkdir(exist_ok=True)
        path.with_suffix(".txt").write_text(prompt, encoding="utf-8")
        shutil.copyfile(video, path)
        sample = trainer_pb2.Sample(step=self.step, prompt=prompt, path=str(path))
        self._link.send(TrainerEvent(sample=sample))

    def finish(self) -> None:
        """Makes this step the last one, so that the job saves and then succeeds."""
        self._last_step = self.step

    def warn(self, message: str) -> None:
        """Adds rank 0's warning to the job's events. A repeated message is ignored."""
        self._warn(message, once_for=message)

    def refuse(self, message: str) -> None:
        """Fails the job without a restart, for DSV's recipes. The process must exit soon after."""
        self._link.send(TrainerEvent(failed=trainer_pb2.TrainingFailed(message=message)))

    def keep_alive(self) -> None:
        """Reports that a long step has not hung. Any rank may call this; it is not a collective."""
        if self._looping:
            activity = trainer_pb2.ACTIVITY_TRAINING
            progress = trainer_pb2.Progress(
                activity=activity, step=self.step, process_id=os.getpid()
            )
            self._link.send(TrainerEvent(progress=progress))

    @contextmanager
    def _in_loop(self) -> Iterator[None]:
        """On the main thread, treats SIGTERM (as from Slurm or torchrun) as a request to stop."""
        catches = threading.current_thread() is threading.main_thread()
        if catches:
            before = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_terminated", True))
        self._looping = True
        try:
            yield
        finally:
            self._looping = False
            if catches:
                signal.signal(signal.SIGTERM, before or signal.SIG_DFL)

    def _agree(self) -> _Agreement:
        """Exchanges the ranks' flags and timings in one all-reduce, and caches the result."""
        if self._agreement is None:
            self.keep_alive()
            attention, first = self._attention, self._ranks.rank == 0
            attention.pushed = self._link.poll() or attention.pushed
            stop = self._terminated or self._link.stop_requested
            news = [self._record_validation(), self._is_overdue(), attention.pushed is not None]
            seconds = [0.0] * self._ranks.count
            seconds[self._ranks.rank] = attention.take_seconds()
            sums = self._ranks.sum([stop, *(first and each for each in news), *seconds])
            stops, best, overdue, layout, *seconds = sums
            self._stopping |= stops > 0
            self._agreement = _Agreement(best > 0, overdue > 0, layout > 0, seconds)
        return self._agreement

    def _record_validation(self) -> bool:
        """Returns whether this step's validation loss is the lowest since the ranks started."""
        if self._metrics is None or not self._metrics.HasField("validation_loss"):
            return False
        before = self._lowest_validation_loss
        self._lowest_validation_loss = min(before, self._metrics.validation_loss)
        return self._lowest_validation_loss < before

    def _is_scheduled(self) -> bool:
        every_steps = self.spec.checkpoint.every_steps
        return self.step % every_steps == 0 or self.step >= self._last_step

    def _is_overdue(self) -> bool:
        """Whether one more step of this length would exceed `checkpoint.every_minutes`."""
        now, limit = time.perf_counter(), 60 * self.spec.checkpoint.every_minutes
        return 0 < limit < (now - self._saved_at) + (now - self._began)

    def _prune_timed_checkpoints(self, newest: Path) -> None:
        """Deletes old checkpoints written for `every_minutes`, if no coordinator does that."""
        agreed = self._agree()
        only_timed = agreed.is_overdue and not (agreed.is_best or self._is_scheduled())
        if only_timed and isinstance(self._link, FolderLink):
            self._timed_checkpoints.append(newest)
            if len(self._timed_checkpoints) > _TIMED_CHECKPOINTS_KEPT:
                checkpoints.remove(self._timed_checkpoints.pop(0))

    def _send_step(self) -> None:
        seconds = self._agree().attention_seconds
        if self._ranks.rank == 0 and self._metrics is not None:
            self._announce()
            self._metrics.rank_attention_seconds.extend(seconds if any(seconds) else [])
            self._link.send(TrainerEvent(step=self._metrics))
            if snapshot := self._attention.take_snapshot(self.step):
                self._link.send(TrainerEvent(sparsity=snapshot))
        self._metrics = None

    def _end_step(self) -> None:
        self._send_step()
        self.keep_alive()
        refusal = self._attention.update_layout(self._agree().has_layout)
        if refusal and self._ranks.rank == 0:
            self._link.send(TrainerEvent(layout_refused=refusal))

    def _announce(self) -> None:
        """Sends `started` once. It is sent late, as attention's sizes need a forward pass first."""
        if not self._announced and self._ranks.rank == 0:
            self.started.resumed_step = self._resumed_step
            self.started.changed_settings.extend(settings.changes_since(self.checkpoint, self.spec))
            self._attention.describe(self.started)
            self._link.send(TrainerEvent(started=self.started))
        self._announced = True

    def _warn(self, message: str, once_for: str = "") -> None:
        if self._ranks.rank == 0 and once_for not in self._warned:
            self._warned.add(once_for)
            warnings.warn(message, stacklevel=3)
            self._link.send(TrainerEvent(warning=message))


def _number(value: SupportsFloat) -> float:
    return float(value.item() if hasattr(value, "item") else value)


def _check_steps(of_script: int | None, of_job: int) -> None:
    """Raises an error if the job's default `steps` would silently override the script's value."""
    if of_job == _DEFAULT_STEPS and of_script not in (None, of_job):
        raise ValueError(
            f"the script asks for {of_script} steps, but its job has the default of {of_job}; "
            f"write `steps: {of_script}` in the job file, or give dsv.job.connect no `steps`"
        )


def connect(
    *attention: "SparseAttention",
    output: str | os.PathLike[str] | None = None,
    steps: int | None = None,
    save_every: int = 500,
) -> Job:
    """Joins the job that started this script. Every rank calls it once.

    The keyword arguments apply only without a cluster, and `output` defaults to `runs/SCRIPT_NAME`.
    On a cluster, the job's `output`, `steps` and `checkpoint.every_steps` are used instead.
    """
    for name, value in (
        ("steps", _DEFAULT_STEPS if steps is None else steps),
        ("save_every", save_every),
    ):
        if not isinstance(value, int) or value < 1:
            raise ValueError(f"{name} is {value!r}; allowed: a whole number, at least 1")
    if "://" in str(output):
        raise ValueError(f"output is {output}; allowed: a folder, not a URL")
    job = Job(Path(output or Path("runs", Path(sys.argv[0]).stem)).absolute(), steps, save_every)
    job.attach(*attention)
    return job
