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
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build"
# GCC's precompiled header is unreadable to Clang, and each file must stand without it.
PRECOMPILED_HEADER = re.compile(r" -Winvalid-pch| -include \S*cmake_pch\.hxx")


def newest_tidy() -> str:
    for version in (22, 20, 19):
        if program := shutil.which(f"clang-tidy-{version}"):
            return program
    sys.exit("error: clang-tidy 19 or later is missing; run scripts/setup lint")


@functools.cache
def digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


def project_inputs(flags: list[str], source: Path) -> list[Path]:
    """The source and the headers of ours, generated ones included, that it reads."""
    rule = subprocess.check_output(["c++", *flags, "-M", str(source)], cwd=BUILD, text=True)
    paths = [BUILD / word for word in shlex.split(rule.replace("\\\n", " "))[1:]]
    return [path for path in paths if path.is_relative_to(ROOT)]


def check(source: Path, command: str, tidy: str, cache: Path) -> bool:
    words = shlex.split(PRECOMPILED_HEADER.sub("", command))
    flags = words[1 : words.index("-o")]
    configs = [p / ".clang-tidy" for p in source.parents if (p / ".clang-tidy").exists()]
    inputs = [digest(path) for path in [*configs, *project_inputs(flags, source)]]
    key = " ".join([tidy, *flags, *inputs]).replace(str(ROOT), "")
    passed = cache / hashlib.sha256(key.encode()).hexdigest()
    if passed.exists():
        return True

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

    def check_if_built(source: Path) -> bool:
        if source not in commands:
            print(f"skipped: {source.relative_to(ROOT)} is not part of this build", flush=True)
            return True
        return check(source, commands[source], tidy, arguments.cache)

    with ThreadPoolExecutor(int(os.environ.get("DSV_JOBS") or os.cpu_count() or 1)) as pool:
        results = list(pool.map(check_if_built, (path.resolve() for path in arguments.sources)))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
