"""`python -m dsv.encode_prompts`: embeds prompts and images as `dsv prepare` embeds clips."""

import argparse
import json
import os
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import safetensors.numpy

from dsv import command
from dsv.encoders import device_beside_trainer, open_encoder
from dsv.encoders.encoder import Encoder, Tensors
from dsv.errors import UnusableSourceError, UsageError
from dsv.files import atomic_file
from dsv.media import Pixels, Size
from dsv.media.read import read_frames


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m dsv.encode_prompts",
        description="Encodes the prompts as the tensors text.0, text.1 and so on, and the negative "
        "prompt as empty_text. The model's other inputs are named in the same way.",
    )
    add = parser.add_argument
    side = command.between(int, 1, 8192)
    add("prompts", nargs="*", metavar="PROMPT")
    add("--out", type=Path, required=True, help="the safetensors file to write")
    add(
        "--negative-prompt", default="", metavar="TEXT", help="the negative prompt (default: empty)"
    )
    add(
        "--image",
        action="append",
        default=[],
        help="a video's first frame; give one for all prompts, or one for each",
    )
    add("--last-image", action="append", default=[], help="a last frame for each --image")
    add(
        "--frames",
        type=side,
        metavar="N",
        help="the number of frames in each video (default: the model's)",
    )
    add(
        "--size",
        type=side,
        nargs=2,
        metavar=("W", "H"),
        help="the videos' width and height in pixels (default: the model's)",
    )
    add("--json-input", action="store_true", help="read the arguments from a JSON object on stdin")
    command.add_model_arguments(parser)
    return parser


def _picture(file: str, size: Size) -> Pixels:
    """The image, or a video's first frame, scaled and cropped as clips are."""
    try:
        with closing(read_frames(Path(file))) as frames:
            return next(frames).render(size)
    except UnusableSourceError as error:
        raise UsageError(f"the image {file} cannot be used: {error}") from error


def _encode_images(
    encoder: Encoder, prompts: list[str], arguments: argparse.Namespace
) -> list[Tensors]:
    """Returns each prompt's tensors for its first and last images."""
    firsts, lasts = arguments.image, arguments.last_image
    if len(firsts) not in (0, 1, len(prompts)) or len(lasts) not in (0, len(firsts)):
        raise UsageError(
            "give one --image, or one for each prompt; and as many --last-image, if any"
        )
    size = Size(*(arguments.size or encoder.space.default_size))
    pictures = [_picture(first, size) for first in firsts]
    encoded = [
        encoder.encode_images(
            picture,
            _picture(lasts[index], size) if lasts else None,
            arguments.frames or encoder.space.default_frames,
        )
        for index, picture in enumerate(pictures)
    ]
    if len(firsts) == 1:
        pictures, encoded = pictures * len(prompts), encoded * len(prompts)
    return [
        tensors | encoder.encode_captions_after(picture, [prompt])
        for tensors, picture, prompt in zip(encoded, pictures, prompts, strict=False)
    ]


def main(argv: list[str] | None = None) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv)
    if arguments.json_input:
        vars(arguments).update(json.load(sys.stdin.buffer))
    if not arguments.prompts:
        parser.error("give a PROMPT")

    encoder = open_encoder(
        arguments.model, device_beside_trainer(arguments.model, arguments.device)
    )
    texts = [
        os.fsencode(text).decode(errors="replace")
        for text in (arguments.negative_prompt, *arguments.prompts)
    ]
    images = _encode_images(encoder, texts[1:], arguments)
    negative, *captions = map(encoder.encode_caption, texts)
    tensors = {f"empty_{name}": tensor for name, tensor in negative.items()}
    for index, encoded in (*enumerate(captions), *enumerate(images)):
        tensors |= {f"{name}.{index}": tensor for name, tensor in encoded.items()}
    contiguous = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
    try:
        with atomic_file(arguments.out) as file:
            file.write(safetensors.numpy.save(contiguous, metadata={"dsv_format_version": "1"}))
    except OSError as error:
        print(f"error: {command.printable(str(error))}", file=sys.stderr)
        return os.EX_IOERR  # This code makes a job wait for its storage instead of failing.
    return 0


if __name__ == "__main__":
    command.run(main)
