"""`python -m dsv.encode_prompts`: embeds prompts as `dsv prepare` embeds captions."""

import argparse
import os
from pathlib import Path

from dsv import command
from dsv.encoders import open_encoder
from dsv.files import write_tensors


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m dsv.encode_prompts",
        description="Writes the tensors text.0, text.1... and empty_text, each [length, text_dim].",
    )
    parser.add_argument("prompts", nargs="+", metavar="PROMPT")
    parser.add_argument("--out", type=Path, required=True, help="the safetensors file to write")
    command.add_model_arguments(parser)
    arguments = parser.parse_args(argv)

    encoder = open_encoder(arguments.model, arguments.device)
    tensors = {"empty_text": encoder.encode_text("")}
    for index, prompt in enumerate(arguments.prompts):
        tensors[f"text.{index}"] = encoder.encode_text(os.fsencode(prompt).decode(errors="replace"))
    write_tensors(arguments.out, tensors)
    return 0


if __name__ == "__main__":
    command.run(main)
