"""Models and LoRAs in the forms in which people have them."""

import json
import re
import shutil

import peft
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from reference.comparison import assert_close
from reference.diffusers_models import write_data_for
from reference.trainer import Attempt, read_slot, run_tool, train
from tests.support.tiny_models import tiny_transformer

STILL = {"learning_rate": 1e-300}
WAN_NAMES = {
    r"condition_embedder.(time|text)_embedder.linear_1": r"\1_embedding.0",
    r"condition_embedder.(time|text)_embedder.linear_2": r"\1_embedding.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.image_embedder": "img_emb",
    "img_emb.norm1": "img_emb.proj.0",
    "img_emb.ff.net.0.proj": "img_emb.proj.1",
    "img_emb.ff.net.2": "img_emb.proj.3",
    "img_emb.norm2": "img_emb.proj.4",
    "pos_embed": "emb_pos",
    "^scale_shift_table": "head.modulation",
    "scale_shift_table": "modulation",
    "proj_out": "head.head",
    "attn1": "self_attn",
    "attn2": "cross_attn",
    r"to_([qkvo])(ut.0)?": r"\1",
    r"add_(.)_proj": r"\1_img",
    "norm_added_k": "norm_k_img",
    r"net.(\d)(.proj)?": r"\1",
    "norm2": "norm3",
}
TENCENT_NAMES = {
    r"^time_embed.timestep_embedder.linear_(\d)": r"time_in.mlp.<\1>",
    r"time_text_embed.timestep_embedder.linear_(\d)": r"t_embedder.mlp.<\1>",
    "<1>": "0",
    "<2>": "2",
    "time_text_embed.text_embedder": "c_embedder",
    "^context_embedder_2.norm": "byt5_in.layernorm",
    "^context_embedder_2.linear_": "byt5_in.fc",
    "^context_embedder": "txt_in",
    "proj_in": "input_embedder",
    "token_refiner.refiner_blocks": "individual_token_refiner.blocks",
    r"(refiner.*)attn.to_out.0": r"\1self_attn_proj",
    r"(refiner.*)attn.to_": r"\1self_attn_",
    r"(refiner.*)ff\.": r"\1mlp.",
    "^norm_out": "final_layer.norm_out",
    "norm_out.linear": "adaLN_modulation.1",
    "^proj_out": "final_layer.linear",
    "^image_embedder.norm_in": "vision_in.proj.0",
    "^image_embedder.linear_1": "vision_in.proj.1",
    "^image_embedder.linear_2": "vision_in.proj.3",
    "^image_embedder.norm_out": "vision_in.proj.4",
    "^x_embedder": "img_in",
    "^cond_type_embed": "cond_type_embedding",
    "^transformer_blocks": "double_blocks",
    "norm1.linear": "img_mod.linear",
    "norm1_context": "txt_mod",
    "attn.to_out.0": "img_attn_proj",
    "attn.to_add_out": "txt_attn_proj",
    r"attn.to_": "img_attn_",
    r"attn.add_(.)_proj": r"txt_attn_\1",
    r"attn.norm_added_(.)": r"txt_attn_\1_norm",
    r"attn.norm_(.)": r"img_attn_\1_norm",
    "ff_context": "txt_mlp",
    r"\.ff\.": ".img_mlp.",
    "net.0.proj": "fc1",
    "net.2": "fc2",
}


def renamed(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def save(tensors, file, metadata=None):
    file.parent.mkdir(exist_ok=True)
    save_file({name: value.detach().clone() for name, value in tensors.items()}, file, metadata)
    return file


class Base:
    """A small model with heads of 128, as released ones have, and a job that does not change it."""

    def __init__(self, kind, folder, make_job, **sizes):
        self.model = tiny_transformer(kind, num_attention_heads=1, attention_head_dim=128, **sizes)
        self.folder = folder / "model"
        self.model.save_pretrained(self.folder)
        self.tensors = dict(self.model.named_parameters())
        data = write_data_for(self.model, folder / "data", [(2, 4, 4)], text_tokens=7)
        self._job = lambda **keys: make_job(data=str(data), steps=1, optimizer=STILL, **keys)

    def job(self, pretrained=None, **keys):
        return self._job(model={"pretrained": str(pretrained or self.folder)}, **keys)


@pytest.fixture(scope="module")
def wan(make_job, tmp_path_factory):
    return Base("wan-flf", tmp_path_factory.mktemp("wan"), make_job)


@pytest.fixture(scope="module")
def hunyuan(make_job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hunyuan")
    return Base("hunyuan-i2v", folder, make_job, rope_axes_dim=(16, 56, 56), num_layers=1)


def assert_loads(job, expected, folder, ranks=1):
    [checkpoint] = train(job, folder / "run", ranks).checkpoints()
    assert_close(read_slot(checkpoint, "weight"), expected, 1e-100)
    return json.loads((checkpoint / "config.json").read_text())


def refusal(job, folder):
    with Attempt(job, folder / "refused") as run:
        return run.wait()["failed"]["message"]


def wans_own(tensors):
    return {renamed(name, WAN_NAMES): value for name, value in tensors.items()}


def test_these_are_the_names_that_diffusers_takes_for_wans_own(wan):
    converted = convert_wan_transformer_to_diffusers(wans_own(wan.tensors))
    # It passes this one through as it is.
    converted["condition_embedder.image_embedder.pos_embed"] = converted.pop("img_emb.emb_pos")
    assert converted.keys() == wan.tensors.keys()


def test_a_whole_comfyui_checkpoint_in_scaled_fp8(wan, tmp_path):
    stored, expected = {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, {}
    for index, (name, value) in enumerate(wan.tensors.items()):
        key = renamed(name, WAN_NAMES)
        stored[key] = expected[name] = value
        if value.dim() == 2:
            by_row = index % 3 == 0
            scale = (value.abs().amax(1, keepdim=True) if by_row else value.abs().max()) / 448
            stored[key] = (value / scale).to(torch.float8_e4m3fn)
            stored[key.removesuffix("weight") + ("weight_scale" if by_row else "scale_weight")] = (
                scale
            )
            expected[name] = stored[key].float() * scale
    stored = {f"model.diffusion_model.{key}": value for key, value in stored.items()}
    file = save(
        stored | {"vae.conv1.weight": torch.ones(3, dtype=torch.int8)}, tmp_path / "a.safetensors"
    )
    assert_loads(wan.job(file), expected, tmp_path, ranks=3)


def test_the_makers_own_layout_gives_the_heads_and_two_experts(wan, tmp_path):
    for expert, factor in (("high", 1), ("low", 2)):
        folder = tmp_path / f"{expert}_noise_model"
        tensors = {name: factor * value for name, value in wans_own(wan.tensors).items()}
        save(tensors, folder / "diffusion_pytorch_model.safetensors")
        (folder / "config.json").write_text('{"_class_name": "WanModel", "num_heads": 4}')
    [checkpoint] = train(wan.job(tmp_path), tmp_path / "run").checkpoints()
    doubled = {name: 2 * value for name, value in wan.tensors.items()}
    assert_close(read_slot(checkpoint, "low.weight"), doubled, 1e-100)
    model = json.loads((checkpoint / "state.json").read_text())["job"]["model"]
    assert (model["heads"], model["experts"], model["expert_boundary"]) == (4, "both", 0.9)


@pytest.mark.parametrize("shard_size", ["10GB", "500KB"])
def test_a_variant_of_diffusers(wan, tmp_path, shard_size):
    wan.model.save_pretrained(tmp_path / "wan", variant="fp16", max_shard_size=shard_size)
    assert_loads(wan.job(tmp_path / "wan"), wan.tensors, tmp_path)


@pytest.mark.parametrize("fused", ["self_attn_", "_attn_"], ids=["Tencent's", "all fused"])
def test_tencents_names(hunyuan, tmp_path, fused):
    stored = {renamed(name, TENCENT_NAMES): value for name, value in hunyuan.tensors.items()}
    for name in [name for name in stored if f"{fused}q." in name]:
        parts = [stored.pop(name.replace("_q.", f"_{part}.")) for part in "qkv"]
        stored[name.replace("_q.", "_qkv.")] = torch.cat(parts)
    for name in [name for name in stored if name.startswith("final_layer.adaLN")]:
        stored[name] = stored[name].roll(len(stored[name]) // 2, 0)
    job = hunyuan.job(save(stored, tmp_path / "one.safetensors"))
    assert assert_loads(job, hunyuan.tensors, tmp_path, ranks=2)["task_type"] == "i2v"


def test_what_would_be_another_model_is_refused(wan, tmp_path):
    extra = {"blocks.0.attn1.to_gate_compress.weight": torch.ones(2)}
    file = save(wan.tensors | extra, tmp_path / "gated.safetensors")
    assert "such as blocks.0.attn1.to_gate_compress.weight" in refusal(wan.job(file), tmp_path)


def test_a_clone_without_git_lfs(wan, tmp_path):
    folder = shutil.copytree(wan.folder, tmp_path / "clone")
    pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"
    (folder / "diffusion_pytorch_model.safetensors").write_text(pointer)
    assert "is a Git LFS pointer; run `git lfs pull`" in refusal(wan.job(folder), tmp_path)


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
        if spelling == "kohya":
            stem, scale = "lora_unet_" + own.replace(".", "_"), 0.5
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


@pytest.mark.parametrize("spelling", ["comfyui", "kohya", "diffsynth", "diffusers", "peft"])
def test_going_on_from_a_lora(wan, tmp_path, spelling):
    lora = random_lora(wan, r"blocks.0|blocks.1.attn1")
    file, scale = spelled(lora, spelling, tmp_path)
    job = wan.job(lora={"rank": 6, "alpha": 3, "start_from": str(file)})
    [checkpoint] = train(job, tmp_path / "run").checkpoints()
    expected = {layer: scale * b.double() @ a.double() for layer, (a, b) in lora.items()}
    assert_close(updates_of(checkpoint, wan.tensors, 0.5), expected, 1e-12)


@pytest.mark.parametrize(
    ("keys", "extra", "message"),
    [
        ({"rank": 2}, {}, "has rank 4, but lora.rank is 2"),
        ({"layers": ["mlp"]}, {}, "lora.layers leaves that layer out"),
        ({}, {"diffusion_model.blocks.0.ffn.0.diff_b": torch.ones(48)}, "no part of a plain LoRA"),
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
