"""Saves and loads sparse attention's state for a transformer, or for each one in a pipeline.

That state is each head's density, and the learnt projections that select its keys.
"""

import os
from pathlib import Path

from torch import distributed, nn

from dsv.attention import SparseAttention
from dsv.attention.export import FILE_NAME, file_at, read_export
from dsv.diffusers.enable import enable_sparse_attention, find_model, get_sparse_attention

# These are the files of a pipeline that has two transformers.
_EXPERTS = {"transformer": f"high_noise_{FILE_NAME}", "transformer_2": f"low_noise_{FILE_NAME}"}


def load_sparse_attention(
    model: object,
    path: str | os.PathLike[str],
    *,
    context_group: "distributed.ProcessGroup | None" = None,
) -> list[SparseAttention]:
    """Makes a pipeline or a transformer run inference with the sparsity that it was trained with.

    `path` is a folder or file that `dsv export` or `save_sparse_attention` wrote. Load the weights
    as usual. Returns one module for each transformer; set a module's `force_dense` to compare with
    dense attention. A transformer that already has a module keeps it, with its `context_group`.
    """
    files = _files(model, path)
    files = [pair for pair in files if pair[1].is_file()] or files
    # All files are checked first, so that a bad one leaves the model as it was.
    exports = [read_export(file, find_model(transformer).sizes) for transformer, file in files]
    modules = []
    for (transformer, file), export in zip(files, exports, strict=True):
        if not _is_enabled(transformer):
            enable_sparse_attention(
                transformer, max_tokens=export.max_tokens, steps=0, context_group=context_group
            )
        modules.append(get_sparse_attention(transformer).load(file))
    return modules


def save_sparse_attention(model: object, path: str | os.PathLike[str]) -> None:
    """Writes what `load_sparse_attention` reads, for a pipeline or a transformer."""
    files = _files(model, path)
    for transformer, file in [pair for pair in files if _is_enabled(pair[0])] or files:
        get_sparse_attention(transformer).save(file)


def _files(model: object, path: str | os.PathLike[str]) -> list[tuple[object, Path]]:
    if isinstance(model, nn.Module):
        return [(model, file_at(path))]
    if getattr(model, "transformer_2", None) is None:
        return [(getattr(model, "transformer", model), file_at(path))]
    experts = [(getattr(model, name), Path(path) / file) for name, file in _EXPERTS.items()]
    return [pair for pair in experts if pair[0] is not None]


def _is_enabled(transformer: object) -> bool:
    return "dsv_passes" in vars(find_model(transformer).model)
