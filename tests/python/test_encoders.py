"""`--model`, checked against diffusers' own pipeline, and the helpers that sampling calls."""

import shutil

import numpy as np
import pytest
import safetensors.numpy
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from dsv import decode_video, encode_prompts
from dsv.decode_video import read_tensor
from dsv.encoders import open_encoder
from dsv.errors import UsageError
from tests.support.tiny_wan import build_wan_pipeline
from tests.support.videos import read_video, write_video

HALF_PRECISION = {"atol": 1e-3, "rtol": 1e-3, "check_dtype": False}


@pytest.fixture(params=["2.1", "2.2"])
def either_wan(request, tmp_path):
    if request.param == "2.1":
        return request.getfixturevalue("wan")
    return tmp_path / "wan", build_wan_pipeline(tmp_path / "wan", "2.2")


def test_clips_are_trimmed_to_what_a_causal_vae_keeps(clips, prepare, wan):
    for count in (10, 48, 49):
        write_video(clips / f"{count}.mp4", count, fps=16)
    Image.new("RGB", (32, 32)).save(clips / "still.png")
    result = prepare(clips, "--model", wan[0], "--frames", 50, "--size", "40x32")

    assert [(clip["source_frames"][1], clip["shape"]) for clip in result.clips] == [
        (9, [16, 3, 4, 4]),
        (45, [16, 12, 4, 4]),
        (49, [16, 13, 4, 4]),
        (1, [16, 1, 4, 4]),
    ]
    assert "has 10 frames, trimmed to 9" in result.notes["10.mp4"]
    assert "has 48 frames, trimmed to 45" in result.notes["48.mp4"]
    assert "short" not in result.kinds("49.mp4")
    assert "--frames 50 becomes 49" in result.stderr


@torch.no_grad()
def test_latents_and_text_are_what_the_pipeline_uses(clips, prepare, either_wan):
    folder, pipeline = either_wan
    pixels = np.random.default_rng(0).integers(0, 256, (5, 32, 64, 3), np.uint8)
    write_video(clips / "a.mkv", pixels, fps=16, codec="ffv1", pixel_format="bgr0")
    caption = "A  cat &amp; a dog"
    (clips / "a.txt").write_text(caption)
    result = prepare(clips, "--model", folder, "--size", "64x32")
    tensors = load_file(result.folder / result.clips[0]["file"])

    config = pipeline.vae.config
    side = config.scale_factor_spatial
    assert (result.manifest["space"], result.manifest["model"]) == ("latent", str(folder))
    assert (result.manifest["channels"], result.manifest["stride"]) == (
        config.z_dim,
        [4, side, side],
    )
    video = torch.from_numpy(pixels).permute(3, 0, 1, 2)[None] / 127.5 - 1
    raw = pipeline.vae.encode(video).latent_dist.mode()[0]
    mean, deviation = torch.tensor([config.latents_mean, config.latents_std])[..., None, None, None]
    torch.testing.assert_close(tensors["video"], (raw - mean) / deviation, **HALF_PRECISION)

    empty = load_file(result.folder / result.manifest["empty_text"])["text"]
    expected = pipeline.encode_prompt(caption, "", max_sequence_length=512)
    for text, padded in zip((tensors["text"], empty), expected, strict=True):
        torch.testing.assert_close(text, padded[0, : len(text)], **HALF_PRECISION)
        assert not padded[0, len(text) :].any()


def test_decoding_gives_the_pipelines_frames(either_wan):
    folder, pipeline = either_wan

    def generate(output_type):
        return pipeline(
            "a cat",
            height=32,
            width=32,
            num_frames=5,
            num_inference_steps=1,
            guidance_scale=1,
            generator=torch.Generator().manual_seed(0),
            output_type=output_type,
        ).frames[0]

    ours = open_encoder(str(folder), "cpu").decode_video(generate("latent").numpy())
    assert ours.std() > 5
    assert abs(ours - generate("np") * 255).max() < 0.51


def test_changed_weights_are_prepared_again(clips, prepare, wan, tmp_path):
    model = shutil.copytree(wan[0], tmp_path / "model")
    write_video(clips / "a.mp4", 5, fps=16)
    flags = ("--model", model, "--size", "16x16")
    assert [prepare(clips, *flags).summary["reused_sources"] for _ in range(2)] == [0, 1]
    next(model.glob("vae/*.safetensors")).touch()
    assert prepare(clips, *flags).summary["reused_sources"] == 0


def test_unusable_models_are_refused_by_name(clips, prepare, wan, tmp_path):
    write_video(clips / "a.mp4", 5, fps=16)
    pickled = shutil.copytree(wan[0], tmp_path / "pickled", ignore=lambda *_: ["vae"])
    wan[1].vae.save_pretrained(pickled / "vae", safe_serialization=False)
    damaged = shutil.copytree(wan[0], tmp_path / "damaged")
    next(damaged.glob("vae/*.safetensors")).write_bytes(b"cut")
    for flags, message in (
        (["--model", "./no/such/folder"], "a folder, or a hub name"),
        (["--model", wan[0] / "transformer"], "no readable vae/config.json"),
        (["--model", pickled], "pickles are never loaded"),
        (["--model", damaged], "vae cannot be loaded"),
        (["--model", wan[0], "--device", "tpu"], "allowed here: cpu"),
    ):
        with pytest.raises(UsageError, match=message):
            prepare(clips, "--size", "16x16", *flags)


def test_a_hub_name_is_resolved_through_the_hub_cache(clips, prepare, wan, tmp_path, monkeypatch):
    commit = "1" * 40
    repository = tmp_path / "hub/models--someone--tiny-wan"
    shutil.copytree(wan[0], repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    write_video(clips / "a.mp4", 5, fps=16)

    result = prepare(clips, "--model", "someone/tiny-wan", "--size", "16x16")
    assert result.manifest["model"] == "someone/tiny-wan"
    assert result.video("a.mp4").shape == (16, 2, 2, 2)
    with pytest.raises(UsageError, match="the hub did not supply it"):
        prepare(clips, "--model", "someone/other")


def test_a_prompt_is_embedded_as_the_same_caption_is(clips, prepare, tmp_path):
    write_video(clips / "a.mp4", 6)
    (clips / "a.txt").write_text("-a red ball")
    result = prepare(clips)
    encode_prompts.main(["--out", str(tmp_path / "p"), "--", "", "-a red ball"])
    prompts = load_file(tmp_path / "p")
    assert np.array_equal(prompts["text.1"], result.tensors(result.clips[0])["text"])
    assert torch.equal(prompts["text.0"], prompts["empty_text"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_a_clip_is_shown_beside_another(tmp_path, dtype):
    left, right, out = (str(tmp_path / name) for name in ("left", "right", "out.mp4"))
    orange = torch.tensor([3.0, 0.0, -1.0]).view(3, 1, 1, 1).repeat(1, 4, 16, 32).to(dtype)
    save_file({"video": orange}, left)
    save_file({"video": torch.ones(3, 1, 32, 32)}, right)
    assert np.array_equal(read_tensor(tmp_path / "left", "video"), orange.float())

    decode_video.main([left, "--beside", right, "--enlarge", "--out", out])
    frames = read_video(out).astype(int)
    assert frames.shape == (4, 256, 512, 3)
    for (y, x), colour in {(128, 128): (255, 128, 0), (8, 128): 0, (128, 384): 255}.items():
        assert abs(frames[:, y, x] - colour).max() <= 4


def test_latents_are_not_mistaken_for_pixels(tmp_path):
    save_file({"video": torch.zeros(16, 1, 4, 4)}, tmp_path / "latents")
    with pytest.raises(UsageError, match="--model must be"):
        decode_video.main([str(tmp_path / "latents"), "--out", str(tmp_path / "out.mp4")])


def test_an_encoder_that_lacks_a_tensor_is_refused(clips, prepare, wan, tmp_path):
    model = shutil.copytree(wan[0], tmp_path / "model")
    write_video(clips / "a.mp4", 5, fps=16)
    for part, name in (("text_encoder", "shared.weight"), ("vae", "encoder.conv_in.bias")):
        [file] = (model / part).glob("*.safetensors")
        stored = file.read_bytes()
        tensors = {key: value.clone() for key, value in load_file(file).items()}
        save_file({"another_name": tensors.pop(name)} | tensors, file, {"format": "pt"})
        with pytest.raises(UsageError, match=f"would be left random: {name}"):
            prepare(clips, "--model", model, "--size", "16x16")
        file.write_text("version https://git-lfs.github.com/spec/v1\n")
        with pytest.raises(UsageError, match="git lfs pull"):
            prepare(clips, "--model", model, "--size", "16x16")
        file.write_bytes(stored)


def test_a_variant_of_the_encoders_is_found(wan, tmp_path):
    wan[1].save_pretrained(tmp_path, variant="fp16")
    plain, variant = (open_encoder(str(folder), "cpu") for folder in (wan[0], tmp_path))
    frames = np.zeros((1, 16, 16, 3), np.uint8)
    assert np.array_equal(variant.encode_text("a cat"), plain.encode_text("a cat"))
    assert np.array_equal(variant.encode_video(frames), plain.encode_video(frames))


def test_a_vae_that_runs_out_of_memory_works_in_tiles(wan, monkeypatch):
    kind = type(wan[1].vae)
    encode = kind.encode

    def on_a_small_card(vae, video):
        if not vae.use_tiling:
            raise torch.OutOfMemoryError
        return encode(vae, video)

    frames = np.full((1, 32, 320, 3), 200, np.uint8)
    encoder = open_encoder(str(wan[0]), "cpu")
    whole = encoder.encode_video(frames)
    monkeypatch.setattr(kind, "encode", on_a_small_card)
    difference = encoder.encode_video(frames) - whole
    assert 0 < np.linalg.norm(difference) < 0.1 * np.linalg.norm(whole)


def test_the_cpu_encodes_and_decodes_beside_a_trainer_in_exclusive_mode(wan, tmp_path, monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    monkeypatch.setattr("torch.cuda.mem_get_info", refuse)
    for device in ("cpu", "cuda:0"):
        flags = ["--model", str(wan[0]), "--device", device]
        encode_prompts.main(["--out", str(tmp_path / device), *flags, "a cat"])
    assert (tmp_path / "cuda:0").read_bytes() == (tmp_path / "cpu").read_bytes()
    safetensors.numpy.save_file({"video": np.ones((16, 1, 2, 2), np.float32)}, tmp_path / "clip")
    decode_video.main([str(tmp_path / "clip"), f"--out={tmp_path}/a.mp4", "--memory-gib=8", *flags])
    assert read_video(tmp_path / "a.mp4").shape == (1, 16, 16, 3)
