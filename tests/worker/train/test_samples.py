"""Videos from a model, while it trains and afterwards."""

import pytest
import torch
from safetensors.torch import load_file

from reference.trainer import run_tool, train

av = pytest.importorskip("av")


def frames_of(path):
    with av.open(str(path)) as video:
        return [frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)]


@pytest.fixture(scope="module")
def job(small_data):
    return {
        "data": str(small_data),
        "steps": 4,
        "model": {"blocks": 1},
        "training": {"precision": "PRECISION_FP64"},
        "optimizer": {"learning_rate": 0.02},
        "sparsity": {"max_dense_steps": 2, "ramp_steps": 0, "dense_above": 1, "group_size": 32},
        "samples": {"denoising_steps": 2},
    }


@pytest.fixture(scope="module")
def plain(job, tmp_path_factory):
    return train(job, tmp_path_factory.mktemp("plain") / "run")


def test_sampling_while_training_changes_no_loss(job, plain, tmp_path):
    prompts = ["a red ball", "--not a flag"]
    job = job | {"sparsity": job["sparsity"] | {"inference": "INFERENCE_SPARSE"}}
    run = train(
        job
        | {
            "samples": job["samples"] | {"every_steps": 3, "prompts": prompts},
            "parallel": {"tensor_parallel": 2},
        },
        tmp_path / "run",
        ranks=2,
    )
    assert run.figures("loss") == pytest.approx(plain.figures("loss"), rel=1e-9)
    samples = run.all("sample")
    assert [(int(sample["step"]), sample["prompt"]) for sample in samples] == [
        (step, prompt) for step in (3, 4) for prompt in prompts
    ]

    # Two ranks made the last; one rank makes the same from the checkpoint.
    out = tmp_path / "again.mp4"
    flags = ("--attention=dsv", f"--prompt={prompts[1]}", "--device=cpu")
    result = run_tool("sample", run.checkpoints()[-1], "--out", out, *flags)
    assert result.returncode == 0, result.stderr
    assert len(frames_of(out)) == 8
    torch.testing.assert_close(frames_of(samples[-1]["path"]), frames_of(out), atol=2, rtol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again.mp4", "run"]


def test_sparse_sampling_is_near_dense_but_not_it(plain, tmp_path):
    videos = {}
    for attention in ("dense", "dsv"):
        out = tmp_path / f"{attention}.safetensors"
        flags = (f"--attention={attention}", "--frames=6", "--size=48x32", "--device=cpu")
        result = run_tool("sample", plain.checkpoints()[-1], "--out", out, *flags)
        assert result.returncode == 0, result.stderr
        videos[attention] = load_file(out)["video"]
    assert videos["dsv"].shape == (3, 6, 32, 48)
    assert 0 < (videos["dsv"] - videos["dense"]).norm() < 0.2 * videos["dense"].norm()
