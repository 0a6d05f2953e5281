"""DSV for diffusers' Wan transformer.

The model's weights and state dictionary stay as they are, so what it saves loads without DSV.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from dsv.attention import Grid, SparseAttention, Sparsity, from_token_order, to_token_order

if TYPE_CHECKING:
    from diffusers.models.transformers.transformer_wan import WanAttention, WanTransformer3DModel

# Each token's RoPE, [tokens, head_dim / 2, 2], and the clip's size. It reaches the processors in
# place of the model's own tables, so that a recomputed block sees its own clip's.
Positions = tuple[Tensor, Grid]


class WanSparseAttnProcessor:
    """One block's self-attention. `enable_sparse_attention` installs it, and feeds it positions."""

    def __init__(self, attention: SparseAttention, block: int) -> None:
        self.attention = attention
        self.block = block

    def __call__(
        self,
        attn: "WanAttention",
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None,
        attention_mask: Tensor | None,
        rotary_emb: Positions,
    ) -> Tensor:
        if encoder_hidden_states is not None or attention_mask is not None:
            raise ValueError("WanSparseAttnProcessor takes neither a second sequence nor a mask")
        rotation, grid = rotary_emb
        if attn.fused_projections:
            query, key, value = attn.to_qkv(hidden_states).chunk(3, -1)
        else:
            query, key, value = (to(hidden_states) for to in (attn.to_q, attn.to_k, attn.to_v))
        exact = torch.promote_types(query.dtype, torch.float32)
        query, key = (
            torch.ops.dsv.rms_norm_rope(rows, norm.weight.to(exact), rotation.to(exact), norm.eps)
            for rows, norm in ((query, attn.norm_q), (key, attn.norm_k))
        )
        self.attention.training = attn.training
        by_head = (
            rows.unflatten(2, (attn.heads, -1)).transpose(1, 2) for rows in (query, key, value)
        )
        output: Tensor = self.attention(*by_head, grid, self.block, in_token_order=True)
        output = output.transpose(1, 2).flatten(2)
        for layer in attn.to_out:
            output = layer(output)
        return output


class _TokenOrderHooks:
    """Reorders the tokens as they enter the blocks, and back as they leave."""

    def __init__(self, patch_size: Grid) -> None:
        self._patch_size = patch_size
        self._grid: Grid = (1, 1, 1)

    def install(self, transformer: "WanTransformer3DModel") -> None:
        transformer.register_forward_pre_hook(self._before_model, with_kwargs=True)
        transformer.rope.register_forward_hook(self._after_rope)
        transformer.patch_embedding.register_forward_hook(self._after_patches)
        transformer.proj_out.register_forward_hook(self._after_head)

    def _before_model(
        self, _model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        named = dict(zip(("hidden_states", "timestep"), args, strict=False)) | kwargs
        video, timestep = named.pop("hidden_states"), named.pop("timestep")
        frames, height, width = (
            size // patch for size, patch in zip(video.shape[2:], self._patch_size, strict=True)
        )
        self._grid = (frames, height, width)
        if timestep.dim() == 2:  # Wan 2.2 5B gives each token its own.
            timestep = to_token_order(timestep, 1, self._grid)
        return (video, timestep, *args[2:]), named

    def _after_rope(self, _rope: nn.Module, _: object, tables: tuple[Tensor, Tensor]) -> Positions:
        # The tables are [1, tokens, 1, head_dim], with each angle twice.
        rotation = torch.stack([table[0, :, 0, ::2] for table in tables], -1)
        return to_token_order(rotation, 0, self._grid), self._grid

    def _after_patches(self, _embedding: nn.Module, _: object, patches: Tensor) -> Tensor:
        return to_token_order(patches.flatten(2), 2, self._grid).view(patches.shape)

    def _after_head(self, _head: nn.Module, _: object, tokens: Tensor) -> Tensor:
        return from_token_order(tokens, 1, self._grid)


def enable_sparse_attention(
    transformer: "WanTransformer3DModel",
    *,
    max_tokens: int,
    steps: int,
    sparsity: Sparsity | None = None,
    seed: int = 0,
) -> SparseAttention:
    """Routes the model's self-attention through DSV; the arguments are `SparseAttention`'s.

    Call `step` on the result after each optimiser step, and save its state dictionary beside the
    model's. Adapters that wrap the patch embedding or the output layer must be added first.
    """
    from diffusers.models.transformers.transformer_wan import WanTransformer3DModel

    if not isinstance(transformer, WanTransformer3DModel):
        raise TypeError(
            f"the model is a {type(transformer).__name__}; allowed: WanTransformer3DModel"
        )
    layers: list[Any] = [block.attn1 for block in transformer.blocks]
    if any(isinstance(layer.processor, WanSparseAttnProcessor) for layer in layers):
        raise ValueError("sparse attention is already enabled on this model")
    config: Any = transformer.config
    attention = SparseAttention(
        blocks=len(layers),
        heads=config.num_attention_heads,
        head_dim=config.attention_head_dim,
        max_tokens=max_tokens,
        steps=steps,
        sparsity=sparsity,
        seed=seed,
    )
    for block, layer in enumerate(layers):
        layer.set_processor(WanSparseAttnProcessor(attention, block))
    _TokenOrderHooks(config.patch_size).install(transformer)
    return attention
