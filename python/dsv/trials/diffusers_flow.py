"""Calls diffusers' own transformers with the tensors that DSV stores."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch.nn import functional

Tensors = dict[str, torch.Tensor]
Transformer = Any  # diffusers' models are untyped.


def load_transformer(folder: Path, dtype: torch.dtype = torch.float32) -> Transformer:
    """Fails unless the folder holds exactly the model's tensors."""
    kind = getattr(diffusers, json.loads((folder / "config.json").read_text())["_class_name"])
    model, report = kind.from_pretrained(folder, torch_dtype=dtype, output_loading_info=True)
    if any(report.values()):
        raise ValueError(f"{folder} does not load cleanly: {report}")
    return model


def is_wan(model: Transformer) -> bool:
    return isinstance(model, diffusers.WanTransformer3DModel)


def predict_flow(
    model: Transformer,
    noisy: torch.Tensor,
    sigma: float,
    inputs: Mapping[str, torch.Tensor],
    *,
    text_tokens: int,
    clean_first_frame: bool = False,
) -> torch.Tensor:
    """Returns the model's prediction, in fp32, for one clip of [channels, frames, height, width].

    The tensors in `inputs` have no batch dimension and no padding.
    """
    like = {"device": model.device, "dtype": model.dtype}
    given = {name: tensor[None].to(**like) for name, tensor in inputs.items()}
    video = noisy[None].to(**like)
    timestep = torch.full((1,), 1000.0 * sigma, device=model.device)

    def padded(name: str, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        length = given[name].shape[1]
        mask = torch.arange(tokens, device=model.device)[None] < length
        return functional.pad(given[name], (0, 0, 0, tokens - length)), mask.long()

    text, text_mask = padded("text", text_tokens)
    if is_wan(model):
        if clean_first_frame:
            frames, height, width = noisy.shape[1:]
            timestep = timestep.repeat(frames, height * width // 4)
            timestep[0] = 0
            timestep = timestep.view(1, -1)
        image = given.get("image")
        if model.config.pos_embed_seq_len and image is not None:
            image = image.view(2, -1, image.shape[2])
        video = torch.cat([video, given["condition"]], 1) if "condition" in given else video
        flow = model(video, timestep, text, encoder_hidden_states_image=image).sample
    else:
        glyphs, glyph_mask = padded("glyph_text", given["glyph_text"].shape[1] + 2)
        no_condition = video.new_zeros(1, len(noisy) + 1, *noisy.shape[1:])
        flow = model(
            torch.cat([video, given.get("condition", no_condition)], 1),
            timestep.to(model.dtype),
            text,
            text_mask,
            encoder_hidden_states_2=glyphs,
            encoder_attention_mask_2=glyph_mask,
            image_embeds=given.get("image", video.new_zeros(1, 2, model.config.image_embed_dim)),
        ).sample
    return torch.as_tensor(flow[0], dtype=torch.float32, device="cpu")
