"""Loads the shared libraries that define `torch.ops.dsv`."""

from pathlib import Path

import torch

import dsv


def load_library(name: str) -> None:
    """Loads libNAME.so; doing so again is harmless."""
    # A wheel holds its libraries; a build or an installation has them in lib/dsv, two levels up.
    packages = [Path(folder) for folder in dsv.__path__]
    folders = [folder for package in packages for folder in (package / "lib", package.parents[1])]
    for folder in folders:
        if (library := folder / f"lib{name}.so").is_file():
            torch.ops.load_library(library)
            return
    raise ImportError(
        f"lib{name}.so is in none of {', '.join(map(str, folders))}; install the package with pip, "
        "or run scripts/build and put build/lib/dsv/python on PYTHONPATH"
    )
