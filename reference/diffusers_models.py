"""Writes random prepared data for diffusers' transformers of each family."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from dsv.trials.diffusers_flow import Transformer, is_wan
from reference.trainer import write_random_data


def input_shapes(
    model: Transformer, cells: tuple[int, int, int], image_tokens: int
) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of a clip's tensors, apart from the video and the caption."""
    config = model.config
    condition = (config.in_channels - config.out_channels, *cells)
    if not is_wan(model):
        image = (image_tokens, config.image_embed_dim)
        return {"condition": condition, "image": image} if config.task_type == "i2v" else {}
    shapes: dict[str, tuple[int, ...]] = {"condition": condition} if condition[0] else {}
    if config.image_dim:
        shapes["image"] = (config.pos_embed_seq_len or image_tokens, config.image_dim)
    return shapes


def write_data_for(
    model: Transformer,
    folder: Path,
    shapes: list[tuple[int, int, int]],
    *,
    text_tokens: int,
    image_tokens: int = 3,
    held_out: int = 0,
) -> Path:
    """Writes random prepared clips for `model`. For HunyuanVideo, half have glyph text."""
    config = model.config
    write_random_data(
        folder,
        shapes,
        held_out=held_out,
        channels=config.out_channels,
        text_dim=config.text_dim if is_wan(model) else config.text_embed_dim,
        text_tokens=text_tokens,
    )
    generator = torch.Generator().manual_seed(1)
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [clip["file"] for clip in manifest["clips"]]
    for index, file in enumerate([*files, manifest["empty_text"]]):
        more = input_shapes(model, shapes[index], image_tokens) if file in files else {}
        if not is_wan(model):
            rows = 2 + index if file in files and index % 2 == 0 else 0
            more["glyph_text"] = (rows, config.text_embed_2_dim)
        tensors = {name: tensor.clone() for name, tensor in load_file(folder / file).items()}
        tensors |= {
            name: torch.randn(shape, generator=generator).half() for name, shape in more.items()
        }
        save_file(tensors, folder / file)
    manifest["clip_tensors"] = list(input_shapes(model, shapes[0], image_tokens))
    manifest["caption_tensors"] = [] if is_wan(model) else ["glyph_text"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder
