"""Intercepts an attention layer's call to `scaled_dot_product_attention`.

The layer runs its own code, but we pass it a special object as its mask. PyTorch redirects any call
with that object to its `__torch_function__`, even under torch.compile.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention

from dsv.attention import BlockAttention
from dsv.diffusers.clip import Clip, Tagged, argument_names
from dsv.diffusers.family import CausalFamily, Family
from dsv.diffusers.wrapping import innermost_forward

_UNKNOWN_PROCESSOR = (
    "the attention processor does not pass its mask straight to scaled_dot_product_attention, so "
    "DSV cannot take that call's place; keep the model's own processor, or call "
    "dsv.SparseAttention from yours"
)


class Route:
    """Installs itself in place of an attention layer's `forward`, whatever its processor."""

    def __init__(self, layer: nn.Module, attention: BlockAttention) -> None:
        self.layer = layer
        self.attention = attention
        self._names = argument_names(layer)
        holder, name = innermost_forward(layer)
        self._forward = getattr(holder, name)
        # Install a method, because torch.compile would recompile for each callable object.
        vars(holder)[name] = self.forward
        vars(layer).update(prepare_attention_mask=_leave_mask, dsv_route=self)

    def forward(self, *args: object, **kwargs: object) -> object:
        inputs: dict[str, Any] = {**dict(zip(self._names, args, strict=False)), **kwargs}
        clip = None
        for name, value in list(inputs.items()):
            if isinstance(value, Tagged):
                inputs[name], clip = value
        if clip is None:
            raise RuntimeError(
                "with sparse attention enabled, a block runs only inside its model's forward "
                "pass; to call blocks yourself, use dsv.SparseAttention in them"
            )
        redirect = inputs["attention_mask"] = _Redirect(self, clip, inputs.get("attention_mask"))
        result = self._forward(**inputs)
        # LTX-2's perturbed guidance skips attention on purpose.
        if not redirect.called and not inputs.get("all_perturbed"):
            raise RuntimeError(_UNKNOWN_PROCESSOR)
        return result

    def attend(
        self, clip: Clip, inputs: list[Tensor], mask: Tensor | None, scale: float | None
    ) -> Tensor:
        """Tensors are [batch, heads, tokens, head_dim]."""
        raise NotImplementedError


class SelfAttentionRoute(Route):
    def __init__(self, layer: nn.Module, attention: BlockAttention, family: Family) -> None:
        super().__init__(layer, attention)
        self._masks_padding = family.masks_padding
        self._may_be_causal = isinstance(family, CausalFamily)

    def attend(
        self, clip: Clip, inputs: list[Tensor], mask: Tensor | None, scale: float | None
    ) -> Tensor:
        if self._may_be_causal and (clip.sequence.is_masked or clip.cache is not None):
            mask = None  # The sequence takes the place of the model's own block-causal mask.
        if mask is not None:
            if not self._masks_padding:
                raise ValueError(
                    "sparse attention takes no mask over the video's tokens, such as LTX-2's "
                    "video_self_attention_mask"
                )
            # The first query is a video token. Its row of the mask says which keys are padding.
            mask = mask.reshape(mask.shape[0], -1, mask.shape[-1])[:, 0, -clip.sequence.after :]
        if clip.split is not None:
            inputs = [_own_tokens(rows, clip) for rows in inputs]
        query, key, value = inputs
        output = self.attention(
            query,
            key,
            value,
            clip.sequence,
            global_mask=mask,
            noise_level=clip.noise_level,
            fingerprints=clip.fingerprints,
            cache=clip.cache,
            scale=scale,
            in_token_order=clip.in_token_order,
            training=self.layer.training,
        )
        if (split := clip.split) is None:
            return output
        count, first = split.counts[split.rank], clip.sequence.before > 0
        own = split.second_counts[split.rank]
        main = pad(output.narrow(2, own if first else 0, count), (0, 0, 0, int(count == 0)))
        if not any(split.second_counts):
            return main
        second = output.narrow(2, 0 if first else count, own)
        second = self.attention.join_ranks(second, 2, split.second_counts)
        return torch.cat([second, main] if first else [main, second], 2)


class AllKeysRoute(Route):
    """For a layer whose few queries are on every rank: gathers all ranks' keys and values."""

    def attend(
        self, clip: Clip, inputs: list[Tensor], mask: Tensor | None, scale: float | None
    ) -> Tensor:
        assert clip.split is not None
        pairs = clip.split.without_stand_in(torch.cat(inputs[1:], 3), 2)
        key, value = self.attention.join_ranks(pairs, 2, clip.split.counts).chunk(2, 3)
        return scaled_dot_product_attention(inputs[0], key, value, scale=scale)


def _own_tokens(rows: Tensor, clip: Clip) -> Tensor:
    """Drops this rank's dummy token, and other ranks' part of the second stream (see `Split`)."""
    split = clip.split
    assert split is not None
    if not (second := sum(split.second_counts)):
        return split.without_stand_in(rows, 2)
    skipped, own = sum(split.second_counts[: split.rank]), split.second_counts[split.rank]
    if clip.sequence.before > 0:
        parts = [rows.narrow(2, skipped, own), split.without_stand_in(rows[:, :, second:], 2)]
    else:
        parts = [split.without_stand_in(rows, 2), rows[:, :, -second:].narrow(2, skipped, own)]
    return torch.cat(parts, 2)


def _leave_mask(mask: object, *_sizes: object) -> object:
    return mask


class _Redirect:
    # diffusers reads these from a mask before it passes the mask on.
    ndim = 4
    shape = (1, 1, 1, 1)

    def __init__(self, route: Route, clip: Clip, mask: Tensor | None) -> None:
        self._route = route
        self._clip = clip
        self._mask = mask
        self.called = False

    def view(self, *_sizes: int) -> Self:
        return self

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Tensor:
        if func is not scaled_dot_product_attention:
            raise RuntimeError(_UNKNOWN_PROCESSOR)
        return cls._attend(*args, **(kwargs or {}))

    @staticmethod
    def _attend(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: "_Redirect",
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        if dropout_p or is_causal:
            raise ValueError("sparse attention takes no dropout or causal mask")
        attn_mask.called = True
        return attn_mask._route.attend(attn_mask._clip, [query, key, value], attn_mask._mask, scale)
