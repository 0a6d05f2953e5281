"""The package, installed as a user would, works with no checkout in sight."""

import json
import os
import subprocess
import sys
import tomllib

import pytest

from tests.support.programs import ROOT

PIP = [sys.executable, "-m", "pip"]
# With the same compiler and kernels as build/, a folder beside it shares its compiler cache.
BUILD = [
    "--no-deps",
    "--no-index",
    "--no-build-isolation",
    "--config-settings=build-dir=build-wheel",
]
USE = """
import json, re, torch, dsv
from dsv.client import job_spec

sparsity = dsv.Sparsity(density=0.25, max_dense_steps=1, ramp_steps=0, dense_above=1)
attention = dsv.SparseAttention(heads=2, head_dim=16, max_tokens=512, steps=9, sparsity=sparsity)
x = torch.randn(1, 2, 512, 16, requires_grad=True)
for _ in range(3):
    attention(x, x, x, (8, 8, 8)).sum().backward()
    report = attention.step()
assert report.density <= 0.25 and x.grad.isfinite().all()
assert job_spec({"steps": 3}).steps == 3
print(json.dumps([dsv.__file__, *re.findall(r"/.*libdsv.*", open("/proc/self/maps").read())]))
"""


def run(command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_it_works_outside_the_checkout(origin, tmp_path):
    cuda = (ROOT / "build/configured").read_text().startswith("cuda")
    building = {"CC": "cc", "CXX": "c++"} | os.environ | {"DSV_CUDA": str(int(cuda))}
    if origin == "wheel":
        run([*PIP, "wheel", *BUILD, "--wheel-dir", tmp_path, ROOT], env=building)
        (source,) = tmp_path.glob("dsv-*-py3-none-linux_*.whl")
    elif (ROOT / ".git").exists():
        source = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("the sources are not a git checkout")
    site = tmp_path / "site"
    run([*PIP, "install", *BUILD, "--no-cache-dir", "--target", site, source], env=building)

    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    files = json.loads(run([sys.executable, "-c", USE], **outside))
    assert len(files) > 1
    assert all(file.startswith(str(site)) for file in files), files
    assert (site / "dsv/py.typed").exists()
    assert (site / "dsv/v1/job_service_pb2.pyi").exists()
    run([sys.executable, "-m", "dsv.demo_clips", "clips", "--count", 1], **outside)
    summary = run([sys.executable, "-m", "dsv.prepare", "clips", "--out", "data"], **outside)
    assert "Prepared 2 clips" in summary


def test_the_wheel_is_built_with_the_versions_that_are_tested():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    runtime, cuda = (
        (ROOT / f"requirements/{group}.txt").read_text().split() for group in ("runtime", "cuda")
    )
    (torch,) = (line for line in runtime if line.startswith("torch=="))
    assert {torch, *cuda} <= set(project["build-system"]["requires"])
    assert torch in project["project"]["dependencies"]
