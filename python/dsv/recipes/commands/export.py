"""`dsv export` for a recipe's checkpoint."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from dsv.attention.export import FILE_NAME as ATTENTION_FILE
from dsv.errors import UsageError
from dsv.job.checkpoints import sync_tree
from dsv.recipes import lora_file, setup
from dsv.recipes.commands import stored_run
from dsv.v1.checkpoint_pb2 import CheckpointState


def export(options: argparse.Namespace) -> None:
    out: Path = options.out.absolute()
    as_file = out.suffix == ".safetensors"
    if out.exists() and (as_file or not out.is_dir() or any(out.iterdir())):
        raise UsageError(
            f"--out is {out}, which exists; allowed: a new or empty folder, or a new "
            ".safetensors file"
        )
    state = stored_run.read_state(options)
    has_lora = state.job.lora.rank > 0
    if options.merge_lora and not has_lora:
        raise UsageError("--merge-lora is set, but the job has no LoRA")
    whole = options.merge_lora or not has_lora
    if whole and as_file:
        raise UsageError(f"--out is {out}; allowed for a recipe's whole model: a folder")
    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float32
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f"{out.name}.partial-") as scratch:
        (folder := Path(scratch, "export")).mkdir()
        if whole:
            _write_model(folder, state, options, dtype)
        else:
            lora_file.write(folder / lora_file.NAME, stored_run.read_weights(options), state, dtype)
        if (options.checkpoint / ATTENTION_FILE).is_file():
            shutil.copy(options.checkpoint / ATTENTION_FILE, folder)
        # No pipeline of diffusers samples a causal model.
        if state.job.recipe == "distill" and not state.job.causal.chunk_frames and not as_file:
            family = stored_run.open_family(state.job, state)
            steps, shift = family.spec.distill.student_steps, family.spec.training.timestep_shift
            for name, scheduler in family.student_schedulers(steps, shift).items():
                scheduler.save_pretrained(folder / name)
        sync_tree(folder)
        (folder / lora_file.NAME if as_file else folder).rename(out)
    if needs := lora_file.sampling_needs(state.job):
        listed = ", ".join(f"{key} {value}" for key, value in needs.items())
        print(
            f"note: these weights must be sampled as they learnt, with {listed}.", file=sys.stderr
        )


def _write_model(
    folder: Path, state: CheckpointState, options: argparse.Namespace, dtype: torch.dtype
) -> None:
    family = stored_run.open_family(state.job, state)
    transformer = stored_run.checked_base(
        family.load(setup.transformer_folder(state.job), dtype), state, options
    )
    weights = stored_run.read_weights(options)
    with torch.no_grad():
        for name, weight in transformer.named_parameters():
            down, up = (name.replace(".weight", f".lora_{part}.weight") for part in "AB")
            if not state.job.lora.rank:
                weight.copy_(weights[name])
            elif down in weights:
                weight.copy_(weight + lora_file.scale(state.job) * weights[up] @ weights[down])
    transformer.save_pretrained(folder, max_shard_size=options.max_file_size)  # type: ignore[operator]
