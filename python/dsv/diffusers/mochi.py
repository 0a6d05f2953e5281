"""Mochi's attention for a whole batch at once.

diffusers' own processor cuts each clip's padding out, which waits for the device and cannot be
compiled. This one leaves the text's mask to DSV.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class MaskedMochiProcessor:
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


def _rotate(rows: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    real, imaginary = rows.float().unflatten(-1, (-1, 2)).unbind(-1)
    turned = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    return torch.stack(turned, -1).flatten(-2).type_as(rows)
