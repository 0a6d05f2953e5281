"""dsv-worker's flags, and its view of GPUs through a fake driver."""

import json
from pathlib import Path

import pytest

from tests.support.gpus import needs_cuda_build, use_fake_driver
from tests.support.service import FAKE_TRAINER, Service, http_get, trainers_of


@pytest.fixture
def fake_driver(programs):
    use_fake_driver(programs)


@pytest.mark.usefixtures("fake_driver")
@pytest.mark.parametrize(
    ("visible", "uuids"), [(None, ["GPU-aaaa", "GPU-cccc"]), ("1", ["GPU-cccc"]), ("", [])]
)
def test_it_lists_the_visible_gpus(programs, visible, uuids):
    if visible is not None:
        programs.environment["CUDA_VISIBLE_DEVICES"] = visible
    process = programs.start("dsv-worker", "--list-gpus")
    assert process.finish() == 0
    expected = [{"uuid": uuid, "name": "Fake GPU", "memory_bytes": 80 << 30} for uuid in uuids]
    assert json.loads(process.output) == expected


@pytest.mark.usefixtures("fake_driver")
@needs_cuda_build
@pytest.mark.parametrize(
    ("old", "message"), [("DRIVER", "runs CUDA up to 12.4"), ("CARD", "compute capability 7.5")]
)
def test_a_driver_or_card_that_is_too_old_is_refused_before_any_job(programs, old, message):
    programs.environment[f"FAKE_OLD_{old}"] = "1"
    process = programs.start("dsv-worker", "--trainer", FAKE_TRAINER)
    assert process.finish() == 1
    assert message in process.output


@pytest.mark.usefixtures("fake_driver")
@needs_cuda_build
def test_nccl_is_told_the_interface_of_the_workers_address(programs):
    service = Service(programs)
    worker = service.start_worker("a", "--address", "auto", device="gpu")
    service.wait_for_step(service.run("hold=1"), 1)
    variables = Path(f"/proc/{trainers_of(worker)[0]}/environ").read_text().split("\0")
    assert {"NCCL_SOCKET_IFNAME==lo", "NCCL_LAUNCH_ORDER_IMPLICIT=1"} <= set(variables)


@pytest.mark.usefixtures("fake_driver")
@needs_cuda_build
def test_nccls_configuration_file_comes_before_our_defaults(programs, tmp_path):
    settings = {"NCCL_SOCKET_IFNAME=^docker,lo", "NCCL_LAUNCH_ORDER_IMPLICIT=0"}
    (tmp_path / "nccl.conf").write_text("\n".join(["# the site's", *settings, "NCCL_DEBUG=INFO"]))
    programs.environment |= {"NCCL_CONF_FILE": str(tmp_path / "nccl.conf"), "NCCL_DEBUG": "WARN"}
    service = Service(programs)
    worker = service.start_worker("a", "--address", "auto", device="gpu")
    service.wait_for_step(service.run("hold=1"), 1)
    variables = Path(f"/proc/{trainers_of(worker)[0]}/environ").read_text().split("\0")
    assert {*settings, "NCCL_DEBUG=WARN"} <= set(variables)


@pytest.mark.usefixtures("fake_driver")
@needs_cuda_build
def test_ranks_can_share_a_gpu_whose_use_is_reported(programs):
    service = Service(programs)
    worker = service.start_worker("a", "--gpus", 1, "--share-gpus", 2, device="auto")
    job = service.finish(service.run(ranks=2))
    assert job.training.model.preset == "small"
    lines = sorted(line.text for line in service.client.logs(job.job_id))
    assert lines == ["rank 0 of 2 on cuda:0", "rank 1 of 2 on cuda:0"]

    slot = next(service.client.workers()).slots[1]
    assert (slot.memory_bytes, slot.utilization) == (40 << 30, 0.25)
    page = http_get(f"http://{worker.http}/metrics")
    assert page.count('dsv_gpu_utilization_ratio{gpu="2",model="Fake GPU"} 0.25\n') == 1
    assert 'dsv_gpu_memory_used_bytes{gpu="2",model="Fake GPU"} 1073741824\n' in page


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--cpu-slots", 0), "--cpu-slots"),
        (("--coordinator", "7470"), "allowed: HOST:PORT"),
        (("--coordinator", "head.invalid:7470"), "--address must say where"),
        (("--token-file", "missing"), "cannot open missing"),
    ],
)
def test_a_wrong_call_is_refused(programs, flags, message):
    process = programs.start("dsv-worker", "--trainer", FAKE_TRAINER, *flags)
    assert process.finish() == 2
    assert message in process.output
