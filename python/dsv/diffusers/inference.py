"""Sparse inference, with the predictors and budgets that `dsv export` wrote."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import distributed, nn

from dsv.attention import SparseAttention, Sparsity
from dsv.diffusers.enable import enable_sparse_attention, find_model

_FILE = "dsv_attention.safetensors"
# A pipeline's transformers, and what their files are called if there are two.
_EXPERTS = {"transformer": f"high_noise_{_FILE}", "transformer_2": f"low_noise_{_FILE}"}
# The budgets are the final ones, and no stage ever ends.
_SCHEDULE = {
    "min_dense_steps": None,
    "max_dense_steps": 10**15,
    "ramp_steps": 0,
    "inference": "sparse",
    "dense_finish_steps": None,
}


def load_sparse_attention(
    model: object,
    path: str | os.PathLike[str],
    *,
    context_group: "distributed.ProcessGroup | None" = None,
) -> list[SparseAttention]:
    """Makes a pipeline or a transformer run as sparse as it was trained. Nothing is learnt.

    `path` is an export's folder, or one of its attention files. Load the export's weights as usual.
    The result has a module for each transformer; set `force_dense` on it to compare.
    """
    path = Path(path)
    files: list[tuple[Any, Path]]
    if isinstance(model, nn.Module):
        files = [(model, path / _FILE if path.is_dir() else path)]
    elif getattr(model, "transformer_2", None) is None:
        files = [(getattr(model, "transformer", model), path / _FILE if path.is_dir() else path)]
    else:
        files = [(getattr(model, name), path / file) for name, file in _EXPERTS.items()]
        files = [pair for pair in files if pair[1].is_file()] or files
    # All are read first, so that a bad file leaves the model as it was.
    exports = [(transformer, *_read(file, transformer)) for transformer, file in files]
    modules = []
    for transformer, options, state in exports:
        attention = enable_sparse_attention(transformer, **options, context_group=context_group)
        attention.load_state_dict(state)
        modules.append(attention.freeze())
    return modules


def _read(file: Path, transformer: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    from safetensors import safe_open  # It comes with diffusers.

    if not file.is_file():
        raise FileNotFoundError(f"there is no {file}; `dsv export` writes it for a sparse run")
    with safe_open(file, "pt") as opened:
        facts = opened.metadata() or {}
        state = {name: opened.get_tensor(name) for name in opened.keys()}  # noqa: SIM118 (it is no dictionary)
    if "sparsity" not in facts:
        raise ValueError(f"{file} is not an attention file that `dsv export` wrote")
    state["dense_above"] = torch.tensor(float(facts["dense_above"]), dtype=torch.float64)
    state["steps_done"] = torch.tensor(0)
    sparsity = Sparsity(**json.loads(facts["sparsity"]) | _SCHEDULE)
    options: dict[str, Any] = {"max_tokens": int(facts["max_tokens"]), "steps": 0}
    options["sparsity"] = sparsity

    model, _, blocks = find_model(transformer)
    config: Any = model.config
    sizes = {"blocks": len(blocks), "heads": config.num_attention_heads}
    sizes["head_dim"] = config.attention_head_dim
    if (trained := {name: int(facts[name]) for name in sizes}) != sizes:
        raise ValueError(f"{file} is for a model of {trained}, but this one has {sizes}")
    trial = SparseAttention(**sizes, **options)
    trial.load_state_dict(state)
    if trial.stage == "dense":
        raise ValueError(f"{file} is from a run that had not gone sparse yet")
    return options, state
