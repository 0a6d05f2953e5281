"""Builds and runs recipes in the test's own process, with no cluster."""

import contextlib
import math

import torch
from dsv.v1.checkpoint_pb2 import DataSummary
from torch import distributed

import dsv.job
from dsv.recipes import loop, placement, settings, setup
from dsv.recipes.__main__ import _parser
from dsv.recipes.commands.export import export
from dsv.recipes.commands.sample import sample
from dsv.recipes.models import build_models
from dsv.recipes.objective import find_objective
from tests.support.programs import read_metrics

# Attention is sparse from the second step to the last.
SPARSE = {
    "sparsity.density": 0.5,
    "sparsity.max_dense_steps": 1,
    "sparsity.ramp_steps": 0,
    "sparsity.dense_above": 1,
    "sparsity.group_size": 32,
    "sparsity.inference": "sparse",
    "sparsity.check_every_steps": 0,
}


@contextlib.contextmanager
def joined():
    """Makes this process the only rank, unless it is one of several already."""
    alone = not distributed.is_initialized()
    if alone:
        placement.join_ranks()
    try:
        yield
    finally:
        if alone:
            distributed.destroy_process_group()


def build_objective(transformer, keys, negative, shape, text_tokens=8):
    """An objective on `transformer`, which it changes. Call it inside `joined`."""
    config = dict(transformer.config) | {"_class_name": type(transformer).__name__}
    data = DataSummary(text_tokens=text_tokens, stride=(4, 8, 8))
    family = setup.open_family(settings.job_spec(keys), data, config)
    spec, mesh = family.spec, placement.Mesh(family.spec)
    kind = find_objective(spec)
    setup.enable_attention(transformer, spec, mesh, setup.count_tokens(transformer, shape))
    models = build_models(transformer, family, kind.trained, kind.frozen)
    placement.place(models, mesh, math.prod(shape), training=True)
    return kind(spec, family, models, negative)


def train(run, keys, until=None):
    """Trains or resumes the run in the folder `run`, to its end or to step `until`."""
    spec = settings.job_spec(keys)
    with joined():
        loop.train(spec, dsv.job.connect(output=run, steps=until or spec.steps))
        distributed.barrier()
    return read_metrics(run)


def run_tool(tool, run, *arguments):
    """Runs `dsv sample` or `dsv export` on the run's newest checkpoint."""
    options = _parser().parse_args([tool, str(run / "checkpoint"), *map(str, arguments)])
    try:
        {"export": export, "sample": sample}[tool](options)
    finally:
        if distributed.is_initialized():
            distributed.destroy_process_group()


def randomise(weights, seed, scale=0.05):
    """Moves every weight, since a new LoRA changes nothing and half of its gradients are zero."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in weights.values():
            weight += scale * torch.randn(weight.shape, generator=generator).to(weight)
