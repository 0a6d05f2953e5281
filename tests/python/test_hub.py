"""Models from the hub: a commit is pinned, and the hub is not asked for what is cached."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.hub import NAME, MockHub
from tests.support.videos import write_video

WEIGHTS = "transformer/diffusion_pytorch_model-2.safetensors"
FILES = {
    "transformer/config.json": b"{}",
    "transformer/diffusion_pytorch_model.safetensors.index.json": json.dumps(
        {"weight_map": {str(n): f"diffusion_pytorch_model-{n}.safetensors" for n in (1, 2)}}
    ).encode(),
    "transformer/diffusion_pytorch_model-1.safetensors": b"first",
    WEIGHTS: b"second",
}


@pytest.fixture
def hub(tmp_path):
    hub = MockHub(tmp_path / "cache")
    yield hub
    hub.close()


@pytest.fixture
def run(hub, package_environment):
    def run(module, *arguments, status=0, **variables):
        command = [sys.executable, "-m", f"dsv.{module}", *map(str, arguments)]
        environment = package_environment | hub.environment | variables
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout.strip()

    return run


def test_a_cached_model_needs_no_call_and_a_new_commit_changes_nothing(hub, run):
    first = hub.commit(FILES)
    assert Path(run("fetch_model", NAME)).name == first
    second = hub.commit(FILES | {WEIGHTS: b"retrained"})
    hub.requests.clear()
    assert Path(run("fetch_model", NAME)).name == first
    assert hub.requests == []

    assert Path(run("fetch_model", f"{NAME}@main")).name == second
    hub.requests.clear()
    assert Path(run("fetch_model", f"{NAME}@{first}"), WEIGHTS).read_bytes() == b"second"
    assert hub.requests == []


def test_a_partial_snapshot_is_completed_though_the_cache_has_no_file_list(hub, run):
    hub.commit(FILES)
    snapshot = Path(run("fetch_model", NAME))
    shutil.rmtree(snapshot.parents[1] / "trees")
    (snapshot / WEIGHTS).unlink()
    assert Path(run("fetch_model", NAME), WEIGHTS).read_bytes() == b"second"


def test_the_hubs_refusals_and_its_silence_say_what_to_do(hub, run):
    hub.commit(FILES)
    assert "check its spelling" in run("fetch_model", "someone/other", status=2)
    assert "no commit, branch or tag v9" in run("fetch_model", f"{NAME}@v9", status=2)
    hub.refusal = 403, "GatedRepo"
    assert "accept its terms" in run("fetch_model", NAME, status=2)
    hub.is_silent = True
    assert "did not supply it" in run("fetch_model", NAME, status=2, HF_HUB_ETAG_TIMEOUT="1")


# Runs several commands in one process, since importing diffusers is most of each one's time.
RUN_ALL = """import importlib, json, sys
for module, *arguments in json.loads(sys.argv[1]):
    assert importlib.import_module(f"dsv.{module}").main(arguments) == 0"""


def test_prepared_data_keeps_its_commit_and_then_needs_no_call(
    hub, run, wan, clips, tmp_path, package_environment
):
    write_video(clips / "a.mp4", 5, fps=16)
    first = hub.commit(wan[0])
    data = tmp_path / "data"
    prepare = (clips, "--out", data, "--model", NAME, "--size", "16x16")
    run("prepare", *prepare)
    clip = data / json.loads((data / "manifest.json").read_text())["clips"][0]["file"]
    hub.commit(FILES)
    run("fetch_model", f"{NAME}@main")
    hub.requests.clear()
    (clips / "a.txt").write_text("new words")
    # A running job names the data's commit when it encodes its prompts and decodes its samples.
    model = ("--model", f"{NAME}@{first}")
    commands = [
        ("prepare.__main__", *prepare),
        ("encode_prompts", "a prompt", "--out", tmp_path / "prompts", *model),
        ("decode_video", clip, "--out", tmp_path / "sample.mp4", *model),
    ]
    command = [sys.executable, "-c", RUN_ALL, json.dumps(commands, default=str)]
    subprocess.run(command, env=package_environment | hub.environment, check=True)
    manifest = json.loads((data / "manifest.json").read_text())
    assert (manifest["model"], manifest["model_commit"]) == (NAME, first)
    assert manifest["clips"][0]["caption"] == "new words"
    assert (tmp_path / "prompts").exists()
    assert (tmp_path / "sample.mp4").exists()
    assert hub.requests == []
