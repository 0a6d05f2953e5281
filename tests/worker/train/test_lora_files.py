"""LoRA files as other trainers write them, and as DSV exports them."""

import copy
import json
import re

import peft
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from safetensors import safe_open
from safetensors.torch import load_file

from reference.comparison import assert_close
from reference.trainer import Attempt, read_slot, run_tool, train
from tests.support.stored_models import TENCENT_NAMES, WAN_NAMES, Base, refusal, renamed, save


@pytest.fixture(scope="module")
def wan(make_job, tmp_path_factory):
    return Base("wan-flf", tmp_path_factory.mktemp("wan"), make_job)


@pytest.fixture(scope="module")
def hunyuan(make_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hunyuan")
    return Base("hunyuan-i2v", folder, make_job, rope_axes_dim=(16, 56, 56), num_layers=1)


def random_lora(base, pattern, rank=4):
    """For each layer that matches, A and B."""
    torch.manual_seed(0)
    return {
        name.removesuffix(".weight"): (
            torch.randn(rank, value.shape[1]),
            torch.randn(len(value), rank),
        )
        for name, value in base.tensors.items()
        if re.search(pattern, name) and value.dim() == 2
    }


def updates_of(checkpoint, tensors, scale):
    stored = read_slot(checkpoint, "weight")
    updates = {}
    for layer in {name.partition(".lora_")[0] for name in stored}:
        outputs, inputs = tensors[f"{layer}.weight"].shape
        a, b = stored[f"{layer}.lora_A.weight"], stored[f"{layer}.lora_B.weight"]
        updates[layer] = scale * b.view(outputs, -1) @ a.view(-1, inputs)
    return {layer: update for layer, update in updates.items() if update.norm() > 1e-100}


def spelled(lora, spelling, folder):
    """Returns the file, and the scale that it asks for."""
    tensors, metadata, scale = {}, None, 1
    for layer, (a, b) in lora.items():
        own = renamed(layer, WAN_NAMES)
        if spelling in ("kohya", "videox-fun"):
            stem, scale = (
                ("lora_unet_" if spelling == "kohya" else "lora_unet__") + own.replace(".", "_"),
                0.5,
            )
            tensors |= {f"{stem}.lora_down.weight": a, f"{stem}.lora_up.weight": b}
            tensors[f"{stem}.alpha"] = torch.tensor(2)
            continue
        stem, end = {
            "comfyui": (f"diffusion_model.{own}", "weight"),
            "diffsynth": (own, "default.weight"),
            "diffusers": (f"transformer.{layer}", "weight"),
            "peft": (f"base_model.model.{layer}", "weight"),
        }[spelling]
        tensors |= {f"{stem}.lora_A.{end}": a, f"{stem}.lora_B.{end}": b}
    if spelling == "diffusers":
        metadata, scale = {"lora_adapter_metadata": '{"transformer.lora_alpha": 12}'}, 3
    if spelling == "peft":
        peft.LoraConfig(r=4, lora_alpha=12, use_rslora=True).save_pretrained(folder)
        scale = 6
    return save(tensors, folder / "adapter_model.safetensors", metadata), scale


@pytest.mark.parametrize(
    "spelling", ["comfyui", "kohya", "videox-fun", "diffsynth", "diffusers", "peft"]
)
def test_going_on_from_a_lora(wan, tmp_path, spelling):
    lora = random_lora(wan, r"blocks.0|blocks.1.attn1")
    file, scale = spelled(lora, spelling, tmp_path)
    start = file.parent if spelling == "peft" else file
    job = wan.job(lora={"rank": 6, "alpha": 3, "start_from": str(start)})
    [checkpoint] = train(job, tmp_path / "run").checkpoints()
    expected = {layer: scale * b.double() @ a.double() for layer, (a, b) in lora.items()}
    assert_close(updates_of(checkpoint, wan.tensors, 0.5), expected, 1e-12)


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"rank": 2}, {}, "has rank 4, but lora.rank is 2"),
        ({}, {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(47)}, "is for another model"),
        ({}, {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(48) / 0}, "not all finite"),
        ({"layers": ["add_k_proj"]}, {}, "leaves out attn2.add_v_proj"),
        ({"layers": ["to_z"]}, {}, "allowed for this model: the groups cross_attention"),
    ],
)
def test_a_lora_that_would_lose_something_is_refused(wan, tmp_path, keys, extra, message):
    file, _ = spelled(random_lora(wan, "blocks.0"), "comfyui", tmp_path)
    save(load_file(file) | extra, file := tmp_path / "lora.safetensors")
    assert message in refusal(wan.job(lora={"rank": 4, "start_from": str(file)} | keys), tmp_path)


def test_chosen_layers_and_the_ready_lora(wan, tmp_path):
    job = wan.job(lora={"rank": 2, "layers": ["image_attention", "to_q", "ffn.net.2"]}, name="mine")
    [checkpoint] = train(job | {"optimizer": {}}, tmp_path / "run").checkpoints()
    file = tmp_path / "mine.safetensors"
    assert run_tool("export", checkpoint, "--out", file).returncode == 0
    assert file.read_bytes() == (checkpoint / "pytorch_lora_weights.safetensors").read_bytes()
    layers = ["self_attn.q", "cross_attn.q", "cross_attn.k_img", "cross_attn.v_img", "ffn.2"]
    with safe_open(file, "pt") as lora:
        assert set(lora.keys()) == {
            f"diffusion_model.blocks.{block}.{layer}.lora_{half}.weight"
            for block in range(2)
            for layer in layers
            for half in "AB"
        }
        assert (
            lora.metadata().items() >= {"name": "mine", "step": "1", "base_model": "model"}.items()
        )
    assert "which exists" in run_tool("export", checkpoint, "--out", file).stderr


def test_hunyuans_lora_for_comfyui_fuses_its_layers_and_is_read_back(hunyuan, tmp_path):
    job = hunyuan.job(lora={"rank": 2, "alpha": 6}) | {"optimizer": {"learning_rate": 0.1}}
    [checkpoint] = train(job, tmp_path / "run").checkpoints()
    updates = updates_of(checkpoint, hunyuan.tensors, 3)
    fused = load_file(checkpoint / "comfyui_lora.safetensors")
    assert fused.keys() == {
        f"diffusion_model.double_blocks.0.{stream}_{layer}.lora_{half}.weight"
        for stream in ("img", "txt")
        for layer in ("attn.qkv", "attn.proj", "mlp.0", "mlp.2")
        for half in "AB"
    }
    a, b = (
        fused[f"diffusion_model.double_blocks.0.img_attn.qkv.lora_{half}.weight"] for half in "AB"
    )
    apart = torch.cat([updates[f"transformer_blocks.0.attn.to_{part}"] for part in "qkv"])
    assert_close({"qkv": b @ a}, {"qkv": apart}, 1e-6)

    again = hunyuan.job(
        lora={"rank": 2, "start_from": str(checkpoint / "comfyui_lora.safetensors")}
    )
    [resumed] = train(again, tmp_path / "again").checkpoints()
    assert_close(updates_of(resumed, hunyuan.tensors, 1), updates, 1e-6)


def peft_keys(lora, name=lambda layer: "diffusion_model." + renamed(layer, WAN_NAMES)):
    return {
        f"{name(layer)}.lora_{half}.weight": values
        for layer, halves in lora.items()
        for half, values in zip("AB", halves, strict=True)
    }


def kohyas(layer):
    return "lora_unet_" + renamed(layer, WAN_NAMES).replace(".", "_")


def warnings_about(run, key):
    return "\n".join(warning for warning in run.all("warning") if warning.startswith(key))


PATTERNS = {"lora_alpha": 1, "alpha_pattern": {"ffn.net.2": 6, r"ffn\..*": 4}}
DIFFUSERS_PATTERNS = {f"transformer.{key}": value for key, value in PATTERNS.items()}


# The scales are those of attention, with rank 4, and of the MLP's two layers, with rank 2.
@pytest.mark.parametrize(
    ("metadata", "name", "scales", "warning"),
    [
        ({"alpha": "1"}, [], (0.25, 0.5, 0.5), ""),
        ({"lora_alpha": "8.0", "network_alpha": "8"}, [], (2, 4, 4), ""),
        ({"ss_network_alpha": "1.0"}, [kohyas], (0.25, 0.5, 0.5), ""),
        ({"ss_network_alpha": "1.0"}, [], (1, 1, 1), "ss_network_alpha 1.0 in its metadata"),
        ({"style_alpha": "3"}, [], (1, 1, 1), "not a known name"),
        ({"lora_adapter_metadata": json.dumps(DIFFUSERS_PATTERNS)}, [], (0.25, 2, 3), ""),
        ({"lora_config": json.dumps(PATTERNS)}, [], (0.25, 2, 3), ""),
    ],
)
def test_an_alpha_in_the_metadata_is_applied_or_contradicted(
    wan, tmp_path, metadata, name, scales, warning
):
    lora = random_lora(wan, "blocks.0.attn1.to_q") | random_lora(wan, "blocks.0.ffn", rank=2)
    file = save(peft_keys(lora, *name), tmp_path / "lora.safetensors", metadata)
    run = train(wan.job(lora={"rank": 4, "start_from": str(file)}), tmp_path / "run")
    expected = {
        layer: scale * b.double() @ a.double()
        for scale, (layer, (a, b)) in zip(scales, lora.items(), strict=True)
    }
    assert_close(updates_of(run.checkpoints()[0], wan.tensors, 1), expected, 1e-12)
    said = warnings_about(run, "lora.")
    assert warning in said if warning else not said


def test_alphas_that_disagree_are_refused(wan, tmp_path):
    keys = peft_keys(random_lora(wan, "blocks.0.ffn"))
    file = save(keys, tmp_path / "lora.safetensors", {"alpha": "1", "lora_alpha": "2"})
    message = refusal(wan.job(lora={"rank": 4, "start_from": str(file)}), tmp_path)
    assert "alpha gives an alpha of 1, but lora_alpha gives 2" in message


def write_merged(base, changes, folder):
    tensors = {name: value.double() + changes.get(name, 0) for name, value in base.tensors.items()}
    base.model.save_config(folder)
    save(tensors, folder / "diffusion_pytorch_model.safetensors")
    return folder


def extracted_lora(base, names):
    """A LoRA on every matrix and a difference on every other tensor, and what they change."""
    torch.manual_seed(0)
    keys, changes = {}, {}
    for name, value in base.tensors.items():
        layer = re.sub(r"\.(weight|bias)$", "", name)
        stem = "diffusion_model." + renamed(layer, names)
        # Tencent's name for this layer has its two halves swapped.
        if layer == "norm_out.linear":
            stem = layer
        if value.dim() in (2, 5):
            rank = 2 if "blocks" in name else 3
            a, b = 0.1 * torch.randn(rank, *value.shape[1:]), 0.1 * torch.randn(len(value), rank)
            keys |= {f"{stem}.lora_down.weight": a, f"{stem}.lora_up.weight": b}
            changes[name] = (b.double() @ a.double().flatten(1)).view(value.shape)
        else:
            changes[name] = 0.05 * torch.randn_like(value)
            keys[stem + (".diff_b" if name.endswith("bias") else ".diff")] = changes[name]
    return keys, changes


@pytest.mark.parametrize(("family", "names"), [("wan", WAN_NAMES), ("hunyuan", TENCENT_NAMES)])
def test_changes_that_the_job_does_not_train_are_applied_and_kept(request, tmp_path, family, names):
    base = request.getfixturevalue(family)
    keys, changes = extracted_lora(base, names)
    merged = write_merged(base, changes, tmp_path / "merged")
    expected = train(base.job(merged) | {"steps": 2}, tmp_path / "plain").figures("loss")

    file = save(keys, tmp_path / "lora.safetensors")
    job = base.job(lora={"rank": 2, "start_from": str(file)})
    first = train(job | {"parallel": {"tensor_parallel": 2}}, tmp_path / "first", ranks=2)
    assert "stay frozen" in warnings_about(first, "lora.start_from")
    file.unlink()
    second = train(job | {"steps": 2}, tmp_path / "second", checkpoints=first.checkpoints())
    assert first.figures("loss") + second.figures("loss") == pytest.approx(expected, rel=1e-6)

    [checkpoint] = second.checkpoints()
    for out in ("lora", "lora.safetensors"):
        refused = run_tool("export", checkpoint, "--out", tmp_path / out)
        assert refused.returncode == 1
        assert re.search("diffusers.*--merge-lora.*--format comfyui", refused.stderr)
        assert not list(tmp_path.glob("lora*"))
    run_tool("export", checkpoint, "--out", tmp_path / "lora", "--format=comfyui")
    [file] = (tmp_path / "lora").iterdir()
    [ready] = checkpoint.glob("*lora*")
    assert (ready.name, ready.read_bytes()) == ("comfyui_lora.safetensors", file.read_bytes())
    again = train(base.job(lora={"rank": 3, "start_from": str(checkpoint)}), tmp_path / "again")
    assert again.figures("loss") == pytest.approx(expected[:1], rel=1e-6)
    assert run_tool("export", checkpoint, "--out", tmp_path / "all", "--merge-lora").returncode == 0
    name = "diffusion_pytorch_model.safetensors"
    assert_close(load_file(tmp_path / "all" / name), load_file(merged / name), 1e-6)


def weights_in_diffusers(base, folder):
    model = copy.deepcopy(base.model)
    if isinstance(model, WanTransformer3DModel):
        others = dict.fromkeys(["tokenizer", "text_encoder", "vae", "scheduler"])
        WanPipeline(transformer=model, **others).load_lora_weights(folder)
    else:
        model.load_lora_adapter(folder, use_safetensors=True)
    model.fuse_lora()
    model.unload_lora()
    return dict(model.named_parameters())


@pytest.mark.parametrize(("family", "names"), [("wan", WAN_NAMES), ("hunyuan", TENCENT_NAMES)])
def test_diffusers_applies_all_of_a_lora_that_is_exported_for_it(request, tmp_path, family, names):
    base = request.getfixturevalue(family)
    keys, _ = extracted_lora(base, names)

    def export_without(pattern, name):
        kept = {key: value * (not re.search(pattern, key)) for key, value in keys.items()}
        file = save(kept, tmp_path / f"{name}.safetensors")
        job = base.job(lora={"rank": 2, "start_from": str(file)})
        [checkpoint] = train(job, tmp_path / f"run-{name}").checkpoints()
        return checkpoint, run_tool("export", checkpoint, "--out", tmp_path / name)

    # diffusers cannot load a LoRA of Wan's convolution, and drops that of HunyuanVideo's table.
    _, refused = export_without(r"\.diff|img_in", "refused")
    assert re.search("(patch_embedding|cond_type_embed).weight, that diffusers", refused.stderr)
    checkpoint, exported = export_without(r"\.diff|img_in|patch_embedding|cond_type", "lora")
    assert exported.returncode == 0, exported.stderr
    run_tool("export", checkpoint, "--out", tmp_path / "comfyui", "--format=comfyui")
    assert [file.name for file in (tmp_path / "comfyui").iterdir()] == ["comfyui_lora.safetensors"]
    assert run_tool("export", checkpoint, "--out", tmp_path / "all", "--merge-lora").returncode == 0
    merged = load_file(tmp_path / "all/diffusion_pytorch_model.safetensors")
    assert_close(weights_in_diffusers(base, tmp_path / "lora"), merged, 1e-6)


def test_musubi_tuners_modulation_layers_are_applied(hunyuan, tmp_path):
    lora = random_lora(hunyuan, r"transformer_blocks.0.norm1(_context)?.linear")
    keys = peft_keys(
        lora, lambda layer: "lora_unet_" + renamed(layer, TENCENT_NAMES).replace(".", "_")
    )
    assert any(key.startswith("lora_unet_double_blocks_0_img_mod_linear.") for key in keys)
    changes = {f"{layer}.weight": b.double() @ a.double() for layer, (a, b) in lora.items()}
    merged = train(hunyuan.job(write_merged(hunyuan, changes, tmp_path / "merged")), tmp_path / "a")
    job = hunyuan.job(lora={"rank": 4, "start_from": str(save(keys, tmp_path / "l.safetensors"))})
    losses = train(job, tmp_path / "b").figures("loss")
    assert losses == pytest.approx(merged.figures("loss"), rel=1e-6)


def test_layers_that_the_model_lacks_are_dropped_only_if_asked(wan, tmp_path):
    lora = random_lora(wan, "blocks.0.ffn")
    others = {f"blocks.{block}.ffn.net.2": lora["blocks.0.ffn.net.2"] for block in (7, 8, 9)}
    keys = {
        "rank": 4,
        "start_from": str(save(peft_keys(lora | others), tmp_path / "a.safetensors")),
    }
    message = refusal(wan.job(lora=keys), tmp_path)
    assert re.search("3 layers that the model lacks.*lora.drop_unknown_layers", message)
    run = train(wan.job(lora=keys | {"drop_unknown_layers": True}), tmp_path / "run")
    assert "3 layers that the model lacks" in warnings_about(run, "lora.start_from")
    expected = {layer: b.double() @ a.double() for layer, (a, b) in lora.items()}
    assert_close(updates_of(run.checkpoints()[0], wan.tensors, 1), expected, 1e-12)


def test_the_experts_loras_cannot_be_swapped(wan, tmp_path):
    def job(**lora):
        job = wan.job(lora={"rank": 2} | {key: str(file) for key, file in lora.items()})
        return job | {"model": job["model"] | {"pretrained_low_noise": str(wan.folder)}}

    [checkpoint] = train(job(), tmp_path / "run").checkpoints()
    # The names must not be what gives them away.
    high = (checkpoint / "high_noise_lora.safetensors").rename(tmp_path / "a.safetensors")
    low = (checkpoint / "low_noise_lora.safetensors").rename(tmp_path / "b.safetensors")
    message = refusal(job(start_from=low, start_from_low_noise=high), tmp_path)
    assert "is for the low-noise expert, by its metadata" in message
    run = train(job(start_from=high, start_from_low_noise=low), tmp_path / "right")
    assert not warnings_about(run, "lora.")


def test_a_helper_is_part_of_the_base_and_not_of_the_lora(wan, tmp_path):
    keys, changes = extracted_lora(wan, WAN_NAMES)
    halves = {name: change / 2 for name, change in changes.items()}
    merged = write_merged(wan, halves, tmp_path / "merged")
    learning = {"steps": 2, "optimizer": {"learning_rate": 0.01}, "checkpoint": {"every_steps": 1}}
    expected = train(wan.job(merged, lora={"rank": 2}) | learning, tmp_path / "plain")

    file = save(keys, tmp_path / "helper.safetensors")
    job = wan.job(lora={"rank": 2, "helper": str(file), "helper_strength": 0.5}) | learning
    first = train(job, tmp_path / "first", ranks=2)
    resumed = train(job, tmp_path / "resumed", checkpoints=first.checkpoints()[:1])
    assert first.figures("loss") == pytest.approx(expected.figures("loss"), rel=1e-6)
    name = "pytorch_lora_weights.safetensors"
    ours, theirs = (load_file(run.checkpoints()[-1] / name) for run in (resumed, expected))
    assert_close(ours, theirs, 1e-4)

    save({key: 2 * value for key, value in keys.items()}, file)
    with Attempt(job, tmp_path / "changed", checkpoints=first.checkpoints()[:1]) as changed:
        assert "with lora.helper, are not those" in changed.wait()["failed"]["message"]
