"""Loads the shared libraries that define `torch.ops.dsv` and `torch.classes.dsv`."""

from pathlib import Path

import torch

import dsv


def load_libraries() -> None:
    """Loads the libraries. It is safe to call this more than once."""
    # A wheel holds its libraries; a build or an installation has them in lib/dsv, two levels up.
    packages = [Path(folder) for folder in dsv.__path__]
    folders = [folder for package in packages for folder in (package / "lib", package.parents[1])]
    folder = next((folder for folder in folders if (folder / "libdsv_binding.so").is_file()), None)
    if folder is None:
        raise ImportError(
            f"libdsv_binding.so is in none of {', '.join(map(str, folders))}; install the package "
            "with pip, or run scripts/build and put build/lib/dsv/python on PYTHONPATH"
        )
    built_for = (folder / "torch-version").read_text().strip()
    mismatch = (
        f"DSV was built for PyTorch {built_for}, but this is PyTorch {torch.__version__}. Build it "
        "for yours with `pip install --force-reinstall --no-deps --no-cache-dir SOURCE`, where "
        "SOURCE is DSV's folder or git URL, or install a wheel that was built for yours"
    )
    # PyTorch's C++ interface changes with each minor release.
    if built_for.split(".")[:2] != torch.__version__.split(".")[:2]:
        raise ImportError(mismatch)
    try:
        torch.ops.load_library(folder / "libdsv_binding.so")
    except OSError as error:
        if built_for != torch.__version__:
            raise ImportError(mismatch) from error
        raise
