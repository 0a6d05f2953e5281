"""Runs a recipe as a job: it resumes, trains, validates, samples and saves."""

import hashlib
import json
import math
import tempfile
from collections.abc import Sequence
from concurrent import futures
from pathlib import Path

import torch
from torch import distributed

from dsv.diffusers.enable import find_model
from dsv.errors import UsageError
from dsv.job import Job
from dsv.recipes import checkpoint, lora_file, samples, settings, setup
from dsv.recipes.batch import Streams, Tensors
from dsv.recipes.data import JobData, Loader, datasets_of, on_device
from dsv.recipes.family import Family
from dsv.recipes.models import build_models, transformers_of
from dsv.recipes.objective import find_objective
from dsv.recipes.placement import Mesh, place
from dsv.recipes.trainer import Trainer
from dsv.v1.checkpoint_pb2 import CheckpointState
from dsv.v1.job_spec_pb2 import JobSpec
from dsv.v1.training_spec_pb2 import ModelSpec

_MOST_SKIPPED_STEPS = 10
# A resumed run must keep these keys, since its weights mean something else under other values.
_FIXED_KEYS = ("recipe", "lora.rank", "lora.alpha", "lora.layers", "causal.chunk_frames")
# These keys say where one attempt starts and writes, so a change in them is no news.
_KEYS_OF_ONE_ATTEMPT = (
    "output",
    "checkpoint.resume_from",
    "checkpoint.inherit_settings",
    "checkpoint.allow_changed_inputs",
)


def train(asked: JobSpec, job: Job) -> None:
    """Every rank calls this. A job that cannot run as it was asked raises UsageError."""
    run = Run(asked, job)
    spec, trainer, state = run.spec, run.trainer, run.state
    first = {}
    if not job.checkpoint:
        first = run.validate("initial_") if spec.validation.every_steps else {}
        if spec.samples.at_start:
            run.sample()

    drawn = job.step * spec.training.batch_size + state.draw_offset
    for step, batches in zip(job.steps(), run.loader.steps(drawn), strict=False):
        metrics, report = trainer.step(step, batches)
        if math.isfinite(loss := metrics.pop("loss")) and trainer.objective.watched_term:
            loss = metrics[trainer.objective.watched_term]
        tokens = sum(run.tokens(batch.latents["video"].shape[2:]) for batch in batches)
        job.report(report, loss=loss, tokens=tokens * trainer.mesh.groups, **metrics, **first)
        first = {}

        state.skipped_in_a_row = 0 if math.isfinite(loss) else state.skipped_in_a_row + 1
        if state.skipped_in_a_row >= _MOST_SKIPPED_STEPS:
            raise UsageError(
                f"the loss or a gradient was not finite in {_MOST_SKIPPED_STEPS} steps in a row; "
                "resume from a checkpoint with a lower optimizer.learning_rate"
            )
        if _is_due(step, spec.validation.every_steps, spec.steps):
            job.report(loss=loss, **run.validate())
        # A checkpoint that is due comes first, since sampling may take long.
        if job.should_save:
            run.save()
        if _is_due(step, spec.samples.every_steps, spec.steps):
            run.sample()
    if job.finished:
        run.data.hold(job.output.parent, held=False)


class Run:
    """All that one rank needs for a job, restored from the job's checkpoint if it has one."""

    def __init__(self, asked: JobSpec, job: Job) -> None:
        self.job = job
        resumed = _newest_intact_state(job)
        self.data = _open_data(asked, resumed)
        self.state = CheckpointState(job=asked, data=self.data.summary())
        family = setup.open_family(asked, self.state.data)
        self.spec = spec = family.spec
        if spec.recipe == "distill":  # The student's levels must outlast any change of a default.
            self.state.job.distill.student_steps = spec.distill.student_steps
            self.state.job.training.timestep_shift = spec.training.timestep_shift
        needs_images = family.needs_image or asked.training.image_share
        for folder in self.data.folders:
            if folder.is_prompt_list and (find_objective(spec).needs_clips or needs_images):
                raise UsageError(
                    f"{folder.path} holds only prompts, but this job needs clips; allowed with "
                    "prompts: the recipe distill, a text-to-video model and no training.image_share"
                )
            family.check_data(folder.manifest)
        for unheld in self.data.hold(job.output.parent, held=True):
            job.warn(f"cannot write in {unheld}, so --prune may delete this run's clips there")
        mesh = Mesh(spec)
        self.loader = Loader(self.data, family, mesh)
        self.prompts = self._encode_prompts(family, mesh)
        self.trainer = self._build_trainer(family, mesh)
        if job.checkpoint and resumed:
            self._continue_from(resumed)
            checkpoint.resume(job.checkpoint, self.trainer, resumed)
        job.attach(self.trainer.attention)
        job.validation_set = self._name_validation_set()

    def tokens(self, shape: Sequence[int]) -> int:
        return setup.count_tokens(self.trainer.objective.student.transformer, shape)

    def validate(self, prefix: str = "") -> dict[str, float]:
        """Only a metric called validation_loss decides which checkpoint is the run's best."""
        if not (clips := self.loader.validation_clips):
            return {}
        name = "validation_loss" if self.trainer.objective.lower_is_better else "held_out_loss"
        return {prefix + name: self.trainer.validate(self.loader.validation(), clips)}

    def sample(self) -> None:
        """All ranks generate each video, since FSDP needs them all in every pass."""
        assert self.prompts is not None
        objective = self.trainer.objective
        for index, text in enumerate(self.prompts.texts):
            with self.trainer.inference():
                clip = samples.generate(objective, self.prompts, index)
            if self.trainer.mesh.rank == 0:
                self._add_sample(clip, text)
            distributed.all_reduce(torch.zeros(1))  # The others wait on the CPU, which is patient.

    def save(self) -> None:
        self.state.step = self.job.step
        for model in self.state.experts:
            model.updates = self.trainer.optimizers[model.name].updates
        self.state.updates = self.trainer.optimizers["student"].updates
        with self.job.saving() as folder:
            checkpoint.save(folder, self.trainer, self.state)

    def _add_sample(self, clip: Streams, prompt: str) -> None:
        """Decoding on the CPU may take many minutes, so a thread does it while we report."""
        with tempfile.TemporaryDirectory() as folder, futures.ThreadPoolExecutor(1) as decoder:
            video, family = Path(folder, "sample.mp4"), self.trainer.objective.family
            decoding = decoder.submit(samples.write, family, clip, video, self.trainer.mesh.device)
            while futures.wait([decoding], timeout=1).not_done:
                self.job.keep_alive()
            try:
                decoding.result()
            except (UsageError, OSError) as error:  # A lost sample must not end the training.
                self.job.warn(f"a sample of step {self.job.step} was not decoded: {error}")
            else:
                self.job.add_sample(video, prompt)

    def _name_validation_set(self) -> str:
        """The name changes with the held-out clips, and with whatever decides their loss."""
        keys = settings.named_keys(self.spec.training)
        words = ("timestep", "logit", "image", "audio", "guidance")
        facts = [self.state.data.fingerprint, self.loader.validation_clips]
        facts += [item for item in keys.items() if any(word in item[0] for word in words)]
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    def _encode_prompts(self, family: Family, mesh: Mesh) -> samples.Prompts | None:
        """Only rank 0 loads the text encoder, and it does so before the model takes the memory."""
        wanted, objective = self.spec.samples, find_objective(self.spec)
        negative = wanted.negative_prompt and objective.trains_with_negative_prompt(self.spec)
        if not (wanted.every_steps or wanted.at_start or negative):
            return None
        box = [samples.encode(family, mesh.device) if mesh.rank == 0 else None]
        distributed.broadcast_object_list(box)
        return box[0]

    def _build_trainer(self, family: Family, mesh: Mesh) -> Trainer:
        spec, job, kind = self.spec, self.job, find_objective(self.spec)
        transformer = setup.load_transformer(family)
        base = setup.fingerprint(transformer) if spec.lora.rank or kind.frozen else 0
        for name in kind.trained:
            self.state.experts.add(name=name, base_fingerprint=base)
        tokens = setup.count_tokens(transformer, self.data.largest_shape())
        self.state.data.max_tokens = job.started.max_tokens = tokens
        sizes = find_model(transformer).sizes
        job.started.model.MergeFrom(ModelSpec(pretrained=spec.model.pretrained, **sizes))
        job.started.parameters = sum(weight.numel() for weight in transformer.parameters())

        setup.enable_attention(transformer, spec, mesh, tokens)
        models = build_models(transformer, family, kind.trained, kind.frozen)
        if spec.distill.student and not job.checkpoint:
            models["student"].set_weights(_starting_student(spec, base))
        others = family.other_tokens(self.data.largest_shape())
        plan = place(models, mesh, tokens * kind.clip_copies + others, training=True)
        job.started.predicted_peak_bytes = plan.peak_bytes
        job.started.memory_savings = plan.describe_savings(sizes["blocks"])
        for transformer in transformers_of(models):
            transformer.register_forward_pre_hook(lambda *_: job.keep_alive())

        negative = self.prompts.negative if self.prompts else self.data.empty_caption()
        return Trainer(kind(spec, family, models, on_device(negative, spec)), mesh)

    def _continue_from(self, resumed: CheckpointState) -> None:
        """Checks that the job is the run that it resumes, and takes over its place in the data."""
        _check_same_base(resumed, self.state.experts[0].base_fingerprint, self.spec)
        before, now = settings.named_keys(resumed.job), settings.named_keys(self.state.job)
        for key in sorted(before.keys() | now.keys()):
            old, new = (_spell(keys.get(key, "")) for keys in (before, now))
            if old != new and key in _FIXED_KEYS:
                raise UsageError(f"{key} is {new!r}; allowed: {old!r}, as in the resumed run")
            if old != new and not key.startswith(_KEYS_OF_ONE_ATTEMPT):
                self.job.started.changed_settings.add(key=key, before=old, now=new)
        fewer = (resumed.job.training.batch_size or 1) - self.spec.training.batch_size
        self.state.draw_offset = resumed.draw_offset + resumed.step * fewer
        self.state.skipped_in_a_row = resumed.skipped_in_a_row


def _newest_intact_state(job: Job) -> CheckpointState | None:
    while job.checkpoint:
        try:
            return checkpoint.read_state(job.checkpoint)
        except checkpoint.DamagedError as damage:
            if not job.fall_back():
                raise
            job.warn(f"{damage}; the run resumes from step {job.step}")
    return None


def _starting_student(spec: JobSpec, base: int) -> Tensors:
    state = checkpoint.read_state(start := Path(spec.distill.student))
    if spec.lora.rank and state.job.lora.rank == spec.lora.rank:
        _check_same_base(state, base, spec)
        if lora_file.scale(state.job) != lora_file.scale(spec):
            raise UsageError(f"lora.alpha is {spec.lora.alpha}; allowed: that of distill.student")
    return checkpoint.read_student(start)


def _open_data(spec: JobSpec, resumed: CheckpointState | None) -> JobData:
    """A resumed run keeps the clips that it began with, even if its folders have gained others."""
    versions = {}
    if resumed and not spec.checkpoint.allow_changed_inputs:
        folders = [dataset.data for dataset in datasets_of(resumed.job)]
        if len(folders) == len(now := datasets_of(spec)):
            # If a folder is gone, the one that the job lists in its place is that folder, moved.
            pairs = zip(folders, now, strict=True)
            folders = [old if Path(old).exists() else new.data for old, new in pairs]
        versions = dict(zip(folders, resumed.data.fingerprint.split("+"), strict=True))
    data = JobData(spec, versions)
    for folder in data.folders:
        if versions.get(str(folder.path), folder.fingerprint) != folder.fingerprint:
            raise UsageError(
                f"{folder.path} no longer has the clips that this run began with; to resume on its "
                "present clips, set checkpoint.allow_changed_inputs"
            )
    return data


def _check_same_base(earlier: CheckpointState, fingerprint: int, spec: JobSpec) -> None:
    changed = earlier.experts[0].base_fingerprint != fingerprint
    if changed and not spec.checkpoint.allow_changed_inputs:
        raise UsageError(
            f"the weights in {spec.model.pretrained} are not those that the earlier run trained "
            "on; to use them anyway, set checkpoint.allow_changed_inputs"
        )


def _spell(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _is_due(step: int, every: int, last: int) -> bool:
    return every > 0 and (step % every == 0 or step == last)
