"""Writes a small model whose heads need unequal densities, and a job that trains it on two ranks.

    python -m reference.uneven_heads PREPARED_DATA FOLDER

Two heads attend uniformly ("flat"), and two attend to a few keys ("sharp"). Dense heads all cost
the same, so each rank starts with two heads. Once attention is sparse, the rank with the sharp
heads has most of the work, and the coordinator rebalances it.
"""

import argparse
import json
from pathlib import Path

import torch

from reference.torch_wan import Wan, WanConfig

HEAD_DIM = 32


def uneven_model(channels: int, text_dim: int) -> Wan:
    """In every block, heads 0 and 1 attend to all tokens alike, and heads 2 and 3 to a few."""
    torch.manual_seed(0)
    config = WanConfig(
        num_layers=2,
        num_attention_heads=4,
        attention_head_dim=HEAD_DIM,
        ffn_dim=256,
        in_channels=channels,
        text_dim=text_dim,
        patch_size=(2, 4, 4),
    )
    model = Wan(config)
    # With a high gain, each query has a few keys of its own, so a group of queries needs many. With
    # a low gain, attention is an average, which the keys' means give almost exactly.
    gains = torch.tensor([0.1, 0.1, 2.5, 2.5]).repeat_interleave(HEAD_DIM)
    with torch.no_grad():
        for name, parameter in model.diffusers_parameters().items():
            if name.endswith(("attn1.norm_q.weight", "attn1.norm_k.weight")):
                parameter.copy_(gains)
    return model


def write_job(data: Path, folder: Path) -> Path:
    """Writes the model and the job file into `folder`, and returns the job file."""
    manifest = json.loads((data / "manifest.json").read_text())
    model = uneven_model(manifest["channels"], manifest["text_dim"])
    job = {
        "data": str(data.resolve()),
        "steps": 20,
        "model": {"pretrained": str(model.save_pretrained(folder / "model").resolve())},
        "lora": {"rank": 0},
        "optimizer": {"learning_rate": 1e-3},
        "parallel": {"ranks": 2},
        # On clips this small, sparse attention may be no faster, and DSV would stay dense.
        "sparsity": {"dense_above": 1, "max_dense_steps": 4},
    }
    path = folder / "job.yaml"
    path.write_text(json.dumps(job, indent=2))
    return path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder that `dsv prepare` wrote")
    parser.add_argument("folder", type=Path, help="where to write the model and job.yaml")
    arguments = parser.parse_args()
    write_job(arguments.data, arguments.folder)
