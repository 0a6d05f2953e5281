"""The command line of `dsv prepare`."""

import argparse
import json
import os
import re
import sys
from pathlib import Path
from typing import get_args

from dsv import command
from dsv.datasets.dataset import Hints
from dsv.datasets.layouts import read_dataset
from dsv.encoders import open_encoder
from dsv.media import Size
from dsv.prepare.folder import PreparedFolder
from dsv.prepare.options import fit_options
from dsv.prepare.pipeline import Preparation
from dsv.prepare.report import describe, summarise
from dsv.prepare.split import SplitBy

_MAX_SIDE = 8192
_MAX_DEFAULT_JOBS = 16
_EXAMPLES = """examples:
  dsv prepare ./clips --out data
  dsv prepare ./clips --out data --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --fps 16
  dsv prepare table.csv --out data --video-column clip --caption-column description"""


def _size(text: str) -> Size:
    if match := re.fullmatch(r"(\d{1,5})[xX](\d{1,5})", text):
        size = Size(int(match[1]), int(match[2]))
        if max(size) <= _MAX_SIDE:
            return size
    raise argparse.ArgumentTypeError(
        f"got {text!r}; allowed: WIDTHxHEIGHT, such as 832x480, with sides up to {_MAX_SIDE}"
    )


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"got {name!r}; allowed: a text encoding, such as gbk, shift_jis or cp1251"
        ) from None
    return name


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsv prepare",
        description="Turns videos, images and captions into a folder that a job trains on.\n"
        "Run again, it prepares only what is new or has changed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count = command.between(int, 1, 100_000)
    add = parser.add_argument
    add("source", type=Path, help="a dataset's folder, its table, or one video")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder to write")
    command.add_model_arguments(parser)
    add(
        "--jobs",
        type=command.between(int, 1, 256),
        default=min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_JOBS),
        metavar="N",
        help="files decoded at once (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the summary as JSON")

    add = parser.add_argument_group("where the layout cannot be told").add_argument
    add("--video-column", metavar="NAME", help="the table's column of file names")
    add("--caption-column", metavar="NAME", help="the table's column of captions")
    add("--videos", type=Path, metavar="DIR", help="where the files that the table names are")
    add("--encoding", type=_encoding, metavar="NAME", help="of text files that are not Unicode")
    add("--sidecars", action="store_true", help="ignore tables; take captions from .txt files")

    add = parser.add_argument_group("clips").add_argument
    add("--frames", type=count, metavar="N", help="frames in a clip (default: 16; with Wan, 81)")
    add(
        "--size",
        type=_size,
        metavar="WxH",
        help="frame size; other aspect ratios get the same area (default: 64x64, or the model's)",
    )
    add("--exact-size", action="store_true", help="crop every clip to --size itself")
    add(
        "--fps",
        type=command.between(float, 0.01, 1000),
        help="drop frames down to this rate (default: keep all)",
    )
    add("--min-frames", type=count, metavar="N", help="skip shorter videos (default: 5)")
    add(
        "--clip-stride",
        type=count,
        metavar="N",
        help="frames between the starts of a video's clips (default: --frames)",
    )
    add("--max-clips", type=count, metavar="N", help="most clips from one video (default: all)")

    add = parser.add_argument_group("validation").add_argument
    add(
        "--validation",
        type=command.between(float, 0, 0.9),
        default=0.05,
        metavar="SHARE",
        help="the share to hold out (default: %(default)s)",
    )
    add(
        "--split-by",
        choices=get_args(SplitBy),
        default="auto",
        help="hold out whole videos or their endings (default: whole videos, given 10 or more)",
    )
    return parser


def main(argv: list[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    folder = PreparedFolder(arguments.out)
    hints = Hints(
        video_column=arguments.video_column,
        caption_column=arguments.caption_column,
        videos=arguments.videos,
        encoding=arguments.encoding,
        sidecars=arguments.sidecars,
    )
    dataset = read_dataset(arguments.source, hints)
    encoder = open_encoder(arguments.model, arguments.device)
    options, changes = fit_options(
        encoder.space,
        frames=arguments.frames,
        min_frames=arguments.min_frames,
        clip_stride=arguments.clip_stride,
        max_clips=arguments.max_clips,
        fps=arguments.fps,
        size=arguments.size,
        exact_size=arguments.exact_size,
    )
    for change in changes:
        print(f"note: {change}", file=sys.stderr)

    with folder:
        outcome = Preparation(encoder, options, folder).run(
            dataset, arguments.validation, arguments.split_by, arguments.jobs
        )
    summary = summarise(outcome, arguments.out)
    print(json.dumps(summary) if arguments.json else describe(summary))
    if not summary["clips"]:
        print("error: no clip could be prepared", file=sys.stderr)
        return command.EXIT_FAILED
    return 0


if __name__ == "__main__":
    command.run(main)
