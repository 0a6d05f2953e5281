"""The checks that CI makes of the project itself can fail."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from scripts.lib.check_layers import find_faults
from tests.support.programs import ROOT


@pytest.mark.parametrize(
    ("file", "line", "allowed"),
    [
        ("attention/executor.cc", '#include "kernels/selection.h"', True),
        ("attention/executor.cc", '#include "dsv/v1/layout.pb.h"', False),
        ("attention/executor.cc", "#include <absl/status/status.h>", False),
        ("attention/executor.cc", '#include "models/layers.h"', False),
        ("attention/layout/search/search.cc", "#include <ATen/ATen.h>", False),
        ("attention/layout/search/search.cc", '#include "attention/executor.h"', False),
        ("planner/live/planner.cc", '#include "attention/layout/search/search.h"', True),
        ("planner/live/planner.cc", '#include "attention/executor.h"', False),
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


def test_in_ci_only_a_missing_gpu_or_root_excuses_a_test(tmp_path):
    (tmp_path / "test_module.py").write_text("import pytest\npytest.importorskip('absent')")
    (tmp_path / "test_cases.py").write_text(
        "import pytest\n"
        "@pytest.mark.parametrize('reason', ['needs a GPU', 'needs root', 'no openssl'])\n"
        "def test(reason): pytest.skip(reason)"
    )
    command = [sys.executable, "-m", "pytest", "-p", "tests.support.skips", tmp_path]
    command += ["--continue-on-collection-errors"]
    for strict, summary in [("", "4 skipped"), ("1", "1 failed, 2 skipped, 1 error")]:
        environment = os.environ | {"DSV_CI": strict}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert summary in done.stdout
