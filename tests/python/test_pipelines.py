"""Each kind of model goes from videos to a LoRA, and gives what its diffusers pipeline gives."""

import copy

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from dsv import Client, encode_prompts
from dsv.encoders import open_encoder
from dsv.trials.diffusers_flow import load_transformer
from reference.flow import Purpose, normal_noise, random_bits
from tests.support.tiny_models import KINDS, tiny_pipeline
from tests.support.videos import write_video

HALF_PRECISION = {"atol": 2e-3, "rtol": 2e-3, "check_dtype": False}
CAPTION, NEGATIVE = 'a sign says "stop"', "grey"
FRAMES, SIDE, STEPS, SEED = 9, 64, 5, 3
PIXELS = np.random.default_rng(0).integers(0, 256, (FRAMES, SIDE, SIDE, 3), np.uint8)
FIRST, LAST = Image.fromarray(PIXELS[0]), Image.fromarray(PIXELS[-1])


class Model:
    def __init__(self, kind, folder):
        self.kind, self.folder = kind, folder
        self.pipeline = tiny_pipeline(kind)
        self.pipeline.set_progress_bar_config(disable=True)
        self.pipeline.save_pretrained(folder)
        self.is_wan = kind.startswith("wan")
        self.two_experts = "a14b" in kind
        self.takes_image = not kind.endswith("t2v")
        self.takes_last = kind in ("wan-flf", "wan-a14b-i2v")

    def generate(self, pipeline, shape, *, last=True, steps=STEPS):
        """With the settings that DSV should take for the model's own."""
        noise = normal_noise(random_bits(SEED, Purpose.SAMPLING), shape)[None]
        keys = {"image": FIRST} if self.takes_image else {}
        if last and self.takes_last:
            keys["last_image"] = LAST
        if self.kind != "hunyuan-i2v":
            keys |= {"height": SIDE, "width": SIDE}
        if self.two_experts:
            shift, guidance, low = (5, 3.5, 3.5) if self.takes_image else (12, 4, 3)
            pipeline.scheduler.register_to_config(flow_shift=shift)
            keys |= {"guidance_scale": guidance, "guidance_scale_2": low}
        return pipeline(
            prompt=CAPTION,
            negative_prompt=NEGATIVE,
            num_frames=FRAMES,
            num_inference_steps=steps,
            latents=noise,
            output_type="latent",
            **keys,
        ).frames[0]

    def transformer_inputs(self, shape):
        """What the pipeline gives its transformer at the first step, for the caption."""
        calls = []
        hook = self.pipeline.transformer.register_forward_pre_hook(
            lambda _, __, keys: calls.append(keys), with_kwargs=True
        )
        self.generate(self.pipeline, shape, last=self.kind == "wan-flf", steps=1)
        hook.remove()
        return calls[0]


@pytest.fixture(scope="module", params=[kind for kind in KINDS if kind != "wan-t2v"])
def model(request, tmp_path_factory):
    return Model(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def prepared(model, clips, prepare):
    write_video(clips / "a.mkv", PIXELS, fps=16, codec="ffv1", pixel_format="bgr0")
    (clips / "a.txt").write_text(CAPTION)
    size = ("--frames", FRAMES, "--size", f"{SIDE}x{SIDE}")
    return prepare(clips, "--model", model.folder, *size)


def test_prepared_tensors_are_those_that_the_pipeline_makes(model, prepared):
    ours = load_file(prepared.folder / prepared.clips[0]["file"])
    video, _ = ours.pop("video"), ours.pop("thumbnail", None)
    given = model.transformer_inputs(video.shape)
    mask = given.get("encoder_attention_mask")
    text = given["encoder_hidden_states"][0]
    theirs = {"text": text[text.any(1)] if model.is_wan else text[mask[0].bool()]}
    if not model.is_wan:
        glyphs = given["encoder_hidden_states_2"][0]
        theirs["glyph_text"] = glyphs[given["encoder_attention_mask_2"][0].bool()]
    if model.kind == "wan-5b":
        torch.testing.assert_close(video[:, 0], given["hidden_states"][0, :, 0], **HALF_PRECISION)
    elif model.takes_image:
        theirs["condition"] = given["hidden_states"][0, len(video) :]
        image = given.get("encoder_hidden_states_image", given.get("image_embeds"))
        theirs |= {} if image is None else {"image": image.flatten(0, 1)}
    torch.testing.assert_close(ours, theirs, **HALF_PRECISION)

    if not model.is_wan:
        vae = model.pipeline.vae
        with torch.no_grad():
            signed = torch.from_numpy(PIXELS).permute(3, 0, 1, 2)[None] / 127.5 - 1
            latents = vae.encode(signed).latent_dist.mode()
            frames = vae.decode(latents).sample[0].clamp(-1, 1).permute(1, 2, 3, 0)
        scaled = latents[0] * vae.config.scaling_factor
        torch.testing.assert_close(video, scaled, **HALF_PRECISION)
        decoded = open_encoder(str(model.folder), "cpu").decode_video(scaled.numpy())
        assert abs(decoded - (frames.numpy() + 1) * 127.5).max() < 0.51


def with_lora(model, folder):
    pipeline = copy.deepcopy(model.pipeline)
    if not model.is_wan:
        pipeline.transformer.load_lora_adapter(folder, use_safetensors=True)
    elif model.two_experts:
        pipeline.load_lora_weights(folder, weight_name="high_noise_lora.safetensors")
        pipeline.load_lora_weights(
            folder, weight_name="low_noise_lora.safetensors", load_into_transformer_2=True
        )
    else:
        pipeline.load_lora_weights(folder)
    return pipeline


def with_merged(model, folder):
    pipeline = copy.deepcopy(model.pipeline)
    pipeline.transformer = load_transformer(folder / ("high_noise_model" * model.two_experts))
    if model.two_experts:
        pipeline.transformer_2 = load_transformer(folder / "low_noise_model")
    return pipeline


def test_a_job_on_two_ranks_exports_what_diffusers_samples_alike(
    model, prepared, start_cluster, programs, tmp_path
):
    job = {"data": prepared.folder, "output": tmp_path / "run", "steps": 8, "lora.rank": 4}
    job |= {"model.pretrained": model.folder, "lora.alpha": 8, "optimizer.learning_rate": 0.02}
    job |= {"parallel.ranks": 2, "scheduling.device": "cpu", "training.timestep_shift": 4}
    job |= {"training.image_share": int(model.kind == "wan-5b")}
    job["sparsity"] = {"max_dense_steps": 1, "ramp_steps": 0, "density": 0.8, "dense_above": 1}
    address = start_cluster(2).address
    with Client(address) as client:
        job_id = client.wait(client.submit(job).job_id).job_id
        assert len(client.sparsity(job_id).snapshot.blocks) == (4 if model.two_experts else 2)
    programs.dsv("export", job_id, "--out", "lora", "--coordinator", address)
    programs.dsv("export", "run", "--out", "merged", "--merge-lora")

    flags = [CAPTION, "--negative-prompt", NEGATIVE, "--frames", FRAMES, "--size", SIDE, SIDE]
    for flag, image, wanted in (
        ("image", FIRST, model.takes_image),
        ("last-image", LAST, model.takes_last),
    ):
        image.save(tmp_path / f"{flag}.png")
        flags += [f"--{flag}", tmp_path / f"{flag}.png"] * wanted
    encode_prompts.main(
        [*map(str, [*flags, "--model", model.folder, "--out", tmp_path / "prompt"])]
    )
    programs.dsv(
        *("sample", "run", "--out", "video.safetensors", "--encoded-prompt", "prompt"),
        *("--steps", STEPS, "--seed", SEED, "--device", "cpu"),
    )
    ours = load_file(tmp_path / "video.safetensors")["video"]

    # Training moved the output, and diffusers moves with it, to the prompt's half precision.
    before = model.generate(model.pipeline, ours.shape)
    moved = (ours - before).norm()
    assert moved > 0.05 * before.norm()
    for pipeline in (with_lora(model, tmp_path / "lora"), with_merged(model, tmp_path / "merged")):
        assert (ours - model.generate(pipeline, ours.shape)).norm() < 5e-3 * moved
