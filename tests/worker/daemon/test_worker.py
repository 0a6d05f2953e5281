"""dsv-worker's flags, and its view of GPUs through a fake driver."""

import json

import pytest

from tests.support.programs import BIN
from tests.support.service import FAKE_TRAINER, Service, http_get


@pytest.fixture
def fake_driver(programs):
    programs.environment["LD_LIBRARY_PATH"] = str(FAKE_TRAINER.parent / "fake-driver")
    programs.environment.pop("CUDA_VISIBLE_DEVICES", None)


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
@pytest.mark.skipif(
    "DSV_CUDA:BOOL=ON" not in (BIN.parent / "CMakeCache.txt").read_text(),
    reason="a build without CUDA offers no GPUs",
)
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
