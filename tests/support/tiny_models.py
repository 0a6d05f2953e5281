"""Small random transformers and pipelines of every kind that DSV trains, built by diffusers."""

import diffusers
import torch
import transformers
from tokenizers import pre_tokenizers

from tests.support.tiny_wan import TEXT_DIM, wan_encoders

IMAGE_DIM, GLYPH_DIM = 16, 8
IMAGE_TOKENS = 5  # Of the small CLIP.
WAN_KINDS = {
    "wan-t2v": {},
    "wan-i2v": {"in_channels": 36, "image_dim": IMAGE_DIM},
    "wan-flf": {"in_channels": 36, "image_dim": IMAGE_DIM, "pos_embed_seq_len": 2 * IMAGE_TOKENS},
    "wan-a14b-t2v": {},
    "wan-a14b-i2v": {"in_channels": 36},
    "wan-5b": {"in_channels": 48, "out_channels": 48},
}
KINDS = [*WAN_KINDS, "hunyuan-t2v", "hunyuan-i2v"]


def tiny_transformer(kind, seed=0, **sizes):
    torch.manual_seed(seed)
    sizes = {"num_attention_heads": 2, "attention_head_dim": 32, "num_layers": 2} | sizes
    if kind in WAN_KINDS:
        sizes = {"text_dim": TEXT_DIM, "ffn_dim": 48, "freq_dim": 32} | WAN_KINDS[kind] | sizes
        if "image_dim" in sizes:
            sizes["added_kv_proj_dim"] = sizes["num_attention_heads"] * sizes["attention_head_dim"]
        model = diffusers.WanTransformer3DModel(**sizes)
    else:
        model = diffusers.HunyuanVideo15Transformer3DModel(
            **{"in_channels": 9, "out_channels": 4, "rope_axes_dim": (4, 14, 14)} | sizes,
            mlp_ratio=1.5,
            text_embed_dim=TEXT_DIM,
            text_embed_2_dim=GLYPH_DIM,
            image_embed_dim=IMAGE_DIM,
            target_size=64,
            task_type=kind.removeprefix("hunyuan-"),
        )
    with torch.no_grad():
        # At 0 or 1, a tensor that is left unread would not show.
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "pos_embed" in name:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def tiny_pipeline(kind):
    transformer = tiny_transformer(kind)
    return _wan(kind, transformer) if kind in WAN_KINDS else _hunyuan(kind, transformer)


def _vision(config_class):
    sizes = {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return config_class(hidden_size=IMAGE_DIM, image_size=16, patch_size=8, **sizes)


def _wan(kind, transformer):
    parts = wan_encoders("2.2" if kind == "wan-5b" else "2.1") | {"transformer": transformer}
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3
    )
    if "a14b" in kind:
        parts |= {"transformer_2": tiny_transformer(kind, seed=1), "boundary_ratio": 0.8}
    if transformer.config.image_dim:
        parts["image_encoder"] = transformers.CLIPVisionModel(
            _vision(transformers.CLIPVisionConfig)
        ).eval()
        parts["image_processor"] = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    if kind.endswith("t2v"):
        return diffusers.WanPipeline(**parts)
    return diffusers.WanImageToVideoPipeline(**parts, expand_timesteps=kind == "wan-5b")


def _hunyuan(kind, transformer):
    symbols = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer({each: i for i, each in enumerate(symbols)}, [])
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:{{ m.content[-120:] }};{% endfor %}assistant:"
    )
    text = transformers.Qwen2_5_VLTextConfig(
        vocab_size=len(tokenizer),
        hidden_size=TEXT_DIM,
        intermediate_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        rope_parameters={"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 1e4},
        bos_token_id=None,
        eos_token_id=None,
    )
    glyphs = transformers.T5Config(
        vocab_size=384, d_model=GLYPH_DIM, d_kv=4, d_ff=8, num_layers=1, num_heads=2
    )
    parts = {
        "transformer": transformer,
        "tokenizer": tokenizer,
        "text_encoder": transformers.Qwen2_5_VLTextModel(text).eval(),
        "tokenizer_2": transformers.ByT5Tokenizer(),
        "text_encoder_2": transformers.T5EncoderModel(glyphs).eval(),
        "vae": diffusers.AutoencoderKLHunyuanVideo15(
            latent_channels=4, block_out_channels=(8, 8, 8, 8, 8), layers_per_block=1
        ).eval(),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler(shift=7),
        "guider": diffusers.ClassifierFreeGuidance(guidance_scale=2.5),
    }
    if kind.endswith("t2v"):
        return diffusers.HunyuanVideo15Pipeline(**parts)
    return diffusers.HunyuanVideo15ImageToVideoPipeline(
        **parts,
        image_encoder=transformers.SiglipVisionModel(
            _vision(transformers.SiglipVisionConfig)
        ).eval(),
        feature_extractor=transformers.SiglipImageProcessorPil(size={"height": 16, "width": 16}),
    )
