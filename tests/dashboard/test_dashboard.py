"""The dashboard in headless Chromium, against real jobs, with figures checked against the API."""

import json
import os
import re
import signal
import urllib.error
import urllib.request
from pathlib import Path

import pytest

from tests.support.programs import wait_until
from tests.support.service import Service

playwright = pytest.importorskip("playwright.sync_api", reason="needs `scripts/setup monitoring`")
expect = playwright.expect

MARKUP = "<img src=x onerror=alert(1)> & <b>bold</b>"


def sets(*keys):
    return [f"--set={key}" for key in keys]


def part(page, name):
    return page.locator(f"[data-part='{name}']")


def figure(page, name):
    return page.locator(f"[data-figure='{name}'] dd").first


def heads_of(snapshot, statistic):
    return [f"{head[statistic]:.2f}" for block in snapshot["blocks"] for head in block["heads"]]


def chart_points(page, name, label):
    script = """([name, label]) => {
        const chart = Chart.getChart(document.querySelector(`[data-chart=${name}] canvas`));
        return chart.data.datasets.find((dataset) => dataset.label === label).data;
    }"""
    return {point["x"]: point["y"] for point in page.evaluate(script, [name, label])}


def http_status(address):
    try:
        with urllib.request.urlopen(address) as response:
            return response.status
    except urllib.error.HTTPError as error:
        return error.code


def check_charts(page, steps):
    def plotted(name, label, value_of):
        shown = chart_points(page, name, label)
        wanted = {int(step["step"]): value_of(step) for step in steps}
        # A long run is drawn as the means of consecutive steps.
        ends = sorted(shown)
        assert ends[-1] == max(wanted)
        for before, end in zip([0, *ends], ends, strict=False):
            run = [value for step, value in wanted.items() if before < step <= end]
            assert shown[end] == pytest.approx(sum(run) / len(run))

    plotted("loss", "Training", lambda step: step["loss"])
    plotted("rate", "Learning rate", lambda step: step["learning_rate"])
    plotted("throughput", "Tokens a second", lambda s: int(s["tokens"]) / s["step_seconds"])
    plotted("parts", "Backward", lambda step: step["times"]["backward_seconds"])
    plotted("ranks", "Slowest", lambda step: max(step["rank_attention_seconds"]))


def check_heat_map(page, programs, job):
    cells = page.locator(".map td")
    newest = programs.query("sparsity", job)["snapshot"]
    expect(cells).to_have_text(heads_of(newest, "sparsity"))

    page.get_by_label("Sparsity", exact=True).focus()
    page.keyboard.press("ArrowRight")
    expect(cells).to_have_text(heads_of(newest, "density"))
    page.keyboard.press("ArrowRight")
    expect(cells).to_have_text(heads_of(newest, "error"))
    page.keyboard.press("ArrowRight")
    expect(cells).to_have_text(heads_of(newest, "kept_mass"))
    for key in ("Tab", "ArrowRight", "ArrowDown"):
        page.keyboard.press(key)
    expect(part(page, "readout")).to_contain_text("Block 1, head 1")

    part(page, "slider").press("Home")
    expect(part(page, "profiled")).to_have_text("step 1, dense")
    first = programs.query("sparsity", job, "--step", 1)["snapshot"]
    expect(cells).to_have_text(heads_of(first, "kept_mass"))
    part(page, "slider").press("End")
    part(page, "slider").press("ArrowLeft")
    part(page, "play").press("Enter")
    expect(part(page, "profiled")).to_have_text(f"step {int(newest['step']):,}, sparse (newest)")


def check_layout(page, layout):
    expect(part(page, "versions")).to_have_value(layout["version"])
    expect(part(page, "blocks").locator("td.wrap")).to_have_text(
        [block["reason"] for block in layout["blocks"]]
    )
    expect(page.locator(".piece")).to_have_count(sum(len(b["items"]) for b in layout["blocks"]))
    effect = layout["effect"]
    before, after = (effect[f"predicted_{when}"]["imbalance"] for when in ("before", "after"))
    expect(page.locator("[data-loads=Predicted]")).to_contain_text(f"{before:.2f} → {after:.2f}")
    measured = effect["measured_after"]["imbalance"]
    expect(page.locator("[data-loads=Measured]")).to_contain_text(f"{measured:.2f},")
    part(page, "versions").select_option("0")
    expect(part(page, "blocks")).to_contain_text("Ulysses")


def test_a_running_job_is_shown_as_the_api_reports_it(page, programs, start_cluster, small_job):
    cluster = start_cluster(2)
    # Three heads do not divide over two ranks, so a layout is sure to be pushed.
    keys = sets("parallel.ranks=2", "model.blocks=2", "model.patch_size=[1,2,2]", f"name={MARKUP}")
    keys += sets("samples.every_steps=15", "samples.denoising_steps=1")
    keys += sets(f"samples.prompts={json.dumps([MARKUP])}")
    job = cluster.submit(small_job, "--steps", 1_000_000, *keys)
    page.goto(cluster.addresses["dashboard"])
    expect(figure(page, "CPU slots in use")).to_have_text("2 / 2")
    part(page, "running").get_by_role("link", name=MARKUP).press("Enter")
    expect(page.locator("h1")).to_have_text(MARKUP)

    expect(figure(page, "Step")).to_have_text(re.compile("^[1-9]"))
    expect(figure(page, "Step")).not_to_have_text(figure(page, "Step").inner_text())
    expect(figure(page, "Time left")).to_have_text(re.compile(r"^\d"))
    expect(page.locator("figcaption").first).to_contain_text(MARKUP)
    expect(page.locator("video").first).not_to_have_js_property("videoWidth", 0)
    expect(page.locator("[data-loads=Measured]")).to_contain_text("Imbalance")

    # Figures hold still for the comparison once the job has ended.
    programs.dsv("pause", job, "--wait")
    programs.dsv("cancel", job)
    stored = cluster.job(job)
    last = stored["last_step"]
    expect(part(page, "title")).to_contain_text("cancelled")
    expect(part(page, "events")).to_contain_text("cancelled")
    expect(figure(page, "Step")).to_have_text(f"{int(last['step']):,}")
    expect(figure(page, "Loss")).to_have_text(f"{last['loss']:.4f}")
    expect(figure(page, "Density")).to_have_text(f"{last['density']:.1%}")
    expect(page.locator('[data-figure="Attention\'s error"] dd').first).to_have_text(
        f"{last['attention_error']:.1%}"
    )
    expect(page.locator("[data-figure=Density]")).to_contain_text("sparse from step 5")
    expect(part(page, "checkpoints")).to_contain_text(stored["checkpoints"][-1]["path"])
    line = json.loads(programs.dsv("logs", job, "--json").stdout.splitlines()[-1])
    expect(part(page, "logs")).to_contain_text(line["text"])
    expect(page.locator("main img, main b")).to_have_count(0)

    watched = programs.dsv("watch", job, "--json", code=1).stdout
    events = [json.loads(line) for line in watched.splitlines()]
    check_charts(page, [event["step"] for event in events if "step" in event])
    check_heat_map(page, programs, job)
    layout = programs.query("sparsity", job)["layout"]
    if "measured_after" not in layout["effect"]:
        # A busy machine can bring another layout just before the end; the first was measured.
        with urllib.request.urlopen(
            f"{cluster.addresses['dashboard']}api/jobs/{job}/layouts/1"
        ) as r:
            layout = json.load(r)
        part(page, "versions").select_option("1")
    check_layout(page, layout)

    sample = next(event for event in events if "sample" in event)
    address = f"{cluster.addresses['dashboard']}api/jobs/{job}/samples/"
    assert http_status(address + sample["sequence"]) == 200
    assert http_status(address + events[0]["sequence"]) == 404
    (programs.folder / "outside.mp4").write_text("not this job's")
    Path(sample["sample"]["path"]).unlink()
    Path(sample["sample"]["path"]).symlink_to(programs.folder / "outside.mp4")
    assert http_status(address + sample["sequence"]) == 404


def test_a_new_attempt_is_shown_on_its_own_layout(page, programs, start_cluster, small_job):
    cluster = start_cluster(2)
    keys = sets("parallel.ranks=2", "scheduling.min_ranks=1", "model.patch_size=[1,2,2]")
    job = cluster.submit(small_job, "--steps", 1_000_000, *keys)
    page.goto(f"{cluster.addresses['dashboard']}#/jobs/{job}")
    expect(part(page, "versions")).to_have_value(re.compile("^[1-9]"))
    # On one rank, the next attempt never gets another layout.
    programs.dsv("drain", cluster.job(job)["placements"][0]["worker_id"])
    expect(part(page, "versions")).to_have_value("0")


def test_empty_waiting_failed_and_disconnected(page, programs, start_cluster, small_job):
    cluster = start_cluster(0)
    page.goto(cluster.addresses["dashboard"])
    expect(part(page, "workers")).to_contain_text("No worker has registered")
    expect(part(page, "running")).to_contain_text("Nothing is running")

    worker = cluster.start_worker("w0")
    waiting = cluster.submit(small_job, *sets("parallel.ranks=2"))
    reason = wait_until(lambda: cluster.job(waiting)["state_reason"], "a reason to wait")
    expect(part(page, "waiting")).to_contain_text(reason)
    expect(part(page, "workers")).to_contain_text("w0")
    part(page, "waiting").get_by_role("link").click()
    expect(part(page, "no-heads")).to_have_text("No head has been profiled yet.")
    expect(figure(page, "Loss")).not_to_contain_text("NaN")
    programs.dsv("cancel", waiting)
    programs.dsv("delete", waiting)
    expect(page.locator("h1")).to_have_text("No such job")

    failing = cluster.submit(small_job, "--steps", 1_000_000, *sets("scheduling.max_restarts=0"))
    page.goto(f"{cluster.addresses['dashboard']}#/jobs/{failing}")
    expect(figure(page, "Step")).to_have_text(re.compile("^[1-9]"))
    (trainer,) = [pid for pid, name in worker.family().items() if name == "dsv-trainer"]
    os.kill(trainer, signal.SIGKILL)
    expect(part(page, "title")).to_contain_text("failed")
    expect(part(page, "reason")).to_have_text(cluster.job(failing)["state_reason"])

    cluster.coordinator.signal(signal.SIGTERM)
    cluster.coordinator.finish()
    expect(page.get_by_role("alert")).to_contain_text("does not answer")
    expect(part(page, "title")).to_contain_text("failed")
    cluster.start_coordinator()
    expect(page.get_by_role("status").first).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_long_queue_is_shown_a_page_at_a_time(page, programs):
    service = Service(programs)
    with service.client:
        for index in range(60):
            service.run(f"job {index}")
    page.goto(service.addresses["dashboard"])
    rows = part(page, "waiting").locator("tbody tr")
    expect(figure(page, "Jobs waiting")).to_have_text("60")
    expect(rows).to_have_count(50)
    page.get_by_role("button", name="Next").click()
    expect(rows).to_have_count(10)
    expect(rows.first).to_contain_text("job 50")
    expect(part(page, "waiting-pager")).to_contain_text("51 to 60 of 60")


def test_heads_that_hardly_differ_share_little_of_the_scale(page, programs):
    service = Service(programs, 1)
    with service.client:
        job = service.finish(service.run()).job_id
    heads = [{"sparsity": value, "density": 0.1, "kept_mass": 0.9} for value in (0.96, 0.98)]
    snapshot = {"step": "12", "stage": "STAGE_SPARSE", "blocks": [{"heads": heads}]}
    page.route("**/sparsity*", lambda route: route.fulfill(json=snapshot))
    page.goto(f"{service.addresses['dashboard']}#/jobs/{job}")
    expect(part(page, "ticks").locator("span")).to_have_text(["0.80", "0.94", "0.98"])


def test_gradient_checks_the_best_checkpoint_and_divergence_are_shown(page, programs):
    service = Service(programs, 1)
    keys = {"checkpoint__every_steps": 5, "validation__every_steps": 5}
    with service.client:
        job = service.run("check=4 best=5 diverge=9 hold=11", **keys)
    page.goto(f"{service.addresses['dashboard']}#/jobs/{job}")
    expect(figure(page, "Step")).to_have_text("11")
    expect(part(page, "reason")).to_contain_text("The run has diverged: the validation loss")
    expect(part(page, "checkpoints").locator(".badge")).to_have_text(["unsound", "best"])
    expect(figure(page, "Learning rate")).to_have_text("1.25e-1")
    assert chart_points(page, "loss", "Validation")[0] == 0.75
    assert chart_points(page, "cosine", "Cosine") == {4: 0.875, 8: 0.875}
    assert chart_points(page, "cosine", "Target") == {0: 0.75, 4: 0.75, 8: 0.75}
    assert chart_points(page, "distance", "Distance") == {4: 0.25, 8: 0.25}


def test_the_theme_follows_the_system_until_it_is_chosen(page, start_cluster):
    page.goto(start_cluster(0).addresses["dashboard"])
    expect(page.locator("html")).to_have_attribute("data-theme", "light")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("html")).to_have_attribute("data-theme", "dark")
    page.get_by_role("button", name="Light theme").press("Enter")
    page.reload()
    expect(page.locator("html")).to_have_attribute("data-theme", "light")


def test_wrong_addresses_are_refused(start_cluster):
    root = start_cluster(0).addresses["dashboard"]
    assert http_status(root + "assets/none.js") == 404
    assert http_status(root + "api/jobs/none") == 404
    assert http_status(root + "api/jobs/none?after=-1") == 400
