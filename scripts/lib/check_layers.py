"""Checks that C++ includes and Python imports follow the allowed dependencies between folders.

docs/architecture.md explains the layers. Usage: check_layers.py FILE..., from the project's root.
"""

import ast
import re
import sys
from collections.abc import Iterator
from pathlib import Path

# Libraries that only some folders may use, with the prefixes of their headers.
LIBRARIES = {
    "LibTorch": ("ATen/", "c10/", "torch/"),
    "protobuf": ("google/protobuf/",),
    "gRPC": ("grpc/", "grpcpp/"),
    "Abseil": ("absl/",),
}
_PROGRAMS = ("proto", "common", "protobuf", "Abseil")
_PLANNING = (*_PROGRAMS, "attention/mask", "attention/layout", "models", "planner")
_TRAINER = (*_PLANNING, "kernels", "attention", "LibTorch")
_SAVING = (*_TRAINER, "worker/io", "worker/engine", "worker/data")
_TRAINING = (*_SAVING, "worker/checkpoint", "worker/sample")
_PRODUCT = (*_TRAINER, "gRPC", "worker", "coordinator", "client", "python")

# What each folder may use besides itself. The most specific folder that contains a file applies.
MAY_USE = {
    "proto": (),
    "common": ("proto", "protobuf", "Abseil"),
    "common/rpc": (*_PROGRAMS, "gRPC"),
    "kernels": ("LibTorch",),
    "kernels/cuda": ("kernels/runs.h",),
    "attention": ("kernels", "LibTorch"),
    "attention/mask": (),
    "attention/layout": ("kernels/runs.h", "attention/mask"),
    "attention/sparsity": ("kernels", "attention/mask", "attention/layout", "LibTorch"),
    "models": (*_PROGRAMS, "kernels", "LibTorch"),
    "planner": _PLANNING,
    "coordinator": (*_PLANNING, "gRPC"),
    "coordinator/dashboard": (*_PROGRAMS, "gRPC"),
    "client": (*_PLANNING, "gRPC", "coordinator/dashboard"),
    "worker/daemon": (*_PROGRAMS, "gRPC"),
    "worker/io": _TRAINER,
    "worker/engine": (*_TRAINER, "worker/io"),
    "worker/data": (*_TRAINER, "worker/io", "worker/engine"),
    "worker/checkpoint": _SAVING,
    "worker/sample": _SAVING,
    "worker/train": _TRAINING,
    "worker/commands": (*_TRAINING, "worker/train"),
    "python": ("proto", "kernels", "attention", "LibTorch"),
    "python/dsv/attention": ("python/dsv/files", "python/dsv/libraries"),
    "python/dsv/diffusers": ("python/dsv/attention",),
    "examples": ("python",),
    "deploy": (),
    "scripts": (),
    "reference": _PRODUCT,
    "benchmarks": (*_PRODUCT, "reference"),
    "tests": (*_PRODUCT, "reference", "benchmarks", "examples", "scripts"),
}
_ROOTS = {name.split("/")[0] for name in MAY_USE}


def _within(path: str, folder: str) -> bool:
    return f"{path}/".startswith(f"{folder}/")


def _includes(file: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file.read_text().splitlines(), 1):
        if found := re.match(r'\s*#\s*include\s*["<]([^">]+)', line):
            header = found[1]
            if (beside := file.parent / header).exists():
                header = beside.resolve().relative_to(Path.cwd().resolve()).as_posix()
            libraries = [name for name, starts in LIBRARIES.items() if header.startswith(starts)]
            yield number, "proto" if header.endswith(".pb.h") else next(iter(libraries), header)


def _imports(file: Path) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = file.parts[: -node.level] if node.level else ()
            start = ".".join([*package, *filter(None, [node.module])])
            modules = [f"{start}.{alias.name}" for alias in node.names]
        else:
            continue
        for path in (module.replace(".", "/") for module in modules):
            if _within(path, "dsv"):
                path = "proto" if _within(path, "dsv/v1") else f"python/{path}"
            yield node.lineno, path


def find_faults(file: Path) -> Iterator[str]:
    homes = [folder for folder in MAY_USE if _within(file.as_posix(), folder)]
    if not homes:
        yield f"{file}: its folder has no row in scripts/lib/check_layers.py"
        return
    home = max(homes, key=len)
    for line, used in _imports(file) if file.suffix == ".py" else _includes(file):
        ours = used in LIBRARIES or used.split("/")[0] in _ROOTS
        if ours and not any(_within(used, folder) for folder in (home, *MAY_USE[home])):
            allowed = ", ".join(MAY_USE[home]) or "nothing else"
            yield f"{file}:{line}: {home}/ uses {used}; it may use {allowed}"


def main() -> int:
    faults = [fault for name in sys.argv[1:] for fault in find_faults(Path(name))]
    for fault in faults:
        print(fault, file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
