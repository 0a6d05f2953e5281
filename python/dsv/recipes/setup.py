"""From a job's keys to its family and its models, for training and for sampling alike."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

import dsv
from dsv.diffusers.enable import find_model
from dsv.encoders.model_folder import ModelFolder
from dsv.errors import UsageError
from dsv.recipes import settings
from dsv.recipes.families import find_family
from dsv.recipes.family import Family
from dsv.recipes.objective import find_objective
from dsv.recipes.placement import Mesh
from dsv.v1.checkpoint_pb2 import DataSummary
from dsv.v1.job_spec_pb2 import ATTENTION_DENSE, JobSpec
from dsv.v1.training_spec_pb2 import TrainingSpec

# Only some families read these keys. A job that gives one of them the value here asks for nothing.
_KEYS_OF_SOME_FAMILIES = {
    "training.image_share": 0,
    "training.audio_weight": None,
    "training.distilled_guidance": None,
}
_VALUES_IN_FINGERPRINT = 4096


def open_family(
    asked: JobSpec, data: DataSummary, config: Mapping[str, Any] | None = None
) -> Family:
    """The family of the job's model. Its `spec` is the job with every default filled in."""
    if config is None:
        folder = transformer_folder(asked)
        config = ModelFolder(str(folder.parent)).config(folder.name)
    spec = JobSpec()
    spec.CopyFrom(asked)
    family = find_family(config.get("_class_name", "model of no class"))(spec, config, data)
    named, defaults = settings.named_keys(asked), family.defaults()
    for key, neutral in _KEYS_OF_SOME_FAMILIES.items():
        if named.get(key, neutral) != neutral and key not in defaults:
            raise UsageError(
                f"{key} is {named[key]}, but this model cannot honour it; leave it out"
            )
    settings.set_defaults(spec, find_objective(spec).defaults(spec))
    settings.set_defaults(spec, defaults)
    settings.set_usual_defaults(spec)
    _check_timesteps(spec.training, asked.training)
    family.check_job()
    return family


def _check_timesteps(training: TrainingSpec, asked: TrainingSpec) -> None:
    if training.min_timestep >= training.max_timestep:
        raise UsageError(
            f"training.min_timestep is {training.min_timestep}; allowed: less than "
            f"training.max_timestep, which is {training.max_timestep}"
        )
    for key in settings.named_keys(asked).keys() & {"logit_mean", "logit_std"}:
        if training.timestep_sampling != "logit_normal":
            raise UsageError(
                f"training.{key} is given, but the noise levels are drawn uniformly; leave it "
                "out, or set training.timestep_sampling to logit_normal"
            )


def transformer_folder(spec: JobSpec) -> Path:
    model = Path(spec.model.pretrained)
    # LTX-2.5's `transformer` is distilled to a few steps, and `transformer_full` is for training.
    inner = [model / name for name in ("transformer_full", "transformer")]
    folder = next(filter(Path.is_dir, inner), model)
    if not (folder / "config.json").is_file():
        raise UsageError(
            f"the model is {model}; allowed: a diffusers pipeline, or its transformer's folder"
        )
    if folder.name.startswith("transformer") and folder.with_name("transformer_2").is_dir():
        raise UsageError(f"{model} has two experts; allowed with a recipe: one transformer")
    return folder


def load_transformer(family: Family) -> nn.Module:
    spec = family.spec
    dtype = settings.compute_dtype(spec) if spec.lora.rank else settings.master_dtype(spec)
    transformer = family.load(transformer_folder(spec), dtype)
    # diffusers keeps some layers in fp32 whatever it is asked for.
    return transformer.double() if dtype == torch.float64 else transformer


def fingerprint(transformer: nn.Module) -> int:
    """A hash of the start of every weight, which does not depend on the job's precision."""
    digest = hashlib.sha256()
    for _, weight in sorted(transformer.named_parameters()):
        start = weight.detach().flatten()[:_VALUES_IN_FINGERPRINT]
        digest.update(start.bfloat16().view(torch.int16).numpy().tobytes())
    return int.from_bytes(digest.digest()[:8])


def count_tokens(transformer: nn.Module, shape: Sequence[int]) -> int:
    """The number of video tokens in a clip with these latent frames, rows and columns."""
    return math.prod(max(side, 1) for side in find_model(transformer).family.grid(*shape))


def enable_attention(
    transformer: nn.Module, spec: JobSpec, mesh: Mesh, max_tokens: int
) -> dsv.SparseAttention:
    """A dense job uses the module too, since it also splits clips over ranks and masks chunks."""
    try:
        attention = dsv.enable_sparse_attention(
            transformer,
            max_tokens=max_tokens,
            steps=spec.steps,
            sparsity=settings.sparsity(spec),
            seed=spec.seed,
            context_group=mesh.context_group,
        )
    except (ValueError, RuntimeError) as error:
        raise UsageError(str(error)) from error
    if spec.attention == ATTENTION_DENSE:
        attention.freeze().force_dense = True
    return attention
