"""dsv's commands against a cluster that stays."""

import json
import re
import signal

from tests.support.programs import read_metrics, wait_until

ENDLESS = ("--steps", 1_000_000)


def test_a_job_can_be_looked_at_from_every_side(programs, start_cluster, small_job):
    cluster = start_cluster(2)
    assert [worker["worker_id"] for worker in programs.query("workers")["workers"]] == ["w0", "w1"]
    name = "red\x1b[31m\nfake line"
    job = cluster.submit(small_job, "--set", "parallel.ranks=2", "--set", f"name={name}")
    assert "step 12/12" in programs.dsv("watch", job).stdout

    stored = cluster.job(job)
    assert (stored["state"], stored["spec"]["name"]) == ("JOB_STATE_SUCCEEDED", name)
    for table in (programs.dsv("list").stdout, programs.dsv("get", job).stdout):
        assert r"red\x1b[31m\nfake line" in table
        assert "succeeded" in table

    events = map(json.loads, programs.dsv("watch", job, "--json").stdout.splitlines())
    watched = [event["step"]["loss"] for event in events if "step" in event]
    assert watched == [line["loss"] for line in read_metrics(stored["spec"]["output"])]

    lines = programs.dsv("logs", job, "--rank", 0, "--json").stdout.splitlines()
    assert {json.loads(line)["rank"] for line in lines} == {0}

    (block,) = programs.query("sparsity", job)["snapshot"]["blocks"]
    table = programs.dsv("sparsity", job).stdout
    assert "  ".join(f"{head['density']:.3f}" for head in block["heads"]) in table
    (programs.folder / "heads.json").write_text(programs.dsv("sparsity", job, "--heads").stdout)
    plan = programs.query("plan", "--sparsity", "heads.json", "--tokens", 32768, "--gpus", 2)
    assert plan["imbalance"] >= 1

    (programs.folder / "again.yaml").write_text(programs.dsv("get", job, "--spec").stdout)
    again = programs.query("submit", "again.yaml", "--dry-run", "--out", "elsewhere")["spec"]
    assert again | {"output": ""} == stored["spec"] | {"output": ""}

    programs.dsv("delete", job)
    assert programs.query("list") == {"jobs": [], "next_page_token": ""}
    assert job in programs.dsv("get", job, code=2).stderr


def test_pause_drain_and_cancel(programs, start_cluster, small_job):
    cluster = start_cluster(1)
    job = cluster.submit(small_job, *ENDLESS, "--request-id", "once")
    assert cluster.submit(small_job, *ENDLESS, "--request-id", "once") == job
    watch = programs.start("dsv", "watch", job)
    wait_until(lambda: cluster.step(job), "a step")
    programs.dsv("delete", job, code=2)

    paused = programs.query("pause", job, "--wait")
    assert paused["state"] == "JOB_STATE_PAUSED"
    assert paused["checkpoints"][-1]["step"] == paused["last_step"]["step"]
    programs.dsv("resume", job)
    wait_until(lambda: cluster.step(job) > int(paused["last_step"]["step"]), "a further step")

    assert "draining" in programs.dsv("drain", "w0", "--wait").stdout
    assert cluster.job(job)["state"] == "JOB_STATE_QUEUED"
    assert "ready" in programs.dsv("undrain", "w0").stdout

    assert programs.query("cancel", job, "--wait")["state"] == "JOB_STATE_CANCELLED"
    assert watch.finish() == 1
    assert f"Resuming after step {paused['last_step']['step']}" in watch.output


def test_a_watch_outlasts_a_restart_of_the_coordinator(programs, start_cluster, small_job):
    cluster = start_cluster(1)
    job = cluster.submit(small_job, "--steps", 300)
    watch = programs.start("dsv", "watch", job, "--json")
    watch.wait_for_output('"loss"')
    cluster.coordinator.kill()
    watch.wait_for_output("waiting for it")
    cluster.start_coordinator()

    assert watch.finish() == 0
    events = [json.loads(line) for line in watch.output.splitlines() if line.startswith("{")]
    steps = [int(event["step"]["step"]) for event in events if "step" in event]
    assert steps == list(range(1, 301))


def test_up_checkpoints_on_ctrl_c_and_goes_on_at_the_next_start(programs, small_job):
    def up():
        process = programs.start(
            *("dsv", "up", "--device", "cpu", "--state-dir", "state"),
            *("--listen", "127.0.0.1:0", "--http-listen", "127.0.0.1:0"),
        )
        process.wait_for_output("Ready")
        programs.environment["DSV_COORDINATOR"] = re.search(r"Coordinator +(\S+)", process.output)[
            1
        ]
        return process

    cluster = up()
    job = programs.dsv("submit", small_job, *ENDLESS, "--out", "run").stdout.strip()
    wait_until(lambda: read_metrics(programs.folder / "run"), "a step")
    cluster.signal(signal.SIGINT)
    assert cluster.finish() == 0
    reached = len(read_metrics(programs.folder / "run"))

    up()
    programs.start("dsv", "watch", job).wait_for_output(f"Resuming after step {reached}\n")
