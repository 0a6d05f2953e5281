"""`python -m dsv.fetch_model`: downloads what `model.pretrained` needs of a model on the hub."""

import argparse
from pathlib import Path

from dsv import command
from dsv.encoders.hub import download

_SETTINGS = ["*.json"]
# Where diffusers' pipelines and the makers' own releases keep their transformers.
_FOLDERS = ("transformer/", "transformer_2/", "high_noise_model/", "low_noise_model/", "")


def fetch(name: str) -> Path:
    """The encoders are left until `dsv prepare` asks for them."""
    snapshot = download(name, _SETTINGS)
    weights = [f"{folder}diffusion_pytorch_model*.safetensors" for folder in _FOLDERS]
    return download(name, weights, revision=snapshot.name)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsv.fetch_model", description="Prints the folder that holds the model."
    )
    parser.add_argument("name", metavar="OWNER/NAME")
    print(fetch(parser.parse_args(argv).name))
    return 0


if __name__ == "__main__":
    command.run(main)
