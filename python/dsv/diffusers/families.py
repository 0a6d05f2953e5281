"""What DSV must know of each of diffusers' models. A new one is a class and a row of `FAMILIES`."""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from dsv.attention import BlockAttention, Grid, TokenSequence
from dsv.diffusers.clip import Clip, Split, Tagged, highest_noise_level, running
from dsv.diffusers.grids import find_last_video, find_video
from dsv.diffusers.mochi import MaskedMochiProcessor
from dsv.diffusers.routing import AllKeysRoute

Inputs = dict[str, Any]
"""A model's or a block's arguments, by name."""


class Family:
    stacks: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    """The model's lists of blocks."""
    layer = "attn1"
    """A block's self-attention."""
    rope_dim = 0
    """The dimension of the RoPE tables that runs over the tokens."""
    per_token: ClassVar[dict[str, int]] = {}
    """The same for a block's other arguments that may differ from token to token."""
    two_streams = False
    """Whether the global tokens are a stream of their own, and not part of `hidden_states`."""
    masks_padding = False
    """Whether self-attention's mask does nothing but hide padding among the last tokens."""

    def __init__(self, config: Any) -> None:  # noqa: ANN401 (diffusers' configurations have no types)
        self.patch_size = config.patch_size
        if isinstance(self.patch_size, int):
            self.patch_size = (config.get("patch_size_t") or 1, self.patch_size, self.patch_size)

    def sequence(self, inputs: Inputs) -> TokenSequence:
        text = inputs["encoder_hidden_states"].shape[1] if self.two_streams else 0
        return TokenSequence(self.grid(*inputs["hidden_states"].shape[2:]), after=text)

    def grid(self, frames: int, height: int, width: int) -> Grid:
        return (
            frames // self.patch_size[0],
            height // self.patch_size[1],
            width // self.patch_size[2],
        )

    def noise_level(self, inputs: Inputs) -> Tensor:
        return highest_noise_level(inputs["timestep"])

    def tag(self, rope: tuple[Tensor, ...] | None, clip: Clip) -> Tagged:
        if rope is not None and clip.split is not None:
            rope = tuple(clip.split.take(table, self.rope_dim) for table in rope)
        return Tagged(rope, clip)

    def adapt_inputs(self, inputs: Inputs, clip: Clip) -> None:
        """Changes the model's arguments."""

    def adapt_layer(self, layer: nn.Module) -> None:
        """Changes a self-attention layer, once."""

    def prepare_split(self, model: nn.Module, blocks: list[tuple[Any, BlockAttention]]) -> None:
        """Changes, once, the other layers that mix tokens, for a context group."""

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        for name, dim in {"hidden_states": 1, **self.per_token}.items():
            inputs[name] = split.take(inputs[name], dim)


class Wan(Family):
    stacks = ("blocks",)
    rope_dim = 1

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        if inputs["temb"].dim() == 4:  # The 5B model gives each token its own timestep.
            inputs["temb"] = split.take(inputs["temb"], 1)
        if "control_hidden_states" in inputs:
            inputs["control_hidden_states"] = split.take(inputs["control_hidden_states"], 1)


class WanVace(Wan):
    stacks = ("blocks", "vace_blocks")  # type: ignore[assignment]


class WanAnimate(Wan):
    def prepare_split(self, model: nn.Module, blocks: list[tuple[Any, BlockAttention]]) -> None:
        for adapter in model.get_submodule("face_adapter").children():
            adapter.forward = _FrameByFrame(adapter)


class _FrameByFrame:
    """The face adapter takes frames of one length, so a rank pads those that it has tokens of."""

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


class HunyuanVideo(Family):
    stacks = ("transformer_blocks", "single_transformer_blocks")
    layer = "attn"
    two_streams = masks_padding = True

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        if "num_tokens" in inputs:  # Image-to-video modulates the first frame apart.
            inputs["num_tokens"] = split.by_frame[0]


class HunyuanVideo15(Family):
    layer = "attn"
    two_streams = masks_padding = True

    def sequence(self, inputs: Inputs) -> TokenSequence:
        names = ("encoder_hidden_states", "encoder_hidden_states_2", "image_embeds")
        grid = super().sequence(inputs).grid
        return TokenSequence(grid, after=sum(inputs[name].shape[1] for name in names))

    def adapt_layer(self, layer: nn.Module) -> None:
        from diffusers.models.transformers.transformer_hunyuan_video import (
            HunyuanVideoAttnProcessor2_0,
        )

        # It computes the same, but builds no mask of tokens by tokens.
        if type(layer.processor).__name__ == "HunyuanVideo15AttnProcessor2_0":
            layer.processor = HunyuanVideoAttnProcessor2_0()  # type: ignore[assignment]


class CogVideoX(Family):
    two_streams = True

    def sequence(self, inputs: Inputs) -> TokenSequence:
        _, frames, _, height, width = inputs["hidden_states"].shape
        return TokenSequence(
            self.grid(frames, height, width), before=inputs["encoder_hidden_states"].shape[1]
        )

    def adapt_inputs(self, inputs: Inputs, clip: Clip) -> None:
        inputs["image_rotary_emb"] = self.tag(inputs.get("image_rotary_emb"), clip)


class Mochi(Family):
    two_streams = masks_padding = True

    def adapt_layer(self, layer: nn.Module) -> None:
        layer.processor = MaskedMochiProcessor()  # type: ignore[assignment]


class Ltx(Family):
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
        # Conditioning frames come before or after the video. LTX-2 gives each token's two ends.
        positions = coordinates[0].reshape(*coordinates.shape[1:3], -1)[:, :, 0].T
        return cast(TokenSequence, find_video(positions))


class Ltx2(Ltx):
    per_token: ClassVar[dict[str, int]] = {"temb": 1, "temb_ca_scale_shift": 1, "temb_ca_gate": 1}

    def prepare_split(self, model: nn.Module, blocks: list[tuple[Any, BlockAttention]]) -> None:
        for block, attention in blocks:
            AllKeysRoute(block.video_to_audio_attn, attention)

    def split_block_inputs(self, inputs: Inputs, clip: Clip, split: Split) -> None:
        super().split_block_inputs(inputs, clip, split)
        inputs["ca_video_rotary_emb"] = self.tag(inputs["ca_video_rotary_emb"], clip).value
        inputs["v2a_cross_attention_mask"] = Tagged(None, clip)


class MiniMaxH3(Family):
    layer = "attn"
    per_token: ClassVar[dict[str, int]] = {"adaln_indices": 0}

    def sequence(self, inputs: Inputs) -> TokenSequence:
        return cast(TokenSequence, find_last_video(inputs["position_ids"], inputs["video_indices"]))

    def noise_level(self, inputs: Inputs) -> Tensor:
        # Its time runs from 0, noise, to 1.
        times: Tensor = inputs["timestep"][inputs["timestep_indices"][inputs["video_indices"]]]
        return 1 - times.amin(0, keepdim=True)


FAMILIES: dict[str, type[Family]] = {
    "WanTransformer3DModel": Wan,
    "WanVACETransformer3DModel": WanVace,
    "WanAnimateTransformer3DModel": WanAnimate,
    "HunyuanVideoTransformer3DModel": HunyuanVideo,
    "HunyuanVideo15Transformer3DModel": HunyuanVideo15,
    "CogVideoXTransformer3DModel": CogVideoX,
    "MochiTransformer3DModel": Mochi,
    "LTXVideoTransformer3DModel": Ltx,
    "LTX2VideoTransformer3DModel": Ltx2,
    "MiniMaxH3Transformer3DModel": MiniMaxH3,
}
