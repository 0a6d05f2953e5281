"""The trainer computes what diffusers, PEFT and PyTorch's optimiser do."""

import itertools
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from reference.comparison import CHECKPOINTING, GRADIENT_IN_MOMENT, assert_close
from reference.flow import Purpose, Samples, normal_noise, random_bits, shifted
from reference.torch_wan import WanConfig, gradients, random_wan
from reference.trainer import read_slot, run_tool, train, write_random_data

diffusers = pytest.importorskip("diffusers")

# diffusers computes its norms and time features in fp32 even in an fp64 model.
TOLERANCE = 1e-4


def load(folder):
    model, report = diffusers.WanTransformer3DModel.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def flow_of(model):
    return lambda video, timestep, text: model(video, timestep, text).sample


def mean_loss(model, samples):
    return sum(sample.loss(flow_of(model), torch.float32) for sample in samples) / len(samples)


def gradients_of(model):
    return {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


def our_video(checkpoint, tmp_path, *flags):
    """Samples with two guided steps, and returns the video and the texts that it came from."""
    generator = torch.Generator().manual_seed(0)
    texts = {name: torch.randn(7, 24, generator=generator) for name in ("text.0", "empty_text")}
    save_file(texts, tmp_path / "prompt.safetensors")
    out = tmp_path / "video.safetensors"
    result = run_tool(
        *("sample", checkpoint, "--out", out, "--encoded-prompt", tmp_path / "prompt.safetensors"),
        *("--steps=2", "--guidance=3", "--seed=5", "--frames=3", "--size=10x6", "--device=cpu"),
        "--sampler=euler",
        *flags,
    )
    assert result.returncode == 0, result.stderr
    return load_file(out)["video"], texts


@torch.no_grad()
def assert_same_video(model, video, texts, shift):
    noise = normal_noise(random_bits(5, Purpose.SAMPLING), (4, 3, 6, 10))[None]
    x = noise
    sigmas = [1, shifted(0.5, shift), 0]
    for sigma, following in itertools.pairwise(sigmas):
        guided, unguided = (
            flow_of(model)(x, torch.tensor([1000.0 * sigma]), texts[name][None])
            for name in ("text.0", "empty_text")
        )
        x = x + (following - sigma) * (unguided + 3 * (guided - unguided))
    assert_close({"flow": video - noise}, {"flow": x - noise}, TOLERANCE)


def export(checkpoint, out, *flags):
    result = run_tool("export", checkpoint, "--out", out, *flags)
    assert result.returncode == 0, result.stderr
    return out


@pytest.mark.parametrize("checkpointing", CHECKPOINTING.values(), ids=CHECKPOINTING)
def test_loss_and_every_gradient(make_job, data, pretrained, tmp_path, checkpointing):
    objective = {"batch_size": 5, "timestep_shift": 3, "caption_dropout": 0.5}
    training = objective | {"micro_batch_size": 2} | checkpointing
    run = train(make_job(steps=1, training=training, optimizer=GRADIENT_IN_MOMENT), tmp_path / "a")

    model = load(pretrained)
    loss = mean_loss(model, Samples(data, seed=7, **objective).of_step(1))
    loss.backward()
    assert run.figures("loss") == pytest.approx([loss.item()], rel=1e-5)
    assert_close(read_slot(run.checkpoints()[0], "moment1"), gradients_of(model), TOLERANCE)
    assert int(run.all("started")[0]["parameters"]) == model.num_parameters()


def test_heads_of_128_and_patches_that_span_frames(make_job, tmp_path):
    config = WanConfig(1, 2, 128, 64, in_channels=3, text_dim=24, patch_size=(2, 4, 2))
    plain = random_wan(config)
    folder = plain.save_pretrained(tmp_path / "wan")
    data = write_random_data(tmp_path / "data", [(6, 12, 10)], channels=3)
    job = make_job(
        steps=1, data=str(data), model={"pretrained": str(folder)}, optimizer=GRADIENT_IN_MOMENT
    )
    ours = read_slot(train(job, tmp_path / "a").checkpoints()[0], "moment1")

    model = load(folder)
    [sample] = Samples(data, seed=7).of_step(1)
    mean_loss(model, [sample]).backward()
    assert_close(ours, gradients_of(model), TOLERANCE)
    # The benchmark's baseline is fp64 throughout, so the bound can be far closer.
    assert_close(ours, gradients(plain, [sample], "cpu", mixed=False), 1e-9)


def test_long_clips_attend_to_their_own_text_in_slices(make_job, tmp_path):
    plain = random_wan(WanConfig(1, 1, 32, 16, in_channels=4, text_dim=24))
    data = write_random_data(tmp_path / "data", [(2, 64, 64)] * 2)
    job = make_job(
        steps=1,
        data=str(data),
        model={"pretrained": str(plain.save_pretrained(tmp_path / "wan"))},
        training={"batch_size": 2, "micro_batch_size": 2},
        optimizer=GRADIENT_IN_MOMENT,
    )
    ours = read_slot(train(job, tmp_path / "a").checkpoints()[0], "moment1")
    samples = Samples(data, seed=7, batch_size=2).of_step(1)
    assert_close(ours, gradients(plain, samples, "cpu", mixed=False), 1e-9)


def test_training_then_export(make_job, data, pretrained, tmp_path):
    steps, warmup, decay = 6, 2, 0.3
    optimizer = {"warmup_steps": warmup, "max_gradient_norm": 0.5, "weight_decay": 0.5}
    training = {"ema_decay": decay, "timestep_shift": 2}
    run = train(make_job(steps=steps, optimizer=optimizer, training=training), tmp_path / "a")

    model = load(pretrained)
    start = {name: value.detach().clone() for name, value in model.named_parameters()}
    average = {name: value.clone() for name, value in start.items()}
    adamw = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0.5)
    samples = Samples(data, seed=7, timestep_shift=2)
    losses, norms = [], []
    for step in range(1, steps + 1):
        cosine = (1 + math.cos(math.pi * (step - warmup) / (steps - warmup))) / 2
        adamw.param_groups[0]["lr"] = 1e-3 * (
            step / warmup if step <= warmup else 0.1 + 0.9 * cosine
        )
        adamw.zero_grad()
        loss = mean_loss(model, samples.of_step(step))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        adamw.step()
        for name, value in model.named_parameters():
            average[name].lerp_(value.detach(), 1 - min(decay, (1 + step) / (10 + step)))
    assert min(norms) > 0.5, "clipping must have had an effect"
    assert run.figures("loss") == pytest.approx(losses, rel=TOLERANCE)
    assert run.figures("gradient_norm") == pytest.approx(norms, rel=TOLERANCE)
    held_out = mean_loss(model, samples.of_validation()).item()
    assert run.all("step")[-1]["validation_loss"] == pytest.approx(held_out, rel=TOLERANCE)

    def changes(weights):
        return {name: value - start[name] for name, value in weights}

    [checkpoint] = run.checkpoints()
    trained = load(export(checkpoint, tmp_path / "trained", "--weights=trained"))
    assert_close(changes(trained.named_parameters()), changes(model.named_parameters()), 1e-2)
    averaged = load(export(checkpoint, tmp_path / "ema", "--max-file-size=200KB"))
    assert len(list((tmp_path / "ema").glob("*.safetensors"))) > 1
    assert_close(changes(averaged.named_parameters()), changes(average.items()), 1e-2)
    assert_same_video(averaged, *our_video(checkpoint, tmp_path, "--shift=2"), shift=2)


def test_sharded_bf16_pipeline_folder(make_job, pretrained, tmp_path):
    model = load(pretrained).to(torch.bfloat16)
    model.save_pretrained(tmp_path / "wan" / "transformer", max_shard_size="100KB")
    index = tmp_path / "wan" / "transformer" / "diffusion_pytorch_model.safetensors.index.json"
    assert len(set(json.loads(index.read_text())["weight_map"].values())) > 1
    still = {"learning_rate": 1e-300}
    job = make_job(steps=1, model={"pretrained": str(tmp_path / "wan")}, optimizer=still)
    [checkpoint] = train(job, tmp_path / "a", ranks=2).checkpoints()
    assert_close(read_slot(checkpoint, "weight"), dict(model.named_parameters()), 1e-100)


def test_lora(make_job, data, pretrained, tmp_path):
    pytest.importorskip("peft")
    job = make_job(
        steps=3,
        lora={"rank": 4, "alpha": 12},
        optimizer=GRADIENT_IN_MOMENT | {"learning_rate": 0.01},
        checkpoint={"every_steps": 1},
    )
    run = train(job, tmp_path / "a")
    _, second, third = run.checkpoints()

    pipeline = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, scheduler=None, transformer=load(pretrained)
    )
    folder = export(second, tmp_path / "lora")
    keys = load_file(folder / "pytorch_lora_weights.safetensors").keys()
    layers = [f"{kind}_attn.{part}" for kind in ("self", "cross") for part in "qkvo"]
    assert keys == {
        f"diffusion_model.blocks.{block}.{layer}.lora_{half}.weight"
        for block in range(2)
        for layer in [*layers, "ffn.0", "ffn.2"]
        for half in "AB"
    }
    pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors")
    model = pipeline.transformer
    video, texts = our_video(second, tmp_path, "--shift=4")
    assert_same_video(model, video, texts, shift=4)
    assert_same_video(
        load(export(second, tmp_path / "merged", "--merge-lora")), video, texts, shift=4
    )
    with pytest.raises(AssertionError, match="flow is off"):
        assert_same_video(load(pretrained), video, texts, shift=4)

    mean_loss(model, Samples(data, seed=7).of_step(3)).backward()
    # The exported B has alpha / rank folded in, which divides its gradient by as much.
    expected = {
        name.replace(".default_0", ""): value.grad * (3 if "lora_B" in name else 1)
        for name, value in model.named_parameters()
        if "lora" in name
    }
    assert_close(read_slot(third, "moment1"), expected, TOLERANCE)
