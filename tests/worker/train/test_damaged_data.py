"""The trainer checks a prepared file against the digest in its name."""

import json
import shutil

import pytest

from reference.trainer import Attempt, train
from tests.release.stored import RELEASES
from tests.support.programs import read_metrics


def job_on(data, **training):
    model = {"blocks": 1, "heads": 2, "head_dim": 16, "ffn_dim": 32}
    job = {"data": str(data), "steps": 2, "attention": "ATTENTION_DENSE", "model": model}
    return job | {"training": training}


def zero_tensors(data):
    header = 8 + int.from_bytes(data[:8], "little")
    return data[:header].ljust(len(data), b"\0")


def flip_a_bit(data):
    first = 8 + int.from_bytes(data[:8], "little")
    return data[:first] + bytes([data[first] ^ 1]) + data[first + 1 :]


@pytest.mark.parametrize(
    ("version", "damage", "key"),
    [(2, flip_a_bit, "clips"), (2, flip_a_bit, "empty_text"), (1, zero_tensors, "clips")],
)
def test_a_damaged_file_is_not_trained_on(small_data, tmp_path, version, damage, key):
    source = small_data if version == 2 else RELEASES["0.1.0"] / "data"
    data = shutil.copytree(source, tmp_path / "data")
    job = job_on(data, caption_dropout=float(key == "empty_text"))
    assert train(job, tmp_path / "sound").figures("step") == [1, 2]

    manifest = json.loads((data / "manifest.json").read_text())
    names = [clip["file"] for clip in manifest[key]] if key == "clips" else [manifest[key]]
    for file in (data / name for name in names):
        file.write_bytes(damage(file.read_bytes()))
    with Attempt(job, tmp_path / "damaged") as run:
        assert "is damaged; repeat the `dsv prepare`" in run.wait()["failed"]["message"]
        assert run.all("step") == []


def test_resuming_a_run_on_raw_clips_mends_its_data(programs, demo_videos, tmp_path):
    command = ("train", demo_videos, "--out", "run", "--frames", 8, "--size", "16x16")
    programs.dsv(*command, "--device", "cpu", "--steps", 1)
    for file in (tmp_path / "run/data/tensors").glob("*.safetensors"):
        file.write_bytes(zero_tensors(file.read_bytes()))
    done = programs.dsv(*command, "--device", "cpu", "--steps", 2)
    assert "damaged or missing tensor files again" in done.stderr
    assert len(read_metrics(tmp_path / "run")) == 2
