"""The flags of `dsv prepare`."""

import argparse
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar, get_args

from dsv import command
from dsv.datasets.dataset import storable
from dsv.media import Size, TimeUnit
from dsv.prepare.folder import Part
from dsv.prepare.split import DEFAULT_SHARE, SplitBy

_MAX_SIDE = 8192
_MAX_PIXELS = Size(4096, 4096)
_MAX_DEFAULT_JOBS = 16
_EXAMPLES = """examples:
  dsv prepare ./clips --out data
  dsv prepare ./clips --out data --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --trigger ohwx
  dsv prepare ./clips --out data --size 832x480,480x272 --frames 33,81
  dsv prepare table.csv --out data --video-column clip --caption-column description
  dsv prepare ./clips --out data --part $SLURM_ARRAY_TASK_ID/8"""

_Value = TypeVar("_Value")
_count = command.between(int, 1, 100_000)


def _size(text: str) -> Size:
    if match := re.fullmatch(r"(\d{1,5})[xX\u00d7](\d{1,5})", text):
        size = Size(int(match[1]), int(match[2]))
        if max(size) <= _MAX_SIDE and size.width * size.height <= _MAX_PIXELS.width**2:
            return size
    raise argparse.ArgumentTypeError(
        f"got {text!r}; allowed: WIDTHxHEIGHT, such as 832x480, with sides up to {_MAX_SIDE} and "
        f"no more pixels than {_MAX_PIXELS}"
    )


def _several(parse: Callable[[str], _Value]) -> Callable[[str], list[_Value]]:
    return lambda text: [parse(item.strip()) for item in text.split(",")]


def _part(text: str) -> Part:
    match = re.fullmatch(r"(\d{1,5})/(\d{1,5})", text)
    if match and int(match[1]) < int(match[2]):
        return Part(int(match[1]), int(match[2]))
    raise argparse.ArgumentTypeError(
        f"got {text!r}; allowed: K/N with K from 0 to N - 1, as in 0/8"
    )


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise argparse.ArgumentTypeError(
            f"got {name!r}; allowed: a text encoding, such as gbk, shift_jis or cp1251"
        ) from None
    return name


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="dsv prepare",
        description="Turns videos, images and captions into a folder that a job trains on.\n"
        "A second run prepares only what is new or has changed.",
        epilog=_EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("source", type=Path, help="a dataset's folder, table or shard, a video, or a prompt list")
    add("--out", type=Path, metavar="DIR", help="the folder to write; required")
    command.add_model_arguments(parser)
    add(
        "--jobs",
        type=command.between(int, 1, 256),
        default=min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_JOBS),
        metavar="N",
        help="the number of files to decode in parallel (default: %(default)s)",
    )
    add(
        "--part",
        type=_part,
        metavar="K/N",
        help="split the work into N parts and prepare part K, counted from 0; the last part to "
        "finish merges the results",
    )
    # `dsv train` gives this flag unless its job can learn from prompts alone.
    add("--needs-clips", action="store_true", help=argparse.SUPPRESS)
    add("--json", action="store_true", help="print the summary as JSON")
    _add_layout_flags(parser.add_argument_group("reading the dataset").add_argument)
    _add_clip_flags(parser.add_argument_group("clips").add_argument)

    add = parser.add_argument_group("validation").add_argument
    add(
        "--validation",
        type=command.between(float, 0, 0.9),
        metavar="SHARE",
        help="the fraction of the data to hold out for validation, unless the dataset has its own "
        f"split (default: the value last used for --out, or {DEFAULT_SHARE})",
    )
    add(
        "--split-by",
        choices=get_args(SplitBy),
        help="hold out whole videos or the end of each video (default: whole videos, if there are "
        "10 or more)",
    )
    add(
        "--ignore-splits",
        action="store_true",
        help="ignore the dataset's own validation and test splits",
    )

    add = parser.add_argument_group("preparing again").add_argument
    add(
        "--allow-drop",
        action="store_true",
        help="continue even if many source files that were prepared before are now missing",
    )
    add(
        "--prune",
        action="store_true",
        help="delete older versions of the prepared data, unless a job still needs them",
    )
    add(
        "--check",
        action="store_true",
        help="write nothing, and exit with 1 if source files have changed or prepared files are "
        "damaged",
    )
    add("--mend", action="store_true", help="rebuild damaged files, then run --check")
    add(
        "--reindex",
        action="store_true",
        help="rebuild the clip index of the prepared folder SOURCE, as after editing its "
        "manifest.json",
    )
    return parser


def _add_layout_flags(add: Callable[..., object]) -> None:
    add("--video-column", metavar="NAME", help="the table's column of file names")
    add("--caption-column", metavar="NAME", help="the table's column of captions")
    add("--videos", type=Path, metavar="DIR", help="the folder that holds the table's files")
    add(
        "--encoding",
        type=_encoding,
        metavar="NAME",
        help="the encoding of text files that are not Unicode, such as cp1251",
    )
    add(
        "--time-unit",
        choices=get_args(TimeUnit),
        help="the unit of whole numbers in a table's `start` and `end` columns",
    )
    add("--whole-files", action="store_true", help="ignore a table's times and crops")
    add(
        "--sidecars",
        action="store_true",
        help="take captions from the text files beside the videos, and ignore tables and dataset "
        "files",
    )
    add("--prompts-only", action="store_true", help="read a table's captions, but not its videos")
    add("--frame-folders", action="store_true", help="read folders of numbered images as videos")
    add("--ignore-masks", action="store_true", help="do not weight the loss by masks")
    add(
        "--caption-lines",
        action="store_true",
        help="treat each line of a caption as a separate caption",
    )
    add(
        "--trigger",
        type=lambda word: storable(word).strip(),
        default="",
        metavar="WORD",
        help="a word to put before each caption",
    )


def _add_clip_flags(add: Callable[..., object]) -> None:
    add(
        "--frames",
        type=_several(_count),
        metavar="N[,N...]",
        help="frames in a clip (default: 16, or the model's)",
    )
    add(
        "--size",
        type=_several(_size),
        metavar="WxH[,WxH...]",
        help="frame size; other aspect ratios get the same area (default: 64x64, or the model's)",
    )
    add("--exact-size", action="store_true", help="crop every clip to exactly --size")
    add(
        "--fps",
        type=command.between(float, 0.01, 1000),
        help="drop frames down to this rate (default: keep all, or the model's)",
    )
    add(
        "--min-frames",
        type=_count,
        metavar="N",
        help="skip videos with fewer frames than this (default: 5; LTX-2: 9)",
    )
    add(
        "--clip-stride",
        type=_count,
        metavar="N",
        help="frames between the starts of a video's clips (default: --frames)",
    )
    add(
        "--max-clips",
        type=_count,
        metavar="N",
        help="the maximum number of clips from one video (default: all)",
    )
    add("--split-scenes", action="store_true", help="split videos at cuts between shots")
    add("--crop-bars", action="store_true", help="crop black bars before a size is chosen")
    add(
        "--first-frames",
        action="store_true",
        help="also encode first frames, for MiniMax-H3's image-to-video training",
    )
    add("--skip-small", action="store_true", help="skip files that would have to be enlarged")
