"""The built-in `Family` classes, one for each diffusers architecture that DSV supports."""

import math
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from dsv.attention import BlockAttention, TokenSequence
from dsv.diffusers import frame_timesteps
from dsv.diffusers.clip import Clip, Split, Tagged, highest_noise_level, running
from dsv.diffusers.family import CausalFamily, Family, Inputs, register_family
from dsv.diffusers.grids import find_last_video, find_video
from dsv.diffusers.processors import MaskedKandinskyProcessor, MaskedMochiProcessor
from dsv.diffusers.routing import AllKeysRoute


class _Splittable(Family):
    last_norm = "norm_out"


def _video_and_timesteps(inputs: Inputs) -> list[str]:
    """Returns the names of the video and, if each token has its own, of the timestep."""
    timestep = inputs["timestep"]
    return ["hidden_states", *(["timestep"] if timestep.numel() > timestep.shape[0] else [])]


class _WanBlocks(_Splittable):
    stacks: ClassVar[tuple[str, ...]] = ("blocks",)
    rope_dim = 1
    per_token: ClassVar[dict[str, int]] = {"control_hidden_states": 1}

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return _video_and_timesteps(inputs)

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        if inputs["temb"].dim() == 4:  # Each token or each frame has its own timestep.
            inputs["temb"] = frame_timesteps.share_of_rank(inputs["temb"], split)


class Wan(_WanBlocks, CausalFamily):
    def adapt_model(self, model: nn.Module, blocks: list[nn.Module]) -> None:
        embedder = model.get_submodule("condition_embedder")
        embedder.register_forward_hook(frame_timesteps.after_embedding)
        for block in blocks:
            block.register_forward_pre_hook(frame_timesteps.before_block)

    def adapt_inputs(self, inputs: Inputs, clip: Clip) -> None:
        inputs["timestep"] = frame_timesteps.by_frame(inputs["timestep"], clip)


class WanVace(_WanBlocks):
    stacks = ("blocks", "vace_blocks")

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return ["hidden_states", "control_hidden_states"]


class WanAnimate(_WanBlocks):
    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return []  # The face adapter works frame by frame.

    def prepare_split(self, model: nn.Module, blocks: list[tuple[Any, BlockAttention]]) -> None:
        for adapter in model.get_submodule("face_adapter").children():
            adapter.forward = _FrameByFrame(adapter)


class _FrameByFrame:
    """The face adapter needs frames of equal length, so a rank pads its part of each frame."""

    def __init__(self, adapter: nn.Module) -> None:
        self._forward = adapter.forward

    def __call__(self, tokens: Tensor, motion: Tensor) -> Tensor:
        if running.clip is None or running.clip.split is None:
            raise RuntimeError("with a context group, a face adapter cannot be checkpointed")
        by_frame = running.clip.split.by_frame
        if motion.shape[1] != len(by_frame):
            raise ValueError(
                f"the face video gives {motion.shape[1]} latent frames; "
                f"with a context group it must give the clip's {len(by_frame)}"
            )
        frames = [frame for frame, count in enumerate(by_frame) if count]
        length = max(by_frame)
        slots = torch.cat(
            [
                torch.arange(row * length, row * length + by_frame[frame], device=tokens.device)
                for row, frame in enumerate(frames)
            ]
        )
        padded = tokens.new_zeros(len(tokens), len(frames) * length, tokens.shape[2])
        output: Tensor = self._forward(padded.index_copy(1, slots, tokens), motion[:, frames])
        return output.index_select(1, slots)


class SkyReelsV2(_Splittable, CausalFamily):
    stacks = ("blocks",)
    rope_dim = 1

    def sequence(self, inputs: Inputs) -> TokenSequence:
        # The model builds a block-causal mask only for chunks of several frames.
        frames = self.config.num_frame_per_block
        return super().sequence(inputs)._replace(chunk_frames=(frames,) if frames > 1 else None)

    def set_timesteps(self, inputs: Inputs, timesteps: Tensor, sequence: TokenSequence) -> None:
        if timesteps.shape[1:] not in ((), (sequence.copies * sequence.grid[0],)):
            raise ValueError(
                "timestep has a value for each token; SkyReels-V2 takes one for each clip, chunk "
                "or frame"
            )
        inputs.update(timestep=timesteps, enable_diffusion_forcing=timesteps.dim() > 1)

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        # Diffusion forcing gives each frame its own timestep.
        return [] if inputs.get("enable_diffusion_forcing") else ["hidden_states"]

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        if inputs["temb"].dim() == 4:
            inputs["temb"] = split.take(inputs["temb"], 2)


class Helios(Family):
    """The tokens of the history come before those of the chunk that is being generated."""

    stacks = ("blocks",)
    rope_argument = "rotary_emb"

    def sequence(self, inputs: Inputs) -> TokenSequence:
        history = 0
        # The older histories are padded to a multiple of some size, and cut into larger patches.
        terms = [("short", (1, 1, 1), 1), ("mid", (2, 4, 4), 2), ("long", (4, 8, 8), 4)]
        for term, multiples, factor in terms:
            latents = inputs.get(f"latents_history_{term}")
            if latents is not None and inputs.get(f"indices_latents_history_{term}") is not None:
                sizes = zip(latents.shape[2:], multiples, strict=True)
                padded = [size + -size % multiple for size, multiple in sizes]
                history += math.prod(self.grid(*(size // factor for size in padded)))
        return TokenSequence(super().sequence(inputs).grid, before=history)


class Cosmos(_Splittable):
    per_token: ClassVar[dict[str, int]] = {"extra_pos_emb": 1, "controlnet_residual": 1}

    def noise_level(self, inputs: Inputs) -> Tensor:
        timestep = highest_noise_level(inputs["timestep"])
        # Cosmos 1 (with learnt positions) takes log(sigma) / 4. Later models take the noise level.
        return (4 * timestep).sigmoid() if self.config.extra_pos_embed_type else timestep

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        for name in ("embedded_timestep", "temb"):
            if inputs[name].dim() == 3:  # Each frame has its own timestep.
                inputs[name] = split.take(inputs[name], 1)


class Kandinsky5(Family):
    stacks = ("visual_transformer_blocks",)
    layer = "self_attention"
    rope_argument = "rope"
    rope_dim = 1
    channel_dim = -1

    def head_sizes(self) -> tuple[int, int]:
        width = sum(self.config.axes_dims)
        return self.config.model_dim // width, width

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return ["hidden_states"]

    def adapt_inputs(self, inputs: Inputs, clip: Clip) -> None:
        if inputs.get("sparse_params") is not None:
            raise ValueError(
                "sparse_params asks for Kandinsky's own NABLA mask, which sparse attention cannot "
                "serve; it must be None, as it is when the model's attention_type is 'regular'"
            )

    def adapt_layer(self, layer: nn.Module) -> None:
        if type(layer.processor).__name__ == "Kandinsky5AttnProcessor":
            layer.processor = MaskedKandinskyProcessor()  # type: ignore[assignment]


class HunyuanVideo(_Splittable):
    stacks = ("transformer_blocks", "single_transformer_blocks")
    layer = "attn"
    two_streams = masks_padding = True

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        by_frame = self.config.get("image_condition_type") == "token_replace"
        return [] if by_frame else ["hidden_states"]

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        if "num_tokens" in inputs:  # Image-to-video modulates the first frame separately.
            inputs["num_tokens"] = split.by_frame[0]


class HunyuanVideo15(_Splittable):
    layer = "attn"
    two_streams = masks_padding = True

    def sequence(self, inputs: Inputs) -> TokenSequence:
        names = ("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds")
        grid = super().sequence(inputs).grid
        return TokenSequence(grid, after=sum(inputs[name].shape[1] for name in names))

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return ["hidden_states"]

    def adapt_layer(self, layer: nn.Module) -> None:
        from diffusers.models.transformers.transformer_hunyuan_video import (
            HunyuanVideoAttnProcessor2_0,
        )

        # HunyuanVideo's processor gives the same result without building a [tokens, tokens] mask.
        if type(layer.processor).__name__ == "HunyuanVideo15AttnProcessor2_0":
            layer.processor = HunyuanVideoAttnProcessor2_0()  # type: ignore[assignment]


class CogVideoX(_Splittable):
    two_streams = True

    def sequence(self, inputs: Inputs) -> TokenSequence:
        _, frames, _, height, width = inputs["hidden_states"].shape
        return TokenSequence(
            self.grid(frames, height, width), before=inputs["encoder_hidden_states"].shape[1]
        )

    def adapt_inputs(self, inputs: Inputs, clip: Clip) -> None:
        inputs["image_rotary_emb"] = self.tag(inputs.get("image_rotary_emb"), clip)


class Mochi(_Splittable):
    two_streams = masks_padding = True

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return ["hidden_states"]

    def adapt_layer(self, layer: nn.Module) -> None:
        layer.processor = MaskedMochiProcessor()  # type: ignore[assignment]


class Ltx(_Splittable):
    rope_dim = -2
    per_token: ClassVar[dict[str, int]] = {"temb": 1}

    def sequence(self, inputs: Inputs) -> TokenSequence:
        sizes = [inputs.get(name) or 0 for name in ("num_frames", "height", "width")]
        named = TokenSequence(self.grid(*sizes))
        if named.video_tokens == inputs["hidden_states"].shape[1]:
            return named
        if (coordinates := inputs.get("video_coords")) is None:
            raise ValueError(
                f"hidden_states has {inputs['hidden_states'].shape[1]} tokens, but num_frames, "
                f"height and width are {sizes} and there are no video_coords"
            )
        # Conditioning frames come before or after the video. LTX-2 gives positions as intervals.
        positions = coordinates[0].reshape(*coordinates.shape[1:3], -1)[:, :, 0].T
        return cast(TokenSequence, find_video(positions))

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return _video_and_timesteps(inputs)


class Ltx2(Ltx):
    per_token: ClassVar[dict[str, int]] = {"temb": 1, "temb_ca_scale_shift": 1, "temb_ca_gate": 1}

    def inputs_to_reorder(self, inputs: Inputs) -> list[str]:
        return []  # Its attention to and from the audio has RoPE tables of its own.

    def prepare_split(self, model: nn.Module, blocks: list[tuple[Any, BlockAttention]]) -> None:
        for block, attention in blocks:
            AllKeysRoute(block.video_to_audio_attn, attention)

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        inputs["ca_video_rotary_emb"] = self.tag(inputs["ca_video_rotary_emb"], clip).value
        inputs["v2a_cross_attention_mask"] = Tagged(None, clip)


class MiniMaxH3(_Splittable):
    layer = "attn"
    per_token: ClassVar[dict[str, int]] = {"adaln_indices": 0}

    def sequence(self, inputs: Inputs) -> TokenSequence:
        return cast(TokenSequence, find_last_video(inputs["position_ids"], inputs["video_indices"]))

    def noise_level(self, inputs: Inputs) -> Tensor:
        # This model's timestep is reversed: 0 is noise and 1 is clean.
        times: Tensor = inputs["timestep"][inputs["timestep_indices"][inputs["video_indices"]]]
        return 1 - times.amin(0, keepdim=True)


register_family("WanTransformer3DModel", Wan)
register_family("WanVACETransformer3DModel", WanVace)
register_family("WanAnimateTransformer3DModel", WanAnimate)
register_family("SkyReelsV2Transformer3DModel", SkyReelsV2)
register_family("HeliosTransformer3DModel", Helios)
register_family("CosmosTransformer3DModel", Cosmos)
register_family("Kandinsky5Transformer3DModel", Kandinsky5)
register_family("HunyuanVideoTransformer3DModel", HunyuanVideo)
register_family("HunyuanVideo15Transformer3DModel", HunyuanVideo15)
register_family("CogVideoXTransformer3DModel", CogVideoX)
register_family("MochiTransformer3DModel", Mochi)
register_family("LTXVideoTransformer3DModel", Ltx)
register_family("LTX2VideoTransformer3DModel", Ltx2)
register_family("MiniMaxH3Transformer3DModel", MiniMaxH3)
