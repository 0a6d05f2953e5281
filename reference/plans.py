"""Runs `dsv plan` for the benchmarks, and reads the published sparsities that they plan for."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[1] / "build"
PUBLISHED = json.loads(Path(__file__).with_name("published_sparsity.json").read_text())
# Wan 2.1 14B's heads at step 13 of 50, as measured and published by the authors of SVOO
# (github.com/Mutual-Luo/SVOO, commit e4ae67b, Apache-2.0).
WAN_14B = json.loads(Path(__file__).with_name("wan_14b_sparsity.json").read_text())


def plan(blocks: list[list[float]], tokens: int, gpus: int, *options: str) -> dict[str, Any]:
    """The JSON of `dsv plan` for these blocks of head sparsities."""
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        json.dump(blocks, file)
        file.flush()
        command = [str(BUILD / "bin/dsv"), "plan", "--json", "--sparsity", file.name]
        command += ["--tokens", str(tokens), "--gpus", str(gpus), *options]
        result: dict[str, Any] = json.loads(subprocess.check_output(command))
        return result
