"""Runs clang-tidy on built files, skipping those that passed with the same inputs before."""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
PRECOMPILED_HEADER = re.compile(r" -Winvalid-pch| -include (\S*cmake_pch\.hxx)")
RECORDED_INPUTS = re.compile(r"^(.*): #deps .*\(VALID\)\n((?:    .*\n)+)", re.MULTILINE)


def newest_tidy() -> str:
    for version in (22, 20, 19):
        if program := shutil.which(f"clang-tidy-{version}"):
            return program
    sys.exit("error: clang-tidy 19 or later is missing; run scripts/setup lint")


def flags_of(command: str) -> list[str]:
    words = shlex.split(PRECOMPILED_HEADER.sub("", command))
    return words[1 : words.index("-o")]


class TorchHeader:
    """Precompiles LibTorch's headers for Clang, which cuts clang-tidy's time to a third."""

    def __init__(self, tidy: str, command: str, folder: Path) -> None:
        (header,) = filter(None, PRECOMPILED_HEADER.findall(command))
        self._file = folder / "torch.pch"
        self._lock = threading.Lock()
        self._compile = [tidy.replace("clang-tidy", "clang++"), *flags_of(command), "-w"]
        self._compile += ["-fpch-instantiate-templates", "-x", "c++-header", header]

    def flags(self) -> list[str]:
        with self._lock:
            if not self._file.exists():
                subprocess.run([*self._compile, "-o", self._file], cwd=BUILD, check=True)
        return ["-include-pch", str(self._file)]


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@functools.cache
def ours(word: str) -> Path | None:
    path = Path(os.path.normpath(BUILD / word))
    return path if path.is_relative_to(ROOT) and "cmake_pch" not in path.name else None


def inputs_by_object() -> dict[str, list[Path]]:
    """Maps each object that is up to date to the project's files that it was compiled from."""
    log = subprocess.check_output(["ninja", "-n", "-t", "deps"], cwd=BUILD, text=True)
    current = {}
    for name, words in RECORDED_INPUTS.findall(log):
        paths = list(filter(None, map(ours, map(str.strip, words.splitlines()))))
        built = (BUILD / name).stat().st_mtime_ns
        if all(path.exists() and path.stat().st_mtime_ns < built for path in paths):
            current[name] = paths
    return current


def preprocessed_inputs(command: str, source: Path) -> list[Path]:
    """Finds the inputs of a source that is not built, which takes a second or two."""
    rule = subprocess.check_output(["c++", *flags_of(command), "-M", source], cwd=BUILD, text=True)
    return list(filter(None, map(ours, shlex.split(rule.replace("\\\n", " "))[1:])))


def check(
    source: Path, command: str, read: list[Path], tidy: str, cache: Path, torch: TorchHeader
) -> bool:
    flags = flags_of(command)
    configs = [p / ".clang-tidy" for p in source.parents if (p / ".clang-tidy").exists()]
    inputs = [digest(path) for path in [*configs, *read]]
    key = " ".join([tidy, *flags, *inputs]).replace(str(ROOT), "")
    passed = cache / hashlib.sha256(key.encode()).hexdigest()
    if passed.exists():
        return True

    if PRECOMPILED_HEADER.search(command):
        flags += torch.flags()
    result = subprocess.run(
        [tidy, "--quiet", f"--header-filter=^{ROOT}/", str(source), "--", *flags],
        cwd=BUILD,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode != 0:
        print(result.stdout + result.stderr, flush=True)
        return False
    print(f"passed: {source.relative_to(ROOT)}", flush=True)
    passed.touch()
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, required=True)
    parser.add_argument("sources", type=Path, nargs="+")
    arguments = parser.parse_args()
    arguments.cache.mkdir(parents=True, exist_ok=True)

    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]): entry["command"] for entry in database}
    tidy = newest_tidy()
    recorded = inputs_by_object()

    def check_if_built(source: Path, torch: TorchHeader) -> bool:
        if source not in commands:
            print(f"skipped: {source.relative_to(ROOT)} is not part of this build", flush=True)
            return True
        command = commands[source]
        words = shlex.split(command)
        read = recorded.get(words[words.index("-o") + 1]) or preprocessed_inputs(command, source)
        return check(source, command, read, tidy, arguments.cache, torch)

    jobs = int(os.environ.get("DSV_JOBS") or os.cpu_count() or 1)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(jobs) as pool:
        torch = TorchHeader(tidy, commands[BUILD / "torch_pch.cc"], Path(folder))
        results = list(
            pool.map(lambda path: check_if_built(path.resolve(), torch), arguments.sources)
        )
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
