"""`dsv train --model` fine-tunes that model, with its own settings."""

import json
import shutil

import pytest
from safetensors.torch import load_file

from dsv import Client
from tests.support.programs import read_metrics
from tests.support.tiny_models import tiny_pipeline
from tests.support.videos import read_video, write_video

SMALL = ("--steps", 2, "--device", "cpu")


@pytest.fixture
def hub(programs, tmp_path):
    """An image-to-video model, in the cache of a hub that is never asked."""
    repository = tmp_path / "hub" / "models--someone--tiny-wan"
    snapshot = repository / "snapshots" / ("1" * 40)
    tiny_pipeline("wan-i2v").save_pretrained(snapshot)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    programs.environment |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    return snapshot


def state_of(run):
    return json.loads((run / "checkpoint" / "state.json").read_text())


def test_from_a_folder_of_clips_to_a_lora_and_samples(programs, start_cluster, hub, tmp_path):
    (tmp_path / "clips").mkdir()
    write_video(tmp_path / "clips" / "a.mp4", 12, fps=32)
    samples = ("samples.at_start=true", "samples.denoising_steps=1", "samples.images=[clips/a.mp4]")
    programs.dsv(
        *("train", "clips", "--model", "someone/tiny-wan", "--out", "run", *SMALL),
        *("--frames", 5, "--size", "32x32", *(word for key in samples for word in ("--set", key))),
    )
    state = state_of(tmp_path / "run")
    job = state["job"]
    assert (job["model"]["pretrained"], job["lora"]["rank"]) == (str(hub), 32)
    assert (job["training"]["timestep_shift"], state["data"]["fps"]) == (3, 16)
    assert (job["samples"]["sampler"], job["samples"]["shift"]) == ("unipc", 3)
    assert job["samples"]["negative_prompt"]
    [video] = (tmp_path / "run").glob("attempts/1/samples/step-00000000-0.mp4")
    assert len(read_video(video)) == 5

    # Going on from that LoRA takes its rank, and a prepared folder needs no encoders.
    lora = shutil.copy(tmp_path / "run/checkpoint/pytorch_lora_weights.safetensors", tmp_path)
    assert len(load_file(lora)) == 2 * 2 * 12
    keys = ("--set", "model.pretrained=someone/tiny-wan", "--set", f"lora.start_from={lora}")
    programs.dsv("train", "run/data", "--out", "again", *keys, *SMALL)
    assert state_of(tmp_path / "again")["job"]["lora"]["rank"] == 32

    # The Python client settles both as the command line does.
    with pytest.MonkeyPatch.context() as patch, Client(start_cluster(0).address) as client:
        patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        job = {"data": tmp_path / "run/data", "model.pretrained": "someone/tiny-wan"}
        spec = client.submit(job | {"lora.start_from": lora}, validate_only=True).spec
        assert (spec.model.pretrained, spec.lora.rank) == (str(hub), 32)
        with pytest.raises(ValueError, match="someone/other is not a folder"):
            client.submit(job | {"model.pretrained": "someone/other"})

    unnamed = programs.dsv("train", "run/data", "--out", "scratch", *SMALL)
    assert "starts from random weights" in unnamed.stdout + unnamed.stderr
    assert len(read_metrics(tmp_path / "scratch")) == 2
