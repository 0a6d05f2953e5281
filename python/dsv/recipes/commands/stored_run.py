"""Reads a recipe's checkpoint and its pretrained model, as the command's options direct."""

import argparse
from pathlib import Path

from torch import nn

from dsv.errors import UsageError
from dsv.recipes import checkpoint, setup
from dsv.recipes.batch import Tensors
from dsv.recipes.family import Family
from dsv.v1.checkpoint_pb2 import CheckpointState
from dsv.v1.job_spec_pb2 import JobSpec


def read_state(options: argparse.Namespace) -> CheckpointState:
    state = checkpoint.read_state(options.checkpoint)
    if options.model:
        state.job.model.pretrained = str(options.model.absolute())
        if (options.model / "vae").is_dir():
            state.data.model = state.job.model.pretrained
    if options.pretrained:
        state.job.model.pretrained = str(options.pretrained.absolute())
    # `dsv train` prepares the data inside the run's folder, so the data moves with the run.
    file, run = Path(state.data.file), Path(state.job.output)
    if run.is_absolute() and file.is_relative_to(run) and not file.exists():
        moved = (folder / file.relative_to(run) for folder in options.checkpoint.resolve().parents)
        state.data.file = str(next(filter(Path.is_file, moved), file))
    return state


def open_family(job: JobSpec, state: CheckpointState) -> Family:
    if not Path(job.model.pretrained).exists():
        raise UsageError(
            f"the pretrained model {job.model.pretrained} is missing; name its folder with --model"
        )
    return setup.open_family(job, state.data)


def read_weights(options: argparse.Namespace) -> Tensors:
    averaged = options.weights == "ema" if options.weights else None
    return checkpoint.read_student(options.checkpoint, averaged)


def checked_base(
    transformer: nn.Module, state: CheckpointState, options: argparse.Namespace
) -> nn.Module:
    compare = state.job.lora.rank and not options.allow_changed_inputs
    if compare and setup.fingerprint(transformer) != state.experts[0].base_fingerprint:
        raise UsageError(
            f"the weights in {state.job.model.pretrained} are not those that the LoRA was trained "
            "on; name those with --model, or give --allow-changed-inputs"
        )
    return transformer
