"""However a job is interrupted, it goes on as if it had not been."""

import json
import resource
import shutil
import signal

import pytest
import torch
from safetensors.torch import load_file

from reference.comparison import assert_close
from reference.trainer import Attempt, read_slot, train

STEPS = 24


@pytest.fixture(scope="module")
def job(make_job):
    return make_job(
        steps=STEPS,
        attention="ATTENTION_DSV",
        training={"ema_decay": 0.9},
        sparsity={"max_dense_steps": 6, "ramp_steps": 6},
        checkpoint={"every_steps": 4},
    )


@pytest.fixture(scope="module")
def unbroken(job, tmp_path_factory):
    run = train(job, tmp_path_factory.mktemp("unbroken") / "run", ranks=2)
    assert len(run.checkpoints()) == STEPS // 4
    return run


def assert_continues(run, unbroken, step, tolerance=0):
    assert int(run.all("started")[0]["resumed_step"]) == step
    for figure in ("step", "loss", "density", "learning_rate"):
        expected = unbroken.figures(figure)[step:]
        assert run.figures(figure) == pytest.approx(expected, rel=tolerance, abs=0)
    ours, theirs = run.checkpoints()[-1], unbroken.checkpoints()[-1]
    for slot in ("weight", "moment1", "moment2", "ema"):
        assert_close(read_slot(ours, slot), read_slot(theirs, slot), tolerance)
    states = (load_file(folder / "attention.safetensors") for folder in (ours, theirs))
    torch.testing.assert_close(*states, rtol=1000 * tolerance, atol=tolerance)


@pytest.mark.parametrize("step", [4, 8], ids=["in the dense stage", "during the ramp"])
def test_resuming_is_exact(job, unbroken, tmp_path, step):
    checkpoint = unbroken.checkpoints()[step // 4 - 1]
    assert_continues(train(job, tmp_path / "run", 2, checkpoints=[checkpoint]), unbroken, step)


@pytest.mark.parametrize("ranks", [1, 3])
def test_resume_from_on_other_ranks(job, unbroken, tmp_path, ranks):
    job = job | {"checkpoint": {"resume_from": str(unbroken.checkpoints()[3])}}
    assert_continues(train(job, tmp_path / "run", ranks), unbroken, 16, tolerance=1e-9)


def test_sigterm_to_any_rank_checkpoints_and_stops_all(job, unbroken, tmp_path):
    seldom = job | {"checkpoint": {"every_steps": 1000}}
    with Attempt(seldom, tmp_path / "first", ranks=2) as first:
        first.wait_for_step(2)
        first.processes[1].send_signal(signal.SIGTERM)
        first.finish()
    step = int(first.events[-1]["finished"]["step"])
    assert 2 <= step < STEPS
    second = train(seldom, tmp_path / "second", 2, checkpoints=first.checkpoints())
    assert_continues(second, unbroken, step)


def test_a_stop_without_a_checkpoint(make_job, tmp_path):
    with Attempt(make_job(steps=400), tmp_path / "run", ranks=2) as run:
        run.wait_for_step(1)
        run.send({"stop": {}}, rank=1)
        run.finish()
    assert len(run.all("step")) == int(run.events[-1]["finished"]["step"]) < 400
    assert not run.checkpoints()


def test_a_lost_rank_is_worth_another_attempt(make_job, tmp_path):
    with Attempt(make_job(steps=400), tmp_path / "run", ranks=2) as run:
        run.wait_for_step(1)
        run.processes[1].kill()
        failed = run.wait()["failed"]
    assert failed["retryable"]
    assert "lost contact with another rank" in failed["message"]


def flip_a_bit(folder):
    shard = bytearray((folder / "shard-00001.safetensors").read_bytes())
    shard[-100] ^= 1
    (folder / "shard-00001.safetensors").write_bytes(shard)


def claim_a_newer_format(folder):
    index = json.loads((folder / "checkpoint.json").read_text())
    (folder / "checkpoint.json").write_text(json.dumps(index | {"format_version": 2}))


def test_damaged_checkpoints_fall_back_to_the_one_before(job, unbroken, tmp_path):
    damages = {
        "shard-00001.safetensors is damaged": flip_a_bit,
        "state.json is damaged": lambda folder: (folder / "state.json").write_text("{}"),
        "shard-00000.safetensors": lambda folder: (folder / "shard-00000.safetensors").unlink(),
        "not valid JSON": lambda folder: (folder / "checkpoint.json").write_text('{"for'),
        "a newer release": claim_a_newer_format,
    }
    damaged = []
    for damage in damages.values():
        damaged.append(shutil.copytree(unbroken.checkpoints()[4], tmp_path / str(len(damaged))))
        damage(damaged[-1])
    run = train(job, tmp_path / "run", 2, checkpoints=[*damaged, unbroken.checkpoints()[3]])
    assert_continues(run, unbroken, 16)
    for reason, warning in zip(damages, run.all("warning"), strict=False):
        assert reason in warning
    assert len(run.all("warning")) >= len(damages)


def test_a_job_with_no_intact_checkpoint_does_not_start_again(job, unbroken, tmp_path):
    flip_a_bit(folder := shutil.copytree(unbroken.checkpoints()[4], tmp_path / "damaged"))
    with Attempt(job, tmp_path / "run", checkpoints=[folder]) as run:
        failed = run.wait()["failed"]
    assert "none of the run's checkpoints is intact" in failed["message"]
    assert not failed["retryable"]


def test_an_io_error_never_starts_a_job_again(job, unbroken, tmp_path):
    folder = shutil.copytree(unbroken.checkpoints()[4], tmp_path / "unreadable")
    # A read of a process's own address 0 fails as one of a faulty disk does.
    (folder / "checkpoint.json").unlink()
    (folder / "checkpoint.json").symlink_to("/proc/self/mem")
    with Attempt(job, tmp_path / "run", checkpoints=[folder]) as run:
        failed = run.wait()["failed"]
    assert "Input/output error" in failed["message"]
    assert failed["retryable"]


def test_a_write_that_fails_harms_no_checkpoint(make_job, tmp_path):
    job = make_job(steps=400, checkpoint={"every_steps": 15})
    with Attempt(job, tmp_path / "run", ranks=2) as run:
        while not run.checkpoints():
            run.wait_for_step(len(run.all("step")) + 1)
        # As a full disk does, the limit lets the file be made and then refuses to let it grow.
        resource.prlimit(run.processes[1].pid, resource.RLIMIT_FSIZE, (100_000, 100_000))
        failed = run.wait()["failed"]
    assert "shard-00001.safetensors: File too large" in failed["message"]
    assert sorted((tmp_path / "run" / "checkpoints").iterdir()) == run.checkpoints()
    step = 15 * len(run.checkpoints())
    resumed = train(
        job | {"steps": step + 1}, tmp_path / "next", checkpoints=run.checkpoints()[::-1]
    )
    assert resumed.figures("step") == [step + 1]


def test_a_branch_may_change_the_attention(job, unbroken, tmp_path):
    start = {"resume_from": str(unbroken.checkpoints()[3])}
    dense = train(job | {"attention": "ATTENTION_DENSE", "checkpoint": start}, tmp_path / "dense")
    assert set(dense.figures("density")) == {1}
    start = {"resume_from": str(dense.checkpoints()[-1])}
    again = train(job | {"steps": STEPS + 14, "checkpoint": start}, tmp_path / "again")
    assert min(again.figures("density")) < 0.8


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 4}, "steps is 4; allowed: more than the 4"),
        ({"lora": {"rank": 2}}, "no LoRA) is not this job's"),
        ({"model": {"preset": "tiny"}}, "the checkpoint's model (2 blocks, 5 heads of 32"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(job, unbroken, tmp_path, change, message):
    job = job | change | {"checkpoint": {"resume_from": str(unbroken.checkpoints()[0])}}
    with Attempt(job, tmp_path / "run") as run:
        failed = run.wait()["failed"]
    assert message in failed["message"]
    assert not failed["retryable"]
