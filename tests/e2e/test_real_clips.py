"""The main job on real clips: it learns, turns sparse, is rebalanced and ends dense."""

import json
import os
import re
import subprocess
from statistics import mean

import pytest

from reference.clips import ClipsUnavailableError, real_clips
from tests.support.programs import BIN, read_metrics


def count_gpus():
    listing = subprocess.run([BIN / "dsv-worker", "--list-gpus"], capture_output=True, check=True)
    return len(json.loads(listing.stdout))


@pytest.fixture
def source():
    """The clips; or, for a host that cannot decode video, the prepared folder in DSV_TEST_DATA."""
    if prepared := os.environ.get("DSV_TEST_DATA"):
        return os.path.abspath(prepared)
    try:
        return real_clips()
    except ClipsUnavailableError as error:
        pytest.skip(str(error))


def train(programs, source, *flags):
    """Checks what every run must show, and returns its metrics and what dsv printed."""
    flags += ("--set", "sparsity.density=0.125")
    printed = programs.dsv("train", source, "--out", "run", "--steps", 300, *flags).stdout
    print(printed)
    metrics = read_metrics(programs.folder / "run")
    assert [line["step"] for line in metrics] == list(range(1, 301))
    losses = [line["loss"] for line in metrics]
    assert mean(losses[-50:]) < 0.7 * mean(losses[:20])
    last_sparse, finish = metrics[269], metrics[270:]
    assert (metrics[0]["stage"], last_sparse["stage"]) == ("dense", "sparse")
    assert {line["density"] for line in finish} == {1}
    assert "switched to sparse attention" in printed
    assert last_sparse["density"] <= 0.25
    assert 0 < last_sparse["attention_error"] < 1
    least, most = map(float, re.search(r"heads \(from (\S+) to (\S+)\)", printed).groups())
    assert least < most
    return metrics, printed


def test_two_cpu_workers(programs, source):
    # Three heads do not divide over two ranks, so another layout is sure to gain.
    flags = ("--workers", 2, "--device", "cpu", "--set", "model.heads=3")
    metrics, printed = train(programs, source, *flags)
    assert metrics[-1]["layout_version"] > 0
    assert f"layout {metrics[-1]['layout_version']} applied" in printed


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 2])
def test_gpu_ranks_train_through_the_hopper_kernels(programs, request, ranks):
    gpus = count_gpus()
    if gpus == 0:
        pytest.skip("no GPU")
    # On clips this small dense attention is the faster, and the dispatcher would choose it.
    flags = ("--workers", ranks, "--set", "sparsity.dense_above=1")
    if ranks > gpus:
        flags += ("--set", "model.blocks=2")  # Each exchange waits for a turn on the card.
    train(programs, request.getfixturevalue("source"), *flags)

    _, addresses = programs.start_daemon(
        *("dsv-coordinator", "--state-dir", "run/cluster"),
        *("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"),
    )
    programs.environment["DSV_COORDINATOR"] = addresses["grpc"]
    (job,) = programs.query("list")["jobs"]
    log = programs.dsv("logs", job["job_id"]).stdout
    print(log)
    assert job["spec"]["scheduling"]["device"] == "DEVICE_KIND_GPU"
    assert job["spec"]["parallel"]["ranks"] == ranks
    device = programs.query("get", job["job_id"])["training"]["calibration"]["device_name"]
    if not re.search(r"H[128]00|H20\b", device):
        pytest.skip(f"it trained, but {device} is not a Hopper card")
    assert re.search(r"attention\W+hopper", log)
    assert "slow ATen path" not in log
    assert ranks == 1 or "nccl" in log.lower()
