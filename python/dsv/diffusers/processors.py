"""Replacements for diffusers' processors that do not pass a mask to a single attention call."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class MaskedMochiProcessor:
    """Computes Mochi's attention for a whole batch at once, and leaves the text's mask to DSV.

    diffusers' own processor removes each clip's padding, which synchronises with the GPU and cannot
    be compiled.
    """

    def __call__(
        self,
        attn: Any,  # noqa: ANN401 (its layers have no declared types)
        hidden_states: Tensor,
        encoder_hidden_states: Tensor,
        attention_mask: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
    ) -> tuple[Tensor, Tensor]:
        def heads(rows: Tensor) -> Tensor:
            return torch.unflatten(rows, 2, (attn.heads, -1))

        video, text = hidden_states, encoder_hidden_states
        of_video = (
            _rotate(attn.norm_q(heads(attn.to_q(video))), *image_rotary_emb),
            _rotate(attn.norm_k(heads(attn.to_k(video))), *image_rotary_emb),
            heads(attn.to_v(video)),
        )
        of_text = (
            attn.norm_added_q(heads(attn.add_q_proj(text))),
            attn.norm_added_k(heads(attn.add_k_proj(text))),
            heads(attn.add_v_proj(text)),
        )
        query, key, value = (
            torch.cat(pair, 1).transpose(1, 2) for pair in zip(of_video, of_text, strict=True)
        )
        output = scaled_dot_product_attention(query, key, value, attn_mask=attention_mask)
        video, text = output.transpose(1, 2).flatten(2).split([video.shape[1], text.shape[1]], 1)
        for layer in attn.to_out:
            video = layer(video)
        return video, text if attn.context_pre_only else attn.to_add_out(text)


class MaskedKandinskyProcessor:
    """Computes Kandinsky 5's self-attention. diffusers' own processor takes no mask."""

    def __call__(
        self,
        attn: Any,  # noqa: ANN401 (its layers have no declared types)
        hidden_states: Tensor,
        rotary_emb: Tensor,
        attention_mask: Tensor,
        **_unused: None,
    ) -> Tensor:
        def heads(projection: Any) -> Tensor:  # noqa: ANN401 (as above)
            return torch.unflatten(projection(hidden_states), 2, (attn.num_heads, -1))

        def placed(rows: Tensor, norm: Any) -> Tensor:  # noqa: ANN401 (as above)
            pairs = norm(rows.float()).type_as(rows).float().unflatten(-1, (-1, 1, 2))
            # The table holds a 2 x 2 matrix for each pair of channels. The model rounds the
            # products to bf16 whatever its own dtype is.
            turned: Tensor = (rotary_emb * pairs).sum(-1).flatten(-2)
            return turned.bfloat16().type_as(rows)

        query = placed(heads(attn.to_query), attn.query_norm)
        key = placed(heads(attn.to_key), attn.key_norm)
        query, key, value = (rows.transpose(1, 2) for rows in (query, key, heads(attn.to_value)))
        output = scaled_dot_product_attention(query, key, value, attn_mask=attention_mask)
        result: Tensor = attn.out_layer(output.transpose(1, 2).flatten(2))
        return result


def _rotate(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = rows.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.stack(turned, -1).flatten(-2).type_as(rows)
