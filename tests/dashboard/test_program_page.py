"""examples/fine_tune.py as a job: its page, a pushed layout, a preemption and its losses."""

import json
import os
import sys

import pytest

from tests.python.attention.test_example import LORA, SPARSITY, assert_same_lora, write_inputs
from tests.support.program_jobs import ALLOW_PROGRAMS, run_program
from tests.support.programs import ROOT, read_metrics
from tests.support.service import Service

expect = pytest.importorskip(
    "playwright.sync_api", reason="needs `scripts/setup monitoring`"
).expect

STEPS = 16


def test_the_example_takes_a_layout_and_resumes_on_fewer_ranks(programs, page, tmp_path):
    write_inputs(tmp_path / "in", 24, (6, 28, 32))
    example = [ROOT / "examples/fine_tune.py", "--model", "in/model", "--data", "in/data", "--fp64"]
    example += ["--context-ranks", 2, "--sparsity", json.dumps(SPARSITY | {"inference": "sparse"})]
    service = Service(programs, 1, worker_flags=(*ALLOW_PROGRAMS, "--cpu-slots", 2))
    with service.client:
        keys = {"steps": STEPS, "scheduling__min_ranks": 1}
        job_id = run_program(service, "python", *example, ranks=2, **keys)
        service.wait_for(
            job_id,
            lambda job: job.last_step.layout_version > 0 and job.last_step.density < 1,
            "a sparse step on a pushed layout",
        )
        service.wait_for_step(service.run("hold=1", scheduling__priority=1), 1)
        job = service.client.wait(job_id)
        assert (job.attempt, len(job.placements)) == (2, 1)
        assert 0 < job.training.resumed_step < STEPS
        assert service.events(job_id, "warning") == []
        change = service.events(job_id, "layout_change")[0]
        assert change.imbalance_after < change.imbalance_before
        run = service.output(job_id)

    page.goto(f"{service.addresses['dashboard']}#/jobs/{job_id}")
    lines = read_metrics(run)
    expect(page.locator("[data-figure='Loss'] dd").first).to_have_text(f"{lines[-1]['loss']:.4f}")
    expect(page.locator("[data-part='events']")).to_contain_text("Layout 1: predicted imbalance")
    expect(page.locator("[data-part='title']")).to_contain_text("fine_tune.py")

    alone = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    alone |= {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, *example, "--out", "unbroken", "--steps", STEPS]
    unbroken = programs.start(*command, env=programs.environment | alone)
    assert unbroken.finish() == 0, unbroken.output
    losses = [line["loss"] for line in read_metrics(tmp_path / "unbroken")]
    assert [line["loss"] for line in lines] == pytest.approx(losses, rel=1e-9)
    assert (run / LORA).exists()
    assert_same_lora(run, tmp_path / "unbroken", 1e-6)
