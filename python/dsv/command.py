"""Argument checks and exit codes for the Python commands that `dsv` runs."""

import argparse
import io
import math
import signal
import sys
from collections.abc import Callable
from typing import NoReturn, TypeVar

from dsv.errors import UnusableSourceError, UsageError

EXIT_FAILED = 1
EXIT_WRONG_CALL = 2
EXIT_INTERRUPTED = 130

Number = TypeVar("Number", int, float)


def between(kind: type[Number], low: Number, high: Number) -> Callable[[str], Number]:
    """An argparse type for a number from `low` to `high` inclusive."""

    def parse(text: str) -> Number:
        try:
            value = kind(text)
            if math.isfinite(value) and low <= value <= high:
                return value
        except (ValueError, OverflowError):
            pass
        noun = "a whole number" if kind is int else "a number"
        raise argparse.ArgumentTypeError(f"got {text!r}; allowed: {noun} from {low} to {high}")

    return parse


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `open_encoder`."""
    parser.add_argument(
        "--model",
        metavar="NAME_OR_DIR",
        help="the diffusers pipeline whose VAE and text encoder to use (default: none, so clips "
        "are stored as pixels)",
    )
    parser.add_argument(
        "--device", help="the device that runs the model (default: cuda if there is a GPU, or cpu)"
    )


def printable(text: str) -> str:
    """Escapes control characters, so that a file name cannot send commands to the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def run(main: Callable[[], int]) -> NoReturn:
    """Runs `main` and exits with its result. Expected errors become a message and an exit code."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(main())
    except (UsageError, UnusableSourceError, OSError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(EXIT_WRONG_CALL if isinstance(error, UsageError) else EXIT_FAILED)
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        sys.exit(EXIT_INTERRUPTED)
