"""`dsv dashboard` in headless Chromium, on the folders of runs whose cluster has gone."""

import json
import re
import signal

import numpy as np
import pytest

from dsv.media.write import write_mp4
from tests.dashboard.test_dashboard import MARKUP, chart_points, http_status, part
from tests.support.program_jobs import ALLOW_PROGRAMS, COUNTING_PROGRAM, run_program
from tests.support.programs import read_metrics
from tests.support.service import Service

playwright = pytest.importorskip("playwright.sync_api", reason="needs `scripts/setup monitoring`")
expect = playwright.expect


def add_sample(run, step, width):
    """Each video has its own width, by which the page is seen to show the right one."""
    file = run / f"attempts/1/samples/step-{step:08}-0.mp4"
    write_mp4(file, np.zeros((2, 32, width, 3), np.uint8), 8, None)
    file.with_suffix(".txt").write_text(MARKUP)
    return file


def serve(programs, *runs):
    process = programs.start("dsv", "dashboard", *runs)
    process.wait_for_output("Ctrl-C")
    return process, re.search(r"http://\S+", process.output)[0]


def test_runs_are_overlaid_and_their_samples_are_side_by_side(page, programs, tmp_path):
    service = Service(programs, 1)
    runs = {"good/run": "best=10 check=4", "bad/run": "best=20 diverge=12"}
    with service.client:
        for name, script in runs.items():
            keys = {"checkpoint__every_steps": 5, "validation__every_steps": 5}
            job_id = service.run(script, output=tmp_path / name, **keys)
            service.wait_for(job_id, lambda job: job.HasField("end_time"), "its end")
    programs.close()
    good, bad = (tmp_path / name for name in runs)
    for run, rate in ((good, 0.001), (bad, 0.5)):
        job = {"output": str(run), "seed": "1", "optimizer": {"learning_rate": rate}}
        (run / "checkpoint/state.json").write_text(json.dumps({"job": job}))
    first = add_sample(good, 10, 32)
    add_sample(good, 20, 48)
    add_sample(bad, 10, 64)

    process, address = serve(programs, good, "bad/run/")
    page.goto(address)
    rows = part(page, "runs").locator("tbody tr")
    expect(rows.locator(".run")).to_have_text(list(runs))
    expect(rows.first).to_contain_text("0.5000 at step 10")
    expect(rows.last).to_contain_text("diverged the validation loss rose")
    for name in runs:
        lines = read_metrics(tmp_path / name)
        assert chart_points(page, "training", name) == {
            each["step"]: each["loss"] for each in lines
        }
        validated = {each["step"]: each["validation_loss"] for each in lines[4::5]}
        start = {0: lines[0]["initial_validation_loss"]}
        assert chart_points(page, "validation", name) == start | validated
        assert set(chart_points(page, "rate", name).values()) == {0.125}
    assert chart_points(page, "cosine", "good/run") == dict.fromkeys(range(4, 21, 4), 0.875)
    assert set(chart_points(page, "cosine", "good/run: target").values()) == {0.75}
    expect(page.locator("[data-metric=checks] canvas")).to_be_visible()
    expect(part(page, "settings").locator("td")).to_have_text(
        ["optimizer.learning_rate", "0.001", "0.5"]
    )

    videos = part(page, "samples").locator("tbody tr").locator("video")
    expect(videos.first).to_have_js_property("videoWidth", 48)
    expect(videos.last).to_have_js_property("videoWidth", 64)
    part(page, "slider").press("Home")
    expect(videos.first).to_have_js_property("videoWidth", 32)
    part(page, "play").click()
    expect(videos.last).to_have_js_property("paused", False)
    expect(part(page, "samples")).to_contain_text(MARKUP)
    expect(page.locator("main img, main b")).to_have_count(0)

    first.rename(tmp_path / "outside.mp4")
    first.symlink_to(tmp_path / "outside.mp4")
    assert http_status(f"{address}api/runs/0/samples/10/0") == 404
    assert http_status(f"{address}api/runs/2") == 404
    process.signal(signal.SIGINT)
    assert process.finish() == 0


def test_programs_are_compared_by_their_commands_and_their_own_metrics(page, programs):
    service = Service(programs, 1, worker_flags=ALLOW_PROGRAMS)
    with service.client:
        for milliseconds in (1, 2):
            command = ("python", COUNTING_PROGRAM, f"step_ms={milliseconds}")
            output = programs.folder / f"run-{milliseconds}"
            service.client.wait(run_program(service, *command, steps=2, output=output))
    page.goto(serve(programs, "run-1", "run-2")[1])
    cells = part(page, "settings").locator("td")
    expect(cells).to_contain_text(["program.command", "step_ms=1", "step_ms=2"])
    expect(page.locator("main")).to_contain_text("reward/mean")
    expect(page.locator("[data-chart=rate]")).to_contain_text("There is nothing to show yet.")


def test_a_long_run_keeps_its_validations_and_its_last_step(page, programs, tmp_path):
    lines = [{"step": step, "loss": 1 / step} for step in range(1, 20_003)]
    for line in lines[998::999]:
        line["validation_loss"] = 0.5
    (tmp_path / "long").mkdir()
    (tmp_path / "long/metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    page.goto(serve(programs, "long")[1])
    expect(part(page, "runs")).to_contain_text("20,002")
    assert list(chart_points(page, "validation", "long")) == list(range(999, 20_003, 999))
    expect(page.locator("[data-chart=cosine]")).to_be_hidden()


def test_only_losses_on_the_same_validation_set_are_overlaid(page, programs, tmp_path):
    # Each run validates at steps 0, 1 and 2, and `changed` moves to another set after step 1.
    runs = {"one": "aa", "same": "aa", "other": "bb", "changed": "ab", "unnamed": [None, None]}
    for name, sets in runs.items():
        lines = [{"step": step, "loss": 1, "validation_loss": 1 / step} for step in (1, 2)]
        lines[0]["initial_validation_loss"] = 2
        for line, digest in zip(lines, sets, strict=True):
            line |= {"validation_set": digest} if digest else {}
        (tmp_path / name).mkdir()
        (tmp_path / name / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in lines))
    page.goto(serve(programs, *runs)[1])
    last_validations = part(page, "runs").locator("td:nth-child(5)")
    names = ["set 1", "set 1", "set 2", "set 2", "an unrecorded set"]
    expect(last_validations).to_have_text([f"0.5000 on {name}" for name in names])
    script = """canvases => canvases.map((canvas) => Object.fromEntries(
        Chart.getChart(canvas).data.datasets.map(s => [s.label, s.data.map(p => p.x)])))"""
    assert page.locator("[data-chart=validation] canvas").evaluate_all(script) == [
        {"one": [0, 1, 2], "same": [0, 1, 2], "changed": [0, 1]},
        {"other": [0, 1, 2], "changed": [2]},
        {"unnamed": [0, 1, 2]},
    ]


def test_a_folder_that_holds_no_run_is_refused(programs):
    assert (
        "missing is not the folder of a run" in programs.dsv("dashboard", "missing", code=2).stderr
    )
