"""Whole runs of the recipes' loop: ranks, resuming, memory, data and exports."""

import json
import re
import shutil
import sys
import types
from collections import Counter
from pathlib import Path

import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline, WanTransformer3DModel
from safetensors import safe_open
from safetensors.torch import load_file

from dsv import decode_video
from dsv.errors import DeviceMemoryError, UsageError
from dsv.prepare.__main__ import main as prepare
from dsv.recipes import checkpoint, loop, objective, settings
from dsv.recipes.batch import Draws
from dsv.recipes.data import JobData
from tests.support.programs import ROOT, read_metrics
from tests.support.ranks import run_ranks
from tests.support.recipe_runs import SPARSE, build_objective, run_tool, train
from tests.support.tiny_models import tiny_pipeline, tiny_transformer
from tests.support.videos import read_video, sliding_frames, write_video

DISTILL = {"recipe": "distill", "distill.critic_updates": 1, "distill.student_steps": 3}
DISTILL_TERMS = ("student_loss", "critic_loss")
LORA = {"lora.rank": 4, "lora.alpha": 8}
EXACT = SPARSE | {"training.precision": "fp64", "steps": 3, "training.ema_decay": 0.5}
# AdamW would otherwise blow up the rounding in gradients that are nearly zero.
EXACT |= {"optimizer.epsilon": 1e-4}
CASES = {
    "two clips at once": DISTILL | LORA | {"training.batch_size": 2},
    "an odd clip held out": LORA
    | {"recipe": "tune", "training.batch_size": 2, "validation.every_steps": 3},
    "one clip split": {"recipe": "tune", "validation.every_steps": 2, "validation.max_clips": 1},
    "every weight": DISTILL | {"training.batch_size": 2, "distill.student_steps": 1},
}


def student(run):
    weights = checkpoint.read_student(run / "checkpoint")
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def train_cases(folder, job):
    plan_with_less_room_on_rank_one()
    for name, keys in CASES.items():
        train(folder / name, job | EXACT | keys, until=2)


@pytest.fixture(scope="module")
def begun_on_two_ranks(wan_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two")
    run_ranks(2, train_cases, folder, wan_job)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_equal_one_across_a_resume(case, wan_job, begun_on_two_ranks, tmp_path):
    keys = wan_job | EXACT | CASES[case]
    unbroken, resumed = train(tmp_path, keys), train(begun_on_two_ranks / case, keys)

    assert [line["stage"] for line in resumed] == ["dense", "sparse", "sparse"]
    assert ("validation_loss" in resumed[-1]) == ("validation.every_steps" in CASES[case])
    for ours, theirs in zip(resumed, unbroken, strict=True):
        for name in (
            "loss",
            "gradient_norm",
            "metrics",
            "initial_validation_loss",
            "validation_loss",
        ):
            assert ours.get(name, 0) == pytest.approx(theirs.get(name, 0), rel=1e-6), name
    assert (student(begun_on_two_ranks / case) - student(tmp_path)).abs().max() < 1e-5


def test_a_job_that_does_not_fit_offloads_blocks_or_says_what_would_fit(
    wan_job, tmp_path, monkeypatch
):
    plans, place = [], loop.place
    monkeypatch.setattr(loop, "place", lambda *a, **k: plans.append(place(*a, **k)) or plans[-1])
    tiny_transformer("wan-t2v", num_layers=7).save_pretrained(tmp_path / "deep")
    keys = wan_job | LORA | {"recipe": "tune", "steps": 2, "training.precision": "bf16"}
    keys["model.pretrained"] = str(tmp_path / "deep")
    roomy = train(tmp_path / "roomy", keys)
    limit = plans[0].peak_bytes - 1
    tight = train(tmp_path / "tight", keys | {"training.memory_limit_gib": limit / 2**30})
    assert [(plan.streamed_blocks, plan.offloaded_blocks) for plan in plans] == [(0, 0), (0, 1)]
    assert [line["loss"] for line in tight] == [line["loss"] for line in roomy]

    tighter = train(tmp_path / "tighter", keys | {"training.memory_limit_gib": 0.8 * limit / 2**30})
    assert plans[2].streamed_blocks > 0
    assert [line["loss"] for line in tighter] == [line["loss"] for line in roomy]

    with pytest.raises(UsageError, match=r"would fit with clips of at most \d+ tokens, or with"):
        train(tmp_path / "none", keys | {"training.memory_limit_gib": 0.6 * limit / 2**30})
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(10**12))
    with pytest.raises(UsageError, match="GiB in host memory, and this machine has"):
        train(tmp_path / "none", keys | {"training.memory_limit_gib": limit / 2**30})


def plan_with_less_room_on_rank_one():
    keys = {"recipe": "tune", "lora.rank": 4}
    keys["training.memory_limit_gib"] = 1e-9 if torch.distributed.get_rank() else 100
    with pytest.raises(UsageError, match="and has 1e-09 GiB"):
        build_objective(tiny_transformer("wan-t2v"), keys, {}, (3, 8, 8))


@pytest.fixture(scope="module")
def lora_run(wan_job, tmp_path_factory):
    run = tmp_path_factory.mktemp("lora")
    train(run, wan_job | LORA | {"recipe": "tune", "steps": 2})
    return run


def generate_with_diffusers(pipeline, shape, **options):
    """With the noise of `dsv sample`, which seeds a generator for each draw."""
    draws = Draws(("sample", 0))
    noises = [draws.noise_like({"video": torch.zeros(1, *shape)})["video"] for _ in range(4)]
    with pytest.MonkeyPatch.context() as patch:
        scheduler = "diffusers.schedulers.scheduling_flow_match_euler_discrete"
        patch.setattr(f"{scheduler}.randn_tensor", lambda *_, **__: noises.pop(0))
        sizes = {"height": 128, "width": 128, "num_frames": 9, "output_type": "latent"}
        return pipeline("a bird", latents=noises.pop(0), **sizes, **options).frames[0]


@pytest.mark.parametrize("merged", [False, True])
def test_diffusers_loads_a_tuned_model_and_gives_our_output(merged, wan_job, lora_run, tmp_path):
    flags = ["--prompt=a bird", "--negative-prompt=a cat", "--steps=2", "--guidance=2", "--shift=1"]
    run_tool("sample", lora_run, "--out", tmp_path / "ours.safetensors", *flags)
    run_tool("export", lora_run, "--out", tmp_path / "export", *["--merge-lora"] * merged)
    ours = load_file(tmp_path / "ours.safetensors")["video"]

    # These settings make diffusers take the levels 1 and 0.5.
    scheduler = FlowMatchEulerDiscreteScheduler(shift_terminal=0.5)
    pipeline = WanPipeline.from_pretrained(wan_job["model.pretrained"], scheduler=scheduler)
    options = {"negative_prompt": "a cat", "num_inference_steps": 2, "guidance_scale": 2}
    untuned = generate_with_diffusers(pipeline, ours.shape, **options)
    if merged:
        pipeline.transformer = WanTransformer3DModel.from_pretrained(tmp_path / "export")
    else:
        pipeline.load_lora_weights(tmp_path / "export")
    theirs = generate_with_diffusers(pipeline, ours.shape, **options)
    assert (ours - theirs).norm() < 0.01 * (ours - untuned).norm()


@pytest.mark.parametrize("lora", [LORA, {}])
def test_diffusers_runs_a_student_with_the_exported_scheduler(lora, wan_job, tmp_path):
    train(tmp_path, wan_job | DISTILL | lora | {"steps": 2})
    run_tool("sample", tmp_path, "--out", tmp_path / "ours.safetensors", "--prompt=a bird")
    run_tool("export", tmp_path, "--out", export := tmp_path / "export")
    ours = load_file(tmp_path / "ours.safetensors")["video"]
    if lora:
        assert (
            safe_open(export / "pytorch_lora_weights.safetensors", "pt").metadata()["student_steps"]
            == "3"
        )

    scheduler = FlowMatchEulerDiscreteScheduler.from_pretrained(export / "scheduler")
    pipeline = WanPipeline.from_pretrained(wan_job["model.pretrained"], scheduler=scheduler)
    options = {"num_inference_steps": 3, "guidance_scale": 1}
    untrained = generate_with_diffusers(pipeline, ours.shape, **options)
    if lora:
        pipeline.load_lora_weights(export)
    else:
        pipeline.transformer = WanTransformer3DModel.from_pretrained(export)
    theirs = generate_with_diffusers(pipeline, ours.shape, **options)
    assert (ours - theirs).norm() < 0.01 * (ours - untrained).norm()
    with pytest.raises(UsageError, match="--steps is given, but a distilled model"):
        run_tool("sample", tmp_path, "--out", tmp_path / "more.mp4", "--steps=8")


def test_the_manuals_own_objective_trains(wan_job, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(wan_job["data"])
    Path("wan").symlink_to(wan_job["model.pretrained"])
    monkeypatch.setitem(sys.modules, "script", script := types.ModuleType("script"))
    monkeypatch.setattr(objective, "OBJECTIVES", dict(objective.OBJECTIVES))
    code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.DOTALL)[-1]
    try:
        exec(code.replace("steps=2000", "steps=1"), vars(script))
    finally:
        torch.distributed.destroy_process_group()
    (plain,) = train(tmp_path / "plain", wan_job | {"recipe": "tune", "lora.rank": 32, "steps": 1})
    assert read_metrics("run")[0]["loss"] == pytest.approx(plain["loss"] / 2)


def test_a_student_starts_from_another_runs_weights(wan_job, lora_run, tmp_path):
    keys = {"steps": 1, "distill.student": str(lora_run / "checkpoint")}
    train(tmp_path, wan_job | DISTILL | LORA | keys | {"optimizer.learning_rate": 1e-30})
    assert torch.equal(student(tmp_path), student(lora_run))
    with pytest.raises(UsageError, match=r"lora\.alpha is 4\.0; allowed: that of distill\.student"):
        train(tmp_path / "other", wan_job | DISTILL | keys | {"lora.rank": 4})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora.rank": 8}, "lora.rank is '8'; allowed: '4'"),
        ({"lora.layers": ["ffn"]}, "lora.layers has 'ffn'; allowed for this model: self_attention"),
        ({"training.audio_weight": 2}, "training.audio_weight is 2.0, but this model cannot"),
        ({"training.image_share": 0.5}, "training.image_share is 0.5, but this model cannot"),
        ({"samples.images": ["cat.png"]}, "this Wan generates from text alone"),
        ({"training.logit_mean": 1}, "training.logit_mean is given, but the noise levels are"),
        ({"training.stream_blocks": 3}, "training.stream_blocks is 3; allowed: at most the 2"),
        ({"samples.at_start": True, "samples.frames": 8}, "frames is 8; allowed: 1, 5, 9"),
        ({"samples.at_start": True, "samples.last_images": ["a.png"]}, "without a first one"),
        ({"model.pretrained": "other"}, "not those that the earlier run trained on"),
        ({"model.pretrained": "image"}, "images: False, but the model takes .* images: True"),
    ],
)
def test_what_a_run_cannot_honour_is_refused_by_name(
    keys, message, wan_job, lora_run, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    tiny_transformer("wan-t2v", seed=1).save_pretrained("other")
    tiny_transformer("wan-i2v").save_pretrained("image")
    shutil.copytree(lora_run, "run", symlinks=True)
    with pytest.raises(UsageError, match=message):
        train(Path("run"), wan_job | LORA | {"recipe": "tune", "steps": 3} | keys)


def test_a_damaged_checkpoint_is_named_and_no_file_is_replaced(lora_run, tmp_path):
    shutil.copytree(lora_run, run := tmp_path / "run", symlinks=True)
    (tmp_path / "holiday.mp4").write_bytes(b"precious")
    with pytest.raises(UsageError, match="is not an earlier sample"):
        run_tool("sample", run, "--out", tmp_path / "holiday.mp4")
    run_tool("sample", run, "--out", video := tmp_path / "cat.safetensors")
    earlier = video.read_bytes()
    run_tool("sample", run, "--out", video, "--seed", 5)
    assert video.with_name("cat.1.safetensors").read_bytes() == earlier != video.read_bytes()
    with pytest.raises(UsageError, match="which exists"):
        run_tool("export", run, "--out", tmp_path)
    (shard,) = (run / "checkpoint/tensors").iterdir()
    shard.write_bytes(shard.read_bytes()[:-4] + b"oops")
    with pytest.raises(UsageError, match=r"cannot be read: tensors/.* is missing or has changed"):
        run_tool("export", run, "--out", tmp_path / "export")
    assert not list(tmp_path.glob("export*"))
    assert (tmp_path / "holiday.mp4").read_bytes() == b"precious"


def test_sample_and_export_take_the_options_that_they_take_for_other_runs(
    lora_run, tmp_path, capsys
):
    flags = ["--steps=1", "--size=32x128", "--frames=1", "--sampler=euler"]
    run_tool("sample", lora_run, "--out", tmp_path / "both.mp4", "--beside", *flags)
    assert read_video(tmp_path / "both.mp4").shape == (9, 256, 2 * (32 + 128), 3)
    with pytest.raises(UsageError, match="--device is cuda:99; allowed here: cpu"):
        run_tool("sample", lora_run, "--out", tmp_path / "a.mp4", "--device=cuda:99")

    flags = ["--merge-lora", "--format=diffusers", "--max-file-size=100KiB"]
    run_tool("export", lora_run, "--out", tmp_path / "merged", *flags)
    assert len(list(tmp_path.glob("merged/diffusion_pytorch_model-*.safetensors"))) > 1
    with pytest.raises(UsageError, match="merged are not those that the LoRA was trained on"):
        run_tool(
            "export", lora_run, "--out", tmp_path / "b", *flags, "--pretrained", tmp_path / "merged"
        )
    for tool in ("sample", "export"):
        with pytest.raises(SystemExit):
            run_tool(tool, lora_run, "--out=s3://bucket/cat.safetensors")
        assert "allowed: a path, not a URL" in capsys.readouterr().err


@pytest.mark.parametrize("failure", [DeviceMemoryError, UsageError])
def test_a_sample_that_cannot_be_decoded_does_not_end_the_run(
    failure, wan_job, tmp_path, monkeypatch, recwarn
):
    decode, failures = decode_video.decode, [failure("it failed")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return decode(*arguments)

    monkeypatch.setattr(decode_video, "decode", fail_once)
    keys = {"recipe": "tune", "steps": 2, "samples.every_steps": 1, "samples.size": "16x16"}
    assert len(train(tmp_path, wan_job | LORA | keys | {"samples.denoising_steps": 1})) == 2
    # A lack of GPU memory loses no sample, since the CPU then decodes.
    is_lost = failure is UsageError
    assert len(list(tmp_path.glob("attempts/1/samples/*.mp4"))) == 2 - is_lost
    assert is_lost == any("step 1 was not decoded: it failed" in str(w.message) for w in recwarn)


def test_a_wan_that_takes_two_frames_is_tuned_and_its_lora_has_the_makers_names(tmp_path):
    (pipeline := tiny_pipeline("wan-flf")).save_pretrained(model := tmp_path / "wan")
    write_video(tmp_path / "clips/a.mp4", sliding_frames(5), 16)
    flags = ["--model", str(model), "--frames", "5", "--size", "32x32"]
    assert prepare([str(tmp_path / "clips"), "--out", str(tmp_path / "data"), *flags]) == 0
    keys = {"recipe": "tune", "steps": 1, "data": str(tmp_path / "data"), "lora.rank": 4}
    train(run := tmp_path / "run", keys | {"model.pretrained": str(model)})

    stored = load_file(run / "checkpoint/pytorch_lora_weights.safetensors")
    layers = {f"{kind}_attn.{name}" for kind in ("self", "cross") for name in "qkvo"}
    layers |= {"cross_attn.k_img", "cross_attn.v_img", "ffn.0", "ffn.2"}
    pattern = r"diffusion_model\.blocks\.\d\.(.*)\.lora_[AB]\.weight"
    assert {re.fullmatch(pattern, name)[1] for name in stored} == layers
    pipeline.load_lora_weights(stored, adapter_name="a")
    named = pipeline.transformer.named_parameters()
    loaded = {name.replace(".a.", "."): weight for name, weight in named if ".lora_" in name}
    torch.testing.assert_close(loaded, checkpoint.read_student(run / "checkpoint"), rtol=0, atol=0)


def test_a_run_is_sampled_after_it_and_its_model_have_moved(wan_job, tmp_path):
    run, model = tmp_path / "old/run", tmp_path / "old/wan"
    shutil.copytree(wan_job["data"], run / "data")
    shutil.copytree(wan_job["model.pretrained"], model)
    paths = {"output": str(run), "data": str(run / "data"), "model.pretrained": str(model)}
    train(run, wan_job | LORA | paths | {"recipe": "tune", "steps": 1})
    new = (tmp_path / "old").rename(tmp_path / "new")

    flags = ["--out", tmp_path / "a.mp4", "--beside", "--steps=1", "--size=16x16"]
    with pytest.raises(UsageError, match="old/wan is missing; name its folder with --model"):
        run_tool("sample", new / "run", *flags)
    run_tool("sample", new / "run", *flags, "--model", new / "wan")
    assert read_video(tmp_path / "a.mp4").shape[2] == 2 * (16 + 128)


def test_a_resumed_run_notices_other_clips_in_a_folder_that_has_moved(wan_job, tmp_path):
    data = shutil.copytree(wan_job["data"], tmp_path / "data")
    keys = wan_job | LORA | {"recipe": "tune", "steps": 3}
    train(tmp_path / "run", keys | {"data": str(data)}, until=1)
    data = data.rename(tmp_path / "moved")
    train(tmp_path / "run", keys | {"data": str(data)}, until=2)

    shutil.rmtree(data)
    other = prepare_pixels(tmp_path, [1])
    with pytest.raises(UsageError, match="no longer has the clips that this run began with"):
        train(tmp_path / "run", keys | {"data": other})


def prepare_pixels(folder, seeds):
    for seed in seeds:
        write_video(folder / f"clips/{seed}.mp4", sliding_frames(4, seed=seed), 16)
        (folder / f"clips/{seed}.txt").write_text(f"take {seed}")
    flags = ["--frames", "4", "--size", "16x16", "--validation", "0"]
    assert prepare([str(folder / "clips"), "--out", str(folder / "data"), *flags]) == 0
    return str(folder / "data")


@pytest.mark.parametrize(
    ("first", "second", "counts"),
    [({}, {"repeats": 3}, [4, 4, 4, 12, 12]), ({"weight": 1}, {"weight": 2}, [4, 4, 4, 12, 12])],
)
def test_datasets_are_mixed_by_repeats_or_by_weight(first, second, counts, tmp_path):
    datasets = [
        {"data": prepare_pixels(tmp_path / "a", [1, 2, 3])} | first,
        {"data": prepare_pixels(tmp_path / "b", [4, 5])} | second,
    ]
    data = JobData(settings.job_spec({"datasets": datasets}), {})
    drawn = [data.training_clip(number)["video"].sum().item() for number in range(36)]
    assert sorted(Counter(drawn).values()) == counts
    assert len(set(drawn[:9])) == 5


@pytest.mark.parametrize("edited", [False, True])
def test_a_resumed_run_keeps_its_clips_when_the_folder_gains_others(edited, tmp_path):
    folder = prepare_pixels(tmp_path, [1, 2])
    if edited:
        manifest = Path(folder, "manifest.json")
        manifest.write_text(json.dumps(json.loads(manifest.read_text())))
    spec = settings.job_spec({"data": folder})
    before = JobData(spec, {})
    clips = [before.training_clip(number)["video"] for number in range(6)]
    prepare_pixels(tmp_path, [3, 4])
    after = JobData(spec, {folder: before.summary().fingerprint})
    assert all(torch.equal(after.training_clip(n)["video"], clip) for n, clip in enumerate(clips))
    assert JobData(spec, {}).folders[0].draws == 4


@pytest.mark.gpu
def test_on_a_gpu_a_student_trains_alike_with_streamed_blocks_and_is_sampled(wan_job, tmp_path):
    tiny_transformer("wan-t2v", attention_head_dim=128).save_pretrained(tmp_path / "wide")
    keys = wan_job | DISTILL | LORA | SPARSE | {"model.pretrained": str(tmp_path / "wide")}
    keys |= {"steps": 3, "scheduling.device": "gpu", "training.compile": False}
    keys |= {"sparsity.group_size": 128, "sparsity.check_every_steps": 1}
    keys |= {"optimizer.learning_rate": 1e-4, "validation.every_steps": 3, "samples.every_steps": 3}
    resident = train(tmp_path / "resident", keys)
    train(tmp_path / "streamed", keys | {"training.stream_blocks": 2}, until=2)
    streamed = train(tmp_path / "streamed", keys | {"training.stream_blocks": 1})
    for ours, theirs in zip(streamed, resident, strict=True):
        sums = [sum(line["metrics"][name] for name in DISTILL_TERMS) for line in (ours, theirs)]
        assert sums[0] == pytest.approx(sums[1], rel=0.01)
    assert "cosine" in streamed[-1]["gradient_check"]
    run_tool("sample", tmp_path / "streamed", "--out", tmp_path / "a.mp4", "--attention=dsv")
    assert len(read_video(tmp_path / "a.mp4")) == 9
