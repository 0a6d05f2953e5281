"""The examples in earlier releases' docs, as they were written except for their sizes."""

import json
import shutil
import subprocess
import sys

import diffusers
import pytest
import torch
import yaml

import dsv
from dsv.attention import SparseAttention, Sparsity, from_token_order, to_token_order
from dsv.diffusers import enable_sparse_attention
from tests.release.stored import FILES, RELEASES
from tests.support.programs import ROOT, read_metrics
from tests.support.videos import read_video


def test_the_loop_with_diffusers_wan():
    transformer = diffusers.WanTransformer3DModel.from_pretrained(FILES / "base")
    optimizer = torch.optim.AdamW(transformer.parameters())
    config = transformer.config
    size = [tokens * patch for tokens, patch in zip((4, 16, 16), config.patch_size, strict=True)]
    video, text = torch.randn(1, config.in_channels, *size), torch.randn(1, 4, config.text_dim)

    attention = enable_sparse_attention(
        transformer, max_tokens=4 * 16 * 16, steps=20, sparsity=Sparsity(density=0.125)
    )
    transformer.train()
    for _ in range(5):
        transformer(video, torch.tensor([500]), text).sample.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        report = attention.step()
    assert report.stage == "sparse"
    assert 0 < report.density <= 1
    assert [len(block) for block in report.heads] == [config.num_attention_heads]


def test_the_module_in_any_model():
    attention = SparseAttention(blocks=3, heads=2, head_dim=32, max_tokens=120, steps=2000)
    query, key, value = torch.randn(3, 1, 2, 120, 32)
    dense = torch.nn.functional.scaled_dot_product_attention(query, key, value)
    torch.testing.assert_close(attention(query, key, value, grid=(4, 5, 6), block=2), dense)

    ordered = [to_token_order(rows, 2, (4, 5, 6)) for rows in (query, key, value)]
    attention.force_dense = True
    output = attention(*ordered, grid=(4, 5, 6), block=1, in_token_order=True)
    torch.testing.assert_close(from_token_order(output, 2, (4, 5, 6)), dense)
    assert attention.step(group=None).stage == "dense"


# Both releases document these commands, so one release's files are enough.
@pytest.mark.parametrize("release", ["0.1.0"])
def test_training_sampling_and_exporting(stored, programs):
    small = ("--frames", 8, "--size", "32x32", "--set", "sparsity.density=0.1")
    programs.dsv("train", "./clips", "--out", "new/", "--workers", 2, "--steps", 3, *small)
    assert [line["step"] for line in read_metrics(stored / "new")] == [1, 2, 3]
    programs.dsv("sample", "lora/", "--prompt", "A cat on a skateboard", "--out", "cat.mp4")
    assert len(read_video(stored / "cat.mp4")) == 8
    programs.dsv("export", "lora/", "--out", "adapter/")
    assert (stored / "adapter/pytorch_lora_weights.safetensors").exists()

    tensors = (
        stored
        / "data"
        / json.loads((stored / "data/manifest.json").read_text())["clips"][0]["file"]
    )
    decode = [sys.executable, "-m", "dsv.decode_video", tensors, "--out", stored / "clip.mp4"]
    subprocess.run([*decode, "--enlarge"], cwd=ROOT / "python", check=True)
    assert len(read_video(stored / "clip.mp4")) == 8


@pytest.mark.parametrize("release", ["0.2.0"])
def test_a_cluster_from_the_shell_and_from_python(stored, programs, start_cluster, monkeypatch):
    shutil.rmtree(stored / "state")
    monkeypatch.setenv("DSV_COORDINATOR", start_cluster(2).address)
    monkeypatch.chdir(stored)
    (stored / "job.yaml").write_text("data: ./data\n")
    job = programs.dsv(
        "submit", "job.yaml", "--steps", 3, "--set", "parallel.ranks=2"
    ).stdout.strip()
    programs.dsv("watch", job)
    assert programs.dsv("sparsity", job).stdout
    assert (stored / programs.query("get", job)["checkpoints"][-1]["path"]).is_dir()

    with dsv.Client() as client:
        job = client.submit({"data": "data", "output": "new", "steps": 3, "sparsity.density": 0.1})
        steps = [event.step.step for event in client.watch(job.job_id) if event.HasField("step")]
        assert steps == [1, 2, 3]
        assert client.wait(job.job_id).checkpoints[-1].path.startswith(str(stored / "new"))


def test_the_job_files_are_accepted_and_mean_the_same(release, stored, programs, start_cluster):
    shutil.rmtree(stored / "state")
    start_cluster(0)
    for file in sorted((RELEASES[release] / "examples").iterdir()):
        written = yaml.safe_load(file.read_text())
        options = ["--set=data=data", "--set=samples.images="]
        if "pretrained" in written.get("model", {}):
            options.append("--set=model.pretrained=base")
        spec = programs.query("submit", file, "--dry-run", *options)["spec"]
        assert (spec["data"], int(spec["steps"])) == (f"{stored}/data", written["steps"])
        assert spec["lora"]["rank"] == written.get("lora", {}).get("rank", 0)
        shift = written.get("training", {}).get("timestep_shift", 1)
        assert spec["training"]["timestep_shift"] == shift
