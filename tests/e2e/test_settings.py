"""A run remembers its settings, and a job gets the same ones by every route."""

import dataclasses
import json
import re
import shutil

import grpc
import pytest
import torch
from dsv.v1 import job_service_pb2 as api
from safetensors import safe_open
from safetensors.torch import load_file

from dsv import Client
from reference.torch_wan import WanConfig, random_wan
from reference.trainer import write_random_data
from tests.support.hub import NAME, MockHub
from tests.support.programs import read_metrics
from tests.support.service import checkpoints_in
from tests.support.videos import read_video

SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 16, "freq_dim": 32}
WAN = WanConfig(num_layers=1, in_channels=4, text_dim=24, **SIZES)


def settings(**keys):
    """`--set` options, in which `a__b` stands for the key a.b."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in keys.items()]


def changes(printed):
    return re.findall(r"^Changed (.*)", printed.stdout, re.MULTILINE)


def job_of(run):
    return json.loads((run / "checkpoint/state.json").read_text())["job"]


@pytest.fixture
def latents(tmp_path):
    """Four clips, of 1, 2, 4 and 8 tokens."""
    return write_random_data(tmp_path / "latents", [(frames, 2, 2) for frames in (1, 2, 4, 8)])


@pytest.fixture
def wan(tmp_path):
    return random_wan(WAN).save_pretrained(tmp_path / "wan")


def test_extending_a_run_keeps_its_checkpoints_and_its_rate(programs, small_job, tmp_path):
    def train(*options):
        return programs.dsv("train", small_job, "--out", "run", *options)

    constant = {"optimizer__learning_rate": 0.0123, "optimizer__final_rate_ratio": 1}
    train("--steps", 10, *settings(checkpoint__keep=20, checkpoint__every_steps=1, **constant))
    printed = train("--steps", 12)
    assert changes(printed) == ["steps: 10 -> 12"]
    assert checkpoints_in(tmp_path / "run") == list(range(1, 13))
    assert read_metrics(tmp_path / "run")[-1]["learning_rate"] == pytest.approx(0.0123)
    assert "peak learning rate 0.0123" in printed.stdout

    # The progress line shows what the schedule makes of a new rate.
    printed = train(
        "--steps", 13, *settings(optimizer__learning_rate=0.02, optimizer__final_rate_ratio="")
    )
    assert changes(printed) == [
        "optimizer.final_rate_ratio: 1 -> 0.1",
        "optimizer.learning_rate: 0.0123 -> 0.02",
        "steps: 12 -> 13",
    ]
    assert re.search(r"step 13/13 .* lr 2\.00e-03", printed.stdout)

    # The checkpoints know the settings too.
    (tmp_path / "run/cluster/request.json").unlink()
    assert changes(train("--steps", 14)) == ["steps: 13 -> 14"]


def test_a_run_resumes_with_other_training_settings(programs, small_data, tmp_path):
    def train(steps, code=0, **keys):
        command = ("train", small_data, "--out", "run", "--steps", steps, *settings(**keys))
        return programs.dsv(*command, code=code)

    def last_step():
        return read_metrics(tmp_path / "run")[-1]

    model = {"model__blocks": 1, "model__heads": 2, "model__head_dim": 16, "model__ffn_dim": 16}
    stages = {"sparsity__max_dense_steps": 1, "sparsity__ramp_steps": 0}
    train(2, attention="dense", scheduling__device="cpu", **model, **stages)
    tokens = last_step()["tokens"]

    printed = train(5, attention="dsv", sparsity__density=0.5, sparsity__dense_above=1)
    assert "attention: dense -> dsv" in changes(printed)
    assert last_step()["density"] <= 0.5

    printed = train(
        7, sparsity__tolerance=0.001, training__batch_size=2, training__precision="bf16"
    )
    assert changes(printed) == [
        "sparsity.density: 0.5 -> absent",
        "sparsity.tolerance: absent -> 0.001",
        "steps: 5 -> 7",
        "training.batch_size: 1 -> 2",
        "training.precision: absent -> bf16",
    ]
    assert last_step()["tokens"] == 2 * tokens
    assert last_step()["density"] > 0.5

    printed = train(
        9, sparsity__density=0.5, sparsity__dense_above=0.01, training__precision="fp64"
    )
    assert "sparsity.dense_above: 1 -> 0.01" in changes(printed)
    assert last_step()["density"] == 1
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == list(range(1, 10))

    assert "model.heads is '2', not '3'" in train(11, code=2, model__heads=3).stderr
    assert "reached step 9" in train(9, code=2, attention="dense").stderr


def test_an_epoch_has_each_clip_once_although_the_batch_size_changes(programs, latents, tmp_path):
    command = ("train", latents, "--out", "run", "--attention", "dense", "--device", "cpu")
    programs.dsv(*command, "--steps", 2, *settings(training__bucket_steps=1))
    programs.dsv(*command, *settings(epochs=1, training__batch_size=2))
    tokens = [line["tokens"] for line in read_metrics(tmp_path / "run")]
    assert (len(tokens), sum(tokens)) == (3, 1 + 2 + 4 + 8)


def test_a_pretrained_model_gets_the_same_defaults_by_every_route(
    programs, start_cluster, latents, wan, tmp_path
):
    (tmp_path / "job.yaml").write_text("data: latents\nmodel.pretrained: wan\n")
    routes = {
        "flag": (latents, "--model", wan),
        "set": (latents, *settings(model__pretrained=wan)),
        "file": ("job.yaml",),
    }
    for name, words in routes.items():
        printed = programs.dsv("train", *words, "--out", name, "--steps", 1, "--device", "cpu")
        assert "LoRA of rank 32; peak learning rate 0.0001, timestep shift 5," in printed.stdout
        job = job_of(tmp_path / name)
        assert job["training"]["timestep_shift"] == job["samples"]["shift"] == 5

    address = start_cluster(0).address
    raw = api.CreateJobRequest(spec={"data": str(latents), "model": {"pretrained": str(wan)}})
    with Client(address) as client, grpc.insecure_channel(address) as channel:
        create = channel.unary_unary(
            "/dsv.v1.JobService/CreateJob", response_deserializer=api.Job.FromString
        )
        jobs = [
            client.get(programs.dsv("submit", "job.yaml").stdout.strip()),
            client.submit(tmp_path / "job.yaml"),
            client.submit({"data": latents, "model.pretrained": wan}),
            create(raw.SerializeToString()),
        ]
    assert {(job.spec.lora.rank, job.spec.training.timestep_shift) for job in jobs} == {(32, 5)}


def test_a_submitted_job_inherits_from_the_run_that_it_resumes(
    programs, start_cluster, latents, wan, tmp_path
):
    first = {"data": latents, "model.pretrained": wan, "output": tmp_path / "run", "steps": 2}
    first |= {"lora.rank": 0, "optimizer.learning_rate": 0.02, "checkpoint.keep": 7}
    again = {"output": tmp_path / "run", "checkpoint.resume_from": tmp_path / "run", "steps": 3}
    with Client(start_cluster(1).address) as client:
        client.wait(client.submit(first).job_id)
        afresh = again | {"data": latents, "checkpoint.inherit_settings": False}
        assert not client.submit(afresh, validate_only=True).spec.optimizer.learning_rate
        job = client.submit(again)
    assert (job.spec.lora.rank, job.spec.checkpoint.keep) == (0, 7)
    printed = programs.dsv("watch", job.job_id)
    assert changes(printed) == ["steps: 2 -> 3"]
    assert "every weight trains; peak learning rate 0.02" in printed.stdout


def test_a_run_keeps_its_commit_of_a_hub_model(programs, start_cluster, latents, wan, tmp_path):
    def train(steps):
        command = ("train", latents, "--model", NAME, "--out", "run", "--device", "cpu")
        programs.dsv(*command, "--steps", steps)
        return job_of(tmp_path / "run")["model"]["pretrained"]

    hub = MockHub(tmp_path / "cache")
    programs.environment |= hub.environment
    try:
        hub.commit(wan)
        snapshot = train(1)
        hub.commit(
            random_wan(dataclasses.replace(WAN, ffn_dim=32)).save_pretrained(tmp_path / "newer")
        )
        shutil.rmtree(tmp_path / "cache")
        assert train(2) == snapshot

        # Another job brings the newer commit into the cache.
        (tmp_path / "job.yaml").write_text(f"data: latents\nmodel.pretrained: {NAME}\n")
        address = start_cluster(0).address
        submit = ("submit", "job.yaml", "--dry-run")
        assert (
            snapshot
            not in programs.dsv(*submit, *settings(model__pretrained=f"{NAME}@main")).stdout
        )

        hub.requests.clear()
        assert train(3) == snapshot
        assert (
            snapshot
            in programs.dsv(*submit, "--steps", 4, *settings(checkpoint__resume_from="run")).stdout
        )
        with Client(address) as client:
            keys = {
                "model.pretrained": NAME,
                "checkpoint.resume_from": tmp_path / "run",
                "steps": 4,
            }
            assert client.submit(keys).spec.model.pretrained == snapshot
        assert hub.requests == []
    finally:
        hub.close()


@pytest.mark.parametrize("url", ["s3://bucket/run", "gs://bucket/run.mp4", "$SCRATCH/run"])
def test_a_url_is_no_place_to_write(programs, small_job, url, tmp_path):
    (tmp_path / "checkpoint.json").touch()
    before = set(tmp_path.iterdir())
    for command in [("train", small_job), ("export", "."), ("sample", ".")]:
        assert "allowed: a folder" in programs.dsv(*command, "--out", url, code=2).stderr
    assert (
        "allowed: a folder"
        in programs.dsv("train", small_job, f"--set=output={url}", code=2).stderr
    )
    assert {path.suffix for path in set(tmp_path.iterdir()) - before} == {".log"}


@pytest.mark.parametrize("seed_key", ["samples__seed", "seed"])
def test_samples_take_a_size_a_length_and_a_seed(programs, small_job, tmp_path, seed_key):
    keys = {"samples__size": "48x16", "samples__frames": 4, seed_key: 5}
    keys |= {"samples__every_steps": 1, "samples__denoising_steps": 1}
    command = ("train", small_job, "--out", "run", "--steps", 1)
    refused = programs.dsv(*command, *settings(**keys | {"samples__size": "50x16"}), code=2)
    assert "width is 50; allowed for this model" in refused.stderr
    programs.dsv(*command, *settings(**keys))
    (file,) = tmp_path.glob("run/attempts/*/samples/*.mp4")
    frames, height, width, _ = read_video(file).shape
    assert (frames, width / height) == (4, 3)

    # `dsv sample` has the job's settings as its defaults.
    programs.dsv("sample", "run", "--out", "same.mp4")
    programs.dsv("sample", "run", "--out", "other.mp4", "--seed", 0)
    ours, same, other = (
        read_video(path).astype(float)
        for path in (file, tmp_path / "same.mp4", tmp_path / "other.mp4")
    )
    assert abs(ours - same).mean() < 0.1 * abs(ours - other).mean()


def test_a_lora_has_a_trigger_and_a_strength_and_its_run_may_move(
    programs, small_job, demo_videos, tmp_path
):
    def sample(run, *options):
        flags = ("--steps", 1, "--guidance", 1, "--prompt", "ohwx", "--out", "video.safetensors")
        programs.dsv("sample", run, *flags, "--sampler", "euler", "--shift", 1, *options)
        return load_file(tmp_path / "video.safetensors")["video"]

    programs.dsv("train", small_job, "--out", "scratch", "--steps", 2)
    programs.dsv("export", "scratch", "--out", "base")
    command = ("train", demo_videos, "--out", "run", "--device", "cpu")
    keys = settings(model__pretrained="base", lora__alpha=8, optimizer__learning_rate=0.01)
    programs.dsv(
        *command, "--trigger", "ohwx", "--frames", 8, "--size", "32x32", "--steps", 2, *keys
    )
    printed = programs.dsv(*command, "--steps", 3)
    assert changes(printed) == ["steps: 2 -> 3"]
    assert "keeps the data" not in printed.stderr
    assert "--frames is '8', not '4'" in programs.dsv(*command, "--frames", 4, code=2).stderr

    (tmp_path / "run").rename(tmp_path / "moved")
    clips = json.loads((tmp_path / "moved/data/manifest.json").read_text())["clips"]
    assert all(clip["caption"].startswith("ohwx ") for clip in clips)
    programs.dsv("export", "moved", "--out", "lora.safetensors")
    with safe_open(tmp_path / "lora.safetensors", "pt") as lora:
        assert lora.metadata()["trigger"] == "ohwx"

    programs.dsv("sample", "moved", "--beside", "--steps", 1, "--out", "beside.mp4")
    _, height, width, _ = read_video(tmp_path / "beside.mp4").shape
    assert width == 2 * height

    none, half, whole = (sample("moved", "--lora-strength", strength) for strength in (0, 0.5, 1))
    torch.testing.assert_close(none, sample("scratch"))
    torch.testing.assert_close(whole, sample("moved"))
    assert 0.3 < (half - none).norm() / (whole - none).norm() < 0.7
    refused = programs.dsv("sample", "scratch", "--lora-strength", 1, "--out", "a.mp4", code=1)
    assert "has no LoRA" in refused.stderr


def test_sparsity_shows_the_last_sparse_profile_of_a_job_or_a_folder(
    programs, start_cluster, small_job
):
    start_cluster(1)
    keys = settings(
        sparsity__inference="dense", sparsity__dense_finish_steps=3, checkpoint__every_steps=2
    )
    job = programs.dsv("submit", small_job, "--out", "run", *keys).stdout.strip()
    programs.dsv("watch", job)
    assert programs.query("sparsity", job, "--step", 12)["snapshot"]["stage"] == "STAGE_DENSE"
    profile = programs.query("sparsity", job)["snapshot"]
    assert profile["stage"] == "STAGE_SPARSE"
    assert min(head["density"] for head in profile["blocks"][0]["heads"]) <= 0.5

    del programs.environment["DSV_COORDINATOR"]
    assert programs.query("sparsity", "run")["snapshot"] == profile
    assert "sparse stage" in programs.dsv("sparsity", "run/").stdout
    assert "holds no profile" in programs.dsv("sparsity", "state", code=2).stderr
