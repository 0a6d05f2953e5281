import gc
import json
import subprocess
import sys

import pytest

from tests.support.programs import ROOT, Cluster, Programs


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Collecting imports PyTorch and diffusers, in which there is no garbage to find."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture
def programs(tmp_path):
    """Runs the built programs in the test's folder, and ends those that are left."""
    programs = Programs(tmp_path)
    yield programs
    programs.close()


@pytest.fixture
def start_cluster(programs):
    """start_cluster(workers, coordinator_flags=(), worker_flags=()) gives a Cluster."""
    return lambda workers, **flags: Cluster(programs, workers, **flags)


@pytest.fixture(scope="session")
def demo_videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    command = [sys.executable, "-m", "dsv.demo_clips", folder, "--count", "3"]
    subprocess.run(command, cwd=ROOT / "python", check=True, capture_output=True)
    return folder


@pytest.fixture(scope="session")
def small_data(tmp_path_factory, demo_videos):
    """Prepared clips so small that a step takes milliseconds."""
    folder = tmp_path_factory.mktemp("prepared")
    sizes = ("--frames", 8, "--size", "32x32")
    Programs(folder).dsv("prepare", demo_videos, "--out", "data", *sizes)
    return folder / "data"


@pytest.fixture
def small_job(tmp_path, small_data):
    """A job file for a very small model on `small_data`, sparse from step 5 to its end."""
    job = {
        "data": str(small_data),
        "steps": 12,
        "model": {"blocks": 1, "heads": 3, "head_dim": 16, "ffn_dim": 32},
        "sparsity": {
            "max_dense_steps": 4,
            "ramp_steps": 0,
            "dense_above": 1,
            "density": 0.5,
            "inference": "sparse",
        },
        "scheduling": {"device": "cpu"},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    return tmp_path / "job.yaml"
