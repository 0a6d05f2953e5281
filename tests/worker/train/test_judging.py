"""What the trainer does so that a run can be judged, and so that a stop loses little."""

import os
import time

import pytest

from reference.trainer import Attempt, train
from tests.support.programs import BIN, wait_until


def steps_of(events):
    return [int(event["step"]) for event in events]


def test_validation_at_step_0_is_that_of_the_untrained_model(make_job, tmp_path):
    # At this rate the first step changes nothing that the loss could show.
    still = train(make_job(steps=1, optimizer={"learning_rate": 1e-30}), tmp_path / "still")
    run = train(make_job(steps=3, validation={"every_steps": 1, "max_clips": 16}), tmp_path / "run")
    first, *later = run.all("step")
    untrained = still.all("step")[0]
    assert first["initial_validation_loss"] == pytest.approx(
        untrained["validation_loss"], rel=1e-12
    )
    assert first["initial_validation_loss"] != pytest.approx(first["validation_loss"], rel=1e-6)
    assert not any("initial_validation_loss" in step for step in later)
    assert {step["validation_set"] for step in run.all("step")} == {untrained["validation_set"]}


def test_each_lowest_validation_loss_gets_a_checkpoint(make_job, tmp_path):
    optimizer = {"learning_rate": 0.2, "warmup_steps": 12}
    run = train(
        make_job(steps=12, optimizer=optimizer, validation={"every_steps": 1}), tmp_path / "a"
    )
    losses = run.figures("validation_loss")
    lowest = [step for step in range(1, 12) if losses[step - 1] == min(losses[:step])]
    assert 1 < len(lowest) < 11
    assert steps_of(run.all("checkpoint")) == [*lowest, 12]


def test_checkpoints_also_come_by_the_clock(make_job, tmp_path):
    run = train(make_job(steps=3, checkpoint={"every_minutes": 1e-9}), tmp_path / "run", ranks=2)
    assert steps_of(run.all("checkpoint")) == [1, 2, 3]


@pytest.fixture
def sampling_job(small_data):
    pytest.importorskip("av")
    samples = {"every_steps": 2, "denoising_steps": 1, "prompts": ["a red ball"]}
    return {"data": str(small_data), "steps": 2, "model": {"blocks": 1}, "samples": samples}


def test_a_sample_outlasts_a_clock_that_is_set_and_a_stop(sampling_job, tmp_path):
    preload = str(BIN.parent / "test-bin" / "libshifted_clock.so")
    env = {"LD_PRELOAD": preload, "SHIFTED_CLOCK": str(tmp_path / "shifted")}
    with Attempt(sampling_job, tmp_path / "run/attempts/1", env=env) as first:
        # The decoder waits for ever to open its output.
        (first.folder / "samples").mkdir(exist_ok=True)
        os.mkfifo(first.folder / "samples/step-00000002-0.mp4.partial")
        first.wait_for_step(2)
        wait_until((first.folder / "samples/step-00000002-0.mp4.safetensors").exists, "the sample")
        time.sleep(0.5)
        (tmp_path / "shifted").touch()
        time.sleep(3)  # Abseil's clock takes up to two seconds to follow the system's.
        first.send({"stop": {"checkpoint": True}})
        assert first.wait() == {"finished": {"step": "2", "samples_waiting": True}}
    assert not any("not written" in warning for warning in first.all("warning"))

    second = train(sampling_job, tmp_path / "run/attempts/2", checkpoints=first.checkpoints())
    (sample,) = second.all("sample")
    assert (sample["step"], sample["prompt"]) == ("2", "a red ball")
    left = sorted(path.name for path in tmp_path.glob("run/attempts/*/samples/step-*"))
    assert left == ["step-00000002-0.mp4", "step-00000002-0.txt"]


def test_a_full_disk_at_the_prompts_is_a_fault_of_the_storage(sampling_job, tmp_path):
    with Attempt(sampling_job, tmp_path / "run") as attempt:
        (attempt.folder / "samples").mkdir(exist_ok=True)
        (attempt.folder / "samples/prompts.safetensors.partial").symlink_to("/dev/full")
        failed = attempt.wait()["failed"]
    assert failed["storage"]
    assert "the disk is full" in failed["message"]
