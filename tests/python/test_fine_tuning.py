"""A diffusers checkpoint is fine-tuned through the service, and goes back to diffusers."""

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from safetensors.torch import load_file

from dsv import Client
from reference.flow import Purpose, normal_noise, random_bits
from tests.support.videos import read_video

PROMPT, GUIDANCE, SEED = "a red ball", 2, 5
FRAMES, SIDE = 9, 128
LATENT_SHAPE = (1, 16, 3, 16, 16)


@pytest.fixture
def fine_tune(wan, demo_videos, prepare, start_cluster, programs, tmp_path):
    """Trains the sharded checkpoint on two ranks, into the sparse stage, and exports it."""
    assert len(list(wan[0].glob("transformer/*.safetensors"))) > 1
    sizes = ("--frames", FRAMES, "--size", f"{SIDE}x{SIDE}", "--max-clips", 1)
    data = prepare(demo_videos, "--model", wan[0], *sizes).folder

    def run(keys):
        job = {"data": data, "output": tmp_path / "run", "steps": 6, "model.pretrained": wan[0]}
        job |= {"optimizer.learning_rate": 0.01, "parallel.ranks": 2, "scheduling.device": "cpu"}
        job["sparsity"] = {"max_dense_steps": 2, "ramp_steps": 0, "density": 0.5, "dense_above": 1}
        with Client(start_cluster(2).address) as client:
            assert client.wait(client.submit(job | keys).job_id).last_step.density <= 0.5
        programs.dsv("export", "run", "--out", "export")
        return tmp_path / "export"

    return run


@pytest.fixture
def our_sample(programs, tmp_path):
    def sample(file):
        flags = ("--prompt", PROMPT, "--guidance", GUIDANCE, "--seed", SEED, "--steps", 1)
        flags += ("--sampler", "euler", "--negative-prompt", "")
        programs.dsv("sample", "run", "--out", file, "--device", "cpu", *flags)
        return tmp_path / file

    return sample


@pytest.fixture
def pipeline(wan):
    return WanPipeline.from_pretrained(wan[0], scheduler=FlowMatchEulerDiscreteScheduler())


def their_sample(pipeline, output_type):
    return pipeline(
        PROMPT,
        height=SIDE,
        width=SIDE,
        num_frames=FRAMES,
        num_inference_steps=1,
        guidance_scale=GUIDANCE,
        latents=normal_noise(random_bits(SEED, Purpose.SAMPLING), LATENT_SHAPE),
        output_type=output_type,
    ).frames[0]


def assert_reproduces(ours, before, after):
    """Training moved the output, and diffusers moves with it, to the prompt's half precision."""
    moved = (ours - before).norm()
    assert moved > 0.05 * before.norm()
    assert (ours - after).norm() < 1e-3 * moved


def test_full_fine_tuning(fine_tune, our_sample, pipeline):
    before = their_sample(pipeline, "latent")
    pipeline.transformer, report = WanTransformer3DModel.from_pretrained(
        fine_tune({"lora.rank": 0}), output_loading_info=True
    )
    assert not any(report.values()), report
    ours = load_file(our_sample("sample.safetensors"))["video"]
    assert_reproduces(ours, before, their_sample(pipeline, "latent"))

    # The mp4 halves the resolution of colour, so brightness is compared.
    luma = torch.tensor([0.2126, 0.7152, 0.0722]).numpy()
    theirs = their_sample(pipeline, "np") * 255 @ luma
    # A video this small is enlarged for watching.
    theirs = theirs.repeat(2, axis=1).repeat(2, axis=2)
    assert abs(read_video(our_sample("sample.mp4")) @ luma - theirs).mean() < 0.25 * theirs.std()


def test_lora(fine_tune, our_sample, pipeline):
    before = their_sample(pipeline, "latent")
    export = fine_tune({"lora.rank": 4, "lora.alpha": 8})
    pipeline.load_lora_weights(export)
    loaded = [name for name, _ in pipeline.transformer.named_parameters() if "lora" in name]
    assert len(loaded) == len(load_file(export / "pytorch_lora_weights.safetensors")) == 40
    ours = load_file(our_sample("sample.safetensors"))["video"]
    assert_reproduces(ours, before, their_sample(pipeline, "latent"))
