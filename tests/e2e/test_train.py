"""`dsv train`: one command, with real daemons and trainers behind it."""

import contextlib
import json
import os
import pty
import re
import shutil
import signal

import pytest

from tests.support.programs import read_metrics
from tests.support.service import checkpoints_in
from tests.support.storage import Storage

# Enough for the run to be still going when the test interrupts it.
LONG = ("--steps", 200, "--set", "checkpoint.every_steps=50")


def losses(run):
    return [(line["step"], line["loss"]) for line in read_metrics(run)]


def start_and_reach(programs, step, *arguments):
    process = programs.start("dsv", "train", *arguments)
    run = programs.folder / "run"
    process.wait_until(lambda: len(read_metrics(run)) >= step, f"step {step}")
    return process


def test_videos_are_prepared_and_trained_on(programs, demo_videos, small_job):
    videos = shutil.copytree(demo_videos, programs.folder / "my clips")
    command = ("train", small_job, "--set", "data=my clips", "--frames", 8, "--size", "32x32")
    printed = programs.dsv(*command, "--workers", 2).stdout

    run = programs.folder / "runs" / "job"
    metrics = read_metrics(run)
    assert [line["step"] for line in metrics] == list(range(1, 13))
    assert (metrics[0]["stage"], metrics[0]["density"]) == ("dense", 1)
    assert metrics[-1]["stage"] == "sparse"
    assert metrics[-1]["density"] < 1
    assert "switched to sparse attention" in printed
    assert "\x1b" not in printed
    for line in metrics:
        parts = [
            line["times"][f"{part}_seconds"] for part in ("data", "forward", "backward", "update")
        ]
        assert min(parts) > 0
        assert sum(parts) <= line["step_seconds"]

    shutil.rmtree(videos)
    assert "finished" in programs.dsv(*command, "--workers", 2).stdout
    assert "seed is '0', not '1'" in programs.dsv(*command, "--seed", 1, code=2).stderr
    assert read_metrics(run) == metrics

    events = programs.dsv(*command, "--steps", 15, "--json").stdout.splitlines()
    steps = [event["step"]["step"] for event in map(json.loads, events) if "step" in event]
    assert steps[-3:] == ["13", "14", "15"]
    assert read_metrics(run)[:12] == metrics
    assert len(read_metrics(run)) == 15


def test_a_run_that_is_interrupted_and_then_killed_equals_an_unbroken_one(programs, small_job):
    programs.dsv("train", small_job, "--out", "unbroken", *LONG)
    command = (small_job, "--out", "run", *LONG)
    run = programs.folder / "run"

    process = start_and_reach(programs, 7, *command)
    process.signal(signal.SIGINT)
    assert process.popen.wait() == 130
    assert process.family() == {}
    reached = len(read_metrics(run))
    assert f"goes on from step {reached}." in process.output

    process = start_and_reach(programs, reached + 60, *command)
    assert "in use by another dsv" in programs.dsv("train", *command, code=2).stderr
    process.signal(signal.SIGKILL)
    process.finish()
    assert f"Resuming after step {reached}" in process.output

    programs.dsv("train", *command)
    assert losses(run) == losses(programs.folder / "unbroken")


@pytest.mark.parametrize("victim", ["dsv-worker", "dsv-coordinator"])
def test_a_daemon_that_dies_is_started_again(programs, small_job, victim):
    process = start_and_reach(programs, 3, small_job, "--out", "run", *LONG)
    (pid,) = (pid for pid, name in process.family().items() if name == victim)
    os.kill(pid, signal.SIGKILL)
    assert process.finish() == 0, process.output
    assert "starting it again" in process.output
    assert [step for step, _ in losses(programs.folder / "run")] == list(range(1, 201))


def test_a_failed_job_says_why_and_can_be_run_again(programs, small_job, small_data):
    data = shutil.copytree(small_data, programs.folder / "data")
    for clip in json.loads((data / "manifest.json").read_text())["clips"]:
        (data / clip["file"]).write_bytes(b"not a clip")
    command = ("train", small_job, "--set", "data=data", "--out", "run")
    assert ".safetensors" in programs.dsv(*command, code=1).stderr.split("error: job")[-1]

    shutil.copytree(small_data, data, dirs_exist_ok=True)
    programs.dsv(*command)
    assert len(read_metrics(programs.folder / "run")) == 12


def test_a_run_gives_a_video_and_weights(programs, small_job):
    run = programs.folder / "runs" / "job"
    assert "neither a checkpoint" in programs.dsv("export", run, "--out", "model", code=2).stderr
    programs.dsv("train", small_job)
    programs.dsv("sample", run, "--steps", 2, "--out", "sample.mp4")
    assert (programs.folder / "sample.mp4").read_bytes()[4:8] == b"ftyp"
    programs.dsv("export", run, "--out", "model")
    assert (
        json.loads((programs.folder / "model" / "config.json").read_text())["num_attention_heads"]
        == 3
    )


def test_a_terminal_gets_a_progress_bar(programs, small_job):
    ours, theirs = pty.openpty()
    environment = programs.environment | {"TERM": "xterm"}
    process = programs.start("dsv", "train", small_job, stdout=theirs, env=environment)
    os.close(theirs)
    shown = b""
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while chunk := terminal.read(4096):
            shown += chunk
    assert process.finish() == 0
    assert b"\r\x1b[K[########--------] 6/12  loss " in shown


def test_sigterm_to_every_process_at_once_costs_no_step(programs, small_job):
    command = (small_job, "--out", "run", "--workers", 2, "--steps", 100000)
    process = start_and_reach(programs, 5, *command)
    for pid in process.family():
        os.kill(pid, signal.SIGTERM)
    assert process.finish() == 130, process.output
    reached = len(read_metrics(programs.folder / "run"))
    printed = programs.dsv("train", *command[:-1], reached + 2).stdout
    assert f"Resuming after step {reached}" in printed


def test_a_run_goes_on_from_its_folder_alone(programs, small_job):
    def train(out, steps):
        return programs.dsv("train", small_job, "--out", out, "--steps", steps, *every_four).stdout

    every_four = ("--set", "checkpoint.every_steps=4")
    train("run", 8)
    moved = (programs.folder / "run").rename(programs.folder / "moved")
    assert "Resuming after step 8" in train("moved", 12)

    (programs.folder / "link").symlink_to("moved")
    for file in moved.glob("cluster/coordinator.db*"):
        file.unlink()
    assert "finished" in train("link", 12)
    # Without its link, the last checkpoint is taken over by a job that has no step left to take.
    (moved / "checkpoint").unlink()
    assert re.search(r"^Steps +12 in ", train("link", 12), re.MULTILINE)
    (moved / "checkpoint" / "shard-00000.safetensors").write_bytes(b"damaged")
    printed = train("link", 16)
    assert "passing over a checkpoint" in printed
    assert "Resuming after step 8" in printed
    assert [step for step, _ in losses(moved)] == list(range(1, 17))
    assert checkpoints_in(moved) == [8, 12, 16]
    assert not (programs.folder / "run").exists()


def test_moved_data_is_known_by_its_content(programs, small_job, small_data, demo_videos):
    def train(data, steps, code=0):
        command = ("train", small_job, "--out", "run", "--set", f"data={data}", "--steps", steps)
        return programs.dsv(*command, code=code)

    shutil.copytree(small_data, programs.folder / "before")
    train("before", 2)
    (programs.folder / "before").rename(programs.folder / "after")
    programs.dsv("prepare", demo_videos, "--out", "other", "--frames", 4, "--size", "32x32")
    assert "has changed since the checkpoint" in train("other", 4, code=1).stderr
    assert "Resuming after step 2" in train("after", 4).stdout


def test_ranks_keep_their_steps_while_the_disk_is_full(programs, small_job):
    storage = Storage(programs)
    command = (small_job, "--out", "run", "--workers", 2, "--steps", 100000)
    process = start_and_reach(programs, 1, *command, "--set", "checkpoint.every_steps=10")
    run = programs.folder / "run"
    with storage.fault("full", run / "attempts"):
        process.wait_for_output("No space left on device")
        reached = len(read_metrics(run))
    process.wait_until(lambda: len(read_metrics(run)) > reached + 10, "it went on")
    process.signal(signal.SIGINT)
    assert process.finish() == 130
    assert "attempt 2" not in process.output
