"""Frozen weights on the host change nothing, and those in FP8 only what rounding does."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from reference.comparison import assert_close
from reference.trainer import read_slot, train

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=pytest.mark.gpu),
]


def result_of(job, folder, device, ranks=1, **training):
    run = train(job | {"training": job["training"] | training}, folder, ranks, device=device)
    return run.figures("loss"), read_slot(run.checkpoints()[-1], "weight")


def assert_same(ours, theirs):
    assert ours[0] == pytest.approx(theirs[0], rel=1e-9)
    assert_close(ours[1], theirs[1], 1e-6)


@pytest.fixture
def job(make_job):
    return make_job(lora={"rank": 2}, training={"batch_size": 2, "recompute": "RECOMPUTE_ALL"})


@pytest.mark.parametrize("device", DEVICES)
def test_streamed_blocks_change_no_result(job, tmp_path, device):
    plain = result_of(job, tmp_path / "plain", device)
    assert_same(result_of(job, tmp_path / "one", device, stream_blocks=1), plain)
    assert_same(
        result_of(job, tmp_path / "all", device, 2, stream_blocks=2, offload_blocks=2), plain
    )


def rounded_to_fp8(matrix):
    runs = torch.nn.functional.pad(matrix.double().flatten(), (0, -matrix.numel() % 128)).view(
        -1, 128
    )
    scales = (runs.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    rounded = (runs / scales).to(torch.float8_e4m3fn).double() * scales
    return rounded.flatten()[: matrix.numel()].view(matrix.shape)


@pytest.mark.parametrize("device", DEVICES)
def test_fp8_trains_on_the_rounded_weights(job, pretrained, tmp_path, device):
    name = "diffusion_pytorch_model.safetensors"
    weights = {
        key: rounded_to_fp8(value)
        if key.startswith("blocks.") and value.dim() == 2
        else value.clone()
        for key, value in load_file(pretrained / name).items()
    }
    (tmp_path / "rounded").mkdir()
    (tmp_path / "rounded" / "config.json").symlink_to(pretrained / "config.json")
    save_file(weights, tmp_path / "rounded" / name)
    expected = result_of(
        job | {"model": {"pretrained": str(tmp_path / "rounded")}}, tmp_path / "a", device
    )

    assert_same(result_of(job, tmp_path / "b", device, frozen_weights="fp8"), expected)
    assert_same(
        result_of(job, tmp_path / "c", device, 3, frozen_weights="fp8", stream_blocks=1), expected
    )
    exact = result_of(job, tmp_path / "d", device)[0]
    assert expected[0] == pytest.approx(exact, rel=0.02)
    assert expected[0] != pytest.approx(exact, rel=1e-6)
