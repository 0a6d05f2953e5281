"""A whole Wan pipeline with small random networks, built and saved by diffusers itself."""

import string

import torch
from diffusers import (
    AutoencoderKLWan,
    UniPCMultistepScheduler,
    WanPipeline,
    WanTransformer3DModel,
)
from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

TEXT_DIM = 32


def wan_encoders(version):
    """`version` is "2.1", or "2.2" for the 5B model's kind of VAE."""
    torch.manual_seed(0)
    letters = [(letter, -1.0) for letter in "\u2581" + string.ascii_letters]
    tokenizer = T5Tokenizer([("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *letters], extra_ids=0)
    text_encoder = UMT5EncoderModel(
        UMT5Config(
            vocab_size=len(tokenizer), d_model=TEXT_DIM, d_kv=8, d_ff=32, num_layers=1, num_heads=2
        )
    )
    return {
        "tokenizer": tokenizer,
        "text_encoder": text_encoder.eval(),
        "vae": _vae(version).eval(),
    }


def build_wan_pipeline(folder, version="2.1"):
    """Returns the pipeline."""
    encoders = wan_encoders(version)
    vae = encoders["vae"]
    transformer = WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=32,
        in_channels=vae.config.z_dim,
        out_channels=vae.config.z_dim,
        text_dim=TEXT_DIM,
        ffn_dim=96,
        num_layers=2,
    )
    pipeline = WanPipeline(
        **encoders,
        transformer=transformer.eval(),
        scheduler=UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        expand_timesteps=version == "2.2",
    )
    pipeline.save_pretrained(folder, max_shard_size="200KB")
    return pipeline


def _vae(version):
    small = {"base_dim": 4, "dim_mult": [1, 1, 1, 1], "num_res_blocks": 1}
    if version == "2.1":
        return AutoencoderKLWan(**small)
    return AutoencoderKLWan(
        **small,
        z_dim=48,
        latents_mean=torch.randn(48).tolist(),
        latents_std=(torch.rand(48) + 0.5).tolist(),
        is_residual=True,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )
