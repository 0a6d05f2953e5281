"""Reads and writes the file of key predictors and per-head densities for sparse inference.

`dsv export` writes the same format; docs/attention-module.md describes it.
"""

import dataclasses
import json
import os
from pathlib import Path
from typing import NamedTuple

import torch

from dsv.attention.instances import Instances, State
from dsv.attention.options import Sparsity, as_settings

FILE_NAME = "dsv_attention.safetensors"
_SIZES = ("blocks", "heads", "head_dim")


class Export(NamedTuple):
    max_tokens: int
    sparsity: Sparsity
    state: State


def for_inference(sparsity: Sparsity, dense_steps: int) -> Sparsity:
    """Returns settings that are dense for `dense_steps` steps, and fully sparse from then on."""
    return dataclasses.replace(
        sparsity,
        min_dense_steps=dense_steps,
        max_dense_steps=dense_steps,
        ramp_steps=0,
        inference="sparse",
        dense_finish_steps=None,
    )


def file_at(path: str | os.PathLike[str]) -> Path:
    """Returns the file's path. `path` is a folder, unless it is a file or ends in .safetensors."""
    path = Path(path)
    names_file = path.is_file() or (path.suffix == ".safetensors" and not path.is_dir())
    return path if names_file else path / FILE_NAME


def write_export(file: Path, sizes: dict[str, int], sparsity: Sparsity, state: State) -> None:
    from safetensors.torch import save

    from dsv.files import atomic_file

    if not _runs_sparse(sizes, _without_stages(sparsity), state):
        raise ValueError(
            "there is nothing to save, as attention has not gone sparse yet; train for longer, or "
            "call attention.calibrate"
        )
    facts = {name: str(sizes[name]) for name in (*_SIZES, "max_tokens")}
    facts["dense_above"] = str(float(state["dense_above"]))
    facts["sparsity"] = json.dumps(as_settings(sparsity))
    tensors = {name: state[name] for name in state.keys() - {"dense_above", "steps_done"}}
    with atomic_file(file, contended=True) as output:  # Several ranks may write at once.
        output.write(save(tensors, facts))


def read_export(file: Path, sizes: dict[str, int]) -> Export:
    """Reads a file, and checks that it suits a model of these blocks, heads and head_dim."""
    from safetensors import safe_open

    if not file.is_file():
        raise FileNotFoundError(
            f"there is no {file}; `dsv export` writes it for a sparse run, and so does "
            "dsv.save_sparse_attention"
        )
    with safe_open(file, "pt") as opened:
        facts = opened.metadata() or {}
        state = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is no dictionary)
    if "sparsity" not in facts:
        raise ValueError(
            f"{file} is not an attention file that `dsv export` or dsv.save_sparse_attention wrote"
        )
    sizes = {name: sizes[name] for name in _SIZES}
    if (trained := {name: int(facts[name]) for name in _SIZES}) != sizes:
        raise ValueError(f"{file} is for a model of {trained}, but this one has {sizes}")
    state["dense_above"] = torch.tensor(float(facts["dense_above"]), dtype=torch.float64)
    state["steps_done"] = torch.tensor(0)
    max_tokens = int(facts["max_tokens"])
    sparsity = _without_stages(Sparsity(**json.loads(facts["sparsity"])))
    if not _runs_sparse(sizes | {"max_tokens": max_tokens}, sparsity, state):
        raise ValueError(f"{file} is from a run that had not gone sparse yet")
    return Export(max_tokens, sparsity, state)


def _without_stages(sparsity: Sparsity) -> Sparsity:
    """Returns settings that never end the dense stage, so that a dense state can be detected."""
    return for_inference(sparsity, dense_steps=10**15)


def _runs_sparse(sizes: dict[str, int], sparsity: Sparsity, state: State) -> bool:
    instances = Instances(sizes | {"steps": 0, "seed": 0}, as_settings(sparsity), None, state)
    return bool(instances.current().sparse())
