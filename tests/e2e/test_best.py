"""`dsv export` takes the right checkpoint of a real run that diverges, is copied, or still runs."""

import contextlib
import fcntl
import json
import os
import shutil

import pytest
from safetensors.torch import load_file

from reference.trainer import read_slot, write_random_data
from tests.support.programs import read_metrics, wait_until
from tests.support.service import checkpoints_in

MODEL = {"blocks": 1, "heads": 2, "head_dim": 16, "ffn_dim": 32}


def write_job(folder, **keys):
    data = write_random_data(folder / "data", [(1, 8, 8)] * 4, held_out=1)
    job = {"data": str(data), "model": MODEL, "attention": "dense", "scheduling": {"device": "cpu"}}
    (folder / "job.yaml").write_text(json.dumps(job | keys))


def holds_weights_of(export, checkpoint):
    name = "proj_out.weight"
    exported = load_file(export / "diffusion_pytorch_model.safetensors")[name]
    return exported.flatten().equal(read_slot(checkpoint, "weight")[name])


def test_a_diverged_run_fails_and_its_folder_stands_for_its_best_checkpoint(programs, tmp_path):
    optimizer = {"learning_rate": 1, "warmup_steps": 40, "final_rate_ratio": 1}
    write_job(tmp_path, optimizer=optimizer, validation={"every_steps": 2}, checkpoint={"keep": 1})
    result = programs.dsv("train", "job.yaml", "--out", "run", "--steps", 60, code=1)
    assert "the run has diverged" in result.stderr
    again = programs.dsv("train", "job.yaml", "--out", "run", "--steps", 60, code=1)
    assert "the run has diverged" in again.stderr
    validated = [line for line in read_metrics(tmp_path / "run") if "validation_loss" in line]
    best = min(validated, key=lambda line: line["validation_loss"])["step"]
    assert (tmp_path / "run/best").readlink().name == f"step-{best:08}"

    copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=False)
    programs.dsv("train", "job.yaml", "--out", "copy", "--steps", 62, code=1)
    said = programs.dsv("export", "copy", "--out", "usual").stderr
    assert holds_weights_of(tmp_path / "usual", tmp_path / "run/best")
    assert f"step {best} is used" in said
    assert "had diverged" in programs.dsv("export", "copy/checkpoint", "--out", "newest").stderr
    assert holds_weights_of(tmp_path / "newest", copy / "attempts/2/checkpoints/step-00000062")
    assert f"step {best}," in programs.dsv("export", "copy", "--best", "--out", "best").stderr
    assert holds_weights_of(tmp_path / "best", tmp_path / "run/best")

    keys = ("--set", "checkpoint.resume_from=run", "--set", "optimizer.learning_rate=1e-9")
    programs.dsv("train", "job.yaml", "--out", "branch", "--steps", 61, *keys)
    state = json.loads((tmp_path / "branch/checkpoint/state.json").read_text())
    assert state["job"]["checkpoint"]["resume_from"].endswith(f"step-{best:08}")


def test_a_running_job_is_exported_although_it_prunes_every_step(programs, start_cluster, tmp_path):
    write_job(tmp_path, checkpoint={"every_steps": 1, "keep": 1}, validation={"every_steps": 0})
    cluster = start_cluster(1)
    job = cluster.submit("job.yaml", "--steps", 1_000_000, "--set", "output=run")
    wait_until((tmp_path / "run/checkpoint").exists, "a checkpoint")
    programs.dsv("export", job, "--out", "export")
    assert "validation" in programs.dsv("export", job, "--best", "--out", "best", code=2).stderr
    programs.dsv("cancel", job, "--wait")
    assert len(checkpoints_in(tmp_path / "run")) <= 3


@pytest.mark.parametrize("command", ["export", "sample"])
def test_a_checkpoint_is_locked_for_as_long_as_it_is_read(programs, tmp_path, command):
    checkpoint = tmp_path / "run/attempts/1/checkpoints/step-00000001"
    checkpoint.mkdir(parents=True)
    (checkpoint / "state.json").write_text("{}")
    # The trainer reads the index first, and a pipe holds it there until the test lets go.
    os.mkfifo(index := checkpoint / "checkpoint.json")

    def open_once_it_is_read():
        with contextlib.suppress(OSError):
            return os.open(index, os.O_WRONLY | os.O_NONBLOCK)

    reader = programs.start("dsv", command, "run", "--out", "result")
    pipe = reader.wait_until(open_once_it_is_read, "the trainer opened the index")
    with (checkpoint / "state.json").open("r+") as state:
        with pytest.raises(BlockingIOError):
            fcntl.lockf(state, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(pipe)
        assert reader.finish() == 1
        fcntl.lockf(state, fcntl.LOCK_EX | fcntl.LOCK_NB)
