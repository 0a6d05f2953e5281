"""Small random models of each diffusers family that DSV supports, with inputs for them."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

Grid = tuple[int, int, int]
Case = tuple[Any, dict[str, Any]]
"""A model, and its arguments by name."""

BATCH, TEXT_TOKENS, TEXT_DIM = 2, 7, 8
_HEADS: dict[str, Any] = {"num_attention_heads": 2, "attention_head_dim": 24, "num_layers": 2}
_WAN = _HEADS | {"in_channels": 4, "out_channels": 4, "text_dim": TEXT_DIM, "ffn_dim": 16}
_HUNYUAN = _HEADS | {"in_channels": 4, "out_channels": 4, "text_embed_dim": TEXT_DIM}
_HUNYUAN |= {"num_refiner_layers": 1, "mlp_ratio": 1, "rope_axes_dim": (8, 8, 8)}


def _video(grid: Grid, channels: int = 4) -> Tensor:
    return torch.randn(BATCH, channels, grid[0], 2 * grid[1], 2 * grid[2])


def _inputs(hidden_states: Tensor, **others: object) -> dict[str, Any]:
    return {
        "hidden_states": hidden_states,
        "timestep": torch.tensor([300.0, 700.0]),
        "encoder_hidden_states": torch.randn(BATCH, TEXT_TOKENS, TEXT_DIM),
    } | others


def _padding(tokens: int = TEXT_TOKENS) -> Tensor:
    return (torch.arange(tokens) < torch.tensor([[tokens], [tokens // 2]])).long()


def _positions(grid: Grid) -> Tensor:
    return torch.cartesian_prod(*map(torch.arange, grid)).float()


def _each_token_s_timestep(tokens: int) -> Tensor:
    return 1000 * torch.rand(BATCH, tokens)


def wan(grid: Grid) -> Case:
    return diffusers.WanTransformer3DModel(**_WAN), _inputs(_video(grid))


def wan_5b(grid: Grid) -> Case:
    model, inputs = wan(grid)
    return model, inputs | {"timestep": _each_token_s_timestep(len(_positions(grid)))}


def wan_image(grid: Grid) -> Case:
    model = diffusers.WanTransformer3DModel(**_WAN, image_dim=6, added_kv_proj_dim=48)
    return model, _inputs(
        _video(grid),
        encoder_hidden_states=torch.randn(BATCH, 512, TEXT_DIM),
        encoder_hidden_states_image=torch.randn(BATCH, 3, 6),
    )


def wan_vace(grid: Grid) -> Case:
    model = diffusers.WanVACETransformer3DModel(**_WAN, vace_layers=[0, 1], vace_in_channels=5)
    return model, _inputs(_video(grid), control_hidden_states=_video(grid, 5))


def wan_animate(grid: Grid) -> Case:
    model = diffusers.WanAnimateTransformer3DModel(
        **_WAN | {"in_channels": 12, "latent_channels": 4, "image_dim": None},
        motion_encoder_channel_sizes={"4": 4, "8": 4},
        motion_encoder_size=8,
        motion_style_dim=8,
        motion_dim=4,
        motion_encoder_dim=8,
        face_encoder_hidden_dim=8,
        face_encoder_num_heads=2,
        inject_face_latents_blocks=1,
    )
    return model, _inputs(
        _video(grid, 12),
        pose_hidden_states=_video(grid)[:, :, 1:],
        face_pixel_values=torch.randn(BATCH, 3, 4 * grid[0] - 7, 8, 8),
    )


def skyreels_v2(grid: Grid) -> Case:
    return diffusers.SkyReelsV2Transformer3DModel(**_WAN), _inputs(_video(grid))


def skyreels_v2_forcing(grid: Grid) -> Case:
    model, inputs = skyreels_v2(grid)
    timestep = 1000 * torch.rand(BATCH, grid[0])
    return model, inputs | {"timestep": timestep, "enable_diffusion_forcing": True}


def helios(grid: Grid) -> Case:
    model = diffusers.HeliosTransformer3DModel(**_WAN, rope_dim=(8, 8, 8), is_amplify_history=True)
    inputs, first = _inputs(_video(grid)), 0
    for term, frames in {"long": 5, "mid": 2, "short": 1}.items():
        inputs[f"latents_history_{term}"] = _video((frames, *grid[1:]))
        indices = torch.arange(first, first := first + frames)
        inputs[f"indices_latents_history_{term}"] = indices.expand(BATCH, -1)
    inputs["indices_hidden_states"] = torch.arange(first, first + grid[0]).expand(BATCH, -1)
    return model, inputs


def cosmos(grid: Grid, positions: str | None = "learnable") -> Case:
    model: Any = diffusers.CosmosTransformer3DModel(
        **_HEADS | {"in_channels": 4, "out_channels": 4, "mlp_ratio": 1, "adaln_lora_dim": 4},
        text_embed_dim=TEXT_DIM,
        max_size=(8, 32, 32),
        concat_padding_mask=False,  # It would need torchvision.
        extra_pos_embed_type=positions,
    )
    for table in model.learnable_pos_embed.parameters() if positions else ():
        nn.init.normal_(table)
    return model, _inputs(_video(grid), timestep=torch.tensor([0.0, 0.5]))


def cosmos_2(grid: Grid) -> Case:
    """The first frame is given, so each frame has its own timestep."""
    model, inputs = cosmos(grid, None)
    timestep = torch.tensor([[0.3], [0.7]]) * (torch.arange(grid[0]) > 0)
    return model, inputs | {"timestep": timestep.view(BATCH, 1, -1, 1, 1)}


def kandinsky_5(grid: Grid) -> Case:
    model: Any = diffusers.Kandinsky5Transformer3DModel(
        in_text_dim=TEXT_DIM,
        in_text_dim2=4,
        time_dim=8,
        model_dim=48,
        ff_dim=16,
        num_text_blocks=1,
        num_visual_blocks=2,
        axes_dims=(8, 8, 8),
    )
    # Its gates start at zero, which would hide attention.
    for name, weight in model.named_parameters():
        if "modulation" in name:
            nn.init.normal_(weight, std=0.2)
    return model, _inputs(
        _video(grid).movedim(1, -1).contiguous(),
        pooled_projections=torch.randn(BATCH, 4),
        visual_rope_pos=[torch.arange(size) for size in grid],
        text_rope_pos=torch.arange(TEXT_TOKENS),
    )


def hunyuan_video(grid: Grid, image_condition_type: str | None = None) -> Case:
    model = diffusers.HunyuanVideoTransformer3DModel(
        **_HUNYUAN | {"num_layers": 1, "num_single_layers": 2, "pooled_projection_dim": 4},
        guidance_embeds=False,
        image_condition_type=image_condition_type,
    )
    return model, _inputs(
        _video(grid), encoder_attention_mask=_padding(), pooled_projections=torch.randn(BATCH, 4)
    )


def hunyuan_video_image(grid: Grid) -> Case:
    return hunyuan_video(grid, "token_replace")


def hunyuan_video_15(grid: Grid) -> Case:
    model: Any = diffusers.HunyuanVideo15Transformer3DModel(
        **_HUNYUAN, patch_size=2, text_embed_2_dim=4, image_embed_dim=4
    )
    model.context_embedder_2 = nn.Linear(4, 48)  # The original is always 2,048 wide.
    return model, _inputs(
        _video(grid),
        encoder_attention_mask=_padding(),
        encoder_hidden_states_2=torch.randn(BATCH, 4, 4),
        encoder_attention_mask_2=_padding(4),
        image_embeds=torch.randn(BATCH, 60, 4),
    )


def cogvideox(grid: Grid, frames_a_token: int | None = None) -> Case:
    """CogVideoX 1.0 adds position embeddings to its tokens; 1.5 has RoPE and two-frame patches."""
    frames = grid[0] * (frames_a_token or 1)
    model = diffusers.CogVideoXTransformer3DModel(
        **_HEADS | {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8},
        text_embed_dim=TEXT_DIM,
        max_text_seq_length=TEXT_TOKENS,
        patch_size_t=frames_a_token,
        sample_frames=4 * frames - 3,
        sample_height=2 * grid[1],
        sample_width=2 * grid[2],
        use_rotary_positional_embeddings=frames_a_token is not None,
    )
    inputs = _inputs(_video((frames, *grid[1:])).transpose(1, 2))
    if frames_a_token:
        angles = (_positions(grid) @ torch.rand(3, 12)).repeat_interleave(2, 1)
        inputs["image_rotary_emb"] = (angles.cos(), angles.sin())
    return model, inputs


def cogvideox_15(grid: Grid) -> Case:
    return cogvideox(grid, 2)


def mochi(grid: Grid) -> Case:
    model: Any = diffusers.MochiTransformer3DModel(
        **_HEADS, in_channels=4, pooled_projection_dim=12, text_embed_dim=TEXT_DIM, time_embed_dim=8
    )
    nn.init.normal_(model.pos_frequencies, std=0.05)
    return model, _inputs(_video(grid), encoder_attention_mask=_padding())


def ltx(grid: Grid) -> Case:
    model = diffusers.LTXVideoTransformer3DModel(
        **_HEADS, in_channels=4, out_channels=4, cross_attention_dim=48, caption_channels=TEXT_DIM
    )
    sizes = dict(zip(("num_frames", "height", "width"), grid, strict=True))
    tokens = torch.randn(BATCH, len(_positions(grid)), 4)
    return model, _inputs(tokens, encoder_attention_mask=_padding(), **sizes)


def ltx_conditioned(grid: Grid) -> Case:
    """A conditioning frame precedes the video, and only `video_coords` gives tokens' positions."""
    positions = _positions(grid)
    positions = torch.cat([positions[positions[:, 0] == 1], positions])
    return ltx(grid)[0], _inputs(
        torch.randn(BATCH, len(positions), 4),
        timestep=_each_token_s_timestep(len(positions)),
        encoder_attention_mask=_padding(),
        video_coords=positions.T.expand(BATCH, -1, -1),
    )


def ltx_2(grid: Grid) -> Case:
    model = diffusers.LTX2VideoTransformer3DModel(
        **_HEADS | {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 48},
        audio_in_channels=4,
        audio_out_channels=4,
        audio_num_attention_heads=2,
        audio_attention_head_dim=8,
        audio_cross_attention_dim=16,
        caption_channels=TEXT_DIM,
        rope_type="split",
        gated_attn=True,
        perturbed_attn=True,
    )
    inputs = ltx(grid)[1]
    return model, inputs | {
        "timestep": _each_token_s_timestep(len(_positions(grid))),
        "audio_hidden_states": torch.randn(BATCH, 5, 4),
        "audio_encoder_hidden_states": torch.randn(BATCH, TEXT_TOKENS, TEXT_DIM),
        "audio_timestep": inputs["timestep"],
        "audio_num_frames": 5,
    }


def minimax_h3(grid: Grid) -> Case:
    """The sequence is text, a key frame, audio and the video, as its pipeline packs them."""
    model = diffusers.MiniMaxH3Transformer3DModel(
        **_HEADS | {"hidden_size": 32, "num_refiner_layers": 1, "ffn_dim": 16, "rope_freq_dim": 3},
        in_channels=1,
        audio_in_channels=4,
        text_dim=TEXT_DIM,
        time_embed_hidden_dim=8,
        time_embed_dim=8,
    )
    video = _positions(grid)
    key_frame = video[video[:, 0] == 0]
    parts = [torch.rand(TEXT_TOKENS, 3), key_frame, torch.rand(6, 3), video]
    tags = torch.tensor([1, 0, 2, 0]).repeat_interleave(torch.tensor([len(part) for part in parts]))
    rows = {
        name: (tags == tag).nonzero()[:, 0] for tag, name in enumerate(["video", "text", "audio"])
    }
    return model, _inputs(
        torch.randn(BATCH, len(rows["video"]), 4),
        audio_hidden_states=torch.randn(BATCH, 6, 4),
        timestep=torch.tensor([0.3, 0.9]),
        timestep_indices=(torch.arange(len(tags)) < len(tags) - len(video)).long(),
        token_tags=tags,
        position_ids=torch.cat(parts),
        **{f"{name}_indices": indices for name, indices in rows.items()},
    )


CASES: dict[str, Callable[[Grid], Case]] = {
    case.__name__: case
    for case in (
        *(wan, wan_5b, wan_image, wan_vace, wan_animate),
        *(skyreels_v2, skyreels_v2_forcing, helios, cosmos, cosmos_2, kandinsky_5),
        *(hunyuan_video, hunyuan_video_image, hunyuan_video_15, cogvideox, cogvideox_15, mochi),
        *(ltx, ltx_conditioned, ltx_2, minimax_h3),
    )
}


def make_case(name: str, grid: Grid = (5, 7, 9), seed: int = 0) -> Case:
    torch.manual_seed(seed)
    return CASES[name](grid)
