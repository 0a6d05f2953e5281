"""Bad data, bad models and bad calls."""

import json
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file

from reference.comparison import assert_close
from reference.trainer import TRAINER, Attempt, read_slot, run_tool, train, write_random_data

WEIGHTS = "diffusion_pytorch_model.safetensors"


def edit_tensors(path, edit):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path)


def poison_one_token(tensors):
    tensors["video"][0, -1, -1, -1] = torch.inf


def failure_of(job, tmp_path, **options):
    with Attempt(job, tmp_path / "run", **options) as run:
        failed = run.wait()["failed"]
    assert not failed["retryable"]
    assert run.processes[0].returncode == 1
    return failed["message"]


def test_a_step_that_is_not_finite_is_skipped_on_every_rank(make_job, tmp_path):
    data = write_random_data(tmp_path / "data", [(3, 10, 10)] * 2)
    edit_tensors(data / "1.safetensors", poison_one_token)
    job = make_job(
        data=str(data),
        steps=6,
        attention="ATTENTION_DSV",
        training={"ema_decay": 0.5},
        checkpoint={"every_steps": 1},
    )
    run = train(job, tmp_path / "run", ranks=2)
    skipped = [step["skipped"] for step in run.all("step")]
    assert sum(skipped) == 3
    step = skipped.index(True, 1)
    before, after = run.checkpoints()[step - 1 : step + 1]
    for slot in ("weight", "moment1", "moment2", "ema"):
        assert_close(read_slot(after, slot), read_slot(before, slot), 0)
    assert json.loads((run.checkpoints()[-1] / "state.json").read_text())["updates"] == "3"


def test_ten_such_steps_in_a_row_end_the_job(make_job, tmp_path):
    data = write_random_data(tmp_path / "data", [(1, 4, 4)])
    edit_tensors(data / "0.safetensors", poison_one_token)
    message = failure_of(make_job(data=str(data), steps=50), tmp_path)
    assert "not finite in 10 steps in a row, up to step 10" in message


def test_sides_that_patches_do_not_divide_are_reported(make_job, tmp_path):
    data = write_random_data(tmp_path / "data", [(2, 5, 1)])
    run = train(make_job(data=str(data), steps=1), tmp_path / "run")
    assert run.figures("tokens") == [2 * 2 * 1]
    assert "do not divide 1 of 1 clips" in run.all("warning")[0]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "is damaged or not safetensors"),
        (lambda path: path.unlink(), "No such file"),
        (
            lambda path: edit_tensors(path, lambda clip: clip.update(video=torch.zeros(4, 1))),
            "the manifest promises real numbers, [4, 1, 4, 4]",
        ),
        (
            lambda path: edit_tensors(path, lambda clip: clip.update(text=torch.zeros(8, 24))),
            "allowed: real numbers, [at most 7, 24]",
        ),
    ],
)
def test_a_bad_clip_is_named(make_job, tmp_path, damage, message):
    data = write_random_data(tmp_path / "data", [(1, 4, 4)])
    damage(data / "0.safetensors")
    failure = failure_of(make_job(data=str(data), training={"caption_dropout": 0}), tmp_path)
    assert "0.safetensors" in failure
    assert message in failure


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.rename(path.with_suffix(".bin")), "pickled weights"),
        (
            lambda path: edit_tensors(path, lambda weights: weights.pop("proj_out.bias")),
            "lacks the tensor proj_out.bias",
        ),
        (
            lambda path: edit_tensors(path, lambda w: w.update({"proj_out.bias": torch.ones(3)})),
            "proj_out.bias is [3], but the model's other sizes imply [16]",
        ),
    ],
)
def test_bad_pretrained_weights_are_named(make_job, pretrained, tmp_path, damage, message):
    folder = shutil.copytree(pretrained, tmp_path / "wan")
    damage(folder / WEIGHTS)
    assert message in failure_of(make_job(model={"pretrained": str(folder)}), tmp_path)


def test_an_io_error_is_worth_another_attempt(make_job, tmp_path):
    data = write_random_data(tmp_path / "data", [(1, 4, 4)])
    # A read of a process's own address 0 fails as one of a faulty disk does.
    (data / "0.safetensors").unlink()
    (data / "0.safetensors").symlink_to("/proc/self/mem")
    with Attempt(make_job(data=str(data)), tmp_path / "run") as run:
        failed = run.wait()["failed"]
    assert "Input/output error" in failed["message"]
    assert failed["retryable"]


def test_a_missing_device(make_job, tmp_path):
    assert "--device is cuda:99; allowed" in failure_of(make_job(), tmp_path, device="cuda:99")


def test_tools_refuse_what_the_checkpoint_cannot_give(make_job, tmp_path):
    [checkpoint] = train(make_job(steps=1), tmp_path / "run").checkpoints()
    out = tmp_path / "out"
    for arguments, code, message in [
        (["export", checkpoint, "--out", checkpoint], 1, "allowed: a new or empty folder"),
        (["export", checkpoint, "--out", out, "--weights=ema"], 1, "kept no average"),
        (["export", checkpoint, "--out", out, "--merge-lora"], 1, "has no LoRA"),
        (["sample", checkpoint, "--out", out, "--attention=dsv"], 1, "has no predictors"),
        (["sample", checkpoint, "--out", out, "--size=7x4"], 1, "the samples' width is 7; allowed"),
        (["sample", checkpoint, "--out", out, "--steps=0"], 2, "--steps"),
        ([], 2, "--channel-fd"),
    ]:
        result = run_tool(*arguments)
        assert (result.returncode, message in result.stderr) == (code, True), result.stderr
    assert list(tmp_path.iterdir()) == [tmp_path / "run"]


def test_a_run_by_hand_makes_its_folder(make_job, tmp_path):
    start = {"ranks": 1, "attempt_folder": str(tmp_path / "new/out"), "spec": make_job(steps=1)}
    command = json.dumps({"start": start}) + "\n"
    subprocess.run([TRAINER, "--json-channel"], input=command, text=True, check=True, timeout=120)
    assert (tmp_path / "new/out/checkpoints/step-00000001/checkpoint.json").exists()


def test_a_checkpoint_does_not_bring_back_a_folder_that_was_moved(make_job, tmp_path):
    job = make_job(steps=10**6, checkpoint={"every_steps": 2})
    with Attempt(job, tmp_path / "run", timeout_seconds=60) as run:
        run.wait_for_step(3)
        (tmp_path / "run").rename(tmp_path / "moved")
        assert "No such file" in run.wait()["failed"]["message"]
    assert not (tmp_path / "run").exists()
