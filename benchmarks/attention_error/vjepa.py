"""Runs V-JEPA 2, a trained video transformer, with a self-attention function that you supply."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AutoModel

MODEL = "facebook/vjepa2-vitl-fpc64-256"
GRID = (32, 16, 16)
FRAMES, SIDE = 64, 256
MEAN, DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

# Takes the layer's index and its query, key and value, each [1, heads, tokens, dim].
LayerAttention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def read_clip(file: Path) -> Tensor:
    with av.open(file) as video:
        frames = itertools.islice(video.decode(video=0), FRAMES)
        pictures = [frame.to_ndarray(width=SIDE, height=SIDE, format="rgb24") for frame in frames]
    if len(pictures) < FRAMES:
        raise SystemExit(f"{file} has {len(pictures)} frames; it needs at least {FRAMES}")
    pixels = (torch.from_numpy(np.stack(pictures)) / 255 - torch.tensor(MEAN)) / torch.tensor(
        DEVIATION
    )
    return pixels.permute(0, 3, 1, 2)[None]


@torch.no_grad()
def final_features(file: Path, attend: LayerAttention) -> Tensor:
    layers = itertools.count()

    def in_layer(
        _: object, query: Tensor, key: Tensor, value: Tensor, *__: object, **___: object
    ) -> tuple[Tensor, None]:
        return attend(next(layers), query, key, value).transpose(1, 2).contiguous(), None

    AttentionInterface.register("given", in_layer)
    model: Any = AutoModel.from_pretrained(MODEL, attn_implementation="given")
    features: Tensor = model(read_clip(file), skip_predictor=True).last_hidden_state[0]
    return features
