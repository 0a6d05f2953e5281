"""Tuning MiniMax-H3 and LTX-2, checked against diffusers' models and pipelines."""

import copy
import math
import shutil
from statistics import NormalDist

import numpy as np
import pytest
import torch
from diffusers import (
    FlowMatchEulerDiscreteScheduler,
    LTX2ImageToVideoPipeline,
    LTX2Pipeline,
    MiniMaxH3Scheduler,
)
from diffusers.modular_pipelines.minimax_h3 import before_denoise, modular_blocks_minimax_h3
from dsv.v1.checkpoint_pb2 import CheckpointState
from PIL import Image
from safetensors.torch import load_file

import dsv
from dsv.errors import UsageError
from dsv.prepare.__main__ import main as prepare
from dsv.recipes import checkpoint, lora_file
from dsv.recipes.batch import Batch, Draws
from dsv.recipes.families.minimax_h3 import MiniMaxH3
from dsv.recipes.family import Family
from tests.support.ranks import run_ranks
from tests.support.recipe_runs import SPARSE, build_objective, joined, randomise, run_tool, train
from tests.support.tiny_audio_video import (
    TEXT_DIM,
    build_ltx_pipeline,
    h3_transformer,
    ltx_transformer,
)
from tests.support.videos import sliding_frames, write_film, write_video

TUNE = {"recipe": "tune", "steps": 100, "lora.rank": 4}


def shifted(draw, shift):
    return shift * draw / (1 + (shift - 1) * draw)


def tune_beside_plain_copy(transformer, keys, tmp_path):
    """Our objective with a random LoRA, and the plain diffusers model with that LoRA's file."""
    plain = copy.deepcopy(transformer)
    objective = build_objective(transformer, TUNE | keys, {}, (2, 4, 6))
    randomise(objective.student.weights(), seed=1)
    weights = {name: weight.detach() for name, weight in objective.student.weights().items()}
    lora_file.write(tmp_path / "lora", weights, CheckpointState(job=objective.spec))
    plain.load_lora_adapter(load_file(tmp_path / "lora"), adapter_name="plain")
    return objective, plain


def assert_same_loss_and_gradients(objective, losses, plain, expected, guidance=1):
    """A job reports a guided loss divided by the guidance's square, and trains on it whole."""
    for name, value in expected.items():
        assert guidance**2 * losses[name].item() == pytest.approx(value.item(), rel=1e-5), name
    ours = objective.student.weights()
    theirs = {name.replace(".plain.", "."): weight for name, weight in plain.named_parameters()}
    gradients = [
        torch.autograd.grad(sum(terms.values()), [weights[name] for name in ours])
        for terms, weights in ((losses, ours), (expected, theirs))
    ]
    for name, found, wanted in zip(ours, *gradients, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm(), name


def h3_batch(frames=2, heard=1.0, **flags):
    torch.manual_seed(1)
    latents = {"video": torch.randn(1, 4, frames, 4, 6), "audio": torch.randn(1, 2, 8, 4)}
    lengths = {"text": 5, "picture": 7, "picture_text": 5, "picture_blank": 1}
    inputs = {name: torch.randn(1, rows, TEXT_DIM) for name, rows in lengths.items()} | {
        "picture_tags": torch.tensor([[1.0, 1, 0, 0, 0, 0, 0]]),
        "first_frame": torch.randn(1, 4, 1, 4, 6),
        "audio_mask": torch.ones(1, 8) * torch.tensor(heard),
    }
    return Batch(latents, inputs, {"text": torch.randn(1, 1, TEXT_DIM)}, 24, number=3, **flags)


def h3_reference(model, batch, noise, draw, guidance, from_image):
    """The loss in the model's own terms: rows, time from noise to clean, and velocity to clean."""

    def rows(streams):
        video = before_denoise.patchify_video_latents(streams["video"], (1, 2, 2))
        return video, streams["audio"].flatten(0, 2)

    times = 1 - shifted(draw, 12), 1 - shifted(draw, 3)
    pairs = list(zip(rows(batch.latents), rows(noise), times, strict=True))
    video, audio = (time * clean + (1 - time) * noise for clean, noise, time in pairs)
    targets = [clean - noise for clean, noise, _ in pairs]
    inputs = batch.inputs
    texts, first_tags = (inputs["text"], batch.empty_caption["text"]), []
    if from_image:
        image = inputs["first_frame"]
        grain = torch.randn(image.shape, generator=torch.Generator().manual_seed(batch.number))
        image = before_denoise.patchify_video_latents(0.999 * image + 0.001 * grain, (1, 2, 2))
        video, first_tags = torch.cat([image, video]), inputs["picture_tags"][0].tolist()
        names = "picture_text", "picture_blank"
        texts = [torch.cat([inputs["picture"], inputs[name]], 1) for name in names]

    def predict(text):
        text_tags = torch.tensor(first_tags + [1] * (text.shape[1] - len(first_tags)))
        sizes = *batch.latents["video"].shape[2:], 8, (1, 2, 2), 2
        positions, tags, *indices, given, _ = (
            before_denoise.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
                text_tags, *sizes, 2, 0, ("first",) * from_image
            )
        )
        steps = before_denoise.MiniMaxH3SetTimestepsStep.build_row_timesteps(
            *indices[:2], given, 0, text.shape[1], *times, 0.999, 1
        )
        output = model(video[None], audio[None], text, *steps, tags, positions, *indices)
        return output.sample[0, given:], output.audio_sample[0]

    if draw >= 0.15:
        with torch.no_grad():
            targets = [
                b + guidance * (v - b) for b, v in zip(predict(texts[1]), targets, strict=True)
            ]
    errors = [(ours - target) ** 2 for ours, target in zip(predict(texts[0]), targets, strict=True)]
    heard = inputs["audio_mask"][0].repeat(2)[:, None]
    return {"video_loss": errors[0].mean(), "audio_loss": (heard * errors[1]).mean()}


@pytest.mark.parametrize(
    ("draw", "keys", "clip"),
    [
        (0.16, {}, {}),
        (0.14, {}, {}),
        (0.6, {}, {"from_image": True}),
        (0.6, {}, {"heard": 0.0}),
        (0.6, {}, {"frames": 1, "heard": 0.0, "from_image": True}),
        (0.9, {"training.distilled_guidance": 1}, {"heard": [0, 0, 0.5, 1, 1, 1, 1, 0]}),
        (0.4, {"training.audio_weight": 0.25, "training.offload_blocks": 1}, {}),
    ],
)
def test_h3_s_loss_and_gradients_equal_a_plain_reference(draw, keys, clip, tmp_path):
    batch = h3_batch(**clip)
    with joined():
        objective, plain = tune_beside_plain_copy(h3_transformer(), keys, tmp_path)
        losses = objective.loss(batch, Draws(0, quantile=draw))
    from_image = batch.from_image and clip.get("frames") != 1
    guidance = keys.get("training.distilled_guidance", 4)
    noise = Draws(0).noise_like(batch.latents)
    expected = h3_reference(plain, batch, noise, draw, guidance, from_image)
    expected["audio_loss"] = expected["audio_loss"] * keys.get("training.audio_weight", 1)
    assert (losses["audio_loss"] == 0) == (clip.get("heard") == 0)
    assert_same_loss_and_gradients(
        objective, losses, plain, expected, guidance if draw >= 0.15 else 1
    )


def test_h3_s_reported_loss_does_not_jump_where_guidance_begins():
    """The service would otherwise call a run diverged whose first step drew a low level."""
    batch = h3_batch()
    with joined():
        objective = build_objective(h3_transformer(), TUNE, {}, (2, 4, 6))
        below, above = (objective.loss(batch, Draws(0, quantile=draw)) for draw in (0.14, 0.16))
    for name, loss in below.items():
        assert above[name].item() == pytest.approx(loss.item(), rel=0.2)


def test_h3_s_tables_give_the_modulation_of_the_weights_that_they_replace():
    torch.manual_seed(0)
    model = h3_transformer().requires_grad_(False)
    # A trained embedding bends far more with the time than a random one does.
    model.time_embedder.linear_1.weight *= 100
    embedded = model.time_embedder(model.time_proj(torch.rand(200)))
    block = model.transformer_blocks[1].adaln_proj
    expected, before = torch.cat(block(embedded)), block.linear.weight.numel()
    MiniMaxH3(None, model.config, None).shrink_frozen(model)
    assert (torch.cat(block(embedded)) - expected).norm() < 1e-5 * expected.norm()
    assert block.linear[1].weight.numel() == before * 32 // 48


def test_h3_s_float32_layers_stay_so_in_bf16(h3):
    model = MiniMaxH3(None, {}, None).load(h3[0] / "transformer", torch.bfloat16)
    embedded = model.time_proj(torch.rand(3))
    with torch.autocast("cpu", torch.bfloat16):
        found = model.time_embedder(embedded)
    assert torch.equal(found, h3[1].transformer.time_embedder(embedded))


def test_an_offloaded_block_gives_the_same_sparse_gradients(recwarn):
    batch = h3_batch(frames=12)
    gradients = []
    for offloaded in (0, 2):
        torch.manual_seed(0)
        keys = TUNE | SPARSE | {"training.offload_blocks": offloaded}
        with joined():
            objective = build_objective(h3_transformer(), keys, {}, (12, 4, 6))
            randomise(weights := objective.student.weights(), seed=1)
            attention = dsv.get_sparse_attention(objective.student.transformer)
            for _ in range(2):
                loss = sum(objective.loss(batch, Draws(0, quantile=0.5)).values())
                found = torch.autograd.grad(loss, list(weights.values()))
                gradients.append(torch.cat([gradient.flatten() for gradient in found]))
                attention.step()
    dense, sparse, _, offloaded = gradients
    assert (offloaded - sparse).norm() < 1e-3 * (sparse - dense).norm()
    assert not [warning for warning in recwarn if "second time" in str(warning.message)]


@pytest.mark.parametrize("version", ["2.0", "2.3", "2.5"])
@pytest.mark.parametrize(("from_image", "heard"), [(False, 1), (True, 1), (False, 0)])
def test_ltx_s_loss_and_gradients_equal_a_plain_reference(version, from_image, heard, tmp_path):
    torch.manual_seed(1)
    clean = {"video": torch.randn(1, 4, 3, 4, 6), "audio": torch.randn(1, 1, 26, 32)}
    inputs = {
        "text": torch.randn(1, 6, TEXT_DIM if version == "2.0" else 64),
        "audio_text": torch.randn(1, 6, 16),
        "audio_mask": torch.full((1, 26), float(heard)),
        "fps": torch.tensor([[16.0]]),
    }
    with joined():
        objective, plain = tune_beside_plain_copy(ltx_transformer(version), {}, tmp_path)
        losses = objective.loss(Batch(clean, inputs, {}, 24, from_image), Draws(0, quantile=0.3))

    # The makers add a number that is linear in the 72 tokens to a normal logit.
    logit = NormalDist().inv_cdf(0.3) + 0.95 + 1.1 * (72 - 1024) / 3072
    sigma, noise = 1 / (1 + math.exp(-logit)), Draws(0).noise_like(clean)
    video, video_noise = (LTX2Pipeline._pack_latents(each["video"]) for each in (clean, noise))
    audio, audio_noise = clean["audio"][0], noise["audio"][0]
    is_target = torch.arange(72) >= 24 * from_image
    sigmas = sigma * is_target[None]
    found_video, found_audio = plain(
        video + sigmas[..., None] * (video_noise - video),
        audio + sigma * (audio_noise - audio),
        inputs["text"],
        inputs["audio_text"],
        timestep=1000 * sigmas,
        audio_timestep=torch.full((1, 26), 1000 * sigma),
        sigma=torch.tensor([1000 * sigma]),
        video_coords=plain.rope.prepare_video_coords(1, 3, 4, 6, "cpu", fps=16),
        audio_coords=plain.audio_rope.prepare_audio_coords(1, 26, "cpu"),
        use_cross_timestep=True,
        return_dict=False,
    )
    expected = {
        "video_loss": ((found_video - (video_noise - video))[:, is_target] ** 2).mean(),
        "audio_loss": heard * ((found_audio - (audio_noise - audio)) ** 2).mean(),
    }
    assert_same_loss_and_gradients(objective, losses, plain, expected)


def prepared_job(folder, model, frames, *flags):
    """Two clips with sound and captions of different lengths, a silent clip and a still."""
    (clips := folder / "clips").mkdir()
    samples = np.random.default_rng(0).uniform(-0.5, 0.5, (2, 48000))
    for index in range(2):
        pixels, times = sliding_frames(frames, seed=index), np.arange(frames) / 24
        write_film(clips / f"{index}.mkv", pixels, times, samples)
        (clips / f"{index}.txt").write_text("A cat purrs." * (index + 1))
    write_video(clips / "silent.mp4", sliding_frames(frames, seed=2), 24)
    Image.fromarray(sliding_frames(1, seed=3)[0]).save(clips / "still.png")
    flags = "--model", str(model), "--frames", str(frames), "--validation", "0", *flags
    assert prepare([str(clips), "--out", str(folder / "data"), *flags]) == 0
    keys = {"data": str(folder / "data"), "model.pretrained": str(model), "steps": 3}
    return TUNE | keys | {"optimizer.learning_rate": 1e-2, "lora.alpha": 8}


@pytest.fixture(scope="module")
def h3_job(h3, tmp_path_factory):
    folder = tmp_path_factory.mktemp("h3-job")
    return prepared_job(folder, h3[0], 22, "--size", "96x96", "--first-frames")


@pytest.fixture(scope="module")
def ltx_job(ltx_2_3, tmp_path_factory):
    return prepared_job(tmp_path_factory.mktemp("ltx-job"), ltx_2_3[0], 17, "--size", "160x160")


def sample_and_export(job, tmp_path, from_image, *flags):
    train(tmp_path / "run", job | {"training.image_share": 0.5})
    return sample_run(tmp_path, from_image, *flags)


def sample_run(tmp_path, from_image, *flags):
    """Returns the latents of `dsv sample`, their noise, and the image that it was given."""
    run, image = tmp_path / "run", Image.fromarray(sliding_frames(1, seed=9)[0])
    image.save(tmp_path / "first.png")
    flags = (
        *flags,
        "--prompt=a bird",
        "--size=64x64",
        *[f"--image={tmp_path}/first.png"] * from_image,
    )
    run_tool("sample", run, "--out", tmp_path / "ours.safetensors", *flags)
    run_tool("export", run, "--out", tmp_path / "lora.safetensors")
    stored = load_file(tmp_path / "ours.safetensors")
    ours = {name: stored[name][None] for name in ("video", "audio")}
    return ours, Draws(("sample", 0)).noise_like(ours), image


def assert_lora_makes_it_ours(ours, generate, pipeline, tmp_path):
    untuned = generate()
    pipeline.load_lora_weights(tmp_path / "lora.safetensors")
    try:
        tuned = generate()
    finally:
        pipeline.unload_lora_weights()
    for name, latents in ours.items():
        assert (latents - tuned[name]).norm() < 0.02 * (latents - untuned[name]).norm(), name


def distil_and_export(job, tmp_path, monkeypatch, scheduler_class, *flags):
    """As `sample_and_export`, and it leaves the student's schedulers in tmp_path / "export".

    The fresh noise between steps is made a constant, which has no layout to be matched.
    """
    keys = {"recipe": "distill", "distill.critic_updates": 1, "distill.student_steps": 3}
    last = train(tmp_path / "run", job | keys | SPARSE | {"training.image_share": 0.5})[-1]
    assert last["stage"] == "sparse"
    add_noise = Family.add_noise

    def add_constant(family, clean, noise, level):
        return add_noise(family, clean, {n: torch.full_like(noise[n], 0.5) for n in noise}, level)

    monkeypatch.setattr(Family, "add_noise", add_constant)
    constant = lambda shape, **_: torch.full(shape, 0.5)  # noqa: E731
    monkeypatch.setattr(f"{scheduler_class.__module__}.randn_tensor", constant)
    run_tool("export", tmp_path / "run", "--out", tmp_path / "export")
    return sample_run(tmp_path, False, *flags)


@pytest.mark.parametrize("case", ["from text", "from an image", "distilled"])
def test_diffusers_loads_an_h3_lora_and_gives_our_output(h3, h3_job, case, tmp_path, monkeypatch):
    from_image, schedulers = case == "from an image", {}
    if case == "distilled":
        kind = MiniMaxH3Scheduler
        ours, noise, image = distil_and_export(h3_job, tmp_path, monkeypatch, kind, "--frames=124")
        for name in ("scheduler", "audio_scheduler"):
            schedulers[name] = kind.from_pretrained(tmp_path / "export" / name)
    else:
        flags = "--frames=124", "--steps=3"
        ours, noise, image = sample_and_export(h3_job, tmp_path, from_image, *flags)
    blocks = modular_blocks_minimax_h3.MiniMaxH3Blocks()
    del blocks.sub_blocks["decode"]
    pipeline = blocks.init_pipeline()
    names = set(pipeline.pretrained_component_names) - {"transformer_ref"}
    pipeline.update_components(**{name: getattr(h3[1], name) for name in names} | schedulers)

    def generate():
        state = pipeline(
            prompt="a bird",
            **({"image": image} if from_image else {}),
            **{"height": 64, "width": 64, "num_frames": 124},
            num_inference_steps=4,  # It counts the level 0 as a step.
            latents=noise["video"].clone(),
            audio_latents=noise["audio"][0].transpose(1, 2).clone(),
            generator=torch.Generator().manual_seed(0),
        )
        return {"video": state.latents, "audio": state.audio_latents.transpose(1, 2)[None]}

    assert_lora_makes_it_ours(ours, generate, pipeline, tmp_path)


@pytest.mark.parametrize("case", ["from text", "from an image", "distilled"])
def test_diffusers_loads_an_ltx_lora_and_gives_our_output(
    ltx_2_3, ltx_job, case, tmp_path, monkeypatch
):
    from_image, components, guidance = case == "from an image", dict(ltx_2_3[1].components), {}
    if case == "distilled":
        kind = FlowMatchEulerDiscreteScheduler
        ours, noise, image = distil_and_export(ltx_job, tmp_path, monkeypatch, kind)
        components["scheduler"] = kind.from_pretrained(tmp_path / "export/scheduler")
        guidance = {"guidance_scale": 1, "audio_guidance_scale": 1}
    else:
        flags = "--negative-prompt=a cat", "--steps=3"
        ours, noise, image = sample_and_export(ltx_job, tmp_path, from_image, *flags)
    kind = LTX2ImageToVideoPipeline if from_image else LTX2Pipeline
    pipeline = kind(**components)
    vae = pipeline.vae

    def generate():
        noises = [noise["video"], pipeline._unpack_audio_latents(noise["audio"][0], 18, 16)]
        monkeypatch.setattr(f"{kind.__module__}.randn_tensor", lambda *_, **__: noises.pop(0))
        output = pipeline(
            **({"image": image} if from_image else {}),
            **{"prompt": "a bird", "negative_prompt": "a cat", "num_inference_steps": 3},
            **{"height": 64, "width": 64, "num_frames": 17, "output_type": "latent"},
            **{"stg_scale": 0, "modality_scale": 1, "guidance_rescale": 0},
            **{"audio_stg_scale": 0, "audio_modality_scale": 1, "audio_guidance_rescale": 0},
            **guidance,
        )
        return {
            "video": pipeline._normalize_latents(output.frames, vae.latents_mean, vae.latents_std),
            "audio": pipeline._normalize_audio_latents(
                pipeline._pack_audio_latents(output.audio),
                pipeline.audio_vae.latents_mean,
                pipeline.audio_vae.latents_std,
            )[None],
        }

    assert_lora_makes_it_ours(ours, generate, pipeline, tmp_path)


def test_ltx_2_5_s_full_transformer_is_tuned_and_not_its_distilled_one(ltx_2_3, ltx_job, tmp_path):
    model = shutil.copytree(ltx_2_3[0], tmp_path / "model")
    FlowMatchEulerDiscreteScheduler().save_pretrained(model / "scheduler")
    keys = ltx_job | {"steps": 1}
    with pytest.raises(UsageError, match="is distilled to a few steps"):
        train(tmp_path / "refused", keys | {"model.pretrained": str(model)})

    (model / "transformer").rename(model / "transformer_full")
    ltx_transformer("2.3").save_pretrained(model / "transformer")
    [plain], [full], [distilled] = (
        train(tmp_path / str(index), keys | {"model.pretrained": str(folder)})
        for index, folder in enumerate([ltx_2_3[0], model, model / "transformer"])
    )
    assert plain["loss"] == full["loss"] != distilled["loss"]


@pytest.mark.parametrize(
    "keys",
    [
        {"recipe": "distill", "distill.critic_updates": 1, "distill.student_steps": 2},
        {"lora.rank": 0, "training.precision": "bf16", "optimizer.learning_rate": 1e-4},
    ],
)
def test_both_models_can_be_distilled_or_tuned_whole(h3_job, ltx_job, keys, tmp_path):
    # The default rule chooses the density here, from gradient checks.
    sparse = {"sparsity.max_dense_steps": 1, "sparsity.dense_above": 1, "sparsity.group_size": 32}
    for name, job in (("h3", h3_job), ("ltx", ltx_job)):
        lines = train(tmp_path / name, job | sparse | keys | {"training.image_share": 0.5})
        assert all(0 < line["gradient_norm"] < math.inf for line in lines[1:])
        assert lines[1]["stage"] == "sparse"


EXACT = SPARSE | {"training.precision": "fp64", "training.image_share": 0.5}
EXACT |= {
    "optimizer.epsilon": 1e-4
}  # AdamW would otherwise blow up the rounding in tiny gradients.
# This range puts H3's draws on both sides of the level from which it needs a blank pass.
EXACT |= {"training.max_timestep": 0.85}


def two_rank_cases(jobs):
    return {
        f"{model}-{clips}": job | EXACT | {"training.batch_size": clips}
        for model, job in jobs.items()
        for clips in (1, 2)
    }


def begin_runs(folder, jobs):
    for name, keys in two_rank_cases(jobs).items():
        train(folder / name, keys, until=2)
    # FSDP must also take H3's mixture of bf16 and fp32 weights.
    train(folder / "bf16", jobs["h3"] | {"training.precision": "bf16", "steps": 1})


def test_two_ranks_equal_one_across_a_resume(h3_job, ltx_job, tmp_path):
    jobs = {"h3": h3_job, "ltx": ltx_job}
    run_ranks(2, begin_runs, tmp_path / "two", jobs)
    for name, keys in two_rank_cases(jobs).items():
        runs = tmp_path / "two" / name, tmp_path / "one" / name
        resumed, unbroken = (train(run, keys) for run in runs)
        assert [line["stage"] for line in resumed] == ["dense", "sparse", "sparse"]
        for ours, theirs in zip(resumed, unbroken, strict=True):
            assert ours["metrics"] == pytest.approx(theirs["metrics"], rel=1e-5), name
        weights = [checkpoint.read_student(run / "checkpoint") for run in runs]
        torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


def test_data_and_keys_that_do_not_suit_the_model_are_refused(
    h3, h3_job, ltx_job, wan_job, tmp_path
):
    from_text = prepared_job(tmp_path, h3[0], 5, "--size", "32x32")
    build_ltx_pipeline(later := tmp_path / "ltx-2.5", "2.5")
    for keys, message in [
        (from_text | {"training.image_share": 0.5}, "repeat its `dsv prepare` with --first-frames"),
        (h3_job | {"samples.guidance": 3}, "allowed: 1, since MiniMax-H3's weights"),
        (h3_job | {"samples.negative_prompt": "blur"}, "a negative prompt is given; allowed: none"),
        (h3_job | {"samples.at_start": True, "samples.frames": 121}, "allowed: 1, 5, 22, 39"),
        (h3_job | {"data": wan_job["data"]}, "not encoded for MiniMax-H3"),
        (ltx_job | {"data": h3_job["data"]}, "not encoded for this version of LTX-2"),
        (ltx_job | {"model.pretrained": str(later)}, "not encoded for this version of LTX-2"),
        (ltx_job | {"model.pretrained": f"{later}/transformer"}, "not encoded for this version"),
        (ltx_job | {"training.distilled_guidance": 4}, "this model cannot honour it"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(tmp_path / "run", keys)


def test_sampling_h3_with_guidance_is_refused(h3_job, tmp_path):
    train(tmp_path, h3_job | {"steps": 1})
    with pytest.raises(UsageError, match="the guidance is 3; allowed: 1"):
        run_tool("sample", tmp_path, "--out", tmp_path / "clip.mp4", "--guidance=3")
