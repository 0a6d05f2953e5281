"""examples/fine_tune.py gives the same losses on any number of ranks."""

import json
import shutil
import socket
import sys

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.programs import ROOT

STEPS = 6
LAST_CHECKPOINT = f"attempts/1/checkpoints/step-{STEPS:08d}"
LORA = "files/pytorch_lora_weights.safetensors"
SPARSITY = {"density": 0.3, "dense_above": 1, "max_dense_steps": 2, "ramp_steps": 0}


def write_inputs(folder, head_dim, size):
    """Three heads, which no even number of ranks can share out whole."""
    torch.manual_seed(0)
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 8, "ffn_dim": 32, "num_layers": 2}
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=3, attention_head_dim=head_dim, **sizes
    )
    model.save_pretrained(folder / "model")
    (folder / "data").mkdir()
    clips = [{"file": f"{n}.safetensors", "shape": [4, *size], "split": "train"} for n in range(3)]
    for clip in clips:
        tensors = {"video": torch.randn(clip["shape"]), "text": torch.randn(5, 8)}
        save_file(tensors, folder / "data" / clip["file"])
    (folder / "data/manifest.json").write_text(json.dumps({"clips": clips, "text_tokens": 8}))


@pytest.fixture
def fine_tune(programs, package_environment):
    """Starts the ranks with torchrun's variables. With too few GPUs they share the first."""

    def run(out, ranks, context_ranks, gpu=False):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command = [ROOT / "examples/fine_tune.py", "--model", "model", "--data", "data"]
        command += ["--out", out, "--steps", STEPS, "--save-every", 4, "--batch", 2]
        command += ["--context-ranks", context_ranks, "--sparsity", json.dumps(SPARSITY)]
        # In fp32, rounding can flip a selection.
        command += [] if gpu else ["--fp64"]
        shared = package_environment | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        shared |= {"WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
        shared |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        shared |= {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        own_gpus = gpu and torch.cuda.device_count() >= ranks
        processes = []
        for rank in map(str, range(ranks)):
            place = {"LOCAL_RANK": rank} if own_gpus else {"LOCAL_RANK": "0", "NCCL_HOSTID": rank}
            environment = shared | place | {"RANK": rank}
            processes.append(programs.start(sys.executable, *command, env=environment))
        for process in processes:
            assert process.finish() == 0, process.output
        lines = processes[0].output.splitlines()
        return [json.loads(line) for line in lines if line.startswith('{"step"')]

    return run


def losses(lines):
    return [line["loss"] for line in lines]


def assert_same_lora(first, second, tolerance):
    """A LoRA moves the loss so little that its weights are the sharper test."""
    ours, theirs = (load_file(run / LORA) for run in (first, second))
    assert ours.keys() == theirs.keys()
    learnt = [name for name in ours if name.endswith("attn1.to_q.lora_B.weight")]
    assert len(learnt) == 2
    for name in learnt:
        assert (ours[name] - theirs[name]).norm() < tolerance * theirs[name].norm()


def test_losses_agree_across_ranks_a_layout_change_and_a_resume(fine_tune, tmp_path):
    write_inputs(tmp_path, 24, (6, 28, 32))
    alone = fine_tune("one", 1, 1)
    assert alone[0]["density"] == 1
    assert alone[-2]["density"] <= 0.3

    split = fine_tune("more", 2, 2)
    assert any(line["rebalanced"] for line in split[:-1])
    assert losses(split) == pytest.approx(losses(alone), rel=1e-9)
    assert_same_lora(tmp_path / "more", tmp_path / "one", 1e-6)

    shutil.rmtree(tmp_path / "more" / LAST_CHECKPOINT)
    resumed = fine_tune("more", 4, 2)
    assert losses(resumed) == pytest.approx(losses(alone[4:]), rel=1e-9)
    assert [line["density"] for line in resumed] == [line["density"] for line in alone[4:]]
    assert_same_lora(tmp_path / "more", tmp_path / "one", 1e-6)

    model = diffusers.WanTransformer3DModel.from_pretrained(tmp_path / "model")
    model.load_lora_adapter(load_file(tmp_path / "more" / LORA))
    assert model.blocks[0].attn1.to_q.lora_B["default_0"].weight.norm() > 0


@pytest.mark.gpu
def test_two_nccl_ranks_agree_with_one_and_resume(fine_tune, tmp_path):
    write_inputs(tmp_path, 128, (16, 60, 64))
    alone, split = fine_tune("one", 1, 1, gpu=True), fine_tune("two", 2, 2, gpu=True)
    print(alone, split, sep="\n")
    assert split[-2]["density"] <= 0.3
    assert losses(split) == pytest.approx(losses(alone), rel=2e-3)
    shutil.rmtree(tmp_path / "two" / LAST_CHECKPOINT)
    assert losses(fine_tune("two", 2, 2, gpu=True)) == pytest.approx(losses(alone[4:]), rel=2e-3)
