"""`dsv sample` for a recipe's checkpoint."""

import argparse
import itertools
import sys
from pathlib import Path

import torch

from dsv.attention.export import FILE_NAME as ATTENTION_FILE
from dsv.errors import UsageError
from dsv.recipes import samples, settings, setup
from dsv.recipes.commands import stored_run
from dsv.recipes.data import on_device, read_tensors
from dsv.recipes.models import build_models
from dsv.recipes.objective import find_objective
from dsv.recipes.placement import Mesh, join_ranks, place
from dsv.v1.checkpoint_pb2 import CheckpointState
from dsv.v1.job_spec_pb2 import JobSpec

_LARGEST_SAMPLE_BYTES = 2**30


def sample(options: argparse.Namespace) -> None:
    out: Path = options.out
    _check_sample_file(out, options.overwrite)
    _set_up_device(options)
    state = stored_run.read_state(options)
    beside = _example_clip(state, out) if options.beside else None
    family = stored_run.open_family(_sampling_job(state.job, options), state)
    join_ranks()
    spec, mesh = family.spec, Mesh(family.spec)
    prompts = samples.encode(family, mesh.device)
    transformer = stored_run.checked_base(setup.load_transformer(family), state, options)
    attention = setup.enable_attention(transformer, spec, mesh, state.data.max_tokens)
    if options.attention == "dsv":
        if not (options.checkpoint / ATTENTION_FILE).is_file():
            raise UsageError("--attention is dsv, but the run had not gone sparse; allowed: dense")
        attention.load(options.checkpoint)
    attention.force_dense = options.attention == "dense"

    models = build_models(transformer, family, ["student"])
    weights = stored_run.read_weights(options)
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


def _set_aside(file: Path) -> None:
    """Renames an earlier sample, such as cat.mp4, to the first free name of the form cat.1.mp4."""
    names = (file.with_suffix(f".{number}{file.suffix}") for number in itertools.count(1))
    kept = file.rename(next(name for name in names if not name.exists()))
    print(f"note: the earlier sample is now {kept}.", file=sys.stderr)


def _is_sample(file: Path) -> bool:
    small = file.stat().st_size <= _LARGEST_SAMPLE_BYTES
    return small and samples.SAMPLE_MARK.encode() in file.read_bytes()
