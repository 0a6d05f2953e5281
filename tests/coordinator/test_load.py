"""What must stay small, or keep answering, however much there is."""

import contextlib
import json
import socket

import pytest

from dsv.client import ServiceError
from tests.support.service import http_get


def test_slow_connections_do_not_starve_the_probes(start_service):
    service = start_service()
    host, port = service.addresses["http"].split(":")
    with contextlib.ExitStack() as stack:
        slow = [stack.enter_context(socket.create_connection((host, port))) for _ in range(40)]
        for connection in slow:
            connection.sendall(b"GET /healthz HTTP/1.1\r\n")
        assert http_get(f"http://{host}:{port}/healthz") == "ok\n"
        # Had it waited for them to time out, they would have been closed.
        for connection in slow:
            connection.sendall(b"\r\n")
            assert connection.recv(100).startswith(b"HTTP/1.1 200")


def test_the_dashboard_gets_a_page_of_summaries(start_service):
    service = start_service()
    prompts = ["a long prompt " * 200] * 4
    for index in range(120):
        service.run(
            f"{index} " + "é" * 1000, samples__prompts=prompts, scheduling__priority=index % 2
        )
    url = f"http://{service.addresses['http']}/api/cluster"
    assert len(http_get(url)) < 30_000
    pages = [json.loads(http_get(f"{url}?waiting={page}"))["waiting"] for page in (0, 1, 99)]
    order = [int(job["name"].split()[0]) for page in pages for job in page["items"]]
    assert order == [*range(1, 120, 2), *range(0, 120, 2)]


def test_a_large_all_gather_layout_fits_in_a_message(start_service):
    service = start_service()
    model = {"model__blocks": 40, "model__heads": 40, "model__head_dim": 16, "model__ffn_dim": 8}
    # Rank 0 cannot enter its folder, so the other 399 are never started.
    with service.storage.fault("frozen", service.data, "w0"):
        job_id = service.run(ranks=400, parallel__layout="all_gather", **model)
        service.start_worker("w0", "--cpu-slots", 400)
        service.wait_for_state(job_id, "starting")
        sparsity = service.client.sparsity(job_id)
        service.client.cancel(job_id)
    assert (sparsity.blocks_alike, sparsity.layout.ranks) == (True, 400)
    assert len(sparsity.layout.blocks) == 1


def test_a_request_id_makes_one_job_only(start_service):
    service = start_service()
    first = service.client.submit({"data": service.data}, request_id="once")
    assert service.client.submit({"data": service.data}, request_id="once").job_id == first.job_id
    with pytest.raises(ServiceError, match=f"made job {first.job_id} from another spec"):
        service.client.submit({"data": service.data, "seed": 1}, request_id="once")
