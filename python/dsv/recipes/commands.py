"""`dsv sample` and `dsv export` for a recipe's checkpoint, and `dsv train`'s check of a job."""

import argparse
import itertools
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from dsv.attention.export import FILE_NAME as ATTENTION_FILE
from dsv.encoders import open_encoder
from dsv.errors import UsageError
from dsv.job.checkpoints import sync_tree
from dsv.recipes import checkpoint, lora_file, samples, settings, setup
from dsv.recipes.batch import Tensors
from dsv.recipes.data import on_device, read_tensors
from dsv.recipes.family import Family
from dsv.recipes.models import build_models
from dsv.recipes.objective import find_objective
from dsv.recipes.placement import Mesh, join_ranks, place
from dsv.v1.checkpoint_pb2 import CheckpointState, DataSummary
from dsv.v1.job_spec_pb2 import JobSpec

_LARGEST_SAMPLE_BYTES = 2**30


def check(job: Path, encoders: str | None) -> None:
    """Refuses a wrong job before its data is encoded, which may take hours."""
    space = open_encoder(encoders, "cpu").space
    data = DataSummary(model=space.model, stride=space.stride, shape=(1, 1, 1))
    family = setup.open_family(JobSpec.FromString(job.read_bytes()), data)
    family.chosen_layers()
    samples.check(family)


def sample(options: argparse.Namespace) -> None:
    out: Path = options.out
    _check_sample_file(out, options.overwrite)
    _set_up_device(options)
    state = _read_state(options)
    beside = _example_clip(state, out) if options.beside else None
    family = _open_family(_sampling_job(state.job, options), state)
    join_ranks()
    spec, mesh = family.spec, Mesh(family.spec)
    prompts = samples.encode(family, mesh.device)
    transformer = _checked(setup.load_transformer(family), state, options)
    attention = setup.enable_attention(transformer, spec, mesh, state.data.max_tokens)
    if options.attention == "dsv":
        if not (options.checkpoint / ATTENTION_FILE).is_file():
            raise UsageError("--attention is dsv, but the run had not gone sparse; allowed: dense")
        attention.load(options.checkpoint)
    attention.force_dense = options.attention == "dense"

    models = build_models(transformer, family, ["student"])
    weights = _read_weights(options)
    if options.lora_strength is not None:
        if not spec.lora.rank:
            raise UsageError("--lora-strength is given, but the job has no LoRA")
        weights |= {n: options.lora_strength * w for n, w in weights.items() if ".lora_B." in n}
    models["student"].set_weights(weights)
    tokens = setup.count_tokens(transformer, prompts.shape) + family.other_tokens(prompts.shape)
    place(models, mesh, tokens, training=False)
    objective = find_objective(spec)(spec, family, models, on_device(prompts.negative, spec))
    with torch.no_grad():
        clip = samples.generate(objective, prompts, 0)
        if out.exists() and not options.overwrite:
            _set_aside(out)
        samples.write(family, clip, out, mesh.device, beside)
    torch.distributed.destroy_process_group()


def export(options: argparse.Namespace) -> None:
    out: Path = options.out.absolute()
    as_file = out.suffix == ".safetensors"
    if out.exists() and (as_file or not out.is_dir() or any(out.iterdir())):
        raise UsageError(
            f"--out is {out}, which exists; allowed: a new or empty folder, or a new "
            ".safetensors file"
        )
    state = _read_state(options)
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
            lora_file.write(folder / lora_file.NAME, _read_weights(options), state, dtype)
        if (options.checkpoint / ATTENTION_FILE).is_file():
            shutil.copy(options.checkpoint / ATTENTION_FILE, folder)
        # No pipeline of diffusers samples a causal model.
        if state.job.recipe == "distill" and not state.job.causal.chunk_frames and not as_file:
            family = _open_family(state.job, state)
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


def _check_sample_file(out: Path, overwrite: bool) -> None:
    if out.suffix not in (".mp4", ".safetensors") or out.is_dir():
        raise UsageError(f"--out is {out}; allowed: an .mp4 file or a .safetensors file")
    if out.exists() and not overwrite and not _is_sample(out):
        raise UsageError(
            f"{out} exists and is not an earlier sample; choose another --out, or replace it "
            "with --overwrite"
        )
    out.parent.mkdir(parents=True, exist_ok=True)  # If this fails, it does so before the work.


def _set_up_device(options: argparse.Namespace) -> None:
    kind, _, index = options.device.partition(":")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        gpus = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        raise UsageError(f"--device is {options.device}; allowed here: {', '.join(['cpu', *gpus])}")
    if options.threads:
        torch.set_num_threads(options.threads)


def _example_clip(state: CheckpointState, out: Path) -> Path:
    if out.suffix != ".mp4":
        raise UsageError(f"--out is {out}; allowed with --beside: an .mp4 file")
    if not (file := Path(state.data.file)).is_file():
        raise UsageError(f"--beside needs the run's prepared clip {file}, which is gone")
    if "video" not in read_tensors(file):
        raise UsageError("--beside needs a training clip, but the run learnt from prompts alone")
    return file


def _read_state(options: argparse.Namespace) -> CheckpointState:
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


def _open_family(job: JobSpec, state: CheckpointState) -> Family:
    if not Path(job.model.pretrained).exists():
        raise UsageError(
            f"the pretrained model {job.model.pretrained} is missing; name its folder with --model"
        )
    return setup.open_family(job, state.data)


def _read_weights(options: argparse.Namespace) -> Tensors:
    averaged = options.weights == "ema" if options.weights else None
    return checkpoint.read_student(options.checkpoint, averaged)


def _checked(
    transformer: nn.Module, state: CheckpointState, options: argparse.Namespace
) -> nn.Module:
    compare = state.job.lora.rank and not options.allow_changed_inputs
    if compare and setup.fingerprint(transformer) != state.experts[0].base_fingerprint:
        raise UsageError(
            f"the weights in {state.job.model.pretrained} are not those that the LoRA was trained "
            "on; name those with --model, or give --allow-changed-inputs"
        )
    return transformer


def _sampling_job(run: JobSpec, options: argparse.Namespace) -> JobSpec:
    """The run's job on one device, with the options in place of its `samples` keys."""
    if run.recipe == "distill":
        for name in ("steps", "guidance", "shift", "negative_prompt"):
            if getattr(options, name) is not None:
                raise UsageError(
                    f"--{name.replace('_', '-')} is given, but a distilled model has learnt its "
                    "steps and its guidance; leave it out"
                )
    keys = {
        key: value
        for key, value in settings.named_keys(run).items()
        if not key.startswith(("parallel.", "training.stream_blocks", "training.memory_limit"))
    }
    device = "gpu" if torch.cuda.is_available() else "cpu"
    if device != keys.get("scheduling.device") and keys.get("training.precision") != "fp64":
        keys.pop("training.precision", None)
    # The run's images belong to the run's prompts.
    if options.prompt is not None or options.image:
        keys |= {"samples.images": [], "samples.last_images": []}
    for key in ("samples.prompts", "samples.images", "samples.last_images"):
        keys[key] = keys.get(key, [])[:1]
    given = {
        "prompts": None if options.prompt is None else [options.prompt],
        "images": options.image and [str(options.image)],
        "last_images": options.last_image and [str(options.last_image)],
        "denoising_steps": options.steps,
        **{name: getattr(options, name) for name in ("negative_prompt", "frames", "size")},
        **{name: getattr(options, name) for name in ("guidance", "shift", "seed")},
    }
    keys |= {f"samples.{name}": value for name, value in given.items() if value is not None}
    return settings.job_spec(keys | {"scheduling.device": device, "training.compile": False})


def _write_model(
    folder: Path, state: CheckpointState, options: argparse.Namespace, dtype: torch.dtype
) -> None:
    family = _open_family(state.job, state)
    transformer = _checked(family.load(setup.transformer_folder(state.job), dtype), state, options)
    weights = _read_weights(options)
    with torch.no_grad():
        for name, weight in transformer.named_parameters():
            down, up = (name.replace(".weight", f".lora_{part}.weight") for part in "AB")
            if not state.job.lora.rank:
                weight.copy_(weights[name])
            elif down in weights:
                weight.copy_(weight + lora_file.scale(state.job) * weights[up] @ weights[down])
    transformer.save_pretrained(folder, max_shard_size=options.max_file_size)  # type: ignore[operator]


def _set_aside(file: Path) -> None:
    """Renames an earlier sample, such as cat.mp4, to the first free name of the form cat.1.mp4."""
    names = (file.with_suffix(f".{number}{file.suffix}") for number in itertools.count(1))
    kept = file.rename(next(name for name in names if not name.exists()))
    print(f"note: the earlier sample is now {kept}.", file=sys.stderr)


def _is_sample(file: Path) -> bool:
    small = file.stat().st_size <= _LARGEST_SAMPLE_BYTES
    return small and samples.SAMPLE_MARK.encode() in file.read_bytes()
