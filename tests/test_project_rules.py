"""The checks that CI makes of the project itself can fail."""

import os
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import yaml

from scripts.lib import user_torch
from scripts.lib.check_layers import MAY_USE, find_faults
from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("attention/execution/executor.cc", '#include "kernels/selection.h"', True),
        ("attention/execution/executor.cc", '#include "dsv/v1/layout.pb.h"', False),
        ("attention/execution/executor.cc", "#include <absl/status/status.h>", False),
        ("attention/execution/executor.cc", '#include "models/layers.h"', False),
        ("attention/layout/search/search.cc", "#include <ATen/ATen.h>", False),
        ("attention/layout/search/search.cc", '#include "attention/execution/executor.h"', False),
        ("planner/live/planner.cc", '#include "attention/layout/search/search.h"', True),
        ("planner/live/planner.cc", '#include "attention/execution/executor.h"', False),
        ("worker/data/loader.cc", '#include "worker/engine/runner.h"', True),
        ("worker/engine/runner.cc", '#include "worker/data/loader.h"', False),
        ("worker/sample/sampler.cc", '#include "worker/checkpoint/checkpoint.h"', False),
        ("tests/test_step.py", "from benchmarks import step", True),
        ("benchmarks/step.py", "from tests.support import programs", False),
        ("reference/flow.py", "def f():\n    import benchmarks.step", False),
        ("python/dsv/attention/module.py", "from ..diffusers import families", False),
        ("python/dsv/attention/module.py", "from dsv.v1 import job_spec_pb2", False),
        ("elsewhere/main.cc", "", False),
    ],
)
def test_a_folder_may_use_only_those_below_it(file, line, allowed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(file).parent.mkdir(parents=True)
    Path(file).write_text(line)
    assert len(list(find_faults(Path(file)))) == (0 if allowed else 1)


def test_no_folder_has_more_than_24_source_files():
    folders = Counter(
        file.parent
        for top in {name.split("/")[0] for name in MAY_USE}
        for file in (ROOT / top).rglob("*")
        if file.suffix in (".cc", ".h", ".cu", ".cuh", ".py", ".proto", ".js")
    )
    assert [folder for folder, files in folders.items() if files > 24] == []


def test_in_ci_only_a_marker_excuses_a_skip(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "torch.py").write_text("class cuda:\n    def is_available(): return False")
    (tmp_path / "test_cases.py").write_text(
        "import pytest\n"
        "@pytest.mark.gpu\n"
        "def test_gpu(): assert False\n"
        "@pytest.mark.root\n"
        "def test_root(): pytest.skip('another script runs it')\n"
        "def test_unmarked(): pytest.skip('needs a GPU, and needs root')"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", tmp_path]
    command += ["--continue-on-collection-errors"]
    for strict, summary in [("", "4 skipped"), ("1", "1 failed, 2 skipped, 1 error")]:
        environment = os.environ | {"DSV_CI": strict, "PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert summary in done.stdout


def test_the_programs_the_wheel_and_the_images_take_the_release_from_the_chart(programs, tmp_path):
    chart = yaml.safe_load((ROOT / "deploy/helm/dsv/Chart.yaml").read_text())
    release = chart["version"]
    assert chart["appVersion"] == release
    assert programs.dsv("--version").stdout.split()[-1] == release
    assert user_torch.dynamic_metadata({}, {})["version"].partition("+")[0] == release

    for folder in ("docker", "deploy", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("secrets"))
    subprocess.run([tmp_path / "docker/init", tmp_path / "runs"], check=True, capture_output=True)
    assert f"DSV_VERSION={release}\n" in (tmp_path / "docker/.env").read_text()
    for name in ("CMakeLists.txt", "docker/Dockerfile", "docker/compose.yaml"):
        assert release not in (ROOT / name).read_text()
