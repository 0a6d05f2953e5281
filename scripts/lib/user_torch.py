"""Makes pip build DSV against the PyTorch that the user has installed.

pip builds in an isolated environment, which hides the user's packages. Compiling needs only
PyTorch's files, so this finds them in place. pyproject.toml calls the two metadata hooks, and CMake
runs this file as a script to get PyTorch's folder.
"""

import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).resolve().parents[2]
_OLDEST = (2, 11)
_FIND = "import importlib.util as u; s = u.find_spec('torch'); print(s.origin if s else '')"


def find_torch() -> Path | None:
    named = os.environ.get("DSV_PYTHON")
    if not named and (spec := importlib.util.find_spec("torch")) and spec.origin:
        origin = spec.origin
    else:
        # -E undoes pip's isolation, which works through environment variables.
        command = [named or sys.executable, "-E", "-P", "-c", _FIND]
        origin = subprocess.check_output(command, text=True).strip()
    if named and not origin:
        raise SystemExit(f"error: DSV_PYTHON is {named}, which has no PyTorch")
    return Path(origin).parent if origin else None


def _torch_version(folder: Path) -> str:
    version: str = runpy.run_path(str(folder / "version.py"))["__version__"]
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise SystemExit(
            f"error: {folder} is PyTorch {version}; DSV needs {_OLDEST[0]}.{_OLDEST[1]} or later"
        )
    return version


def _has_kernels(folder: Path | None) -> bool:
    wanted = os.environ.get("DSV_CUDA", "1").upper() in ("1", "ON")
    return wanted and (folder is None or (folder / "lib/libtorch_cuda.so").exists())


def get_requires_for_dynamic_metadata(_settings: object) -> list[str]:
    folder = find_torch()
    # If there is no PyTorch yet, pip will install the newest one, so build against that version.
    requirements = [] if folder else ["torch"]
    if _has_kernels(folder):
        requirements += (_ROOT / "requirements/cuda.txt").read_text().split()
        # PyTorch includes a CUDA runtime, but nvcc needs the headers of nvcc's own CUDA release.
        requirements += ["nvidia-cuda-runtime==13.0.96"] if folder else []
    return requirements


def dynamic_metadata(_settings: object, _project: object) -> dict[str, str]:
    """A wheel's version names what it was built for, as in 0.3.0+torch2.11.cu130."""
    version = subprocess.check_output(["sh", _ROOT / "scripts/version"], text=True).strip()
    if (folder := find_torch()) is None:
        return {"version": version}
    release, _, variant = _torch_version(folder).partition("+")
    variant = variant or "cuda" if _has_kernels(folder) else "cpu"
    return {"version": f"{version}+torch{'.'.join(release.split('.')[:2])}.{variant}"}


if __name__ == "__main__":
    print(find_torch() or sys.exit("error: no PyTorch was found; install it first"))
